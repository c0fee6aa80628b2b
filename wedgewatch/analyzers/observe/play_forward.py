"""Plays a job's GPUs forward where torch gives no count of the ops that they have completed.

An op is taken to have finished if it could, with all that its peers have enqueued. Device marks set limits to
that: no op finishes until every stream that it needs has got to it.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, compress, count, repeat

from wedgewatch.analyzers.job import history
from wedgewatch.analyzers.job.history import Signature, signature
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.streams import Stream, Streams
from wedgewatch.evidence.columns import packed
from wedgewatch.evidence.history import UNKNOWN_OP
from wedgewatch.evidence.table import column, select


def play_forward(streams: Streams) -> Streams:
    """Moves each stream to its oldest op that can't have finished."""
    if not streams.has_marks:
        _PlayInOrder(streams).run()
    _Play(streams).run()
    return streams


@dataclass
class _Meeting:
    """The ops with one number on all sides of a group or a channel."""

    sides: list[Stream]
    missing: int  # how many of them have not started it
    all_enqueued: bool
    unfinished: bool  # by the count of some side
    signatures: set[Signature] = field(default_factory=set)


class _Play:
    """Takes one op at a time, and lets it start as soon as nothing surely holds it up."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._meetings: dict[tuple[object, int], _Meeting] = {}
        self._may_go_on = deque(streams.of)

    def run(self) -> None:
        while self._may_go_on:
            own = self._streams.of[self._may_go_on.popleft()].values()
            while sum(map(self._advance, own)):
                pass

    def _advance(self, stream: Stream) -> bool:
        """Takes a stream past the ops that can have finished. Returns whether there were any."""
        first = stream.next
        while stream.busy and not stream.is_ahead:
            if not stream.started and self._streams.holders(stream, assumed=False):
                break
            meeting, marked = self._meeting(stream), self._streams.marked(stream)
            if not stream.started:
                stream.started, meeting.missing = True, meeting.missing - 1
                if stream.op.name != UNKNOWN_OP and stream.op.kind == "collective":
                    meeting.signatures.add(signature(stream.op))
                if not meeting.missing:
                    self._may_go_on.extend(side.process for side in meeting.sides)
            # A send that torch may have counted as unfinished is, if no host has anything left to enqueue.
            alone = stream.may_finish_alone and not (stream.in_doubt and self._all_is_enqueued)
            alone &= not marked.some_ahead  # it may as well be what holds its own stream up
            met = meeting.all_enqueued and (
                alone or not (meeting.missing or (stream.in_doubt and meeting.unfinished))
            )
            if stream.counted or not met or len(meeting.signatures) > 1 or stream.op.state == "failed":
                break
            stream.doubted |= marked.unsure not in ((), (stream.process,))
            stream.next, stream.started = stream.next + 1, False
        return stream.next > first

    def _meeting(self, stream: Stream) -> _Meeting:
        key = self._streams.meeting_of(stream)
        if key not in self._meetings:
            sides, seq = self._streams.sides(stream), stream.next
            missing = sum(side.next <= seq for side in sides)
            unfinished = any(side.next == seq and side.busy and side.counted for side in sides)
            all_enqueued = seq <= self._streams.enqueued_by_all(stream)
            self._meetings[key] = _Meeting(sides, missing, all_enqueued, unfinished)
        return self._meetings[key]

    @cached_property
    def _all_is_enqueued(self) -> bool:
        return all(stream.enqueued <= self._streams.enqueued_by_all(stream) for stream in self._streams)


class _PlayInOrder:
    """Takes the streams past the ops that finish even if each process runs them one by one, as posted.

    `_Play` would pass these ops too, but at a hundred times the cost, and a large job has millions. Here a
    meeting is only an index into a list.
    """

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._missing: list[int] = []  # for each meeting, the sides that have not come to it
        self._meetings: dict[Stream, range] = {}  # of a stream's next ops, as far as all have enqueued them
        for stream in streams:
            if stream.busy and stream.is_uncounted and stream not in self._meetings:
                self._add_meetings(stream)

    def _add_meetings(self, stream: Stream) -> None:
        sides = self._streams.sides(stream)
        starts = [side.next for side in sides]
        seqs = range(min(starts), self._streams.enqueued_by_all(stream) + 1)
        mismatched = stream.view.mismatched if stream.queue.kind == "collective" else ()
        seqs = range(seqs.start, min(filter(seqs.__contains__, mismatched), default=seqs.stop))
        meetings = range(len(self._missing), len(self._missing) + len(seqs))
        self._missing += accumulate(map(Counter(starts).get, seqs, repeat(0)))
        self._meetings |= {side: meetings[side.next - seqs.start :] for side in sides}

    def run(self) -> None:
        missing, waiting = self._missing, defaultdict[int, list[Iterator[int]]](list)
        may_go_on = [iter(self._program(process)) for process in self._streams.of] if missing else []
        while may_go_on:
            for step in (program := may_go_on.pop()):
                meeting = step if step >= 0 else ~step
                missing[meeting] = left = missing[meeting] - 1
                if not left:
                    may_go_on += waiting.pop(meeting, ())
                elif step >= 0:
                    waiting[meeting].append(program)
                    break
        for stream, meetings in self._meetings.items():
            stream.next += next(compress(count(), missing[meetings.start : meetings.stop]), len(meetings))

    def _program(self, process: ProcessView) -> Sequence[int]:
        """Its meetings in the order of posting, up to the first op that needs a closer look.

        A send that is buffered doesn't wait, and stands as `~meeting`.
        """
        steps: list[int] = []
        times: list[float] = []
        places: list[int] = []
        until = math.inf
        for stream in (stream for stream in self._streams.of[process].values() if stream.busy):
            seqs = range(stream.next, stream.enqueued + 1)
            ops = history.unbroken(stream.ops, seqs)
            posted = list(column(ops, "posted"))
            if len(ops) < len(seqs) or posted != sorted(posted):
                return ()
            plain = stream.is_uncounted and not select(ops, lambda op: op.state == "failed")
            own = self._meetings.get(stream, range(0)) if plain else range(0)
            buffered = stream.queue.kind == "send" and stream.view.backend.buffers_sends
            steps += range(~own.start, ~own.stop, -1) if buffered else own
            times += posted[: len(own)]
            places += column(ops[: len(own)], "place")
            until = min([until, *posted[len(own) :]])
        order = sorted(range(len(steps)), key=places.__getitem__) if any(places) else list(range(len(steps)))
        order.sort(key=times.__getitem__)
        return packed([steps[at] for at in order[: bisect_left(order, until, key=times.__getitem__)]], "q")
