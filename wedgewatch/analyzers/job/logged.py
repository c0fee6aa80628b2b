"""Works out groups, counts and waits from what the ranks logged about their ops.

A line gives a rank's place in one group but not the group's members, so it takes the lines of all ranks.
This changes copies of the processes, and never the evidence itself.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from msgspec.structs import replace

from wedgewatch.analyzers.job.lineup import FURTHEST_APART
from wedgewatch.analyzers.stacks.errors import is_own_fault
from wedgewatch.evidence.history import UNKNOWN_OP, Group, Op, Recording, Wait
from wedgewatch.evidence.logs import UNIQUE_ID, Logged, LoggedOp, PeerOp
from wedgewatch.evidence.process import Evidence, Process, Status

WORLD = "0"
WAIT_FOR_ID = "the wait for NCCL's unique id"
LARGEST_GROUP = 100_000
MOST_GROUPS = 32  # of one rank; the judge compares each of its open ops with each other
_APART = "unnamed "  # begins the names of groups that only their counts tell apart
_POINT_TO_POINT = ("SEND", "RECV", "COALESCED")
_STALLS = ("timeout", "gloo_timeout", "barrier_failed", "store", "watchdog_stuck", "stall", "expert_wait")

Ranked = list[tuple[int, LoggedOp]]


def shows_a_stall(evidence: Evidence) -> bool:
    """Whether a log says that work was stuck. Ranks log their ops only once one has timed out."""
    return bool(evidence.logged_ops) or any(entry.kind in _STALLS for entry in evidence.logged)


def group_size(op: LoggedOp) -> int:
    """The size of its group if its op tells that, as a whole does that is made of equal shards. Else 0."""
    is_sharded = op.op in ("_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE") and min(op.sizes, default=0)
    return max(op.sizes) // min(op.sizes) if is_sharded else 0


def with_logged_ops(evidence: Evidence) -> list[Process]:
    """The processes, with a record for each that has only logged, and with the ranks that logs name."""
    if not (evidence.logged_ops or evidence.logged):
        return evidence.processes
    records = _Records(evidence.processes)
    # Other hosts may have more ranks, so a launcher's count only shows ranks that logged no timeout.
    launched = min(1 + max((entry.siblings for entry in evidence.logged), default=0), LARGEST_GROUP)
    if evidence.logged_ops and not records.stated_size and launched > max(records.world_size, 1):
        records.stated_size = launched
        for process in records.by_id.values():
            process.world_size = launched
    for entry in evidence.logged:
        if entry.kind == "dump_signal" and entry.rank is not None and entry.rank < LARGEST_GROUP:
            records.of_rank(entry.rank)
        elif entry.kind == "transport" and entry.process in records.by_id:
            records.recording(records.by_id[entry.process])
        elif entry.kind == "barrier_failed" and entry.process in records.by_id:
            _add_failed_barrier(records, entry)
    ops = [op for op in evidence.logged_ops if op.process in records.by_id]
    _add_deaths(records, evidence.logged, ops)
    for process in {op.process: records.by_id[op.process] for op in ops if op.op}.values():
        # It came to the op, so an exception of its own doesn't show where it waits.
        process.dumps = [
            dump
            for dump in process.dumps
            if not (dump.error and dump.stacks and is_own_fault(dump.error, dump.stacks[0]))
        ]
    ranked = [
        (rank, op) for op in ops if (rank := records.by_id[op.process].rank) is not None and op.local >= 0
    ]
    _add_groups(records, [pair for pair in ranked if pair[1].op != UNIQUE_ID])
    _add_waits_for_ids(records, [pair for pair in ranked if pair[1].op == UNIQUE_ID])
    for op in ops:
        if op.local < 0:  # a report on its peers, without the line that says whose it is
            members = tuple(range(min(max(records.world_size, _size(op)), LARGEST_GROUP)))
            _add_peers(records, op, WORLD, members, set())
            if own := records.recording(records.by_id[op.process]):
                late = tuple(peer.local for peer in op.peers if peer.seq < op.seq)
                _wait(own, op.waited, Op(f"collective #{op.seq}", "waiting", state="open", on=late))
    return list(records.by_id.values())


class _Records:
    def __init__(self, processes: list[Process]) -> None:
        self.by_id = {process.id: replace(process) for process in processes}
        self._by_rank = {p.rank: p for p in reversed(self.by_id.values()) if p.rank is not None}
        self._made: set[str] = set()
        self.stated_size = max((process.world_size or 0 for process in processes), default=0)
        # A ring or a dump lists a group's members, which a log only hints at.
        recordings = (process.recording for process in processes if process.recording)
        self.listed = {(group.name, group.members) for each in recordings for group in each.groups}

    @property
    def world_size(self) -> int:
        return max(self.stated_size, max(self._by_rank, default=-1) + 1)

    def of_rank(self, rank: int) -> Process:
        if rank not in self._by_rank:
            process = Process(f"rank{rank}" + "~" * (f"rank{rank}" in self.by_id), rank)
            self._by_rank[rank] = self.by_id[process.id] = process
        return self._by_rank[rank]

    def recording(self, process: Process) -> Recording | None:
        """The record to add to, or None if the process has a better one."""
        if process.id not in self._made:
            if process.recording:
                return None
            process.recording = Recording("log")
            self._made.add(process.id)
        return process.recording


def _add_deaths(records: _Records, said: list[Logged], ops: list[LoggedOp]) -> None:
    """Marks the ranks that an engine found dead.

    NCCL's watchdog ends a rank whose op has timed out, and then the rest of the job goes too. So a death
    counts only if a signal killed the rank, or no timeout can have come before it.
    """
    timeouts = [op for op in ops if op.op and op.op != UNIQUE_ID]
    waiters = {records.by_id[op.process].rank for op in timeouts}
    # A timeout with no time may have come before anything.
    times = [*(op.at for op in timeouts), *(entry.at for entry in said if entry.kind == "timeout")]
    first = min((time or 0.0 for time in times), default=None)
    for entry in said:
        if entry.kind != "died" or entry.rank is None or entry.rank >= LARGEST_GROUP:
            continue
        is_earlier = first is None or (entry.at is not None and entry.at < first)
        if entry.text or (is_earlier and entry.rank not in waiters):
            process = records.of_rank(entry.rank)
            process.host = process.host or entry.host
            if not (process.status and process.status.exit_signal):
                process.status = Status("gone", exit_signal=entry.text)


def _add_failed_barrier(records: _Records, said: Logged) -> None:
    """Adds the reporter's wait. The message's ranks are a group's, and global only if the reporter's is."""
    reporter = records.by_id[said.process]
    if reporter.rank == said.rank and (recording := records.recording(reporter)):
        absent = tuple(rank for rank in said.absent if rank < LARGEST_GROUP)
        _wait(recording, said.waited, Op("monitored_barrier", "waiting", state="open", on=absent))
        for rank in absent:
            records.recording(records.of_rank(rank))


def _add_groups(records: _Records, ranked: Ranked) -> None:
    sizes: dict[str, int] = {}
    for _, each in ranked:
        sizes[_sibling_key(each)] = max(sizes.get(_sibling_key(each), 0), _size(each))
    room = LARGEST_GROUP + MOST_GROUPS * len(ranked)  # for members in all groups, of which most are guessed
    for name, seen in _by_group(ranked).items():
        apart = name.startswith(_APART)
        size = max(_size(each) if apart else sizes[_sibling_key(each)] for _, each in seen)
        size = max(size, records.world_size) if name == WORLD else size
        if name != WORLD and not apart and not any(group_size(each) or each.peers for _, each in seen):
            size = _size_that_divides(seen, size, records.stated_size)
        members = _members(seen, size if size <= room else LARGEST_GROUP + 1)
        room -= len(members)
        listed = (each for known, each in records.listed if known == name and seen[0][0] in each)
        members = next(listed, members)
        # Ops behind the first that hangs time out too.
        first: dict[int, LoggedOp] = {}
        for rank, each in sorted(seen, key=lambda pair: (not pair[1].op, pair[1].seq)):
            first.setdefault(rank, each)
        for rank, each in first.items():
            if recording := records.recording(records.by_id[each.process]):
                _record(recording, each, name, members, rank)
        done = set(first)
        for _, each in seen:
            _add_peers(records, each, name, members, done)


def _add_peers(
    records: _Records, said: LoggedOp, name: str, members: tuple[int, ...], done: set[int]
) -> None:
    """Records the members of which there is only another's report. A report's later lines say more."""
    latest: dict[int, PeerOp] = {peer.local: peer for peer in said.peers if peer.local < len(members)}
    for local, peer in latest.items():
        rank = members[local]
        if rank in done or not (recording := records.recording(records.of_rank(rank))):
            continue
        done.add(rank)
        own = LoggedOp(
            "", local, label=said.label, enqueued=peer.seq, completed=peer.seq - (not peer.finished)
        )
        if peer.op and not peer.finished:
            own.seq, own.op, own.name, own.waited = peer.seq, peer.op, peer.op, said.waited
            own.numel = (
                peer.numel if (peer.seq, peer.op) != (said.seq, said.name) else peer.numel or said.numel
            )
            own.uneven = said.uneven
        _record(recording, own, name, members, rank)


def _add_waits_for_ids(records: _Records, ranked: Ranked) -> None:
    """Adds the waits for NCCL's unique id, which a group's or a pair's first member makes at its first op."""
    for seen in _by_group(ranked).values():
        members = _members(seen, max(each.local for _, each in seen) + 1)
        for rank, each in dict(seen).items():
            maker = each.pair[0] if each.pair else 0
            on = members[maker : maker + 1] if each.local < len(members) else ()
            # If the store went away, the maker may have been on time. Rank 0's host has the store.
            on = tuple(peer for peer in on if peer != rank and not (each.lost_store and peer))
            if recording := records.recording(records.by_id[each.process]):
                _wait(recording, each.waited, Op(WAIT_FOR_ID, "waiting", state="open", on=on))
            for peer in on:
                records.recording(records.of_rank(peer))


def _size(op: LoggedOp) -> int:
    return max(op.local + 1, group_size(op), *(peer.local + 1 for peer in op.peers))


def _size_that_divides(seen: Ranked, size: int, world_size: int) -> int:
    """The likely size of a group. Groups split a job evenly, so three ranks of eight lack a fourth."""
    # A group of all ranks but one is usual, where that one has another task.
    if world_size <= size + 1 or not world_size % size or world_size % (size + 1):
        return size
    return size + (max(_members(seen, size + 1), default=world_size) < world_size)


def _sibling_key(op: LoggedOp) -> str:
    """Returns what is equal for sibling groups, such as those of tensor parallelism, which share a size."""
    return op.label if op.label not in ("", "undefined") else op.guid or op.group_id


def _by_group(ranked: Ranked) -> dict[str, Ranked]:
    named = defaultdict(list)
    # Where a paste has lost some of the lines that name the group, the rest speak for them.
    names = {
        (rank - each.local, each.seq): each.guid or each.group_id for rank, each in ranked if each.group_id
    }
    for rank, each in ranked:
        name = each.guid or each.group_id or names.get((rank - each.local, each.seq))
        named[name or (WORLD if rank == each.local else "unnamed")].append((rank, each))
    groups: dict[str, Ranked] = defaultdict(list)
    for name, seen in (part for pair in named.items() for part in _apart_by_count(*pair)):
        # Two ranks in one place show that sibling groups share this name.
        shared = len({(each.local, rank) for rank, each in seen}) > len({each.local for _, each in seen})
        stride = _stride(seen) if shared else 0
        for rank, each in seen:
            groups[f"{name}@{rank - each.local * stride}" if shared else name].append((rank, each))
    return groups


def _apart_by_count(name: str, seen: Ranked) -> Iterator[tuple[str, Ranked]]:
    """Splits lines that name no group where their counts are thousands apart, as no group's are."""
    seqs = sorted({each.seq for _, each in seen if each.op and each.op not in _POINT_TO_POINT})
    starts = [later for earlier, later in pairwise(seqs) if later - earlier > FURTHEST_APART]
    parts = defaultdict[int, Ranked](list)
    for rank, each in seen:
        parts[0 if each.guid else bisect_right(starts, each.seq)].append((rank, each))
    yield from ((name if len(parts) == 1 else f"{_APART}{n + 1}", part) for n, part in parts.items())


def _stride(seen: Ranked) -> int:
    """Returns the distance between members that explains the ranks with the fewest groups."""
    fitting = [n for n in range(1, 257) if all(rank >= each.local * n for rank, each in seen)]
    return min(fitting or [1], key=lambda n: len({rank - each.local * n for rank, each in seen}))


def _members(seen: Ranked, size: int) -> tuple[int, ...]:
    """Fills the gaps between the ranks that spoke, where those are evenly spaced."""
    ranks = {each.local: rank for rank, each in seen}
    low, high = min(ranks), max(ranks)
    stride = (ranks[high] - ranks[low]) // (high - low) if high > low else int(ranks[low] == low)
    start = ranks[low] - low * stride
    even = stride > 0 and start >= 0 and all(rank == start + local * stride for local, rank in ranks.items())
    size = max(size, 2)  # nobody times out alone
    if not even or size > LARGEST_GROUP:
        return tuple(sorted(ranks.values())) if len(ranks) > 1 else ()
    return tuple(range(start, start + size * stride, stride))


def _record(recording: Recording, said: LoggedOp, name: str, members: tuple[int, ...], rank: int) -> None:
    if len(recording.groups) >= MOST_GROUPS or any(group.name == name for group in recording.groups):
        return
    group = Group(name, members, label=said.label, backend="nccl")
    recording.groups.append(group)
    if said.op.upper() in _POINT_TO_POINT:
        # These are counted apart from collectives, and the line doesn't name the peer.
        others = tuple(member for member in members if member != rank)
        op = Op(said.op.lower(), "waiting", name, said.seq, any_of=others, state="open", site=said.site)
    elif said.op:
        group.entered, group.completed, group.finished = said.seq, said.seq - 1, said.seq - 1
        op = Op(said.name or UNKNOWN_OP, "collective", name, said.seq, state="enqueued", site=said.site)
        op.numel, op.uneven = said.numel, said.uneven
        recording.ops = [*recording.ops, op]
    else:
        group.entered, group.completed = said.enqueued or 0, said.completed or 0
        group.finished = group.completed
        return
    _wait(recording, said.waited, op)


def _wait(recording: Recording, waited: float, op: Op) -> None:
    recording.seen_at = max(recording.seen_at, waited)
    recording.timeless = not recording.seen_at
    recording.waits.append(Wait(op, 0.0, op.site, thread=len(recording.waits), inferred=True))
