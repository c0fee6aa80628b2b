"""Decides from the signs of work whether a stall is critical, a warning or nothing.

| The waits end at            | Requests are pending | `always_busy`       | An adapter's phase    |
| a parked process            | critical             | critical            | critical, 3x later    |
| one that compiles, computes | a warning            | a warning           | nothing               |
| one that works otherwise    | critical             | a warning           | nothing               |
| a rank yet to start afar    | as it is             | a warning           | a warning             |

Any work turns critical after `max_busy`. `stop` and `check` follow the severity that is decided here.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from wedgewatch.analyzers.job.clock import Clock
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import PHASE_FACTOR
from wedgewatch.analyzers.observe.observation import Actor
from wedgewatch.analyzers.report.phrases import duration, sentence, verb, who
from wedgewatch.analyzers.rules import stall, stragglers, work
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes

SAMPLED_SHARE = 0.25  # of the time that makes a process parked, for which it must have been sampled


@dataclass
class Activity:
    """What the processes of one clock have done lately."""

    free: list[ProcessView]  # those that could end the stall: they wait neither for a peer nor for new work
    quiet_for: float  # seconds since the last sign of work or op
    sampled_for: float
    unsampled: list[ProcessView]  # of the free ones


def activity(waits: Waits, clock: Clock) -> Activity:
    """Sums up their signs of work. Any free process counts: a parked one may be waiting for its result."""
    live = [process for process in clock.processes if process in waits.working and not process.gone]
    ends = [actor.process for actor in waits.ends(live) if actor.process.known and not actor.process.gone]
    everyone = [p for p in dict.fromkeys([*live, *ends]) if waits.host(p).state != "idle"]
    free = [process for process in everyone if not work.is_held_up(waits, process)]
    quiet = (min(work.since_work(waits, process), work.since_op(process)) for process in everyone)
    spans = (each.until - each.since for process in free or everyone if (each := process.info.work))
    unsampled = [process for process in free if process.info.work is None and not process.stopped]
    return Activity(free, min(quiet, default=math.inf), min(spans, default=math.inf), unsampled)


def work_counts(clocks: Iterable[Clock]) -> bool:
    """Whether a clock has run out, and any sign of work would excuse that."""
    expired = [clock for clock in clocks if clock.expired]
    return bool(expired) and not any(
        clock.requests or (clock.stalled_for or 0.0) >= (clock.max_busy or 0.0) for clock in expired
    )


def of_stall(waits: Waits, clock: Clock) -> Finding | None:
    """The finding on a clock that has run out. None where work excuses that entirely."""
    finding = stall.explain(waits, clock)
    if clock.max_busy is None or finding.cause.kind == "dead_rank":  # an earlier release sampled nothing
        return finding
    now, stalled = activity(waits, clock), clock.stalled_for or 0.0
    if stalled >= clock.max_busy:
        return past_max_busy(waits, clock, as_work(waits, clock, finding), now)
    if clock.requests:
        return _unless_parked(waits, clock, finding)
    if finding.cause is causes.OUT_OF_SIGHT:
        return out_of_sight(waits, finding)
    waited = max((b.lasted for b in waits.blocked.values() if b.peers.absent and b.frozen), default=0.0)
    # Before the first step, ranks that all stand still may be waiting to be told to begin.
    limit = clock.stall_after * (PHASE_FACTOR if clock.progress_age == math.inf and not waited else 1)
    if now.quiet_for < clock.stall_after / 2:
        parked = [p for p in finding.culprits if p.rank is not None and is_parked(waits, p, limit)]
        if waited < clock.stall_after / 2 and not parked:
            return None
        return _excused(waits, as_work(waits, clock, finding), now, parked)
    if now.unsampled:
        return _unsampled(finding, now.unsampled) if stalled >= limit else None
    if min(now.quiet_for, stalled) < limit or now.sampled_for < SAMPLED_SHARE * limit:
        return undecided(finding) if waited or clock.progress_age < math.inf else None
    return _unless_parked(waits, clock, finding)


def is_parked(waits: Waits, process: ProcessView, seconds: float) -> bool:
    sampled = process.info.work
    if sampled is None or sampled.until - sampled.since < SAMPLED_SHARE * seconds:
        return False
    quiet_for = min(work.since_work(waits, process), work.since_op(process))
    return quiet_for >= seconds and not work.is_held_up(waits, process)


def as_work(waits: Waits, clock: Clock, finding: Finding) -> Finding:
    """The same finding, in which culprits that work are said to, and are not called stuck."""
    is_straggler = finding.cause.kind == "straggler" and finding.cause is not causes.DEVICE
    if clock.requests or not (is_straggler and finding.states):
        return finding

    def awaited(process: ProcessView) -> Actor:
        host, others = Actor.host(process), waits.awaited_threads.get(process)
        return Actor(process, others[0]) if others and host in waits.blocked else host

    return stragglers.describe(waits, list(map(awaited, finding.culprits)), finding.alarm, work_counts=True)


def undecided(finding: Finding) -> Finding:
    """Makes the finding neither raise an alarm nor clear one: it has not worked, nor been parked for long."""
    finding.alarm, finding.excused = None, True
    finding.missing.append("a later look, since it has not been seen to be parked for long enough")
    return finding


def out_of_sight(waits: Waits, finding: Finding) -> Finding:
    """Makes the finding a warning, since a rank on another host may work, or may yet be started."""
    if waits.job.joining and not waits.job.unheard:
        unseen = [actor for actor in waits.ends(waits.job.processes) if not actor.process.known]
        finding = stragglers.describe(waits, unseen, "progress_clock")
    finding.excused = True
    return finding


def past_max_busy(waits: Waits, clock: Clock, finding: Finding, now: Activity) -> Finding:
    if finding.cause.is_work or not finding.cause.may_pass:
        finding.overdue = True
    if now.quiet_for < clock.stall_after or finding.cause.is_work:
        limit = duration(clock.max_busy or 0.0)
        finding.summary += (
            f" That is longer than the {limit} for which max_busy lets work go without progress."
        )
    return finding


def _excused(waits: Waits, finding: Finding, now: Activity, parked: list[ProcessView]) -> Finding:
    finding.excused = True
    if parked and (busy := [process for process in now.free if work.works(waits, process)]):
        text = f"{who(parked)} may be waiting for {who(busy)}, which {verb(busy, 'works', 'work')}"
        finding.evidence.append(sentence(text))
    return finding


def _unsampled(finding: Finding, unsampled: list[ProcessView]) -> Finding:
    """Makes the finding weak, and a warning unless stacks show them parked. A child may work unseen."""
    finding.unconfirmed = True
    finding.excused |= not all(stragglers.is_parked(Actor.host(process)) for process in unsampled)
    finding.missing.append(f"the signs of work of {who(unsampled)}, which no agent has sampled")
    return finding


def _unless_parked(waits: Waits, clock: Clock, finding: Finding) -> Finding:
    """Makes a compiler's warning critical once the compiler itself has long stood still."""
    limit = PHASE_FACTOR * clock.stall_after
    in_compiler = finding.cause is causes.COMPILING and not finding.excused
    if in_compiler and (clock.stalled_for or 0.0) >= limit:
        finding.overdue = all(is_parked(waits, process, limit) for process in finding.culprits)
    return finding
