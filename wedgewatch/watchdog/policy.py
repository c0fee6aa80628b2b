"""What a job has asked for, as its rings tell. It holds paths, so only the job's own user may act on it."""

from pathlib import Path

from wedgewatch.analyzers.job import Job
from wedgewatch.recorder.settings import Settings


def settings_of(view: Job) -> Settings:
    limits = view.thresholds
    return Settings(
        action=limits.action,
        specimen_dir=Path(limits.specimen_dir),
        kill_after=limits.kill_after,
        dry_run=any(member.thresholds.dry_run for member in view.members),
        keep_specimens=limits.keep_specimens,
        keep_megabytes=limits.keep_megabytes,
        stack_locals=limits.stack_locals,
    )
