"""Ranks that are gone, and which of them went first."""

from collections.abc import Callable
from dataclasses import dataclass

from wedgewatch.analyzers.clock import SHUTDOWN_GRACE, Clock, work_is_left
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import FROZEN_AFTER, HEARTBEAT_PERIOD, Member
from wedgewatch.analyzers.phrases import at, fold_waits, op_name, sentence, verb, who
from wedgewatch.analyzers.strands import Strands
from wedgewatch.evidence.history import Op

MISSED_AFTER = 2.0  # seconds of pending work that show a death to be no part of a normal end
FAILURE_KILLS_WITHIN = 10.0
FAILURES_AT_ONCE = 1.0


@dataclass
class Failure:
    member: Member
    op: Op
    ago: float
    peers: list[Member]  # any of which could have caused it


def find(strands: Strands, clocks: list[Clock]) -> Finding | None:
    job = strands.job
    gone = [member for member in job.members if member.gone and member.needed]
    if not gone:
        return None
    failures = sorted(
        filter(None, (_failure(strands, member) for member in job.members)), key=lambda f: -f.ago
    )
    # A rank that fails an op and then ends is a casualty, and the fault lies with whom it failed against.
    casualties = {f.member for f in failures if f.op.kind != "waiting" or any(peer.gone for peer in f.peers)}
    casualties = {member for member in casualties if not member.gone or _ended_soon_after_failing(member)}
    suspects = {member: None for member in gone if member not in casualties}
    failures = [
        f for f in failures if any(peer in suspects and _could_have_caused(peer, f) for peer in f.peers)
    ]
    first_failure = failures[0].ago if failures else None
    candidates = [member for member in suspects if not _shut_down(job, member, first_failure)]
    blamed = {
        peer
        for f in failures
        if f.ago >= failures[0].ago - FAILURES_AT_ONCE
        for peer in _blamed(job, f, suspects)
    }
    missed = [member for member in candidates if member in blamed or _is_awaited(strands, member)]
    missed = missed or [member for member in candidates if _leaves_work_pending(job, member, clocks)]
    # A clean exit is a normal end, unless it left work undone.
    has_work = any(clock.pending for clock in clocks) or work_is_left(job)
    fed = any(clock.fed for clock in clocks)
    has_work |= not fed and any(f.member.recording.exit == "failed" for f in failures)
    culprits = [member for member in missed if has_work or not member.left_cleanly]
    if not culprits and (fed or not missed):
        return None
    first = _went_first(job, culprits or missed, candidates, first_failure)
    finding = _describe(strands, first, failures)
    if not culprits:
        finding.alarm, finding.confidence = None, "likely"
    if later := [member for member in gone if member not in first]:
        finding.evidence.append(sentence(f"{who(later)} ended afterwards"))
    return finding


def timed_out(strands: Strands) -> list[Member]:
    """The ranks that ended soon after a long wait for a live peer failed. The fault lies further on."""
    found = []
    for member in strands.job.members:
        failure = _failure(strands, member) if member.gone and member.needed else None
        if failure is None or failure.op.kind == "waiting" or not _ended_soon_after_failing(member):
            continue
        waited = (failure.op.ended or 0.0) - (failure.op.waited or failure.op.ended or 0.0)
        # A wait also fails when its peer leaves, as at the end of every idle server.
        left = [
            p for p in failure.peers if not p.failure and (p.gone or p.recording.exit or p.recording.left)
        ]
        if waited >= FROZEN_AFTER and not left and not _shut_down(strands.job, member, failure.ago):
            found.append(member)
    return found


def _ended_soon_after_failing(member: Member) -> bool:
    return (
        member.failure is not None and member.last_sign - (member.failure.ended or 0.0) < FAILURE_KILLS_WITHIN
    )


def _failure(strands: Strands, member: Member) -> Failure | None:
    if (op := member.failure) is None:
        return None
    view = strands.job.view(member, op.group)
    if op.kind == "waiting":
        peers = strands.needs.of(member, op).absent
    elif op.kind != "collective" and op.peer is not None:
        peers = strands.job.find(member, op.peer)
    else:
        peers = view.members if view else []
    return Failure(member, op, member.age(op.ended or 0.0), peers)


def _could_have_caused(peer: Member, failure: Failure) -> bool:
    """A process that exits by itself may close its groups well before it is gone."""
    lingers = FAILURE_KILLS_WITHIN if peer.recording.exit and failure.op.group else HEARTBEAT_PERIOD
    return peer is not failure.member and peer.age(peer.last_sign) > failure.ago - lingers


def _blamed(job: Job, failure: Failure, suspects: dict[Member, None]) -> list[Member]:
    peers = [peer for peer in failure.peers if peer in suspects and _could_have_caused(peer, failure)]
    view = job.view(failure.member, failure.op.group)
    if view is None or failure.op.kind != "collective":
        return peers
    seq = failure.op.seq + view.shift(failure.member)
    raised = [peer for peer in peers if peer.recording.exit == "failed"]
    return raised or [peer for peer in peers if view.entered(peer) < seq] or peers


def _shut_down(job: Job, member: Member, first_failure: float | None) -> bool:
    went_ago = first_failure if first_failure is not None else member.age(member.last_sign + HEARTBEAT_PERIOD)
    closings = (other.age(other.recording.closing_at) for other in job.members if other.recording.closing_at)
    return any(went_ago <= closed_ago < went_ago + SHUTDOWN_GRACE for closed_ago in closings)


def _is_awaited(strands: Strands, member: Member) -> bool:
    if member.recording.exit == "clean" and member.age(member.last_sign) < MISSED_AFTER:
        return False  # its last message may still be on its way
    return member in strands.waited_on


def _leaves_work_pending(job: Job, member: Member, clocks: list[Clock]) -> bool:
    went_ago = member.age(member.last_sign)

    def outlived_it(other: Member) -> bool:
        margin = 0.0 if other.recording.exit == "failed" else MISSED_AFTER
        return (other.age(other.last_sign) if other.gone else 0.0) + margin < went_ago

    stalled = any(
        c.pending and c.progress_age >= min(went_ago, MISSED_AFTER) and member in c.members for c in clocks
    )
    return stalled and member.recording.exit != "clean" and any(map(outlived_it, job.working))


def _went_first(
    job: Job, missed: list[Member], candidates: list[Member], first_failure: float | None
) -> list[Member]:
    """A launcher ends the other ranks within moments of the first death, and they must not be blamed."""
    survivors = [m for m in job.members if m.rank is not None and not m.gone and not m.silent]
    # A rank that has run on for a while shows that no launcher has acted, so every death is its own.
    latest_death = min(member.age(member.last_sign) for member in candidates)
    if any(member.silence < latest_death - 2 * HEARTBEAT_PERIOD for member in survivors):
        missed = [member for member in candidates if member in missed or member.recording.exit != "clean"]
    earliest = max(member.age(member.last_sign) for member in missed)
    preferences: tuple[Callable[[Member], bool], ...] = (
        lambda m: first_failure is None or m.age(m.last_sign) >= first_failure - HEARTBEAT_PERIOD / 10,
        lambda m: m.age(m.last_sign) >= earliest - 2 * HEARTBEAT_PERIOD,
        lambda m: not (m.process.status and m.process.status.exit_signal == "SIGTERM"),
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
    failed = [(f.member, f.op) for f in failures if not set(first).isdisjoint(f.peers)]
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
