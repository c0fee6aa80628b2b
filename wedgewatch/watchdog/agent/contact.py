"""How a job's processes and its agent reach each other. It needs the standard library alone.

An agent claims a ring by locking one byte of it. The kernel ends the lock with the agent, in any container.
"""

import contextlib
import fcntl
import json
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wedgewatch import debug

STARTING_BYTE = 0  # shared by the agents that are still starting. Claims lock the bytes after it
RECEIVERS_SUFFIX = ".receivers"
MAIL_SUFFIX = ".mail-"
_FLOCK = struct.Struct("hhqqi4x")


def lock(descriptor: int, byte: int) -> bool:
    kind = fcntl.F_RDLCK if byte == STARTING_BYTE else fcntl.F_WRLCK
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
    except BlockingIOError:
        return False
    return True


def lock_file(descriptor: int, deadline: float) -> bool:
    """Locks a whole file or folder. False if somebody else holds it until the deadline."""
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)


def last_locked(descriptor: int, first: int) -> int | None:
    """The last byte, from `first` on, that somebody else has locked."""
    found = None
    while True:
        asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, first, 0, 0)
        kind, _, start, length, _ = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, asked))
        if kind == fcntl.F_UNLCK or length != 1:
            return found
        found, first = start, start + 1


def has_agent(ring: Path, starting: bool = True) -> bool:
    """Whether one has claimed the ring, or with `starting` is about to."""
    with debug.suppress(OSError):
        descriptor = os.open(ring, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            return last_locked(descriptor, STARTING_BYTE + (not starting)) is not None
        finally:
            os.close(descriptor)
    return False


def wake_agent(ring: Path) -> None:
    with debug.suppress(OSError):
        os.utime(ring)


def receivers_of_run(run_dir: Path, launcher: str) -> Path:
    """Where a `run` says where the news goes. It keeps that out of its job's environment."""
    return run_dir / f"run-{launcher.encode(errors='replace').hex()[:32]}{RECEIVERS_SUFFIX}"


def leave_receivers(path: Path, notify_command: str, webhook: str, folder: str) -> None:
    """Says where the news goes. That is a secret, so it has a file of its own, which no specimen copies."""
    if not (notify_command or webhook):
        return path.unlink(missing_ok=True)
    draft = path.with_suffix(f".draft-{os.urandom(4).hex()}")
    try:
        with open(draft, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            json.dump({"notify_command": notify_command, "webhook": webhook, "folder": folder}, file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def take_mail(ring: Path) -> Iterator[dict[str, Any]]:
    """Oldest first. Whoever removes a letter delivers it, so none is delivered twice."""
    for path in sorted(ring.parent.glob(f"{ring.stem}{MAIL_SUFFIX}*")):
        try:
            letter = json.loads(path.read_bytes())
            path.unlink()
        except (OSError, ValueError) as error:
            debug.log("the letter %s is passed over: %r", path, error)
        else:
            yield letter
