"""Sees each local process go at the moment that it does. A launcher ends the rest within 0.1 s."""

import contextlib
import os
import select
import threading
import time

from wedgewatch.collectors import processes
from wedgewatch.collectors.host_news import Death
from wedgewatch.collectors.ring import RingFile
from wedgewatch.collectors.ring_status import RingStatus


class Deathwatch:
    def __init__(self) -> None:
        self.deaths: dict[str, Death] = {}
        self.noticed = threading.Event()
        self._watched: set[str] = set()

    def watch(self, rings: list[RingFile]) -> None:
        for ring in rings:
            if ring.id not in self._watched and processes.is_local(ring.status):
                self._watched.add(ring.id)
                threading.Thread(target=self._await, args=(ring.id, ring.status), daemon=True).start()

    def _await(self, name: str, ring: RingStatus) -> None:
        # Without pidfds, as before Linux 5.3, the heartbeats alone give the order of deaths.
        with contextlib.suppress(OSError, AttributeError):
            handle = os.pidfd_open(ring.pid)
            try:
                if processes.status_of_ring(ring).state != "gone":
                    poller = select.poll()
                    poller.register(handle, select.POLLIN)
                    poller.poll()
                    at = time.monotonic()
                    self.deaths[name] = Death(processes.status_of_ring(ring), at)
                    self.noticed.set()
            finally:
                os.close(handle)
