"""GPUs that device marks show to stand still, where no wait leads to one of them alone."""

from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER
from wedgewatch.analyzers.observe import marks
from wedgewatch.analyzers.observe.observation import Actor
from wedgewatch.analyzers.report import positions
from wedgewatch.analyzers.report.phrases import at, duration, fold_waits, sentence, verb, who_has, who_is
from wedgewatch.analyzers.rules import devices
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.history import Op
from wedgewatch.evidence.table import column

_MARKS_IN_GRAPHS = (
    "marks inside CUDA graphs: with `device_marks=graphs`, the report names the rank and the op in the replay"
)


def find(waits: Waits, processes: list[ProcessView]) -> Finding | None:
    """Names the GPUs that stand still among one replica's `processes`, none of whose hosts is stuck."""
    ranks = [process for process in processes if process.rank is not None and not process.gone]
    if not any(map(marks.has_marks, ranks)) or any(waits.gpu(p).error for p in ranks):
        return None
    free = [p for p in ranks if marks.has_marks(p) and _stands_still(p) and not _lacks_a_peer(waits, p)]
    replays = {p: op for p in free if (op := marks.replay_under_way(p)) and p.age(op.posted) >= FROZEN_AFTER}
    if replays:
        return _in_replays(waits, replays, ranks)
    # A GPU that is idle before an op waits for a word or an event, which the one that spins may owe it.
    spinning = devices.spinning(waits, free)
    is_alone = len(spinning) == 1 < len(ranks) and _is_outside_all_ops(waits, spinning[0])
    held = spinning if is_alone else [process for process in free if process in waits.gpu_peers.short]
    if not held or devices.computing(waits, ranks):
        return None
    return _finish(waits, _stalled(waits, held), held)


def complete(waits: Waits, finding: Finding, ends: list[Actor]) -> None:
    """Adds what the marks say to the finding on the actors at which the waits end."""
    short = [actor.process for actor in ends if actor.queue and actor.process in waits.gpu_peers.short]
    if short:
        waiting = [blocked.process for blocked in waits.waiting_for(short) if blocked.stream]
        if there := [p for p in waiting if not all(stream.is_ahead for stream in waits.streams.busy(p))]:
            finding.evidence.append(
                f"Device marks show that {who_has(there)} got to the op that"
                f" {who_has(short)} enqueued and not reached."
            )
        _add_gap(finding, short)
    if len(short) == len(ends) and finding.cause is causes.DEVICE:
        devices.weigh_long_kernel(waits, finding, short)


def has_work_left(process: ProcessView) -> bool:
    """Whether its GPU has yet to reach a mark, so that its host may be polling for that GPU."""
    return any(mark in ("ahead", "inside") for mark in column(process.recording.ops, "mark"))


def _stands_still(process: ProcessView) -> bool:
    return process.age(process.recording.device_moved_at) >= FROZEN_AFTER


def _lacks_a_peer(waits: Waits, process: ProcessView) -> bool:
    """Whether its GPU may be in an op that some other has not got to."""
    streams = waits.streams
    return any(
        not stream.is_ahead
        and (stream.is_waited_for or stream.op.kind == "collective")
        and (waits.gpu_peers.of(stream).absent or streams.some_side_is_ahead(stream))
        for stream in streams.busy(process)
    )


def _is_outside_all_ops(waits: Waits, process: ProcessView) -> bool:
    """Whether its GPU is surely in no op. That can't be told with ops from C++, which have no marks."""
    return not (waits.streams.is_doubted(process) or any(group.hides for group in process.recording.groups))


def _stalled(waits: Waits, held: list[ProcessView]) -> Finding:
    places = {process: positions.place_of(waits, process) for process in held}
    summary = f"{who_is(held)} stalled on the GPU {places[held[0]]}".rstrip()
    return Finding(
        causes.DEVICE,
        sentence("; ".join(filter(None, [summary, _others(waits, held)]))),
        held,
        states=dict.fromkeys(held, causes.DEVICE.name),
        sites={process: place.site for process, place in places.items()},
    )


def _others(waits: Waits, held: list[ProcessView]) -> str:
    hosts = (waits.blocked.get(Actor.host(process)) for process in waits.job.ranks if process not in held)
    return fold_waits(waits.job, [blocked for blocked in hosts if blocked and blocked.frozen], most=2)


def _in_replays(waits: Waits, replays: dict[ProcessView, Op], ranks: list[ProcessView]) -> Finding | None:
    inside = list(replays)
    first, replay = inside[0], replays[inside[0]]
    place = f"{replay.name}{at(replay.site)}"
    lasted = duration(min(p.age(max(op.posted, p.recording.device_moved_at)) for p, op in replays.items()))
    if busy := devices.computing(waits, inside):
        summary = f"{who_is(busy)} computing on the GPU, {lasted} into {place}"
        return Finding(causes.COMPUTING, sentence(summary), busy, "progress_clock")
    spinning = devices.spinning(waits, inside)
    if spinning and any(waits.gpu(process).state == "idle" for process in inside):
        return None
    if len(inside) < len(ranks) and devices.computing(waits, ranks):  # they may wait for it, out of sight
        return None
    # One whose GPU is not seen may be what they all wait for.
    has_others = len(inside) < len(ranks) or _other_replicas_are_free(waits, ranks)
    told_apart = has_others and all(map(marks.has_marks, ranks)) and not waits.job.unseen
    if told_apart and inside == [first]:
        finding = _stalled(waits, inside)
    else:
        summary = f"The {verb(inside, 'GPU', 'GPUs')} of {who_has(inside)} stood"
        summary += f" inside {place} for {lasted}"
        summary += ", and the fault is in at least one of them." if told_apart else "."
        sites = {process: op.site for process, op in replays.items()}
        finding = Finding(causes.GRAPH_REPLAY, summary, inside * told_apart, sites=sites)
        finding.evidence += map(sentence, filter(None, [_others(waits, [])]))
    _add_gap(finding, inside)
    return _finish(waits, finding, inside)


def _other_replicas_are_free(waits: Waits, ranks: list[ProcessView]) -> bool:
    """Whether the job has more ranks, and none of them stands in a replay that these may be waiting for."""
    others = set(waits.job.ranks).difference(ranks)
    return bool(others) and all(
        marks.has_marks(p) and not (p.out or (marks.replay_under_way(p) and _stands_still(p))) for p in others
    )


def _add_gap(finding: Finding, processes: list[ProcessView]) -> None:
    """Says so if marks inside graphs would tell more about one of these."""
    if any(p.recording.device_marks == "eager" and marks.replay_under_way(p) for p in processes):
        finding.missing.append(_MARKS_IN_GRAPHS)


def _finish(waits: Waits, finding: Finding, held: list[ProcessView]) -> Finding:
    finding.alarm = "progress_clock"
    others = [process for process in waits.job.ranks if process not in held]
    shown = [*held[: devices.PLACES_SHOWN], *others[: devices.PLACES_SHOWN]]
    finding.evidence += positions.lines(waits, shown)
    devices.weigh_long_kernel(waits, finding, held)
    return finding
