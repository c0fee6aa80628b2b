"""What a job has asked for, as its rings tell. It holds paths, so only the job's own user may act on it."""

import os
from pathlib import Path

from wedgewatch.analyzers.job import Job, thresholds_of
from wedgewatch.collectors import processes
from wedgewatch.collectors.run_folder import LiveJob
from wedgewatch.evidence.history import Thresholds
from wedgewatch.recorder.settings import Settings


def limits_of(view: Job) -> Thresholds:
    """One process that asks for a stop is enough, unless it inherited that and others chose otherwise."""
    chosen = [member for member in view.own if member.thresholds.chosen] or view.own
    return thresholds_of([member for member in chosen if member.thresholds.action == "stop"] or chosen)


def settings_of(view: Job) -> Settings:
    limits = limits_of(view)
    return Settings(
        action=limits.action,
        specimen_dir=Path(limits.specimen_dir),
        kill_after=limits.kill_after,
        dry_run=any(member.thresholds.dry_run for member in view.own),
        keep_specimens=limits.keep_specimens,
        keep_megabytes=limits.keep_megabytes,
        stack_locals=limits.stack_locals,
    )


def metrics_files(job: LiveJob) -> set[str]:
    """Those that a live job of this user's has asked for."""
    own = [ring for ring in job.rings if ring.owner == os.geteuid()]
    paths = {ring.status.thresholds.metrics_file for ring in own} - {""}
    states = (processes.status_of_ring(ring.status).state for ring in own)
    return paths if paths and any(state not in ("gone", "unknown") for state in states) else set()
