"""Wedges that show before, or without, any sign that work is stuck. They never raise an alarm.

A healthy job passes through almost any stack, and an idle server waits for ever, so each case needs something
that health and idleness don't show.
"""

import re

from wedgewatch.analyzers.job.clock import Clock, most_stalled
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.report.confidence import ENOUGH_LOOKS
from wedgewatch.analyzers.report.phrases import duration
from wedgewatch.analyzers.rules import all_waiting, devices, stall, stragglers
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.waits.blocked import Blocked
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence.history import COMMUNICATION

SUSPICIOUS_AFTER = 2.0  # seconds
UNUSUAL_FACTOR = 5.0  # times the longest recent op
NO_FEED = "a feed of pending work: call set_pending and progress, or use --always-busy"
_NEEDS_EVERYONE = re.compile("reduce|gather|all_to_all|barrier|init_process_group|new_group")


def find(waits: Waits, clocks: list[Clock]) -> Finding | None:
    job = waits.job
    if job.paused:
        return None
    if finding := _unmet_at_start(waits, clocks) or _from_repeated_looks(waits, clocks[0]):
        return finding
    if job.evidence.trigger != "manual":  # only somebody who asks wants a guess
        return None
    if busy := most_stalled(clocks):
        return _early(waits, busy)
    unfed = not any(clock.fed or clock.progress_age < SUSPICIOUS_AFTER for clock in clocks)
    return _without_a_feed(waits, clocks[0]) if unfed else None


def _guess(waits: Waits, clock: Clock) -> Finding:
    finding = stall.explain(waits, clock)
    finding.alarm, finding.unconfirmed = None, True
    return finding


def _unmet_at_start(waits: Waits, clocks: list[Clock]) -> Finding | None:
    """Names the rank that others have long awaited to create a group. Such a job is not idle."""
    if waits.job.has_ended or any(clock.pending or clock.phase or clock.grace for clock in clocks):
        return None
    setting_up = (b for b in waits.blocked.values() if b.op.kind == "setup" and b.peers.absent)
    if not any(blocked.lasted >= clocks[0].stall_after for blocked in setting_up):
        return None
    finding = _guess(waits, clocks[0])
    return finding if finding.cause.kind == "straggler" else None


def _early(waits: Waits, clock: Clock) -> Finding | None:
    """A guess for a job that has stood still for far longer than any of its recent ops took."""
    stalled = clock.stalled_for or 0.0
    if clock.off or clock.grace or clock.expired:  # if it has expired, signs of work have excused it
        return None
    if stalled < SUSPICIOUS_AFTER or stalled <= UNUSUAL_FACTOR * _longest_op(waits.job):
        return None
    finding = _guess(waits, clock)
    finding.evidence.append(
        f"This is only {duration(stalled)} into a stall_after of {duration(clock.stall_after)}."
    )
    return finding if finding.cause.kind == "straggler" and not finding.may_pass else None


def _longest_op(job: Job) -> float:
    ops = (op for process in job.processes for op in process.recording.ops[-64:] if op.kind in COMMUNICATION)
    return max((op.ended - op.posted for op in ops if op.ended), default=float("inf"))


def _without_a_feed(waits: Waits, clock: Clock) -> Finding | None:
    waiting = [blocked for blocked in waits.blocked.values() if blocked.peers.absent and blocked.frozen]
    ends = waits.ends(waits.job.processes)
    parked = len(ends) == 1 and stragglers.is_parked(ends[0])
    # An idle server's ranks wait for a message from the one that takes requests, and in nothing else.
    long = any(b.op.kind in ("collective", "send") and b.op.name != "broadcast" for b in waiting) and any(
        blocked.lasted >= clock.stall_after for blocked in waiting
    )
    # Nobody waits for work inside init_process_group.
    joining = any(blocked.op.kind == "setup" and blocked.lasted >= SUSPICIOUS_AFTER for blocked in waiting)
    if not (joining or (parked and long)):
        return None
    finding = _guess(waits, clock)
    finding.missing.append(NO_FEED)
    return finding


def _from_repeated_looks(waits: Waits, clock: Clock) -> Finding | None:
    """For waits that name no peer, and have no known length."""
    job = waits.job
    waiting = [blocked for blocked in waits.blocked.values() if blocked.peers is waits.unnamed]
    if not waiting or clock.progress_age < SUSPICIOUS_AFTER or (clock.fed and not clock.pending):
        return None
    spin = len(devices.spinning(waits, job.ranks)) == len(job.ranks)
    if job.evidence.routine and not spin and _may_be_well(waits, waiting):
        return None
    if not waits.unnamed.absent:
        return all_waiting.find(waits, stalled=False)
    outside = [waits.host(process) for process in waits.unnamed.absent]
    looks = min(seen.looks for seen in (*outside, *(blocked.seen for blocked in waiting)))
    parked = all(seen.state == "parked" for seen in outside)
    if any(seen.moved for seen in outside):
        # Several dumps or a profile show it at work, and the others never getting on.
        held_up = all(blocked.seen.looks >= ENOUGH_LOOKS for blocked in waiting)
        suspicious = (
            held_up and not job.in_engine and all(seen.actor.process.series.never_waited for seen in outside)
        )
    elif all(seen.error for seen in outside):
        suspicious = not job.in_engine
    else:
        suspicious = (looks > 1 and (parked or not job.in_engine)) or (len(outside) == 1 and parked)
    if not suspicious:
        return None
    finding = stragglers.describe(waits, [seen.actor for seen in outside], None)
    finding.looks = looks
    return finding


def _may_be_well(waits: Waits, waiting: list[Blocked]) -> bool:
    """Whether a server at work or at rest could show this too. Nobody has complained of this one."""
    job = waits.job
    for_input = bool(waits.unnamed.absent) and not any(_NEEDS_EVERYONE.search(b.op.name) for b in waiting)
    return job.evidence.pending is not None or for_input or bool(devices.computing(waits, job.ranks))
