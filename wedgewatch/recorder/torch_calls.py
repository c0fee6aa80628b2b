"""The wrappers around a ProcessGroup's methods."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from sys import _getframe
from typing import Any, NamedTuple

from wedgewatch.recorder import captures, layout, marks, names, stamp, state, torch_device, torch_streams
from wedgewatch.recorder.layout import COLLECTIVE, DEVICE, NO_PEER, ON_STREAM, TAG_BUCKETS, UNEVEN
from wedgewatch.recorder.names import caller_site
from wedgewatch.recorder.patches import Function
from wedgewatch.recorder.stamp import Ticket
from wedgewatch.recorder.tables import Lane, Shape
from wedgewatch.recorder.torch_groups import KnownGroup, groups_of
from wedgewatch.recorder.torch_ops import MONITORED_BARRIER, NO_TENSOR, Method, describe

PART = "stamping torch.distributed"
# torch's blocking calls wait in this module, right after posting, so their site is known already.
c10d_globals: dict[str, Any] = {}


def new_lane() -> Lane | None:
    with state.guarded(PART):
        return None if PART in state.off else state.new_lane()
    return None


def shape_of(
    lane: Lane, method: Method, group: Any, tensor: Any, site: int, peer: int, tag: int, flags: int
) -> Shape:
    """Works out all that like calls share, so that the next one only looks it up."""
    key = (method.op, flags, id(group), site, tensor.dtype, peer, tag)
    if known := lane.shapes.get(key):
        return known
    op, kind, groups, on_stream = method.op, method.kind, groups_of(lane.tables), bool(flags & ON_STREAM)
    if kind == COLLECTIVE:
        channel = groups.use(lane, group, kind, NO_PEER, 0, on_stream)
        peer = channel.ranks[peer] if 0 <= peer < len(channel.ranks) else NO_PEER
    else:
        # NCCL ignores tags, so on a stream the record's tag is free to say which stream.
        channel = groups.use(lane, group, kind, peer, 0 if on_stream else tag % TAG_BUCKETS, on_stream)
        peer, tag = channel.peer, tag if -(2**31) <= tag < 2**31 else 0
    if flags & DEVICE:
        torch_device.note_gpu(tensor.get_device())
    dtype = str(tensor.dtype).removeprefix("torch.")
    # The digest is compared between ranks, whose name ids differ, so it is made from the text.
    salt = zlib.crc32(f"{op} {dtype} {peer if kind == COLLECTIVE else ''}".encode())
    return lane.remember(
        key,
        stamp.shape(lane, channel, names.term(op), site, kind | flags, names.term(dtype), peer, tag, salt),
    )


def _lose_counts(error: Exception) -> None:
    """With an op uncounted, this ring can no longer be aligned with the others."""
    state.contain(PART, error)
    with state.guarded("the status"):
        state.publish(counts_lost=True)


def stamped_post(method: Method, owner: type, original: Function) -> Function:
    op, plain_flags = method.op, method.flags
    tensors_only = method.tensors_at == 1 and not method.peer_at and not method.tag_at
    # Each frame that is looked at costs, and torch's collectives all run inside a logging decorator.
    beyond_torch = (
        4 if method.kind == COLLECTIVE and hasattr(c10d_globals["all_reduce"], "__wrapped__") else 3
    )

    def post(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        lane = None if state.tracing() else state.per_thread.lane or new_lane()
        if lane is None:
            return original(group, *args, **kwargs)
        try:
            try:
                if tensors_only and args and type(args[0]) is list and len(args[0]) == 1:
                    tensor = args[0][0]
                    nbytes, peer, tag = getattr(tensor, "nbytes", -1), NO_PEER, 0
                    if type(nbytes) is not int or nbytes >> 60:
                        tensor, nbytes, peer, tag = describe(method, args, kwargs)
                else:
                    tensor, nbytes, peer, tag = describe(method, args, kwargs)
                dtype, flags = tensor.dtype, plain_flags
            except Exception as error:
                state.raise_if_from_signal_handler(error)
                # A form that we can't read, or one that torch is about to refuse.
                tensor, nbytes, peer, tag, dtype, flags = NO_TENSOR, 0, NO_PEER, 0, "", UNEVEN
            site = caller_site(beyond_torch if _getframe(1).f_globals is c10d_globals else 2)
            shape = lane.shapes.get((op, flags, id(group), site, dtype, peer, tag))
            if shape is None and isinstance(group, owner):
                shape = shape_of(lane, method, group, tensor, site, peer, tag, flags)
            on_gpu = None
            if shape is not None and shape[0].on_device:
                on_gpu = _place_on_gpu(lane, method, group, tensor, site, peer, flags)
            if shape is not None and on_gpu is None:
                channel = shape[0]
                ticket = stamp.enter(lane, shape, nbytes)
                # gloo posts without blocking, once it has connected. Others may block in any call.
                may_block = channel.on_device or lane.ring.words[channel.entered_at] == 1
        except Exception as error:
            _lose_counts(error)
            shape = None
        if shape is None:
            return original(group, *args, **kwargs)
        if on_gpu is not None:
            return _post_on_gpu(
                lane, method, on_gpu, nbytes, functools.partial(original, group, *args, **kwargs)
            )
        try:
            if may_block:
                stamp.show(lane.ring, lane.call_slot, ticket)
            work = original(group, *args, **kwargs) if kwargs else original(group, *args)
        except Exception as error:
            post_raised(lane, ticket, nbytes, error)
            raise
        finally:
            if may_block:
                lane.ring.words[lane.call_slot.since] = 0
        if work is None:  # the backend has finished it
            stamp.finish(lane.ring, ticket)
        else:
            lane.posted[id(work)] = ticket
        return work

    return post


class _OnGpu(NamedTuple):
    shape: Shape
    known: KnownGroup
    captured: bool
    tag: int


def _place_on_gpu(
    lane: Lane, method: Method, group: Any, tensor: Any, site: int, peer: int, flags: int
) -> _OnGpu | None:
    """None for an op that runs on the host."""
    known = groups_of(lane.tables).adopt(group)
    if tensor.is_cuda:
        stream, flags = torch_streams.current_stream(tensor.get_device()), flags | DEVICE
    elif method.op == "barrier" and known.on_nccl:  # unlike other waits, its wait holds up the host
        stream = torch_streams.current_stream()
    else:
        return None
    tag = max(stream, 0) | marks.flag(stream) | (layout.BATCHED if lane.batch else 0)
    shape = shape_of(lane, method, group, tensor, site, peer, tag, flags | ON_STREAM)
    return _OnGpu(shape, known, stream == torch_streams.CAPTURED, tag)


def _post_on_gpu(lane: Lane, method: Method, on_gpu: _OnGpu, nbytes: int, post: Callable[[], Any]) -> Any:
    shape, known, captured, tag = on_gpu
    counts, batch, capture, place = known.counts, lane.batch, captures.current, None
    with counts.realigning() if captured or batch else contextlib.nullcontext():
        ticket = None if captured else stamp.enter(lane, shape, nbytes)
        try:
            if ticket:  # the call blocks while NCCL connects, and while the launch queue is full
                stamp.show(lane.ring, lane.call_slot, ticket)
                if tag & layout.MARKED:
                    marks.before(tag, ticket[0])
            elif capture:
                place = _add_to_capture(capture, shape, nbytes, batched=batch is not None)
            work = post()
        except Exception as error:
            if ticket:
                post_raised(lane, ticket, nbytes, error)
            elif capture and place:
                capture.take_back(shape)
            raise
        finally:
            lane.ring.words[lane.call_slot.since] = 0
    if method.kind != COLLECTIVE:
        counts.add_transfer(None if captured else shape[0])
    if batch:
        batch.groups.add(known)
    else:
        counts.end_launch()
    if capture and place:
        with state.guarded(PART):
            capture.posted(place, work)
    if ticket is None:
        return work
    if batch:
        batch.tickets.append(ticket)
    elif work is None:  # it is on the current stream, so there is nothing to wait for
        stamp.finish(lane.ring, ticket)
    else:
        lane.posted[id(work)] = ticket
    return work


def _add_to_capture(
    capture: captures.Capture, shape: Shape, nbytes: int, batched: bool
) -> captures.Place | None:
    try:
        return capture.add(shape, nbytes, batched)
    except Exception as error:
        _lose_counts(error)
        return None


def post_raised(lane: Lane, ticket: Ticket, nbytes: int, error: BaseException) -> None:
    if isinstance(error, Exception) and not state.from_signal_handler(error):
        stamp.reject(lane.ring, ticket, nbytes)
        state.wake_watchdog.set()


def stamped_monitored_barrier(original: Function) -> Function:
    """It returns no work: it blocks in the call itself, and always with a timeout."""

    def monitored_barrier(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        opened = None
        lane = None if state.tracing() else state.per_thread.lane or new_lane()
        if lane is not None:
            with state.guarded(PART):
                known = groups_of(lane.tables).adopt(group)
                before = known.counts.torchs() or 0
                site, flags = caller_site(2), layout.MAY_END_UNMET
                shape = shape_of(lane, MONITORED_BARRIER, group, NO_TENSOR, site, NO_PEER, 0, flags)
                opened = stamp.enter(lane, shape, 0)
        if lane is None or opened is None:
            return original(group, *args, **kwargs)
        try:
            stamp.show(lane.ring, lane.call_slot, opened)
            result = original(group, *args, **kwargs)
        except BaseException:
            stamp.fail(lane.ring, opened)
            raise
        else:
            stamp.finish(lane.ring, opened)
        finally:
            lane.ring.words[lane.call_slot.since] = 0
            # It is made of sends and receives, more of them on the first rank than on the others.
            if known.host_side is None:
                known.counts.offset += (known.counts.torchs() or 0) - before - 1
        return result

    return monitored_barrier
