"""Decides, look by look, when a job's alarm starts, changes and clears."""

import time

from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import COMMUNICATION, SILENT_AFTER
from wedgewatch.analyzers.other_hosts import AWAITING_NEWS
from wedgewatch.collectors import run_folder
from wedgewatch.collectors.run_folder import LiveJob
from wedgewatch.recorder import layout
from wedgewatch.watchdog.alarms import Alarms
from wedgewatch.watchdog.episodes import Episode

CLEAR_AFTER = 1.0  # seconds without a reason for the alarm
REVISE_AFTER = 2.0
ABANDONED_AFTER = 20.0  # a claim with no verdict by then is a frozen watcher's, not a slow one's


class Course:
    def __init__(self, alarms: Alarms) -> None:
        self._alarms = alarms
        self._hold_until = self._same_since = 0.0
        self._paused = self._revised = False
        self._conclusion: object = "none yet"

    def thawed(self) -> None:
        """The others may have been frozen too, and need a moment to say so."""
        self._hold_until = time.monotonic() + SILENT_AFTER

    def follow(
        self, job: LiveJob, episode: Episode | None, view: Job, finding: Finding, urgent: bool
    ) -> None:
        now = time.monotonic()
        if self._paused and not view.paused:
            self.thawed()
        self._paused = view.paused
        conclusion = finding.alarm and (finding.verdict, {member.id for member in finding.culprits})
        if conclusion != self._conclusion:
            self._conclusion, self._same_since, self._revised = conclusion, now, False
        steady_for = now - self._same_since
        if episode is None:
            # A thaw can make the living look stuck, but it makes nobody look dead.
            if finding.alarm and (urgent or finding.verdict == "dead_rank" or now >= self._hold_until):
                self._revised = self._alarms.start(job) is not None
        elif episode.record.verdict is None:
            if self._alarms.save_reported(episode):
                return
            if episode.take_over():
                self._alarms.report(job, episode)
            elif episode.lasted > ABANDONED_AFTER:
                episode.close()
        elif not finding.alarm:
            calm = finding.verdict in ("healthy", "idle", "inconclusive") and not view.paused
            if steady_for >= CLEAR_AFTER and calm and _is_seen(view, finding) and not _is_ending(job):
                self._alarms.clear(job, episode)
        elif steady_for >= REVISE_AFTER and not self._revised and finding.cause != "out_of_sight":
            self._revised = True
            self._alarms.revise(job, episode)


def _is_seen(view: Job, finding: Finding) -> bool:
    """A wedge that has only gone out of sight has not recovered."""
    elsewhere = view.evidence.elsewhere
    if elsewhere is None:
        return True
    if finding.cause == AWAITING_NEWS or elsewhere.stopping:
        return False
    return not elsewhere.unheard or any(
        op.kind in COMMUNICATION and op.state == "done" and member.age(op.ended or 0.0) < SILENT_AFTER
        for member in view.members
        for op in member.recording.ops
    )


def _is_ending(job: LiveJob) -> bool:
    """A job that is being shut down has not recovered."""
    ranks = [ring for ring in job.rings if run_folder.is_member(ring)] or job.rings
    closed_at = max(ring.time_of(layout.CLOSING_AT) for ring in job.rings)
    left = all(ring.words[layout.EXIT_AT] or run_folder.is_gone(ring) for ring in ranks)
    return left or (closed_at > 0 and time.monotonic() - closed_at < 60)
