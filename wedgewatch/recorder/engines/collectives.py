"""Stamps an engine's own ops, which bypass torch.distributed, as ops of a group of their own.

As plain waits on the other members, two ranks that wait for a third would seem to wait for each other. On a
GPU these ops are only enqueued, so each is placed on its stream, as torch's are.
"""

import contextlib
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from wedgewatch.recorder import (
    blocks,
    captures,
    extension,
    layout,
    marks,
    names,
    stamp,
    state,
    torch_device,
    torch_fast,
    torch_streams,
)
from wedgewatch.recorder.engines.hooks import Around, Hook
from wedgewatch.recorder.tables import Channel, Lane, Shape
from wedgewatch.recorder.torch_groups import groups_of

Describe = Callable[[Any], tuple[str, Sequence[int]]]  # a name that all members share, and their global ranks


class Op(NamedTuple):
    name: str
    flags: int = layout.COLLECTIVE


SEND, RECV = Op("send", layout.SEND | layout.UNEVEN), Op("recv", layout.RECV | layout.UNEVEN)


class _OnDevice:
    """Stands for the tensor of an op whose call shows none."""

    dtype, nbytes = "", 0

    def __init__(self, device: Any) -> None:
        self.is_cuda = getattr(device, "type", None) == "cuda"
        self._index: int | None = getattr(device, "index", None)

    def get_device(self) -> int:
        return int(sys.modules["torch"].cuda.current_device()) if self._index is None else self._index


class _Group:
    """The channels of one of an engine's groups. It is kept on the engine's object, and goes with it."""

    def __init__(self, name: str, ranks: Sequence[int], device: Any) -> None:
        self.tensor = _OnDevice(device)
        self._known, self.channels = None, dict[tuple[int, int], Channel]()
        tables = state.open_tables()
        status = tables.ring.status if tables else {}
        # An elastic group numbers its ranks apart from torch's world.
        if tables and len(ranks) > 1 and status.get("rank") in ranks and max(ranks) < status["world_size"]:
            self._groups = groups_of(tables)
            self._known = self._groups.announce(name, ranks, name)
        self.collectives = self.channel(layout.COLLECTIVE, layout.NO_PEER)

    def channel(self, kind: int, peer: int) -> Channel | None:
        """`peer` is a rank within the group."""
        if self._known is not None and (kind, peer) not in self.channels:
            channel = self.channels[kind, peer] = self._groups.channel(self._known, kind, peer)
            channel.on_device = True
        return self.channels.get((kind, peer))


def _group_of(owner: Any, describe: Describe, coordinator: Any = None) -> _Group:
    try:
        group: _Group = owner._wedgewatch_group
    except AttributeError:
        device = getattr(coordinator or owner, "device", None)
        group = owner._wedgewatch_group = _Group(*describe(owner), device)
    return group


def collective(op: Op, owner: Any, describe: Describe, tensor: Any = None) -> Around:
    """Opens a collective of the group that `owner` stands for."""
    channel = _group_of(owner, describe).collectives
    return open_op(op, channel, tensor) if channel else None


def _open_op(op: Op, channel: Channel, tensor: Any, /) -> Around:
    """An op that another of its group makes is part of that one, so each counts once on every path."""
    lane = state.per_thread.lane or state.new_lane()
    if lane is None or (lane, channel.group) in _being_captured or lane.is_in_op_of(channel.group):
        return None
    stream, flags = 0, 0
    if tensor is not None and tensor.is_cuda:
        stream, flags = torch_streams.current_stream(tensor.get_device()), layout.DEVICE | layout.ON_STREAM
    tag = max(stream, 0) | marks.flag(stream)
    found = shape(op, channel, tensor, names.caller_site(1), layout.NO_PEER, tag, flags)
    nbytes = 0 if tensor is None else tensor.nbytes
    if found is None:
        return None
    if stream == torch_streams.CAPTURED:
        if capture := captures.current:
            capture.posted(capture.add(found, nbytes))
        return _capturing(lane, channel.group)
    return blocks.Opened(lane, found, nbytes, tag)


_being_captured: set[tuple[Lane, int]] = set()  # a captured op has no slot that shows it open


@contextlib.contextmanager
def _capturing(lane: Lane, group: int) -> Iterator[None]:
    _being_captured.add((lane, group))
    try:
        yield
    finally:
        _being_captured.discard((lane, group))


# The C code calls these by name. None makes it leave the call to the Python stamp.


def shape(op: Op, channel: Channel, tensor: Any, site: int, _: int, stream: int, flags: int) -> Shape | None:
    lane = state.per_thread.lane
    if lane is None or channel.ring is not lane.ring:  # the group is from before a fork
        return None
    dtype = "" if tensor is None else tensor.dtype
    key = (op, channel, site, dtype, stream, flags)
    if known := lane.shapes.get(key):
        return known
    lane.ring.words[channel.at + layout.USERS] |= 1 << lane.index
    if flags & layout.DEVICE:
        torch_device.note_gpu(tensor.get_device())
        flags |= layout.MAY_END_UNMET  # a compiled graph may make the same op without passing here
    text = "" if op.flags & layout.UNEVEN else str(dtype).removeprefix("torch.")
    name, salt = names.term(op.name), zlib.crc32(f"{op.name} {text}".encode())
    made = stamp.shape(
        lane, channel, name, site, op.flags | flags, names.term(text), channel.peer, stream, salt
    )
    return lane.remember(key, made)


call_slot, block_raised, stream_of = blocks.call_slot, blocks.block_raised, torch_fast.stream_of
raise_if_programs_own, mark = state.raise_if_programs_own, marks.before

open_op = extension.c.hook_open_op(_open_op, sys.modules[__name__]) if extension.IN_USE else _open_op


# vLLM and SGLang each have a GroupCoordinator, and the two are alike in all that follows.


def _describe_coordinator(group: Any) -> tuple[str, Sequence[int]]:
    return group.unique_name, group.ranks


def on_coordinator(name: str, tensor_at: int = 0) -> Callable[..., Around]:
    """`tensor_at` is the position of the argument that has the same size on every rank."""
    op = Op(name)

    def before(group: Any, /, *args: Any, **kwargs: Any) -> Around:
        try:
            channel = group._wedgewatch_group.collectives
        except AttributeError:
            channel = _group_of(group, _describe_coordinator).collectives
        return channel and open_op(op, channel, ((*args, *kwargs.values()) if kwargs else args)[tensor_at])

    return before


def uneven_on_coordinator(name: str) -> Callable[..., Around]:
    """For an op to which each rank brings what it has, such as the tokens for other ranks' experts."""
    op = Op(name, layout.COLLECTIVE | layout.UNEVEN)

    def before(group: Any, tensor: Any = None, /, *_: Any, **__: Any) -> Around:
        own = _group_of(group, _describe_coordinator)
        return open_op(op, own.collectives, _or_device(tensor, own)) if own.collectives else None

    return before


def _or_device(tensor: Any, group: _Group) -> Any:
    first = tensor[0] if type(tensor) is list and tensor else tensor
    return first if hasattr(first, "is_cuda") else group.tensor


def transfer(op: Op, coordinator: Any, peer: int, transport: Any = None) -> Around:
    """A send or a receive. A `transport` keeps its own order, apart from the coordinator's transfers."""
    kind = op.flags & layout.KIND_MASK
    try:
        own = (transport or coordinator)._wedgewatch_group
        channel = own.channels[kind, peer]
    except (AttributeError, KeyError):
        name = coordinator.unique_name + (f"/{type(transport).__name__}" if transport else "")
        own = _group_of(transport or coordinator, lambda _: (name, coordinator.ranks), coordinator)
        channel = own.channel(kind, peer)
    return open_op(op, channel, own.tensor) if channel else None


def _sending(group: Any, tensor: Any, dst: int | None = None, **_: Any) -> Around:
    return transfer(SEND, group, (group.rank_in_group + 1) % len(group.ranks) if dst is None else dst)


def _receiving(group: Any, size: Any, dtype: Any, src: int | None = None, **_: Any) -> Around:
    return transfer(RECV, group, (group.rank_in_group - 1) % len(group.ranks) if src is None else src)


def _broadcasting_object(group: Any, *_: Any, **__: Any) -> Around:
    if group.mq_broadcaster is None or group.rank == group.ranks[0]:
        return None
    return blocks.open_block("MessageQueue.dequeue", layout.WAITING, group.ranks[0], None)


def in_model(path: str, before: Callable[..., Around], optional: bool = False) -> Hook:
    """The hook for a function that a model calls."""
    return Hook(path, before, optional=optional, hot=True, in_model=True)


def shared_hooks(coordinator: str) -> tuple[Hook, ...]:
    """The hooks that fit both engines' GroupCoordinator, given its path."""
    return (
        in_model(f"{coordinator}.all_gatherv", uneven_on_coordinator("all_gatherv"), optional=True),
        in_model(f"{coordinator}.reduce_scatterv*", uneven_on_coordinator("reduce_scatterv"), optional=True),
        in_model(f"{coordinator}.send", _sending),
        in_model(f"{coordinator}.recv", _receiving),
        in_model(f"{coordinator}.broadcast_object", _broadcasting_object),
    )


def shared_reads(coordinator: str) -> tuple[str, ...]:
    return tuple(
        f"{coordinator}.{name}" for name in ("unique_name", "ranks", "rank_in_group", "mq_broadcaster")
    )
