"""Stamps the calls in which the host waits for a GPU, and CUDA graph replays.

They are hooked only once the program has initialised CUDA, and they never wait for the device themselves.
"""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from wedgewatch.recorder import layout, patches, state
from wedgewatch.recorder.calls import Block
from wedgewatch.recorder.patches import Function

PART = "stamping host syncs"
_TENSOR_SYNCS = ("item", "cpu", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__")

hooked = False
_noted_devices: set[int] = set()


def note_gpu(index: int) -> None:
    """NVML numbers GPUs differently from CUDA, so a rank is matched to its GPU by UUID."""
    if index not in _noted_devices:
        _noted_devices.add(index)
        with state.guarded("naming the GPU"):
            properties = sys.modules["torch"].cuda.get_device_properties
            state.publish(gpu_uuids=[f"GPU-{properties(device).uuid}" for device in sorted(_noted_devices)])


def _always(*_: Any, **__: Any) -> bool:
    return True


def _on_device(tensor: Any, *_: Any, **__: Any) -> bool:
    if not tensor.is_cuda:
        return False
    note_gpu(tensor.get_device())
    return True


def _copies_to_host(tensor: Any, target: Any = None, *_: Any, **keywords: Any) -> bool:
    target = keywords.get("device", target)
    on_host = getattr(target, "type", target) == "cpu" if not hasattr(target, "is_cpu") else target.is_cpu
    return on_host and not keywords.get("non_blocking") and _on_device(tensor)


def _stamped(name: str, kind: int, applies: Callable[..., bool], original: Function) -> Function:
    def device_call(*args: Any, **kwargs: Any) -> Any:
        try:
            stamps = not state.tracing() and applies(*args, **kwargs)
        except Exception as error:
            stamps = False
            state.contain(PART, error)
        if not stamps:
            return original(*args, **kwargs)
        with Block(name, kind):
            return original(*args, **kwargs)

    return _TensorMethod(device_call, original) if name.startswith("Tensor.") else device_call


class _TensorMethod:
    """Equal to the method that it replaces: tensor subclasses look that up in tables made before we came."""

    def __init__(self, call: Function, original: Function) -> None:
        # dynamo knows a tensor's bound method by its name.
        self._call, self._original = functools.wraps(original)(call), original
        self._name = original.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if state.tracing():  # dynamo lists Tensor's builtin methods, but knows any of them as an attribute
            return getattr(args[0], self._name)(*args[1:], **kwargs)
        return self._call(*args, **kwargs)

    def __get__(self, tensor: Any, _: type | None = None) -> Function:
        return self if tensor is None else MethodType(self._call, tensor)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


def hook_if_initialised(torch: Any) -> None:
    global hooked
    if hooked or not torch.cuda.is_initialized():
        return
    hooked = True
    cuda = torch.cuda
    points: list[tuple[Any, str, str, int, Callable[..., bool]]] = [
        *((torch.Tensor, method, f"Tensor.{method}", layout.SYNC, _on_device) for method in _TENSOR_SYNCS),
        (torch.Tensor, "to", "Tensor.to", layout.SYNC, _copies_to_host),
        (cuda, "synchronize", "cuda.synchronize", layout.SYNC, _always),
        (cuda.Stream, "synchronize", "Stream.synchronize", layout.SYNC, _always),
        (cuda.Event, "synchronize", "Event.synchronize", layout.SYNC, _always),
        (cuda.CUDAGraph, "replay", "CUDAGraph.replay", layout.REPLAY, _always),
    ]
    for owner, method, name, kind, applies in points:
        patches.wrap(owner, method, functools.partial(_stamped, name, kind, applies))


def reset() -> None:
    global hooked
    hooked = False
    _noted_devices.clear()
