"""What has changed since the last check, and telling others so."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import msgspec

from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog.monitor.results import JobReport, Outcome

_TO_KILL = 0.6


@dataclass
class Change:
    event: Literal["alarm", "recovered", "ended", "stopped"]
    job: JobReport  # as it was while the alarm was up

    @property
    def lasted(self) -> float:
        return time.monotonic() - self.job.episode if self.job.episode else 0.0


def to_remember(earlier: Outcome, now: Outcome) -> Outcome:
    """A job that a failed look has missed has not ended, so its episode goes on."""
    seen = {job.key for job in now.jobs}
    missed = [job for job in earlier.jobs if job.key not in seen and not job.stopped]
    return Outcome(now.jobs + missed, now.problems) if now.problems else now


def differs(earlier: Outcome, now: Outcome) -> bool:
    def essence(outcome: Outcome) -> object:
        unwell = {(job.key, job.state, job.episode, job.stopped) for job in outcome.jobs if job.state != "ok"}
        return unwell, bool(outcome.problems)

    return essence(earlier) != essence(now)


def changes(earlier: Outcome, now: Outcome) -> list[Change]:
    """An alarm, and then one of the three ends."""
    before = {(job.key, job.episode): job for job in earlier.jobs if job.alarm and not job.stopped}
    after = {(job.key, job.episode): job for job in now.jobs if job.alarm}
    alive = {job.key for job in now.jobs if not job.ended}
    return [
        *(
            Change("recovered" if job.key in alive else "ended", job)
            for key, job in before.items()
            if key not in after
        ),
        *(Change("alarm", job) for key, job in after.items() if key not in before),
        *(Change("stopped", job) for job in now.jobs if job.stopped),
    ]


def notify(changes: list[Change], settings: Settings, deadline: float) -> Iterator[str]:
    """Yields what went wrong."""
    from wedgewatch.watchdog.notify import DEADLINE, Notice, send

    for number, change in enumerate(changes):
        # Short of the check's deadline, so that a command which hangs is killed, and not just left.
        share = (deadline - time.monotonic() - _TO_KILL) / (len(changes) - number)
        if change.job.verdict:
            notice = Notice(change.event, change.job.verdict, change.lasted)
            yield from send(notice, settings, round(min(DEADLINE, max(share, 0.1)), 1))


def write_textfile(outcome: Outcome, settings: Settings) -> Iterator[str]:
    from wedgewatch.watchdog import metrics

    samples = [msgspec.convert(job.sample, metrics.JobSample) for job in outcome.jobs if job.sample]
    try:
        if settings.metrics_file:
            metrics.write(settings.metrics_file, samples)
    except OSError as error:
        yield f"--metrics-file {settings.metrics_file}: {error.strerror}"
