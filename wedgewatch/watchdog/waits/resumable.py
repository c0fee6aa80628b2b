"""Waits on a posted op for a while, and again later, without harm to the op.

On gloo, a `wait(timeout)` that expires closes the connection for both sides, so it is never used.
"""

import atexit
import contextlib
import datetime
import os
import queue
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from wedgewatch import debug
from wedgewatch.recorder import layout, lifecycle, state
from wedgewatch.recorder.layout import PARKED_THREAD

SPIN_FOR = 0.0002
LONGEST_NAP = 0.005
IDLE_THREAD_ENDS_AFTER = 5.0


class Polled:
    """For NCCL, whose `wait()` orders the caller's own stream, and for gloo's collectives."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    def is_done(self, work: Any, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not work.is_completed():
            now = time.monotonic()
            if now >= deadline:
                return False
            waited = now - self._began
            time.sleep(0 if waited < SPIN_FOR else min(waited / 20, LONGEST_NAP))
        return True

    def result(self, work: Any) -> Any:
        return work.wait()


class Parked:
    """For gloo's sends and receives: they complete only inside `wait()`, which can be called only once."""

    def __init__(self, work: Any) -> None:
        self.work = work  # None once the wait has ended
        self.attended = False
        self._done = threading.Event()
        self._value: Any = None
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._value = self.work.wait()
        except BaseException as error:
            self._error = error
        self.work = None

    def announce(self) -> None:
        self._done.set()

    def is_done(self, work: Any, seconds: float) -> bool:
        return self._done.wait(seconds)

    def result(self, work: Any) -> Any:
        if self._error is not None:
            _parked.pop(work, None)  # the traceback holds the work, which would keep the entry for ever
            raise self._error
        return self._value


class _Spare(threading.local):
    def __init__(self) -> None:
        self.inboxes: list[queue.SimpleQueue[Parked]] = []  # of this caller's idle threads


_parked: "weakref.WeakKeyDictionary[Any, Parked]" = weakref.WeakKeyDictionary()
_spare = _Spare()


@contextlib.contextmanager
def wait_on(work: Any) -> Iterator[Polled | Parked]:
    """For a work that was given up on earlier, this is the same wait."""
    if _completes_by_itself(work):
        yield Polled()
        return
    if (parked := _parked.get(work)) is None:
        parked = Parked(work)
        _hand_over(parked)
        _parked[work] = parked
    parked.attended = True
    try:
        yield parked
    finally:
        parked.attended = False


def _completes_by_itself(work: Any) -> bool:
    if not type(work).__module__.startswith("torch."):
        return hasattr(work, "is_completed")
    try:
        work.get_future()  # only a work that nothing drives but its `wait()` has none
    except RuntimeError:
        return False
    return True


def _hand_over(parked: Parked) -> None:
    try:
        inbox = _spare.inboxes.pop()
    except IndexError:
        inbox, name = queue.SimpleQueue(), f"{PARKED_THREAD}{threading.get_native_id()}"
        threading.Thread(target=_serve, args=(inbox, _spare.inboxes), name=name, daemon=True).start()
    inbox.put(parked)


def _serve(inbox: "queue.SimpleQueue[Parked]", spare: "list[queue.SimpleQueue[Parked]]") -> None:
    while True:
        try:
            parked = inbox.get(timeout=IDLE_THREAD_ENDS_AFTER)
        except queue.Empty:
            with debug.suppress(ValueError):  # the caller has just taken it
                return spare.remove(inbox)
        else:
            parked.run()
            spare.append(inbox)
            parked.announce()


@atexit.register
def _at_exit() -> None:
    if state.tables is not None and not state.tables.ring.words[layout.EXIT_AT]:
        lifecycle.on_exit.append(_release_abandoned)  # after the exit mark and the last look
    else:
        _release_abandoned(True)


def _release_abandoned(finalising: bool) -> None:
    """A thread that comes out of torch while the interpreter is finalised aborts the process."""
    for parked in list(_parked.values()):
        work = parked.work
        if finalising and not parked.attended and type(work).__module__.startswith("torch."):
            if state.tables is not None:
                state.tables.ring.detach()  # the failure that follows is not the job's
            with debug.suppress(RuntimeError):
                work.wait(datetime.timedelta(milliseconds=1))  # closes the connection, as the exit will
            parked.is_done(work, 1.0)


def _forget_threads() -> None:
    global _spare
    _spare = _Spare()
    _parked.clear()


os.register_at_fork(after_in_child=_forget_threads)
