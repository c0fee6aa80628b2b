"""Switches the recorder on and off, and carries it through fork, spawn and exit."""

import atexit
import dataclasses
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from wedgewatch.recorder import (
    identity,
    layout,
    patches,
    side_threads,
    state,
    torch_device,
    torch_hooks,
    vitals,
)
from wedgewatch.recorder.patches import Function
from wedgewatch.recorder.probes import core_dumps, snapshots, stable
from wedgewatch.recorder.ring import Ring
from wedgewatch.recorder.settings import Settings

# Each takes whether the interpreter is about to be finalised, which a forked child skips.
on_exit: list[Callable[[bool], None]] = []
_replaced_variables: dict[str, str | None] = {}


def new_job_id() -> str:
    return f"job-{os.urandom(4).hex()}"


def start(settings: Settings, chosen: bool) -> None:
    """`chosen` is true for the program's own call, and false where it inherits the recorder."""
    first = state.settings is None
    if not first and not chosen:
        return
    if not settings.job:
        settings = dataclasses.replace(settings, job=new_job_id())
    state.settings, state.chosen = settings, chosen
    for name, value in settings.as_variables().items():  # so that children join the same job
        _export(name, value)
    for name, value in core_dumps.variables(settings).items():
        _export(name, value)
    if state.tables is not None:
        if state.tables.ring.path.parent != settings.run_dir:
            state.log.warning("wedgewatch: the ring stays in %s", state.tables.ring.path.parent)
        state.publish(**identity.from_settings(settings, chosen))
        core_dumps.publish(state.tables.ring)
    if first:
        state.on_open += [_arrange_exit_mark, _mark_descendants, core_dumps.publish]
        patches.when_imported("multiprocessing.spawn", _hook_spawn)
        patches.wrap(threading, "_make_invoke_excepthook", side_threads.noting_deaths)
        torch_hooks.hook_when_imported()
    if chosen or identity.from_launcher():
        state.open_tables()


def _export(name: str, value: str) -> None:
    _replaced_variables.setdefault(name, os.environ.get(name))
    os.environ[name] = value


def _mark_descendants(ring: Ring) -> None:
    _export(identity.ANCESTOR, f"{ring.pid}:{ring.status['start_ticks']}")


def stop() -> None:
    if state.settings is None:
        return
    if state.tables is not None:
        ring = state.tables.ring.path
        for path in ring.parent.glob(f"{ring.stem}.*"):
            path.unlink(missing_ok=True)
    state.settings = None
    state.drop_ring()
    state.on_open.clear()
    state.off.clear()
    on_exit.clear()
    patches.undo_all()
    torch_device.reset()
    snapshots.forget()
    stable.forget()
    while _replaced_variables:
        name, value = _replaced_variables.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def mark_closing() -> None:
    """An orderly shutdown has begun, so the processes that go next are not dead ranks."""
    tables = state.open_tables()
    if tables is not None:
        tables.ring.words[layout.CLOSING_AT] = time.monotonic_ns()


def _arrange_exit_mark(_: Ring) -> None:
    atexit.unregister(_mark_exit)
    atexit.register(_mark_exit, True)
    process = sys.modules.get("multiprocessing.process")
    if process is not None and process.parent_process() is not None:
        from multiprocessing.util import Finalize

        # A forked child of multiprocessing runs these, and skips atexit.
        Finalize(None, _mark_exit, (False,), exitpriority=-1000)
        if sys.version_info >= (3, 12):
            patches.wrap(traceback, "print_exc", _noting_a_childs_failure)


def _noting_a_childs_failure(print_exc: Function) -> Function:
    """In later Pythons, multiprocessing prints a child's exception, and forgets it before any exit hook."""

    def noting(*args: Any, **kwargs: Any) -> Any:
        error = sys.exc_info()[1]
        if error and state.tables and sys._getframe(1).f_globals.get("__name__") == "multiprocessing.process":
            with state.guarded("the exit mark"):
                _mark_reason(state.tables.ring, error)
        return print_exc(*args, **kwargs)

    return noting


def _mark_reason(ring: Ring, error: BaseException) -> None:
    if isinstance(error, KeyboardInterrupt):
        mark_closing()
    else:
        ring.publish(raised=[vitals.describe_exception(error)])
        ring.words[layout.EXIT_FAILED] = 1


def _mark_exit(finalising: bool) -> None:
    if state.tables is None:
        return
    ring = state.tables.ring
    error = sys.exc_info()[1] or vitals.uncaught_exception()
    with state.guarded("the exit mark"):
        if isinstance(error, SystemExit):
            error = (error.__context__ or error) if error.code else None
        if error is not None:
            _mark_reason(ring, error)
        if finalising or not _threads_that_keep_it_alive():
            _finish(ring, finalising)
        else:  # multiprocessing waits for threads only after its finalisers
            threading.Thread(target=_finish, args=(ring, False), name="wedgewatch-exit").start()


def _threads_that_keep_it_alive() -> list[threading.Thread]:
    ours = (threading.main_thread(), threading.current_thread())
    return [thread for thread in threading.enumerate() if not thread.daemon and thread not in ours]


def _finish(ring: Ring, finalising: bool) -> None:
    with state.guarded("the exit mark"):
        while not finalising and (others := _threads_that_keep_it_alive()):
            others[0].join()
        stable.log_races()
        ring.words[layout.EXIT_AT] = time.monotonic_ns()
        for callback in on_exit:
            callback(finalising)


class _InheritWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        # The child has not restored sys.path yet, and must start even if wedgewatch can't.
        root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        source = (
            "import contextlib, sys\n"
            f"sys.path.append({root!r})\n"
            "with contextlib.suppress(Exception):\n"
            "    import wedgewatch; wedgewatch._inherit()"
        )
        return exec, (source, {})


def _hook_spawn(spawn: Any) -> None:
    def with_recorder(original: Function) -> Function:
        return lambda name: original(name) | {"wedgewatch": _InheritWhenUnpickled()}

    patches.wrap(spawn, "get_preparation_data", with_recorder)
