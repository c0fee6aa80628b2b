"""Observes what a process's last error says about it: a traceback, or a line of a backend's."""

from collections.abc import Iterator

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe import pipeline
from wedgewatch.analyzers.observe.observation import Actor, Basis, Observation
from wedgewatch.analyzers.stacks import errors
from wedgewatch.evidence.history import Op


def observe(job: Job) -> Iterator[Observation]:
    for process in job.processes:
        last = process.info.dumps[-1] if process.info.dumps and not process.shows.timeline else None
        if last is None or not last.error or errors.INTERRUPTED.search(last.error):
            continue
        seen = Observation(Actor.host(process), "parked", Basis.LOG_LINE, error=last.error)
        if not last.stacks or errors.ends_a_wait(last.error, process.series.stack):
            seen.state, seen.activity = "waiting", "communication"
            seen.call = Op(process.series.call or "communication", "waiting", state="open")
            seen.timed_out = bool(errors.TIMED_OUT.search(last.error))
            seen.lost_peer = bool(errors.LOST_PEER.search(last.error))
            pipeline.name_sender(job, seen)
        yield seen
    for entry, reporter in job.logged("transport"):
        if reporter and not (reporter.shows.timeline or reporter.info.dumps):
            yield _in_communication(reporter, error=entry.text, lost_peer=True)
    for process in timed_out_first(job):
        if not process.known:
            yield _in_communication(process, timed_out=True)


def timed_out_first(job: Job) -> list[ProcessView]:
    """The ranks whose timeouts have set off the others' dumps."""
    ranks = {entry.rank for entry, _ in job.logged("dump_signal")} - {None}
    return [process for process in job.processes if process.rank in ranks] if ranks else []


def _in_communication(
    process: ProcessView, *, error: str = "", lost_peer: bool = False, timed_out: bool = False
) -> Observation:
    call = Op("communication", "waiting", state="open")
    seen = Observation(Actor.host(process), "waiting", Basis.LOG_LINE, call=call, activity="communication")
    seen.error, seen.lost_peer, seen.timed_out = error, lost_peer, timed_out
    return seen
