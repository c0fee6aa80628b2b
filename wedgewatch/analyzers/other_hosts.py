"""What may be concluded while the news of other hosts is late, or has stopped."""

import math

from wedgewatch.analyzers import deaths, stragglers
from wedgewatch.analyzers.clock import Clock, work_is_left
from wedgewatch.analyzers.failures import against, failure_of
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import Member
from wedgewatch.analyzers.phrases import at, duration, how_long, listed, op_name, sentence, verb, who
from wedgewatch.analyzers.strands import Strands
from wedgewatch.evidence.hosts import Overall
from wedgewatch.evidence.process import Process

AWAITING_NEWS = "awaiting_news"
UNREACHABLE = "unreachable"
MOST_NAMED = 4


def find(strands: Strands, clocks: list[Clock]) -> Finding | None:
    """It comes before the other rules, which would blame what they can see for what they can't."""
    return _awaiting_news(strands.job) or _failed_against_unheard(strands, clocks)


def _awaiting_news(job: Job) -> Finding | None:
    if not job.oldest_news:
        return None
    agos = [m.ago(m.failure.ended or 0.0) for m in job.members if m.failure and m.failure.kind != "waiting"]
    agos += [m.ago(m.last_sign) for m in job.members if m.gone and m.needed and not m.left_cleanly]
    if max(agos, default=math.inf) > job.oldest_news:
        return None
    summary = "A rank has just failed or gone, and another host has not been heard since."
    return Finding("inconclusive", AWAITING_NEWS, "weak", summary)


def _failed_against_unheard(strands: Strands, clocks: list[Clock]) -> Finding | None:
    job = strands.job
    if not job.unheard or deaths.surely_first(job):
        return None
    failures = [failure for member in job.members if (failure := failure_of(strands, member))]
    failures = against(failures, set(job.unheard))
    if not failures:
        return None
    first = max(failures, key=lambda failure: failure.ago)
    effect = f"{who([first.member])} failed in {op_name(job, first.member, first.op)}{at(first.op.site)}"
    peers = set(first.peers)
    finding = _describe(job, [member for member in job.unheard if member in peers], effect)
    has_work = any(clock.pending for clock in clocks) or work_is_left(job)
    if has_work and not any(member.recording.closing_at for member in job.members):
        finding.alarm = "state"
    else:  # the end of many an idle job looks like this
        finding.verdict, finding.confidence, finding.culprits = "inconclusive", "weak", []
    return finding


def behind(strands: Strands, finding: Finding) -> Finding:
    """Names the silent host, if that is where the waits of a stall lead."""
    job = strands.job
    waits = stragglers.direct_waiters(strands, job.unheard) if finding.cause == "out_of_sight" else []
    if not waits:
        return finding
    first, awaited = waits[0], {peer for need in {b.need for b in waits} for peer in need.absent}
    effect = f"{who([first.member])} has waited {how_long(first)} in {first.op.name}{at(first.wait.site)}"
    named = _describe(job, [member for member in job.unheard if member in awaited], effect)
    named.alarm = finding.alarm
    return named


def _describe(job: Job, ranks: list[Member], effect: str) -> Finding:
    elsewhere, hosts = job.evidence.elsewhere, _hosts_of(ranks)
    them = f"{who(ranks)} on {hosts} {verb(ranks, 'is', 'are')}"
    if elsewhere and elsewhere.lost:  # the fault may as well lie with this host's own network
        summary = sentence(f"{effect}; {them} out of sight, as {elsewhere.lost}")
        return Finding("inconclusive", "out_of_sight", "weak", summary)
    summary = sentence(f"{them} unreachable; {effect}")
    states = dict.fromkeys(ranks, UNREACHABLE)
    return Finding("straggler", UNREACHABLE, "likely", summary, ranks, states=states)


def _hosts_of(members: list[Member]) -> str:
    names = list(dict.fromkeys(member.process.host for member in members))
    more = [f"{len(names) - MOST_NAMED} more"] if len(names) > MOST_NAMED else []
    return f"host{'s' * (len(names) > 1)} {listed([*names[:MOST_NAMED], *more])}"


def where_culprits_are(job: Job, finding: Finding) -> str:
    culprits = [member for member in finding.culprits if member.recorded and member.process.host]
    if not (job.spans_hosts and culprits):
        return ""
    return sentence(f"{who(culprits)} {verb(culprits, 'is', 'are')} on {_hosts_of(culprits)}")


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
    )


def would_stop(process: Process) -> bool:
    limits = process.recording.thresholds if process.recording else None
    alive = process.status is not None and process.status.state != "gone"
    return alive and limits is not None and limits.action == "stop"
