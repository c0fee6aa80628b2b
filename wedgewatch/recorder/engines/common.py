"""What every adapter shares: starting, declaring a process, long phases, titles and logging."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from wedgewatch.recorder import calls, lifecycle, state
from wedgewatch.recorder.engines import arrivals, compilers, hooks, source
from wedgewatch.recorder.engines.hooks import Around, Hook, Part

LONG_PHASE = 600.0
LONGEST_DUMP = 30.0  # seconds
UNTIL_RELEASED = float("inf")
# Until an engine sets a title, it is the command line, which may hold an API key.
_TITLE = re.compile(r"[\w.-]+::[\w.-]+")
_ANNOUNCED = "WEDGEWATCH_ANNOUNCED"  # the job that an ancestor has said wedgewatch is on for

_started: set[str] = set()


def start(engine: str, parts: Callable[[], tuple[Part, ...]]) -> None:
    if engine in _started:
        return
    _started.add(engine)
    state.private = True
    state.on_open.append(hooks.publish_losses)
    _keep_logger()
    _announce()
    try:
        root = source.package_folder(engine)

        def may_exist(module: str) -> bool:
            return module.partition(".")[0] != engine or bool(root and source.module_file(root, module))

        for part in (*parts(), *_PARTS):
            hooks.attach(part, may_exist)
    except Exception as error:
        # The server's other processes go on counting work, so this one has to say that it can't.
        state.open_tables()
        hooks.contain(Part(f"watching {engine}", (), stops_clock=True), error)


def _announce() -> None:
    settings = state.settings
    if settings is None or os.environ.get(_ANNOUNCED) == settings.job:
        return
    os.environ[_ANNOUNCED] = settings.job
    action = settings.action + " (a dry run)" * (settings.action == "stop" and settings.dry_run)
    where = (
        "no specimens are taken" if settings.action == "log" else f"specimens go to {settings.specimen_dir}"
    )
    # As a warning, since the engines show nothing less from a logger that is not their own.
    state.log.warning(
        "wedgewatch: on; the action is %s, stall_after is %g s, and %s", action, settings.stall_after, where
    )


def declare(role: str, name: str, replica: str = "") -> None:
    """`name` serves until the process has a title. The first role stands."""
    tables = state.open_tables()
    if tables is not None and not tables.ring.status.get("role"):
        state.publish(role=role, name=_title() or name, replica=replica_named(replica))


def replica_named(name: str) -> str:
    """A server that the user has given a replica's name is that one replica."""
    return (state.settings.replica if state.settings else "") or name


def place(**axes: tuple[int, int]) -> None:
    """Each axis is an index and a size. As in the engines' titles, those of size 1 are left out."""
    state.publish(position={axis: int(index) for axis, (index, size) in axes.items() if size > 1})


def closing(*_: Any, **__: Any) -> None:
    lifecycle.mark_closing()


def ending(*_: Any, **__: Any) -> None:
    """The whole server has been told to end, and not just an engine in a program that may go on."""
    closing()
    if state.tables is not None and "ending_at" not in state.tables.ring.status:
        state.publish(ending_at=time.monotonic())


def dumping_stacks(*_: Any, **__: Any) -> None:
    """An engine's own watchdog dumps stacks again and again in a wedge, and that must not pass for work."""
    state.publish(dumps_until=time.monotonic() + LONGEST_DUMP)


def dumped_stacks(*_: Any, **__: Any) -> None:
    state.publish(dumps_until=time.monotonic())


def grace(name: str) -> Callable[..., Around]:
    """A long phase. It pauses the progress clock for as long as something works, up to `max_busy`."""
    return lambda *_, **__: calls.Grace(name, UNTIL_RELEASED, "phase")


def start_up(name: str) -> Callable[..., Around]:
    """The same, for a part of start-up."""
    return lambda *_, **__: calls.Grace(name, UNTIL_RELEASED, "start_up")


class HeldGrace:
    """A grace that lasts for as long as a state does, and not for one call."""

    def __init__(self) -> None:
        self._grace: calls.Grace | None = None
        self._name: str | None = None

    def hold(self, name: str | None) -> None:
        """None releases it."""
        if name != self._name:
            if self._grace is not None:
                self._grace.__exit__()
            self._name, self._grace = name, None
            if name is not None:
                self._grace = calls.Grace(name, UNTIL_RELEASED, "state")
                self._grace.__enter__()


class Lease:
    """A grace that a scheduler renews on each turn, so that it ends when the scheduler itself gets stuck."""

    SHARE = 0.125  # of `stall_after`; it lasts for twice as long as this

    def __init__(self) -> None:
        self.name: str | None = None
        self._grace: calls.Grace | None = None
        self._since = self._renew_at = 0.0

    def hold(self, name: str | None, longest: float = UNTIL_RELEASED) -> None:
        """None releases it."""
        now = time.monotonic()
        if name == self.name and now < self._renew_at:
            return
        if self._grace is not None:
            self._grace.__exit__()
        self._since = self._since if name == self.name else now
        period = self.SHARE * state.settings.stall_after if state.settings else 0.0
        self.name, self._grace, self._renew_at = name, None, now + period
        if name is not None and now - self._since < longest:
            self._grace = calls.Grace(name, 2 * period, "state")
            self._grace.__enter__()


def _title() -> str | None:
    titles = sys.modules.get("setproctitle")
    title: str = titles.getproctitle() if titles else ""
    return title if _TITLE.fullmatch(title) else None


def _retitle(*_: Any, **__: Any) -> None:
    if state.tables is not None and (title := _title()):
        state.publish(name=title)


def _keep_logger(*_: Any, **__: Any) -> None:
    """A logging file disables the loggers that it doesn't list, and a quiet level would hide a recovery."""
    state.log.disabled = False
    if state.log.level == logging.NOTSET:
        state.log.setLevel(logging.WARNING)


_compiling = grace("compiling")
_PARTS = (
    Part("naming processes", (Hook("setproctitle:setproctitle", after=_retitle),)),
    arrivals.EVENT_LOOP,
    Part("noticing a signal to end", (Hook("uvicorn.server:Server.handle_exit", closing, optional=True),)),
    Part("keeping the logger on", (Hook("logging.config:DictConfigurator.configure", after=_keep_logger),)),
    Part("grace for compiling", tuple(Hook(path, _compiling, optional=True) for path in compilers.PATHS)),
)
