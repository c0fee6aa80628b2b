"""Hands out the ring's rows: a lane per thread, a channel per kind of traffic, a feed per replica."""

import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from wedgewatch.recorder import layout, names
from wedgewatch.recorder.ring import Ring


@dataclass(slots=True)
class Channel:
    """`at` is the index of its first word. `peer` is a global rank."""

    at: int
    group: int
    peer: int
    ranks: tuple[int, ...]  # global ranks, by rank in the group
    on_device: bool  # its backend only enqueues the ops on device tensors
    any_source: bool


class Lane:
    """One thread's open waits. It is given back when the thread ends."""

    __slots__ = ("__weakref__", "at", "call_slot", "channels", "free_slots", "index", "ring", "tables")

    def __init__(self, tables: "Tables", index: int) -> None:
        self.tables = tables
        self.ring = tables.ring
        self.index = index
        self.at = layout.LANES_AT + index * layout.LANE_WORDS
        self.call_slot = self.slot(layout.CALL_SLOT)
        self.free_slots = [self.slot(n) for n in range(layout.SLOTS - 1, layout.POLL_SLOT, -1)]
        self.channels: dict[Hashable, Channel] = {}  # this thread's cache

    def slot(self, number: int) -> int:
        return self.at + layout.LANE_HEADER_WORDS + number * layout.RECORD_WORDS


class Tables:
    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.next_record = itertools.count(1).__next__
        self.next_agreement = itertools.count(1).__next__
        self.next_sparse_agreement = itertools.count(1).__next__
        self.posted: dict[Any, Any] = {}  # weak references to works that await their `wait()`
        self.lanes: weakref.WeakSet[Lane] = weakref.WeakSet()
        self.feeds: dict[str, int] = {}
        self.groups: Any = None  # the torch hooks keep their list of groups here
        self._free_lanes = list(range(layout.SHARED_LANE - 1, -1, -1))
        self._retired_channels: deque[Channel] = deque()
        self._last_quarter: tuple[int, set[int]] = (0, set())

    def new_lane(self) -> Lane:
        words = self.ring.words
        with self.ring.lock:
            lane = Lane(self, self._free_lanes.pop() if self._free_lanes else layout.SHARED_LANE)
            self.lanes.add(lane)
            words[layout.LANES_USED] = max(words[layout.LANES_USED], lane.index + 1)
        words[lane.at + layout.LANE_NAME] = names.label(threading.current_thread().name, "key")
        words[lane.at + layout.LANE_TID] = threading.get_native_id()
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
        self._free_lanes.append(index)

    def new_channel_row(self, group: int, kind: int, peer: int, tag: int) -> int:
        words = self.ring.words
        with self.ring.lock:
            used = words[layout.CHANNELS_USED]
            if used < layout.CHANNELS:
                at = layout.CHANNELS_AT + used * layout.CHANNEL_WORDS
                words[layout.CHANNELS_USED] = used + 1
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
        return at

    def retire(self, channels: list[Channel]) -> None:
        """Their counts stay readable until the rows are needed."""
        self._retired_channels.extend(channels)
        with self.ring.lock:
            for lane in list(self.lanes):
                lane.channels.clear()

    def feed(self, replica: str) -> int:
        with self.ring.lock:
            if replica not in self.feeds:
                if len(self.feeds) == layout.FEEDS:
                    raise OverflowError(f"more than {layout.FEEDS} replicas are reported")
                at = layout.FEEDS_AT + len(self.feeds) * layout.FEED_WORDS
                self.ring.words[at + layout.FEED_NAME] = names.label(replica, "site") + 1
                self.feeds[replica] = at
                self.ring.words[layout.FEEDS_USED] = len(self.feeds)
            return self.feeds[replica]

    def keep_busy_history(self, position: int) -> None:
        """Runs after each quarter of the history, and copies all of it aside once work has ceased.

        Progress tells when, in a process that reports it. In others, it is when a kind of op ceases.
        """
        ring, width = self.ring, layout.RECORD_WORDS
        end = layout.HISTORY_AT + (position or ring.history) * width
        start = max(end - ring.history // 4 * width, layout.HISTORY_AT)
        progress = sum(ring.words[at + layout.PROGRESS] for at in list(self.feeds.values()))
        earlier_progress, earlier_activity = self._last_quarter
        if progress:
            activity = {0} if progress != earlier_progress else set()
        else:
            activity = set(ring.words[start + 1 : end : width])  # the word with op, site and dtype
        self._last_quarter = (progress, activity)
        if not earlier_activity <= activity:
            live, size = 8 * layout.HISTORY_AT, 8 * width * ring.history
            ring.bytes.move(live + size, live, size)
