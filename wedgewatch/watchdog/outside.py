"""Runs a command with hooks in all its Python processes, and watches it from outside."""

import contextlib
import os
import signal
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from wedgewatch.collectors.ring import RingFile
from wedgewatch.collectors.run_folder import RunFolder
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder import layout, lifecycle
from wedgewatch.recorder.settings import Settings, variable
from wedgewatch.watchdog import boot, stop
from wedgewatch.watchdog.alarms import log
from wedgewatch.watchdog.watcher import Watcher

ENDING_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP}
PASSED_ON = ENDING_SIGNALS | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}
AWAITED = PASSED_ON | {signal.SIGCHLD}
SENT_BY_TERMINAL = 0x80  # SI_KERNEL
FINISH_DEADLINE = 30.0
HELPERS_DEADLINE = 30.0  # after an alarm: the rest of its specimen, and its news
EXPORTER_DEADLINE = 2.0
OUTLIVES_KILL_BY = 1.0


class OutsideWatch:
    """A watcher on a thread of this process, for whatever is started with its `environment`."""

    def __init__(self, settings: Settings, on_alarm: Callable[[Verdict], object] | None = None) -> None:
        self.settings = replace(settings, job=settings.job or lifecycle.new_job_id())
        self.environment = boot.with_hooks(os.environ) | self.settings.as_variables() | {"WEDGEWATCH": "1"}
        for secret in ("webhook", "notify_command"):  # this process sends the news, so the job needn't know
            self.environment.pop(variable(secret), None)
        # The job's name won't do to know our own rings: the program may change it, and others may share it.
        self.launcher = self.environment[layout.LAUNCHER_VARIABLE] = os.urandom(4).hex()
        self.watcher = Watcher(
            self.settings, self._owns, outside=True, on_alarm=on_alarm, launcher=self.launcher
        )
        self.stopped_at: float | None = None  # when `stop` began to signal the job
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="wedgewatch", daemon=True)

    def _owns(self, ring: RingFile) -> bool:
        return ring.status.launcher == self.launcher

    def __enter__(self) -> "OutsideWatch":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join(FINISH_DEADLINE)
        self._notice_stop()
        patience = EXPORTER_DEADLINE if self.settings.metrics_file else 0.0
        if self.watcher.saw_alarm:
            patience = HELPERS_DEADLINE + (self.settings.kill_after if self.stopped_at else 0.0)
        if patience:
            self.watcher.helpers.wait(patience, give_up=lambda: ENDING_SIGNALS & signal.sigpending())
            self._notice_stop()

    def _notice_stop(self) -> None:
        with contextlib.suppress(OSError):
            stop.launcher_mark(self.settings.run_dir, self.launcher).unlink()
            self.stopped_at = self.stopped_at or time.monotonic()

    @property
    def outlived_its_stop(self) -> bool:
        """A command that has no ring and has overwritten its environment is known to this process alone."""
        grace = self.settings.kill_after + OUTLIVES_KILL_BY
        asked = self.settings.action == "stop"
        return asked and self.stopped_at is not None and time.monotonic() - self.stopped_at > grace

    def _watch(self) -> None:
        warned = False
        while True:
            ending = self._done.wait(layout.TICK)
            try:
                if ending and self.watcher.awaits_other_hosts() and not ENDING_SIGNALS & signal.sigpending():
                    ending = False
                    time.sleep(layout.TICK / 5)
                self.watcher.finish() if ending else self.watcher.tick()
            except Exception as error:
                if not warned and self.settings.run_dir.is_dir():
                    log.warning("wedgewatch: watching from outside failed, and the job runs on: %r", error)
                warned = True
            if ending:
                break
            self._notice_stop()
            if self.outlived_its_stop:
                os.kill(os.getpid(), signal.SIGCHLD)  # wakes `run`

    def mark_closing(self) -> None:
        """Tells every watcher that the processes which go next were asked to."""
        with contextlib.suppress(OSError):
            rings = [ring for job in RunFolder(self.settings.run_dir).jobs() for ring in job.rings]
            for ring in rings:
                if self._owns(ring):
                    with open(ring.path, "r+b", buffering=0) as file:
                        os.pwrite(
                            file.fileno(), struct.pack("<Q", time.monotonic_ns()), 8 * layout.CLOSING_AT
                        )


def run(command: Sequence[str], settings: Settings) -> int:
    """The command's exit code, 128 plus the signal that ended it, or 75. OSError if it can't start."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, the exit code would be lost
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, AWAITED)
    with OutsideWatch(settings) as watch:
        child = os.posix_spawnp(
            command[0],
            list(command),
            watch.environment,
            setsigmask=mask,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
        code, asked_to_end = _attend(child, watch)
    # Whether the others die of a dead rank before `stop` gets to them is chance, so the code is the same.
    if watch.stopped_at or (watch.watcher.ended_wedged and not asked_to_end):
        return stop.EXIT_CODE
    return code if code >= 0 else 128 - code


def _attend(child: int, watch: OutsideWatch) -> tuple[int, bool]:
    """Passes signals on until the child ends. Gives its code, and whether a signal asked it to."""
    asked_to_end = False
    while True:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status), asked_to_end
        if watch.outlived_its_stop:
            os.kill(child, signal.SIGKILL)
            return -signal.SIGKILL, asked_to_end  # not waited for: it may be stuck in a driver
        received = signal.sigwaitinfo(AWAITED)
        if received.si_signo in ENDING_SIGNALS:
            asked_to_end = True
            watch.mark_closing()
        # A key pressed in the terminal reaches the whole process group by itself.
        typed = received.si_code == SENT_BY_TERMINAL and received.si_signo in (signal.SIGINT, signal.SIGQUIT)
        if received.si_signo in PASSED_ON and not typed:
            os.kill(child, received.si_signo)
