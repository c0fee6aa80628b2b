"""Observes whether a process works, and whose file lock it waits for, from the signs that were sampled."""

from collections.abc import Container, Iterator

from msgspec.structs import replace

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER
from wedgewatch.analyzers.observe.observation import Actor, Basis, Observation
from wedgewatch.analyzers.stacks import frames
from wedgewatch.evidence.history import Op
from wedgewatch.evidence.work import FileLock, Sign


def observe(job: Job) -> Iterator[Observation]:
    """Observes the waits for a lock that a process of the job holds. Other holders are left to the rules."""
    for process in job.processes:
        if (lock := awaited_lock(process)) and (holder := holder_in_job(job, process, lock)):
            frame = (stack := process.stack()) and frames.user_frame(stack)
            site = frame.site if frame else ""
            call = Op(
                f"its wait for the lock {lock.file}", "waiting", site=site, state="open", on=(holder.id,)
            )
            times = process.moment(_waiting_since(process, lock)), process.moment(process.now)
            yield Observation(
                Actor.host(process), "waiting", Basis.COUNTER, *times, call, site, may_end_unmet=True
            )


def _waiting_since(process: ProcessView, lock: FileLock) -> float:
    """When the wait began. Sampling starts late, so a wait that it found at once dates from the last op."""
    work = process.info.work
    return process.quiet_since if work and lock.since - work.since < FROZEN_AFTER else lock.since


def awaited_lock(process: ProcessView) -> FileLock | None:
    """The file lock that it waits for. None once its working thread is in an op, or has done one since."""
    work = process.info.work
    if work is None or work.lock is None or process.gone or process.quiet_since > work.until:
        return None
    stamp = process.stamped_waits.get(process.working_thread)
    return None if stamp and stamp.op.kind != "span" else work.lock


def holder_in_job(job: Job, process: ProcessView, lock: FileLock) -> ProcessView | None:
    found = job.find(process, str(lock.holder.pid)) if lock.holder else []
    return next(
        (holder for holder in found if holder.info.work and not holder.gone and holder is not process), None
    )


def signs_of(
    process: ProcessView, seen: Observation, gpu: Observation, free: Container[int | None]
) -> list[Sign]:
    """Its signs of work, the latest first, given what its working thread and its GPU are `seen` to do.

    `free` has the kernel's ids of other threads, which are seen in no wait.
    """
    work = process.info.work
    if work is None:
        return []
    signs, tid = [], process.tid() or process.info.pid
    for sign in work.signs:
        if sign.kind == "cpu" and sign.pid is None and sign.tid is not None and sign.tid not in free:
            if gpu.state == "waiting":  # any of its threads may spin for a GPU that spins
                continue
            if sign.tid == tid and seen.basis == Basis.STACK and seen.state in ("waiting", "idle"):
                # It spins in a wait that has no stamp, so its CPU counts only until it got there.
                if sign.tid not in work.moved_at:
                    continue
                sign = replace(sign, at=min(sign.at, work.moved_at[sign.tid]))
        signs += [sign] * (sign.kind != "memory")
    signs += [Sign("gpu", work.until)] * (gpu.state == "working")
    return sorted(signs, key=lambda sign: -sign.at)
