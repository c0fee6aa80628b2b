"""Counts the ops of a CUDA graph when it is replayed, and not when it is captured.

A replay leaves one record on each channel that the graph uses, however many ops it has there.
It stands between two device marks, and with `device_marks=graphs` each op in it has one too.
"""

import functools
import itertools
import json
import weakref
from typing import Any, NamedTuple

from wedgewatch.recorder import captures, layout, marks, names, patches, stamp, state, torch_streams
from wedgewatch.recorder.blocks import Opened
from wedgewatch.recorder.captures import Capture, CapturedOp
from wedgewatch.recorder.patches import Function
from wedgewatch.recorder.tables import Channel, Lane, Tables
from wedgewatch.recorder.torch_groups import KnownGroup, groups_of

PART = "stamping graph replays"
LONGEST_LIST = 1024  # characters, for the ops that one graph has on one channel
LONGEST_ROUTE = 12288  # characters, for their places


class _ChannelOps(NamedTuple):
    """What a replay adds to one channel."""

    channel: Channel
    kind: int
    known: KnownGroup | None  # where torch counts the channel's ops too
    length: int
    listing: int  # the id of the list of ops
    factor: int  # turns the digest into what it would be before the last op, less the ops' own parts
    salt: int
    route: int  # the id of the list of their places, or 0


class _Graph(NamedTuple):
    tables: Tables  # a forked child has others
    channels: list[_ChannelOps]


_graphs: "weakref.WeakKeyDictionary[Any, _Graph]" = weakref.WeakKeyDictionary()


def hook_graphs(torch: Any) -> None:
    accelerator_graph = getattr(getattr(torch, "accelerator", None), "Graph", None)  # since torch 2.11
    for owner in filter(None, (torch.cuda.CUDAGraph, accelerator_graph)):
        patches.wrap(owner, "capture_begin", _stamped_capture_begin)
        patches.wrap(owner, "capture_end", _stamped_capture_end)
        patches.wrap(owner, "replay", functools.partial(_stamped_replay, f"{owner.__name__}.replay"))


def _device_groups() -> list[KnownGroup]:
    groups = state.tables.groups if state.tables else None
    return [known for known in list(groups.live.values()) if known.on_nccl] if groups else []


def _stamped_capture_begin(original: Function) -> Function:
    def capture_begin(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        has_marks = marks.begin_capture(graph)
        try:
            result = original(graph, *args, **kwargs)
        except BaseException:
            marks.captures.discard(id(graph))
            raise
        with state.guarded(PART):
            _graphs.pop(graph, None)
            captures.current = Capture(has_marks)
            for known in _device_groups():
                known.counts.begin_capture()
        return result

    return capture_begin


def _stamped_capture_end(original: Function) -> Function:
    def capture_end(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        captured, captures.current = captures.current, None
        with state.guarded(PART):
            if captured is not None and state.tables is not None:
                _graphs[graph] = _Graph(state.tables, _by_channel(state.tables, captured))
        try:
            return original(graph, *args, **kwargs)
        finally:
            marks.captures.discard(id(graph))

    return capture_end


def _route(capture: Capture, channel: Channel) -> int:
    """Ends the channel's marks: the graph clears its word, so that the next replay starts from zero."""
    places = capture.places.get(channel, [])
    is_marked = capture.has_marks and bool(places) and marks.capture(channel, 0)
    if len(places) != len(capture.ops[channel]):  # some are from C++, and have neither place nor mark
        return names.UNKNOWN
    is_marked = is_marked and channel not in capture.unmarked
    rows = [[at.number, at.site, at.branch, at.joined, int(at.batched)] for at in places]
    text = json.dumps([is_marked, rows], separators=(",", ":"))
    # Without its list, a route still says whether the ops have marks.
    return (len(text) <= LONGEST_ROUTE and names.intern(text, "route")) or names.term(
        json.dumps([is_marked, []])
    )


def _by_channel(tables: Tables, capture: Capture) -> list[_ChannelOps]:
    captured, counted_by_torch = capture.ops, {}
    for known in _device_groups():
        channel = groups_of(tables).channel(known, layout.COLLECTIVE)
        counted_by_torch[channel] = known
        if from_cpp := known.counts.end_capture():
            # Their places among the stamped ops are unknown, so only the number is kept.
            captured[channel] = [CapturedOp()] * (from_cpp + len(captured.get(channel, ())))
    found = []
    for channel, ops in captured.items():
        route = _route(capture, channel)
        if not ops:
            continue
        runs = [[*op[:-1], len(list(run))] for op, run in itertools.groupby(ops)]
        text = json.dumps(runs, separators=(",", ":"))
        listing = names.intern(text, "graph") if len(text) <= LONGEST_LIST else names.UNKNOWN
        salt = functools.reduce(lambda so_far, op: stamp.next_digest(so_far, op.digest), ops, 0)
        factor = pow(layout.DIGEST_FACTOR, len(ops) - 1, layout.DIGEST_MASK + 1)
        kind = tables.ring.words[channel.at + layout.CHANNEL_KIND]
        found.append(
            _ChannelOps(channel, kind, counted_by_torch.get(channel), len(ops), listing, factor, salt, route)
        )
    return found


def _stamped_replay(name: str, original: Function) -> Function:
    def replay(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        if state.tracing() or state.tables is None:
            return original(graph, *args, **kwargs)
        try:
            opened = _count_replay(name, graph)
        except Exception as error:
            opened = None
            state.contain(PART, error)
        if opened is None:
            return original(graph, *args, **kwargs)
        with opened:
            try:
                return original(graph, *args, **kwargs)
            finally:
                opened.mark_end()

    return replay


def _count_replay(name: str, graph: Any) -> Opened | None:
    """Counts the graph's ops. The replay's own record must follow theirs."""
    lane = state.per_thread.lane or state.new_lane()
    if lane is None:
        return None
    site, stream = names.caller_site(1), max(torch_streams.current_stream(), 0)
    known, tag = _graphs.get(graph), stream | marks.flag(stream)
    if known and known.channels and known.tables is lane.tables:
        _count_ops(lane, known.channels, site, stream)
    key, flags = (name, site, tag), layout.REPLAY | layout.ON_STREAM
    shape = lane.shapes.get(key) or lane.remember(
        key, stamp.shape(lane, lane.tables.no_channel, names.term(name), site, flags, peer=0, tag=tag)
    )
    return Opened(lane, shape, 0, tag)


def _count_ops(lane: Lane, channels: list[_ChannelOps], site: int, stream: int) -> None:
    ring = lane.ring
    tag, flags = stream | layout.REPLAYED | layout.BATCHED, layout.DEVICE | layout.ON_STREAM | layout.UNEVEN
    tickets = []
    for channel, kind, known, length, listing, factor, salt, route in channels:
        if known is not None:
            known.counts.add_replayed(length)
        stamp.count(ring, channel, length - 1, length - 1)
        ring.words[channel.digest_at] = ring.words[channel.digest_at] * factor & layout.DIGEST_MASK
        shape = stamp.shape(lane, channel, listing, site, kind | flags, route, channel.peer, tag, salt)
        tickets.append(stamp.enter(lane, shape, length))
    # None ends before all are entered, since a graph's branches may run side by side.
    for ticket in tickets:
        stamp.finish(ring, ticket)
