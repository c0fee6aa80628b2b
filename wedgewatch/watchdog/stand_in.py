"""The helper that watches for a few seconds after an op has failed, in a job that no `run` watches.

A launcher ends the other ranks within a tenth of a second of a death, and their watchers with them.
"""

import time
from pathlib import Path

from wedgewatch.recorder import layout
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import helpers
from wedgewatch.watchdog.watcher import Watcher

HEAD_START = 0.5  # for a rank that survives, which logs through the program's own `logging`
WATCH_FOR = 5.0


def main(request: bytes) -> None:
    duty, ring, failed_at, settings = helpers.decode(request, tuple[Path, Path, float, Settings])
    watcher = Watcher(settings, lambda other: other.path == ring, outside=True)
    try:
        time.sleep(max(failed_at + HEAD_START - time.monotonic(), 0.0))
        deadline = time.monotonic() + WATCH_FOR
        while ring.exists() and time.monotonic() < deadline:
            watcher.tick(urgent=True)
            time.sleep(layout.TICK / 2)
    finally:
        duty.unlink(missing_ok=True)
