"""Decodes the tables of a ring. A record whose checksum doesn't match was being written, and is left out."""

import functools
import struct
from collections.abc import Iterator, Sequence
from typing import Any
from zlib import adler32

import msgspec
from msgspec.structs import replace

from wedgewatch.collectors.rings.mark_words import MarkWords
from wedgewatch.evidence.history import (
    UNKNOWN_OP,
    Agreement,
    Channel,
    Feed,
    Group,
    Op,
    OpState,
    Target,
    Thread,
    Wait,
)
from wedgewatch.recorder import layout

NS = 1e-9
MAX_MEMBERS = 1 << 20
LAUNCH_QUEUE = 1024  # entries, by which a host can be ahead of its GPU
LONGEST_REPLAY = 4096  # ops on one channel that are listed
POLL_LAPSES_AFTER = 1.0  # seconds
Runs = tuple[tuple[int, int, int], ...]

_SLOT = struct.Struct(layout.RECORD.format + "QQQQ")
_AGREEMENT = struct.Struct(layout.AGREEMENT.format + "Q")


class Names(dict[int, str]):
    def __missing__(self, _: int) -> str:
        return ""


@functools.lru_cache(maxsize=1024)
def expand(runs: Runs) -> tuple[int, ...]:
    """Turns runs of ranks into a tuple. It is cached, so that all the ranks of a large group share one."""
    if sum(abs(count) for _, count, _ in runs) > MAX_MEMBERS:
        raise ValueError(f"a group has more than {MAX_MEMBERS} members")
    return tuple(first + n * step for first, count, step in runs for n in range(count))


@functools.lru_cache(maxsize=1024)
def _targets(text: str) -> tuple[tuple[Target, ...], tuple[Target, ...]]:
    return msgspec.json.decode(text or "[[], []]", type=tuple[tuple[Target, ...], tuple[Target, ...]])


@functools.lru_cache(maxsize=1024)
def _members(text: str) -> tuple[int, ...]:
    return expand(msgspec.json.decode(text or "[]", type=Runs))


def _whole(
    data: bytes, shape: struct.Struct, checked: struct.Struct, fields: int
) -> Iterator[tuple[Any, ...]]:
    start, size, length = 0, shape.size, checked.size
    for row in shape.iter_unpack(data):
        if row[0] and adler32(data[start : start + length]) == row[fields]:
            yield row
        start += size


def records(data: bytes) -> Iterator[tuple[Any, ...]]:
    return _whole(data, _SLOT, layout.RECORD, 13)


def ops(history: bytes, names: Names, groups: Names, marks: MarkWords | None = None) -> list[Op]:
    """The ops of a history, oldest first.

    Of the older replays of graphs, only the last op is listed, unless a GPU stands in or before that replay.
    """
    rows = {row[0]: row for row in records(history)}
    listed = [as_op(rows[number], names, groups) for number in sorted(rows, reverse=True)]
    at_front = marks.place(listed, rows) if marks else set()
    found: list[Op] = []
    room = LAUNCH_QUEUE if len(rows) >= LAUNCH_QUEUE else max(len(rows), 1) * 8
    launches: dict[int, Op] = {}  # by thread: the last record of the replay that is being read
    for op in listed:
        if op.replayed:
            row, is_front = rows[op.number], op.number in at_front
            last = launches.setdefault(op.thread, op)
            op.number, op.posted = last.number, last.posted
            replayed = _replayed_ops(op, row[11], names, LONGEST_REPLAY if is_front else max(room, 1))
            if op.dtype:
                _follow_route(replayed, op, row, names, marks if is_front else None)
            room -= len(replayed)
            found += replayed
        else:
            if launches:
                launches.pop(op.thread, None)
            found.append(op)
    found.reverse()
    if any(op.place for op in found):
        found.sort(key=lambda op: (op.number, op.place))
    return found


@functools.lru_cache(maxsize=1024)
def _route(text: str) -> tuple[bool, list[tuple[int, int, int, int, int]]]:
    return msgspec.json.decode(text, type=tuple[bool, list[tuple[int, int, int, int, int]]])


def _follow_route(
    replayed: list[Op], record: Op, row: Sequence[int], names: Names, marks: MarkWords | None
) -> None:
    """Gives a graph's ops their own lines and places, and where they have marks, says which are reached."""
    has_marks, places = _route(record.dtype)
    reached = None
    if marks and has_marks:
        reached = marks.reached_in_graph(row) if record.mark == "inside" else 0
    for op in replayed:
        index = row[11] - (record.seq - op.seq)  # from 1
        if reached is not None:
            op.mark = "reached" if index <= reached else "ahead"
        if index <= len(places):
            op.place, site, op.branch, op.joined, batched = places[index - 1]
            op.site, op.batched = names[site], bool(batched)


@functools.lru_cache(maxsize=1024)
def _runs_of_ops(text: str) -> list[tuple[int, int, int, bool, int, int]]:
    return msgspec.json.decode(text or "[]", type=list[tuple[int, int, int, bool, int, int]])


def _replayed_ops(record: Op, length: int, names: Names, most: int) -> list[Op]:
    """The last ops of those that one record of a replay stands for, the latest first."""
    runs = _runs_of_ops(record.name) or [(0, 0, layout.NO_PEER, True, 0, length)]
    found: list[Op] = []
    for name, dtype, root, uneven, nbytes, run_length in reversed(runs):
        like = replace(
            record,
            name=names[name] or (UNKNOWN_OP if record.kind == "collective" else record.kind),
            dtype=names[dtype],
            nbytes=nbytes if dtype else None,
            uneven=uneven,
            peer=root if record.kind == "collective" and root >= 0 else record.peer,
            digest=None,
        )
        last = record.seq - len(found)
        found += [replace(like, seq=last - n) for n in range(min(run_length, most - len(found)))]
    for op in found[:1]:
        op.digest = record.digest
    return found


def as_op(row: Sequence[int], names: Names, groups: Names) -> Op:
    number, name, site, dtype, flags, lane, group, peer, tag, digest, seq, nbytes, posted = row[:13]
    _, waited, ended, failed = row[13:]
    state: OpState = "open"
    end = None
    if failed >= posted:
        state, end = "failed" if waited >= posted else "rejected", failed * NS
    elif ended >= posted:
        state, end = "enqueued" if flags & layout.DEVICE else "done", ended * NS
        waited = max(waited, posted)  # a call that blocks where it posts doesn't stamp the wait apart
    kind: Any = layout.KINDS[flags & layout.KIND_MASK]
    on, any_of = ((), ()) if group else _targets(names[peer])
    stream, placing = 0 if flags & layout.DEVICE else None, 0
    if flags & layout.ON_STREAM:
        stream, placing, tag = tag & layout.STREAM_MASK, tag, 0
    elif on and kind == "sync":
        stream, on = int(on[0]), ()
    return Op(
        names[name],
        kind,
        groups[group],
        seq if group else 0,
        peer if group and peer >= 0 else None,
        tag,
        nbytes if dtype else None,
        names[dtype],
        names[site],
        lane,
        state,
        posted * NS,
        waited * NS if waited >= posted else None,
        end,
        bool(flags & layout.UNEVEN),
        digest if group else None,
        on,
        any_of,
        number,
        None,
        stream,
        bool(placing & layout.BATCHED),
        bool(placing & layout.REPLAYED),
    )


def lanes(words: Sequence[int]) -> list[tuple[int, int]]:
    """The index and first word of each lane in use."""
    used = range(min(words[layout.LANES_USED], layout.LANES))
    starts = ((lane, layout.LANES_AT + lane * layout.LANE_WORDS) for lane in used)
    return [
        (lane, at)
        for lane, at in starts
        if at + layout.LANE_WORDS <= len(words) and words[at + layout.LANE_TID]
    ]


def threads(words: Sequence[int], names: Names, pid: int) -> list[Thread]:
    return [
        Thread(lane, names[words[at + layout.LANE_NAME]], words[at], main=words[at] == pid)
        for lane, at in lanes(words)
    ]


def waits(words: "memoryview[int]", names: Names, groups: Names, now: float) -> list[Wait]:
    found = []
    for lane, at in lanes(words):
        if lane == layout.SHARED_LANE:
            continue
        for slot in range(layout.SLOTS):
            start = at + layout.LANE_HEADER_WORDS + slot * layout.RECORD_WORDS
            if not words[start + layout.SINCE]:
                continue
            for row in records(words[start : start + layout.RECORD_WORDS].tobytes()):
                posted, _, since, detail, polled_at = row[12:]
                if since < posted or (slot == layout.POLL_SLOT and now - polled_at * NS > POLL_LAPSES_AFTER):
                    continue
                op = as_op((*row[:14], 0, 0, 0), names, groups)
                if since == posted:  # it blocks where it was posted, and `detail` is an older wait's
                    detail = row[2]
                timeout = bool(detail & layout.TIMEOUT_BIT or row[4] & layout.MAY_END_UNMET)
                found.append(
                    Wait(op, since * NS, names[detail & 0xFFFF], lane, timeout, slot == layout.POLL_SLOT)
                )
    return sorted(found, key=lambda wait: wait.since)


def feeds(words: Sequence[int], names: Names, now: float) -> list[Feed]:
    found = []
    for index in range(min(words[layout.FEEDS_USED], layout.FEEDS)):
        at = layout.FEEDS_AT + index * layout.FEED_WORDS
        name, flags, pending, since, changed, zero_at, progress, progress_at = words[
            at : at + layout.FEED_WORDS
        ]
        found.append(
            Feed(
                replica=names[name - 1],
                pending=pending if flags & layout.REPORTS_PENDING else None,
                pending_since=(since * NS or now) if pending else 0.0,
                pending_changed=changed * NS,
                zero_at=zero_at * NS,
                front_end=bool(flags & layout.FRONT_END),
                progress=progress,
                progress_at=progress_at * NS,
            )
        )
    return found


def channels(
    data: bytes, groups: dict[int, Group], completed: dict[int, int], at_most: dict[int, int]
) -> list[Channel]:
    """Returns the counts of sends and receives, and puts the counts of collectives into `groups`."""
    found = []
    for index, row in enumerate(struct.iter_unpack("<8Q", data)):
        serial, kind, peer, tag, entered, finished, digest, users = row
        using = tuple(lane for lane in range(users.bit_length()) if users >> lane & 1)
        group = groups.get(serial)
        if group and kind == layout.COLLECTIVE:
            group.entered, group.finished, group.digest, group.threads = entered, finished, digest, using
        elif group and kind in (layout.SEND, layout.RECV):
            direction: Any = layout.KINDS[kind]
            counts = (entered, finished, digest, using, completed.get(index), at_most.get(index))
            found.append(Channel(group.name, direction, peer - 1 if peer else None, tag, *counts))
    return found


def agreements(data: bytes, names: Names) -> list[Agreement]:
    rows = {row[0]: row for row in _whole(data, _AGREEMENT, layout.AGREEMENT, 8)}
    return [
        Agreement(names[name], step, digest, at * NS, _members(names[members]), bool(strict), names[site])
        for _, name, members, site, strict, step, digest, at, _ in sorted(rows.values())
    ]
