"""Ranks that are gone, and which of them went first."""

import math
from bisect import bisect_left
from collections.abc import Callable

from wedgewatch.analyzers.clock import SHUTDOWN_GRACE, Clock, work_is_left
from wedgewatch.analyzers.failures import (
    Failure,
    against,
    blamed,
    caused_by,
    ended_soon_after_failing,
    failure_of,
)
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import FROZEN_AFTER, HEARTBEAT_PERIOD, NEWS_SLACK, Member
from wedgewatch.analyzers.phrases import at, fold_waits, op_name, sentence, verb, who
from wedgewatch.analyzers.strands import Strands

MISSED_AFTER = 2.0  # seconds of pending work that show a death to be no part of a normal end
FAILURES_AT_ONCE = 1.0
DEATHS_AT_ONCE = 0.005


def find(strands: Strands, clocks: list[Clock]) -> Finding | None:
    job = strands.job
    gone = [member for member in job.members if member.gone and member.needed]
    if not gone:
        return None
    failures = sorted(
        filter(None, (failure_of(strands, member) for member in job.members)), key=lambda f: -f.ago
    )
    # A rank that fails an op and then ends is a casualty, and the fault lies with whom it failed against.
    casualties = {f.member for f in failures if f.op.kind != "waiting" or any(peer.gone for peer in f.peers)}
    casualties = {member for member in casualties if not member.gone or ended_soon_after_failing(member)}
    suspects = {member: None for member in gone if member not in casualties}
    failures = caused_by(failures, suspects)
    first_failure = failures[0].ago if failures else None
    closings = _closings(job)
    candidates = [member for member in suspects if not _shut_down(closings, member, first_failure)]
    accused = blamed(job, [f for f in failures if f.ago >= failures[0].ago - FAILURES_AT_ONCE], suspects)
    missed = [member for member in candidates if member in accused or _is_awaited(strands, member)]
    missed = missed or _leaving_work_pending(job, candidates, clocks)
    # A clean exit is a normal end, unless it left work undone.
    has_work = any(clock.pending for clock in clocks) or work_is_left(job)
    fed = any(clock.fed for clock in clocks)
    has_work |= not fed and any(f.member.recording.exit == "failed" for f in failures)
    culprits = [member for member in missed if has_work or not member.left_cleanly]
    if not culprits and (fed or not missed):
        return None
    first = _went_first(job, culprits or missed, candidates, accused, first_failure)
    finding = _describe(strands, first, failures)
    if not culprits:
        finding.alarm, finding.confidence = None, "likely"
    named = set(first)
    if later := [member for member in gone if member not in named]:
        finding.evidence.append(sentence(f"{who(later)} ended afterwards"))
    return finding


def timed_out(strands: Strands) -> list[Member]:
    """The ranks that ended soon after a long wait for a live peer failed. The fault lies further on."""
    job = strands.job
    ended = (m for m in job.members if m.gone and m.needed and ended_soon_after_failing(m))
    failures = [f for member in ended if (f := failure_of(strands, member)) and f.op.kind != "waiting"]
    if not failures:
        return []
    # A wait also fails when its peer leaves, as at the end of every idle server.
    left = {m for m in job.members if not m.failure and (m.gone or m.recording.exit or m.recording.left)}
    deserted, closings = set(against(failures, left)), _closings(job)
    return [
        f.member
        for f in failures
        if (f.op.ended or 0.0) - (f.op.waited or f.op.ended or 0.0) >= FROZEN_AFTER
        and f not in deserted
        and not _shut_down(closings, f.member, f.ago)
    ]


def surely_first(job: Job) -> list[Member]:
    """The deaths that no other explains: each is its host's first, and follows no failed op or SIGTERM."""
    failures = [m for m in job.members if m.failure]
    failed = {m.process.host: m.ago(m.failure.ended or 0.0) for m in failures if m.failure}
    return [
        member
        for member in _first_on_their_hosts(job)
        if not (member.failure or member.left_cleanly or _was_terminated(member))
        and _gone_for(member) >= failed.get(member.process.host, 0.0) - FAILURES_AT_ONCE
    ]


def _first_on_their_hosts(job: Job) -> list[Member]:
    gone = sorted((m for m in job.members if m.gone and m.needed and not m.left_cleanly), key=_gone_for)
    first = {member.process.host: member for member in gone}

    def is_first(member: Member) -> bool:
        rival = first[member.process.host]
        seen = all(m.process.status and m.process.status.gone_for is not None for m in (member, rival))
        return _gone_for(rival) - _gone_for(member) <= (DEATHS_AT_ONCE if seen else HEARTBEAT_PERIOD)

    return list(filter(is_first, gone))


def _gone_for(member: Member) -> float:
    seen = member.process.status.gone_for if member.process.status else None
    return member.age(member.last_sign) if seen is None else seen


def _was_terminated(member: Member) -> bool:
    return member.process.status is not None and member.process.status.exit_signal == "SIGTERM"


def _has_a_fate_of_its_own(member: Member) -> bool:
    status = member.process.status
    ended_badly = member.recording.exit == "failed" or bool(
        status and (status.exit_signal or status.exit_code)
    )
    return ended_badly and not _was_terminated(member)


def _closings(job: Job) -> list[float]:
    """How long ago each orderly shutdown began, the latest first."""
    closers = [member for member in job.members if member.recording.closing_at]
    return sorted(m.ago(m.recording.closing_at) + min(m.slack, NEWS_SLACK) for m in closers)


def _shut_down(closings: list[float], member: Member, first_failure: float | None) -> bool:
    went_ago = first_failure if first_failure is not None else member.age(member.last_sign + HEARTBEAT_PERIOD)
    return bisect_left(closings, went_ago) < bisect_left(closings, went_ago + SHUTDOWN_GRACE)


def _is_awaited(strands: Strands, member: Member) -> bool:
    patience = MISSED_AFTER + strands.job.oldest_news
    if member.recording.exit == "clean" and member.age(member.last_sign) < patience:
        return False  # its last message may still be on its way
    return member in strands.waited_on


def _leaving_work_pending(job: Job, candidates: list[Member], clocks: list[Clock]) -> list[Member]:
    def ran_until(other: Member) -> float:
        margin = 0.0 if other.recording.exit == "failed" else MISSED_AFTER
        return (other.age(other.last_sign) if other.gone else other.lag) + margin

    outlived_if_before = min(map(ran_until, job.working), default=math.inf)
    busy = sorted((clock for clock in clocks if clock.pending), key=lambda clock: clock.progress_age)
    longest_stall = {member: clock.progress_age for clock in busy for member in clock.members}
    return [
        member
        for member in candidates
        if member.recording.exit != "clean"
        and (went_ago := member.age(member.last_sign)) > outlived_if_before
        and longest_stall.get(member, -math.inf) >= min(went_ago, MISSED_AFTER)
    ]


def _went_first(
    job: Job,
    missed: list[Member],
    candidates: list[Member],
    accused: set[Member],
    first_failure: float | None,
) -> list[Member]:
    """A launcher ends the other ranks within moments of the first death, and they must not be blamed."""
    survivors = [m for m in job.members if m.rank is not None and not m.gone and not m.silent]
    # A rank that has run on for a while shows that no launcher has acted, so every death is its own.
    latest_death = min(member.age(member.last_sign) for member in candidates)
    if any(
        member.silence + member.lag + member.slack < latest_death - 2 * HEARTBEAT_PERIOD
        for member in survivors
    ):
        known = set(missed)
        missed = [member for member in candidates if member in known or member.recording.exit != "clean"]
    elif all(map(_was_terminated, missed)):
        missed = [*missed, *filter(_has_a_fate_of_its_own, candidates)]
    launcher_acted = any(map(_was_terminated, job.members))
    earliest = max(member.age(member.last_sign) for member in missed)
    preferences: tuple[Callable[[Member], bool], ...] = (
        lambda m: (
            first_failure is None or m.age(m.last_sign) + m.slack >= first_failure - HEARTBEAT_PERIOD / 10
        ),
        lambda m: m.age(m.last_sign) + m.slack >= earliest - 2 * HEARTBEAT_PERIOD,
        lambda m: not _was_terminated(m),
        # A rank that has been reaped no longer shows its SIGTERM.
        lambda m: not launcher_acted or m in accused or _has_a_fate_of_its_own(m),
        set(_first_on_their_hosts(job) if job.spans_hosts else ()).__contains__,
    )
    for prefers in preferences:
        missed = list(filter(prefers, missed)) or missed
    return missed


def _describe(strands: Strands, first: list[Member], failures: list[Failure]) -> Finding:
    job, member = strands.job, first[0]
    status, raised = member.process.status, member.recording.raised
    if member.recording.exit == "failed" and raised:
        cause, fate = "exception", f"died of {raised[0].text}{at(raised[0].site)}"
    elif member.recording.exit:
        cause, fate = "exited", "exited before the others were done"
    elif status and status.exit_signal:
        cause, fate = "killed", f"{verb(first, 'was', 'were')} killed by {status.exit_signal}"
    elif status and status.exit_code:
        cause, fate = "exited", f"exited with code {status.exit_code}"
    else:
        cause, fate = "killed", f"{verb(first, 'is', 'are')} gone, with no clean exit"
    failed = against(failures, set(first))
    needs = {need for dead in first for need in strands.waited_on.get(dead, ())}
    waits = [
        blocked for blocked in strands.blocked.values() if blocked.need in needs and not blocked.member.gone
    ]
    if failed:
        other, op = failed[0].member, failed[0].op
        effect = (
            f"{who([other])} failed against {verb(first, 'it', 'them')} in"
            f" {op_name(job, other, op)}{at(op.site)}"
        )
    else:
        effect = fold_waits(job, waits, most=1) or "work is pending"
    # A mismatch can kill a rank, and only the ring of the other side would show it.
    inside = [b.need.view for dead in first for b in strands.of[dead] if b.need.view]
    return Finding(
        "dead_rank",
        cause,
        "weak" if any(view.has_unseen for view in inside) else "proven",
        sentence(f"{who(first)} {fate}; {effect}"),
        first,
        "state",
        sites={dead: dead.recording.raised[0].site for dead in first if dead.recording.raised},
    )
