"""A whole check: take the lock, look, send the news, and remember."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from wedgewatch.recorder.settings import default_run_dir
from wedgewatch.watchdog.monitor import news
from wedgewatch.watchdog.monitor.memory import Busy, Memory
from wedgewatch.watchdog.monitor.results import Outcome, Request
from wedgewatch.watchdog.monitor.survey import survey
from wedgewatch.watchdog.monitor.workers import Worker

NEWS_SHARE = 0.3  # of the time, kept for receivers and the textfile
LOCK_SHARE = 0.25  # of the time, spent waiting for an earlier check


@dataclass
class Round:
    outcome: Outcome
    changed: bool
    changes: list[news.Change] = field(default_factory=list)
    troubles: list[str] = field(default_factory=list)  # of the check itself; they leave its state alone


def run(request: Request, quiet: bool) -> Round:
    if request.probe:  # it neither waits for another check nor takes its news away
        return Round(survey(request, Outcome()), changed=True)
    settings, left = request.settings, request.deadline - time.monotonic()
    tells = bool(settings.notify_command or settings.webhook)
    # A look by hand must not use up the change that cron is about to mail.
    audience = (quiet, settings.notify_command, settings.webhook)
    scope = (request.whole_host, str(settings.run_dir), request.pids, request.metrics_urls, audience)
    memory, troubles = None, []
    try:
        memory = Memory(default_run_dir(), scope, LOCK_SHARE * left)
    except Busy:
        return Round(Outcome(problems=["anything, since an earlier check is still running"]), changed=False)
    except OSError as error:
        troubles.append(f"each check starts afresh, since none can leave a note for the next: {error}")
    earlier, held = (memory.earlier, [memory.descriptor]) if memory else (Outcome(), [])
    request = replace(request, notes_folder=default_run_dir() if memory else None)
    kept_back = NEWS_SHARE * left if tells or settings.metrics_file else 0.0
    outcome = survey(replace(request, deadline=request.deadline - kept_back), earlier, held)
    changes = news.follow(earlier, outcome)
    if settings.metrics_file:
        task = partial(news.write_textfile, outcome, settings)
        writer = Worker("--metrics-file", task, str, request.deadline, held)
    if tells:
        troubles += _send(changes, request, held)
    if settings.metrics_file:
        outcome.problems += filter(None, [*writer.results(), writer.problem])
    remembered = news.to_remember(earlier, outcome)
    try:
        if memory:
            memory.keep(remembered)
    except OSError as error:
        troubles.append(f"the next check will start afresh: {error}")
    return Round(outcome, bool(changes) or news.differs(earlier, remembered), changes, troubles)


def _send(changes: list[news.Change], request: Request, held: Sequence[int]) -> list[str]:
    """A job's notices go out in order, and no job's wait for another's."""
    by_job: dict[str, list[news.Change]] = {}
    for change in changes:
        by_job.setdefault(change.job.key, []).append(change)
    tasks = (partial(news.notify, own, request.settings, request.deadline) for own in by_job.values())
    workers = [Worker("a notification", task, str, request.deadline, held) for task in tasks]
    return [line for worker in workers for line in (*worker.results(), worker.problem) if line]
