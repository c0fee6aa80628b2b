"""The start, the changes and the end of an alarm: the specimen, and one log line for each."""

import logging
import subprocess
from pathlib import Path

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.phrases import duration
from wedgewatch.collectors.run_folder import LiveJob
from wedgewatch.evidence.text import printable
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.watchdog import capture
from wedgewatch.watchdog.episodes import Episode

log = logging.getLogger("wedgewatch")


def say(level: int, text: str) -> None:
    log.log(level, "wedgewatch: %s", printable(text))


def headline(verdict: Verdict) -> str:
    return f"{verdict.verdict} ({verdict.cause}, {verdict.confidence}): {verdict.summary}"


def alarm_line(verdict: Verdict) -> str:
    where = f" Specimen: {verdict.specimen}" if verdict.specimen else ""
    return f"ALARM in job {verdict.job}: {headline(verdict)}{where}"


class Alarms:
    def __init__(self) -> None:
        self.captures: list[subprocess.Popen[bytes]] = []  # still adding slow evidence

    def reap(self) -> None:
        self.captures = [child for child in self.captures if child.poll() is None]

    def start(self, job: LiveJob) -> Episode | None:
        """Raises the alarm, unless another watcher has or a full look shows that the job has recovered."""
        episode = Episode.claim(job)
        if episode is None:
            return None
        evidence = job.look()
        verdict = analyze(evidence)
        if not verdict.alarm:
            episode.close()
            return None
        evidence.trigger = verdict.trigger
        limits = Job(evidence).thresholds
        trouble = ""
        if limits.action != "log":
            try:
                folder = capture.begin(evidence, verdict, Path(limits.specimen_dir))
                self.captures.append(capture.complete_in_background(folder, job.rings))
            except OSError as error:
                trouble = f" The capture failed: {error}"
        level = logging.ERROR if verdict.severity == "critical" else logging.WARNING
        say(level, alarm_line(verdict) + trouble)
        episode.record.verdict = verdict
        episode.save()
        return episode

    def revise(self, job: LiveJob, episode: Episode) -> None:
        """The wedge has changed its kind or its culprits, within the same episode."""
        earlier, verdict = episode.record.verdict, analyze(job.look())
        if (
            earlier
            and verdict.alarm
            and (verdict.verdict, verdict.culprit_ids) != (earlier.verdict, earlier.culprit_ids)
        ):
            verdict.specimen = earlier.specimen
            say(logging.WARNING, f"job {job.name} is now: {headline(verdict)}")
            episode.record.verdict = verdict
            episode.save()

    def clear(self, job: LiveJob, episode: Episode) -> None:
        if episode.close():
            say(logging.WARNING, f"cleared: job {job.name} has recovered after {duration(episode.lasted)}.")

    def end_with_job(self, job: LiveJob, episode: Episode) -> None:
        if not episode.record.over:
            episode.record.over = True
            episode.save()
            say(
                logging.WARNING,
                f"job {job.name} has ended, {duration(episode.lasted)} after its wedge was reported.",
            )
