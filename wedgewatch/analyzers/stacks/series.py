"""Several looks at one process: where the thread that matters is, and whether it stays there."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from msgspec.structs import replace

from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.stacks.frame_table import Activity
from wedgewatch.analyzers.stacks.frames import (
    WAITS,
    activity,
    bare_name,
    main_stack,
    python_frames,
    user_frame,
)
from wedgewatch.evidence.process import Process
from wedgewatch.evidence.stacks import Frame, Profile, Stack, StackDump

STEADY_SHARE = 0.9  # of a profile's samples
FEWEST_PROFILE_SAMPLES = 10
PROFILE_COUNTS_AS = 3  # looks

MAY_COMMUNICATE = re.compile(r"recv|send|comm(?!and|it|on)|sync|reduce|gather")
_NATIVE_OP = re.compile(r"c10d::(?:ProcessGroup\w*|\w*Store|Work)::(?:\w*Work\w*::)?(\w+)")
_NATIVE_CALL = re.compile(r"p?(nccl[A-Z]\w+|cuda[A-Z]\w+)")
_IN_TORCH = re.compile(r"torch/.*\.py$|c10d\w*\.py$")


@dataclass(eq=False)
class Series:
    stacks: list[Stack]  # of the thread that matters, oldest first
    profiled: bool = False  # the last stack is a profile's commonest
    share: float = 0.0  # of the profile, at that stack
    communicating_share: float = 0.0

    @cached_property
    def stack(self) -> Stack | None:
        return self.stacks[-1] if self.stacks else None

    @cached_property
    def doing(self) -> Activity | None:
        return activity(self.stack) if self.stack else None

    @cached_property
    def frame(self) -> Frame | None:
        return user_frame(self.stack) if self.stack else None

    @cached_property
    def call(self) -> str:
        """The function of torch that the program has called, else its own if the name tells."""
        if self.stack is None or self.doing == "compute":
            return ""
        frames = self.stack.frames
        if not python_frames(self.stack):
            return _native_call(frames)
        inside = frames[: frames.index(self.frame)] if self.frame else frames[:1]
        names = [bare_name(frame.function) for frame in inside if _IN_TORCH.search(frame.file)]
        own = bare_name(self.frame.function) if self.frame else ""
        public = (name for name in reversed(names) if name != "wrapper" and name[:1] not in "_<")
        return next(public, own if MAY_COMMUNICATE.search(own) else "")

    @property
    def place(self) -> object:
        """The same for threads that are in one call at one line."""
        return self.doing, self.call, self.frame and self.frame.site

    @cached_property
    def steady_for(self) -> int:
        """How many of the latest samples are at one place."""
        dumped = self.stacks[:-1] if self.profiled else self.stacks
        keys = [_key(stack) for stack in reversed(dumped)]
        count = next((n for n, key in enumerate(keys) if key != keys[0]), len(keys))
        if not self.profiled:
            return count
        return max(count, PROFILE_COUNTS_AS) if self.share >= STEADY_SHARE else 0

    @cached_property
    def moved(self) -> bool:
        return self.share < STEADY_SHARE if self.profiled else len(self.stacks) > 1 and self.steady_for == 1

    @cached_property
    def never_waited(self) -> bool:
        if self.profiled:
            return self.communicating_share == 0
        return len(self.stacks) > 2 and all(activity(stack) not in WAITS for stack in self.stacks[-3:])


def series_of(process: Process) -> Series:
    stacks = (stack for dump in process.dumps if (stack := main_stack(dump)))
    series = Series(list(accumulate(stacks, _keep_native_frames)))
    if process.profile and (counts := _main_thread_samples(process.profile)):
        total = sum(count for _, count in counts)
        by_key: Counter[object] = Counter()
        for stack, count in counts:
            by_key[_key(stack)] += count
        key, most = by_key.most_common(1)[0]
        # A dump at the same place also knows whether the thread was asleep.
        commonest = next(
            stack for stack in (*series.stacks[-1:], *(s for s, _ in counts)) if _key(stack) == key
        )
        if total >= FEWEST_PROFILE_SAMPLES:
            waiting = sum(n for stack, n in counts if activity(stack) in WAITS)
            return Series([*series.stacks, commonest], True, most / total, waiting / total)
        return Series(series.stacks or [commonest])
    return series


def _keep_native_frames(earlier: Stack, later: Stack) -> Stack:
    """A dump without native frames doesn't show that a thread has left the call that an earlier one saw."""
    if any(frame.native for frame in later.frames) or not any(frame.native for frame in earlier.frames):
        return later
    lines = [[(bare_name(f.function), f.line) for f in python_frames(each)] for each in (earlier, later)]
    unchanged = lines[0] == lines[1] and later.active in (None, earlier.active)
    return replace(later, frames=earlier.frames) if unchanged and activity(later) == "compute" else later


def _native_call(frames: list[Frame]) -> str:
    """For a debugger's stack: the op that torch was asked for, and NCCL's set-up if it is inside that."""
    functions = [frame.function for frame in reversed(frames)]
    op = next((found[1] for name in functions if (found := _NATIVE_OP.match(name))), "")
    inner = next((found[1] for name in functions if (found := _NATIVE_CALL.match(name))), "")
    return f"{op} ({inner})" if op and inner else op or inner


def _key(stack: Stack) -> object:
    """Returns what two dumps of one place share. They differ in native frames, paths and qualified names."""
    frames, own = python_frames(stack), user_frame(stack)
    if not frames:
        return _native_call(stack.frames) or tuple(frame.function for frame in stack.frames)
    outer = frames[frames.index(own) :] if own else frames
    return tuple((bare_name(frame.function), frame.line) for frame in outer)


def _main_thread_samples(profile: Profile) -> list[tuple[Stack, int]]:
    threads = grouped((sample.stack.thread_id, (sample.stack, sample.count)) for sample in profile.samples)
    if list(threads) == [""]:  # recorded without --threads, so each stack has to speak for itself
        samples = threads[""]
        own = [
            (stack, n) for stack, n in samples if not any("threading" in f.file for f in stack.frames[-1:])
        ]
        return own or samples
    commonest = [max(samples, key=lambda pair: pair[1])[0] for samples in threads.values()]
    main = main_stack(StackDump("profile", commonest))
    return threads[main.thread_id] if main else []
