"""Line the ranks' dumps up: who is in which group, how far each has got, and which ops meet."""

from collections import defaultdict

from wedgewatch.collectors.sources.flight.counts import counts_of
from wedgewatch.collectors.sources.flight.dump import Dump
from wedgewatch.collectors.sources.flight.trace import Lane, Trace, trace_of
from wedgewatch.evidence.history import Group, Op

WORLD = "0"
ROOTED = ("broadcast", "reduce", "gather", "scatter", "coalesced")  # some ranks can finish these alone
_FURTHEST_APART = 2048  # a count further than this from its peers' is not one of collectives


class Traces:
    def __init__(self, by_rank: dict[int, list[Dump]]) -> None:
        dumps = [dump for own in by_rank.values() for dump in own]
        self.stated_size = max(dump.world_size for dump in dumps)
        self.size = max(self.stated_size, max(by_rank) + 1)
        both_backends = len({dump.on_device for dump in dumps}) > 1
        self.of = {rank: trace_of(rank, own, both_backends) for rank, own in by_rank.items()}
        self.members: dict[str, tuple[int, ...]] = {}
        self.guessed: set[str] = set()  # groups whose members are only those that were seen to use them
        self._find_members()
        for name, members in self.members.items():
            self._count_collectives(name, [self.of[rank] for rank in members if rank in self.of])
        self._number_messages()

    def ranks_on(self, lane: Lane) -> tuple[int, ...]:
        return self.members[lane[0]] if len(lane) == 1 else lane[1:]

    def _find_members(self) -> None:
        users: dict[str, list[int]] = defaultdict(list)
        for trace in self.of.values():
            for name, group in trace.groups.items():
                users[name].append(trace.rank)
                if group.members:
                    self.members.setdefault(name, group.members)
        for name, ranks in users.items():
            if name not in self.members and name.partition("#")[0] == WORLD:
                self.members[name] = tuple(range(self.size))
            elif name not in self.members:
                self.guessed.add(name)
                self.members[name] = tuple(ranks + self._late_joiner(name, ranks))
            listed = set(self.members[name])
            self.members[name] += tuple(rank for rank in ranks if rank not in listed)
            label, backend = (self.of[ranks[0]].groups[name].label, self.of[ranks[0]].groups[name].backend)
            for rank in self.members[name]:
                if rank in self.of:  # a dump lists a group only once it has used it
                    self.of[rank].groups[name] = Group(name, self.members[name], label, backend)

    def _late_joiner(self, name: str, users: list[int]) -> list[int]:
        """If a group's users all sit in its first op, and one rank is in no op, that is who it lacks."""
        waiting = all(any(p.lane == (name,) and p.op.seq == 1 for p in self.of[r].pending) for r in users)
        free = [rank for rank, trace in self.of.items() if not trace.pending] if waiting else []
        return free if len(free) == 1 and len(self.of) == self.size else []

    def _count_collectives(self, name: str, traces: list[Trace]) -> None:
        lane = (name,)
        unsure = []
        for trace in traces:
            dump, own = trace.dumps.get(name), trace.collectives.get(name)
            info = trace.info(name) if dump else None
            if dump and info and info.entered is not None:
                trace.entered[lane] = max(own) if own else info.entered
                unfinished = (each.op.seq - 1 for each in trace.pending if each.lane == lane)
                trace.finished[lane] = min(unfinished, default=trace.entered[lane])
            elif dump and not dump.whole:
                unsure.append(trace)
            elif not dump and any(
                not each.whole and each.calls and not each.on_device for each in trace.dumps.values()
            ):
                unsure.append(trace)  # gloo lists no group whose entries have all been overwritten
        known = [trace for trace in traces if trace.collectives.get(name)]
        if known:
            self._fill_in(name, known, unsure)
        elif any(name in trace.dumps and trace.dumps[name].calls for trace in traces):
            level = max(trace.entered[lane] for trace in traces)
            for trace in traces:
                trace.entered[lane] = trace.finished[lane] = level
        else:
            self._from_counts_alone(name, unsure)

    def _fill_in(self, name: str, known: list[Trace], unsure: list[Trace]) -> None:
        """For the ranks that have no entry on a group on which others have."""
        lane = (name,)
        least = min(trace.finished[lane] for trace in known)
        peers = [trace.dumps[name] for trace in known[:16]]
        for trace in unsure:
            counts = counts_of(trace.dumps[name], name, peers) if name in trace.dumps else None
            if counts and abs(counts.enqueued - least) <= _FURTHEST_APART:
                self._set_counts(trace, name, counts.enqueued, counts.completed)
            else:
                self._set_counts(trace, name, least, least)

    def _from_counts_alone(self, name: str, traces: list[Trace]) -> None:
        """For dumps that were taken without entries."""
        found = [(trace, counts_of(trace.dumps[name], name, [])) for trace in traces if name in trace.dumps]
        counts = [each for _, each in found if each]
        enqueued = [each.enqueued for each in counts]
        # Sends and receives are counted too, and differently on each rank.
        comparable = len(counts) == len(traces) > 0 and max(enqueued) - min(enqueued) <= _FURTHEST_APART
        if comparable and any(each.enqueued > each.completed for each in counts):
            for (trace, _), own in zip(found, counts, strict=True):
                self._set_counts(trace, name, own.enqueued, own.completed)

    def _set_counts(self, trace: Trace, name: str, enqueued: int, completed: int) -> None:
        trace.entered[name,] = trace.finished[name,] = enqueued
        # Where a dump has entries, they are newer than its counts.
        if enqueued > completed and not trace.dumps[name].calls:
            op = Op("collective", "collective", name, completed + 1, uneven=True, number=len(trace.ops) + 1)
            trace.ops.append(op)
            trace.reopen(op)
            trace.pending[-1].step = 0  # counts don't say which group's op came first

    def _number_messages(self) -> None:
        """Unless both histories are whole, a channel's two ends are taken to have finished equally many."""
        ends: dict[Lane, dict[Trace, list[Op]]] = defaultdict(lambda: defaultdict(list))
        for trace in self.of.values():
            for op in trace.ops:
                if op.peer is not None:
                    ends[trace.lane_of(op)][trace].append(op)
        for lane, sides in ends.items():
            both = [self.of[rank] for rank in self.ranks_on(lane) if rank in self.of]
            expired = {id(op) for trace in both for op in trace.expired}
            done = {t: sum(op.state == "done" for op in sides[t]) for t in both}
            clean = {t: sum(op.state == "done" and id(op) not in expired for op in sides[t]) for t in both}
            whole = all(lane[0] not in trace.dumps or trace.dumps[lane[0]].whole for trace in both)
            for trace in both:
                before = 0 if whole else max(clean.values()) - clean[trace]
                for seq, op in enumerate(sides[trace], before + 1):
                    op.seq = seq
                trace.entered[lane], trace.finished[lane] = before + len(sides[trace]), before + done[trace]
