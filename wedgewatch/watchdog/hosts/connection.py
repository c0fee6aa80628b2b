"""A connection to the store whose every use has a deadline, and that is made again when it fails."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

from wedgewatch.watchdog.background import Task
from wedgewatch.watchdog.hosts import boards
from wedgewatch.watchdog.hosts.address import Address
from wedgewatch.watchdog.hosts.boards import Board

DEADLINE = 3.0
RETRY_AFTER = 0.5
MOST_STUCK_CALLS = 4  # each holds a thread and a socket until the store answers or TCP gives up
Result = TypeVar("Result")


class Lost(Exception):
    """The message says why."""


class Connection:
    """A `Board` that raises `Lost`."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._board: Board | None = None
        self._stuck: list[Task[Any]] = []
        self._failure, self._failed_at = "", -math.inf
        self._loading = Task(lambda: boards.load(address))
        self._loading.wait(0.1)

    @property
    def loading(self) -> bool:
        return not self._loading.done

    def open(self) -> bool:
        """True if the connection is a new one."""
        if self._board is not None:
            return False
        if self.loading:
            raise Lost("this host's reporter is starting")
        if self._loading.error:
            self._failure = f"the store needs a module that this Python lacks ({self._loading.error})"
            raise Lost(self._failure)
        self._stuck = [attempt for attempt in self._stuck if not attempt.done]
        if time.monotonic() - self._failed_at < RETRY_AFTER or len(self._stuck) >= MOST_STUCK_CALLS:
            raise Lost(self._failure)
        self._board = self._within_deadline(lambda: boards.connect(self._address))
        return True

    def put(self, key: str, value: bytes) -> None:
        self._use(lambda board: board.put(key, value))

    def get(self, keys: list[str]) -> list[bytes]:
        return self._use(lambda board: board.get(keys))

    def append(self, key: str, value: bytes) -> None:
        self._use(lambda board: board.append(key, value))

    def drop(self, keys: list[str]) -> None:
        self._use(lambda board: board.drop(keys))

    def _use(self, call: Callable[[Board], Result]) -> Result:
        if (board := self._board) is None:
            raise Lost(self._failure)
        return self._within_deadline(lambda: call(board))

    def _within_deadline(self, call: Callable[[], Result]) -> Result:
        attempt = Task(lambda: [call()])  # in a list, since None is an answer too
        if answer := attempt.wait(DEADLINE):
            return answer[0]
        self._stuck.append(attempt)
        self._board, self._failed_at = None, time.monotonic()
        reason = str(attempt.error).partition("\n")[0][:120]
        trouble = f"can't be reached ({reason})" if attempt.error else "does not answer"
        self._failure = f"the store at {self._address} {trouble}"
        raise Lost(self._failure)
