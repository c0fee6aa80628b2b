"""The wrappers around a ProcessGroup's methods."""

import zlib
from sys import _getframe
from typing import Any

from wedgewatch.recorder import layout, names, stamp, state, torch_device
from wedgewatch.recorder.layout import COLLECTIVE, DEVICE, NO_PEER, TAG_BUCKETS, UNEVEN
from wedgewatch.recorder.names import caller_site
from wedgewatch.recorder.patches import Function
from wedgewatch.recorder.stamp import Ticket
from wedgewatch.recorder.tables import Lane, Shape
from wedgewatch.recorder.torch_groups import groups_of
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
    op, kind, groups = method.op, method.kind, groups_of(lane.tables)
    if kind == COLLECTIVE:
        channel = groups.use(lane, group, kind, NO_PEER, 0)
        peer = channel.ranks[peer] if 0 <= peer < len(channel.ranks) else NO_PEER
    else:
        channel = groups.use(lane, group, kind, peer, tag % TAG_BUCKETS)
        peer, tag = channel.peer, tag if -(2**31) <= tag < 2**31 else 0
    if flags & DEVICE:
        torch_device.note_gpu(tensor.get_device())
    dtype = str(tensor.dtype).removeprefix("torch.")
    # The digest is compared between ranks, whose name ids differ, so it is made from the text.
    salt = zlib.crc32(f"{op} {dtype} {peer if kind == COLLECTIVE else ''}".encode())
    return lane.remember(
        key,
        stamp.shape(
            lane, channel, names.intern(op), site, kind | flags, names.intern(dtype), peer, tag, salt
        ),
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
            if shape is not None:
                channel = shape[0]
                if channel.on_device and tensor.is_cuda:
                    shape = shape_of(lane, method, group, tensor, site, peer, tag, flags | DEVICE)
                ticket = stamp.enter(lane, shape, nbytes)
                # gloo posts without blocking, once it has connected. NCCL may block in any call.
                may_block = channel.on_device or lane.ring.words[channel.entered_at] == 1
        except Exception as error:
            _lose_counts(error)
            shape = None
        if shape is None:
            return original(group, *args, **kwargs)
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
        if work is None:  # NCCL has put the op on the stream and has nothing to wait for
            stamp.finish(lane.ring, ticket)
        else:
            lane.posted[id(work)] = ticket
        return work

    return post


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
                before = known.native_seq() or 0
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
            known.native_offset += (known.native_seq() or 0) - before - 1
        return result

    return monitored_barrier
