"""The requests that a front end has sent on, and whom it waits for meanwhile.

While it has requests, a timer on its event loop counts them afresh from the engine's own table. So
however a request ends, its count can't stay behind.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple

from wedgewatch.recorder import blocks, calls, layout, names, stamp, state
from wedgewatch.recorder.engines import hooks
from wedgewatch.recorder.engines.hooks import Part

COUNT_EVERY = 0.25


class Requests(NamedTuple):
    pending: Mapping[str, int]  # by replica
    uncounted: int  # those that only the scheduler can judge, such as one that awaits a remote prefill


class FrontEnd:
    def __init__(
        self, part: Part, count: Callable[[], Requests], waits_part: Part, waits_on: calls.Targets
    ) -> None:
        self._part, self._count = part, count
        self._waits_part, self._waits_on = waits_part, waits_on
        self._replicas: set[str] = set()
        self._timed_loop: asyncio.AbstractEventLoop | None = None
        self._wait: stamp.Ticket | None = None
        self._answered = False

    def sent(self) -> None:
        loop = asyncio._get_running_loop()
        if loop is not None and loop is not self._timed_loop:
            self._timed_loop = loop
            loop.call_later(COUNT_EVERY, hooks.observe, self._part, self._tick, (), {})

    def answered(self, any_left: bool) -> None:
        self._answered = True
        if not any_left:  # the loop may end before the timer is due
            self.report()

    def _tick(self) -> None:
        self._timed_loop = None
        if self.report():
            self.sent()

    def report(self) -> bool:
        """Whether it has any request."""
        pending, uncounted = self._count()
        self._replicas.update(pending)
        for replica in self._replicas:
            count = pending.get(replica, 0)
            # A front end's zero overrules the scheduler's count, so it has to be the whole truth.
            calls.set_pending(count, replica, front_end=bool(count) or not uncounted)
        busy = any(pending.values())
        self._stamp_wait(busy and self._waits_on is not None and self._waits_part.name not in state.off)
        return busy or bool(uncounted)

    def withdraw(self) -> None:
        for replica in self._replicas:
            calls.set_pending(0, replica)
        self._stamp_wait(False)

    def _stamp_wait(self, waiting: bool) -> None:
        """It is stamped as a poll, which lapses: a front end whose loop is stuck waits for nobody."""
        lane = state.per_thread.lane or state.new_lane()
        if lane is None:
            return
        if self._wait is not None and (self._answered or not waiting):
            lane.ring.words[lane.poll_slot.since] = 0
            stamp.finish(lane.ring, self._wait)
            self._wait = None
        self._answered = False
        if waiting:
            if self._wait is None:
                label, whom = names.term("zmq receive"), blocks.name_targets(self._waits_on, None)
                shape = stamp.shape(
                    lane, lane.tables.no_channel, label, names.UNKNOWN, layout.WAITING, peer=whom
                )
                self._wait = stamp.enter(lane, shape, 0)
            stamp.poll(lane, self._wait, layout.TIMEOUT_BIT)
