"""The rings of jobs that have ended. They lie in memory, so only a few may stay."""

import contextlib
import os
from collections.abc import Sequence

from wedgewatch.analyzers.analyze import analyze, conclude
from wedgewatch.analyzers.clock import work_is_left
from wedgewatch.analyzers.job import Job
from wedgewatch.collectors import run_folder, specimen
from wedgewatch.collectors.run_folder import LiveJob, RunFolder
from wedgewatch.evidence.base import InputError
from wedgewatch.recorder import layout
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import capture, helpers
from wedgewatch.watchdog.episodes import Episode

KEEP_JOBS = 3
KEEP_BYTES = 16 << 20  # a container's /dev/shm has 64 MiB unless it is given more
DUTY = "leftovers.lock"
OPS_IN_A_LOOK = 32


def remove_if_spent(job: LiveJob) -> bool:
    """For a job that has ended. Its rings stay if they may hold a wedge that nobody has captured."""
    if job.has_reporter:  # the other hosts have yet to hear how it ended
        return False
    episode = Episode.of(job)
    if episode is not None:
        spent = episode.record.verdict is not None and episode.record.verdict.specimen is not None
    else:
        view = Job(job.look(OPS_IN_A_LOOK, 0))
        spent = not work_is_left(Job(job.look_here(OPS_IN_A_LOOK, 0))) and conclude(view)[0].alarm is None
    if spent:
        job.remove()
    return spent


def ended(jobs: Sequence[LiveJob]) -> list[LiveJob]:
    """This user's own."""
    return [job for job in jobs if all(r.owner == os.geteuid() and run_folder.is_gone(r) for r in job.rings)]


def beyond_the_bound(jobs: Sequence[LiveJob]) -> list[LiveJob]:
    """Of ended jobs, all but the latest few; the oldest first."""
    jobs = sorted(jobs, key=lambda job: max(ring.time_of(layout.HEARTBEAT) for ring in job.rings))
    room = KEEP_BYTES
    for _ in range(min(KEEP_JOBS, len(jobs))):
        room -= sum(layout.file_size(ring.history) for ring in jobs[-1].rings)
        if room < 0:
            break
        jobs.pop()
    return jobs


def sweep(jobs: Sequence[LiveJob], settings: Settings) -> list[str]:
    """Returns what failed. Rings that could not be captured stay."""
    problems = []
    for job in beyond_the_bound([job for job in ended(jobs) if not remove_if_spent(job)]):
        try:
            evidence = job.look()
            if evidence.processes:  # or another sweep has been quicker
                evidence.missing.append("stacks, profiles and GPU samples: the job had ended")
                folder = specimen.create(settings.specimen_dir, evidence)
                capture.write_whole(folder, evidence, analyze(evidence))
                job.remove()
                capture.make_room(folder, settings)
        except (OSError, InputError) as error:
            problems.append(f"the rings of the ended job {job.name} stay, as their capture failed: {error}")
    return problems


def main(request: bytes) -> None:
    settings = helpers.decode(request, Settings)
    try:
        for problem in sweep(RunFolder(settings.run_dir).jobs(), settings)[:1]:
            helpers.tell(problem)
    finally:
        with contextlib.suppress(OSError):
            (settings.run_dir / DUTY).unlink()
