"""Lists the threads beside the main one. One that has never stamped may yet end a peer's wait."""

import os
import threading
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

MOST_THREADS = 16
LONGEST_NAME = 100  # characters


class SideThreads:
    def __init__(self) -> None:
        self._known: dict[int, dict[str, Any]] = {}

    def report(self, now: float) -> list[dict[str, Any]]:
        """The newest of those that Python has started, with the time at which each was first seen."""
        # `threading.enumerate` takes a lock that the served program takes too.
        threads = reversed(list(vars(threading)["_active"].values()))
        foreign = vars(threading)["_DummyThread"]
        own = (t for t in threads if t.native_id != os.getpid() and not isinstance(t, foreign))
        self._known = {
            thread.native_id: self._known.get(thread.native_id) or _describe(thread, now)
            for thread in islice(own, MOST_THREADS)
            if thread.native_id
        }
        return list(self._known.values())


def _describe(thread: threading.Thread, now: float) -> dict[str, Any]:
    target = vars(thread).get("_target")
    target = target.__func__ if type(target) is MethodType else target
    # Asking any other object for its name could run the program's code.
    runs = target if type(target) is FunctionType else type(thread)
    return {
        "tid": thread.native_id,
        "name": thread.name[:LONGEST_NAME],
        "runs": f"{runs.__module__}.{runs.__qualname__}"[:LONGEST_NAME],
        "since": now,
    }
