"""What nvidia-smi's forms share: its numbers, its bus ids, and one GPU seen many times."""

import re

from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.base import Found
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.gpu import Gpu, GpuSample

BUS_ID = r"([0-9A-Fa-f]{4,8}):([0-9A-Fa-f]{2}):([0-9A-Fa-f]{2})"
_NUMBER = re.compile(r"(\d{1,9}(?:[.,]\d{1,9})?)\s*(?:%|W|MiB)?")


def number(text: str | None) -> float | None:
    """None for N/A, a dash, and every other way to say that there is no value."""
    found = _NUMBER.fullmatch((text or "").strip())
    return float(found[1].replace(",", ".")) if found else None


def whole(text: str | None) -> int | None:
    return None if (value := number(text)) is None else int(value)


def bus_id(text: str | None) -> str:
    """nvidia-smi's spelling, also for the kernel's shorter one."""
    found = re.search(BUS_ID, text or "")
    return f"{found[1]:0>8}:{found[2]}:{found[3]}.0".upper() if found else ""


def sample(
    used: str | None, memory: str | None, power: str | None, cap: str | None, mebibytes: str | None
) -> list[GpuSample]:
    size = whole(mebibytes)
    reading = GpuSample(number(used), number(memory), number(power), number(cap), size and size << 20)
    return [] if reading == GpuSample() else [reading]


def add_gpu(found: Found, seen: Gpu) -> Gpu:
    if len(found.gpus) > limits.GPUS:
        raise InputError(f"{found.file}: more than the limit of {limits.GPUS:,} GPUs")
    return join_gpu(found.gpus, seen)


def add_listed(found: Found, gpus: list[Gpu], attached: int | None, kind: str) -> None:
    """A query prints no index, so a GPU's place gives it, if all that are attached were listed."""
    for index, gpu in enumerate(gpus):
        gpu.index = index if attached == len(gpus) else None
        add_gpu(found, gpu)
        found.recognise(kind)


def join_gpu(gpus: list[Gpu], seen: Gpu) -> Gpu:
    """Adds what was seen to the GPU that it is, or as a new one."""
    same = [gpu for gpu in gpus if _is_same(gpu, seen)]
    if len(same) != 1:
        same = [gpu for gpu in same if gpu.host == seen.host]
    if not same:
        gpus.append(seen)
        return seen
    gpu = same[0]
    gpu.uuid, gpu.bus_id = gpu.uuid or seen.uuid, gpu.bus_id or seen.bus_id
    gpu.name, gpu.host, gpu.mig = gpu.name or seen.name, gpu.host or seen.host, gpu.mig or seen.mig
    gpu.index = seen.index if gpu.index is None else gpu.index
    gpu.pids = list(dict.fromkeys(gpu.pids + seen.pids))[-limits.THREADS_KEPT :]
    gpu.faults = list(dict.fromkeys(gpu.faults + seen.faults))[: limits.FINDINGS_KEPT]
    gpu.samples += seen.samples
    del gpu.samples[: -limits.GPU_SAMPLES_KEPT]
    return gpu


def _is_same(one: Gpu, other: Gpu) -> bool:
    if one.host and other.host and one.host != other.host:
        return False
    pairs = [(one.uuid, other.uuid), (one.bus_id, other.bus_id), (one.index, other.index)]
    shared = [a == b for a, b in pairs if a not in ("", None) and b not in ("", None)]
    return all(shared) if shared else all(a == b for a, b in pairs)
