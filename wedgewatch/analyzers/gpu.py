"""Tell a GPU that spins on a peer from one that computes or is idle."""

from collections.abc import Iterable
from typing import Literal

from wedgewatch.evidence.gpu import Gpu, GpuSample
from wedgewatch.evidence.process import Process

GpuState = Literal["spinning", "computing", "idle", "unknown"]

FEWEST_SAMPLES = 2  # to call it spinning: one reading can fall on a healthy collective
SPINNING_UTILIZATION = 95.0
SPINNING_POWER_SHARE = 0.6  # of the cap
IDLE_UTILIZATION = 2.0


def gpu_state(gpu: Gpu) -> GpuState:
    if gpu.mig:
        return "unknown"
    states = [_sample_state(sample) for sample in gpu.samples if sample.utilization is not None]
    if "computing" in states:
        return "computing"
    if set(states) == {"idle"}:
        return "idle"
    # A sample that lacks a reading, as the default table does, neither shows spinning nor denies it.
    if "idle" not in states and states.count("spinning") >= FEWEST_SAMPLES:
        return "spinning"
    return "unknown"


def describe_gpu(gpu: Gpu) -> str:
    label = f"GPU {gpu.index if gpu.index is not None else gpu.bus_id or gpu.uuid}".strip()
    if gpu.host:
        label += f" on {gpu.host}"
    readings = []
    if used := _span(sample.utilization for sample in gpu.samples):
        readings.append(f"{used}% utilisation")
    if memory := _span(sample.memory_utilization for sample in gpu.samples):
        readings.append(f"{memory}% memory activity")
    if power := _span(sample.power for sample in gpu.samples):
        cap = _span(sample.power_limit for sample in gpu.samples)
        readings.append(f"{power} of {cap} W" if cap else f"{power} W")
    state = gpu_state(gpu)
    said = f"can't be judged ({_why_unknown(gpu)})" if state == "unknown" else f"is {state}"
    if not readings:
        return f"{label} {said}."
    count = len(gpu.samples)
    return f"{label} {said}: {', '.join(readings)}, in {count} sample{'s' * (count != 1)}."


def gpus_of(process: Process, gpus: list[Gpu]) -> list[Gpu]:
    """By UUID where both sides have one: NVML's pids are the host's, not a container's."""
    uuids = {_bare_uuid(uuid) for uuid in process.gpu_uuids} - {""}
    if matched := [gpu for gpu in gpus if _bare_uuid(gpu.uuid) in uuids]:
        return matched
    return [
        gpu
        for gpu in gpus
        if process.pid in gpu.pids
        and not (uuids and gpu.uuid and not gpu.mig)
        and (gpu.host == process.host or not gpu.host or not process.host)
    ]


def _sample_state(sample: GpuSample) -> GpuState:
    used, memory = sample.utilization or 0.0, sample.memory_utilization
    if used <= IDLE_UTILIZATION:
        return "idle"
    share = sample.power / sample.power_limit if sample.power and sample.power_limit else None
    if memory or (share is not None and share > SPINNING_POWER_SHARE):
        return "computing"
    if used >= SPINNING_UTILIZATION and memory == 0 and share is not None:
        return "spinning"
    return "unknown"


def _why_unknown(gpu: Gpu) -> str:
    if gpu.mig:
        return "MIG reports no utilisation"
    for reading, name in (
        ("utilization", "utilisation"),
        ("memory_utilization", "memory activity"),
        ("power", "power"),
        ("power_limit", "the power cap"),
    ):
        if all(getattr(sample, reading) is None for sample in gpu.samples):
            return f"no reading of {name}"
    return "one sample is too few" if len(gpu.samples) < FEWEST_SAMPLES else "no steady pattern"


def _span(values: Iterable[float | None]) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return ""
    low, high = f"{min(known):.0f}", f"{max(known):.0f}"
    return low if low == high else f"{low}-{high}"


def _bare_uuid(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-")
