"""Ties a process to its GPUs, and stamps the calls in which the host waits for one.

Tensor methods such as `item` and `to` are left alone. dynamo, pickle and `__torch_function__` all know them
by identity, so no stand-in is harmless. A thread that waits in one is found from its stack: see `callee`.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from wedgewatch.recorder import layout, patches, state, torch_streams
from wedgewatch.recorder.blocks import open_block
from wedgewatch.recorder.patches import Function

PART = "noting which stream a sync waits for"
MOST_EVENTS = 256

_devices_with_ops: set[int] = set()
# By an event's id: the last stamp before its record, and its stream.
_recorded: dict[int, tuple[int, Any]] = {}


def note_gpu(index: int) -> None:
    """Records that this process runs ops on the device."""
    if index not in _devices_with_ops:
        _devices_with_ops.add(index)
        _publish_uuids("gpu_uuids", _devices_with_ops)


def note_contexts(torch: Any) -> None:
    """Records the GPUs on which it has a context and has run no op. It makes no context.

    Until an op names the process's own GPU, these stand for that.
    """
    if torch.cuda.is_initialized():
        with_ops = _devices_with_ops.copy()  # another thread adds to it
        others = filter(torch._C._cuda_hasPrimaryContext, set(range(torch.cuda.device_count())) - with_ops)
        _publish_uuids("other_gpu_uuids" if with_ops else "gpu_uuids", others)


def _publish_uuids(field: str, devices: Iterable[int]) -> None:
    """NVML numbers GPUs differently from CUDA, so a rank is matched to its GPU by UUID."""
    with state.guarded("naming the GPU"):
        properties = sys.modules["torch"].cuda.get_device_properties
        uuids = [f"GPU-{properties(device).uuid}" for device in sorted(devices)]
        if state.tables is not None and uuids != state.tables.ring.status.get(field, []):
            state.publish(**{field: uuids})


def hook_syncs(torch: Any) -> None:
    # Below the public functions, which dynamo knows by identity and programs import by name.
    for owner, attribute, name, stream_of in (
        (torch._C, "_cuda_synchronize", "cuda.synchronize", None),
        (torch._C, "_accelerator_synchronizeDevice", "accelerator.synchronize", None),
        (torch.cuda.Stream, "synchronize", "Stream.synchronize", torch_streams.number_of),
        (torch.cuda.Event, "synchronize", "Event.synchronize", _stream_of_event),
    ):
        patches.wrap(owner, attribute, functools.partial(_stamped_sync, name, stream_of))
    patches.wrap(torch.cuda.Event, "record", functools.partial(_noted_record, torch.cuda))


def _stamped_sync(name: str, stream_of: Callable[[Any], int | None] | None, original: Function) -> Function:
    def synchronize(*args: Any, **kwargs: Any) -> Any:
        # A process that takes no part in the job needs no ring for its syncs.
        if state.tracing() or state.tables is None:
            return original(*args, **kwargs)
        try:
            stream = stream_of(args[0]) if stream_of and args and PART not in state.off else None
        except Exception as error:
            state.contain(PART, error)
            stream = None
        with open_block(name, layout.SYNC, stream, None):
            return original(*args, **kwargs)

    return synchronize


def _noted_record(cuda: Any, original: Function) -> Function:
    def record(self: Any, stream: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not state.tracing() and (tables := state.tables) is not None and PART not in state.off:
            if stream is None:  # torch's own first step, which it is spared, so the stream is found only once
                stream = cuda.current_stream()
            try:
                ring = tables.ring
                if ring.writer is not None:
                    ring.writer.file_latest()
                if len(_recorded) > MOST_EVENTS:
                    _recorded.clear()
                # An op that is waited for later would come after the event, with no new stamp to show it.
                # The wait for a batch has a stamp of its own.
                _recorded[id(self)] = ring.words[layout.HEAD], None if tables.posted else stream
            except Exception as error:
                state.contain(PART, error)
        try:
            return original(self, stream, *args, **kwargs) if args or kwargs else original(self, stream)
        except BaseException:
            _recorded.pop(id(self), None)
            raise

    return record


def _stream_of_event(event: Any) -> int | None:
    """The stream all of whose ops it stands behind, which it does if nothing was stamped since its record."""
    head, stream = _recorded.get(id(event), (0, None))
    tables = state.tables
    is_latest = stream is not None and tables is not None and head == tables.ring.words[layout.HEAD]
    return torch_streams.number_of(stream) if is_latest else None


def reset() -> None:
    _devices_with_ops.clear()
    _recorded.clear()
