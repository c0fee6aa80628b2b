"""Says whether a process runs kernels or compiles, and in which of its threads."""

from typing import NamedTuple

from wedgewatch.analyzers.job.process import RECENT_OPS, ProcessView
from wedgewatch.analyzers.observe.work import signs_of
from wedgewatch.analyzers.rules import work
from wedgewatch.analyzers.stacks import frames, loops
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.causes import Cause
from wedgewatch.evidence.history import BACKWARD, Op
from wedgewatch.evidence.process import Process
from wedgewatch.evidence.stacks import SampledStack, Stack
from wedgewatch.evidence.work import Sign


class BusyThread(NamedTuple):
    cause: Cause  # computing or compiling
    stack: Stack  # its commonest


def is_computing(waits: Waits, process: ProcessView) -> bool:
    """Whether it runs kernels, on a GPU or a CPU. A long prefill looks stuck, and must not be stopped."""
    if (gpu := waits.gpu(process).state) != "unknown":
        return gpu == "working"
    spins = work.works(waits, process) and any(sign.kind == "cpu" for sign in work.signs(waits, process))
    return (
        (process.wants_a_core and loops.in_kernels(profile_of(process, None)))
        or (spins and loops.in_kernels(trail_of(process, None)))
        or (spins and recent_backward(process) is not None)
        or any(thread.cause is causes.COMPUTING for thread in busy_threads(waits, process))
    )


def recent_backward(process: ProcessView) -> Op | None:
    """The backward pass that it has just run. A process that keeps stamping these reports no stacks."""
    lately = process.thresholds.stall_after / 2
    passes = (op for op in reversed(process.recording.ops[-RECENT_OPS:]) if op.name == BACKWARD)
    return next((op for op in passes if process.age(op.ended or op.posted) < lately), None)


def uses_a_cpu(waits: Waits, process: ProcessView, child: Process) -> bool:
    """Whether one of its children has just done so."""
    return any(sign.pid == child.pid for sign in _cpu_signs(waits, process))


def _cpu_signs(waits: Waits, process: ProcessView) -> list[Sign]:
    """The recent ones. Unlike other work, they count while the main thread sits in a stamped wait."""
    if (measured := process.info.work) is None:
        return []
    lately = measured.until - process.thresholds.stall_after / 2
    signs = signs_of(process, waits.host(process), waits.gpu(process), ())
    return [sign for sign in signs if sign.kind == "cpu" and sign.at > lately]


def busy_threads(waits: Waits, process: ProcessView) -> list[BusyThread]:
    """Those that have just used a CPU to run kernels or to compile. Any other may wait for their result."""
    if (measured := process.info.work) is None:
        return []
    tids = [sign.tid for sign in _cpu_signs(waits, process) if sign.tid]
    profile = process.info.profile.samples if process.info.profile else []
    found = []
    for tid in tids:
        for looks in (measured.trail, profile):
            if own := [each for each in looks if each.stack.tid == tid]:
                stack = max(own, key=lambda each: each.count).stack
                doing = frames.activity(stack)
                if doing == "compiling":
                    found.append(BusyThread(causes.COMPILING, stack))
                elif doing == "compute" and loops.in_kernels(own) and waits.gpu(process).state == "unknown":
                    found.append(BusyThread(causes.COMPUTING, stack))
    return found


def trail_of(process: ProcessView, thread: int | None) -> list[SampledStack]:
    """The stacks that a thread has lately reported."""
    tid = process.tid(thread) or process.info.pid
    return [each for each in process.info.work.trail if each.stack.tid == tid] if process.info.work else []


def profile_of(process: ProcessView, thread: int | None) -> list[SampledStack]:
    """A thread's samples in the profile, or all of them if the profile doesn't tell threads apart."""
    samples = process.info.profile.samples if process.info.profile else []
    stack = process.stack(thread)
    tid, name = process.tid(thread), stack.thread_name if stack else "MainThread"
    own = [s for s in samples if (tid and s.stack.tid == tid) or (name and s.stack.thread_name == name)]
    return own if own or len({sample.stack.thread_id for sample in samples}) > 1 else samples
