"""Detached processes for what is slow, or has to outlive the job.

A helper has a session of its own and no parent in the job, so it goes on when the job is killed, is
stopped or holds the GIL, and when the job kills its own process tree.
"""

import contextlib
import fcntl
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil

from wedgewatch.collectors import processes
from wedgewatch.evidence.text import printable
from wedgewatch.recorder import layout
from wedgewatch.recorder.settings import PREFIX
from wedgewatch.watchdog import boot

HELPER_VARIABLE = "WEDGEWATCH_HELPER"  # its value is the id of the `wedgewatch run` that waits for it
RETRY_AFTER = 15.0
_STUCK_AFTER = 1.0
_SECONDS_TO_FORK = 5.0
# A supervisor that ends the job signals all that is left of it, and the news has yet to get out.
_PROGRAM = """import os, signal, sys
signal.signal(signal.SIGTERM, lambda *_: None)
signal.pthread_sigmask(signal.SIG_SETMASK, [])
if os.fork(): os._exit(0)
sys.path.append(sys.argv[2])
from wedgewatch.watchdog import helpers
helpers.serve(sys.argv[1], int(sys.argv[3]))
"""
Result = TypeVar("Result")

# Where a notify command runs. Helpers start in "/", so that no file of the job's is taken for a module.
_FOLDER_VARIABLE = "WEDGEWATCH_HELPER_STARTED_IN"
JOB_FOLDER = "/"
with contextlib.suppress(OSError):
    JOB_FOLDER = os.environ.get(_FOLDER_VARIABLE) or os.getcwd()


class Helpers:
    def __init__(self, launcher: str = "") -> None:
        self._launcher = launcher or os.environ.get(layout.LAUNCHER_VARIABLE, "")
        self._tried_at: dict[Path, float] = {}

    def start(self, module: str, request: object, scratch: Path, lock: int = -1, quiet: bool = False) -> None:
        """Runs a module's `main(request)`. The request may hold secrets, so it is no argument."""
        environment = {k: v for k, v in boot.without_hooks(os.environ).items() if not k.startswith(PREFIX)}
        with tempfile.TemporaryFile(dir=scratch) as file:
            # Not msgspec's JSON, which refuses a path or a name that isn't UTF-8.
            file.write(json.dumps(msgspec.to_builtins(request, enc_hook=str)).encode())
            file.seek(0)
            child = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, module, str(Path(__file__).parents[2]), str(lock)],
                env=environment | {HELPER_VARIABLE: self._launcher or "-", _FOLDER_VARIABLE: JOB_FOLDER},
                cwd="/",
                stdin=file,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if quiet else None,
                pass_fds=[lock] if lock >= 0 else [],
                start_new_session=True,
            )
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_SECONDS_TO_FORK)  # it leaves no child for the program's own `os.wait()` to find

    def keep_running(self, module: str, request: object, duty: Path) -> None:
        """Of all the watchers' helpers, one holds `duty`. If it dies before it is done, another starts."""
        now = time.monotonic()
        self._tried_at = {path: at for path, at in self._tried_at.items() if now - at < RETRY_AFTER}
        if duty in self._tried_at:
            return
        self._tried_at[duty] = now
        lock = os.open(duty, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        try:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.fstat(lock).st_size:
                    self.start(module, request, duty.parent, lock)
        finally:
            os.close(lock)

    def wait(self, seconds: float, give_up: Callable[[], object]) -> None:
        """For `wedgewatch run`: its container may end with it, and take the helpers along."""
        deadline = time.monotonic() + seconds
        pids = [pid for pid in psutil.pids() if environment_of(pid).get(HELPER_VARIABLE) == self._launcher]
        while pids and time.monotonic() < deadline and not give_up():
            time.sleep(0.05)
            pids = [pid for pid in pids if processes.status_of(pid, None).state != "gone"]


def serve(module: str, lock: int) -> None:
    """The life of a helper. Its `main` returns True if the duty must never be taken up again."""
    import importlib

    try:
        if importlib.import_module(f"{__package__}.{module}").main(sys.stdin.buffer.read()) and lock >= 0:
            os.ftruncate(lock, 1)  # a mark that takes no room
    except Exception as error:
        tell(f"the {module} helper failed, and the job is left as it is: {error!r}")
    finally:
        os._exit(0)  # an instrument's thread may never end


def decode(request: bytes, shape: type[Result]) -> Result:
    return msgspec.convert(json.loads(request), shape, dec_hook=lambda kind, text: kind(text))


def tell(text: str) -> None:
    """To the job's standard error, which may be closed, or be the full pipe that wedged the job."""
    within(_STUCK_AFTER, lambda: os.write(2, f"wedgewatch: {printable(text)}\n".encode()))


def environment_of(pid: int) -> dict[str, str]:
    """Our own variables, as the process was started. Reading a sick process's memory can block."""
    found = within(_STUCK_AFTER, Path(f"/proc/{pid}/environ").read_bytes) or b""
    entries = (entry.partition("=") for entry in os.fsdecode(found).split("\0") if entry.startswith(PREFIX))
    return {name: value for name, _, value in entries}


def within(seconds: float, call: Callable[[], Result]) -> Result | None:
    """None if the call raises OSError or is not done in time, in which case it is left behind."""
    results: list[Result] = []

    def attempt() -> None:
        with contextlib.suppress(OSError):
            results.append(call())

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None
