"""Waits that no peer's host holds up, and that still don't finish: the fault is in a GPU or a transport."""

from collections.abc import Iterable

from wedgewatch.analyzers.job.process import RECENT_OPS, ProcessView
from wedgewatch.analyzers.observe.stacks import IN_TORCH, LAUNCH
from wedgewatch.analyzers.observe.streams import last_sync
from wedgewatch.analyzers.report import positions
from wedgewatch.analyzers.report.phrases import at, fold_waits, how_long, sentence, who, who_is
from wedgewatch.analyzers.rules.finding import Finding, weakest
from wedgewatch.analyzers.waits.blocked import Blocked
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.history import Op

_LONG_KERNEL = "GPU samples that show spinning, without which this may be one long kernel"
_NO_LONG_COMPUTE = "Long compute: the GPUs show no memory activity and draw far less than their cap."
_NO_MARKS = "device marks, which show how far each GPU has got: `device_marks` or `device_hooks` is off"
_FAULT = "reports a fault"
PLACES_SHOWN = 8  # processes


def computing(waits: Waits, processes: Iterable[ProcessView]) -> list[ProcessView]:
    return [process for process in processes if waits.gpu(process).state == "working"]


def spinning(waits: Waits, processes: Iterable[ProcessView]) -> list[ProcessView]:
    return [process for process in processes if waits.gpu(process).state == "waiting"]


def are_sampled(waits: Waits, processes: Iterable[ProcessView]) -> bool:
    """Whether it is known of each of these what its GPU does. One that is gone has none."""
    return all(process.gone or waits.gpu(process).state != "unknown" for process in processes)


def describe(waits: Waits, inside: list[Blocked]) -> Finding:
    """Says whose GPU or transport holds up the waits `inside`, which lead to nobody."""
    job = waits.job
    processes = list(dict.fromkeys(blocked.process for blocked in inside))
    shown = [waits.shown(blocked) for blocked in inside]
    spin = spinning(waits, job.processes)
    why, odd = _odd_ones(waits, inside, bool(spin))
    # One that is idle before an op waits for a word or an event, as one that spins does.
    owed = [p for p in processes if p in waits.gpu_peers.short and waits.gpu(p).state == "idle"]
    all_wait = len(spin) + len(owed) >= len(processes)
    busy = computing(waits, processes) or computing(waits, job.ranks if all_wait else ())
    # Counts and samples lag behind marks: a rank that has just been handed the work still looks stuck.
    if busy and (why != _FAULT or set(odd) & set(busy)):
        finding = describe_computing(waits, busy, shown)
    elif odd:
        theirs = fold_waits(job, [blocked for blocked in shown if blocked.process in odd], most=2)
        finding = Finding(causes.DEVICE, f"The device or transport of {who(odd)} {why}: {theirs}.", odd)
    else:
        finding = _nobody(waits, shown, bool(spin))
    finding.alarm, finding.basis = "progress_clock", weakest(inside)
    if spin and not busy:
        finding.ruled_out.append(_NO_LONG_COMPUTE)
    elif not busy and _may_be_one_long_kernel(waits, shown, odd):
        finding.unconfirmed = finding.excused = True
        finding.missing.append(_LONG_KERNEL)
    _add_replays(shown, finding)
    finding.evidence += positions.lines(waits, finding.culprits[:PLACES_SHOWN] or processes[:PLACES_SHOWN])
    if not finding.culprits and any(process.recording.device_marks == "off" for process in processes):
        finding.missing.append(_NO_MARKS)
    return finding


def weigh_long_kernel(waits: Waits, finding: Finding, held: list[ProcessView]) -> None:
    """Makes the finding a warning, unless samples show that the `held` GPUs are not just computing."""
    if not are_sampled(waits, held) and not any(waits.gpu(process).error for process in held):
        finding.unconfirmed = finding.excused = True
        finding.missing.append(_LONG_KERNEL)
    elif spinning(waits, held):
        finding.ruled_out.append(_NO_LONG_COMPUTE)


def describe_computing(waits: Waits, busy: list[ProcessView], shown: list[Blocked]) -> Finding:
    lead = f"{who_is(busy)} computing on the GPU, after {how_long(*shown)}"
    return Finding(
        causes.COMPUTING, sentence(f"{lead}: {fold_waits(waits.job, shown)}"), busy, "progress_clock"
    )


def _odd_ones(waits: Waits, inside: list[Blocked], some_spin: bool) -> tuple[str, list[ProcessView]]:
    """The processes whose GPU or transport stands out, and how."""
    gpus = {blocked.process: waits.gpu(blocked.process) for blocked in inside}
    faulty = [process for process, gpu in gpus.items() if gpu.error]
    alone = [
        b.process
        for b in inside
        if b.peers.view and b.peers.present == [b.process] and len(b.peers.view.members) > 1
    ]
    # Its own kernels keep it from the op that the others wait in. In a graph, they may be waiting for a peer.
    awaited = [
        b.process
        for b in inside
        if b.op is b.call and b.on_gpu and not b.stream and b.process.recorded and b.process in waits.lacked
    ]
    for why, found in (
        (_FAULT, faulty if len(faulty) < len(waits.job.ranks) else []),
        ("has not finished what its peers have", alone),
        ("is idle while others spin", [p for p, gpu in gpus.items() if some_spin and gpu.state == "idle"]),
        (
            "has not finished the work before the op that others wait in",
            [p for p in awaited if not _last_replay(p)],
        ),
    ):
        if found:
            return why, list(dict.fromkeys(found))
    return "", []


def _nobody(waits: Waits, shown: list[Blocked], some_spin: bool) -> Finding:
    calls = [blocked.call for blocked in shown if blocked.call.kind in ("sync", "replay")]
    in_sync = any(call.name not in (LAUNCH, IN_TORCH) for call in calls) and waits.job.shows.every_wait
    spin = ", while the GPUs spin" if some_spin else ""
    return Finding(
        causes.HOST_SYNC if in_sync else causes.BELOW_PYTHON,
        f"Nothing has finished below Python for {how_long(*shown)}{spin}: {fold_waits(waits.job, shown)}.",
    )


def _may_be_one_long_kernel(waits: Waits, shown: list[Blocked], odd: list[ProcessView]) -> bool:
    if any(blocked.seen.timed_out for blocked in shown) or any(waits.gpu(p).error for p in odd):
        return False
    if waits.job.logged("stall"):  # the engine's own timeout has passed
        return False
    recent = (op for blocked in shown for op in blocked.process.recording.ops[-8:])
    return any(blocked.on_gpu for blocked in shown) or any(op.state == "enqueued" for op in recent)


def _last_replay(process: ProcessView) -> Op | None:
    """The last launch of a graph, unless its GPU is known to have finished that."""
    ops = process.recording.ops
    replay = next((op for op in reversed(ops[-8 * RECENT_OPS :]) if op.kind == "replay"), None)
    return replay if replay and replay.mark != "passed" and replay.number > last_sync(process) else None


def _add_replays(shown: list[Blocked], finding: Finding) -> None:
    replays: dict[str, list[ProcessView]] = {}
    for blocked in shown:
        if (replay := _last_replay(blocked.process)) and not _ran_after(blocked, replay):
            sync = blocked.call
            after = f", before {sync.name}{at(blocked.site)}" if sync.kind == "sync" else ""
            replays.setdefault(f"{replay.name}{at(replay.site)}{after}", []).append(blocked.process)
    for place, processes in list(replays.items())[:3]:
        finding.evidence.append(
            f"The last graph launch of {who(processes)}, which may be unfinished, is {place}."
        )
    if replays:
        finding.evidence.append(
            "Ops inside a CUDA graph run no Python, so they leave no stamps as they finish."
        )
        if finding.cause.kind == "deadlock":
            finding.cause = causes.GRAPH_REPLAY


def _ran_after(blocked: Blocked, replay: Op) -> bool:
    """torch has counted an op as completed that was posted after the replay."""
    last = blocked.stream and blocked.stream.ops.get(blocked.stream.completed or 0)
    return bool(last and last.number > replay.number)
