"""Stopped processes, and the finding on any live ones at which the waits end."""

from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job.clock import Clock
from wedgewatch.analyzers.job.job import STOPPED_AFTER
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe import states
from wedgewatch.analyzers.observe.observation import Actor, Basis
from wedgewatch.analyzers.report.phrases import at, duration, sentence, verb, wait_name, who, who_is
from wedgewatch.analyzers.rules import devices
from wedgewatch.analyzers.rules.computing import is_computing
from wedgewatch.analyzers.rules.finding import Finding, weakest
from wedgewatch.analyzers.rules.straggler_causes import why_late
from wedgewatch.analyzers.stacks import frames
from wedgewatch.analyzers.waits.blocked import Blocked
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.process import Trigger


def find_stopped(waits: Waits, clocks: list[Clock]) -> Finding | None:
    """Names the stopped processes that the job misses, unless all of it is paused."""
    job = waits.job
    if job.paused or not any(process.stopped for process in job.processes):
        return None
    starved = [clock for clock in clocks if clock.pending and clock.progress_age >= STOPPED_AFTER]
    hungry = {process for clock in starved for process in clock.processes} & waits.working
    stopped = [
        process
        for process in job.processes
        if process.stopped
        and (
            process in waits.waited_on
            or process in hungry
            # With no timeline, nothing would show that it is missed.
            or (not process.shows.timeline and (process.needed or job.shows.whole_host))
        )
    ]
    if not stopped:
        return None
    ends = list(map(Actor.host, stopped))
    # Others may be stuck at the same time, but one that is merely at work must not be named with them.
    for clock in starved:
        for actor in waits.ends(clock.processes):
            asleep = actor.process.state == "sleeping" and not actor.process.recording.graces
            if (asleep or clock.expired) and not clock.grace and _is_stuck_elsewhere(waits, actor):
                ends.append(actor)
    finding = describe(waits, ends, "state")
    finding.conclusive = len(finding.culprits) == len(stopped)
    finding.basis = min(map(states.basis_of, stopped))
    # An engine's gauges stay at zero when it is stopped while idle, and requests then hang unseen.
    needed_now = waits.blocked or job.evidence.pending or job.in_engine
    if not (job.shows.timeline or job.evidence.known_stalled or (job.evidence.routine and needed_now)):
        finding.alarm = None
    return finding


def _is_stuck_elsewhere(waits: Waits, actor: Actor) -> bool:
    process = actor.process
    waits_too = actor in waits.blocked or waits.seen[actor].state == "idle"
    quiet = process.age(process.quiet_since) >= STOPPED_AFTER
    return process.shows.timeline and quiet and not (waits_too or process.gone)


# A culprit that was found in one of these states stays at its line until it gets on.
_AT_ONE_LINE = {
    cause.name
    for cause in (causes.STUCK, causes.BUSY, causes.LOCK, causes.DISK, causes.EXCEPTION, causes.QUEUE)
}


def stands_still(process: ProcessView, seconds: float, state: str, at_same_line: bool) -> bool:
    """Whether a culprit, which was found in `state` that many seconds ago, has not moved since."""
    if process.gone or not process.shows.timeline:
        return False
    if process.silent:
        return process.silence > seconds
    stamped = process.age(process.quiet_since) < seconds
    return state in _AT_ONE_LINE and at_same_line and not stamped


def is_parked(actor: Actor) -> bool:
    """Whether any of its stacks shows it blocked in something that is not communication."""
    stacks = (actor.process.stack_in(dump, actor.thread) for dump in actor.process.info.dumps)
    return actor.queue is None and any(stack and frames.is_parked(stack) for stack in stacks)


def describe(waits: Waits, ends: list[Actor], alarm: Trigger | None, work_counts: bool = False) -> Finding:
    """Names the `ends`, each with its reason. With `work_counts`, any sign of work is a reason of its own."""
    reasons = {actor.process: why_late(waits, actor, work_counts) for actor in reversed(ends)}
    culprits = list(reversed(reasons))
    alike = grouped((reasons[p].doing + at(reasons[p].site) + reasons[p].then, p) for p in culprits)
    clauses = [f"{who_is(them)} {doing}" for doing, them in alike.items()]
    found = [reasons[process].cause for process in culprits]
    waiters = waits.waiting_for(culprits)
    are_seen = waits.job.shows.whole_host or all(process.known for process in culprits)
    finding = Finding(
        next((cause for cause in found if not cause.may_pass), found[0]),
        sentence("; ".join([*clauses[:2], *filter(None, [_who_waits(waits, culprits, waiters)])])),
        culprits,
        alarm,
        # Another of them may be waiting for this one's result, in a way that nothing shows.
        excused=causes.STOPPED not in found and bool(devices.computing(waits, culprits)),
        basis=weakest(waiters) if are_seen else Basis.SILENCE,
        unconfirmed=any(waits.seen[actor].moved for actor in ends),
        states={process: reason.cause.name for process, reason in reasons.items()},
        sites={process: reason.site for process, reason in reasons.items()},
    )
    finding.advice = next(reasons[p].advice for p in culprits if reasons[p].cause is finding.cause)
    finding.on_other_threads = {a.process for a in ends if a.queue is None and a != Actor.host(a.process)}
    finding.children = {process: reason.children for process, reason in reasons.items()}
    if prompt := next((cause for cause in found if cause in (causes.BREAKPOINT, causes.TERMINAL)), None):
        finding.cause, finding.advice = prompt, ()  # the others may wait for it, in ways that don't show
    finding.evidence += map(sentence, clauses[2:6])
    finding.evidence += [line for process in culprits[:4] for line in reasons[process].evidence]
    if finding.excused and causes.COMPUTING not in found:
        finding.evidence.append(f"The GPU of {who(devices.computing(waits, culprits))} is computing.")
    # Short of CPU or memory, a computation takes longer, and still ends.
    if set(found) <= {causes.THROTTLED, causes.SWAPPING, causes.COMPUTING}:
        finding.excused |= all(is_computing(waits, process) for process in culprits)
    if causes.BUSY in found:
        finding.missing.append("a profile, which would tell slow all over from stuck in one call")
    return finding


def _who_waits(waits: Waits, culprits: list[ProcessView], waiting: list[Blocked]) -> str:
    if not waiting:
        timed_out = [blocked.process for blocked in waits.timed_out()]
        return f"{who(timed_out)} timed out in communication" if timed_out else ""
    first = waiting[0]
    alike = [blocked for blocked in waiting if _same_wait(blocked, first)]
    them = [blocked.process for blocked in alike]
    if first.peers is waits.unnamed and len(places := {(b.op.name, b.site) for b in alike}) > 1:
        return f"{who(them)} wait at {len(places)} places"
    waited = "waited" if first.failed else verb(them, "has waited", "have waited")
    if first.seen.lasted is not None:
        waited += f" {duration(first.lasted)}"
    ending = ", which then failed" if first.failed else ""
    wait = wait_name(waits.job, first, with_sites=True)
    return f"{who(them)} {waited} for {verb(culprits, 'it', 'them')} in {wait}{ending}"


def _same_wait(one: Blocked, other: Blocked) -> bool:
    named = bool(one.op.on) and (one.op.name, one.op.on, one.site) == (other.op.name, other.op.on, other.site)
    return named or one.peers is other.peers
