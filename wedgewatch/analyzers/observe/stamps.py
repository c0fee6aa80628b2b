"""Observes the calls that threads are in, from the open waits and failed ops of their records."""

from collections.abc import Iterator

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import Moment
from wedgewatch.analyzers.observe.observation import Actor, Basis, Observation
from wedgewatch.evidence.history import Wait


def observe(job: Job) -> Iterator[Observation]:
    first_reads: dict[str, float] = {}
    for process in job.processes:
        if process.shows.timeline:
            first_reads[process.host] = min(first_reads.get(process.host, process.now), process.now)
    for process in job.processes:
        waits = {thread: wait for thread, wait in process.stamped_waits.items() if wait.op.kind != "span"}
        for wait in waits.values():
            until = process.now
            if wait.op.kind == "waiting" and process.shows.timeline:
                # Rings are read in turn. Counts vouch for torch's waits, but this one must span all reads.
                until = first_reads[process.host] - max(job.oldest_news - process.lag, 0.0)
            yield _in_call(process, wait, process.moment(until))
        failure = process.failure
        if (
            failure
            and failure.kind != "waiting"
            and (failure.thread not in waits or waits[failure.thread].op.kind == "idle")
        ):
            wait = Wait(failure, failure.waited or failure.posted, failure.site, failure.thread, timeout=True)
            failed = _in_call(process, wait, process.moment(failure.ended or 0.0))
            failed.failed = True
            yield failed


def _in_call(process: ProcessView, wait: Wait, until: Moment) -> Observation:
    # A log or another tool says so, once the wait has become a complaint.
    reported = not process.shows.timeline
    return Observation(
        Actor(process, wait.thread),
        "idle" if wait.op.kind == "idle" else "waiting",
        Basis.LOG_LINE if reported else Basis.STAMP,
        None if process.recording.timeless else process.moment(wait.since),
        until,
        wait.op,
        wait.site,
        may_end_unmet=wait.timeout or (wait.inferred and not reported),
        timed_out=reported and not process.recording.timeless,
    )
