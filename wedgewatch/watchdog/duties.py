"""Starts the helpers that a job needs. This runs inside the job, so it does nothing slow itself."""

import hashlib
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from wedgewatch.collectors import run_folder
from wedgewatch.collectors.run_folder import LiveJob
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import leftovers, policy
from wedgewatch.watchdog.alarms import say
from wedgewatch.watchdog.episodes import Episode
from wedgewatch.watchdog.following import Case
from wedgewatch.watchdog.helpers import Helpers
from wedgewatch.watchdog.hosts import address

RANKS_GO_FIRST_FOR = 3.0  # their Python has torch, which that of a `wedgewatch run` may lack


class Duties:
    def __init__(self, helpers: Helpers) -> None:
        self._helpers = helpers
        self._failed: set[str] = set()
        self._spanning_since: dict[Path, float] = {}

    def report_to_other_hosts(self, jobs: Sequence[LiveJob], settings: Settings, outside: bool) -> None:
        spanning = [job for job in jobs if address.of(job) and not run_folder.has_ended(job)]
        now, known = time.monotonic(), self._spanning_since
        self._spanning_since = {job.anchor.path: known.get(job.anchor.path, now) for job in spanning}
        for job in spanning:
            anchor = job.anchor.path
            delay = (0.0 if address.is_sure(job) else address.SETTLES_WITHIN) + RANKS_GO_FIRST_FOR * outside
            if now - self._spanning_since[anchor] >= delay:
                request = (anchor, replace(settings, run_dir=job.folder))
                self._keep("hosts.reporter", request, anchor.with_suffix(".reporter"))

    def stop_when_due(self, episode: Episode | None) -> None:
        if episode and episode.record.verdict:
            self._keep("stopper", Case(episode.path, episode.record.started), episode.duty("stop"))

    def send_news(self, episode: Episode, settings: Settings) -> None:
        """Where to send it is a secret that no ring holds, so each watcher that knows offers to."""
        request = {
            "case": Case(episode.path, episode.record.started),
            "verdict": episode.record.verdict,
            "settings": settings,
        }
        self._keep(
            "notifier", request, episode.duty(f"news-{_digest(settings.notify_command, settings.webhook)}")
        )

    def export_metrics(self, job: LiveJob) -> None:
        for path in policy.metrics_files(job):
            duty = job.folder / f"metrics-{_digest(path)}.lock"
            self._keep("exporter", (duty, path), duty)

    def call_stand_in(self, job: LiveJob, ring: Path, settings: Settings) -> None:
        duty = job.rings[0].path.with_suffix(".stand-in")
        self._keep("stand_in", (duty, ring, time.monotonic(), replace(settings, run_dir=job.folder)), duty)

    def bound_leftovers(self, jobs: Sequence[LiveJob], settings: Settings) -> None:
        if leftovers.beyond_the_bound(leftovers.ended(jobs)):
            folder = jobs[0].folder
            self._keep("leftovers", replace(settings, run_dir=folder), folder / leftovers.DUTY)

    def _keep(self, module: str, request: object, duty: Path) -> None:
        try:
            self._helpers.keep_running(module, request, duty)
        except (OSError, RuntimeError) as error:
            if module not in self._failed:
                say(logging.ERROR, f"the {module} helper could not start, and will be tried again: {error}")
            self._failed.add(module)


def _digest(*texts: str) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:8]
