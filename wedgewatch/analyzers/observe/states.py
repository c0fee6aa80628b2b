"""Observes which processes can't act at all, from the kernel's states and the heartbeats."""

from collections.abc import Iterator

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.observation import Actor, Basis, Observation, State


def observe(job: Job) -> Iterator[Observation]:
    for process in job.processes:
        state: State = "gone" if process.gone else "stopped" if process.stopped else "frozen"
        if state != "frozen" or process.silent:
            for thread in {process.working_thread, *process.stamped_waits}:
                yield Observation(Actor(process, thread), state, basis_of(process))


def basis_of(process: ProcessView) -> Basis:
    """What it rests on that a process can't act. Without a heartbeat, a stop is one look, as a stack is."""
    return Basis.STAMP if process.shows.timeline else Basis.LOG_LINE if process.gone else Basis.STACK
