"""The agent's loop: find its jobs in the run folder, and keep a watch over each."""

import math
import os
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from wedgewatch import debug
from wedgewatch.collectors.jobs import processes, run_folder
from wedgewatch.collectors.jobs.run_folder import LiveJob, RunFolder
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.evidence.base import InputError
from wedgewatch.recorder import layout
from wedgewatch.watchdog import background, policy, sight, state_file
from wedgewatch.watchdog.agent import contact, mail
from wedgewatch.watchdog.agent.events import Events
from wedgewatch.watchdog.agent.listener import JobHealth
from wedgewatch.watchdog.agent.listening import Listeners
from wedgewatch.watchdog.agent.watch import Setup, Watch
from wedgewatch.watchdog.background import Task
from wedgewatch.watchdog.specimens import leftovers
from wedgewatch.watchdog.stopping import stop

# All in seconds.
BUSY_TICK = 0.1  # while a specimen, news or a stop is under way
FROZEN_AFTER = 2.0  # by which a tick comes late
DEATHS_SETTLE_IN = 0.2  # a signal to a whole job reaches its processes one after another
SWEEP_EVERY = 2.0
FAULTS_BORNE = 5


class Agent:
    def __init__(self, run_dir: Path, owns: Callable[[RingFile], bool], setup: Setup | None = None) -> None:
        """It watches each job that has a ring which it `owns`, and follows that job from then on."""
        self.watches: list[Watch] = []
        self.stopped_at: float | None = None  # when `stop` was first seen to end one of its jobs
        self.stop_was_due = False
        self.spares_launcher = False  # one of its jobs has asked for stop_scope=ranks
        self._latest_ranks = (0.0, False)  # when they started, and whether `stop` has ended them
        self._owns, self._setup = owns, setup or Setup()
        self._folder = RunFolder(run_dir, keep_open=not self._setup.inside_the_job)
        self._events = Events(may_hold_descriptors=not self._setup.inside_the_job)
        self._listeners = Listeners(self._say)
        self._jobs: list[LiveJob] = []
        self._winding_up: list[Watch] = []  # whose rings have vanished
        self._done_with: set[Path] = set()  # the rings of jobs that are over, and stay as evidence
        self._listing: object = None
        self._casualties: set[tuple[Path, int]] = set()
        self._rested_at, self._rest = time.monotonic(), 0.0
        self._sweep: Task[list[str]] | None = None
        self._swept: object = None
        self._swept_at = -math.inf
        self._faults = 0

    @property
    def stopped_latest_ranks(self) -> bool:
        return self._latest_ranks[1]

    @property
    def is_busy(self) -> bool:
        sweeps = self._sweep is not None and not self._sweep.done
        return sweeps or bool(self._winding_up) or any(watch.is_busy for watch in self.watches)

    def run(self, goes_on: Callable[[], bool]) -> None:
        try:
            while goes_on():
                ticks = (
                    watch.pacer.tick(watch.job) if watch.leads else 2 * layout.TICK for watch in self.watches
                )
                self._rest = BUSY_TICK if self.is_busy else min(ticks, default=2 * layout.TICK)
                woken = self._events.wait(self._rest)
                self.tick(woken)
        finally:
            self.close()

    def wake(self) -> None:
        self._events.wake()

    def close(self) -> None:
        for watch in self.watches:
            watch.release()
        self._listeners.close()
        self._events.close()

    def tick(self, urgent: bool = True) -> None:
        """An `urgent` tick looks at every job. No fault ends the agent, and one that lasts is logged."""
        try:
            self._tick(urgent)
            if self._faults >= FAULTS_BORNE:
                self._say("the agent watches again.")
            self._faults = 0
        except Exception as error:
            debug.log("a tick failed: %s", traceback.format_exc())
            self._faults, self._listing = self._faults + 1, None
            if self._faults == FAULTS_BORNE:
                self._say(f"the agent can't watch, and the job runs on: {error!r}")
        self._rested_at = time.monotonic()

    def _say(self, text: str) -> None:
        mail.log_here(text) if self._setup.logs_here else background.tell(text)

    def _tick(self, urgent: bool) -> None:
        began_ns = time.monotonic_ns()
        if time.monotonic() - self._rested_at > self._rest + FROZEN_AFTER:
            for watch in self.watches:
                watch.thawed()
        rescans = self._refresh() or urgent
        due = [watch for watch in self.watches if urgent or watch.is_due]
        if rescans or due:
            self._scan()  # a process that has only just joined may hold the answer
        if self._has_new_casualties():
            deadline = time.monotonic() + DEATHS_SETTLE_IN
            while (left := deadline - time.monotonic()) > 0:
                self._events.wait(left)
            began_ns = time.monotonic_ns()
            self._scan()
            self._has_new_casualties()
            urgent = True
        for watch in self.watches:
            if not (rescans or due):
                watch.claim()
            looks = urgent or watch in due or (rescans and watch.is_due)
            watch.tick(began_ns, looks, [job for job in self._jobs if job is not watch.job])
            self.stop_was_due |= watch.stop_was_due
            if watch.finished:
                watch.release()
                self._done_with |= {ring.path for ring in watch.job.rings if sight.has_left(ring)}
                self._listing = None
        for watch in self._winding_up:
            watch.wind_up(self._jobs)
            self.stop_was_due |= watch.stop_was_due
        self._winding_up = [watch for watch in self._winding_up if not watch.finished]
        self._publish_health()
        self._bound_leftovers()
        if self._listing is None and any(watch.finished for watch in self.watches):
            self._scan()

    def _publish_health(self) -> None:
        """`run` listens from its start, so that a probe passes before the job has a ring."""
        by_address: dict[str, list[JobHealth]] = {self._setup.listen: []} if self._setup.listen else {}
        for watch in self.watches:
            addresses = policy.addresses(watch.job) if watch.leads else set()
            watch.is_unheard = bool(addresses & self._listeners.failing)
            for address in addresses:
                by_address.setdefault(address, []).extend(filter(None, [watch.health]))
        self._listeners.publish(by_address, len(self._folder.problems))

    def _refresh(self) -> bool:
        """Reads the first page of each ring. Returns whether the folder needs a scan."""
        try:
            listing: object = os.stat(self._folder.path).st_mtime_ns
        except OSError:
            listing = "no folder"
        changed, self._listing = listing != self._listing, listing
        for watch in self.watches:
            for ring in watch.job.rings:
                try:
                    ring.refresh()
                    changed |= processes.runs_another_program(ring)
                except InputError:
                    changed = True
            if stop.is_stopping(watch.job):
                self.stopped_at = self.stopped_at or time.monotonic()
            if any(map(run_folder.is_essential, watch.job.rings)):
                ranks = (stop.ranks_started_at(watch.job), stop.is_stopping(watch.job))
                self._latest_ranks = max(self._latest_ranks, ranks)
            self.spares_launcher |= any(r.status.thresholds.stop_scope == "ranks" for r in watch.job.rings)
        return changed

    def _has_new_casualties(self) -> bool:
        """Whether, since the last tick, an op has failed or a needed process has been killed."""
        rings = [ring for watch in self.watches if watch.leads for ring in watch.job.rings]
        found = {
            (ring.path, -1)
            for ring in rings
            if ring.has_writer is False and run_folder.is_essential(ring) and not ring.words[layout.EXIT_AT]
        }
        found |= {(ring.path, 1) for ring in rings if ring.words[layout.FAILED_AT]}
        fresh, self._casualties = found - self._casualties, found
        return bool(fresh)

    def _scan(self) -> None:
        self._jobs = self._folder.jobs()
        for ring in self._folder.outdated:
            if ring.owner == os.geteuid():
                run_folder.remove_ring(ring)
        self._done_with &= {ring.path for job in self._jobs for ring in job.rings}
        followed = {ring.path for watch in self.watches for ring in watch.job.rings}
        mine = [job for job in self._jobs if any(r.path in followed or self._owns(r) for r in job.rings)]
        names = {job.name for job in mine}
        mine += [job for job in self._jobs if job not in mine and job.name in names and _was_cut_short(job)]
        earlier, self.watches = [watch for watch in self.watches if not watch.finished], []
        present = {ring.path.stem for job in self._jobs for ring in job.rings}
        for watch in earlier:
            if watch.path.stem not in present:
                # Its state moves to another ring, but not from the ranks to a launcher that outlives them.
                peers = list(filter(run_folder.is_essential, watch.job.rings)) or watch.job.rings
                if left := [ring for ring in peers if ring.path.stem in present]:
                    watch.path = left[0].path.with_suffix(state_file.SUFFIX)
        for job in mine:
            if all(ring.path in self._done_with for ring in job.rings):
                continue
            # Jobs merge when their ranks meet, and split when a launcher replaces its ranks.
            stems = {ring.path.stem for ring in job.rings}
            heirs = [watch for watch in earlier if watch.path.stem in stems]
            is_known = job.rings[0].path in followed
            heir = max(heirs, key=lambda each: len(each.state.open), default=None)
            watch = heir or Watch(job, self._setup, self._events, is_known)
            watch.job, job.deaths = job, self._events.deaths
            self.watches.append(watch)
        for watch in earlier:
            if watch not in self.watches:
                if watch.leads and watch.path.stem not in present:
                    watch.lose_rings()
                    self._winding_up.append(watch)
                else:
                    watch.release()
                if watch.job.anchor.removed and watch.path.stem == watch.job.anchor.path.stem:
                    run_folder.remove_ring(watch.job.anchor)  # what was written beside it meanwhile
        for watch in self.watches:
            watch.claim()
        self._events.follow(self._folder.path, [ring for watch in self.watches for ring in watch.job.rings])

    def _bound_leftovers(self) -> None:
        if self._sweep and self._sweep.done:
            for problem in (self._sweep.result or [])[:1]:
                self._say(problem)
            self._sweep = None
        leading = [watch.job for watch in self.watches if watch.leads]
        if leading and not self._sweep and time.monotonic() - self._swept_at > SWEEP_EVERY:
            ended = [job.rings[0].path for job in self._jobs if job not in leading and job.is_gone]
            if (ended, self._folder.problems) != self._swept:
                self._swept, self._swept_at = (ended, self._folder.problems), time.monotonic()
                settings = policy.settings_of(leading[0])
                self._sweep = Task(lambda: leftovers.sweep_folder(settings))


def _was_cut_short(job: LiveJob) -> bool:
    """Whether an earlier run left something untold, as when its agent ended with its container."""
    if job.owner != os.geteuid() or not job.is_gone or contact.has_agent(job.rings[0].path):
        return False
    state = state_file.read(state_file.find(job))
    return bool(state.open or state.to_announce or state.to_send)
