"""A server that was told to end, and has not."""

from wedgewatch.analyzers.job import owed
from wedgewatch.analyzers.job.clock import Clock
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import PHASE_FACTOR
from wedgewatch.analyzers.observe.observation import Actor
from wedgewatch.analyzers.report.phrases import duration
from wedgewatch.analyzers.rules import livelock, stragglers
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes


def find(waits: Waits, clocks: list[Clock]) -> Finding | None:
    """Names the processes that hold up a shutdown which has long stood still."""
    job = waits.job
    asked = [process for process in job.own if process.recording.ending_at]
    if not asked or job.paused:
        return None
    told_ago = max(process.age(process.recording.ending_at) for process in asked)
    replicas = {process.info.replica for process in asked}
    parts = [
        process
        for process in job.own
        if process.info.role
        and ("" in replicas or process.info.replica in replicas)
        and process.age(process.recording.started_at) >= told_ago
    ]
    left = [process for process in parts if not process.gone]
    # It may drain its requests for as long as they advance, and each process that goes is a step too.
    moves = [process.age(process.last_sign) for process in parts if process.gone]
    moves += [process.since_thaw for process in left]
    still_for = min(told_ago, *moves, *(clock.progress_age for clock in clocks))
    limit = PHASE_FACTOR * job.thresholds.stall_after
    if not left or still_for < limit:
        return None
    finding = stragglers.describe(waits, _holding_up(waits, left, limit), "state")
    if finding.cause is not causes.STOPPED and not finding.may_pass:
        finding.cause = causes.EXITING
    summary = finding.summary[:1].lower() + finding.summary[1:]
    finding.summary = f"The server was told to end {duration(told_ago)} ago, and has not: {summary}"
    return finding


def _holding_up(waits: Waits, left: list[ProcessView], window: float) -> list[Actor]:
    """Those that the shutdown waits for. Not a parent of one, nor an engine that has not been told to end."""
    ends = [actor for actor in waits.ends(left) if actor.process in left]
    engine = [Actor.host(process) for process in left if not owed.is_front_end(process)]
    for actors in (ends, engine):
        stuck = [a for a in actors if waits.seen[a].state != "idle" and not livelock.is_turning(a, window)]
        parents = {actor.process.info.parent_pid for actor in stuck}
        if stuck := [actor for actor in stuck if actor.process.info.pid not in parents]:
            return stuck
    return [Actor.host(process) for process in filter(owed.is_front_end, left)] or engine
