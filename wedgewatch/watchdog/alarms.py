"""The start, the changes and the end of an alarm: the specimen, and one log line for each."""

import logging

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.phrases import duration
from wedgewatch.collectors.run_folder import LiveJob
from wedgewatch.evidence.text import printable
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.watchdog import capture, policy
from wedgewatch.watchdog.diagnosis import headline
from wedgewatch.watchdog.episodes import Episode
from wedgewatch.watchdog.helpers import Helpers

log = logging.getLogger("wedgewatch")


def say(level: int, text: str) -> None:
    log.log(level, "wedgewatch: %s", printable(text))


def alarm_line(verdict: Verdict) -> str:
    where = f" Specimen: {verdict.specimen}" if verdict.specimen else ""
    return f"ALARM in job {verdict.job}: {headline(verdict)}{where}"


class Alarms:
    def __init__(self, helpers: Helpers) -> None:
        self._helpers = helpers

    def start(self, job: LiveJob) -> Episode | None:
        """Raises the alarm, unless another watcher has or a full look shows that the job has recovered."""
        episode = Episode.claim(job)
        return episode and self.report(job, episode)

    def report(self, job: LiveJob, episode: Episode) -> Episode | None:
        """For the watcher that holds the claim."""
        evidence = job.look()
        verdict = analyze(evidence)
        if not verdict.alarm:
            episode.close()
            return None
        evidence.trigger = verdict.trigger
        settings = policy.settings_of(Job(evidence))
        folder, trouble = None, ""
        if settings.action != "log":
            try:
                folder = capture.begin(evidence, verdict, settings.specimen_dir, episode.record.token)
            except OSError as error:
                trouble = f" The capture failed: {error}"
        level = logging.ERROR if verdict.severity == "critical" else logging.WARNING
        say(level, alarm_line(verdict) + trouble)
        episode.record.verdict = verdict
        episode.save()
        try:
            if folder is not None:
                capture.complete_in_background(folder, job.rings, settings, self._helpers)
        except (OSError, RuntimeError) as error:
            say(logging.WARNING, f"the specimen of job {job.name} gets no stacks: {error}")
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
            episode.record.verdict, episode.record.revised = verdict, True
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
