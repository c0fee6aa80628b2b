"""Lists the threads beside the main one, and those that have died.

One that has never stamped may yet end a peer's wait, and one that has died may be why nothing ends it.
"""

import dis
import sys
import threading
import time
from functools import partial
from itertools import islice
from pathlib import PosixPath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from wedgewatch.recorder import names, state
from wedgewatch.recorder.patches import Function
from wedgewatch.recorder.ring import Ring
from wedgewatch.recorder.threads import id_of

MOST_THREADS = 16
MOST_DEATHS = 3
LONGEST_NAME = 100  # characters
# All that a thread needs which only keeps a heartbeat file, or ends its process when that is due.
_INERT_MODULES = {"faulthandler", "os", "posix", "signal", "sys", "time"}
_INERT_BUILTINS = {"print", "open", "range", "len", "round", "int", "float", "str", "Exception", "OSError"}
_INERT_TYPES = {bool, bytes, float, int, str, PosixPath, threading.Event}


class SideThreads:
    def __init__(self) -> None:
        self._known: dict[int, dict[str, Any] | None] = {}

    def report(self, now: float) -> list[dict[str, Any]]:
        """The newest of those that Python has started, with the time at which each was first seen."""
        # `threading.enumerate` takes a lock that the served program takes too.
        threads = reversed(list(vars(threading)["_active"].values()))
        main, foreign = threading.main_thread(), vars(threading)["_DummyThread"]
        own = (thread for thread in threads if thread is not main and not isinstance(thread, foreign))
        self._known = {
            tid: self._known[tid] if tid in self._known else _describe(thread, now)
            for thread in islice(own, MOST_THREADS)
            if (tid := thread.native_id)
        }
        return list(filter(None, self._known.values()))


def noting_deaths(make_invoker: Function) -> Function:
    """Wraps what gives each new thread its caller of `threading.excepthook`, which programs replace."""

    def invoke(invoker: Function, thread: threading.Thread) -> None:
        if state.tables and isinstance(error := sys.exc_info()[1], Exception):
            with state.guarded("noting dead threads"):
                _note_death(state.tables.ring, thread, error)
        invoker(thread)

    return lambda: partial(invoke, make_invoker())


def _note_death(ring: Ring, thread: threading.Thread, error: Exception) -> None:
    death = {
        "name": thread.name[:LONGEST_NAME],
        "error": type(error).__name__[:LONGEST_NAME],
        "site": names.site_of_error(error),
        "at": time.monotonic(),
        "had_stamped": id_of(thread) in ring.stamping_tids,
    }
    ring.publish(dead_threads=[*ring.status.get("dead_threads", ()), death][-MOST_DEATHS:])


def _describe(thread: threading.Thread, now: float) -> dict[str, Any] | None:
    """None for a thread that has no way to reach torch."""
    fields = vars(thread)
    is_timer = type(thread) is threading.Timer
    keys = ("function", "args", "kwargs") if is_timer else ("_target", "_args", "_kwargs")
    target, args, kwargs = map(fields.get, keys)
    is_plain = (is_timer or type(thread) is threading.Thread) and type(args) in (list, tuple)
    if is_plain and kwargs == {} and _is_inert((target, *args), depth=3):  # type: ignore[misc]
        return None
    target = target.__func__ if type(target) is MethodType else target
    # Asking any other object for its name could run the program's code.
    runs = target if type(target) is FunctionType else type(thread)
    return {
        "tid": thread.native_id,
        "name": thread.name[:LONGEST_NAME],
        "runs": f"{runs.__module__}.{runs.__qualname__}"[:LONGEST_NAME],
        "since": now,
    }


def _is_inert(value: Any, depth: int) -> bool:
    """Whether it leads only to plain values, the clock and the operating system.

    None, a list and a dict do not, since the program may put anything in their place later.
    """
    kind = type(value)
    if kind is ModuleType:
        return vars(value).get("__name__") in _INERT_MODULES
    if kind is BuiltinFunctionType:
        return value.__module__ in _INERT_MODULES
    if kind is FunctionType:
        parts = _used_by(value)
    elif kind is tuple:
        parts = list(value)
    else:
        return kind in _INERT_TYPES
    return depth > 0 and parts is not None and all(_is_inert(part, depth - 1) for part in parts)


def _used_by(function: FunctionType) -> list[Any] | None:
    """The globals, defaults and outer variables that it can use. None if it may use others."""
    code, scope = function.__code__, function.__globals__
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2] or CodeType in map(type, code.co_consts):
        return None
    try:
        outer = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # one has no value yet
        return None
    loaded = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    named = (scope.get(name) for name in loaded if name in scope or name not in _INERT_BUILTINS)
    return [*named, *outer, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
