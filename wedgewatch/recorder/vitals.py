"""What a process reports about itself from its watchdog thread: a heartbeat, and once it has
gone quiet, where its threads are, which exceptions they hold, and its hidden collectives."""

import contextlib
import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice, repeat
from operator import methodcaller
from types import FrameType
from typing import Any

from wedgewatch import debug
from wedgewatch.recorder import (
    installed,
    layout,
    lock_files,
    marks,
    names,
    native,
    state,
    terminal,
    torch_device,
    torch_reducer,
)
from wedgewatch.recorder.callee import TRUTH_TEST, callee
from wedgewatch.recorder.descriptors import Descriptor
from wedgewatch.recorder.probes import snapshots, stable
from wedgewatch.recorder.ring import Ring
from wedgewatch.recorder.side_threads import SideThreads
from wedgewatch.recorder.spells import Spells
from wedgewatch.recorder.tables import Tables
from wedgewatch.recorder.threads import id_of

_DEVICE_PART = "reading NCCL's status"
FROZEN_AFTER = 1.25  # seconds between two heartbeats
FRAMES_KEPT = 20  # at each end of a stack
THREADS_KEPT = 8
CALLS_NAMED = 6  # innermost frames; a function mode or a tensor's repr adds a few of torch's
# These wait for the GPU, if they are called on one of its tensors.
_SYNCS = {"synchronize", "item", "cpu", "tolist", "to", "cuda", "copy_", "float", "int", "bool", TRUTH_TEST}
_MODEL_CODE = ("/torch/nn/modules/", "/torch/_dynamo/")
# Programs catch these in their normal course, and may block inside the handler.
_ROUTINE = ("Empty", "Full", "Again", "StopIteration", "TimeoutError", "ImportError", "ModuleNotFoundError")


class Vitals:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._cpu, self._cpu_per_tick = time.process_time(), layout.TICK
        self._activity = (0, 0)
        self._unseen_for = 0.0  # seconds before this heartbeat in which it could not look
        self._on_device: native.DeviceProgress | None = None
        self._marked: marks.Progress | None = None
        self._report: dict[str, Any] = {}
        self._spells = Spells(tables)
        self._side_threads = SideThreads()
        self._native_ops: dict[int, Any] | None = None
        self._request = str(tables.ring.path.with_suffix(layout.STACKS_REQUEST_SUFFIX))
        self._stack_file: Descriptor | None = None
        self.stack_signal: int | None = None
        self._on_collection = _collection_marker(tables.ring)
        gc.callbacks.append(self._on_collection)

    def beat(self) -> None:
        words, now, cpu = self._tables.ring.words, time.monotonic_ns(), time.process_time()
        gap = (now - words[layout.HEARTBEAT]) / 1e9
        used = cpu - self._cpu
        # A call that holds the GIL makes a gap too, but it burns CPU all through it.
        if gap > FROZEN_AFTER and used < 1.5 * self._cpu_per_tick + gap / 4:
            words[layout.THAWED_AT] = now
        self._unseen_for = gap if gap > FROZEN_AFTER else 0.0
        words[layout.HEARTBEAT] = now
        self._cpu, self._cpu_per_tick = cpu, used * layout.TICK / max(gap, layout.TICK)
        if "self-reports" not in state.off:
            with state.guarded("self-reports"):
                self._refresh(now)
        with debug.suppress(OSError):
            snapshots.answer_if_asked(self._tables.ring.path)
        for part, callback in state.on_beat.copy().items():
            if part not in state.off:
                with state.guarded(part):
                    callback()
        if self._stack_file is not None and not self._stack_file.is_ours():
            with debug.suppress(OSError):
                self.offer_stack_dumps()
        elif self._stack_file is not None and os.path.exists(self._request):
            faulthandler.dump_traceback(self._stack_file.number, all_threads=True)
            with debug.suppress(OSError):
                os.unlink(self._request)

    def _refresh(self, now: int) -> None:
        ring = self._tables.ring
        torch = sys.modules.get("torch") if self._tables.groups else None
        if torch:
            torch_device.note_contexts(torch)
            torch_reducer.settle()
        activity = (ring.words[layout.HEAD], native.ops_issued(self._tables))
        if activity[1] != self._activity[1]:
            ring.words[layout.NATIVE_AT] = now
        quiet = activity == self._activity
        self._activity = activity
        report: dict[str, Any] = {
            "left": bool(torch) and not sys.modules["torch.distributed"].is_initialized()
        }
        report |= self._spells.report(now / 1e9)
        report["side_threads"] = self._side_threads.report(now / 1e9)
        hidden = native.hidden_counts(self._tables)
        report["hiding"] = [serial for serial, count in hidden.items() if count]
        if quiet:
            report |= {"head": activity[0], **_threads(self._tables), **self._hidden_ops(hidden, activity[1])}
            self._date(report["stacks"], now / 1e9)
        else:
            self._native_ops = None
        if _DEVICE_PART not in state.off:
            with state.guarded(_DEVICE_PART):
                report |= self._device_progress(now, report.get("stacks", []))
        if counted := stable.counts():
            report["stable"] = counted
        if report != self._report:
            self._report = report
            ring.publish_vitals(report)

    def _date(self, stacks: list[dict[str, Any]], now: float) -> None:
        earlier = {stack["tid"]: stack for stack in self._report.get("stacks", ())}
        for stack in stacks:
            before = earlier.get(stack["tid"])
            is_unmoved = before is not None and before["frames"] == stack["frames"]
            stack["since"] = before["since"] + self._unseen_for if before and is_unmoved else now

    def _hidden_ops(self, hidden: dict[int, int], issued: int) -> dict[str, Any]:
        part = "reading torch's flight recorder"
        report: dict[str, Any] = {"hidden": hidden}
        if part not in state.off:
            with state.guarded(part):
                # A dump holds the GIL for some milliseconds, so it is only for ops that the hooks miss.
                if self._native_ops is None and any(hidden.values()):
                    self._native_ops = native.latest_ops(self._tables, hidden)
                report["native_ops"] = self._native_ops or {}
        return report if native.ops_issued(self._tables) == issued else {}

    def _device_progress(self, now: int, stacks: list[dict[str, Any]]) -> dict[str, Any]:
        words, before = self._tables.ring.words, self._on_device
        progress = self._on_device = native.device_progress(self._tables)
        marked = self._tables.marks.progress() if self._tables.marks else None
        moved = bool(
            marked and any(marked.words) and (not self._marked or marked.words != self._marked.words)
        )
        self._marked, unfinished = marked, bool(marked and marked.lags)
        if progress is not None:
            counts_moved = before is None or progress[:4] != before[:4]
            moved |= counts_moved and any(any(counts.values()) for counts in progress[:4])
            # Where torch doesn't count what has completed, a thread that stays in a sync is a sign too.
            syncing = not progress.counted and any(
                {frame["function"], frame.get("call")} & _SYNCS
                for stack in stacks
                for frame in stack["frames"][:2]
            )
            unfinished |= not counts_moved and (progress.unfinished > 0 or syncing)
        if moved:
            words[layout.DEVICE_MOVED_AT] = now
        stuck = unfinished and not moved
        words[layout.DEVICE_STUCK_SINCE] = (words[layout.DEVICE_STUCK_SINCE] or now) if stuck else 0
        if progress is None:
            return {}
        return {
            "completed": progress.collectives,
            "transfers_completed": progress.transfers,
            "completed_at_most": progress.collectives_at_most,
            "transfers_completed_at_most": progress.transfers_at_most,
        }

    def offer_stack_dumps(self) -> None:
        """For hosts that deny ptrace. The signal serves when this thread can't get the GIL."""
        ring = self._tables.ring
        earlier, path = self._stack_file, ring.path.with_suffix(layout.STACKS_SUFFIX)
        self._stack_file = Descriptor(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        if earlier is not None and earlier.number != self._stack_file.number:
            earlier.close()
        numbers = range(signal.SIGRTMAX - 3, signal.SIGRTMIN, -1)
        free = (number for number in numbers if signal.getsignal(number) == signal.SIG_DFL)
        self.stack_signal = self.stack_signal or next(free, None)
        if self.stack_signal:
            faulthandler.register(self.stack_signal, self._stack_file.number, all_threads=True)
            ring.publish(stack_signal=self.stack_signal, stack_descriptor=self._stack_file.number)

    def report_again(self) -> None:
        """The ring has a new file, and may have lost what was in it."""
        self._report = {}
        self.offer_stack_dumps()

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_collection)
        if self.stack_signal is not None:
            faulthandler.unregister(self.stack_signal)
        if self._stack_file is not None:
            self._stack_file.close()
        self.stack_signal = self._stack_file = None


def _collection_marker(ring: Ring) -> Callable[[str, Any], object]:
    """A callback for `gc` that runs no bytecode.

    A signal that comes during a collection is handled at the next bytecode. Inside a callback, the
    handler's exception would be lost.
    """

    def storing(values: Iterator[int]) -> property:
        return property(partial(next, map(ring.words.__setitem__, repeat(layout.GC_SINCE), values)))

    phases = type("Phases", (), {"start": storing(iter(time.monotonic_ns, None)), "stop": storing(repeat(0))})
    return partial(getattr, phases())


def _frames_and_exceptions() -> list[dict[int, Any]]:
    """With the collector off, or Python 3.11 can deadlock in these calls (CPython gh-106883).

    The steps are chained so that no bytecode, and so no other thread, runs between them. Otherwise a fork
    could leave a child with its collector off, or we could undo the program's own `gc.disable()`.
    """
    call, reads = methodcaller("__call__"), (sys._current_frames, sys._current_exceptions)
    steps = {True: (gc.disable, *reads, gc.enable), False: reads}
    results: list[Any] = []
    was_enabled = gc.isenabled()
    try:
        results += map(call, chain.from_iterable(map(steps.__getitem__, map(call, [gc.isenabled]))))
    except Exception:  # an audit hook may refuse
        if was_enabled:
            gc.enable()
        raise
    return [result for result in results if result is not None]


def _threads(tables: Tables) -> dict[str, Any]:
    """The main thread, those that have stamped or wait for a GPU, and those that run the program."""
    lanes = tables.ring.stamping_tids
    frames, handling = _frames_and_exceptions()
    # `threading.enumerate` takes a lock that the served program takes too.
    threads = list(vars(threading)["_active"].values())
    stacks, raised = [], []
    threads = [t for t in threads if t.ident in frames]
    on_gpu = bool(tables.ring.status.get("gpu_uuids"))
    known = [t for t in threads if id_of(t) in lanes or id_of(t) == os.getpid()]
    syncing = [t for t in threads if on_gpu and t not in known and _callee(frames[t.ident]) == "synchronize"]
    # An engine's work is stamped, but a training loop on a thread may not have come to its first op.
    others = [] if tables.ring.status.get("role") else [t for t in threads if t not in (*known, *syncing)]
    own = (thread for thread in others if _runs_the_program(_walk(frames[thread.ident])))
    locked_out = (t for t in threads if lock_files.is_lock_code(frames[t.ident]))  # such as a download's pool
    for thread in islice(dict.fromkeys(chain(known, syncing, locked_out, own)), THREADS_KEPT):
        stacks.append(describe_stack(_walk(frames[thread.ident]), thread))
        if (where := stacks[-1]["frames"]) and where[0].get("call") == "sleep":
            stacks[-1] |= lock_files.report(frames[thread.ident])
        if terminal.is_read_by(id_of(thread)):
            stacks[-1]["reads_terminal"] = True
        error: Any = handling.get(thread.ident)
        error = error[1] if isinstance(error, tuple) else error  # a triple before Python 3.12
        if error is None and id_of(thread) == os.getpid():
            error = uncaught_exception()
        if isinstance(error, Exception) and type(error).__name__ not in _ROUTINE:
            raised.append(describe_exception(error))
    return {"stacks": stacks, "raised": raised}


def stack_of(thread: threading.Thread) -> dict[str, Any] | None:
    frame = _frames_and_exceptions()[0].get(thread.ident or 0)
    return frame and describe_stack(_walk(frame), thread)


def describe_stack(walk: list[tuple[FrameType, int]], thread: threading.Thread) -> dict[str, Any]:
    return {"frames": _describe_frames(walk), "thread_name": thread.name, "tid": id_of(thread)}


def _walk(innermost: FrameType) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_stack(innermost))


def _own_depth(walk: list[tuple[FrameType, int]]) -> int | None:
    return next((n for n, (frame, _) in enumerate(walk) if names.kind_of(frame.f_code) == names.OWN), None)


def _runs_the_program(walk: list[tuple[FrameType, int]]) -> bool:
    """Whether it is in the user's own code, or runs or compiles a model that it has been handed."""
    files = (frame.f_code.co_filename for frame, _ in walk)
    return _own_depth(walk) is not None or any(part in file for file in files for part in _MODEL_CODE)


def _describe_frames(walk: list[tuple[FrameType, int]]) -> list[dict[str, Any]]:
    """Of a deep stack, both ends and the user's own frame."""
    own = _own_depth(walk)
    return [
        {"function": frame.f_code.co_name, "file": frame.f_code.co_filename, "line": line or 0}
        | ({"call": _callee(frame)} if depth < CALLS_NAMED or depth == own else {})
        | ({"installed": True} if installed.is_library(frame.f_code.co_filename) else {})
        for depth, (frame, line) in enumerate(walk)
        if min(depth, len(walk) - 1 - depth) < FRAMES_KEPT
        or own in (depth, depth + 1)
        or frame.f_code.co_name == "_bootstrap"
    ]


def _callee(frame: FrameType) -> str:
    return callee(frame.f_code, max(frame.f_lasti, 0))


def uncaught_exception() -> BaseException | None:
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def describe_exception(error: BaseException) -> dict[str, str]:
    # Only plain text arguments are read: `str(error)` would run the program's code on our thread.
    message = "" if state.private else " ".join(part for part in error.args if isinstance(part, str))
    text = f"{type(error).__name__}: {message[:200]}" if message else type(error).__name__
    return {"text": text, "site": names.site_of_error(error)}
