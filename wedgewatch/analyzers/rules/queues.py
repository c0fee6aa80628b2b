"""Requests that a scheduler has and doesn't serve: they are starved, or they wait for another server."""

from collections.abc import Iterator

from wedgewatch.analyzers.job.clock import Clock
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import PHASE_FACTOR
from wedgewatch.analyzers.report.phrases import count, duration, listed, sentence
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.evidence import causes
from wedgewatch.evidence.serving import Queue, Remote, Starved


def find(clocks: list[Clock]) -> Finding | None:
    """The gravest fault of any queue. One that raises no alarm counts only while nothing is produced."""
    found = [finding for clock in clocks for finding in _findings(clock)]
    if min(clock.progress_age - clock.stall_after / 2 for clock in clocks) < 0:
        found = [finding for finding in found if finding.alarm]
    return min(found, key=lambda finding: (not finding.alarm, finding.may_pass), default=None)


def report_of(clock: Clock) -> tuple[ProcessView, Queue] | None:
    """The state of a replica's queue. Its ranks may all schedule alike, so the first speaks for all."""
    reports = (
        (process, feed.queue)
        for process in clock.processes
        for feed in process.recording.feeds
        if feed.queue and feed.replica == clock.replica and not process.gone
    )
    return next(((p, queue) for p, queue in reports if p.age(queue.at) < clock.stall_after), None)


def _findings(clock: Clock) -> Iterator[Finding]:
    if report := report_of(clock):
        process, queue = report
        if queue.remote:
            yield _waiting_on_a_peer(clock, queue.remote, process.age(queue.remote.since))
        if queue.starved and (age := process.age(queue.starved.since)) >= PHASE_FACTOR * clock.stall_after:
            yield _starved(clock, queue.starved, age)


def _starved(clock: Clock, starved: Starved, age: float) -> Finding:
    others = f" So it is with {count(starved.count - 1, 'other request')}." * (starved.count > 1)
    summary = (
        f"A request{_on(clock)} has got nothing for {duration(age)}, while later ones were served:"
        f" {starved.reason}.{others}"
    )
    return Finding(causes.STARVED_REQUEST, summary, alarm="state")


def _waiting_on_a_peer(clock: Clock, remote: Remote, age: float) -> Finding:
    peer = f"{remote.host}{f':{remote.port}' if remote.port else ''}" if remote.host else "another server"
    subject = f"{count(remote.count, 'request')}{_on(clock)} {'waits' if remote.count == 1 else 'wait'}"
    summary = f"{subject} for {remote.what} {peer}, {'for' if remote.count == 1 else 'up to'} {duration(age)}"
    timeout = f"the engine's own timeout of {duration(remote.timeout)}"
    # The engine is given `stall_after` to act on its timeout.
    if (
        age >= remote.timeout + clock.stall_after
        and clock.progress_age >= clock.stall_after
        and not clock.off
    ):
        summary += f", which is past {timeout}, and nothing else advances"
        return Finding(causes.REMOTE_PEER, sentence(summary), alarm="state")
    summary += f", against {timeout}"
    if age >= PHASE_FACTOR * clock.stall_after:
        return Finding(causes.REMOTE_PEER, sentence(summary), alarm="state", excused=True)
    return Finding(causes.AWAITING_PEER, sentence(summary))


def _on(clock: Clock) -> str:
    return f" of replica {clock.replica}" if clock.replica else ""


def describe(clock: Clock) -> str:
    """What the scheduler knows, as a sentence. Empty if it has said nothing."""
    if (report := report_of(clock)) is None:
        return ""
    _, queue = report
    parts = [f"{queue.running:,} running", f"{queue.waiting:,} waiting"]
    parts += [f"{queue.remote.count:,} waiting for another server"] if queue.remote else []
    if queue.free is not None and queue.capacity is not None:
        parts.append(f"{queue.free:,} of {queue.capacity:,} KV {queue.unit} free")
    parts.append(count(queue.preemptions, "preemption"))
    head = f" The head of the queue is not admitted: {queue.reason}." if queue.reason else ""
    return f"The scheduler{_on(clock)} has {listed(parts)}.{head}"
