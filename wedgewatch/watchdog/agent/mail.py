"""Has the job's own processes log the agent's lines, through their `logging`, and call their `on_alarm`."""

import logging
import time
from pathlib import Path

import msgspec

from wedgewatch import debug
from wedgewatch.collectors.jobs import run_folder, side_files
from wedgewatch.collectors.jobs.run_folder import LiveJob
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.evidence.text import printable
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder import layout
from wedgewatch.watchdog import background
from wedgewatch.watchdog.agent import claim, contact

COLLECTED_WITHIN = 2.0  # seconds; after that, the agent prints the line itself
log = logging.getLogger("wedgewatch")


def log_here(text: str, level: int = logging.WARNING) -> None:
    background.Task(lambda: log.log(level, "wedgewatch: %s", printable(text))).wait(background.STUCK_AFTER)


class Mail:
    def __init__(self, logs_here: bool) -> None:
        """`logs_here` is for an agent whose own `logging` is the one that the user reads."""
        self._logs_here = logs_here
        self._lines: list[tuple[Path, RingFile, str, float]] = []  # that have yet to be collected
        self._calls: dict[str, list[Path]] = {}  # by replica

    @property
    def is_pending(self) -> bool:
        return bool(self._lines)

    def say(self, job: LiveJob, text: str, level: int = logging.WARNING) -> None:
        if self._logs_here:
            return log_here(text, level)
        ring = self._lines[-1][1] if self._lines else next(filter(_is_responsive, job.rings), None)
        if ring and (path := _post(ring, {"level": level, "text": printable(text)})):
            self._lines.append((path, ring, text, time.monotonic() + COLLECTED_WITHIN))
        else:
            self.take_back(everything=True)
            background.tell(text)

    def take_back(self, everything: bool = False) -> None:
        """Prints the lines that their process has not collected in time."""
        while self._lines:
            path, ring, text, deadline = self._lines[0]
            if path.exists():
                if not (everything or time.monotonic() > deadline or run_folder.is_gone(ring)):
                    return
                with debug.suppress(OSError):
                    path.unlink()
                    background.tell(text)
            del self._lines[0]

    def call_on_alarm(self, job: LiveJob, replica: str, verdict: Verdict) -> None:
        self.cancel_calls(replica)
        rings = [ring for ring in job.rings if ring.status.on_alarm and not run_folder.is_gone(ring)]
        self._calls[replica] = [path for ring in rings if (path := _post(ring, {"verdict": verdict}))]

    def cancel_calls(self, replica: str) -> None:
        """A process that was frozen all through an episode doesn't hear of it afterwards."""
        for path in self._calls.pop(replica, ()):
            path.unlink(missing_ok=True)


def _is_responsive(ring: RingFile) -> bool:
    beats = time.monotonic() - ring.time_of(layout.HEARTBEAT) < 3 * layout.TICK
    return beats and not ring.removed and not run_folder.is_gone(ring)


def _post(ring: RingFile, letter: dict[str, object]) -> Path | None:
    number = time.monotonic_ns()
    path = ring.path.with_suffix(f"{contact.MAIL_SUFFIX}{number:020}")
    with debug.suppress(OSError):
        side_files.write(path, msgspec.json.encode(letter), ring.owner)
        claim.mark([ring], layout.MAIL, number)
        return path
    return None
