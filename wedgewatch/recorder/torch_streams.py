"""Finds out where an op on a GPU goes: onto which stream, into a batch, or into a graph's capture.

A stream runs its ops in order, so a reader needs this to tell which op holds up which.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from wedgewatch.recorder import captures, layout, marks, stamp, state
from wedgewatch.recorder.patches import Function
from wedgewatch.recorder.stamp import Ticket
from wedgewatch.recorder.tables import Batch, Lane
from wedgewatch.recorder.torch_groups import groups_of

PART = "following CUDA streams"
CAPTURED = -1  # in place of a stream's number

_numbers: dict[tuple[int, int], int] = {}  # by device and handle


def current_stream(device: int = marks.CURRENT_DEVICE) -> int:
    """A small number for the thread's current stream, which is 0 if it can't be told; or CAPTURED."""
    bindings = getattr(sys.modules.get("torch"), "_C", None)
    if bindings is None or not hasattr(bindings, "_cuda_getCurrentRawStream"):  # a build without CUDA
        return 0
    if bindings._cuda_isCurrentStreamCapturing():
        return CAPTURED
    key = marks.current_place(device)
    if key not in _numbers and len(marks.places) <= layout.STREAM_MASK:
        marks.places.append(key)
        number = marks.places.index(key)  # another thread may have appended too
        _numbers[key] = number if number <= layout.STREAM_MASK else 0
    return _numbers.get(key, 0)


def number_of(stream: Any) -> int | None:
    """The number of one of torch's streams. None if it has had no op."""
    try:
        return _numbers.get((stream.device_index, stream.cuda_stream)) or None
    except AttributeError:  # a `torch.Stream` has no handle, and torch refuses what is no stream
        return None


def note_later_wait(lane: Lane, ticket: Ticket) -> None:
    """A wait holds up the stream that is current then. If that is another, the op's own runs on."""
    _, _, _, flags, _, _, _, tag = stamp.MIDDLE.unpack(ticket[4][1])
    try:
        if flags & layout.DEVICE and current_stream() != tag & layout.STREAM_MASK:
            stamp.unmark_ended(lane.ring, ticket)
    except Exception as error:
        state.contain(PART, error)


def stamped_batch_start(original: Function) -> Function:
    def start_batch(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        lane = None if state.tracing() else state.per_thread.lane or state.new_lane()
        if lane is None:
            return original(group, *args, **kwargs)
        with _realigning(lane, group):
            result = original(group, *args, **kwargs)
        lane.batch = lane.batch or Batch()
        if lane.writer is not None:
            lane.writer.forget_streams()
        lane.batch.depth += 1
        return result

    return start_batch


def _realigning(lane: Lane, group: Any) -> AbstractContextManager[None]:
    """Some releases of torch count a batch as a collective when it starts or ends."""
    known = groups_of(lane.tables).live.get(id(group))
    return known.counts.realigning() if known else nullcontext()


def stamped_batch_end(original: Function) -> Function:
    """The ops of a batch are launched here, as one kernel, and the work that comes back stands for all."""

    def end_batch(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        lane = None if state.tracing() else state.per_thread.lane
        if lane is None or (batch := lane.batch) is None:
            return original(group, *args, **kwargs)
        batch.depth -= 1
        if batch.depth:
            return original(group, *args, **kwargs)
        lane.batch = None
        try:
            if batch.tickets:  # NCCL connects to new peers in this call, and blocks until they come
                stamp.show(lane.ring, lane.call_slot, batch.tickets[0])
            with _realigning(lane, group):
                work = original(group, *args, **kwargs)
        finally:
            lane.ring.words[lane.call_slot.since] = 0
        with state.guarded(PART):
            _close(lane, batch, work)
        return work

    return end_batch


def _close(lane: Lane, batch: Batch, work: Any) -> None:
    for known in batch.groups:
        known.counts.end_launch()
    if capture := captures.current:
        capture.end_batch(work)
    if work is None:
        for ticket in batch.tickets:
            stamp.finish(lane.ring, ticket)
    elif batch.tickets:
        groups_of(lane.tables).batches[work] = batch.tickets


def finish_batch(lane: Lane, work: Any) -> None:
    """For a work that has been waited for, and that may stand for a batch or for captured ops."""
    if lane.tables.groups is not None:
        with state.guarded(PART):
            if capture := captures.current:
                capture.waited(work)
            for ticket in lane.tables.groups.batches.pop(work, ()):
                stamp.finish(lane.ring, ticket)
                note_later_wait(lane, ticket)
