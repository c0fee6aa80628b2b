"""The verdict on a job that gives no reason for an alarm."""

import math

from wedgewatch.analyzers import causes, frames, stall, stragglers
from wedgewatch.analyzers.clock import Clock
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.member import COMMUNICATION
from wedgewatch.analyzers.phrases import at, count, duration, who
from wedgewatch.analyzers.strands import Strands

SUSPICIOUS_AFTER = 2.0
UNUSUAL_FACTOR = 5.0
NO_FEED = "a feed of pending work: call set_pending and progress, or use --always-busy"


def describe(strands: Strands, clocks: list[Clock]) -> Finding:
    if strands.job.paused:
        return Finding(
            "inconclusive", "paused", "likely", "Every process of the job is stopped: it has been paused."
        )
    busy = [clock for clock in clocks if clock.pending]
    if busy:
        return _with_work(
            strands, max(busy, key=lambda clock: -1.0 if clock.grace else clock.stalled_for or 0.0)
        )
    progress_age = min(clock.progress_age for clock in clocks)
    if any(clock.fed for clock in clocks) and progress_age >= 1.0:
        return Finding("idle", "no_work", "proven", "No work is pending.")
    if progress_age < SUSPICIOUS_AFTER:
        return Finding(
            "healthy",
            "progress",
            "proven",
            f"Work advances: the last progress was {duration(progress_age)} ago.",
        )
    return _unfed(strands, clocks[0])


def ended(clocks: list[Clock]) -> Finding:
    if any(clock.pending for clock in clocks):
        return Finding(
            "inconclusive", "ended", "weak", "The job has ended with work pending, and shows no wedge."
        )
    return Finding("idle", "ended", "likely", "The job has ended, and no work was pending.")


def _with_work(strands: Strands, clock: Clock) -> Finding:
    pending = f"{count(clock.pending, 'request')} pending"
    if clock.off:
        finding = Finding("inconclusive", "clock_off", "weak", f"There is work ({pending}), but {clock.off}.")
        finding.missing.append(f"the progress clock: {clock.off}")
        return finding
    if clock.grace:
        return Finding(
            "healthy", "grace", "likely", f"The job is in a phase known to be long: {clock.grace}."
        )
    stalled = clock.stalled_for or 0.0
    if (
        stalled >= SUSPICIOUS_AFTER
        and strands.job.evidence.trigger == "manual"
        and _is_unusual(strands, stalled)
    ):
        early = _early_guess(strands, clock)
        if early.verdict == "straggler" and not early.may_pass:
            early.evidence.append(
                f"This is only {duration(stalled)} into a stall_after of {duration(clock.stall_after)}."
            )
            return early
    if stalled >= max(clock.stall_after / 2, SUSPICIOUS_AFTER):
        summary = (
            f"Nothing has been produced for {duration(stalled)},"
            f" short of the {duration(clock.stall_after)} that make a stall"
        )
        finding = Finding(
            "inconclusive", "too_early", "weak", f"{summary}{_where_waits_end(strands, clock)}."
        )
        finding.missing.append("a later look")
        return finding
    if clock.progress_age == math.inf or clock.progress_age > clock.stall_after:
        return Finding("healthy", "new_work", "likely", f"Work arrived {duration(stalled)} ago ({pending}).")
    summary = f"Work advances: the last progress was {duration(clock.progress_age)} ago."
    return Finding("healthy", "progress", "proven" if stalled < SUSPICIOUS_AFTER else "likely", summary)


def _is_unusual(strands: Strands, stalled: float) -> bool:
    """Whether the job has stood still for far longer than any of its recent ops took."""
    finished = [
        op.ended - op.posted
        for member in strands.job.members
        for op in member.recording.ops[-64:]
        if op.ended and op.kind in COMMUNICATION
    ]
    return bool(finished) and stalled > UNUSUAL_FACTOR * max(finished)


def _early_guess(strands: Strands, clock: Clock) -> Finding:
    finding = stall.explain(strands, clock)
    finding.alarm, finding.confidence = None, "weak"
    return finding


def _unfed(strands: Strands, clock: Clock) -> Finding:
    """An idle server and a stuck one look alike here, so only the clearest shapes are named."""
    waits = [blocked for blocked in strands.blocked.values() if blocked.need.absent and blocked.frozen]
    ends = stragglers.chain_ends(strands, strands.job.members)
    stacks = [strand.member.stack_in(d) for strand in ends for d in strand.member.process.dumps]
    parked = len(ends) == 1 and any(stack and frames.is_parked(stack) for stack in stacks)
    # An idle server's ranks wait for a message from the one that takes requests, and in nothing else.
    odd = any(b.op.kind in ("collective", "send") and b.op.name != "broadcast" for b in waits)
    long = odd and any(blocked.lasted >= clock.stall_after for blocked in waits)
    asked = strands.job.evidence.trigger == "manual"
    # Nobody waits for work inside init_process_group.
    joining = any(blocked.op.kind == "setup" and blocked.lasted >= SUSPICIOUS_AFTER for blocked in waits)
    if asked and (joining or (parked and long)):
        finding = _early_guess(strands, clock)
    elif not waits and any(
        m.age(op.ended) < SUSPICIOUS_AFTER
        for m in strands.job.members
        for op in m.recording.ops[-4:]
        if op.ended and op.kind in COMMUNICATION
    ):
        finding = Finding(
            "healthy", "ops_finish", "weak", "Ops are finishing, and nothing says whether work is pending."
        )
    else:
        summary = (
            f"Nothing says whether work is pending, so the job may be idle{_where_waits_end(strands, clock)}."
        )
        finding = Finding("inconclusive", "no_feed", "weak", summary)
    finding.missing.append(NO_FEED)
    return finding


def _where_waits_end(strands: Strands, clock: Clock) -> str:
    ends = stragglers.chain_ends(strands, clock.members)
    site = at(causes.where(*ends[0])) if len(ends) == 1 else ""
    return f"; the waits end at {who(strand.member for strand in ends)}{site}" if ends else ""
