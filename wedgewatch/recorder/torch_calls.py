"""The wrappers around a ProcessGroup's methods and around the later `wait()`."""

import sys
import zlib
from typing import Any
from weakref import ref

from wedgewatch.recorder import layout, names, stamp, state, torch_device
from wedgewatch.recorder.calls import Block
from wedgewatch.recorder.layout import COLLECTIVE, DEVICE, NO_PEER, SINCE, TAG_BUCKETS, TIMEOUT_BIT, UNEVEN
from wedgewatch.recorder.names import caller_site
from wedgewatch.recorder.patches import Function
from wedgewatch.recorder.stamp import Ticket
from wedgewatch.recorder.tables import Lane
from wedgewatch.recorder.torch_groups import groups_of
from wedgewatch.recorder.torch_ops import MONITORED_BARRIER, NOTHING, Method

PART = "stamping torch.distributed"
_ROOT_FACTOR = 0x9E3779B1
# torch's blocking calls wait in this module, right after posting, so their site is known already.
c10d_globals: dict[str, Any] = {}


def _make_begin(method: Method, always: int = 0) -> Function:
    op, kind, describe = method
    name = names.intern(op)
    dtypes: dict[Any, tuple[int, int]] = {}

    def learn(dtype: Any) -> tuple[int, int]:
        text = "" if dtype is None else str(dtype).removeprefix("torch.")
        # The digest is compared between ranks, whose name ids differ, so it is made from the text.
        dtypes[dtype] = (names.intern(text), zlib.crc32(f"{op} {text}".encode()))
        return dtypes[dtype]

    def begin(lane: Lane, group: Any, args: Any, kwargs: Any) -> tuple[Ticket, int]:
        try:
            tensor, nbytes, peer, tag, flags = describe(*args, **kwargs)
            dtype = None if tensor is None else tensor.dtype
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            state.raise_if_from_signal_handler(error)
            # A form that we can't read, or one that torch is about to refuse.
            tensor, nbytes, peer, tag, _ = NOTHING
            dtype, flags = None, UNEVEN
        if kind == COLLECTIVE:
            key: Any = id(group)
            channel = lane.channels.get(key)
            if channel is None:
                channel = lane.channels[key] = groups_of(lane.tables).use(lane, group, kind, NO_PEER, 0)
            if peer != NO_PEER:
                peer = channel.ranks[peer] if 0 <= peer < len(channel.ranks) else NO_PEER
        else:
            tag = tag if -(2**31) <= tag < 2**31 else 0
            key = (id(group), kind, peer, tag % TAG_BUCKETS)
            channel = lane.channels.get(key)
            if channel is None:
                channel = lane.channels[key] = groups_of(lane.tables).use(lane, group, *key[1:])
            peer = channel.peer
        dtype_id, signature = dtypes.get(dtype) or learn(dtype)
        if not flags:
            signature += nbytes if peer == NO_PEER or kind != COLLECTIVE else nbytes + peer * _ROOT_FACTOR
        if channel.on_device and tensor is not None and tensor.is_cuda:
            flags |= DEVICE
            torch_device.note_gpu(tensor.get_device())
        flags |= kind | always
        site = caller_site(3)
        ticket = stamp.enter(
            lane, lane.call_slot, channel, name, site, dtype_id, flags, peer, tag, nbytes, signature
        )
        return ticket, signature

    return begin


def _lane() -> Lane | None:
    with state.guarded(PART):
        return state.new_lane()
    return None


def _lose_counts(error: Exception) -> None:
    """With an op uncounted, this ring can no longer be aligned with the others."""
    state.contain(PART, error)
    with state.guarded("the status"):
        state.publish(counts_lost=True)


def stamped_post(method: Method, original: Function) -> Function:
    begin = _make_begin(method)

    def post(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if state.tracing() or PART in state.off:
            return original(group, *args, **kwargs)
        try:
            lane = state.per_thread.lane or _lane()
            if lane is not None:
                ticket, signature = begin(lane, group, args, kwargs)
        except Exception as error:
            lane = None
            _lose_counts(error)
        if lane is None:
            return original(group, *args, **kwargs)
        try:
            work = original(group, *args, **kwargs)
        except Exception as error:
            if not state.from_signal_handler(error):
                stamp.reject(lane.ring, ticket, signature)
                state.wake_watchdog.set()
            raise
        finally:
            lane.ring.words[lane.call_slot + SINCE] = 0
        if work is None:  # NCCL has put the op on the stream and has nothing to wait for
            stamp.finish(lane.ring, ticket)
        else:
            posted = lane.tables.posted
            posted[ref(work, posted.pop)] = ticket
        return work

    return post


def stamped_wait(original: Function) -> Function:
    def wait(work: Any, /, *args: Any, **kwargs: Any) -> Any:
        lane = None if state.tracing() else state.per_thread.lane or _lane()
        if lane is None:
            return original(work, *args, **kwargs)
        ticket = lane.tables.posted.pop(ref(work), None)
        if ticket is None:  # posted from C++, or as part of a batch
            with Block("wait", layout.SYNC):
                return original(work, *args, **kwargs)
        try:
            detail = ticket[4] if sys._getframe(1).f_globals is c10d_globals else caller_site(2)
            if (args or kwargs) and any((*args, *kwargs.values())):  # a timeout of zero means none
                detail |= TIMEOUT_BIT
            stamp.await_(lane, lane.call_slot, ticket, detail)
            result = original(work, *args, **kwargs)
        except BaseException:
            stamp.fail(lane.ring, ticket)
            state.wake_watchdog.set()
            raise
        else:
            stamp.finish(lane.ring, ticket)
            if ticket[5].any_source:
                _credit_source(lane, ticket, work)
        finally:
            lane.ring.words[lane.call_slot + SINCE] = 0
        return result

    return wait


def _credit_source(lane: Lane, ticket: Ticket, work: Any) -> None:
    """Counts a finished any-source receive on the channel of the rank that sent it."""
    with state.guarded(PART):
        groups, wildcard = groups_of(lane.tables), ticket[5]
        assert wildcard is not None
        words = lane.ring.words
        for known in list(groups.live.values()):
            if known.serial == wildcard.group:
                bucket = words[wildcard.at + layout.CHANNEL_TAG]
                row = groups.channel(known, layout.RECV, work._source_rank(), bucket).at
                words[row + layout.ENTERED] += 1
                words[row + layout.FINISHED] += 1
                known.native_offset -= 1  # it now counts on two channels, but torch counted it once


def stamped_is_completed(original: Function) -> Function:
    def is_completed(work: Any, /) -> Any:
        completed = original(work)
        lane = None if state.tracing() else state.per_thread.lane
        ticket = lane.tables.posted.get(ref(work)) if lane else None
        if lane is not None and ticket is not None:
            if completed:
                lane.ring.words[lane.slot(layout.POLL_SLOT) + SINCE] = 0
                stamp.mark_ended(lane.ring, ticket)
            else:
                stamp.poll(lane, ticket, caller_site(2) | TIMEOUT_BIT)
        return completed

    return is_completed


def stamped_monitored_barrier(original: Function) -> Function:
    """It returns no work: it blocks in the call itself, and always with a timeout."""
    begin = _make_begin(MONITORED_BARRIER, layout.MAY_END_UNMET)

    def monitored_barrier(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        opened = None
        lane = None if state.tracing() else state.per_thread.lane or _lane()
        if lane is not None:
            with state.guarded(PART):
                known = groups_of(lane.tables).adopt(group)
                before = known.native_seq() or 0
                opened, _ = begin(lane, group, (), {})
        if lane is None or opened is None:
            return original(group, *args, **kwargs)
        try:
            stamp.await_(lane, lane.call_slot, opened, opened[4] | TIMEOUT_BIT)
            result = original(group, *args, **kwargs)
        except BaseException:
            stamp.fail(lane.ring, opened)
            raise
        else:
            stamp.finish(lane.ring, opened)
        finally:
            lane.ring.words[lane.call_slot + SINCE] = 0
            # It is made of sends and receives, more of them on the first rank than on the others.
            known.native_offset += (known.native_seq() or 0) - before - 1
        return result

    return monitored_barrier
