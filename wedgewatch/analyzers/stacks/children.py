"""Follows a wait from a process into its children, by their stacks."""

import re
from itertools import takewhile
from typing import Literal

from wedgewatch.analyzers.stacks import frames
from wedgewatch.evidence.process import Process
from wedgewatch.evidence.stacks import Stack

Kind = Literal["data loader worker", "worker", "child"]

_WAITS_IN: tuple[tuple[Kind, re.Pattern[str]], ...] = (
    ("data loader worker", re.compile(r"(?:^|/)\w*dataloader\.py$")),
    ("child", re.compile(r"(?:^|/)subprocess\.py$")),
    ("worker", re.compile(r"(?:^|/)(?:multiprocess(?:ing)?|concurrent/futures)/\w+\.py$")),
)
_WAITING_CALLS = ("system", "waitpid", "wait4", "waitid")
_IN_A_WORKER = re.compile(r"(?:^|/)(?:multiprocess(?:ing)?/\w+|_utils/worker)\.py$")
_RUNS_TASKS = re.compile(r"^<|(?:^|/)(?:multiprocess/\w+|stateful_dataloader/worker)\.py$")


def awaited_kind(stack: Stack | None) -> Kind | None:
    """The kind of child for which this thread may be waiting."""
    if stack is None or frames.activity(stack) in frames.WAITS:
        return None
    inner = list(takewhile(lambda frame: not frames.is_own(frame), frames.since_fork(stack)))
    found = (kind for kind, files in _WAITS_IN if any(files.search(frame.file) for frame in inner))
    return next(found, "child" if frames.call_of(stack) in _WAITING_CALLS else None)


def waits_for_data(stack: Stack | None) -> bool:
    return awaited_kind(stack) == "data loader worker"


def stack_of(child: Process) -> Stack | None:
    return next(filter(None, map(frames.main_stack, child.dumps)), None)


def is_stopped(child: Process) -> bool:
    return child.status is not None and child.status.state == "stopped"


def holding_up(kind: Kind, children: list[Process]) -> list[Process]:
    """Those of that kind that are not just waiting for their next task."""
    if kind == "child":
        programs = [child for child in children if not _is_worker(child)]
        shells = {child.parent_pid for child in programs}  # they only wait in turn
        return [child for child in programs if child.pid not in shells]
    workers = [c for c in children if _is_worker(c) and _loads_data(c) == (kind == "data loader worker")]
    return list(filter(is_stopped, children)) or list(filter(_has_a_task, workers))


def _is_worker(child: Process) -> bool:
    stack = stack_of(child)
    return stack is not None and any(_IN_A_WORKER.search(frame.file) for frame in stack.frames)


def _loads_data(child: Process) -> bool:
    stack = stack_of(child)
    return stack is not None and any(frames.bare_name(f.function) == "_worker_loop" for f in stack.frames)


def _has_a_task(child: Process) -> bool:
    stack = stack_of(child)
    return stack is not None and any(
        frame.file.endswith("fetch.py")
        or not (frames.is_plumbing(frame.file) or _RUNS_TASKS.search(frame.file))
        for frame in frames.since_fork(stack)
    )
