"""Samples a job's signs of work on a thread, for as long as one of its clocks may need them."""

import math
import threading
import time
from pathlib import Path

from wedgewatch import debug
from wedgewatch.collectors.instruments import gpu_samples
from wedgewatch.collectors.jobs import work_file
from wedgewatch.collectors.jobs.run_folder import LiveJob
from wedgewatch.collectors.work.file_locks import Found
from wedgewatch.collectors.work.sampler import Sampler
from wedgewatch.evidence.process import Evidence
from wedgewatch.watchdog import judge, policy
from wedgewatch.watchdog.background import Task
from wedgewatch.watchdog.judge import Look

# All in seconds.
SHORTEST_PERIOD, LONGEST_PERIOD = 0.25, 1.0
GPUS_EVERY = 4.0
LOCKS_EVERY = 2.0  # at the least often; finding a holder may read all of /proc
FIRST_SAMPLE_WITHIN = 2.0
MOST_CPU = 0.05  # of a core; the period grows for a job with very many threads


class Sampling:
    def __init__(self) -> None:
        self._rounds: _Rounds | None = None

    def keep(self, job: LiveJob, look: Look) -> None:
        """Starts, goes on or ends, as the look asks."""
        wanted = [clock for clock in look.clocks if clock.needs_signs]
        if self._rounds and (not wanted or self._rounds.anchor != job.anchor.path):
            self.halt()
        if wanted:
            working = {process.id for process in judge.workers(look.evidence) if not judge.is_gone(process)}
            rings = [ring.path for ring in job.rings if ring.id in working]
            self._rounds = self._rounds or _Rounds(job, rings)
            self._rounds.rings = rings
            self._rounds.with_gpus = not all(clock.has_requests for clock in wanted)

    def is_starting(self, look: Look) -> bool:
        """Whether the look came too soon for the first sample, which is due at any moment."""
        rounds = self._rounds
        if rounds is None or look.at - rounds.began_at > FIRST_SAMPLE_WITHIN:
            return False
        return rounds.with_gpus and not any(p.work for p in look.evidence.processes if p.news_age is None)

    def halt(self) -> None:
        if self._rounds:
            self._rounds.halt()
        self._rounds = None


class _Rounds:
    def __init__(self, job: LiveJob, rings: list[Path]) -> None:
        self.anchor, self._owner, self.rings = job.anchor.path, job.owner, rings
        self.began_at, self.with_gpus = time.monotonic(), False
        self._period = min(max(policy.shortest_stall(job) / 10, SHORTEST_PERIOD), LONGEST_PERIOD)
        self._sampler = Sampler()
        self._halted, self._writing = threading.Event(), threading.Lock()
        self._locks: Task[dict[Path, Found | None]] | None = None
        self._gpus: Task[list[str]] | None = None
        self._locks_at = self._gpus_at = -math.inf
        Task(self._run)

    def halt(self) -> None:
        with self._writing:
            self._halted.set()
            work_file.remove(self.anchor)

    def _run(self) -> None:
        while not self._halted.is_set():
            began = time.thread_time()
            with debug.suppress(OSError):  # a full tmpfs lets the file go stale, and its readers know that
                work = self._sampler.sample(self.rings)
                with self._writing:
                    if not self._halted.is_set() and self.anchor.exists():
                        work_file.write(self.anchor, self._owner, work)
            self._ask()
            rest = max(self._period, (time.thread_time() - began) / MOST_CPU)
            self._halted.wait(min(rest, work_file.STALE_AFTER / 3))
            self._collect()

    def _ask(self) -> None:
        """Each of these may hang, and then only its own signs are missing."""
        now, evidence = time.monotonic(), Evidence(self._sampler.processes)
        if self._locks is None and now - self._locks_at >= min(LOCKS_EVERY, 2 * self._period):
            self._locks, self._locks_at = Task(self._sampler.find_locks), now
        has_gpus = self.with_gpus and any(process.gpu_uuids for process in evidence.processes)
        if has_gpus and self._gpus is None and now - self._gpus_at >= GPUS_EVERY:
            self._gpus = Task(
                lambda: judge.on_computing_gpus(evidence.processes, gpu_samples.sample_for(evidence))
            )
            self._gpus_at = now

    def _collect(self) -> None:
        if self._locks and self._locks.done:
            self._sampler.add_locks(self._locks.result or {}, self._locks_at)
            self._locks = None
        if self._gpus and self._gpus.done:
            self._sampler.add_gpu_signs(self._gpus.result or [], time.monotonic())
            self._gpus = None
