"""The progress clock of each replica: for how long work has been pending with nothing produced."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job import owed
from wedgewatch.analyzers.job.job import Job, thresholds_of
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import NEWS_ERROR, PHASE_FACTOR, SILENT_AFTER, Moment, surely_before
from wedgewatch.evidence.history import COMMUNICATION, Feed, Grace
from wedgewatch.evidence.hosts import Reports

SHUTDOWN_GRACE = 60.0  # seconds
LAST_PROGRESS_WITHIN = 1.0  # seconds, for which work may still finish in a job that is going down
SAMPLED_FROM = 0.25  # of the time that raises an alarm; signs of work are sampled from then on
Item = TypeVar("Item")


class Phase(NamedTuple):
    """The latest phase that an adapter has begun, and that has not ended."""

    name: str
    start_up: bool
    lasted: float  # since the last progress, or since any phase began or ended


@dataclass
class Clock:
    replica: str
    processes: list[ProcessView]
    stall_after: float
    fed: bool  # somebody says whether work is pending
    pending: int
    progress_age: float  # infinite if there has been none
    stalled_for: float | None  # None while it isn't running
    grace: str | None = None
    off: str = ""  # why its silence means nothing
    coarse: bool = False  # it sees no progress during a prefill, however well that goes
    requests: bool = True  # what is pending is requests, and not just `always_busy`
    max_busy: float | None = None
    phase: Phase | None = None
    asks_for_signs: bool = False  # another host does
    owed: str = ""  # why it runs, where that is not a count of pending work
    engine_owes_for: float = 0.0  # seconds, whether or not the front end holds requests up too

    @property
    def needs_signs(self) -> bool:
        """Whether it has run for so long that signs of work are to be sampled."""
        if self.phase:
            return self.phase.lasted >= SAMPLED_FROM * PHASE_FACTOR * self.stall_after
        is_late = not self.grace and (self.stalled_for or 0.0) >= SAMPLED_FROM * self.stall_after
        return is_late or self.asks_for_signs

    @property
    def lack(self) -> str:
        """What a stall is, in the words of a server or of a trainer."""
        return "nothing has been produced" if self.requests else "no step has finished"

    @property
    def expired(self) -> bool:
        return self.stalled_for is not None and self.stalled_for >= self.stall_after and not self.grace


def clocks(job: Job) -> list[Clock]:
    """One clock for each replica. An engine's metrics, or a host that sees all, give one for the job."""
    if tokens := job.evidence.tokens:
        progress_age = 0.0 if tokens.advancing else math.inf
        counts = (True, job.evidence.pending or 0, progress_age, tokens.flat_for)
        return [Clock("", job.processes, tokens.stall_after, *counts, coarse=True)]
    if told := job.evidence.elsewhere and job.evidence.elsewhere.overall:
        progress_age = math.inf if told.progress_age is None else told.progress_age
        state = (told.fed, told.pending, progress_age, told.stalled_for, told.grace, told.off)
        requests, stall_after = not job.thresholds.always_busy, job.thresholds.stall_after
        return [
            Clock("", job.processes, stall_after, *state, requests=requests, asks_for_signs=told.needs_signs)
        ]
    replicas = {feed.replica for _, feed in job.feeds} | {process.info.replica for process in job.working}
    processes_of = _by_replica(job.processes, lambda process: process.replica)
    feeds_of = _by_replica(job.feeds, lambda pair: pair[1].replica or pair[0].replica)
    running_for = None if job.paused else _since_thaw([p for p in job.working if not p.gone])
    return [
        _clock(job, name, processes_of(name), feeds_of(name), running_for)
        for name in sorted(replicas or {""})
    ]


def most_stalled(running: list[Clock]) -> Clock | None:
    """The clock that has run longest, of those with work pending. One in a grace comes last."""
    busy = (clock for clock in running if clock.pending)
    return max(busy, key=lambda clock: -1.0 if clock.grace else clock.stalled_for or 0.0, default=None)


def _by_replica(items: list[Item], owner: Callable[[Item], str]) -> Callable[[str], list[Item]]:
    """Looks up a replica's items. The unnamed one has all, and an item of no replica belongs to each."""
    places = defaultdict(list, grouped((owner(item), place) for place, item in enumerate(items)))
    return lambda name: [items[place] for place in sorted(places[""] + places[name])] if name else items


def _clock(
    job: Job,
    replica: str,
    processes: list[ProcessView],
    feeds: list[tuple[ProcessView, Feed]],
    running_for: float | None,
) -> Clock:
    """Works out one replica's clock. `running_for` is None while the whole job is paused."""
    own_feeds = [(process, feed) for process, feed in feeds if feed.replica == replica]
    counts = [(process, feed) for process, feed in own_feeds if feed.pending is not None]
    made = [process.age(feed.progress_at) for process, feed in _progress_of(replica, feeds)]
    progress_age = min(made, default=math.inf)
    pending = [
        (process, feed)
        for process, feed in _current(counts)
        if not process.gone or (process.needed and process.recording.exit != "clean")
    ]
    zeros = _front_end_zeros(counts)
    pending_age = max((_pending_for(process, feed, zeros) for process, feed in pending), default=None)
    limits = thresholds_of(processes)
    if limits.always_busy:
        progress_age = progress_age if made else min(map(_last_op_age, processes), default=math.inf)
        # Before the first step, the clock runs from the last that any rank did.
        began = [p.age(p.quiet_since) for p in processes if p.rank is not None and progress_age == math.inf]
        if (began or progress_age < math.inf) and not _training_is_over(processes):
            pending_age = min(began, default=progress_age)
    graces = [(process, grace) for process in processes for grace in _graces(process)]
    graces += _shutdowns(processes, progress_age)
    still_for = min([progress_age, running_for or 0.0, *(p.age(grace.end) for p, grace in graces)])
    in_engine = owed.of_replica(processes, own_feeds, still_for, limits.stall_after) if counts else None
    at_door = (owed.at_front_end(process, progress_age) for process, _ in counts)
    debts = [debt for debt in (in_engine, *at_door) if debt and debt.age > (pending_age or 0.0)]
    debt = max(debts, default=None)
    pending_age = debt.age if debt else pending_age
    clock = Clock(
        replica,
        processes,
        limits.stall_after,
        fed=bool(counts) or limits.always_busy,
        pending=max((feed.pending or 0 for _, feed in pending), default=int(pending_age is not None)),
        progress_age=progress_age,
        stalled_for=None,
        requests=bool(pending) or (debt.requested if debt else not limits.always_busy),
        max_busy=limits.max_busy,
        owed=debt.what if debt and not pending else "",
        engine_owes_for=min(in_engine.age, progress_age) if in_engine else 0.0,
    )
    if any(process.recording.clock_off for process in processes):
        clock.off = "progress can't be read"
    elif job.evidence.elsewhere and (unheard := job.evidence.elsewhere.unheard_reports):
        clock.off = _hidden_by(unheard, clock)
        if unheard.progress and pending_age is not None:  # there may have been some until it fell silent
            pending_age = min([pending_age, *(host.silent_for for host in job.evidence.elsewhere.unheard)])
    elif job.on_other_hosts and progress_age == math.inf and not job.joining:
        clock.off = "no process here has reported progress, and ranks on other hosts may"
    if pending_age is not None and not clock.off and running_for is not None:
        window = min(pending_age, progress_age, running_for)
        clock.stalled_for = window - _covered(graces, window)
        clock.grace = next((grace.name for process, grace in graces if grace.end > process.now), None)
    if running_for is not None and not any(process.recording.clock_off for process in processes):
        clock.phase = _phase(processes, progress_age, running_for)
    return clock


def open_phase(process: ProcessView) -> Grace | None:
    """The innermost phase that it is in."""
    phases = [grace for grace in _graces(process) if grace.is_phase and grace.end > process.now]
    return max(phases, key=lambda grace: grace.start, default=None)


def _phase(processes: list[ProcessView], progress_age: float, running_for: float) -> Phase | None:
    """The adapter's phase that they are in. None while the program's own grace, or a shutdown, holds too."""
    if not (begun := [(p.age(phase.start), phase.name) for p in processes if (phase := open_phase(p))]):
        return None
    graces = [(p, grace) for p in processes for grace in _graces(p) if grace.kind != "state"]
    graces += _shutdowns(processes, progress_age)
    changes = [
        p.age(grace.start if grace.is_phase and grace.end > p.now else grace.end) for p, grace in graces
    ]
    start_up = any(grace.kind == "start_up" and grace.end > p.now for p, grace in graces)
    lasted = min(progress_age, running_for, *changes)
    return Phase(min(begun)[1], start_up, lasted) if lasted else None


def _hidden_by(unheard: Reports, clock: Clock) -> str:
    """Why the clock means nothing without the hosts that have fallen silent, if that is so."""
    feeds = [feed for process in clock.processes for feed in process.recording.feeds]
    if unheard.grace_left:
        return "a host that can't be heard was in a phase known to be long"
    if unheard.front_end and not any(feed.front_end for feed in feeds):
        return "the front end is on a host that can't be heard"
    # A host may have fallen silent before its first progress.
    is_elsewhere = unheard.progress or clock.progress_age == math.inf
    if is_elsewhere and min(map(_last_op_age, clock.processes), default=math.inf) < clock.stall_after:
        return "ops still finish here, and progress may be reported on a host that can't be heard"
    return ""


def _progress_of(replica: str, feeds: list[tuple[ProcessView, Feed]]) -> list[tuple[ProcessView, Feed]]:
    made = [(process, feed) for process, feed in feeds if feed.progress]
    own = [(p, feed) for p, feed in made if replica in ("", feed.replica or p.replica)]
    # A program may name replicas for its pending work alone. Progress that could be anybody's is no stall.
    return own or [(process, feed) for process, feed in made if not (feed.replica or process.replica)]


def _front_end_zeros(counts: list[tuple[ProcessView, Feed]]) -> list[Moment]:
    """For each host, when a front end there last reported that nothing is pending."""
    zeros = [process.moment(feed.zero_at) for process, feed in counts if feed.front_end and feed.zero_at]
    return list({zero.host: zero for zero in sorted(zeros, reverse=True)}.values())


def _follows(process: ProcessView, time: float, zeros: list[Moment]) -> bool:
    """Whether a count surely came after every zero. One that did not is out of date."""
    moment = process.moment(time)._replace(error=min(process.error, NEWS_ERROR))
    return all(surely_before(zero, moment) for zero in zeros)


def _pending_for(process: ProcessView, feed: Feed, zeros: list[Moment]) -> float:
    """How long its work has been pending. A count that was out of date begins anew when it next changes."""
    current = _follows(process, feed.pending_since, zeros)
    return process.age(feed.pending_since if current else feed.pending_changed)


def work_is_left(job: Job) -> bool:
    """For a job that has ended: whether any process, however it exited, still had work."""
    counts = grouped((feed.replica, (p, feed)) for p, feed in job.feeds if feed.pending is not None)
    cut_short = any(p.rank is not None and p.recording.exit != "clean" for p in job.processes)
    return any(map(_current, counts.values())) or (job.thresholds.always_busy and cut_short)


def _current(counts: list[tuple[ProcessView, Feed]]) -> list[tuple[ProcessView, Feed]]:
    zeros = _front_end_zeros(counts)
    return [
        (process, feed)
        for process, feed in counts
        if feed.pending and (feed.front_end or _follows(process, feed.pending_changed, zeros))
    ]


def _last_op_age(process: ProcessView) -> float:
    recording = process.recording
    finished = (op for op in reversed(recording.ops) if op.kind in (*COMMUNICATION, "replay") and op.ended)
    last = max(
        next((op.ended or 0.0 for op in finished), 0.0), recording.native_at, recording.device_moved_at
    )
    return process.age(last) if last else math.inf


def _training_is_over(processes: list[ProcessView]) -> bool:
    """Whether a rank has left, and none waits or has failed. The rest may go on to save the model."""
    ranks = [process for process in processes if process.rank is not None]
    ended = any(process.recording.exit == "clean" or process.recording.left for process in ranks)
    return ended and not any(process.recording.waits or process.failure for process in ranks)


def _since_thaw(live: list[ProcessView]) -> float:
    """Seconds since the whole job was last frozen. That time doesn't count as a stall."""
    ages = [process.since_thaw for process in live]
    if min(ages, default=math.inf) < SILENT_AFTER:  # the silent ones have yet to notice
        ages = [age for process, age in zip(live, ages, strict=True) if not process.silent]
    return max(ages, default=math.inf)


def _graces(process: ProcessView) -> list[Grace]:
    graces = process.recording.graces
    if process.gone:
        graces = [replace(grace, end=min(grace.end, process.last_sign)) for grace in graces]
    return graces


def _shutdowns(processes: list[ProcessView], progress_age: float) -> list[tuple[ProcessView, Grace]]:
    """A grace for each process that was asked to end. None if the job has made progress since."""
    closing = [(p, p.recording.closing_at) for p in processes if p.recording.closing_at]
    if not closing:
        return []
    signs = [process.age(at) for process, at in closing]
    signs += [p.age(p.recording.exit_at or p.last_sign) for p in processes if p.gone or p.recording.exit_at]
    if progress_age + LAST_PROGRESS_WITHIN < min(signs):
        return []
    return [(process, Grace("shutting down", at, at + SHUTDOWN_GRACE)) for process, at in closing]


def is_shutting_down(job: Job) -> bool:
    ages = (p.age(feed.progress_at) for p, feed in job.feeds if feed.progress)
    return any(grace.end > p.now for p, grace in _shutdowns(job.processes, min(ages, default=math.inf)))


def _covered(graces: list[tuple[ProcessView, Grace]], window: float) -> float:
    """How much of the last `window` seconds lay within some grace."""
    covered = reach = 0.0
    for ended, began in sorted((p.age(grace.end), p.age(grace.start)) for p, grace in graces):
        covered += max(min(began, window) - max(ended, reach), 0.0)
        reach = max(reach, began)
    return covered
