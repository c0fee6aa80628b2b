"""What may be concluded while the news of other hosts is late, or has stopped."""

import math

from wedgewatch.analyzers.job.clock import Clock, work_is_left
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.report.phrases import (
    at,
    duration,
    how_long,
    listed,
    op_name,
    sentence,
    verb,
    who,
    who_is,
)
from wedgewatch.analyzers.rules import deaths
from wedgewatch.analyzers.rules.failures import against, failures_of
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.hosts import Overall
from wedgewatch.evidence.process import Process

MOST_NAMED = 4


def find(waits: Waits, clocks: list[Clock]) -> Finding | None:
    """Holds the verdict back, or names a silent host. The other rules would blame what they can see."""
    return _awaiting_news(waits.job) or _failed_against_unheard(waits, clocks)


def _awaiting_news(job: Job) -> Finding | None:
    if not job.oldest_news:
        return None
    agos = [
        p.moment(p.failure.ended or 0.0).ago
        for p in job.processes
        if p.failure and p.failure.kind != "waiting"
    ]
    agos += [p.last_moment.ago for p in job.processes if p.gone and p.needed and not p.left_cleanly]
    if max(agos, default=math.inf) > job.oldest_news:
        return None
    summary = "A rank has just failed or gone, and another host has not been heard since."
    return Finding(causes.AWAITING_NEWS, summary)


def _failed_against_unheard(waits: Waits, clocks: list[Clock]) -> Finding | None:
    job = waits.job
    if not job.unheard or deaths.surely_first(job):
        return None
    failures = against(failures_of(waits, job.processes), set(job.unheard))
    if not failures:
        return None
    first = max(failures, key=lambda failure: failure.at)
    effect = f"{who([first.process])} failed in {op_name(job, first.process, first.op)}{at(first.op.site)}"
    peers = set(first.peers)
    finding = _describe(job, [process for process in job.unheard if process in peers], effect)
    has_work = any(clock.pending for clock in clocks) or work_is_left(job)
    if has_work and not any(process.recording.closing_at for process in job.processes):
        finding.alarm = "state"
    elif finding.cause is causes.UNREACHABLE:  # the end of many an idle job looks like this
        finding.cause, finding.culprits = causes.UNREACHABLE_WHEN_IDLE, []
    return finding


def behind(waits: Waits, finding: Finding) -> Finding:
    """Names the silent host, if that is where the waits of a stall lead."""
    job = waits.job
    waiting = waits.waiting_for(job.unheard) if finding.cause is causes.OUT_OF_SIGHT else []
    if not waiting:
        return finding
    first, awaited = waiting[0], {peer for peers in {b.peers for b in waiting} for peer in peers.absent}
    effect = f"{who([first.process])} has waited {how_long(first)} in {first.op.name}{at(first.site)}"
    named = _describe(job, [process for process in job.unheard if process in awaited], effect)
    named.alarm = finding.alarm
    return named


def _describe(job: Job, ranks: list[ProcessView], effect: str) -> Finding:
    elsewhere, hosts = job.evidence.elsewhere, _hosts_of(ranks)
    them = f"{who(ranks)} on {hosts} {verb(ranks, 'is', 'are')}"
    if elsewhere and elsewhere.lost:  # the fault may as well lie with this host's own network
        summary = sentence(f"{effect}; {them} out of sight, as {elsewhere.lost}")
        return Finding(causes.OUT_OF_SIGHT, summary)
    summary = sentence(f"{them} unreachable; {effect}")
    states = dict.fromkeys(ranks, causes.UNREACHABLE.name)
    return Finding(causes.UNREACHABLE, summary, ranks, states=states)


def _hosts_of(processes: list[ProcessView]) -> str:
    names = list(dict.fromkeys(process.host for process in processes))
    more = [f"{len(names) - MOST_NAMED} more"] if len(names) > MOST_NAMED else []
    return f"host{'s' * (len(names) > 1)} {listed([*names[:MOST_NAMED], *more])}"


def where_culprits_are(job: Job, finding: Finding) -> str:
    culprits = [process for process in finding.culprits if process.recorded and process.host]
    if not (job.spans_hosts and culprits):
        return ""
    return sentence(f"{who_is(culprits)} on {_hosts_of(culprits)}")


def gaps(job: Job) -> list[str]:
    """What is not heard, as whole sentences."""
    elsewhere = job.evidence.elsewhere
    if elsewhere is None or not elsewhere.unheard:
        return []
    if elsewhere.lost:
        return [f"This is the view of one host alone: {elsewhere.lost}."]
    return [
        f"Host {host.host} is unreachable: it has not been heard for {duration(host.silent_for)}."
        for host in elsewhere.unheard[:MOST_NAMED]
    ]


def overall(clocks: list[Clock], hosts: int) -> Overall:
    worst = max(clocks, key=lambda clock: (not clock.grace, clock.stalled_for or 0.0, clock.pending))
    progress_age = min(clock.progress_age for clock in clocks)
    return Overall(
        hosts,
        fed=any(clock.fed for clock in clocks),
        pending=max(clock.pending for clock in clocks),
        progress_age=progress_age if progress_age < math.inf else None,
        stalled_for=worst.stalled_for,
        grace=worst.grace,
        off=worst.off,
        needs_signs=any(clock.needs_signs for clock in clocks),
    )


def would_stop(process: Process) -> bool:
    limits = process.recording.thresholds if process.recording else None
    alive = process.status is not None and process.status.state != "gone"
    return alive and limits is not None and limits.action == "stop"
