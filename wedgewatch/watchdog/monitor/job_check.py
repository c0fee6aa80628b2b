"""The check of one job that has rings. It shares the job's alarm episode with the live watchers."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.analyzers.clock import work_is_left
from wedgewatch.analyzers.job import Job
from wedgewatch.collectors import host_folders, run_folder
from wedgewatch.collectors.run_folder import LiveJob
from wedgewatch.evidence.base import InputError
from wedgewatch.recorder import layout
from wedgewatch.watchdog import stop_rules
from wedgewatch.watchdog.episodes import Episode
from wedgewatch.watchdog.family import Family
from wedgewatch.watchdog.lease import Lease
from wedgewatch.watchdog.monitor import acts, gpus
from wedgewatch.watchdog.monitor.owners import acting_as
from wedgewatch.watchdog.monitor.results import JobReport, Request

OPS_IN_A_LOOK = 256  # the whole history is read only for a job that is not well
WATCHER_NEEDS = 3.0  # seconds, to raise an alarm that is due
SETTLED_AFTER = 5.0  # until then, a fresh claim, or a job that has ended, is left to its own watchers


class JobCheck:
    def __init__(self, job: LiveJob, request: Request, earlier: dict[str, JobReport], trusted: bool) -> None:
        """A job is `trusted` if it is this user's own, so that paths in its files may be used."""
        self._job, self._request, self._trusted = job, request, trusted
        self._owner = job.rings[0].owner
        self._ended = host_folders.has_ended(job)
        self._gone = all(map(run_folder.is_gone, job.rings))  # known from pids, so it may be cleaned up
        self._look()
        self._earlier = earlier.get(self.report.key)

    def _look(self) -> None:
        self._evidence = self._job.look(OPS_IN_A_LOOK, OPS_IN_A_LOOK)
        if not self._evidence.processes:
            raise InputError(self._evidence.missing[0])
        verdict = analyze(self._evidence)
        if verdict.severity != "ok" or self._ended:
            self._evidence = self._job.look()
            verdict = analyze(self._evidence)
        self._episode = Episode.of(self._job)
        self.report = report = JobReport(
            key=f"{self._owner}:{self._job.rings[0].path.stem}",
            name=self._job.name,
            user=host_folders.user_name(self._owner),
            hooks=True,
            ended=self._ended,
        )
        acts.judge_as(report, verdict, self._evidence, self._request)
        self._work_is_left = self._ended and work_is_left(Job(self._evidence))
        if self._ended and not (verdict.alarm and self._gone):
            asked_to_end = any(ring.words[layout.CLOSING_AT] for ring in self._job.rings)
            wedged = bool(self._episode) or verdict.alarm
            last = f" Last seen: {verdict.summary}" if verdict.wedged else ""
            report.summary = f"It has ended, {'wedged' if wedged else 'with work pending'}.{last}"
            report.alarm = verdict.alarm = False
            unwell = wedged or verdict.wedged or (self._work_is_left and not asked_to_end)
            report.state = verdict.severity = "warning" if unwell else "ok"

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Beside the rings, and so as their owner. A folder that can't be written costs no verdict."""
        with contextlib.suppress(OSError), acting_as(self._owner):
            yield

    def _is_watched(self) -> bool:
        with self._writing():
            return not Lease(outside=False).take(self._job)
        return False

    def _captured(self) -> str | None:
        verdict = self._episode.record.verdict if self._episode else None
        return verdict.specimen if verdict else None

    def is_history(self) -> bool:
        """Whether it has ended, and there is nothing more to say of it."""
        return self._ended and (self.report.state == "ok" or bool(self._captured()))

    def may_be_cleared(self) -> bool:
        last_sign = max(ring.time_of(layout.HEARTBEAT) for ring in self._job.rings)
        settled = time.monotonic() - last_sign > SETTLED_AFTER
        return self._gone and settled and not self._request.settings.dry_run

    def remove_if_spent(self) -> bool:
        spent = bool(self._captured()) or not self._work_is_left
        if spent:
            with self._writing():
                self._job.remove()
        return spent

    def follow_episode(self) -> None:
        announced = self._episode is not None and self._episode.record.verdict is not None
        if self.report.alarm and not announced and self._is_watched():
            self._let_the_watcher_speak()
        calm = self.report.verdict is not None and self.report.verdict.verdict in ("healthy", "idle")
        if self.report.alarm or self._ended:
            self._join_episode()
        elif self._episode and announced and calm and not self._is_watched():
            with self._writing():
                self._episode.close()

    def _let_the_watcher_speak(self) -> None:
        """Its alarm reaches the job's own log and receivers, and ours would take its place."""
        until = time.monotonic() + min(WATCHER_NEEDS, (self._request.deadline - time.monotonic()) / 3)
        while time.monotonic() < until and not ((found := Episode.of(self._job)) and found.record.verdict):
            time.sleep(0.1)
        self._look()

    def _join_episode(self) -> None:
        report, earlier, ours_to_take = self.report, self._earlier, True
        if self._episode is None:
            with self._writing():
                claimed = Episode.claim(self._job)
                self._episode = claimed or Episode.of(self._job)
                ours_to_take = claimed is not None or self._episode is None
        elif self._episode.record.verdict is None:
            ours_to_take = self._episode.lasted > SETTLED_AFTER
        if self._episode:
            report.episode, report.specimen = self._episode.record.started, self._captured()
        # Where no episode can be written, what the last check remembers has to do.
        if earlier and earlier.episode and report.episode in (None, earlier.episode):
            report.episode, report.own_specimen = earlier.episode, earlier.own_specimen
            report.specimen = report.specimen or earlier.specimen
        report.episode = report.episode or time.monotonic()
        if ours_to_take and not report.specimen:
            rings = self._job.rings if self._trusted else []
            acts.take_specimen(report, self._evidence, rings, self._specimen_dir(), self._request)
            self._tell_the_watchers()
        if report.verdict:
            report.verdict.specimen = report.specimen

    def _tell_the_watchers(self) -> None:
        episode = self._episode
        if episode and (self.report.specimen or not episode.record.verdict):
            episode.record.verdict = verdict = episode.record.verdict or self.report.verdict
            if verdict:
                verdict.specimen = self.report.specimen
            with self._writing():
                episode.save()

    def _specimen_dir(self) -> Path:
        jobs_own = Job(self._evidence).thresholds.specimen_dir if self._trusted else ""
        chosen = self._request.specimen_dir_chosen or not jobs_own
        return self._request.settings.specimen_dir if chosen else Path(jobs_own)

    def ask_gpus(self) -> None:
        """Only they can tell a long computation, which is a warning, from a rank that is stuck."""
        verdict = self.report.verdict
        if verdict and verdict.severity == "critical" and verdict.confidence != "proven" and not self._ended:
            self._evidence.gpus, trouble = gpus.sample(self._request.deadline)
            self._evidence.missing += [f"GPU samples: {trouble}"] if trouble else []
            acts.judge_as(self.report, analyze(self._evidence), self._evidence, self._request)

    def decide(self) -> None:
        report, request = self.report, self._request
        if not (request.probe or request.settings.action == "stop") or not report.alarm or self._ended:
            return
        if not Family(self._job).living():
            report.notes.append(
                f"Job {report.name} can't be stopped from here: it has its own pid namespace."
            )
            return
        decision = stop_rules.judge(self._job, self._episode, request.stop_after)
        report.would_stop = decision.stop
        if not decision.stop:
            report.notes.append(f"A stop is not due for job {report.name}: {decision.reason}.")
        elif request.settings.action == "stop":
            specimen = report.specimen if self._trusted else report.own_specimen
            acts.stop_job(self._job, decision, report, specimen, self._specimen_dir(), request)
