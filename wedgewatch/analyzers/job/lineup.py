"""Lines up records that another tool saved, such as flight-recorder dumps, so that they can be compared.

Such a record may begin in the middle of the job, may not list a group's members, and doesn't say when it was
saved. This fills each gap from the peers' records. It changes copies, and never the evidence itself.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from wedgewatch.analyzers.job import backends
from wedgewatch.analyzers.job.backends import ROOTED
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.evidence.history import OPPOSITE, UNKNOWN_OP, Channel, Group, Op, Saved
from wedgewatch.evidence.ranks import name_ranks
from wedgewatch.evidence.table import select

FURTHEST_APART = 2048  # ops; a count that is further from its peers' is not one of collectives
FRESH_FOR = 0.5  # seconds from a job's last op; files written sooner show no stall
WRITTEN_WITHIN = 15.0  # seconds from a timeout to the dump that it brings
STANDSTILL = 20.0  # seconds with no new op, which show a stall
_ROUNDING = 1.0  # seconds; tar and some file systems keep whole ones
_TOO_SOON = "The dumps were taken within a second of the job's last op, too soon to show a stall."

Parts = dict[ProcessView, Group]


@dataclass
class Lineup:
    """What the records say as a whole that hold every op, and no running clock. Most jobs have none."""

    processes: list[ProcessView]
    dated: bool = False  # their time is known, because the job had stood still for long by then
    moving: str = ""  # why the job seems to have been running
    unaligned: set[str] = field(default_factory=set)  # groups whose messages may be paired wrongly
    gaps: list[str] = field(default_factory=list)


def line_up(everyone: list[ProcessView]) -> Lineup:
    processes = [process for process in everyone if process.recording.saved]
    lineup, groups = Lineup(processes), defaultdict[str, Parts](dict)
    if not processes:
        return lineup
    for process in processes:
        own = process.recording
        process.recording = replace(
            own,
            groups=list(map(replace, own.groups)),
            channels=list(map(replace, own.channels)),
        )
        for group in process.recording.groups:
            groups[group.name][process] = group
    by_rank = {process.rank or 0: process for process in processes}
    size = max(max(by_rank) + 1, processes[0].info.world_size or 0)
    for name, parts in sorted(groups.items()):
        _add_members(name, parts, by_rank, size, lineup)
        _fill_in_counts(parts)
    _number_transfers(by_rank, {process.rank: process for process in everyone if process.shows.timeline})
    lineup.unaligned = {name for name, parts in groups.items() if not _transfers_add_up(name, parts, by_rank)}
    _date(lineup, groups, by_rank)
    return lineup


def _unfinished(process: ProcessView) -> Sequence[Op]:
    return select(process.recording.ops, lambda op: op.state != "done")


def _saved(process: ProcessView) -> Saved:
    return process.recording.saved or Saved()


def _add_members(name: str, parts: Parts, by_rank: dict[int, ProcessView], size: int, lineup: Lineup) -> None:
    """Gives the group one list of members, and each member a part in it. A dump lists only groups in use."""
    first, users = next(iter(parts.values())), [process.rank or 0 for process in parts]
    members = next((part.members for part in parts.values() if part.members), ())
    if not members and name.partition("#")[0] == "0":
        members = tuple(range(size))
    elif not members:
        waiting = [part for part in parts.values() if part.finished < part.entered]
        # If its users all sit in its first op, and one rank is in no op, that is who it lacks.
        in_first_op = len(waiting) == len(parts) and not any(part.finished for part in waiting)
        free = [rank for rank, process in by_rank.items() if not _unfinished(process)] if in_first_op else []
        members = (*users, *(free if len(free) == 1 and len(by_rank) == size else ()))
        if waiting:
            lineup.gaps.append(
                f"the members of group {name}, which are not listed; {name_ranks(members)} assumed"
            )
    members += tuple(sorted(set(users) - set(members)))
    for process in filter(None, map(by_rank.get, members)):
        if process not in parts:
            # gloo lists no group whose entries have all been overwritten.
            overwritten = not (backends.named(first.backend).only_enqueues or _saved(process).whole)
            parts[process] = Group(
                name, label=first.label, backend=first.backend, completed=first.completed and 0
            )
            parts[process].counts = "unknown" if overwritten and process.recording.ops else "exact"
            process.recording.groups.append(parts[process])
        parts[process].members = members


def _fill_in_counts(parts: Parts) -> None:
    """Gives the ranks that have no entry on the group a count that fits their peers'."""
    unsure = {process: part for process, part in parts.items() if part.counts != "exact"}
    exact = [part for part in parts.values() if part.counts == "exact"]
    loose = [part for part in unsure.values() if part.counts == "loose"]
    if waiting := [part for part in exact if part.finished < part.entered]:
        level = min(part.finished for part in waiting)
        most = max(part.entered for part in waiting)
        # A rank that has got further than those that wait has enqueued no more than a launch queue holds.
        loose = [part for part in loose if level - FURTHEST_APART <= part.entered <= most + FURTHEST_APART]
    elif any(process.recording.ops for process in parts):
        level, loose = max((part.entered for part in exact), default=0), []
    else:  # the dumps were taken without entries
        level, counts = 0, [part.entered for part in loose]
        comparable = len(loose) == len(unsure) > 0 and max(counts) - min(counts) <= FURTHEST_APART
        loose = loose if comparable and any(part.finished < part.entered for part in loose) else []
    trusted = set(map(id, loose))
    for process, part in unsure.items():
        if id(part) not in trusted:
            part.entered = part.finished = level
        elif part.finished < part.entered:
            op = Op(UNKNOWN_OP, "collective", part.name, part.finished + 1, state="enqueued", uneven=True)
            process.recording.ops = [*process.recording.ops, op]
        part.completed = part.finished if backends.named(part.backend).only_enqueues else None


def _channel_pairs(by_rank: dict[int, ProcessView]) -> Iterator[dict[ProcessView, Channel]]:
    """The two ends of each channel. An end that has no entry on it is added."""
    ends: dict[tuple[str, int, int], dict[ProcessView, Channel]] = defaultdict(dict)
    for rank, process in by_rank.items():
        for channel in process.recording.channels:
            pair = (rank, channel.peer or 0) if channel.kind == "send" else (channel.peer or 0, rank)
            ends[channel.group, pair[0], pair[1]][process] = channel
    for (group, sender, receiver), found in ends.items():
        for rank, blank in (
            (sender, Channel(group, "send", receiver)),
            (receiver, Channel(group, "recv", sender)),
        ):
            if rank in by_rank and by_rank[rank] not in found:
                found[by_rank[rank]] = replace(blank, completed=0)
                by_rank[rank].recording.channels.append(found[by_rank[rank]])
        yield found


def _number_transfers(by_rank: dict[int, ProcessView], timed: dict[int | None, ProcessView]) -> None:
    """Gives a channel's two ends one numbering. Unless both histories are whole, they are taken as level."""
    shifts: dict[ProcessView, dict[tuple[str, str, int | None], int]] = defaultdict(dict)
    for ends in _channel_pairs(by_rank):
        if all(_saved(process).whole for process in ends):
            continue
        level = max(channel.completed or 0 for channel in ends.values())
        for process, channel in ends.items():
            if peer := timed.get(channel.peer):  # a ring counts from the start
                theirs = peer.channels.get((channel.group, OPPOSITE[channel.kind], process.rank, 0))
                level = (theirs.finished if theirs.completed is None else theirs.completed) if theirs else 0
            shifts[process][channel.group, channel.kind, channel.peer] = by = level - (channel.completed or 0)
            channel.entered += by
            channel.finished += by
            channel.completed = level
    for process, by_channel in shifts.items():
        process.recording.ops = [
            replace(op, seq=op.seq + by_channel.get((op.group, op.kind, op.peer), 0))
            if op.state != "done" or op.overdue
            else op
            for op in process.recording.ops
        ]


def _transfers_add_up(name: str, parts: Parts, by_rank: dict[int, ProcessView]) -> bool:
    """Whether the two ends of each channel have indeed finished equally many, as far as can be told.

    In a pipeline, each message has one end at an even stage and one at an odd stage, so the totals agree.
    """
    if all(_saved(process).whole for process in parts):
        return True
    first = next(iter(parts))
    signs, odd_ring = {first: 1}, False
    for process in (reached := [first]):  # grows while it is walked
        for channel in process.recording.channels:
            if channel.group == name and (peer := by_rank.get(channel.peer or 0)) and peer in parts:
                odd_ring |= signs.get(peer) == signs[process]
                if peer not in signs:
                    signs[peer] = -signs[process]
                    reached.append(peer)
    counts = {p: part.transfers_finished for p, part in parts.items() if part.transfers_finished is not None}
    # The transfers of a large group may fall into many pipelines, and then there is no telling.
    if len(signs) < len(parts[first].members) or len(counts) < len(signs):
        return False
    return sum(counts.values()) % 2 == 0 if odd_ring else sum(signs[p] * counts[p] for p in signs) == 0


def _date(lineup: Lineup, groups: dict[str, Parts], by_rank: dict[int, ProcessView]) -> None:
    """Finds out when the records were saved, or that the job was running then."""
    ahead = list(_ended_without_a_peer(groups, by_rank))
    timeouts = [at for process, op, _ in ahead if (at := _timed_out_at(process, op, groups))]
    for process, op, absent in ahead:
        if timeouts or op.overdue:
            _reopen(process, op, groups[op.group][process])
        elif not lineup.moving:
            lineup.moving = (
                f"Rank {process.rank} ended {op.name} #{op.seq}, which {name_ranks(absent)} had not entered:"
                " the job ran on between the dumps, or that op had timed out."
            )
    pending = [(p, op) for p in lineup.processes for op in _unfinished(p) if not op.overtaken]
    timeouts += [at for process, op in pending if (at := _timed_out_at(process, op, groups))]
    now = max(process.recording.seen_at for process in lineup.processes)
    if timeouts:
        now, lineup.dated, lineup.moving = max(timeouts), True, ""
    elif pending and not lineup.moving:
        # A copy only makes a file's time later, so it can show that a dump is fresh, never that it is old.
        saved = list(map(_saved, lineup.processes))
        written = max(each.written_at or float("inf") for each in saved)
        most_just_finished = 2 * sum(each.just_finished for each in saved) >= len(saved)
        if -_ROUNDING <= written - now < FRESH_FOR or most_just_finished:
            lineup.moving = _TOO_SOON
        else:
            posted = max(op.posted for _, op in pending)
            lineup.dated = posted > 0 and now - posted >= STANDSTILL
    for process in lineup.processes:
        process.now = process.recording.seen_at = now
        process.recording.timeless = not lineup.dated


def _ended_without_a_peer(
    groups: dict[str, Parts], by_rank: dict[int, ProcessView]
) -> Iterator[tuple[ProcessView, Op, list[int]]]:
    """Ops that can't have succeeded before the peers' records were saved, each with the ranks it lacks."""
    for name, parts in groups.items():
        least = min(part.entered for part in parts.values())
        absent = [process.rank or 0 for process, part in parts.items() if part.entered == least]
        for process in (process for process, part in parts.items() if part.finished > least):
            own = (op for op in process.recording.ops if op.group == name and op.kind == "collective")
            ended = (op for op in own if op.seq > least and op.state == "done")
            if op := next((op for op in ended if op.name not in (*ROOTED, "coalesced")), None):
                yield process, op, absent
    for rank, process in by_rank.items():
        for op in select(process.recording.ops, lambda op: op.overdue):
            if op.peer in by_rank:
                theirs = by_rank[op.peer].recording.channels
                if all(
                    c.entered < op.seq
                    for c in theirs
                    if (c.group, c.peer) == (op.group, rank) and c.kind != op.kind
                ):
                    yield process, op, [op.peer]


def _timed_out_at(process: ProcessView, op: Op, groups: dict[str, Parts]) -> float | None:
    """The time of a file that was written just as this op's timeout ran out."""
    written_at, timeout = _saved(process).written_at, groups[op.group][process].timeout
    late = (written_at or 0.0) - op.posted - timeout
    return written_at if timeout > _ROUNDING and op.posted and -_ROUNDING <= late <= WRITTEN_WITHIN else None


def _reopen(process: ProcessView, op: Op, part: Group) -> None:
    """Takes back the ending of an op that ended in a timeout."""
    on_device = backends.named(part.backend).only_enqueues
    reopened = replace(op, state="enqueued" if on_device else "open")
    process.recording.ops = [reopened if each == op else each for each in process.recording.ops]
    channels = [
        c for c in process.recording.channels if (c.group, c.kind, c.peer) == (op.group, op.kind, op.peer)
    ]
    counts = channels[0] if channels else part
    counts.finished = min(counts.finished, op.seq - 1)
    counts.completed = counts.finished if on_device else None
