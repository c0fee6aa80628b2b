"""A front end that keeps requests from reaching the engine, whatever the engine does meanwhile."""

from wedgewatch.analyzers.job import owed
from wedgewatch.analyzers.job.clock import Clock, is_shutting_down
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER, PHASE_FACTOR
from wedgewatch.analyzers.observe.observation import Actor
from wedgewatch.analyzers.report.phrases import at, duration, sentence, who
from wedgewatch.analyzers.rules import stragglers
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.stacks import frames
from wedgewatch.analyzers.stacks.own_line import site_of
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.serving import Holdup


def find(waits: Waits, clocks: list[Clock]) -> Finding | None:
    """Names the front ends that have held requests up for `stall_after`."""
    job = waits.job
    progress_age = min(clock.progress_age for clock in clocks)
    # A front end also blocks when it sends to an engine that has long been stuck.
    engine_stuck_for = max((clock.engine_owes_for for clock in clocks), default=0.0)
    stuck = [
        (process, debt.age)
        for process in job.processes
        if (debt := owed.at_front_end(process, progress_age))
        and debt.age >= process.thresholds.stall_after
        and debt.age >= engine_stuck_for - FROZEN_AFTER
        and not _is_excused(process)
    ]
    if not stuck or job.paused or is_shutting_down(job):
        return None
    process, age = max(stuck, key=lambda each: each[1])
    holdup = process.recording.holdup
    if holdup is None or process.silent:
        finding = stragglers.describe(waits, [Actor.host(process)], "state")
    else:
        finding = _held_up(process, holdup, age)
    finding.culprits += [other for other, _ in stuck if other is not process]
    return finding


def find_slow(waits: Waits) -> Finding | None:
    """Warns of one request that is held up while others pass, or whose media keep a thread busy."""
    for process in waits.job.processes:
        holdup = process.recording.holdup
        if holdup and holdup.may_pass and not (process.gone or process.silent):
            age = process.age(holdup.since)
            if age >= PHASE_FACTOR * process.thresholds.stall_after:
                finding = _held_up(process, holdup, age)
                finding.excused = True
                finding.evidence.append("Later requests get past this point, or it still computes.")
                return finding
    return None


def _is_excused(process: ProcessView) -> bool:
    return any(grace.end > process.now and grace.kind != "start_up" for grace in process.recording.graces)


def _held_up(process: ProcessView, holdup: Holdup, age: float) -> Finding:
    compiles = holdup.stack is not None and frames.activity(holdup.stack) == "compiling"
    cause, site = causes.COMPILING if compiles else causes.STUCK, site_of(holdup.stack)
    summary = f"{who([process])} has been {cause.name} {holdup.what} for {duration(age)}{at(site)}"
    return Finding(
        cause, sentence(summary), [process], "state", states={process: cause.name}, sites={process: site}
    )
