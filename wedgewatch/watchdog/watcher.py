"""Watches the jobs in a run folder, one tick at a time. It runs inside a job's processes and outside them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from wedgewatch.analyzers.analyze import conclude
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import SILENT_AFTER
from wedgewatch.collectors import run_folder
from wedgewatch.collectors.ring import RingFile
from wedgewatch.collectors.run_folder import LiveJob, RunFolder
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder import layout
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import policy, stop, stop_rules
from wedgewatch.watchdog.alarms import Alarms
from wedgewatch.watchdog.course import Course
from wedgewatch.watchdog.disagreements import Disagreements
from wedgewatch.watchdog.duties import Duties
from wedgewatch.watchdog.episodes import Episode
from wedgewatch.watchdog.helpers import Helpers
from wedgewatch.watchdog.lease import Lease
from wedgewatch.watchdog.leftovers import remove_if_spent
from wedgewatch.watchdog.pulse import AGREEMENTS_SAMPLED, Pulse

OPS_IN_A_LOOK = 32
SCAN_EVERY = 2.0
KEEP_HELPERS_FOR = 60.0  # beyond stall_after; their last progress still counts until then


@dataclass
class _Memory:
    course: Course
    pulse: Pulse = field(default_factory=Pulse)
    disagreements: Disagreements = field(default_factory=Disagreements)


class Watcher:
    def __init__(
        self,
        settings: Settings,
        owns: Callable[[RingFile], bool],
        outside: bool,
        on_alarm: Callable[[Verdict], object] | None = None,
        launcher: str = "",
        reserve: bool = False,
    ) -> None:
        self.settings = settings  # this watcher's own; what a job has asked for is in its rings
        self.on_alarm = on_alarm
        self.helpers = Helpers(launcher)
        self.alarms = Alarms(self.helpers)
        self.saw_alarm = False
        self.ended_wedged = False  # a job ended by itself, in a wedge that it would have been stopped for
        self._duties = Duties(self.helpers)
        self._folder = RunFolder(settings.run_dir)
        self._owns = owns
        self._outside = outside
        self._lease = Lease(outside, reserve)
        self._jobs: list[LiveJob] = []
        self._memory: dict[Path, _Memory] = {}
        self._announced: set[float] = set()
        self._scanned_at = 0.0
        self._ticked_at = time.monotonic()
        self._swept = False

    def tick(self, urgent: bool = False) -> None:
        """`urgent` looks at once, leader or not: this process has failed an op and may be about to die."""
        try:
            self._tick(urgent, was_frozen=time.monotonic() - self._ticked_at > SILENT_AFTER)
        finally:  # a tick that fails is no freeze
            self._ticked_at = time.monotonic()

    def _tick(self, urgent: bool, was_frozen: bool) -> None:
        if urgent or time.monotonic() - self._scanned_at >= SCAN_EVERY:
            self._scan()
        for job in self._jobs:
            memory = self._memory[job.rings[0].path]
            if was_frozen:
                memory.course.thawed()
            try:
                if self._lease.take(job) or urgent:
                    self._lead(job, memory, urgent)
                    self._duties.export_metrics(job)
                self._announce(job)
            except (InputError, FileNotFoundError):
                self._scanned_at = 0.0  # a ring has been removed

    def _scan(self) -> None:
        jobs = self._folder.jobs()
        self._jobs = [job for job in jobs if any(map(self._owns, job.rings))]
        self._memory = {
            job.rings[0].path: self._memory.get(job.rings[0].path) or _Memory(Course(self.alarms))
            for job in self._jobs
        }
        self._scanned_at = time.monotonic()
        self._duties.report_to_other_hosts(self._jobs, self.settings, self._outside)
        if not self._swept:
            self._swept = True
            for job in jobs:
                if job not in self._jobs and all(map(run_folder.is_gone, job.rings)):
                    remove_if_spent(job)
        else:
            self._duties.bound_leftovers(jobs, self.settings)

    def _lead(self, job: LiveJob, memory: _Memory, urgent: bool) -> None:
        episode = Episode.of(job)
        if episode and episode.record.over:
            remove_if_spent(job)
            return
        self.saw_alarm |= episode is not None
        if stop.is_stopping(job):  # the deaths that follow are no news
            if all(map(run_folder.is_gone, job.rings)):
                self._end(job)
            return
        for ring in job.rings:
            ring.refresh()
        if not (memory.pulse.is_due(job) or urgent or episode):
            return
        if time.monotonic() - self._scanned_at > layout.TICK / 2:
            self._scan()  # a process that has only just joined may hold the answer
            job = next((new for new in self._jobs if new.rings[0] is job.rings[0]), job)
        view = Job(job.look(OPS_IN_A_LOOK, max(memory.pulse.new_agreements(job), AGREEMENTS_SAMPLED)))
        over = all(member.gone for member in view.own)
        self._drop_old_helpers(job, view)
        finding, clocks = conclude(view)
        memory.pulse.looked(job, clocks)
        memory.course.follow(job, episode, view, finding, urgent or over)
        told_to_stop = view.evidence.elsewhere and view.evidence.elsewhere.stopping
        if (finding.alarm or told_to_stop) and policy.limits_of(view).action == "stop":
            self._duties.stop_when_due(Episode.of(job))
        memory.disagreements.report(job, view)
        if over:
            self._end(job)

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
        has_news = self.settings.notify_command or self.settings.webhook
        episode = Episode.of(job) if self.on_alarm or has_news else None
        if episode is None or episode.record.verdict is None:
            return
        if has_news:
            self._duties.send_news(episode, self.settings)
        if self.on_alarm and episode.record.started not in self._announced:
            self._announced.add(episode.record.started)
            self.on_alarm(episode.record.verdict)

    def _end(self, job: LiveJob) -> None:
        episode = Episode.of(job)
        if episode and (verdict := episode.record.verdict):
            self.saw_alarm = True
            self._announce(job)
            if not stop.is_stopping(job):
                self.alarms.end_with_job(job, episode)
                evidence = job.look(0, 0)
                asked = policy.settings_of(Job(evidence))
                due = stop_rules.is_final(verdict) or bool(evidence.elsewhere and evidence.elsewhere.stopping)
                self.ended_wedged |= asked.action == "stop" and not asked.dry_run and due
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

    def call_stand_in(self, ring: Path) -> None:
        """This process has failed an op, and may be killed before it can look."""
        if not self._jobs:
            self._scan()
        for job in self._jobs:
            if not any(other.status.launcher for other in job.rings):
                self._duties.call_stand_in(job, ring, self.settings)

    def awaits_other_hosts(self) -> bool:
        """A job has ended here, and its reporter may yet learn why."""
        return any(run_folder.has_ended(job) and job.has_reporter for job in self._jobs)

    def has_open_episode(self) -> bool:
        return any(Episode.of(job) for job in self._jobs)
