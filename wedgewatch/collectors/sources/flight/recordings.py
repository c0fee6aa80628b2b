"""Turn the dumps of all ranks into recordings, and say whether they show stuck work."""

from collections import defaultdict

from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.base import Found
from wedgewatch.collectors.sources.flight import ranks, unpickle
from wedgewatch.collectors.sources.flight.dump import Dump
from wedgewatch.collectors.sources.flight.habits import usual_lateness
from wedgewatch.collectors.sources.flight.lineup import Traces
from wedgewatch.collectors.sources.flight.timing import read_timing
from wedgewatch.collectors.sources.flight.trace import Trace
from wedgewatch.collectors.sources.flight.waits import Waits
from wedgewatch.collectors.sources.prefixes import Speaker
from wedgewatch.evidence.history import FLIGHT_RECORDER, Channel, Group, Recording, Wait
from wedgewatch.evidence.ranks import name_ranks

_LONG_ENOUGH = 60.0  # stands for a stall of unknown length, and is never printed


def add_recordings(files: list[Found]) -> None:
    unpickle.CHILD.close()
    holders = {found.file: found for found in files if found.flight}
    if not holders:
        return
    first = next(iter(holders.values()))
    complaints: dict[str, list[Dump]] = defaultdict(list)
    dumps = [dump for found in holders.values() for dump in found.flight]
    by_rank = ranks.assign(dumps, lambda dump, problem: complaints[problem].append(dump))
    for problem, (dump, *more) in list(complaints.items())[: limits.FINDINGS_KEPT]:
        also = f" (and {len(more)} more like it)" if more else ""
        holders[dump.file].complain(f"its flight-recorder dump {problem}{also}")
    if not by_rank:
        return

    traces = Traces(by_rank)
    timing = read_timing(traces)
    waits = Waits(traces)
    silent = _sole_missing_rank(traces, waits)
    shown = timing.taken_at is not None or silent is not None or _show_stuck_work(waits)
    told = any(found.known_stalled for found in files)
    if timing.taken_at is None and not timing.moving and _rest_on_gloo_dumps_alone(files, dumps):
        timing.moving = usual_lateness(traces, waits)
    stalled = told or waits.mismatched or (shown and not timing.moving)
    latest = max(dump.latest for dump in dumps)
    for rank, trace in traces.of.items():
        recording = _recording(trace, waits)
        recording.timeless = timing.taken_at is None
        recording.seen_at = timing.taken_at or latest + (_LONG_ENOUGH if stalled else 0.0)
        holders[by_rank[rank][0].file].process(Speaker(rank=rank)).recording = recording
    if silent is not None and stalled:
        first.process(Speaker(rank=silent, name=f"rank {silent}")).recording = _silence(silent, traces, waits)
        first.note("flight silence", f"Rank {silent} left no dump, though all the others did.")
    first.known_stalled |= stalled
    first.world_size = max(first.world_size, traces.size)
    if timing.moving and not told:
        first.note("flight timing", timing.moving)
    if stalled and timing.taken_at is None and not (told or waits.mismatched):
        first.problems.append("the time of the dumps: the verdict takes it that the job was hanging by then")
    first.problems += _gaps(traces, dumps)


def _rest_on_gloo_dumps_alone(files: list[Found], dumps: list[Dump]) -> bool:
    """NCCL's are written at a timeout, but these by hand at any moment."""
    stacks = any(process.dumps for found in files for process in found.processes.values())
    return not stacks and not any(dump.on_device for dump in dumps)


def _show_stuck_work(waits: Waits) -> bool:
    """Any running job has ops in flight. A stuck one has ranks that wait for another."""
    held = {(each.lane, each.op.seq): each for each in waits.held_by.values() if not each.overtaken}
    behind = (t.entered[each.lane] - t.finished[each.lane] for t, each in waits.stalled_devices.items())
    return any(map(waits.lacks_a_seen_rank, held.values())) or max(behind, default=0) > 1


def _sole_missing_rank(traces: Traces, waits: Waits) -> int | None:
    """The one rank with no dump, if every wait ends there. Of several, any could be a mere waiter."""
    missing = set(range(traces.size)) - set(traces.of)
    if len(missing) != 1 or len(traces.of) < 2 or len(waits.held_by) < len(traces.of) or waits.mismatched:
        return None
    (rank,) = missing
    held = {(each.lane, each.op.seq): each for each in waits.held_by.values()}.values()
    ends = [each for each in held if not waits.lacks_a_seen_rank(each)]
    return rank if ends and all(rank in traces.ranks_on(each.lane) for each in ends) else None


def _recording(trace: Trace, waits: Waits) -> Recording:
    begun = waits.begun[trace]
    recording = Recording(source=FLIGHT_RECORDER, wall_offset=0.0, ops=trace.ops)
    for name, group in trace.groups.items():
        group.entered, group.finished = trace.entered[name,], trace.finished[name,]
        group.completed = group.finished if group.backend != "gloo" else None
        group.started = begun.get((name,))
        recording.groups.append(group)
    for lane, entered in trace.entered.items():
        if len(lane) == 3:
            name, sender, receiver = lane
            channel = (
                Channel(name, "send", receiver) if sender == trace.rank else Channel(name, "recv", sender)
            )
            channel.entered, channel.finished = begun.get(lane, entered), trace.finished[lane]
            recording.channels.append(channel)
    if pending := waits.held_by.get(trace):
        recording.waits.append(Wait(pending.op, pending.op.posted, pending.op.site, inferred=True))
    return recording


def _silence(rank: int, traces: Traces, waits: Waits) -> Recording:
    """It is taken to have stopped just short of the ops that its peers wait in."""
    recording = Recording(source="silence")
    held = waits.held_by.values()
    for name, members in traces.members.items():
        if rank in members:
            level = min(traces.of[peer].finished[name,] for peer in members if peer != rank)
            reached = min((each.op.seq - 1 for each in held if each.lane == (name,)), default=level)
            recording.groups.append(Group(name, members, entered=reached, finished=reached))
    return recording


def _gaps(traces: Traces, dumps: list[Dump]) -> list[str]:
    gaps = []
    if not all(dump.on_device for dump in dumps):
        gaps.append(
            "gloo's sends and receives, which the flight recorder leaves out: a rank in one seems free"
        )
    if not traces.stated_size:
        gaps.append(f"the number of ranks: one above {traces.size - 1} that left no dump can't be seen")
    for name in sorted(traces.guessed):
        members = traces.members[name]
        if any(each.lane == (name,) for rank in members for each in traces.of[rank].pending):
            gaps.append(f"the members of group {name}, which are not listed; {name_ranks(members)} assumed")
    return gaps[: limits.FINDINGS_KEPT]
