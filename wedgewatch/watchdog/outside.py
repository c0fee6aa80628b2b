"""Runs a command with hooks in all its Python processes, and watches it from outside."""

import contextlib
import os
import signal
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from wedgewatch.collectors.ring import RingFile
from wedgewatch.collectors.run_folder import RunFolder
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder import layout, lifecycle
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import boot
from wedgewatch.watchdog.alarms import log
from wedgewatch.watchdog.watcher import Watcher

ENDING_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP}
PASSED_ON = ENDING_SIGNALS | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}
SENT_BY_TERMINAL = 0x80  # SI_KERNEL
FINISH_DEADLINE = 15.0


class OutsideWatch:
    """A watcher on a thread of this process, for whatever is started with its `environment`."""

    def __init__(self, settings: Settings, on_alarm: Callable[[Verdict], object] | None = None) -> None:
        self.settings = replace(settings, job=settings.job or lifecycle.new_job_id())
        self.environment = boot.with_hooks(os.environ) | self.settings.as_variables() | {"WEDGEWATCH": "1"}
        # The job's name won't do to know our own rings: the program may change it, and others may share it.
        self.launcher = self.environment[layout.LAUNCHER_VARIABLE] = os.urandom(4).hex()
        self.watcher = Watcher(self.settings.run_dir, self._owns, outside=True, on_alarm=on_alarm)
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

    def _watch(self) -> None:
        warned = False
        while True:
            ending = self._done.wait(layout.TICK)
            try:
                self.watcher.finish() if ending else self.watcher.tick()
            except Exception as error:
                if not warned and self.settings.run_dir.is_dir():
                    log.warning("wedgewatch: watching from outside failed, and the job runs on: %r", error)
                warned = True
            if ending:
                break
        for child in self.watcher.alarms.captures:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(FINISH_DEADLINE)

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
    """The command's exit code, or 128 plus the signal that ended it. OSError if it can't start."""
    awaited = PASSED_ON | {signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, the exit code would be lost
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    with OutsideWatch(settings) as watch:
        child = os.posix_spawnp(
            command[0],
            list(command),
            watch.environment,
            setsigmask=mask,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
        while True:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else 128 - code
            received = signal.sigwaitinfo(awaited)
            if received.si_signo in ENDING_SIGNALS:
                watch.mark_closing()
            # A key pressed in the terminal reaches the whole process group by itself.
            typed = received.si_code == SENT_BY_TERMINAL and received.si_signo in (
                signal.SIGINT,
                signal.SIGQUIT,
            )
            if received.si_signo in PASSED_ON and not typed:
                os.kill(child, received.si_signo)
