"""Tells a prefill that gains ground from one that is done over again after a preemption."""

import time
import weakref
from collections.abc import Iterable

from wedgewatch.recorder import calls, state

# A request, how often it was preempted, the token that this step takes it to, and how many it has.
Advance = tuple[object, int, int, int]


class Recomputes:
    """Recomputed tokens are not progress. But to recompute once is normal, and may take long."""

    def __init__(self) -> None:
        # The preemption whose recompute is excused, and the furthest token reached since.
        self._marks: weakref.WeakKeyDictionary[object, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._grace: calls.Grace | None = None
        self._renew_at = 0.0

    def step(self, advances: Iterable[Advance], replica: str) -> None:
        excused = False
        for request, preemptions, position, length in advances:
            if not preemptions:
                return self.progress(replica)
            if position >= length:  # it yields a token
                self._marks.pop(request, None)
                return self.progress(replica)
            first, furthest = self._marks.get(request, (preemptions, 0))
            self._marks[request] = (first, max(furthest, position))
            if preemptions == first:
                excused = True
            elif position > furthest:
                return self.progress(replica)
        if excused and state.settings and time.monotonic() >= self._renew_at:
            # It is renewed by steps alone, so a wedge in the middle of it still shows.
            self._end_grace()
            self._renew_at = time.monotonic() + state.settings.stall_after / 2
            self._grace = calls.Grace("recomputing a preempted request", state.settings.stall_after)
            self._grace.__enter__()

    def progress(self, replica: str) -> None:
        calls.progress(1, replica)
        self._end_grace()

    def _end_grace(self) -> None:
        if self._grace is not None:
            self._grace.__exit__()
            self._grace, self._renew_at = None, 0.0
