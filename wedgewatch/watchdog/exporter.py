"""The helper that keeps a metrics file up to date, for as long as a job that names it runs."""

import contextlib
import os
import pwd
import time
from pathlib import Path

from msgspec.structs import replace

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.collectors.run_folder import LiveJob, RunFolder
from wedgewatch.recorder import layout
from wedgewatch.watchdog import helpers, metrics, policy
from wedgewatch.watchdog.episodes import Episode

WRITE_EVERY = 5.0  # and at once when an alarm starts or ends
OPS_IN_A_LOOK = 32


def main(request: bytes) -> None:
    duty, path = helpers.decode(request, tuple[Path, str])
    folder, written_at, failing = RunFolder(duty.parent), 0.0, False
    shown: object = None
    while True:
        jobs = [job for job in folder.jobs() if path in policy.metrics_files(job)]
        episodes = [Episode.of(job) for job in jobs]
        state = [episode and episode.record.started for episode in episodes]
        if state != shown or time.monotonic() - written_at >= WRITE_EVERY:
            shown, written_at = state, time.monotonic()
            try:
                metrics.write(path, list(map(_sample, jobs, episodes)))
                if failing:
                    helpers.tell(f"the metrics file {path} is being written again.")
                failing = False
            except OSError as error:
                if not failing:
                    helpers.tell(
                        f"the metrics file {path} can't be written, and the job runs on: {error.strerror}"
                    )
                failing = True
        if not jobs:
            return duty.unlink(missing_ok=True)
        time.sleep(layout.TICK)


def _sample(job: LiveJob, episode: Episode | None) -> metrics.JobSample:
    evidence = job.look(OPS_IN_A_LOOK)
    verdict = analyze(evidence)
    if verdict.alarm and episode and (settled := episode.settled()):
        verdict = replace(settled, stalled_for=verdict.stalled_for)
    user = str(os.geteuid())
    with contextlib.suppress(KeyError):  # a container may have no name for its user
        user = pwd.getpwuid(os.geteuid()).pw_name
    return metrics.sample(evidence, verdict, user)
