"""A start-up, or another long phase that an adapter has named, in which nothing works any more."""

from dataclasses import replace

from wedgewatch.analyzers.job.clock import Clock, open_phase
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import PHASE_FACTOR
from wedgewatch.analyzers.observe.observation import Actor
from wedgewatch.analyzers.report.phrases import duration
from wedgewatch.analyzers.rules import cycles, other_hosts, severity, stall, stragglers, work
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.rules.severity import Activity
from wedgewatch.analyzers.rules.straggler_causes import endless_loop
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes

# These say more than that it is a start-up which hangs.
_MORE_EXACT = (causes.FILE_LOCK, causes.STALE_LOCK, causes.STOPPED, causes.NEVER_ARRIVED, causes.EXCEPTION)


def find(waits: Waits, clock: Clock) -> Finding | None:
    """Names what a phase waits for, once nothing in it has worked for three times `stall_after`."""
    limit = PHASE_FACTOR * clock.stall_after
    if clock.phase is None or clock.phase.lasted < limit or clock.max_busy is None:
        return None
    now = severity.activity(waits, clock)
    overdue = clock.phase.lasted >= clock.max_busy
    parked = (
        now.quiet_for >= limit and now.sampled_for >= severity.SAMPLED_SHARE * limit and not now.unsampled
    )
    looping = [] if parked or overdue else _only_loops(waits, now, limit)
    if not (parked or overdue or looping):
        return None
    as_stall = replace(clock, stalled_for=clock.phase.lasted, requests=False)
    if looping:
        finding = stragglers.describe(
            waits, list(map(Actor.host, looping)), "progress_clock", work_counts=True
        )
        finding.excused = True
    else:
        finding = cycles.find(waits, True) or other_hosts.behind(waits, _explain(waits, as_stall, now))
    if finding.cause is causes.OUT_OF_SIGHT and not (overdue or waits.job.joining):
        return None
    if finding.cause is causes.OUT_OF_SIGHT or (waits.job.on_other_hosts and not waits.lacked):
        finding = severity.out_of_sight(waits, finding) if waits.lacked else _may_await_others(finding)
    if overdue:
        finding = severity.past_max_busy(waits, clock, severity.as_work(waits, as_stall, finding), now)
    elif finding.cause.is_work and not finding.excused:
        finding.overdue = True  # its frames are a compiler's, and it does nothing
    return _in_phase(finding, clock)


def _explain(waits: Waits, clock: Clock, now: Activity) -> Finding:
    """Names those that are behind by their phases, since most waits have no stamp at start-up."""
    awaited = [actor.process for actor in waits.ends(clock.processes)]
    if all(map(_only_listens, now.free)) or not set(awaited) <= set(now.free):
        return stall.explain(waits, clock)
    working = [process for process in now.free if work.works(waits, process)]
    behind = _behind(waits, working or awaited or now.free, clock)
    return stragglers.describe(waits, list(map(Actor.host, behind)), "progress_clock")


def _only_listens(process: ProcessView) -> bool:
    """Whether it is a front end whose event loop turns. That stamps no wait, and yet holds nobody up."""
    recording = process.recording
    return recording.loop_watched and not (recording.holdup or process.silent or open_phase(process))


def _behind(waits: Waits, free: list[ProcessView], clock: Clock) -> list[ProcessView]:
    ranks = [process for process in free if process.rank is not None]
    locked_out = [process for process in free if process.info.work and process.info.work.lock]
    if found := [p for p in ranks if open_phase(p) or p.stopped] or locked_out:
        return found
    # A rank may be parked just short of a phase that its peers have been through.
    passed = {p: {grace.name for grace in p.recording.graces} for p in clock.processes if p.rank is not None}
    kinds = set(map(frozenset, passed.values()))
    if found := [p for p in ranks if any(passed.get(p, set()) < names for names in kinds)]:
        return found
    lasted = {p: p.age(phase.start) for p in free if (phase := open_phase(p))}
    awaited = [process for process in free if process in waits.lacked]
    return awaited or ranks or sorted(lasted, key=lasted.__getitem__)[:1] or free


def _only_loops(waits: Waits, now: Activity, limit: float) -> list[ProcessView]:
    """Those that keep others waiting while they spin in one small loop, if nothing else works."""
    busy = [process for process in now.free if work.since_work(waits, process) < limit]
    keeps_waiting = len(busy) < len(now.free) or not waits.lacked.isdisjoint(busy)
    loops = all(_only_spins(waits, process, limit) for process in busy)
    return busy if keeps_waiting and loops and not now.unsampled else []


def _only_spins(waits: Waits, process: ProcessView, limit: float) -> bool:
    sampled = process.info.work
    if sampled is None or work.since_op(process) < limit or not endless_loop(waits, Actor.host(process)):
        return False
    # A loop that reads, or that fills memory, is loading something.
    recent = [sign for sign in sampled.signs if sampled.until - sign.at < limit]
    return all(sign.kind == "cpu" and sign.tid is not None for sign in recent)


def _may_await_others(finding: Finding) -> Finding:
    finding.excused = True
    finding.evidence.append("The job has ranks on hosts that are not heard, and they may be at work.")
    return finding


def _in_phase(finding: Finding, clock: Clock) -> Finding:
    assert clock.phase is not None
    own = next(filter(None, map(open_phase, finding.culprits)), None)
    lead = "Start-up" if clock.phase.start_up else "The job"
    summary = finding.summary[:1].lower() + finding.summary[1:]
    name, lasted = own.name if own else clock.phase.name, duration(clock.phase.lasted)
    finding.summary = f'{lead} has not got past "{name}" for {lasted}: {summary}'
    is_pause = finding.cause.may_pass and not finding.cause.is_work
    if (
        clock.phase.start_up
        and finding.cause.kind == "straggler"
        and not (finding.cause in _MORE_EXACT or is_pause)
    ):
        finding.cause, finding.excused = causes.START_UP, finding.may_pass
    finding.alarm = finding.alarm or "progress_clock"
    return finding
