"""All that the watchdog asks of the analyzers: evidence goes in, and verdicts and plain facts come out."""

import math
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from wedgewatch.analyzers.analyze import Judgement, to_verdict
from wedgewatch.analyzers.analyze import analyze as analyze
from wedgewatch.analyzers.compare import agreement, lateness
from wedgewatch.analyzers.compare.lateness import Slow
from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job import clock
from wedgewatch.analyzers.job.gpus import GpuIndex
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER, PHASE_FACTOR
from wedgewatch.analyzers.report.phrases import at as at
from wedgewatch.analyzers.report.phrases import duration as duration
from wedgewatch.analyzers.report.phrases import listed as listed
from wedgewatch.analyzers.rules import other_hosts, slow, stragglers, ties
from wedgewatch.analyzers.rules.computing import is_computing
from wedgewatch.analyzers.stacks import children, frames
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.collectors.jobs.host_news import is_gone as is_gone
from wedgewatch.collectors.privacy.redact import without_messages
from wedgewatch.evidence import causes
from wedgewatch.evidence.gpu import Gpu
from wedgewatch.evidence.history import Feed
from wedgewatch.evidence.hosts import Overall
from wedgewatch.evidence.process import Evidence, Process
from wedgewatch.evidence.verdict import Verdict

OPS_IN_A_LOOK = 32  # of each process; only a specimen needs the whole history
MOST_PARENTS = 8  # whose children are looked at
MOST_REPLICAS_APART = 16  # each costs an analysis at every look
SLOW_FOR = slow.STEADY_FOR
SlownessRecord = slow.Record


@dataclass
class Clock:
    """One replica's progress clock."""

    replica: str
    members: set[str]  # ids, with the processes that belong to every replica
    fed: bool  # somebody says whether work is pending
    pending: int
    progress_age: float
    stalled_for: float
    overdue: float | None  # for how long it has been past `stall_after`
    has_requests: bool = True  # rather than `always_busy`, or a phase
    in_phase: bool = False
    needs_signs: bool = False


@dataclass
class Disagreement:
    key: object
    ended_at_step: int | None
    text: str


class Look:
    """A job at one moment."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.at = time.monotonic()

    @cached_property
    def verdict(self) -> Verdict:
        """It may leave the host, so it quotes no exception's message."""
        return analyze(replace(self.evidence, processes=list(map(without_messages, self.evidence.processes))))

    @property
    def cause(self) -> causes.Cause | None:
        return causes.find(self.verdict.verdict, self.verdict.cause)

    @cached_property
    def _job(self) -> Job:
        return Job(self.evidence)

    @cached_property
    def clocks(self) -> list[Clock]:
        return [
            Clock(
                each.replica,
                {process.id for process in each.processes},
                each.fed,
                each.pending,
                each.progress_age,
                each.stalled_for or 0.0,
                _overdue(each),
                each.requests and each.phase is None,
                each.phase is not None,
                each.needs_signs,
            )
            for each in clock.clocks(self._job)
        ]

    @property
    def work_is_left(self) -> bool:
        """For a job that has ended."""
        return clock.work_is_left(self._job)

    @property
    def is_shutting_down(self) -> bool:
        return clock.is_shutting_down(self._job)

    @property
    def late_ranks(self) -> list[str]:
        """Those of the verdict's warnings that are about ranks that come late."""
        return lateness.warnings(self._job)

    @property
    def is_being_debugged(self) -> bool:
        """Whether any of its threads is at a breakpoint."""
        reports = (d for p in self.evidence.processes if not is_gone(p) for d in p.dumps[:1])
        return any(frames.activity(stack) == "breakpoint" for dump in reports for stack in dump.stacks)

    def overall(self, hosts: int) -> Overall:
        return other_hosts.overall(clock.clocks(self._job), hosts)

    @property
    def has_several_ranks(self) -> bool:
        return sum(process.rank is not None for process in self.evidence.processes) > 1

    def add_to(self, record: SlownessRecord) -> None:
        record.add(self._job, self.at)

    def on_slow_ranks(self, found: list[Slow], gpus: list[Gpu]) -> Verdict:
        job = Job(
            replace(self.evidence, processes=list(map(without_messages, self.evidence.processes)), gpus=gpus)
        )
        return to_verdict(Judgement(slow.describe(job, found), Waits(job), clock.clocks(job), False))

    def disagreements(self) -> list[Disagreement]:
        """The latest for each value that the ranks must share."""
        runs = sorted(agreement.disagreements(self._job), key=lambda run: run.first.step)
        latest = {(run.name, run.scope): run for run in runs}
        return [
            Disagreement(key, run.ended.step if run.ended else None, run.describe())
            for key, run in latest.items()
        ]

    @cached_property
    def _fed_clocks_of(self) -> dict[str, list[Clock]]:
        found = defaultdict(list)
        for each in self.clocks:
            for member in each.members if each.fed else ():
                found[member].append(each)
        return found

    def progress_age_of(self, process_id: str) -> float:
        """Seconds since any replica that the process is in made progress."""
        return min((each.progress_age for each in self._fed_clocks_of[process_id]), default=math.inf)

    @property
    def has_served_all(self) -> bool:
        """Whether each count of pending work last changed before some progress, or just after it."""
        return all(
            process.age(feed.pending_changed) > self.progress_age_of(process.id) - FROZEN_AFTER
            for process in self._job.processes
            for feed in process.recording.feeds
            if feed.pending_changed
        )

    @cached_property
    def stacks_without_work(self) -> dict[str, int]:
        """By id, a digest of the stack of each process whose work ended before its last heartbeat."""
        return {
            process.id: hash(tuple(frame.site for frame in stack.frames))
            for process in self._job.own
            if (clocks := self._fed_clocks_of[process.id])
            and all(not each.pending and each.progress_age > FROZEN_AFTER for each in clocks)
            and not (process.gone or process.silent)
            and (stack := process.stack())
        }

    def culprits_stand_still(self, told: Verdict, seconds: float, resting: Collection[str] = ()) -> bool:
        """Whether a straggler that was named `seconds` ago has not moved since, nor its replica advanced.

        Those that are `resting` wait for new work, so they have no reason to move.
        """
        was = {line.id: line for line in told.processes if line.role == "culprit" and line.id not in resting}
        sites = {line.id: line.site for line in self.verdict.processes}
        return told.verdict == "straggler" and any(
            stragglers.stands_still(
                process, seconds, was[process.id].state, was[process.id].site == sites.get(process.id)
            )
            and self.progress_age_of(process.id) > seconds
            for process in self._job.processes
            if process.id in was
        )

    @property
    def culprits_compute(self) -> bool:
        """A rank can hold the GIL, or swap, while its GPU does good work. That counts until `max_busy`."""
        for each in clock.clocks(self._job):
            if (
                each.max_busy
                and (each.phase.lasted if each.phase else each.stalled_for or 0.0) >= each.max_busy
            ):
                return False
        culprits = [process for process in self._job.own if process.id in self.verdict.culprit_ids]
        waits = Waits(self._job)
        return bool(culprits) and all(not each.stopped and is_computing(waits, each) for each in culprits)

    @cached_property
    def replicas(self) -> list[str]:
        """Their names. A clock that is named after a role times a stage, which serves the whole job."""
        roles = {process.role for process in self.evidence.processes}
        return [each.replica for each in self.clocks if each.replica and each.replica not in roles]

    def by_replica(self) -> dict[str, "Look | None"]:
        """The look that decides each replica's alarm. The replica "" is the job as a whole.

        A wedge belongs to one replica. Another that only suffers from it gets None: it is neither well, nor
        worth a second alarm.
        """
        if not self.verdict.alarm:
            return dict.fromkeys(["", *self.replicas], self)
        if len(self.replicas) < 2:
            return {"": None, next(iter(self.replicas), ""): self}
        named = [each for each in self.clocks if each.replica]
        shared = set.intersection(*(each.members for each in named))
        replica_of = {member: each.replica for each in named for member in each.members - shared}
        looks: dict[str, Look | None] = dict.fromkeys(["", *self.replicas])
        by_urgency = sorted(named, key=lambda each: (each.overdue is None, each.replica))
        blamed: set[str] = set()
        for name in sorted(each.replica for each in by_urgency[:MOST_REPLICAS_APART]):
            look = self._narrowed_to(name, replica_of)
            culprits = {each for each in look.verdict.culprit_ids if each in replica_of}
            own_stall = look.verdict.trigger == "progress_clock" and not culprits
            own_culprit = any(replica_of[each] == name for each in culprits - blamed)
            if look.verdict.alarm and (own_stall or own_culprit):
                looks[name if name in looks else ""] = look  # a stage's alarm is the job's
                blamed |= culprits
            elif name in looks and not look.verdict.alarm:
                looks[name] = look
        alarms = [look.verdict for look in looks.values() if look and look.verdict.alarm]
        is_everybodys = self.verdict.trigger == "state" and shared >= set(self.verdict.culprit_ids)
        if not alarms or (is_everybodys and not any(_same_wedge(each, self.verdict) for each in alarms)):
            looks[""] = self
        return looks

    def _narrowed_to(self, own: str, replica_of: dict[str, str]) -> "Look":
        """The job with one replica's work alone, and without the wedged replicas that it isn't tied to.

        A verdict shows only the first wedge that fits, and the one of another replica would hide this one's.
        """
        # One that only its feed puts into a replica must stay in it without that feed.
        placed = (replace(p, replica=p.replica or replica_of.get(p.id, "")) for p in self.evidence.processes)
        look = Look(replace(self.evidence, processes=[_with_work_of(process, own) for process in placed]))
        while look.verdict.alarm:
            others = {replica_of.get(culprit, own) for culprit in look.verdict.culprit_ids} - {own}
            apart = others - look._tied_to(own, replica_of) if others else others
            rest = [process for process in look.evidence.processes if replica_of.get(process.id) not in apart]
            if len(rest) == len(look.evidence.processes):
                break
            look = Look(replace(look.evidence, processes=rest))
        return look

    def _tied_to(self, own: str, replica_of: dict[str, str]) -> set[str]:
        """The replicas without which this one can't be judged, itself included.

        They take part in something unfinished of its own or of each other's: an op, or the end of the job,
        since a launcher answers one death with all the others.
        """
        placed = [process for process in self._job.processes if process.id in replica_of]
        replicas = grouped((replica_of[process.id], process) for process in placed)
        wholes = [*replicas.values(), [process for process in placed if process.gone]]
        tied = ties.tied_to(Waits(self._job), replicas.get(own, []), set(placed).__contains__, wholes)
        return {own, *(replica_of[process.id] for process in tied)}


def _overdue(each: clock.Clock) -> float | None:
    if each.phase and each.phase.lasted >= (limit := PHASE_FACTOR * each.stall_after):
        return each.phase.lasted - limit
    return (each.stalled_for or 0.0) - each.stall_after if each.expired else None


def on_computing_gpus(processes: list[Process], gpus: list[Gpu]) -> list[str]:
    """The ids of those whose GPUs compute."""
    index = GpuIndex(gpus, processes)
    return [process.id for process in processes if "computing" in index.states_of(process)]


def _same_wedge(one: Verdict, other: Verdict) -> bool:
    return one.verdict == other.verdict and set(one.culprit_ids) <= set(other.culprit_ids)


def _with_work_of(process: Process, replica: str) -> Process:
    if process.recording is None:
        return process
    feeds = [f for f in process.recording.feeds if f.replica == replica or not (f.replica or f.pending)]
    feeds = [feed if feed.replica else replace(feed, spells=[]) for feed in feeds]
    # A front end has nothing to stamp, so without this mark it would look like a stuck worker.
    if any(f.front_end for f in process.recording.feeds) and not any(f.front_end for f in feeds):
        feeds.append(Feed(replica=replica, front_end=True))
    return replace(process, recording=replace(process.recording, feeds=feeds))


def waiting_for_children(evidence: Evidence, verdict: Verdict) -> list[str]:
    """The ids of the first few culprits on this host whose stacks show that they may wait for a child."""
    if verdict.verdict != "straggler":
        return []
    culprits = (process for process in Job(evidence).own if process.id in verdict.culprit_ids)
    return [process.id for process in culprits if children.awaited_kind(process.stack())][:MOST_PARENTS]


def still_lines(evidence: Evidence) -> dict[int | None, str]:
    """Each rank's line by its pid, if every one of them was at one line in all of its dumps."""
    ranks = [(process.info.pid, process.series) for process in Job(evidence).ranks]
    if not all(1 < len(series.stacks) == series.steady_for for _, series in ranks):
        return {}
    return {pid: series.frame.site if series.frame else "" for pid, series in ranks}


def is_needed(process: Process) -> bool:
    """A rank, or a process that an adapter has declared."""
    return process.rank is not None or process.expected_rank is not None or bool(process.role)


def workers(evidence: Evidence) -> list[Process]:
    """This host's processes that take part in the work, as opposed to launchers and helpers."""
    return [
        process
        for process in evidence.processes
        if process.news_age is None
        and (recording := process.recording)
        and (is_needed(process) or recording.feeds or recording.ops or recording.waits)
    ]
