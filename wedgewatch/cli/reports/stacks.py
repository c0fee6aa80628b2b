"""Processes folded by the stack of the thread that matters."""

from collections import defaultdict
from typing import NamedTuple

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.report.phrases import short_site
from wedgewatch.analyzers.stacks import frames
from wedgewatch.evidence.stacks import Frame, Stack
from wedgewatch.evidence.verdict import ROLES, ProcessVerdict, Verdict

MOST_STACKS, MOST_FRAMES, MOST_THREADS = 12, 60, 8
_LONGEST_NAME = 160


class Step(NamedTuple):
    function: str
    site: str
    own: bool  # the program's, not a library's


class Folded(NamedTuple):
    lines: list[ProcessVerdict]
    steps: tuple[Step, ...]
    other_threads: dict[str, tuple[Step, ...]]  # of a culprit, one of which may hold what it waits for

    @property
    def top(self) -> Step:
        return next((step for step in self.steps if step.own), self.steps[0])


def fold(job: Job, verdict: Verdict) -> list[Folded]:
    lines = {line.id: line for line in verdict.processes}
    alike: dict[tuple[str, tuple[Step, ...]], list[ProcessView]] = defaultdict(list)
    for process in job.processes:
        stack = process.stack() or _most_sampled(process)
        if stack and stack.frames:
            alike[lines[process.id].role, _steps(stack)].append(process)
    folded = [
        Folded([lines[m.id] for m in processes], steps, _others(processes[0]) if role == "culprit" else {})
        for (role, steps), processes in alike.items()
    ]
    return sorted(folded, key=lambda each: (ROLES.index(each.lines[0].role), each.lines[0].rank is None))


def _most_sampled(process: ProcessView) -> Stack | None:
    samples = process.info.profile.samples if process.info.profile else []
    return max(samples, key=lambda sample: sample.count).stack if samples else None


def _steps(stack: Stack) -> tuple[Step, ...]:
    """In a stack with none of the user's code, as an engine's, the library counts as the program."""
    is_own = frames.is_own if frames.own_frame(stack) else lambda frame: frames.user_frame(Stack([frame]))
    return tuple(_step(frame, bool(is_own(frame))) for frame in stack.frames[:MOST_FRAMES])


def _step(frame: Frame, own: bool) -> Step:
    site = short_site(frame.site if frame.line else frame.file)
    return Step(frame.function[:_LONGEST_NAME], site, own)


def _others(process: ProcessView) -> dict[str, tuple[Step, ...]]:
    """Every other thread but ours, those in the program's own code first. An engine is all library."""
    main, dumps = process.stack(), process.info.dumps
    fullest = max(reversed(dumps), key=lambda dump: len(dump.stacks), default=None)
    stacks = [
        stack
        for stack in (fullest.stacks if fullest else ())
        if stack.frames and not (main and _is_same_thread(stack, main)) and not frames.is_our_thread(stack)
    ]
    stacks.sort(key=lambda stack: frames.user_frame(stack) is None)
    return {_title(stack, number): _steps(stack) for number, stack in enumerate(stacks[:MOST_THREADS], 1)}


def _title(stack: Stack, number: int) -> str:
    """Threads may share a name."""
    mark = stack.thread_id or str(number)
    return f"{stack.thread_name} ({mark})" if stack.thread_name else mark


def _is_same_thread(one: Stack, other: Stack) -> bool:
    """Two instruments may name one thread's functions differently, and its id too."""
    same_lines = [frame.site for frame in one.frames] == [frame.site for frame in other.frames]
    same_id = (one.tid and one.tid == other.tid) or (one.thread_id and one.thread_id == other.thread_id)
    return same_lines or bool(same_id)
