"""Picks the one watcher that reads a job's rings. No lock is held, so a stopped leader blocks nobody."""

import contextlib
import os
import struct
import time

from wedgewatch.collectors.run_folder import LiveJob
from wedgewatch.recorder import layout

LAPSES_AFTER = 3 * layout.TICK
_HOLDER = struct.Struct("<8sd")


class Lease:
    def __init__(self, outside: bool, reserve: bool = False) -> None:
        self._token = os.urandom(8)
        self._outside = outside  # it costs the job nothing, so it always leads
        self._reserve = reserve  # it leads only for as long as nobody else would

    def take(self, job: LiveJob) -> bool:
        """FileNotFoundError if the job's rings have been removed."""
        path = job.rings[0].path.with_suffix(".lead")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            if not job.rings[0].path.exists():
                path.unlink()  # or it would stay for ever
                raise FileNotFoundError(job.rings[0].path)
            holder, renewed = _HOLDER.unpack(os.pread(descriptor, _HOLDER.size, 0).ljust(_HOLDER.size, b"\0"))
            now = time.monotonic()
            leads = self._outside or holder == self._token or not 0 <= now - renewed < LAPSES_AFTER
            if leads and not self._reserve:
                with contextlib.suppress(OSError):  # on a full tmpfs all lead, and the claim picks one
                    os.pwrite(descriptor, _HOLDER.pack(self._token, now), 0)
            return leads
        finally:
            os.close(descriptor)
