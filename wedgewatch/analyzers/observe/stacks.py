"""Observes what the thread that does a process's work is doing, from its stacks and its profile."""

import re
from collections.abc import Iterator

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import Moment
from wedgewatch.analyzers.observe import pipeline
from wedgewatch.analyzers.observe.observation import Actor, Basis, Observation
from wedgewatch.analyzers.stacks import frames, roles
from wedgewatch.analyzers.stacks.frame_table import MAYBE_SYNCS
from wedgewatch.analyzers.stacks.own_line import site_of
from wedgewatch.analyzers.stacks.series import MAY_COMMUNICATE, STEADY_SHARE
from wedgewatch.evidence.history import Op
from wedgewatch.evidence.stacks import Stack

IN_TORCH = "a call into torch"
FOR_ITS_GPU = "a wait for the GPU"
LAUNCH = "a kernel launch"
_TORCH_FILE = re.compile(r"(?:^|/)torch/|torchinductor")


def observe(job: Job) -> Iterator[Observation]:
    from_looks = [seen for p in job.processes if not p.shows.every_wait for seen in _from_series(job, p)]
    if job.evidence.known_stalled:
        _find_waits_for_gpus(job, from_looks)
    yield from from_looks
    for process in job.processes:
        if process.shows.every_wait and not process.gone:
            yield from _between_stamps(job, process)


def _find_waits_for_gpus(job: Job, observations: list[Observation]) -> None:
    """Turns ranks that seem to compute into ranks that wait for their GPUs, since CUDA spins in a wait.

    After a timeout, ranks that did compute would not be found on one line, nor all be outside the GIL.
    """
    ranks = set(job.ranks)
    seen = [each for each in observations if each.actor.process in ranks]
    lines: dict[str, list[Observation]] = {}
    for each in seen:
        process = each.actor.process
        stack, last = process.series.stack, process.info.dumps[-1:]
        spins = stack is not None and stack.active is not False and not (last and last[0].error)
        works = each.moved or "computing" in job.gpus.states_of(process.info)
        if spins and (each.state, each.activity) == ("working", "compute") and not works:
            lines.setdefault(each.site, []).append(each)
    waiting = max(lines.values(), key=len, default=[])
    active = [each for same in lines.values() for each in same]
    if 2 * len(waiting) <= len(seen):
        stacks = [each.actor.process.series.stack for each in active]
        in_c = all(stack and stack.active and not stack.owns_gil for stack in stacks)
        waiting = active if in_c and len(active) == len(seen) and job.logged("stall") else []
    for each in waiting if len(waiting) > 1 else ():
        each.state, each.activity = "waiting", "sync"
        each.call = Op(FOR_ITS_GPU, "sync", site=each.site, state="open")


def _between_stamps(job: Job, process: ProcessView) -> Iterator[Observation]:
    """For a process whose record has every wait for a peer. Its stack adds only the other waits."""
    since, until = process.moment(process.quiet_since), process.moment(process.now)
    if (stack := process.stack()) and stack.frames:
        seen = _at(Actor.host(process), stack, job, since, until)
        if seen.activity == "communication":
            seen.state, seen.call = "working", None
        unexplained = not seen.call and seen.activity in ("compute", "communication") and not process.silent
        if unexplained and _TORCH_FILE.search(stack.frames[0].file):  # it may be waiting for an op from C++
            seen.call = Op(IN_TORCH, "sync", site=seen.site, state="open")
        seen.state = "working" if seen.state == "idle" else seen.state
        yield seen
    # An engine hands the end of a step to another thread, which waits for the GPU.
    threads = {thread.tid: thread.id for thread in process.recording.threads}
    for other in process.own_stacks:
        if other is not stack and other.tid and frames.activity(other) == "sync":
            actor = Actor(process, threads.get(other.tid, -other.tid))
            if actor != Actor.host(process):
                yield _at(actor, other, job, since, until)


def _from_series(job: Job, process: ProcessView) -> Iterator[Observation]:
    """For a process whose stacks are all that shows its waits."""
    series, still_for = process.series, process.info.still_for
    if series.stack is None:
        return
    since = None if still_for is None else Moment(still_for)
    seen = _at(Actor.host(process), series.stack, job, since, Moment(0.0), series.call, series.moved)
    seen.looks, seen.moved = series.steady_for, series.moved
    if seen.state == "waiting":
        # Behind a slow rank, the others are nearly always found in the same call, though each time a new one.
        seen.moved = process.status.woke or (series.moved and series.communicating_share < STEADY_SHARE)
    elif seen.state == "parked" and seen.activity == "compute":
        # Asleep in an unknown call in C: a sleep or a lock, but `work.wait()` and a pool look the same.
        innermost = next((frame for frame in series.stack.frames if not frame.native), None)
        unclear = innermost is None or innermost is not series.frame or roles.in_engine(process.info, series)
        if unclear or (innermost and MAY_COMMUNICATE.search(innermost.function.lower())):
            seen.state = "working"
    pipeline.name_sender(job, seen)
    yield seen


def _at(
    actor: Actor,
    stack: Stack,
    job: Job,
    since: Moment | None,
    until: Moment,
    call: str = "",
    moved: bool = False,
) -> Observation:
    doing, called = frames.activity(stack), frames.call_of(stack)
    seen = Observation(actor, "working", Basis.STACK, since, until, site=site_of(stack), activity=doing)
    if stack.since is not None:
        seen.unmoved_for = max((actor.process.recording.heartbeat or 0.0) - stack.since, 0.0)
    # A call that only may wait for the GPU leaves no frame, but it does wait if the GPU spins.
    spins = doing == "compute" and not moved and job.gpus.states_of(actor.process.info) == {"spinning"}
    if doing in frames.WAITS or spins:
        known = "a sync" if doing == "sync" else "communication" if doing == "communication" else LAUNCH
        name = f"{called}()" if called and (doing == "sync" or called in MAYBE_SYNCS) else call or known
        seen.state = "waiting"
        seen.call = Op(name, "waiting" if doing == "communication" else "sync", site=seen.site, state="open")
    elif doing == "idle_loop":
        seen.state = "idle"
    elif frames.is_parked(stack) and not (called and doing == "compute"):
        seen.state = "parked"
    if not seen.call and called in MAYBE_SYNCS:
        seen.call = Op(f"{called}()", "sync", site=seen.site, state="open")
    return seen
