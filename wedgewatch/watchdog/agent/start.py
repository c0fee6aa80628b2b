"""Starts an agent as a process of its own, which outlives its job and is no child of it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from wedgewatch import debug
from wedgewatch.recorder.settings import PREFIX
from wedgewatch.watchdog import boot
from wedgewatch.watchdog.agent import contact

VARIABLE = "WEDGEWATCH_AGENT"  # holds the request, and tells `stop` and `check` that this is no part of a job
LONGEST_TURN = 3.0  # seconds for which an agent waits for another to start
TO_BE_ADOPTED = 0.1  # seconds that a running agent is given to claim the ring
# It leaves the job's folder first, so that no file of the job's is taken for a module.
_PROGRAM = (
    f"import os; os.chdir('/'); import json, sys; request = json.loads(os.environ['{VARIABLE}']);"
    " sys.path += request.pop('path'); from wedgewatch.watchdog.agent import start; start.main(**request)"
)


def command(
    run_dir: Path, ring: str = "", launcher: str = "", replace: bool = False
) -> tuple[list[str], dict[str, str]]:
    """The command and the environment of an agent for the job of a ring, or for those of a `run`."""
    path = [str(Path(__file__).parents[3]), *filter(os.path.isabs, map(str, sys.path[1:]))]
    request = {"path": path, "run_dir": str(run_dir), "ring": ring, "launcher": launcher, "replace": replace}
    environment = {
        name: value
        for name, value in boot.without_hooks(os.environ).items()
        if not name.startswith(PREFIX) or name == debug.VARIABLE
    }
    environment[VARIABLE] = json.dumps(request)
    return [sys.executable or "", "-c", _PROGRAM, "wedgewatch-agent"], environment


def for_ring(ring: Path, replace: bool) -> None:
    """With `replace`, the ring has an agent that is stuck. Raises OSError if no process can be started."""
    words, environment = command(ring.parent, ring=ring.name, replace=replace)
    debug.log("starting an agent for %s", ring)
    try:
        from wedgewatch.recorder import _isolation
    except ImportError:
        # With no compiler, a `wait()` on another thread of the program may catch this short-lived shell.
        shell = ["/bin/sh", "-c", '"$@" &', "sh", *words]
        subprocess.run(shell, env=environment, start_new_session=True, stdout=subprocess.DEVNULL)
    else:
        _isolation.start_unseen(
            list(map(os.fsencode, words)), [os.fsencode(f"{k}={v}") for k, v in environment.items()]
        )


def main(run_dir: str, ring: str, launcher: str, replace: bool) -> None:
    # A supervisor that ends the job signals all that is left of it, and the news has yet to get out.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1) if nowhere > 2 else (0, 1, 2):
        os.dup2(nowhere, descriptor)
    try:
        locks = _await_turn(Path(run_dir, ring), replace) if ring else []
        if locks is not None:
            from wedgewatch.watchdog.agent.loop import Agent
            from wedgewatch.watchdog.agent.stderr import Stderr

            agent = Agent(
                Path(run_dir), lambda each: each.path.name == ring or each.status.launcher == launcher != ""
            )
            agent.tick()
            for descriptor in locks:
                os.close(descriptor)
            stderr = Stderr(ring)

            def goes_on() -> bool:
                stderr.follow([each for watch in agent.watches for each in watch.job.rings])
                return agent.is_busy or any(watch.leads for watch in agent.watches)

            had_a_job = any(watch.leads for watch in agent.watches)
            agent.run(goes_on)
            if launcher and had_a_job and not agent.watches:
                contact.receivers_of_run(Path(run_dir), launcher).unlink(missing_ok=True)
    except Exception as error:  # the job's processes notice, and say so
        debug.log("the agent has failed: %r", error)
    finally:
        os._exit(0)  # an instrument's thread may never end


def _await_turn(ring: Path, replace: bool) -> list[int] | None:
    """Ranks start their agents all at once. They take turns, and those not needed leave at once.

    Returns the descriptors that hold the turn, or None if another agent has claimed the ring meanwhile.
    """
    file, folder = os.open(ring, os.O_RDONLY), os.open(ring.parent, os.O_RDONLY)
    contact.lock(file, contact.STARTING_BYTE)
    contact.lock_file(folder, time.monotonic() + LONGEST_TURN)
    if any(contact.has_agent(other, starting=False) for other in ring.parent.glob(f"*{ring.suffix}")):
        contact.wake_agent(ring)
        time.sleep(TO_BE_ADOPTED)
    return None if contact.has_agent(ring, starting=False) and not replace else [file, folder]
