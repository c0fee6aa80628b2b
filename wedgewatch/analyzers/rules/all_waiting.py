"""Every rank waits, and some of the waits don't say for whom. Their places are all there is to compare."""

import re

from wedgewatch.analyzers.compare.alignment import odd_ones_out
from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.observation import Actor
from wedgewatch.analyzers.observe.pipeline import FROM_STAGE_BEFORE
from wedgewatch.analyzers.report.confidence import ENOUGH_LOOKS
from wedgewatch.analyzers.report.phrases import fold_waits
from wedgewatch.analyzers.report.undecided import NEXT_TIME
from wedgewatch.analyzers.rules import devices
from wedgewatch.analyzers.rules.finding import Finding, weakest
from wedgewatch.analyzers.waits.blocked import Blocked
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes

USUAL_FOR_EACH_ODD = 3  # ranks
_POINT_TO_POINT = re.compile("send|recv|receive|point_to_point|p2p|_pp_")


def find(waits: Waits, stalled: bool) -> Finding | None:
    """Names the ranks that wait at another place than the rest, or else the GPUs that all wait for."""
    job = waits.job
    ranks = [process for process in job.ranks if process.known]
    waiting = [blocked for process in ranks if (blocked := waits.blocked.get(Actor.host(process)))]
    if len(waiting) < max(len(ranks), 2) or any(blocked.seen.moved for blocked in waiting):
        return None
    if job.unseen and not (stalled and _stands_without_the_unseen(job, waiting)):
        return None
    only_errors = all(blocked.peers is waits.unnamed for blocked in waiting)
    # Those that log an error needn't be all the ranks, and one that has lost a peer shows another.
    if only_errors and any(
        b.seen.lost_peer or (b.seen.error and not b.process.info.world_size) for b in waiting
    ):
        return None
    if all(blocked.seen.state == "idle" for blocked in waiting):
        return None
    places = _by_place(waiting)
    spin = len(devices.spinning(waits, ranks)) == len(ranks)
    asleep = all(
        b.seen.looks >= ENOUGH_LOOKS and b.process.series.stack and not b.process.series.stack.active
        for b in waiting
    )
    if not (stalled or spin or (asleep and len(places) > 1 and not job.in_engine)):
        return None
    if any(b.op.kind == "sync" for b in waiting) and not all(b.process.series.stack for b in waiting):
        places = [waiting]  # a sync may be behind any op
    # Ranks run ahead of a stuck GPU by different amounts, and later stages only wait for them.
    first = [blocked for blocked in waiting if blocked.op.name != FROM_STAGE_BEFORE]
    if first and all(blocked.op.kind == "sync" for blocked in first) and not _odd_in_a_stage(job, first):
        waiting, places = first, [first]
    if len(places) == 1 or any(waits.gpu(process).error for process in ranks):
        finding = devices.describe(waits, waiting)
        finding.alarm = None
        finding.looks = ENOUGH_LOOKS * spin
        finding.unconfirmed |= not spin and finding.cause.kind == "deadlock"
        return finding
    # The stages of a pipeline are at different places by design, so none of them is the odd one.
    is_telling = _are_two_sides(places) and not _is_transfer(places[0][0])
    culprits = _odd_in_a_stage(job, waiting) or (
        odd_ones_out([[blocked.process for blocked in place] for place in places]) if is_telling else ranks
    )
    if len(culprits) == len(ranks) > 2:
        # Behind a failed GPU, too, every rank times out in some op.
        return _none_stands_out(waits, waiting) if any(p.series.stack for p in ranks) else None
    summary = f"All ranks wait, at places that differ: {fold_waits(job, waiting, first=set(culprits))}."
    return Finding(causes.MISMATCH, summary, culprits, basis=weakest(waiting), unconfirmed=True)


def _none_stands_out(waits: Waits, waiting: list[Blocked]) -> Finding:
    """Some of them wait for each other, and any of the rest may only wait behind those."""
    places = fold_waits(waits.job, waiting)
    return Finding(
        causes.CYCLE,
        f"All ranks wait, at places that differ, and nothing shows which of them hold up the rest: {places}.",
        basis=weakest(waiting),
        unconfirmed=True,
        missing=["the peers of these waits, which a stack doesn't show"],
        next_steps=[
            "Read these lines for whom each call waits, and look for the ranks that wait for each other.",
            NEXT_TIME,
        ],
    )


def _are_two_sides(places: list[list[Blocked]]) -> bool:
    """Whether these places can be the two sides of one op, so that the smaller has gone wrong.

    A third place shows that some ranks only wait behind others, and a sync may be behind any op.
    """
    return len(places) == 2 and not any(place[0].op.kind == "sync" for place in places)


def _odd_in_a_stage(job: Job, waiting: list[Blocked]) -> list[ProcessView]:
    """The few ranks that are at another place than the many of their own stage.

    An engine's stage runs in step, so there any other place tells.
    """
    stages = grouped((blocked.process.info.position.get("pp", 0), blocked) for blocked in waiting)
    odd = []
    for stage in stages.values():
        usual, *others = places = _by_place(stage)
        if not (job.in_engine or _are_two_sides(places)):
            continue
        # One rank of a stage receives for all, which wait for it in a broadcast.
        rest = [b.process for place in others for b in place if len(stages) == 1 or not _is_transfer(b)]
        if len(usual) >= USUAL_FOR_EACH_ODD * len(rest) and not _is_transfer(usual[0]):
            odd += rest
    return odd


def _is_transfer(blocked: Blocked) -> bool:
    return bool(_POINT_TO_POINT.search(blocked.op.name))


def _stands_without_the_unseen(job: Job, waiting: list[Blocked]) -> bool:
    """Whether one host's stacks are enough: a rank stands out among them, or all wait for their GPUs."""
    if not all(blocked.process.series.stack and not blocked.seen.error for blocked in waiting):
        return False
    return bool(_odd_in_a_stage(job, waiting)) or all(blocked.op.kind == "sync" for blocked in waiting)


def _by_place(waiting: list[Blocked]) -> list[list[Blocked]]:
    """The waits at each place, the commonest first: by their stacks if all have one, else by their ops."""
    if all(blocked.process.series.stack for blocked in waiting):
        places = grouped((blocked.process.series.place, blocked) for blocked in waiting)
    else:
        places = grouped((blocked.op.name, blocked) for blocked in waiting)
    return sorted(places.values(), key=len, reverse=True)
