"""Watches the jobs in a run folder, one tick at a time. It runs inside a job's processes and outside them."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from wedgewatch.analyzers import agreement
from wedgewatch.analyzers.analyze import conclude
from wedgewatch.analyzers.clock import work_is_left
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import SILENT_AFTER
from wedgewatch.collectors import run_folder
from wedgewatch.collectors.ring import RingFile
from wedgewatch.collectors.run_folder import LiveJob, RunFolder
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder import layout
from wedgewatch.watchdog.alarms import Alarms, say
from wedgewatch.watchdog.episodes import Episode
from wedgewatch.watchdog.lease import Lease
from wedgewatch.watchdog.pulse import AGREEMENTS_SAMPLED, Pulse

OPS_IN_A_LOOK = 32
SCAN_EVERY = 2.0
CLEAR_AFTER = 1.0  # seconds without a reason for the alarm
REVISE_AFTER = 2.0
ABANDONED_AFTER = 5.0  # a claim with no verdict by then is a dead watcher's
KEEP_HELPERS_FOR = 60.0  # beyond stall_after; their last progress still counts until then


@dataclass
class _Memory:
    pulse: Pulse = field(default_factory=Pulse)
    hold_until: float = 0.0
    paused: bool = False
    same_since: float = 0.0
    conclusion: object = None
    revised: bool = False
    disagreements: dict[object, int] = field(
        default_factory=dict
    )  # the latest step reported, or -1 while it lasts


class Watcher:
    def __init__(
        self,
        run_dir: Path,
        owns: Callable[[RingFile], bool],
        outside: bool,
        on_alarm: Callable[[Verdict], object] | None = None,
    ) -> None:
        self.on_alarm = on_alarm
        self.alarms = Alarms()
        self._folder = RunFolder(run_dir)
        self._owns = owns
        self._outside = outside
        self._lease = Lease(outside)
        self._jobs: list[LiveJob] = []
        self._memory: dict[Path, _Memory] = {}
        self._announced: set[float] = set()
        self._scanned_at = 0.0
        self._ticked_at = time.monotonic()
        self._swept = False

    def tick(self, urgent: bool = False) -> None:
        """`urgent` looks at once, leader or not: this process has failed an op and may be about to die."""
        now = time.monotonic()
        was_frozen = now - self._ticked_at > SILENT_AFTER
        if urgent or now - self._scanned_at >= SCAN_EVERY:
            self._scan()
        for job in self._jobs:
            memory = self._memory[job.rings[0].path]
            if was_frozen:  # the others may have been too, and need a moment to say so
                memory.hold_until = now + SILENT_AFTER
            try:
                if self._lease.take(job) or urgent:
                    self._lead(job, memory, urgent)
                self._announce(job)
            except (InputError, FileNotFoundError):
                self._scanned_at = 0.0  # a ring has been removed
        self.alarms.reap()
        self._ticked_at = time.monotonic()

    def _scan(self) -> None:
        jobs = self._folder.jobs()
        self._jobs = [job for job in jobs if any(map(self._owns, job.rings))]
        self._memory = {
            job.rings[0].path: self._memory.get(job.rings[0].path) or _Memory() for job in self._jobs
        }
        self._scanned_at = time.monotonic()
        if not self._swept:
            self._swept = True
            for job in jobs:
                if job not in self._jobs and all(map(run_folder.is_gone, job.rings)):
                    remove_if_spent(job)

    def _lead(self, job: LiveJob, memory: _Memory, urgent: bool) -> None:
        episode = Episode.of(job)
        if episode and episode.record.over:
            return remove_if_spent(job)
        for ring in job.rings:
            ring.refresh()
        if not (memory.pulse.is_due(job) or urgent or episode):
            return
        if time.monotonic() - self._scanned_at > layout.TICK / 2:
            self._scan()  # a process that has only just joined may hold the answer
            job = next((new for new in self._jobs if new.rings[0] is job.rings[0]), job)
        view = Job(job.look(OPS_IN_A_LOOK, max(memory.pulse.new_agreements(job), AGREEMENTS_SAMPLED)))
        over = all(member.gone for member in view.members)
        self._drop_old_helpers(job, view)
        finding, clocks = conclude(view)
        memory.pulse.looked(job, clocks)
        self._follow_episode(job, memory, episode, finding, view.paused, urgent)
        self._report_disagreements(job, view, memory)
        if over:
            self._end(job)

    def _follow_episode(
        self,
        job: LiveJob,
        memory: _Memory,
        episode: Episode | None,
        finding: Finding,
        paused: bool,
        urgent: bool,
    ) -> None:
        now = time.monotonic()
        if memory.paused and not paused:
            memory.hold_until = now + SILENT_AFTER
        memory.paused = paused
        conclusion = finding.alarm and (finding.verdict, {member.id for member in finding.culprits})
        if conclusion != memory.conclusion:
            memory.conclusion, memory.same_since, memory.revised = conclusion, now, False
        steady_for = now - memory.same_since
        if episode is None:
            if finding.alarm and (urgent or now >= memory.hold_until):
                memory.revised = self.alarms.start(job) is not None
        elif episode.record.verdict is None:
            if episode.lasted > ABANDONED_AFTER:
                episode.close()
        elif not finding.alarm:
            if (
                steady_for >= CLEAR_AFTER
                and not paused
                and finding.verdict in ("healthy", "idle", "inconclusive")
                and not self._is_ending(job)
            ):
                self.alarms.clear(job, episode)
        elif steady_for >= REVISE_AFTER and not memory.revised:
            memory.revised = True
            self.alarms.revise(job, episode)

    @staticmethod
    def _is_ending(job: LiveJob) -> bool:
        """A job that is being shut down has not recovered."""
        ranks = [ring for ring in job.rings if run_folder.is_member(ring)] or job.rings
        closed_at = max(ring.time_of(layout.CLOSING_AT) for ring in job.rings)
        return all(map(run_folder.is_gone, ranks)) or (closed_at > 0 and time.monotonic() - closed_at < 60)

    def _report_disagreements(self, job: LiveJob, view: Job, memory: _Memory) -> None:
        def news(runs: list[agreement.Disagreement]) -> list[agreement.Disagreement]:
            latest = {(run.name, run.scope): run for run in sorted(runs, key=lambda run: run.first.step)}
            return [
                run
                for key, run in latest.items()
                if memory.disagreements.get(key) != (run.ended.step if run.ended else -1)
            ]

        sampled = agreement.disagreements(view)
        lasting = {key for key, step in memory.disagreements.items() if step == -1}
        if news(sampled) or lasting - {(run.name, run.scope) for run in sampled}:
            # The sample shows that something has changed, and the whole table shows when.
            everything = agreement.disagreements(Job(job.look(tail=0)))
            memory.disagreements = {
                key: step
                for key, step in memory.disagreements.items()
                if step != -1 or any(key == (run.name, run.scope) for run in everything)
            }
            for run in news(everything):
                memory.disagreements[run.name, run.scope] = run.ended.step if run.ended else -1
                say(logging.WARNING, f"job {job.name}: {run.describe()}")

    def _drop_old_helpers(self, job: LiveJob, view: Job) -> None:
        """Or a job that starts a worker for each task would fill the tmpfs."""
        limit = view.thresholds.stall_after + KEEP_HELPERS_FOR
        spent = {
            member.id
            for member in view.members
            if member.gone and not member.needed and member.silence > limit
        }
        for ring in job.rings[1:]:
            if ring.id in spent and run_folder.is_gone(ring):
                run_folder.remove_ring(ring)

    def _announce(self, job: LiveJob) -> None:
        episode = Episode.of(job) if self.on_alarm else None
        if (
            self.on_alarm
            and episode
            and episode.record.verdict
            and episode.record.started not in self._announced
        ):
            self._announced.add(episode.record.started)
            self.on_alarm(episode.record.verdict)

    def _end(self, job: LiveJob) -> None:
        episode = Episode.of(job)
        if episode and episode.record.verdict:
            self._announce(job)
            self.alarms.end_with_job(job, episode)
        remove_if_spent(job)

    def finish(self) -> None:
        """A last look by a watcher that is about to exit. The last one of a job tidies up."""
        self._scan()
        if any(
            ring.words[layout.FAILED_AT] or run_folder.is_gone(ring)
            for job in self._jobs
            for ring in job.rings
        ):
            self.tick(urgent=True)
            self._scan()
        for job in self._jobs:
            ended = all(ring.words[layout.EXIT_AT] or run_folder.is_gone(ring) for ring in job.rings)
            if ended and (self._outside or not any(ring.status.launcher for ring in job.rings)):
                self._end(job)

    def has_open_episode(self) -> bool:
        return any(Episode.of(job) for job in self._jobs)


def remove_if_spent(job: LiveJob) -> None:
    """For a job that has ended. Its rings stay if they may hold a wedge that nobody has captured."""
    episode = Episode.of(job)
    if episode is not None:
        spent = episode.record.verdict is not None and episode.record.verdict.specimen is not None
    else:
        view = Job(job.look(OPS_IN_A_LOOK, 0))
        spent = not work_is_left(view) and conclude(view)[0].alarm is None
    if spent:
        job.remove()
