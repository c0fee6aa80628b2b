"""Ranks that are gone, and which of them went first."""

import math

from wedgewatch.analyzers.clock import SHUTDOWN_GRACE, Clock
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import FROZEN_AFTER, HEARTBEAT_PERIOD, Member
from wedgewatch.analyzers.phrases import at, fold_waits, op_name, sentence, verb, who
from wedgewatch.analyzers.strands import Strands
from wedgewatch.evidence.history import Op

MISSED_AFTER = 2.0  # seconds of pending work that show a death to be no part of a normal end
FAILURE_KILLS_WITHIN = 10.0
FAILURES_AT_ONCE = 1.0


def find(strands: Strands, clocks: list[Clock]) -> Finding | None:
    job = strands.job
    gone = [member for member in job.members if member.gone and member.needed]
    if not gone:
        return None
    failures = _failures_against_the_gone(strands)
    first_failure = max((member.age(op.ended or 0.0) for member, (op, _) in failures.items()), default=None)
    candidates = [
        member
        for member in gone
        if not (member in failures or timed_out(member)) and not _shut_down(job, member, first_failure)
    ]
    blamed = {
        peer
        for member, (op, peers) in failures.items()
        if member.age(op.ended or 0.0) >= (first_failure or 0.0) - FAILURES_AT_ONCE
        for peer in peers
    }
    missed = [m for m in candidates if m in blamed or _is_awaited(strands, m)]
    missed = missed or [m for m in candidates if _leaves_work_pending(job, m, clocks)]
    # A clean exit is a normal end, unless it left work undone.
    culprits = [m for m in missed if m.recording.exit != "clean" or _has_work(m, clocks)]
    unfed = not any(clock.fed for clock in clocks)
    if not culprits and not (missed and unfed):
        return None
    first = _went_first(job, culprits or missed, candidates, first_failure)
    finding = _describe(strands, first, failures)
    if not culprits:
        finding.alarm, finding.confidence = None, "likely"
    if later := [member for member in gone if member not in first]:
        finding.evidence.append(sentence(f"{who(later)} ended afterwards"))
    return finding


def timed_out(member: Member) -> bool:
    """It ended soon after a long wait had failed, so it is a waiter, and the fault lies further on."""
    op = member.failure
    if not member.gone or op is None or op.kind == "waiting" or op.ended is None or op.waited is None:
        return False
    return op.ended - op.waited >= FROZEN_AFTER and member.last_sign - op.ended < FAILURE_KILLS_WITHIN


def _failures_against_the_gone(strands: Strands) -> dict[Member, tuple[Op, list[Member]]]:
    found = {}
    for member in strands.job.members:
        if (op := member.failure) is None:
            continue
        view = strands.job.view(member, op.group)
        if op.kind == "waiting":
            peers = strands.needs.of(member, op).absent
        elif op.kind != "collective" and op.peer is not None:
            peers = strands.job.find(member, op.peer)
        else:
            peers = view.members if view else []
        # Nobody fails against a peer that failed later, nor against one that went long afterwards.
        failed_ago = member.age(op.ended or 0.0)
        gone = [
            peer
            for peer in peers
            if peer.gone
            and peer is not member
            and peer.age(peer.last_sign)
            > failed_ago - (FAILURE_KILLS_WITHIN if peer.recording.exit else HEARTBEAT_PERIOD)
            and (
                peer.failure is None
                or peer.failure.kind == "waiting"
                or peer.age(peer.failure.ended or 0.0) > failed_ago
            )
        ]
        if gone or any(peer.failure and peer is not member and not timed_out(member) for peer in peers):
            found[member] = (op, gone)
    # Somebody was first, however the failures overlap.
    return found if any(gone for _, gone in found.values()) else {}


def _shut_down(job: Job, member: Member, first_failure: float | None) -> bool:
    went_ago = first_failure if first_failure is not None else member.age(member.last_sign + HEARTBEAT_PERIOD)
    closings = (other.age(other.recording.closing_at) for other in job.members if other.recording.closing_at)
    return any(went_ago <= closed_ago < went_ago + SHUTDOWN_GRACE for closed_ago in closings)


def _is_awaited(strands: Strands, member: Member) -> bool:
    if member.recording.exit == "clean" and member.age(member.last_sign) < MISSED_AFTER:
        return False  # its last message may still be on its way
    return member in strands.waited_on


def _has_work(member: Member, clocks: list[Clock]) -> bool:
    own = any(feed.pending for feed in member.recording.feeds) and not any(clock.pending for clock in clocks)
    front_end = any(
        feed.front_end for clock in clocks for other in clock.members for feed in other.recording.feeds
    )
    return (own and not front_end) or any(clock.pending and member in clock.members for clock in clocks)


def _leaves_work_pending(job: Job, member: Member, clocks: list[Clock]) -> bool:
    went_ago = member.age(member.last_sign)
    if member.recording.exit == "clean":
        return False
    survivors = [other for other in job.working if other is not member and not other.gone]
    outlived = any(
        other.age(other.last_sign) < went_ago - MISSED_AFTER
        or (other.recording.exit == "failed" and other.age(other.last_sign) < went_ago)
        for other in job.working
        if other is not member
    )
    stalled = any(
        c.pending and c.progress_age >= min(went_ago, MISSED_AFTER) and member in c.members for c in clocks
    )
    return stalled and (outlived or (bool(survivors) and went_ago >= MISSED_AFTER))


def _went_first(
    job: Job, missed: list[Member], candidates: list[Member], first_failure: float | None
) -> list[Member]:
    """A launcher ends the other ranks within moments of the first death, and they must not be blamed."""
    if any(member.rank is not None and not member.gone and not member.silent for member in job.members):
        missed = [
            m for m in candidates if m in missed or m.recording.exit != "clean"
        ]  # no launcher has acted
    earliest = max(member.age(member.last_sign) for member in missed)
    for keeps in (
        lambda m: (
            m.age(m.last_sign)
            >= (-math.inf if first_failure is None else first_failure - HEARTBEAT_PERIOD / 10)
        ),
        lambda m: m.age(m.last_sign) >= earliest - 2 * HEARTBEAT_PERIOD,
        lambda m: not (m.process.status and m.process.status.exit_signal == "SIGTERM"),
    ):
        missed = [member for member in missed if keeps(member)] or missed
    return missed


def _describe(
    strands: Strands, first: list[Member], failures: dict[Member, tuple[Op, list[Member]]]
) -> Finding:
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
    failed = [(other, op) for other, (op, peers) in failures.items() if set(peers) & set(first)]
    needs = {need for dead in first for need in strands.waited_on.get(dead, ())}
    waits = [
        blocked for blocked in strands.blocked.values() if blocked.need in needs and not blocked.member.gone
    ]
    if failed:
        other, op = failed[0]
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
