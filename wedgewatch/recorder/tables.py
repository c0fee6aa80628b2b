"""Hands out the ring's rows: a lane per thread, a channel per kind of traffic, a feed per replica."""

import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from wedgewatch import debug
from wedgewatch.recorder import extension, layout, names
from wedgewatch.recorder.ring import Ring


class Channel:
    """`at` is the index of its first word. `peer` is a global rank.

    Its counts are kept in the ring alone, where both stamps find them.
    """

    def __init__(
        self, ring: Ring, at: int, group: int = 0, peer: int = layout.NO_PEER, ranks: tuple[int, ...] = ()
    ) -> None:
        self.ring = ring
        self.at, self.entered_at, self.finished_at = at, at + layout.ENTERED, at + layout.FINISHED
        self.digest_at = at + layout.DIGEST
        self.group = group
        self.peer = peer
        self.ranks = ranks  # global ranks, by rank in the group
        self.on_device = False  # its group has a backend that only enqueues the ops on device tensors
        self.any_source = False

    @property
    def entered(self) -> int:
        return self.ring.words[self.entered_at]


# What many ops share: their channel, the middle of their records, their part of the digest, and
# whether their sizes go into it.
Shape = tuple[Channel, bytes, int, bool]
MAX_SHAPES = 1024  # for each thread


class Slot:
    """The place of one open wait."""

    def __init__(self, lane_at: int, number: int) -> None:
        self.at = lane_at + layout.LANE_HEADER_WORDS + number * layout.RECORD_WORDS
        self.since = self.at + layout.SINCE
        self.record = slice(8 * self.at, 8 * self.since)


@dataclass
class Batch:
    """The ops on a GPU that a thread has posted since it began to coalesce them."""

    depth: int = 0
    tickets: list[Any] = field(default_factory=list)
    groups: set[Any] = field(default_factory=set)


class Lane:
    """One thread's open waits. It is given back when the thread ends."""

    def __init__(self, tables: "Tables", index: int) -> None:
        self.tables = tables
        self.ring, self.next_record, self.posted = tables.ring, tables.next_record, tables.posted
        self.writer = tables.ring.writer
        self.index = index
        self.thread = (0, 0)  # its name's id and its kernel id
        self.at = layout.LANES_AT + index * layout.LANE_WORDS
        self.call_slot, self.poll_slot = Slot(self.at, layout.CALL_SLOT), Slot(self.at, layout.POLL_SLOT)
        self._block_slots = [Slot(self.at, n) for n in range(layout.POLL_SLOT + 1, layout.SLOTS)]
        self.shapes: dict[Hashable, Shape] = {}
        self.batch: Batch | None = None

    def free_slot(self) -> Slot | None:
        """Returns the first of its slots for blocks that is not open. Both stamps go by the ring alone."""
        for slot in self._block_slots:
            if not self.ring.words[slot.since]:
                return slot
        return None

    def is_in_op_of(self, group: int) -> bool:
        """Whether one of its open blocks is an op of the group with this serial number."""
        words = self.ring.words
        slots = (slot for slot in self._block_slots if words[slot.since])
        return any(words[slot.at + layout.GROUP] & layout.GROUP_MASK == group for slot in slots)

    def remember(self, key: Hashable, shape: Shape) -> Shape:
        if len(self.shapes) >= MAX_SHAPES:
            self.shapes.clear()
        self.shapes[key] = shape
        return shape

    def ticket_of(self, work: object) -> Any:
        """None unless the hooks saw the work posted, and nobody has waited for it yet."""
        if self.writer is not None:
            self.writer.file_latest()
        return self.posted.get(id(work))


def _thread_name() -> str:
    """A thread that C++ has started, as autograd's are, has a name only in the kernel."""
    name = threading.current_thread().name
    if name.startswith("Dummy-"):
        with debug.suppress(OSError), open("/proc/thread-self/comm", errors="replace") as comm:
            return comm.read().strip()
    return name


def _thread_label(name: str) -> int:
    """A parked thread's name says whose wait it has taken over, so no part of it may be lost."""
    return (name.startswith(layout.PARKED_THREAD) and names.whole(name, "key")) or names.label(name, "key")


def _replica_name(replica: str) -> int:
    number = names.whole(replica[: names.MAX_LENGTH], "site")
    if replica and number == names.UNKNOWN:  # its counts would pass for the whole job's
        raise OverflowError("there is no room for another replica's name")
    return number


class Tables:
    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.next_record: Callable[[], int] = itertools.count(1).__next__
        self.next_agreement = itertools.count(1).__next__
        self.next_sparse_agreement = itertools.count(1).__next__
        self.posted: dict[int, Any] = {}  # tickets by id(work): holding the work would keep its tensors alive
        self.no_channel = Channel(ring, layout.SCRATCH - layout.ENTERED)  # for stamps of no group
        self.lanes: weakref.WeakSet[Lane] = weakref.WeakSet()
        self.feeds: dict[str, int] = {}
        self.groups: Any = None  # the torch hooks keep their list of groups here
        self.marks: Any = None  # and their device marks here
        self._free_lanes = list(range(layout.SHARED_LANE - 1, -1, -1))
        self._channels_used = 0
        self._retired_channels: deque[Channel] = deque()
        self._last_quarter: tuple[int, set[int]] = (0, set())
        if extension.IN_USE:
            shared = (self.posted, self.feeds, ring.status, self.end_quarter)
            ring.writer = extension.c.Writer(ring.bytes, layout.HISTORY_AT, ring.history, *shared)
            self.next_record = ring.writer.next_record

    def new_lane(self) -> Lane:
        words = self.ring.words
        with self.ring.lock:
            lane = Lane(self, self._free_lanes.pop() if self._free_lanes else layout.SHARED_LANE)
            self.lanes.add(lane)
            words[layout.LANES_USED] = max(words[layout.LANES_USED], lane.index + 1)
        lane.thread = (_thread_label(_thread_name()), threading.get_native_id())
        words[lane.at + layout.LANE_NAME], words[lane.at + layout.LANE_TID] = lane.thread
        if lane.index != layout.SHARED_LANE:
            weakref.finalize(lane, self._release_lane, lane.index, lane.at).atexit = False
        return lane

    def _release_lane(self, index: int, at: int) -> None:
        # A forked child drops the other threads' lanes before any fork handler has detached the ring.
        if os.getpid() != self.ring.pid:
            return
        words = self.ring.words
        self.ring.bytes[8 * at : 8 * (at + layout.LANE_WORDS)] = bytes(8 * layout.LANE_WORDS)
        for row in range(words[layout.CHANNELS_USED]):
            words[layout.CHANNELS_AT + row * layout.CHANNEL_WORDS + layout.USERS] &= ~(1 << index)
        if self.ring.writer is not None:
            self.ring.writer.forget()
        self._free_lanes.append(index)

    def new_channel(self, group: int, kind: int, peer: int, tag: int, ranks: tuple[int, ...]) -> Channel:
        words = self.ring.words
        with self.ring.lock:
            used = self._channels_used
            if used < layout.CHANNELS:
                at = layout.CHANNELS_AT + used * layout.CHANNEL_WORDS
                words[layout.CHANNELS_USED] = self._channels_used = used + 1
            elif self._retired_channels:
                at = self._retired_channels.popleft().at
            else:
                raise OverflowError(f"more than {layout.CHANNELS} channels are in use")
        for offset in range(layout.CHANNEL_WORDS):
            words[at + offset] = 0
        words[at + layout.CHANNEL_KIND] = kind
        words[at + layout.CHANNEL_PEER] = peer + 1
        words[at + layout.CHANNEL_TAG] = tag
        words[at + layout.CHANNEL_GROUP] = group
        return Channel(self.ring, at, group, peer, ranks)

    def retire(self, channels: list[Channel]) -> None:
        """Their counts stay readable until the rows are needed."""
        self._retired_channels.extend(channels)
        with self.ring.lock:
            for lane in list(self.lanes):
                lane.shapes.clear()
        if self.ring.writer is not None:
            self.ring.writer.forget()

    def feed(self, replica: str) -> int:
        with self.ring.lock:
            if replica not in self.feeds:
                if len(self.feeds) == layout.FEEDS:
                    raise OverflowError(f"more than {layout.FEEDS} replicas are reported")
                at = layout.FEEDS_AT + len(self.feeds) * layout.FEED_WORDS
                self.ring.words[at + layout.FEED_NAME] = _replica_name(replica) + 1
                self.feeds[replica] = at
                self.ring.words[layout.FEEDS_USED] = len(self.feeds)
            return self.feeds[replica]

    def write_rows_again(self) -> None:
        """After a truncation: names the lanes and the feeds again. Their counts and open waits are lost."""
        words = self.ring.words
        with self.ring.lock:
            for lane in list(self.lanes):
                words[lane.at + layout.LANE_NAME], words[lane.at + layout.LANE_TID] = lane.thread
                words[layout.LANES_USED] = max(words[layout.LANES_USED], lane.index + 1)
            for replica, at in self.feeds.items():
                words[at + layout.FEED_NAME] = _replica_name(replica) + 1
            words[layout.FEEDS_USED] = len(self.feeds)
            words[layout.CHANNELS_USED] = self._channels_used

    def end_quarter(self, position: int) -> None:
        """The chores that a stamp is spared, done after each quarter of the history."""
        for key in list(self.posted)[: -self.ring.history]:  # never waited for
            self.posted.pop(key, None)
        self._keep_busy_history(position)

    def _keep_busy_history(self, position: int) -> None:
        """Copies the history aside once work has ceased.

        Progress tells when, in a process that reports it. In others, it is when a kind of op ceases.
        """
        ring, width = self.ring, layout.RECORD_WORDS
        end = layout.HISTORY_AT + (position or ring.history) * width
        start = max(end - ring.quarter * width, layout.HISTORY_AT)
        progress = sum(ring.words[at + layout.PROGRESS] for at in list(self.feeds.values()))
        earlier_progress, earlier_activity = self._last_quarter
        if progress:
            activity = {0} if progress != earlier_progress else set()
        else:
            activity = self._kinds_of_op(start, end)
        self._last_quarter = (progress, activity)
        if not earlier_activity <= activity:
            live, size = 8 * layout.HISTORY_AT, 8 * width * ring.history
            ring.bytes.move(live + size, live, size)

    def _kinds_of_op(self, start: int, end: int) -> set[int]:
        """Of the records in these words of the history."""
        if self.ring.writer is not None:
            return self.ring.writer.kinds_of_op(start, end)
        return set(self.ring.words[start + layout.KIND_OF_OP : end : layout.RECORD_WORDS].tolist())
