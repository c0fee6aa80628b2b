"""What a check does with a verdict: report it, take a specimen, or stop the job."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from wedgewatch.collectors.ring import RingFile
from wedgewatch.collectors.run_folder import LiveJob
from wedgewatch.evidence.process import Evidence
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.watchdog import capture, stop
from wedgewatch.watchdog.monitor.owners import acting_as
from wedgewatch.watchdog.monitor.results import JobReport, Request
from wedgewatch.watchdog.stop_rules import Decision

_AFTER_THE_GRACE = stop.SECONDS_TO_DIE + 1
_SHORTEST_GRACE = 1.0


def judge_as(report: JobReport, verdict: Verdict, evidence: Evidence, request: Request) -> None:
    verdict.specimen = report.specimen
    report.verdict, report.summary = verdict, verdict.summary
    report.state, report.alarm = verdict.severity, verdict.alarm
    if request.settings.metrics_file:
        from wedgewatch.watchdog import metrics

        report.sample = metrics.sample(evidence, verdict, report.user)


def take_specimen(
    report: JobReport, evidence: Evidence, rings: Sequence[RingFile], folder: Path, request: Request
) -> None:
    """Its slow evidence is added in the background, so the check doesn't wait for it."""
    if request.settings.action == "log" or report.verdict is None:
        return
    evidence = msgspec.structs.replace(evidence, trigger=report.verdict.trigger)
    try:
        specimen = capture.begin(evidence, report.verdict, folder)
        report.specimen = report.own_specimen = str(specimen)
        capture.complete_in_background(specimen, rings, request.settings)
    except (OSError, RuntimeError) as error:
        report.notes.append(f"The capture failed: {error}")


def stop_job(
    job: LiveJob, decision: Decision, report: JobReport, specimen: str | None, folder: Path, request: Request
) -> None:
    settings = request.settings
    # A stop that the deadline cut off after SIGTERM would leave half a job.
    grace = min(settings.kill_after, request.deadline - time.monotonic() - _AFTER_THE_GRACE)
    if grace < min(settings.kill_after, _SHORTEST_GRACE) and not settings.dry_run:
        report.notes.append(f"Too little time is left to stop job {report.name}: raise --deadline.")
        return
    settings = replace(settings, kill_after=max(grace, 0.0), specimen_dir=folder)
    known = Path(specimen) if specimen else None
    done = stop.carry_out(job, decision, settings, known, report.notes.append, end=_end_as_owner)
    report.stopped = done and not settings.dry_run
    report.specimen = decision.verdict.specimen or report.specimen
    report.own_specimen = decision.verdict.specimen


def _end_as_owner(job: LiveJob, kill_after: float) -> stop.Ending:
    with acting_as(job.rings[0].owner):
        return stop.end_job(job, kill_after)
