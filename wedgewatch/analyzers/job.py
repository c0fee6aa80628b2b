"""The evidence on a job, indexed: who has which rank, who shares which group, and who is stopped."""

import math
from collections import Counter, defaultdict
from functools import cached_property

from wedgewatch.analyzers.gpu import GpuIndex
from wedgewatch.analyzers.groups import GroupView
from wedgewatch.analyzers.member import HEARTBEAT_PERIOD, Member
from wedgewatch.evidence.history import Target, Thresholds
from wedgewatch.evidence.process import Evidence, Process

STOPPED_AFTER = 2.0


class Job:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.members = [Member(process) for process in evidence.processes]
        self._by_rank: dict[tuple[str, int], Member] = {}
        self._views: dict[tuple[Member, str], GroupView] = {}
        self.gpus = GpuIndex(evidence.gpus)
        self.groups: list[GroupView] = []
        self.unseen: list[Member] = []
        self._date_reads()
        self._assign_ranks()
        self._index_groups()
        self._mark_stopped()
        self.unheard = self._place_unheard()

    def _date_reads(self) -> None:
        """A host's rings share a clock but are read in turn, so their ages count from different moments."""
        ringed = [member for member in self.members if member.recorded and member.recording.source == "ring"]
        by_time = sorted(ringed, key=lambda member: member.now + member.lag)
        now_on = {member.process.host: member.now + member.lag for member in by_time}
        for member in ringed:
            member.read_ago = now_on[member.process.host] - member.now

    def _place_unheard(self) -> list[Member]:
        """The ranks of hosts that have fallen silent."""
        silent = self.evidence.elsewhere.unheard if self.evidence.elsewhere else []
        hosts = {rank: host.host for host in silent for rank in host.ranks}
        unheard = [member for member in self.unseen if member.rank in hosts]
        for member in unheard:
            member.process.host = hosts[member.rank or 0]
        return unheard

    def _assign_ranks(self) -> None:
        ranks = Counter(member.rank for member in self.members if member.rank is not None)
        # Ranks may spell one address differently, so worlds are told apart only where ranks repeat.
        one_world = max(ranks.values(), default=1) == 1
        for member in self.members:
            member.world = "" if one_world else member.world
            if member.rank is not None:
                self._by_rank[member.world, member.rank] = member
        for member in sorted(self.members, key=lambda member: member.recording.started_at):
            expected = member.process.expected_rank
            if member.rank is None and expected is not None and (member.world, expected) not in self._by_rank:
                member.rank = expected
                self._by_rank[member.world, expected] = member
        self._name_last_arrival()
        for world, size in {m.world: m.process.world_size or 0 for m in self._by_rank.values()}.items():
            for rank in range(min(size, 1 << 20)):
                self._of_rank(world, rank)

    def _name_last_arrival(self) -> None:
        """With one rank yet to join and one of the ranks' siblings left over, that is who it is."""
        ranked = list(self._by_rank.values())
        if not ranked or len({member.world for member in ranked}) > 1:
            return
        first = ranked[0]
        if (first.process.world_size or 0) != len(ranked) + 1:
            return
        parents = {member.process.parent_pid for member in ranked} - {None}
        spare = [m for m in self.members if not m.needed and m.recorded and m.process.parent_pid in parents]
        absent = set(range(len(ranked) + 1)) - {member.rank for member in ranked}
        joining = all(wait.op.kind == "setup" for member in ranked for wait in member.recording.waits)
        if len(spare) == 1 and len(absent) == 1 and joining and not any(m.recording.channels for m in ranked):
            spare[0].rank, spare[0].world = (rank := absent.pop() or 0), first.world
            self._by_rank[first.world, rank] = spare[0]

    def _of_rank(self, world: str, rank: int) -> Member:
        if (world, rank) not in self._by_rank:
            name = f"{world}/rank{rank}" if world else f"rank{rank}"
            member = Member(Process(name, rank, world=world), placeholder=True)
            self._by_rank[world, rank] = member
            self.unseen.append(member)
        return self._by_rank[world, rank]

    def _index_groups(self) -> None:
        views: dict[tuple[str, str, int], GroupView] = {}
        by_value: dict[tuple[int, ...], int] = {}
        by_identity: dict[int, int] = {}  # spares hashing a large tuple once for each of its ranks
        for member in self.members:
            for group in member.recording.groups:
                if id(group.members) not in by_identity:
                    by_identity[id(group.members)] = by_value.setdefault(group.members, len(by_value))
                # A group of unknown members can't be matched with anybody else's.
                key = (
                    member.world if group.members else member.id,
                    group.name,
                    by_identity[id(group.members)],
                )
                if key not in views:
                    everyone = [self._of_rank(member.world, rank) for rank in group.members]
                    views[key] = GroupView(group.name, group.members, everyone)
                views[key].parts[member] = group
                self._views[member, group.name] = views[key]
        self.groups = list(views.values())

    def _mark_stopped(self) -> None:
        # A job is resumed one process after another, so time counts only from the latest thaw.
        thaws = (
            member.age(member.recording.thawed_at) for member in self.members if member.recording.thawed_at
        )
        since_thaw = min(thaws, default=math.inf)
        for member in self.members:
            status = member.process.status
            if member.recording.heartbeat is not None:
                lasted = min(member.silence - HEARTBEAT_PERIOD, since_thaw)
            elif member.state == "stopped":
                lasted = math.inf  # one look at a process with no ring: take it as it is
            else:
                lasted = (status.stopped_for if status else None) or 0.0
            # py-spy and debuggers cause the traced state in passing.
            limit = {"stopped": STOPPED_AFTER, "traced": self.thresholds.stall_after}.get(member.state)
            member.stopped = limit is not None and lasted >= limit

    def view(self, member: Member, group: str) -> GroupView | None:
        return self._views.get((member, group))

    def find(self, asker: Member, target: Target) -> list[Member]:
        """A target is a global rank, a process's id or pid as text, or a role within the asker's replica."""
        if isinstance(target, int):
            return [self._of_rank(asker.world if asker.rank is not None else self._world_near(asker), target)]
        name = target if (target, None) in self._by_name else f"{asker.process.host}:{target}"
        replicas = ("", asker.process.replica) if asker.process.replica else (None,)
        places = sorted(place for replica in replicas for place in self._by_name.get((name, replica), ()))
        return [self.members[place] for place in places if self.members[place] is not asker]

    def _world_near(self, asker: Member) -> str:
        worlds = self._worlds_by_replica
        return worlds.get(asker.process.replica, next(iter(worlds.values()), asker.world))

    @cached_property
    def _worlds_by_replica(self) -> dict[str, str]:
        worlds: dict[str, str] = {}
        for member in self.members:
            if member.rank is not None:
                worlds.setdefault(member.process.replica, member.world)
        return worlds

    @cached_property
    def _by_name(self) -> dict[tuple[str, str | None], list[int]]:
        """Places in `members`, by name and replica. The replica None is any."""
        index: dict[tuple[str, str | None], list[int]] = defaultdict(list)
        for place, member in enumerate(self.members):
            for name in {member.id, member.process.role} - {""}:
                index[name, None].append(place)
                index[name, member.process.replica].append(place)
        return index

    @cached_property
    def thresholds(self) -> Thresholds:
        return thresholds_of(self.members)

    @cached_property
    def on_other_hosts(self) -> bool:
        """Whether the unseen ranks may fill a host of their own."""
        seen = [member for member in self.members if member.rank is not None]
        if all(member.process.single_host for member in seen):
            return False
        sizes = Counter(member.process.host for member in seen)
        return bool(self.unheard) or len(self.unseen) >= min(sizes.values())

    @cached_property
    def spans_hosts(self) -> bool:
        return bool(self.unheard) or any(member.slack for member in self.members)

    @cached_property
    def own(self) -> list[Member]:
        """Those that were read at first hand."""
        return [member for member in self.members if not member.hearsay]

    @cached_property
    def oldest_news(self) -> float:
        """How old the picture of a live process may be at the most."""
        return max((m.lag + m.slack for m in self.members if m.hearsay and not m.gone), default=0.0)

    @cached_property
    def joining(self) -> bool:
        """Some rank is still inside `init_process_group`, so no rank anywhere can be at work."""
        return any(wait.op.name == "init_process_group" for m in self.members for wait in m.recording.waits)

    @cached_property
    def working(self) -> list[Member]:
        """Those that take part in the work, as opposed to launchers and helpers."""
        return [
            m for m in self.members if m.needed or m.recording.feeds or m.recording.ops or m.recording.waits
        ]

    @property
    def paused(self) -> bool:
        live = [member for member in self.working if not member.gone]
        return bool(live) and not self.unseen and all(member.state == "stopped" for member in live)

    def rewind(self) -> None:
        """For a job that ended as a whole: judge it as it was when it last ran."""
        by_time = sorted(self.members, key=lambda member: member.last_sign)
        last_ran = {member.process.host: member.last_sign for member in by_time}
        for member in self.members:
            member.now, member.state = last_ran[member.process.host], "unknown"
        self._date_reads()


def thresholds_of(members: list[Member]) -> Thresholds:
    """The program's own choice beats an inherited one; among equals, the most patient wins."""
    found = [member.recording.thresholds for member in members if member.recording.thresholds]
    return max(found, key=lambda limits: (limits.chosen, limits.stall_after), default=Thresholds())
