"""`wedgewatch run`: runs a command with hooks in all its Python processes, and is its agent."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from wedgewatch import debug
from wedgewatch.collectors.jobs import processes
from wedgewatch.collectors.jobs.run_folder import RunFolder
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder import layout, lifecycle
from wedgewatch.recorder.ring import private_folder
from wedgewatch.recorder.settings import Settings, variable
from wedgewatch.watchdog import boot, metrics, signals
from wedgewatch.watchdog.agent import claim, contact, start
from wedgewatch.watchdog.agent.loop import Agent
from wedgewatch.watchdog.agent.watch import Setup
from wedgewatch.watchdog.background import Task
from wedgewatch.watchdog.notify import Receivers
from wedgewatch.watchdog.specimens import leftovers
from wedgewatch.watchdog.stopping import stop

# All in seconds.
FINISH_DEADLINE = 45.0  # after the command: for the rest of a specimen, the other hosts' word, and the news
SWEEP_DEADLINE = 10.0
OUTLIVES_KILL_BY = 1.0
SHUTDOWN_TAKES = 60.0
HANGUP_TAKES = 3.0  # a job that has lost no process by then has taken SIGHUP to mean something else
_WNOTHREAD = 0x20000000  # leaves the children of the agent's threads to them


class Launcher:
    """An agent on a thread of this process, for whatever is started with its `environment`."""

    def __init__(self, settings: Settings, on_alarm: Callable[[Verdict], object] | None = None) -> None:
        self.settings = replace(settings, job=settings.job or lifecycle.new_job_id())
        self.environment = boot.with_hooks(os.environ) | self.settings.as_variables() | {"WEDGEWATCH": "1"}
        for secret in ("webhook", "notify_command"):  # the agent sends the news, so the job needn't know
            self.environment.pop(variable(secret), None)
        # The job's name won't do to know our own rings: the program may change it, and others may share it.
        self.id = self.environment[layout.LAUNCHER_VARIABLE] = os.urandom(4).hex()
        receivers = self._receivers = Receivers(settings.notify_command, settings.webhook, _current_folder())
        has_receivers = bool(settings.notify_command or settings.webhook)
        setup = Setup(True, receivers if has_receivers else None, on_alarm, listen=settings.listen)
        self.agent = Agent(self.settings.run_dir, self._owns, setup)
        self._thread = threading.Thread(target=self._watch, name="wedgewatch", daemon=True)
        self._ended_at: float | None = None
        self._closing: tuple[float, int] | None = None  # when to take the mark back, if so many still run
        Task(lambda: leftovers.sweep_folder(self.settings)).wait(SWEEP_DEADLINE)
        with debug.suppress(OSError):
            private_folder(self.settings.run_dir)  # so that the first ring can wake the agent
        self._leave_receivers()
        if settings.metrics_file and not os.access(settings.run_dir, os.W_OK):  # no ring will ever say so
            Task(lambda: metrics.write(settings.metrics_file, [], unseen=1)).wait(SWEEP_DEADLINE)

    def _leave_receivers(self) -> None:
        """For an agent that takes over, which may be before the job's first ring."""
        path, own = contact.receivers_of_run(self.settings.run_dir, self.id), self._receivers
        if (own.notify_command or own.webhook) and not os.path.exists(path):
            with debug.suppress(OSError):
                contact.leave_receivers(path, own.notify_command, own.webhook, own.folder)

    def _owns(self, ring: RingFile) -> bool:
        return ring.status.launcher == self.id

    def __enter__(self) -> "Launcher":
        self.start()
        return self

    def start(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self.finish(lambda: False)

    def finish(self, is_interrupted: Callable[[], object]) -> None:
        """Waits for what the agent has begun, since a container ends with this process."""
        self._ended_at = time.monotonic()
        self.agent.wake()
        deadline = self._ended_at + FINISH_DEADLINE + self.settings.kill_after
        while self._thread.is_alive() and time.monotonic() < deadline and not is_interrupted():
            self._thread.join(0.05)
        if not self.agent.watches:
            with debug.suppress(OSError):
                contact.receivers_of_run(self.settings.run_dir, self.id).unlink(missing_ok=True)

    def _watch(self) -> None:
        self.agent.tick()
        self.agent.run(self._goes_on)

    def _goes_on(self) -> bool:
        self._take_back_closing()
        self._leave_receivers()  # again, if the folder has been removed
        if self.outlived_its_stop:
            os.kill(os.getpid(), signal.SIGCHLD)  # wakes `run`
        if self._ended_at is None:
            return True
        self.agent.tick()
        return self.agent.is_busy

    @property
    def outlived_its_stop(self) -> bool:
        """A command that has no ring and has overwritten its environment is known to this process alone."""
        stopped_at, grace = self.agent.stopped_at, self.settings.kill_after + OUTLIVES_KILL_BY
        return (
            self.settings.action == "stop"
            and not self.agent.spares_launcher
            and stopped_at is not None
            and time.monotonic() - stopped_at > grace
        )

    def live_rings(self) -> list[RingFile]:
        with debug.suppress(OSError):
            rings = [ring for job in RunFolder(self.settings.run_dir).jobs() for ring in job.rings]
            return [ring for ring in rings if self._owns(ring) and ring.has_writer is not False]
        return []

    def mark_closing(self, within: float = SHUTDOWN_TAKES) -> None:
        """Says that the processes which go next were asked to, unless none has gone `within` that time."""
        rings = self.live_rings()
        claim.mark(rings, layout.CLOSING_AT, time.monotonic_ns())
        self._closing = (time.monotonic() + within, len(rings))

    @property
    def is_closing(self) -> bool:
        return self._closing is not None

    def _take_back_closing(self) -> None:
        if self._closing and time.monotonic() > self._closing[0]:
            rings = [ring for ring in self.live_rings() if not ring.words[layout.EXIT_AT]]
            if len(rings) >= self._closing[1] and self._ended_at is None:
                debug.log("the job has not ended on the signal")
                claim.mark(rings, layout.CLOSING_AT, 0)
                self._closing = None
            else:
                self._closing = (float("inf"), 0)


def _current_folder() -> str:
    with debug.suppress(OSError):
        return os.getcwd()
    return ""


def run(command: Sequence[str], settings: Settings) -> int:
    """The command's exit code, 128 plus the signal that ended it, or 75. OSError if it can't start."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, the exit code would be lost
    launcher = Launcher(settings)
    standby = _start_standby(launcher)
    # The command inherits the signals that are ignored, so they are taken only once it has started.
    with signals.blocked() as mask:
        child = os.posix_spawnp(
            command[0],
            list(command),
            launcher.environment,
            setsigmask=mask,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
        inbox = signals.Inbox()
    launcher.start()
    code = _attend(child, launcher, inbox)
    launcher.finish(lambda: signals.ENDING & inbox.take(0))
    inbox.close()
    if standby and not launcher.agent.watches:  # or it watches what the command has left running
        standby.kill()
        standby.wait()
    if launcher.agent.spares_launcher:  # the ranks that it started next may have run to their end
        if code and launcher.agent.stopped_latest_ranks:
            return stop.EXIT_CODE
    # Whether the others die of a dead rank before `stop` gets to them is chance, so the code is the same.
    elif launcher.agent.stopped_at or (launcher.agent.stop_was_due and not launcher.is_closing):
        return stop.EXIT_CODE
    return code if code >= 0 else 128 - code


def _start_standby(launcher: Launcher) -> "subprocess.Popen[bytes] | None":
    """Starts a shell that turns into an agent if this process is killed, even with all of its job."""
    words, environment = start.command(launcher.settings.run_dir, launcher=launcher.id)
    with debug.suppress(OSError):
        return subprocess.Popen(
            ["/bin/sh", "-c", 'trap "" TERM; read _; exec "$@"', "sh", *words],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    return None


def _attend(child: int, launcher: Launcher, inbox: signals.Inbox) -> int:
    """Passes signals on until the child ends, and returns its code."""
    while True:
        # As a container's first process, this one inherits every orphan.
        while (ended := os.waitpid(-1, os.WNOHANG | _WNOTHREAD))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])
        if launcher.outlived_its_stop:
            os.kill(child, signal.SIGKILL)
            return -signal.SIGKILL  # not waited for: it may be stuck in a driver
        numbers = inbox.take(None)
        for number in numbers & signals.ENDING:  # at once, since the ranks may be going already
            pids = [ring.status.pid for ring in launcher.live_rings() if processes.is_local(ring.status)]
            if not all(signals.is_ignored(pid, number) for pid in (child, *pids)):
                launcher.mark_closing(HANGUP_TAKES if number == signal.SIGHUP else SHUTDOWN_TAKES)
        if numbers & signals.PASSED_ON:
            numbers, shared = inbox.sort_out(numbers)
            has_got = shared if os.getpgid(child) == os.getpgrp() else set()
            for number in (numbers & signals.PASSED_ON) - has_got:
                os.kill(child, number)
