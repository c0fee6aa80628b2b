"""The wrappers around a ProcessGroup's methods and around the later `wait()`."""

import itertools
import zlib
from sys import _getframe
from typing import Any

from wedgewatch.recorder import layout, names, stamp, state, torch_device
from wedgewatch.recorder.calls import Block
from wedgewatch.recorder.layout import COLLECTIVE, DEVICE, NO_PEER, TAG_BUCKETS, TIMEOUT_BIT, UNEVEN
from wedgewatch.recorder.names import caller_site
from wedgewatch.recorder.patches import Function
from wedgewatch.recorder.stamp import Ticket
from wedgewatch.recorder.tables import Lane, Shape
from wedgewatch.recorder.torch_groups import groups_of
from wedgewatch.recorder.torch_ops import MONITORED_BARRIER, NOTHING, Method

PART = "stamping torch.distributed"
MAX_SHAPES = 1024  # for each thread
# The method and its flags, the group's id, the site, the dtype, the peer within the group, and the tag.
ShapeKey = tuple[int, int, int, Any, int, int]
_method_ids = itertools.count(0, 256)
# torch's blocking calls wait in this module, right after posting, so their site is known already.
c10d_globals: dict[str, Any] = {}


def _lane() -> Lane | None:
    with state.guarded(PART):
        return None if PART in state.off else state.new_lane()
    return None


def _new_shape(lane: Lane, method: Method, group: Any, key: ShapeKey, flags: int) -> Shape:
    """Works out all that calls with the same key share, so that the next one only looks it up."""
    op, kind, _ = method
    _, _, site, dtype, peer, tag = key
    groups = groups_of(lane.tables)
    if kind == COLLECTIVE:
        channel = groups.use(lane, group, kind, NO_PEER, 0)
        peer = channel.ranks[peer] if 0 <= peer < len(channel.ranks) else NO_PEER
    else:
        channel = groups.use(lane, group, kind, peer, tag % TAG_BUCKETS)
        peer, tag = channel.peer, tag if -(2**31) <= tag < 2**31 else 0
    dtype = str(dtype).removeprefix("torch.")
    # The digest is compared between ranks, whose name ids differ, so it is made from the text.
    salt = zlib.crc32(f"{op} {dtype} {peer if kind == COLLECTIVE else ''}".encode())
    shape = stamp.shape(
        lane, channel, names.intern(op), site, kind | flags, names.intern(dtype), peer, tag, salt
    )
    if len(lane.shapes) >= MAX_SHAPES:
        lane.shapes.clear()
    lane.shapes[key] = shape
    return shape


def _lose_counts(error: Exception) -> None:
    """With an op uncounted, this ring can no longer be aligned with the others."""
    state.contain(PART, error)
    with state.guarded("the status"):
        state.publish(counts_lost=True)


def stamped_post(method: Method, original: Function) -> Function:
    describe, method_id = method.describe, next(_method_ids)
    # Each frame that is looked at costs, and torch's collectives all run inside a logging decorator.
    beyond_torch = (
        4 if method.kind == COLLECTIVE and hasattr(c10d_globals["all_reduce"], "__wrapped__") else 3
    )

    def post(*args: Any, **kwargs: Any) -> Any:
        lane = None if state.tracing() else state.per_thread.lane or _lane()
        if lane is None:
            return original(*args, **kwargs)
        try:
            try:
                tensor, nbytes, peer, tag, flags = describe(args, kwargs)
                dtype = tensor.dtype
            except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
                state.raise_if_from_signal_handler(error)
                # A form that we can't read, or one that torch is about to refuse.
                tensor, nbytes, peer, tag, _ = NOTHING
                dtype, flags = tensor.dtype, UNEVEN
            site = caller_site(beyond_torch if _getframe(1).f_globals is c10d_globals else 2)
            key = (method_id + flags, id(args[0]), site, dtype, peer, tag)
            shape = lane.shapes.get(key) or _new_shape(lane, method, args[0], key, flags)
            channel = shape[0]
            if channel.on_device and tensor.is_cuda:
                key = (key[0] + DEVICE, *key[1:])
                shape = lane.shapes.get(key) or _new_shape(lane, method, args[0], key, flags | DEVICE)
                torch_device.note_gpu(tensor.get_device())
            ticket = stamp.enter(lane, shape, nbytes)
            # gloo posts without blocking, once it has connected. NCCL may block in any call.
            may_block = channel.on_device or channel.entered == 1
            if may_block:
                stamp.show(lane.ring, lane.call_slot, ticket)
        except Exception as error:
            _lose_counts(error)
            lane = None
        if lane is None:
            return original(*args, **kwargs)
        try:
            work = original(*args, **kwargs) if kwargs else original(*args)
        except Exception as error:
            if not state.from_signal_handler(error):
                stamp.reject(lane.ring, ticket, nbytes)
                state.wake_watchdog.set()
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


def stamped_wait(original: Function) -> Function:
    def wait(work: Any, /, *args: Any, **kwargs: Any) -> Any:
        lane = None if state.tracing() else state.per_thread.lane or _lane()
        if lane is None:
            return original(work, *args, **kwargs)
        ticket = lane.posted.pop(id(work), None)
        if ticket is None:  # posted from C++, or as part of a batch
            with Block("wait", layout.SYNC):
                return original(work, *args, **kwargs)
        ring, slot = lane.ring, lane.call_slot
        try:
            if args or kwargs or _getframe(1).f_globals is not c10d_globals:
                has_timeout = any((*args, *kwargs.values()))  # a timeout of zero means none
                stamp.await_(ring, slot, ticket, caller_site(2) | has_timeout * TIMEOUT_BIT)
                result = original(work, *args, **kwargs)
            else:
                stamp.show(ring, slot, ticket)
                result = original(work)
        except BaseException:
            stamp.fail(ring, ticket)
            state.wake_watchdog.set()
            raise
        finally:
            ring.words[slot.since] = 0
        if stamp.finish(ring, ticket).any_source:
            _credit_source(lane, ticket, work)
        return result

    return wait


def _credit_source(lane: Lane, ticket: Ticket, work: Any) -> None:
    """Counts a finished any-source receive on the channel of the rank that sent it."""
    with state.guarded(PART):
        groups, wildcard = groups_of(lane.tables), ticket[4][0]
        words = lane.ring.words
        for known in list(groups.live.values()):
            if known.serial == wildcard.group:
                bucket = words[wildcard.at + layout.CHANNEL_TAG]
                stamp.count(lane.ring, groups.channel(known, layout.RECV, work._source_rank(), bucket), 1, 1)
                known.native_offset -= 1  # it now counts on two channels, but torch counted it once


def stamped_is_completed(original: Function) -> Function:
    def is_completed(work: Any, /) -> Any:
        completed = original(work)
        lane = None if state.tracing() else state.per_thread.lane
        ticket = lane.posted.get(id(work)) if lane else None
        if lane is not None and ticket is not None:
            if completed:
                lane.ring.words[lane.poll_slot.since] = 0
                stamp.mark_ended(lane.ring, ticket)
            else:
                stamp.poll(lane, ticket, caller_site(2) | TIMEOUT_BIT)
        return completed

    return is_completed


def stamped_monitored_barrier(original: Function) -> Function:
    """It returns no work: it blocks in the call itself, and always with a timeout."""
    method_id = next(_method_ids)

    def monitored_barrier(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        opened = None
        lane = None if state.tracing() else state.per_thread.lane or _lane()
        if lane is not None:
            with state.guarded(PART):
                known = groups_of(lane.tables).adopt(group)
                before = known.native_seq() or 0
                key = (method_id, id(group), caller_site(2), "", NO_PEER, 0)
                opened = stamp.enter(
                    lane, _new_shape(lane, MONITORED_BARRIER, group, key, layout.MAY_END_UNMET), 0
                )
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
