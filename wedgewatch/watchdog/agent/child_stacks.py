"""Keeps the stacks of the children that an alarm's culprits wait for, so that its first line names them."""

import math
import time

from msgspec.structs import replace

from wedgewatch.collectors.instruments import children
from wedgewatch.collectors.jobs.run_folder import LiveJob
from wedgewatch.evidence.process import Evidence, Process
from wedgewatch.watchdog import judge
from wedgewatch.watchdog.background import Task
from wedgewatch.watchdog.judge import Look

LOOK_EVERY = 30.0  # seconds


class ChildStacks:
    def __init__(self) -> None:
        self.found: dict[str, list[Process]] = {}  # by the parent's id
        self.task: Task[dict[str, list[Process]]] | None = None
        self._looked_at = -math.inf

    def keep_fresh(self, job: LiveJob, look: Look) -> bool:
        """Returns whether the look can be judged. Only the first search is awaited; it has a deadline."""
        parents, rings = judge.waiting_for_children(look.evidence, look.verdict), list(job.rings)
        is_due = time.monotonic() - self._looked_at > LOOK_EVERY or not self.found.keys() >= set(parents)
        if parents and is_due and self.task is None:
            self.task = Task(lambda: children.of_each(parents, rings))
        return not parents or self._looked_at > -math.inf

    def collect(self) -> None:
        if self.task and self.task.done:
            self.found, self._looked_at, self.task = self.task.result or {}, time.monotonic(), None

    def add_to(self, evidence: Evidence) -> Evidence:
        processes = [replace(p, children=self.found.get(p.id) or p.children) for p in evidence.processes]
        return replace(evidence, processes=processes)
