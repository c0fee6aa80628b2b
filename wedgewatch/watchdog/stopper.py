"""The helper that follows an alarm under `--action stop`, and ends the job once that is due."""

import contextlib
import time

from wedgewatch.analyzers.job import Job
from wedgewatch.collectors import run_folder, specimen
from wedgewatch.collectors.run_folder import LiveJob
from wedgewatch.evidence.base import InputError
from wedgewatch.recorder import layout
from wedgewatch.watchdog import helpers, leftovers, policy, stop, stop_rules
from wedgewatch.watchdog.episodes import Episode, specimen_of
from wedgewatch.watchdog.following import Case, Follower, has_ended
from wedgewatch.watchdog.stop_rules import Decision, Glance

SPECIMEN_IS_FRESH_FOR = 5.0
SPECIMEN_DEADLINE = 25.0
LONGEST_REST = 60.0  # between two runs of the slow instruments


def main(request: bytes) -> bool:
    follower, patience = Follower(helpers.decode(request, Case)), _Patience()
    while (job := follower.job()) and (episode := follower.episode(job)):
        if episode.record.over or stop.is_stopping(job) or has_ended(job):
            break
        decision = patience.decide(job, episode)
        if decision and follower.episode(job):
            _stop(job, episode, decision)
            return True
        time.sleep(layout.TICK)
    return False


class _Patience:
    """A rank that has just finished compiling or computing looks stuck for a moment.

    So once a job has been seen to be only a warning, it must stay critical for a whole `stop_after`.
    """

    def __init__(self) -> None:
        self._rest_until = 0.0
        self._excused = False
        self._critical_since: float | None = None
        self._judged = False
        self._said = ""

    def decide(self, job: LiveJob, episode: Episode) -> Decision | None:
        glance = Glance(job, episode, None)
        if followed := stop_rules.follow(glance):
            if folder := specimen_of(episode.record.verdict):
                specimen.await_completion(folder, SPECIMEN_IS_FRESH_FOR - episode.lasted)
            return followed
        if glance.verdict.cause in stop_rules.PASSING:
            self._excused, self._critical_since = True, None
        if glance.objection or time.monotonic() < self._rest_until:
            return None
        decision = _judge(glance, episode)
        if not self._judged and (first := episode.settled()):
            self._excused |= first.severity == "warning"
        self._judged, now = True, time.monotonic()
        self._rest_until = now + min(glance.stop_after / 4, LONGEST_REST)
        if not decision.stop:
            self._excused |= decision.verdict.severity == "warning"
            self._critical_since = None
            if stop_rules.is_final(decision.verdict):
                self._rest_until = min(self._rest_until, now + SPECIMEN_IS_FRESH_FOR)
            if decision.verdict.alarm and decision.reason != self._said:
                self._said = decision.reason
                helpers.tell(f"not stopping job {job.name}: {decision.reason}.")
            return None
        self._critical_since = self._critical_since or now
        too_soon = self._excused and now - self._critical_since < glance.stop_after
        return None if too_soon and not stop_rules.is_final(decision.verdict) else decision


def _judge(glance: Glance, episode: Episode) -> Decision:
    folder, fresh = specimen_of(episode.record.verdict), episode.lasted < SPECIMEN_IS_FRESH_FOR
    # The alarm's own specimen is finished while the job still stands, whatever is judged afterwards.
    complete = folder and specimen.await_completion(folder, SPECIMEN_DEADLINE - episode.lasted)
    if folder and complete and fresh and stop_rules.is_final(glance.verdict):
        with contextlib.suppress(InputError):
            decision = stop_rules.confirm(glance, specimen.read(folder))
            decision.verdict.specimen = str(folder)
            if decision.stop:
                return decision
    return stop_rules.judge(glance.job, episode)


def _stop(job: LiveJob, episode: Episode, decision: Decision) -> None:
    settings = policy.settings_of(Job(job.look(tail=0, agreements=0)))
    if stop.carry_out(job, decision, settings, specimen_of(episode.record.verdict)) and not settings.dry_run:
        _tidy_up(stop_rules.find_again(job), episode)


def _tidy_up(job: LiveJob, episode: Episode) -> None:
    """No watcher may be left to."""
    gone = [ring for ring in job.rings if run_folder.is_gone(ring)]
    if gone == job.rings:
        leftovers.remove_if_spent(job)
    elif specimen_of(episode.record.verdict):
        # A parent that was spared may start new ranks, and their wedge is a new episode.
        for ring in gone:
            run_folder.remove_ring(ring)
        episode.close()
