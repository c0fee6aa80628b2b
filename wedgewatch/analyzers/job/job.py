"""The evidence on a job, indexed: who has which rank, who shares which group, and who is stopped."""

import math
from collections import Counter
from functools import cached_property

from msgspec.structs import replace

from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job import coverage, lineup, logged
from wedgewatch.analyzers.job.gpus import GpuIndex
from wedgewatch.analyzers.job.groups import GroupView
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.ras import Ras
from wedgewatch.analyzers.job.timeline import HEARTBEAT_PERIOD, PHASE_FACTOR
from wedgewatch.analyzers.stacks import errors, frames, roles
from wedgewatch.evidence.history import Feed, Target, Thresholds
from wedgewatch.evidence.logs import Logged, LoggedKind
from wedgewatch.evidence.process import Evidence, Process

STOPPED_AFTER = 2.0  # seconds


class Job:
    def __init__(self, evidence: Evidence) -> None:
        if logged.shows_a_stall(evidence):
            evidence = replace(evidence, known_stalled=True)
        self.ras = Ras(evidence)
        self.evidence = evidence = self.ras.evidence
        processes = logged.with_logged_ops(evidence)
        # In one order, so that no answer depends on the order in which the evidence came.
        self.processes = sorted(map(ProcessView, processes), key=lambda process: process.sort_key)
        self.shows = coverage.of_any(process.recording for process in processes)
        self.lineup = lineup.line_up(self.processes)
        self._by_rank: dict[tuple[str, int], ProcessView] = {}
        self._views: dict[tuple[ProcessView, str], GroupView] = {}
        self.gpus = GpuIndex(evidence.gpus, evidence.processes)
        self.groups: list[GroupView] = []
        self.unseen: list[ProcessView] = []
        self._date_reads()
        self._name_training_threads()
        self._assign_ranks()
        self.ranks = self._assign_roles()
        self._index_groups()
        self._set_doubles_aside()
        self._mark_stopped()
        self.unheard = self._place_unheard()
        for process in self.processes:
            process.launched_less = process.id in self.ras.behind

    def _date_reads(self) -> None:
        """Notes how long before its host's last ring each ring was read, since they are read in turn."""
        timed = [process for process in self.processes if process.shows.timeline]
        by_time = sorted(timed, key=lambda process: process.now + process.lag)
        now_on = {process.host: process.now + process.lag for process in by_time}
        for process in timed:
            process.read_ago = now_on[process.host] - process.now

    def _name_training_threads(self) -> None:
        """Tells each rank on which threads its peers train, in case it is stuck before its first pass."""
        names = {p.training_thread.name for p in self.processes if p.training_thread}
        for process in self.processes:
            process.peers_train_on = names

    def _place_unheard(self) -> list[ProcessView]:
        """The ranks of hosts that have fallen silent."""
        silent = self.evidence.elsewhere.unheard if self.evidence.elsewhere else []
        hosts = {rank: host.host for host in silent for rank in host.ranks}
        unheard = [process for process in self.unseen if process.rank in hosts]
        for process in unheard:
            process.host = process.info.host = hosts[process.rank or 0]
        return unheard

    def _assign_ranks(self) -> None:
        ranks = Counter(process.rank for process in self.processes if process.rank is not None)
        # Ranks may spell one address differently, so worlds are told apart only where ranks repeat.
        one_world = max(ranks.values(), default=1) == 1
        for process in self.processes:
            process.world = "" if one_world else process.world
            if process.rank is not None:
                self._by_rank[process.world, process.rank] = process
        for process in sorted(self.processes, key=lambda process: process.recording.started_at):
            expected = process.info.expected_rank
            is_taken = (process.world, expected) in self._by_rank
            if process.rank is None and expected is not None and not is_taken:
                process.rank, process.needed = expected, True
                self._by_rank[process.world, expected] = process
        self._name_last_arrival()
        # Among dumps that give no size, a gap in the ranks shows that one is missing.
        numbered = all(p.rank is not None or not p.info.dumps for p in self.processes)
        sizes: dict[str, int] = {}
        for (world, rank), process in self._by_rank.items():
            at_least = rank + 1 if numbered and process.known and not process.shows.whole_host else 0
            sizes[world] = max(sizes.get(world, 0), process.info.world_size or 0, at_least)
        for world, size in sizes.items():
            for rank in range(min(size, 1 << 20)):
                self._of_rank(world, rank)

    def _name_last_arrival(self) -> None:
        """Gives the one rank that has yet to join to the one sibling of the ranks that is left over."""
        ranked = list(self._by_rank.values())
        if not ranked or len({process.world for process in ranked}) > 1:
            return
        first = ranked[0]
        if (first.info.world_size or 0) != len(ranked) + 1:
            return
        parents = {process.info.parent_pid for process in ranked} - {None}
        spare = [p for p in self.processes if not p.needed and p.recorded and p.info.parent_pid in parents]
        absent = set(range(len(ranked) + 1)) - {process.rank for process in ranked}
        joining = all(wait.op.kind == "setup" for process in ranked for wait in process.recording.waits)
        if len(spare) == 1 and len(absent) == 1 and joining and not any(p.recording.channels for p in ranked):
            spare[0].rank, spare[0].world = (rank := absent.pop() or 0), first.world
            self._by_rank[first.world, rank], spare[0].needed = spare[0], True

    def _assign_roles(self) -> list[ProcessView]:
        """Returns the processes that communicate as ranks do, whether or not their numbers are known."""
        undeclared = [process for process in self.processes if not process.shows.whole_host]
        found = dict(zip(undeclared, roles.of([(p.info, p.series) for p in undeclared]), strict=True))
        for process, role in found.items():
            process.needed |= role != "helper" and not self.shows.whole_host
        return [p for p in self.processes if p.needed and (p.rank is not None or found.get(p) == "rank")]

    def _set_doubles_aside(self) -> None:
        """Where no rank is missing, a failed wait's traceback that names no rank is of one that is known."""
        if self.unseen or sum(process.rank is not None for process in self.ranks) < 2:
            return
        for process in self.ranks:
            if process.rank is None and not process.recorded and _is_only_a_failed_wait(process):
                process.needed = False
        self.ranks = [process for process in self.ranks if process.needed]

    def _of_rank(self, world: str, rank: int) -> ProcessView:
        if (world, rank) not in self._by_rank:
            name = f"{world}/rank{rank}" if world else f"rank{rank}"
            process = ProcessView(Process(name, rank, world=world), unseen=True)
            self._by_rank[world, rank] = process
            self.unseen.append(process)
        return self._by_rank[world, rank]

    def _index_groups(self) -> None:
        views: dict[tuple[str, str, int], GroupView] = {}
        by_value: dict[tuple[int, ...], int] = {}
        by_identity: dict[int, int] = {}  # spares hashing a large tuple once for each of its ranks
        for process in self.processes:
            for group in process.recording.groups:
                if id(group.members) not in by_identity:
                    by_identity[id(group.members)] = by_value.setdefault(group.members, len(by_value))
                # A group of unknown processes can't be matched with anybody else's.
                scope = process.world if group.members else process.id
                key = (scope, group.name, by_identity[id(group.members)])
                if key not in views:
                    everyone = [self._of_rank(process.world, rank) for rank in group.members]
                    views[key] = GroupView(group.name, group.members, everyone)
                views[key].parts[process] = group
                self._views[process, group.name] = views[key]
        self.groups = list(views.values())

    def _mark_stopped(self) -> None:
        """Marks the processes that have been stopped, or held by a debugger, for long enough to count."""
        # A job is resumed one process after another, so time counts only from the latest thaw.
        since_thaw = min((process.since_thaw for process in self.processes), default=math.inf)
        for process in self.processes:
            if process.recording.heartbeat is not None:
                lasted = min(process.silence - HEARTBEAT_PERIOD, since_thaw)
            elif process.state == "stopped":
                lasted = math.inf  # one look at a process with no ring: take it as it is
            else:
                lasted = process.status.stopped_for or 0.0
            # py-spy causes the traced state in passing, and an engine's watchdog runs it in a slow start-up.
            in_phase = any(grace.is_phase and grace.end > process.now for grace in process.recording.graces)
            traced = self.thresholds.stall_after * (PHASE_FACTOR if in_phase else 1)
            limit = {"stopped": STOPPED_AFTER, "traced": traced}.get(process.state)
            process.stopped = limit is not None and lasted >= limit

    def logged(self, kind: LoggedKind) -> list[tuple[Logged, ProcessView | None]]:
        """The messages of one kind, each with its process, if that is known."""
        return self._logged.get(kind, [])

    @cached_property
    def _logged(self) -> dict[str, list[tuple[Logged, ProcessView | None]]]:
        by_id = {process.id: process for process in self.processes} if self.evidence.logged else {}
        return grouped((entry.kind, (entry, by_id.get(entry.process))) for entry in self.evidence.logged)

    @cached_property
    def by_position(self) -> dict[frozenset[tuple[str, int]], ProcessView]:
        return {frozenset(process.info.position.items()): process for process in self.ranks}

    def view(self, process: ProcessView, group: str) -> GroupView | None:
        return self._views.get((process, group))

    def find(self, asker: ProcessView, target: Target) -> list[ProcessView]:
        """The processes that a target names: a global rank, an id, a pid as text, or a replica's role."""
        if isinstance(target, int):
            return [self._of_rank(asker.world if asker.rank is not None else self._world_near(asker), target)]
        name = target if (target, None) in self._by_name else f"{asker.host}:{target}"
        replicas = ("", asker.info.replica) if asker.info.replica else (None,)
        places = sorted(place for replica in replicas for place in self._by_name.get((name, replica), ()))
        return [self.processes[place] for place in places if self.processes[place] is not asker]

    def _world_near(self, asker: ProcessView) -> str:
        worlds = self._worlds_by_replica
        return worlds.get(asker.info.replica, next(iter(worlds.values()), asker.world))

    @cached_property
    def _worlds_by_replica(self) -> dict[str, str]:
        worlds: dict[str, str] = {}
        for process in self.processes:
            if process.rank is not None:
                worlds.setdefault(process.info.replica, process.world)
        return worlds

    @cached_property
    def _by_name(self) -> dict[tuple[str, str | None], list[int]]:
        """Places in `processes`, by name and replica. The replica None is any."""
        return grouped(
            ((name, replica), place)
            for place, process in enumerate(self.processes)
            for name in {process.id, process.info.role} - {""}
            for replica in (None, process.info.replica)
        )

    @cached_property
    def thresholds(self) -> Thresholds:
        return thresholds_of(self.processes)

    @cached_property
    def size_is_stated(self) -> bool:
        """Something gives the number of ranks, so none can be missing above the highest that is known."""
        in_logs = any(logged.group_size(op) or op.peers for op in self.evidence.logged_ops)
        in_groups = self.shows.every_op or self.evidence.ras
        return bool(in_logs or in_groups) or any(process.info.world_size for process in self.ranks)

    @cached_property
    def feeds(self) -> list[tuple[ProcessView, Feed]]:
        """What each process says about each replica's work."""
        return [(process, feed) for process in self.processes for feed in process.recording.feeds]

    @cached_property
    def trains(self) -> bool:
        """Its user thinks in steps and batches, and not in requests and tokens."""
        serves = any(feed.pending is not None for _, feed in self.feeds)
        return not serves and (self.thresholds.always_busy or any(p.training_thread for p in self.processes))

    @cached_property
    def in_engine(self) -> bool:
        """Its stacks are an inference engine's, which look the same again and again while it serves."""
        return any(roles.in_engine(p.info, p.series) for p in self.ranks if not p.shows.every_wait)

    @cached_property
    def on_other_hosts(self) -> bool:
        """Whether the unseen ranks may fill a host of their own."""
        seen = [process for process in self.processes if process.rank is not None]
        if all(process.info.single_host for process in seen):
            return False
        sizes = Counter(process.host for process in seen)
        return bool(self.unheard) or len(self.unseen) >= min(sizes.values())

    @cached_property
    def spans_hosts(self) -> bool:
        return bool(self.unheard) or any(process.error for process in self.processes)

    @cached_property
    def own(self) -> list[ProcessView]:
        """Those that were read at first hand."""
        return [process for process in self.processes if not process.remote]

    @cached_property
    def oldest_news(self) -> float:
        """How old the picture of a live process may be at the most."""
        return max((p.lag + p.error for p in self.processes if p.remote and not p.gone), default=0.0)

    @cached_property
    def joining(self) -> bool:
        """Some rank is still inside `init_process_group`, so no rank anywhere can be at work."""
        return any(wait.op.name == "init_process_group" for p in self.processes for wait in p.recording.waits)

    @cached_property
    def working(self) -> list[ProcessView]:
        """Those that take part in the work, as opposed to launchers and helpers."""
        return [
            p for p in self.processes if p.needed or p.recording.feeds or p.recording.ops or p.recording.waits
        ]

    @property
    def has_ended(self) -> bool:
        return bool(self.processes) and all(process.gone for process in self.working or self.processes)

    @property
    def paused(self) -> bool:
        live = [process for process in self.working if not process.gone]
        enough = len(live) > (not self.shows.whole_host)  # or else one process needn't be the whole job
        return enough and not self.unseen and all(process.state == "stopped" for process in live)

    def rewind(self) -> None:
        """For a job that ended as a whole: judge it as it was when it last ran."""
        by_time = sorted((p for p in self.processes if p.gone), key=lambda process: process.last_sign)
        last_ran = {process.host: process.last_sign for process in by_time}
        for process in by_time:  # a launcher may live on, and says nothing of when that was
            process.now, process.state = last_ran[process.host], "unknown"
        self._date_reads()


def _is_only_a_failed_wait(process: ProcessView) -> bool:
    dumps, series = process.info.dumps, process.series
    if dumps and dumps[-1].error:
        return errors.ends_a_wait(dumps[-1].error, series.stack)
    # Where two processes print at once, a traceback may be parted from its error.
    return bool(dumps) and dumps[-1].is_past and series.doing in frames.WAITS


def thresholds_of(processes: list[ProcessView]) -> Thresholds:
    """The program's own choice beats an inherited one; among equals, the most patient wins."""
    found = [process.recording.thresholds for process in processes if process.recording.thresholds]
    return max(found, key=lambda limits: (limits.chosen, limits.stall_after), default=Thresholds())
