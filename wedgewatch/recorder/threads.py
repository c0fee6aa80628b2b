"""The kernel's own threads, also in a program that has had gevent or eventlet patch the standard library."""

import importlib.machinery
import importlib.util
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}


def _unpatched(name: str) -> Any:
    """A second copy of a built-in module, which nobody else has seen."""
    spec = importlib.machinery.BuiltinImporter.find_spec(name)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_thread = _unpatched("_thread")
new_lock = _thread.allocate_lock
native_id: Callable[[], int] = _thread.get_native_id
sleep: Callable[[float], None] = _unpatched("time").sleep


def id_of(thread: threading.Thread) -> int | None:
    """Its kernel id. After `os.fork`, older Pythons leave the parent's in the main thread's `native_id`."""
    is_stale = thread is threading.main_thread() and not os.path.exists(f"/proc/self/task/{thread.native_id}")
    return os.getpid() if is_stale else thread.native_id


class Bell:
    """Wakes one thread. Rings that come while it is awake count as one."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._lock.acquire()

    def set(self) -> None:
        try:  # noqa: SIM105  # it is no error, so the debug log must not hear of it
            self._lock.release()
        except RuntimeError:
            pass

    def wait(self) -> None:
        self._lock.acquire()


def start(run: Callable[[], object], takes: int | None = None) -> None:
    """Starts a daemon thread that blocks all signals but `takes`: the program may be waiting for one."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS - {takes})
    try:
        _thread.start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
