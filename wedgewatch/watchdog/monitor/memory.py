"""What one check leaves for the next. Its file is also the lock that keeps checks from piling up."""

import os
import time
import zlib
from pathlib import Path

import msgspec

from wedgewatch import debug
from wedgewatch.watchdog.agent import contact
from wedgewatch.watchdog.monitor.results import Outcome

FORGOTTEN_AFTER = 8 * 24 * 3600.0  # the note of a command line that is no longer used


class Busy(Exception):
    """An earlier check has not ended."""


class Memory:
    """On tmpfs, which never hangs, and is emptied when the monotonic clock starts again."""

    def __init__(self, folder: Path, scope: object, patience: float) -> None:
        """Checks of the same `scope` share it. Raises OSError if the folder is not this user's alone."""
        folder.mkdir(mode=0o700, exist_ok=True)
        info = folder.lstat()
        if info.st_uid != os.geteuid() or info.st_mode & 0o022:
            raise PermissionError(f"{folder} is not a folder that this user alone may write")
        self._path = folder / f"check-{zlib.crc32(ascii(scope).encode()):08x}.json"
        self.descriptor = self._lock(time.monotonic() + patience)
        self.earlier = Outcome()
        with debug.suppress(msgspec.DecodeError):
            self.earlier = msgspec.json.decode(self._path.read_bytes(), type=Outcome)

    def _lock(self, deadline: float) -> int:
        while True:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            is_locked = contact.lock_file(descriptor, deadline)
            if is_locked and os.fstat(descriptor).st_nlink:  # or else its last holder has just removed it
                return descriptor
            os.close(descriptor)
            if not is_locked:
                raise Busy

    def keep(self, outcome: Outcome) -> None:
        """And lets the next check in. A healthy host leaves no file."""
        kept = Outcome(
            [job for job in outcome.jobs if job.state != "ok" or job.trace or job.told], outcome.problems
        )
        try:
            if kept.jobs or kept.problems:
                self._path.write_bytes(msgspec.json.encode(kept))
            else:
                self._path.unlink()
        finally:
            os.close(self.descriptor)
        for path in self._path.parent.glob("check-*.json"):
            with debug.suppress(OSError):
                if time.time() - path.lstat().st_mtime > FORGOTTEN_AFTER:
                    path.unlink()
