"""The work that a front end has in hand before an engine knows of it, and whether its event loop turns.

The heartbeat looks at both, and says in the ring what has been held up for longest, and where.
"""

import asyncio
import contextlib
import functools
import gc
import os
import threading
import time
import types
from collections.abc import Callable
from typing import Any

from wedgewatch.recorder import layout, state, vitals
from wedgewatch.recorder.engines.hooks import Around, Hook, Part

REPORTED_FROM = 0.1  # of `stall_after`
REFRESHED_EVERY = 0.25  # of `stall_after`: the stack in the ring
COMPUTES_FROM = 0.02  # seconds of CPU, in half of `stall_after`
DEEPEST_AWAIT = 64
_PART = "watching the front end"


class Task:
    """One piece of a request's preparation, on a thread or in a coroutine."""

    def __init__(self, what: str, *, long: bool = False, lasts: Callable[[], bool] | None = None) -> None:
        """A `long` one may take any time while it computes. One that `lasts` says itself when it is over."""
        self.what, self.long, self.lasts = what, long, lasts
        self.coroutine = asyncio.current_task() if lasts else None
        self.thread = threading.current_thread()
        self.since = self._worked_at = time.monotonic()
        self._clock = time.pthread_getcpuclockid(threading.get_ident()) if long and not lasts else None
        self._cpu = 0.0

    def __enter__(self) -> None:
        _hand.take(self)

    def __exit__(self, *_: object) -> None:
        _hand.finish(self)

    def computes(self, now: float, within: float) -> bool:
        if self._clock is None:
            return self.long
        with contextlib.suppress(OSError):  # its thread has just ended
            if (cpu := time.clock_gettime(self._clock)) > self._cpu + COMPUTES_FROM:
                self._cpu, self._worked_at = cpu, now
        return now - self._worked_at < within


class _Hand:
    def __init__(self) -> None:
        self.tasks: dict[Task, None] = {}
        self.calls = 0  # HTTP requests that have begun and are not answered
        self.loop: asyncio.AbstractEventLoop | None = None
        self.loop_thread = threading.main_thread()
        self._finished: dict[str, float] = {}  # when the latest that has finished began, by kind
        self._pinged_at: float | None = None
        self._told: tuple[object, ...] | None = None
        self._told_at = 0.0

    def take(self, task: Task) -> None:
        self.tasks[task] = None
        self.count()

    def finish(self, task: Task) -> None:
        self.tasks.pop(task, None)
        self._finished[task.what] = max(self._finished.get(task.what, 0.0), task.since)
        self.count()

    def count(self) -> None:
        """A word of the ring has it, since a call that holds the GIL stops the heartbeat."""
        if state.tables is not None:
            state.tables.ring.words[layout.IN_HAND] = self.calls + len(self.tasks)
            state.on_beat[_PART] = self.beat

    def beat(self) -> None:
        now, limit = time.monotonic(), state.settings.stall_after if state.settings else 0.0
        for task in self.tasks.copy():
            if task.lasts and not task.lasts():
                self.tasks.pop(task, None)
        self.count()
        held = [(self._may_pass(task, now, limit), task.since, task) for task in self.tasks.copy()]
        blocked_since = self._ping(now)
        # A task on a blocked loop says what blocks it only if it is the one that runs.
        if blocked_since is not None and now - blocked_since >= REPORTED_FROM * limit:
            return self._tell(now, limit, "in its event loop", blocked_since, None, False)
        held = [each for each in held if now - each[1] >= REPORTED_FROM * limit]
        if held:
            may_pass, since, task = min(held, key=lambda each: each[:2])
            return self._tell(now, limit, task.what, since, task, may_pass)
        if self._told:
            self._told = None
            state.publish(holdup=None)

    def _may_pass(self, task: Task, now: float, limit: float) -> bool:
        return self._finished.get(task.what, 0.0) > task.since or task.computes(now, limit / 2)

    def _ping(self, now: float) -> float | None:
        """Returns since when the loop has not answered."""
        loop, pinged_at = self.loop, self._pinged_at
        if loop is None or not loop.is_running():
            self._pinged_at = pinged_at = None
        elif pinged_at is None:
            self._pinged_at = now
            with contextlib.suppress(RuntimeError):  # it has just been closed
                loop.call_soon_threadsafe(setattr, self, "_pinged_at", None)
        return pinged_at

    def _tell(
        self, now: float, limit: float, what: str, since: float, task: Task | None, may_pass: bool
    ) -> None:
        if (what, since, may_pass) == self._told and now - self._told_at < REFRESHED_EVERY * limit:
            return
        self._told, self._told_at = (what, since, may_pass), now
        stack: dict[str, Any] | None
        if task and task.coroutine:
            stack = vitals.describe_stack(_awaiting(task.coroutine), task.thread)
        else:
            stack = vitals.stack_of(task.thread if task else self.loop_thread)
        holdup = {"what": what, "since": since, "stack": stack, "whole_loop": not task, "may_pass": may_pass}
        state.publish(holdup=holdup)


_hand = _Hand()
os.register_at_fork(after_in_child=_hand.__init__)  # type: ignore[misc]


def _awaiting(task: "asyncio.Task[Any]") -> list[tuple[types.FrameType, int]]:
    """The frames through which a suspended task waits, innermost first."""
    frames = []
    link: object = task.get_coro()
    for _ in range(DEEPEST_AWAIT):
        if type(link).__name__ == "async_generator_asend":  # it has no attribute for its generator
            link = next((each for each in gc.get_referents(link) if hasattr(each, "ag_frame")), None)
        prefix = "ag" if isinstance(link, types.AsyncGeneratorType) else "cr"
        if (frame := getattr(link, f"{prefix}_frame", None)) is None:
            break
        frames.append((frame, frame.f_lineno))
        link = getattr(link, f"{prefix}_await")
    return frames[::-1]


def watch_pool(pool: Any, what: str, *, long: bool = False) -> None:
    """Times whatever an executor's threads run, which goes on when its client has left."""
    submit = pool.submit

    def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with Task(what, long=long):
            return function(*args, **kwargs)

    pool.submit = functools.partial(submit, run)


class _Call:
    """An HTTP request, until it is answered. Its task may go on: SGLang's sleeps for 2 s after a stream."""

    def __init__(self, cycle: Any) -> None:
        self._open = False
        self._on_response, cycle.on_response = cycle.on_response, self._answered

    def __enter__(self) -> None:
        self._open = True
        _hand.calls += 1
        _hand.count()

    def __exit__(self, *_: object) -> None:
        _hand.calls -= self._open
        self._open = False
        _hand.count()

    def _answered(self, *args: Any) -> None:
        self.__exit__()
        self._on_response(*args)


def _serving(*_: Any, **__: Any) -> None:
    if state.tables is not None and not (_hand.loop and _hand.loop.is_running()):
        _hand.loop, _hand.loop_thread = asyncio.get_running_loop(), threading.current_thread()
        state.publish(loop_watched=True)
        _hand.count()


def _calling(cycle: Any, *_: Any, **__: Any) -> Around:
    return _Call(cycle) if _hand.loop is asyncio.get_running_loop() else None


EVENT_LOOP = Part(
    "watching the HTTP server's event loop",
    (
        Hook("uvicorn.server:Server.main_loop", _serving, optional=True),
        *(
            Hook(
                f"uvicorn.protocols.http.{parser}_impl:RequestResponseCycle.run_asgi", _calling, optional=True
            )
            for parser in ("h11", "httptools", "zttp", "zttp_h2")
        ),
    ),
)
