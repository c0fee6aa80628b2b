"""The two threads that `install` starts: one keeps the heartbeat, and one runs a watcher."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from wedgewatch.recorder import layout, lifecycle, state, vitals
from wedgewatch.recorder.ring import Ring
from wedgewatch.recorder.settings import Settings, report_misspelt_variables

if TYPE_CHECKING:
    from wedgewatch.evidence.verdict import Verdict
    from wedgewatch.watchdog.watcher import Watcher

WATCHING, HEARTBEAT = "the watchdog", "the heartbeat"
EXIT_DEADLINE = 5.0
# A peer's sockets close a moment before the kernel shows it as gone, so a failure is looked at twice or more.
LOOKS_AFTER_FAILURE = (0.0, 0.05, 0.15, 0.3)
FAULTS_BORNE = 5

_on_alarm: "Callable[[Verdict], object] | None" = None
_thread: "_WatchdogThread | None" = None


def install(chosen: dict[str, Any] | None, on_alarm: "Callable[[Verdict], object] | None") -> None:
    """`chosen` holds the program's own keywords, and is None where the process inherits its settings."""
    global _on_alarm
    if chosen is not None and state.settings is None:
        report_misspelt_variables()
    settings = Settings.resolve(**(chosen or {}))
    _on_alarm = on_alarm or _on_alarm
    with state.guarded("recording"):
        if _start_thread not in state.on_open:
            state.on_open.append(_start_thread)
            lifecycle.on_exit.append(_at_exit)
        lifecycle.start(settings, chosen is not None)


def uninstall() -> None:
    global _on_alarm
    if _thread is not None:
        _thread.halt()
        if _thread.is_alive():
            _thread.join(EXIT_DEADLINE)
    _forget_thread()
    _on_alarm = None
    lifecycle.stop()


def _start_thread(ring: Ring) -> None:
    global _thread
    _thread = _WatchdogThread(ring)
    _thread.start()


def _forget_thread() -> None:
    global _thread
    if _thread is not None:
        _thread.vitals.close()
    _thread = None


os.register_at_fork(after_in_child=_forget_thread)


def _at_exit(finalising: bool) -> None:
    if _thread is not None:
        _thread.last_look()
        # A thread that is inside torch when the interpreter is finalised aborts the process.
        if finalising:
            _thread.halt()


def _call_on_alarm(verdict: "Verdict") -> None:
    """On a thread of its own, so that a callback which blocks doesn't blind the watcher."""

    def call(callback: "Callable[[Verdict], object]") -> None:
        try:
            if _thread is not None:  # or the programs that it starts would inherit our blocked signals
                signal.pthread_sigmask(signal.SIG_SETMASK, _thread.programs_mask)
            callback(verdict)
        except Exception:
            state.log.exception("wedgewatch: on_alarm raised")

    if _on_alarm is not None:
        thread = threading.Thread(target=call, args=(_on_alarm,), name="wedgewatch-on-alarm", daemon=True)
        try:
            thread.start()
            thread.join(layout.TICK)
        except RuntimeError:  # from Python 3.12, no thread starts once the interpreter is exiting
            call(_on_alarm)


class _WatchdogThread(threading.Thread):
    def __init__(self, ring: Ring) -> None:
        super().__init__(name=vitals.THREAD_NAME, daemon=True)
        assert state.tables is not None
        self.vitals = vitals.Vitals(state.tables)
        self._ring = ring
        self._wake = state.wake_watchdog
        self._halted = False
        self._exiting = False
        self._looked_last = threading.Event()
        self._failed_at = 0
        self._faults = 0
        self._blind = False
        self._watcher: Watcher | None = None
        with state.guarded("the faulthandler fallback"):
            self.vitals.offer_stack_dumps()
        with state.guarded(WATCHING):
            self._watcher = _new_watcher(ring)
        # A watcher writes specimens and logs, which can block. A late heartbeat would read as a held GIL.
        self._beating = threading.Lock()
        self._watching = threading.Thread(target=self._keep_watch, name=f"{self.name}-watcher", daemon=True)

    def start(self) -> None:
        # A thread inherits its mask. Ours must not take a signal that the program blocks to wait for it.
        own = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, self.vitals.stack_signal}
        self.programs_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - own)
        try:
            super().start()
            self._ring.words[layout.WATCHDOG_TID] = self.native_id or 0
            self._watching.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, self.programs_mask)

    def run(self) -> None:
        with state.guarded(HEARTBEAT):
            while not self._halted:
                # Not a timed wait: some builds of Python time those on the wall clock, which can be set back.
                time.sleep(layout.TICK)
                self._beat()
                self._wake.set()

    def _beat(self) -> None:
        with self._beating:
            if not self._halted:
                self.vitals.beat()

    def _keep_watch(self) -> None:
        while not self._halted:
            self._wake.wait()
            self._wake.clear()
            exiting = self._exiting and not self._looked_last.is_set()
            if exiting or self._ring.words[layout.FAILED_AT] != self._failed_at:
                with state.guarded(HEARTBEAT):
                    self._beat()  # the process may not live to the next one
            if self._watcher is not None and not self._halted:
                with state.guarded(WATCHING):
                    self._watch(self._watcher, exiting)
            if exiting:
                self._looked_last.set()

    def _watch(self, watcher: "Watcher", exiting: bool) -> None:
        watcher.on_alarm = _call_on_alarm if _on_alarm else None
        watcher.settings = state.settings or watcher.settings
        try:
            failed_at = self._ring.words[layout.FAILED_AT]
            if failed_at != self._failed_at:
                watcher.call_stand_in(self._ring.path)
                for pause in LOOKS_AFTER_FAILURE:
                    time.sleep(pause)
                    watcher.tick(urgent=True)
                    if watcher.has_open_episode():
                        break
                self._failed_at = self._ring.words[layout.FAILED_AT]
            else:
                watcher.tick()
            if exiting:
                watcher.finish()
            self._faults = 0
            self._check_ring()
        except Exception as error:
            self._faults += 1
            if self._faults < FAULTS_BORNE:
                return
            if isinstance(error, OSError):  # a lack of room or of descriptors passes
                self._go_blind(str(error))
            else:
                self._watcher = None
                state.contain(WATCHING, error)

    def _check_ring(self) -> None:
        if os.path.exists(self._ring.path):
            if self._blind:
                state.log.warning("wedgewatch: process %d watches again.", self._ring.pid)
            self._blind = False
        elif not self._ring.words[layout.EXIT_AT]:
            self._go_blind(f"its ring {self._ring.path} has been removed, and only a restart makes another")

    def _go_blind(self, reason: str) -> None:
        if not self._blind:
            state.log.warning("wedgewatch: process %d can't watch, and runs on: %s", self._ring.pid, reason)
        self._blind = True

    def last_look(self) -> None:
        if self.is_alive() and self._watching.is_alive() and not self._looked_last.is_set():
            self._exiting = True
            self._wake.set()
            self._looked_last.wait(EXIT_DEADLINE)

    def halt(self) -> None:
        """This thread may sleep out its tick, but it does nothing more."""
        self._halted = True
        self._wake.set()
        if self._beating.acquire(timeout=EXIT_DEADLINE):
            self._beating.release()
        if self._watching.is_alive():
            self._watching.join(EXIT_DEADLINE)


def _new_watcher(ring: Ring) -> "Watcher | None":
    """Imported on the program's thread: an import on ours could be caught half done by a fork."""
    try:
        from wedgewatch.watchdog.watcher import Watcher
    except ImportError:
        if state.chosen:
            raise
        return None  # `wedgewatch run` from another environment, which watches from outside
    assert state.settings is not None
    return Watcher(state.settings, lambda other: other.path == ring.path, outside=False)
