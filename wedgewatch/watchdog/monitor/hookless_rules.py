"""How much the verdict on a job without rings weighs. The analyzers name a shape; time makes it an alarm."""

import re
import time
import zlib
from collections.abc import Collection, Sequence

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.analyzers.gpu import gpu_state, gpus_of
from wedgewatch.analyzers.phrases import count, duration
from wedgewatch.analyzers.stack_rules import Scene
from wedgewatch.collectors.engine_metrics import Load
from wedgewatch.evidence.process import Evidence, Trigger
from wedgewatch.evidence.verdict import Verdict, VerdictKind
from wedgewatch.watchdog.monitor.results import Trace

Readings = Sequence[tuple[float, dict[str, Load]]]
_NEEDS_EVERYONE = re.compile("reduce|gather|all_to_all|barrier|init_process_group|new_group")


def judge(
    evidence: Evidence, loads: Readings, earlier: Trace, stall_after: float, woke: Collection[str] = ()
) -> tuple[Verdict, Trace]:
    """`woke` has the ids of the processes whose main thread ran and slept again between the samples."""
    now = time.monotonic()
    trace = Trace(_flat_since(loads, earlier.tokens))
    flat_for = max((loads[-1][0] - since for _, since in trace.tokens.values()), default=0.0)
    if loads:
        evidence.pending = sum(load.pending for load in loads[-1][1].values())
    scene = Scene(evidence)
    if scene.ranks and all(
        len(place.stacks) > 1 and place.steady_for == len(place.stacks) for place in scene.ranks
    ):
        where = [(place.process.pid, place.frame and place.frame.site) for place in scene.ranks]
        digest = zlib.crc32(ascii(where).encode())
        trace.places = earlier.places if earlier.places and earlier.places[0] == digest else (digest, now)
    still_for = now - trace.places[1] if trace.places else 0.0
    own_gpus = [gpu for process in evidence.processes for gpu in gpus_of(process, evidence.gpus)]
    computing = any(gpu_state(gpu) == "computing" for gpu in own_gpus or evidence.gpus)
    flat = flat_for >= stall_after
    evidence.known_stalled = flat and still_for >= stall_after and not computing
    verdict = analyze(evidence) if evidence.processes else _from_metrics_alone(evidence)
    verdict.stalled_for = flat_for if trace.tokens else None
    if verdict.cause == "stopped":
        # An engine's gauges stay at zero when it is stopped while idle, and requests then hang unseen.
        _weigh(verdict, critical=bool(scene.waiting or evidence.pending or scene.in_engine), trigger="state")
    elif _tokens_advance(loads) and not flat:
        _calm(verdict, "healthy", "progress", "The engine's token counts advance.")
    elif verdict.wedged and (flat or not _may_be_well(verdict, scene, computing, woke)):
        at_work = any(place.stack and place.stack.active and not scene.waits(place) for place in scene.ranks)
        sure = evidence.known_stalled and verdict.confidence != "weak" and verdict.cause != "compiling"
        _weigh(verdict, critical=sure and not at_work, trigger="progress_clock")
    elif flat:
        pending = count(evidence.pending or 0, "request")
        summary = f"{pending} pending and no token for {duration(flat_for)}; a long prefill looks the same."
        _calm(verdict, "inconclusive", "flat_tokens", summary)
        verdict.severity = "warning"
    elif evidence.pending == 0:
        _calm(verdict, "idle", "no_work", "The engine's metrics show no request.")
    elif verdict.wedged:
        _calm(verdict, "inconclusive", "no_feed", f"It may be idle or at work: {_lower(verdict.summary)}")
    if trace.tokens and flat and verdict.wedged:
        verdict.evidence.append(
            f"Requests are pending, and no token has been counted for {duration(flat_for)}."
        )
    return verdict, trace


def _flat_since(loads: Readings, known: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    for at, replicas in loads:
        known = {
            name: known[name] if name in known and known[name][0] == load.tokens else (load.tokens, at)
            for name, load in replicas.items()
            if load.pending
        }
    return known if loads else {}


def _tokens_advance(loads: Readings) -> bool:
    return len({sum(load.tokens for load in replicas.values()) for _, replicas in loads}) > 1


def _may_be_well(verdict: Verdict, scene: Scene, computing: bool, woke: Collection[str]) -> bool:
    """An idle server's first rank waits for a request, and its peers for that rank to pass it on."""
    pending = scene.evidence.pending
    if verdict.verdict == "dead_rank" or scene.gpus_spin():
        return False
    waits_for_input = verdict.verdict == "straggler" and not any(
        _NEEDS_EVERYONE.search(place.call) for place in scene.waiting
    )
    # Behind a slow rank, the others are nearly always found in the same call, though each time a new one.
    gets_on = bool(scene.waiting) and all(place.process.id in woke for place in scene.waiting)
    return computing or pending is not None or waits_for_input or gets_on


def _weigh(verdict: Verdict, critical: bool, trigger: Trigger) -> None:
    verdict.severity = "critical" if critical else "warning"
    if critical:
        verdict.alarm, verdict.trigger = True, trigger


def _calm(verdict: Verdict, kind: VerdictKind, cause: str, summary: str) -> None:
    verdict.verdict, verdict.cause, verdict.summary = kind, cause, summary
    verdict.confidence, verdict.severity = "weak", "ok"
    verdict.culprits, verdict.culprit_ids, verdict.next_steps = [], [], []
    for line in verdict.processes:
        line.role = "bystander"


def _lower(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:]


def _from_metrics_alone(evidence: Evidence) -> Verdict:
    return Verdict(
        verdict="inconclusive",
        cause="no_rings",
        confidence="weak",
        trigger="manual",
        summary=f"{count(evidence.pending or 0, 'request')} pending; a later check will tell more.",
        missing=["the server's processes: none that this check may look at listens on that port"],
        job=evidence.job,
    )
