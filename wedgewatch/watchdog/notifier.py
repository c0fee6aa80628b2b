"""The helper that sends the news of one episode: its start, and its end, which the job may not see."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from wedgewatch.collectors import specimen
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder import layout
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import capture, helpers, notify, stop
from wedgewatch.watchdog.episodes import settle, specimen_of
from wedgewatch.watchdog.following import Case, Follower, has_ended
from wedgewatch.watchdog.notify import Event, Notice

# Only the slow instruments tell a long computation from a wedge, which decides whether to wake somebody.
AWAIT_INSTRUMENTS_FOR = 8.0


@dataclass
class Request:
    case: Case
    verdict: Verdict
    settings: Settings


def main(data: bytes) -> bool:
    request = helpers.decode(data, Request)
    follower, latest = Follower(request.case), request.verdict

    def send(event: Event, verdict: Verdict) -> None:
        for failure in notify.send(
            Notice(event, verdict, time.monotonic() - request.case.started), request.settings
        ):
            helpers.tell(f"the news of job {verdict.job} did not get out: {failure}")

    with contextlib.suppress(OSError):
        os.chdir(helpers.JOB_FOLDER)
    if folder := specimen_of(latest):
        specimen.await_completion(folder, AWAIT_INSTRUMENTS_FOR)
    told = settle(latest) or latest
    send("alarm", told)
    stopping = recovered = False
    while job := follower.job():
        stopping, ended, episode = stop.is_stopping(job), has_ended(job), follower.episode(job)
        if ended or episode is None or episode.record.over:
            recovered = episode is None and not ended
            break
        if episode.record.verdict and episode.record.verdict != latest:
            latest = episode.record.verdict
            if (told.severity, latest.severity) == ("warning", "critical"):
                send("alarm", latest)
            told = latest
        time.sleep(layout.TICK)
    send("stopped" if stopping or _logs_a_stop(told) else "recovered" if recovered else "ended", told)
    return True


def _logs_a_stop(verdict: Verdict) -> bool:
    """The rings of a stopped job may be gone before the next look."""
    with contextlib.suppress(OSError):
        if verdict.specimen:
            return Path(verdict.specimen, capture.STOP_LOG).read_bytes().split()[1:2] == [
                stop.STOPPING.encode()
            ]
    return False
