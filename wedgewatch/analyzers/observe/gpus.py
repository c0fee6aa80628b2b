"""Observes whether a process's GPU computes, spins or is idle, and whether it has a fault."""

from collections.abc import Iterator

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER
from wedgewatch.analyzers.observe.observation import Actor, Basis, Observation


def observe(job: Job) -> Iterator[Observation]:
    for process in job.processes:
        gpu, states = Actor.gpu(process), job.gpus.states_of(process.info)
        faults = [fault for each in job.gpus.of(process.info) for fault in each.faults]
        faults += filter(None, [job.ras.faults.get(process.id)])
        if "computing" in states:
            yield Observation(gpu, "working", Basis.GPU_SAMPLE)
        elif "spinning" in states:
            yield Observation(gpu, "waiting", Basis.GPU_SAMPLE)
        elif states == {"idle"}:
            yield Observation(gpu, "idle", Basis.GPU_SAMPLE)
        if faults:
            yield Observation(gpu, "unknown", Basis.SILENCE, error=faults[0])
        # It works through what its host enqueued long ago.
        if (
            process.gpu_has_just_moved
            and process.recording.device_moved_at - process.quiet_since > FROZEN_AFTER
        ):
            yield Observation(gpu, "working", Basis.COUNTER)
