"""Keeps a job's metrics files up to date."""

import math
import time
from pathlib import Path

import msgspec

from wedgewatch import debug
from wedgewatch.collectors.jobs.run_folder import LiveJob
from wedgewatch.watchdog import metrics, policy, state_file
from wedgewatch.watchdog.agent import claim
from wedgewatch.watchdog.agent.mail import Mail
from wedgewatch.watchdog.background import Task
from wedgewatch.watchdog.metrics import JobSample

WRITE_EVERY = 5.0  # seconds, and at once when an alarm starts, changes or ends


class Exporter:
    def __init__(self, mail: Mail) -> None:
        self._mail = mail
        self._writing: Task[None] | None = None
        self._written_at = -math.inf
        self._shown: object = None
        self._failing = False

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._written_at >= WRITE_EVERY

    def export(self, job: LiveJob, sample: JobSample | None, others: list[LiveJob]) -> bool:
        """`sample` is None once the job has ended. Returns whether the files show it, or have failed to."""
        if self._writing and not self._writing.done:
            return False
        if self._writing:
            self._report(job, self._writing.error)
        self._writing, gist = None, sample and sample.gist
        if (gist,) == self._shown and not (sample and self.is_due):
            return True
        self._shown, self._written_at = (gist,), time.monotonic()
        files = {path: _samples_for(path, sample, others) for path in policy.metrics_files(job)}
        self._writing = Task(lambda: _write(files))
        self._writing.wait(0.2)
        return self._writing.done

    def _report(self, job: LiveJob, error: Exception | None) -> None:
        names = ", ".join(sorted(policy.metrics_files(job)))
        if error and not self._failing:
            reason = getattr(error, "strerror", None) or repr(error)
            self._mail.say(job, f"the metrics file {names} can't be written, and the job runs on: {reason}")
        elif self._failing and not error:
            self._mail.say(job, f"the metrics file {names} is being written again.")
        self._failing = error is not None


def _samples_for(path: str, own: JobSample | None, others: list[LiveJob]) -> list[JobSample]:
    sharing = (_sample_of(job) for job in others if path in policy.metrics_files(job))
    return [sample for sample in (own, *sharing) if sample]


def _write(files: dict[str, list[JobSample]]) -> None:
    for path, samples in files.items():
        metrics.write(Path(path), samples)


def _sample_of(other: LiveJob) -> JobSample | None:
    """As its own agent last saw it."""
    with debug.suppress(msgspec.MsgspecError):
        if not other.is_gone and (saved := state_file.read(state_file.find(other)).sample):
            sample = msgspec.convert(saved, JobSample)
            sample.blind |= not claim.is_watched(other)
            return sample
    return None
