"""Ends the jobs of a pytest process that is killed. They have sessions of their own, so nothing else would."""

import contextlib
import functools
import os
import signal
import subprocess
import sys


@functools.cache
def _reaper():
    command = [sys.executable, "-I", "-S", __file__]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, text=True, **quiet)


def add(group):
    print("add", group, file=_reaper().stdin, flush=True)


def discard(group):
    """Call it before the group's leader is reaped, since its id may then be used again."""
    print("discard", group, file=_reaper().stdin, flush=True)


if __name__ == "__main__":
    groups = set()
    for verb, group in map(str.split, sys.stdin):  # until the kernel closes the pipe
        (groups.add if verb == "add" else groups.discard)(int(group))
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
