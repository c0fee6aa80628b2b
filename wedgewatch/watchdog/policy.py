"""What a job has asked for, as its rings tell. It holds paths, so only the job's own user may act on it."""

import os
from pathlib import Path

from wedgewatch.collectors.jobs.run_folder import LiveJob
from wedgewatch.recorder.settings import Settings


def settings_of(job: LiveJob) -> Settings:
    """A program's own choice beats an inherited one. Of those, one that asks for a stop is enough."""
    everyone = [ring.status.thresholds for ring in job.rings]
    chosen = [limits for limits in everyone if limits.chosen] or everyone
    limits = max(chosen, key=lambda each: (each.action == "stop", each.stall_after))
    return Settings(
        stall_after=limits.stall_after,
        action=limits.action,
        stop_after=limits.stop_after,
        run_dir=job.folder,
        specimen_dir=Path(limits.specimen_dir),
        stop_scope="ranks" if any(each.stop_scope == "ranks" for each in chosen) else "job",
        kill_after=limits.kill_after,
        dry_run=any(each.dry_run for each in everyone),
        keep_specimens=limits.keep_specimens,
        keep_megabytes=limits.keep_megabytes,
        stack_locals=limits.stack_locals,
    )


def shortest_stall(job: LiveJob) -> float:
    """The least `stall_after` of any of its processes. No clock of the job runs out sooner."""
    return min(ring.status.thresholds.stall_after for ring in job.rings)


def is_restarted_by_launcher(job: LiveJob) -> bool:
    """Whether `stop` ends only its ranks, for their launcher to start new ones."""
    settings = settings_of(job)
    return (settings.action, settings.stop_scope) == ("stop", "ranks")


def metrics_files(job: LiveJob) -> set[str]:
    return {ring.status.thresholds.metrics_file for ring in job.rings if ring.owner == os.geteuid()} - {""}


def addresses(job: LiveJob) -> set[str]:
    """Where it has asked its agent to listen."""
    return {ring.status.listen for ring in job.rings if ring.owner == os.geteuid()} - {""}
