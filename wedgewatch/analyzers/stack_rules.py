"""The rules for a job of which there are only stacks, logs and GPU readings. The first that fits wins.

A healthy job passes through almost any stack, so each rule needs something that health doesn't show.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

from wedgewatch.analyzers.gpu import gpu_state, gpus_of
from wedgewatch.analyzers.place_words import describe, fold, name_places, state_of
from wedgewatch.analyzers.places import STEADY_SHARE, Place, place_of
from wedgewatch.evidence.process import Evidence
from wedgewatch.evidence.ranks import name_ranks
from wedgewatch.evidence.verdict import Confidence, VerdictKind

_POINT_TO_POINT = re.compile("send|recv|point_to_point|p2p|_pp_")


@dataclass
class Ruling:
    verdict: VerdictKind
    cause: str
    confidence: Confidence
    summary: str
    culprits: list[Place] = field(default_factory=list)
    unseen: list[int] = field(default_factory=list)  # culprits of which there is nothing but the rank


class Scene:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.stalled = evidence.known_stalled
        self.places = [place_of(process) for process in evidence.processes]
        parents = Counter(place.process.parent_pid for place in self.places if place.waits)
        self.members = [place for place in self.places if not (place.is_helper or _launches(place, parents))]
        self.ranks = [place for place in self.members if place.is_rank and place.doing]
        self.in_engine = any(place.in_engine for place in self.ranks)
        self.waiting = [place for place in self.ranks if self.waits(place)]
        self.outside = [place for place in self.ranks if not self.waits(place)]
        seen = {place.process.rank for place in self.ranks}
        size = max((p.process.world_size or 0 for p in self.places), default=0)
        size = max([size, *(rank + 1 for rank in seen if rank is not None)])
        self.unseen = [] if None in seen else [rank for rank in range(min(size, 100_000)) if rank not in seen]

    def waits(self, place: Place) -> bool:
        # `.item()` leaves no frame, and with work stuck an engine's idle loop is one more wait.
        states = {gpu_state(gpu) for gpu in gpus_of(place.process, self.evidence.gpus)}
        in_sync = states == {"spinning"} and place.doing == "compute" and not place.moved
        return place.waits or in_sync or (self.stalled and place.is_rank and place.doing == "idle_loop")

    def gpus_spin(self) -> bool:
        own = [gpu for place in self.ranks for gpu in gpus_of(place.process, self.evidence.gpus)]
        states = [gpu_state(gpu) for gpu in own or self.evidence.gpus]
        return "computing" not in states and states.count("spinning") >= min(
            len(self.ranks), max(len(states), 2)
        )

    @property
    def confidence(self) -> Confidence:
        return "likely" if self.stalled else "weak"

    def others_wait(self, culprits: list[Place]) -> str:
        groups = fold([place for place in self.waiting if place not in culprits])
        if len(groups) > 1:
            waiters = [place for group in groups for place in group]
            return f"; {name_places(waiters)} wait at {len(groups)} places"
        return f"; {state_of(groups[0])}" if groups else ""


def _launches(place: Place, parents: Counter[int | None]) -> bool:
    """A parent that only waits for its ranks. Some trainers start the other ranks from rank 0."""
    process = place.process
    is_parent = process.pid is not None and parents[process.pid] > 1 and process.rank is None
    at_work = place.waits or place.doing == "queue" or bool(place.stack and place.stack.active)
    return is_parent and not at_work and not place.in_engine


def _dead(scene: Scene) -> Ruling | None:
    gone = [place for place in scene.members if place.state == "gone"]
    if not gone or 1 < len(gone) == len(scene.members):
        return None
    signal = gone[0].process.status.exit_signal if gone[0].process.status else ""
    summary = state_of(gone, f"gone ({signal})" if signal else "gone") + scene.others_wait(gone)
    return Ruling("dead_rank", "killed" if signal else "exited", "likely", summary, gone)


def _stopped(scene: Scene) -> Ruling | None:
    stopped = [place for place in scene.members if place.stopped]
    if not stopped:
        return None
    if 1 < len(stopped) == len(scene.members):
        return Ruling(
            "inconclusive", "paused", "weak", "every process is stopped, so the job is paused as a whole"
        )
    summary = state_of(stopped, "stopped") + scene.others_wait(stopped)
    return Ruling("straggler", "stopped", scene.confidence, summary, stopped)


def _raised(scene: Scene) -> Ruling | None:
    raised = [place for place in scene.ranks if place.raised]
    if not raised or len(raised) != len(scene.outside):
        return None
    summary = f"{name_places(raised)} raised {raised[0].error[:120].rstrip('.')}"
    if any(place.lost_peer for place in scene.waiting):
        return Ruling(
            "dead_rank", "exception", "likely", f"{summary}, and peers lost their connections", raised
        )
    if scene.waiting and (scene.stalled or not scene.in_engine):
        return Ruling("straggler", "exception", scene.confidence, summary + scene.others_wait(raised), raised)
    return None


def _silent(scene: Scene) -> Ruling | None:
    """Ranks that fail for want of a peer say so, and the peer says nothing."""
    complained = all(place.timed_out or place.lost_peer for place in scene.ranks)
    if not (complained and 0 < 2 * len(scene.unseen) <= len(scene.ranks)):
        return None
    who = f"{name_ranks(scene.unseen)} logged nothing, while {name_places(scene.ranks)}"
    if any(place.timed_out for place in scene.ranks):
        return Ruling("straggler", "absent", "weak", f"{who} timed out in communication", unseen=scene.unseen)
    return Ruling("dead_rank", "exited", "weak", f"{who} lost a connection", unseen=scene.unseen)


def _outside_communication(scene: Scene) -> Ruling | None:
    outside, waiting = scene.outside, scene.waiting
    if not outside or len(outside) > len(waiting) or any(place.doing == "idle_loop" for place in outside):
        return None
    if any(place.moved and place.communicating_share < STEADY_SHARE for place in waiting):
        return None
    summary = state_of(outside, describe(outside[0]) if len(fold(outside)) == 1 else "outside communication")
    summary += scene.others_wait(outside)
    samples = min(place.steady_for for place in scene.ranks)
    cause = _cause(outside[0])
    if not any(place.moved for place in outside):
        if scene.stalled:
            return Ruling("straggler", cause, "likely", summary, outside)
        if samples > 1 and (not scene.in_engine or all(place.parked for place in outside)):
            return Ruling("straggler", cause, "likely" if samples > 2 else "weak", summary, outside)
        if len(outside) == 1 and outside[0].parked:
            return Ruling("straggler", cause, "weak", summary, outside)
    # Several dumps or a profile show it at work, and the others never getting on.
    held_up = all(place.steady_for > 2 for place in waiting) and all(place.never_waited for place in outside)
    if held_up and (scene.stalled or not scene.in_engine):
        summary = state_of(outside, "busy at changing lines") + scene.others_wait(outside)
        return Ruling("straggler", "slow", "weak", summary, outside)
    return None


def _cause(place: Place) -> str:
    if place.doing in ("compiling", "lock", "queue", "disk"):
        return place.doing
    # Only a profile tells stuck from slow in a process that runs.
    return "busy" if place.stack and place.stack.active and not place.profiled else "stuck"


def _all_wait(scene: Scene) -> Ruling | None:
    ranks = scene.ranks
    if len(ranks) < 2 or any(place.moved or place.lost_peer for place in ranks):
        return None
    groups, spinning = fold(ranks), scene.gpus_spin()
    if scene.outside and not (spinning and len(groups) == 1 and ranks[0].doing == "compute"):
        return None
    # Those that log a timeout needn't be all the ranks.
    some_of_them = any(place.error and not place.process.world_size for place in ranks)
    if some_of_them or all(place.doing == "idle_loop" for place in ranks):
        return None
    faulty = [
        place for place in ranks if any(gpu.faults for gpu in gpus_of(place.process, scene.evidence.gpus))
    ]
    if (scene.stalled or spinning) and 0 < len(faulty) < len(ranks):
        summary = state_of(faulty, "on a GPU with a fault") + scene.others_wait(faulty)
        return Ruling("straggler", "device", "likely", summary, faulty)
    asleep = all(place.steady_for > 2 and place.stack and not place.stack.active for place in ranks)
    if scene.unseen or not (
        scene.stalled or spinning or (asleep and len(groups) > 1 and not scene.in_engine)
    ):
        return None
    if len(groups) == 1:
        summary = state_of(ranks) + (", and the GPUs spin" if spinning else ", and no rank differs")
        return Ruling("deadlock", "below_python", "likely" if spinning else "weak", summary)
    most = groups[0]
    in_p2p = _POINT_TO_POINT.search(most[0].call)
    culprits = ranks if in_p2p or 2 * len(most) <= len(ranks) else [p for group in groups[1:] for p in group]
    summary = "all ranks wait, at places that differ: " + "; ".join(map(state_of, groups[:3]))
    return Ruling("deadlock", "mismatch", "weak", summary, culprits)


def _idle(scene: Scene) -> Ruling | None:
    resting = [place for place in scene.ranks if place.doing == "idle_loop"]
    pending = scene.evidence.pending
    if not resting or scene.stalled or pending:
        return None
    # An idle SGLang stage keeps passing empty batches on, so only its metrics show that there is no work.
    busy = [place for place in scene.members if place.doing not in ("idle_loop", None)]
    if busy and not (pending == 0 and all(place.is_rank and place.waits for place in busy)):
        return None
    return Ruling("idle", "no_work", "weak", state_of(resting, "waiting for new work"))


RULES = (_dead, _stopped, _raised, _silent, _outside_communication, _all_wait, _idle)
