"""Logs when the ranks begin to disagree on a value, and when they stop."""

import logging

from wedgewatch.analyzers import agreement
from wedgewatch.analyzers.job import Job
from wedgewatch.collectors.run_folder import LiveJob
from wedgewatch.watchdog.alarms import say


class Disagreements:
    def __init__(self) -> None:
        self._reported: dict[object, int] = {}  # the latest step reported, or -1 while it lasts

    def report(self, job: LiveJob, view: Job) -> None:
        def news(runs: list[agreement.Disagreement]) -> list[agreement.Disagreement]:
            latest = {(run.name, run.scope): run for run in sorted(runs, key=lambda run: run.first.step)}
            return [
                run
                for key, run in latest.items()
                if self._reported.get(key) != (run.ended.step if run.ended else -1)
            ]

        sampled = agreement.disagreements(view)
        lasting = {key for key, step in self._reported.items() if step == -1}
        if news(sampled) or lasting - {(run.name, run.scope) for run in sampled}:
            # The sample shows that something has changed, and the whole table shows when.
            everything = agreement.disagreements(Job(job.look(tail=0)))
            self._reported = {
                key: step
                for key, step in self._reported.items()
                if step != -1 or any(key == (run.name, run.scope) for run in everything)
            }
            for run in news(everything):
                self._reported[run.name, run.scope] = run.ended.step if run.ended else -1
                say(logging.WARNING, f"job {job.name}: {run.describe()}")
