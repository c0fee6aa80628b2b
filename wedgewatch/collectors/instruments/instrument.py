"""What every live instrument shares: a deadline, and a way to say that it could not run."""

import math
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

_SECONDS_TO_DIE = 0.5


class Unavailable(Exception):
    """An instrument could not run. The message is one line, with the reason and the fix."""


@dataclass(frozen=True)
class Outcome:
    code: int | None  # None when the deadline passed
    out: str
    err: str


def run_child(command: Sequence[str], *, deadline: float) -> Outcome:
    """Runs a command until the deadline, then kills it. One that won't die, as in a sick driver, is left."""
    try:
        # Files, because a pipe that an abandoned child holds open would never end.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            child = subprocess.Popen(
                [*_guard(deadline), *command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,  # out of the reach of Ctrl-Z
            )
            code = _wait_or_kill(child, deadline)
            out.seek(0)
            err.seek(0)
            return Outcome(code, out.read().decode(errors="replace"), err.read().decode(errors="replace"))
    except OSError as error:
        raise Unavailable(f"could not start {command[0]}: {error.strerror or error}") from error


def run_together(calls: Sequence[Callable[[], None]], until: float) -> list[bool]:
    """Runs the calls at once, and says of each whether it had returned by that monotonic time.

    They run on daemon threads, since a read of a sick process can block for ever.
    """
    threads = [threading.Thread(target=call, daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(until - time.monotonic(), 0))
    return [not thread.is_alive() for thread in threads]


def _guard(deadline: float) -> list[str]:
    """Returns a prefix that keeps the deadline even if this process is killed or suspended.

    A hung py-spy may hold a rank paused.
    """
    timeout = shutil.which("timeout", path=os.pathsep.join([os.defpath, *os.get_exec_path()]))
    return [timeout, "-s", "KILL", str(math.ceil(max(deadline, 0.0)) + 1)] if timeout else []


def _wait_or_kill(child: "subprocess.Popen[bytes]", deadline: float) -> int | None:
    try:
        return child.wait(max(deadline, 0.0))
    except subprocess.TimeoutExpired:
        return None
    finally:
        if child.returncode is None:
            with suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_DIE)
