"""Notes the ops that go into a CUDA graph while it is captured, and the order in which they will run."""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from wedgewatch.recorder import layout, marks, names, stamp
from wedgewatch.recorder.tables import Channel, Shape


class CapturedOp(NamedTuple):
    """The first five are `layout.REPLAYED`'s columns. Names are ids, and 0 for an op from C++."""

    name: int = names.UNKNOWN
    dtype: int = names.UNKNOWN
    root: int = layout.NO_PEER
    uneven: bool = True
    nbytes: int = 0
    digest: int = 0  # what it adds to its channel's


@dataclass
class Place:
    """Where an op stands in its graph."""

    number: int  # among all the graph's ops, from 1
    site: int
    branch: int  # the capture's own number for the stream on which it was posted
    batched: bool
    joined: int = 0  # on that stream, the ops from this number on run after it; 0 until it is waited for


class Capture:
    """It belongs to no thread, since autograd's threads add to it."""

    def __init__(self, has_marks: bool) -> None:
        self.has_marks = has_marks
        self.ops: dict[Channel, list[CapturedOp]] = {}
        self.places: dict[Channel, list[Place]] = {}
        self.unmarked: set[Channel] = set()  # some mark of theirs could not be made
        self._numbers, self._last = itertools.count(1), 0
        self._branches: dict[int, int] = {}
        self._batch: list[Place] = []
        # A work that was kept alive would keep its tensors in the graph's pool.
        self._posted: weakref.WeakKeyDictionary[Any, list[Place]] = weakref.WeakKeyDictionary()

    def add(self, shape: Shape, nbytes: int, batched: bool = False) -> Place:
        """Call it before the op is posted."""
        channel, middle, salt, even = shape
        name, site, dtype, _, _, _, root, _ = stamp.MIDDLE.unpack(middle)
        ops = self.ops.setdefault(channel, [])
        ops.append(CapturedOp(name, dtype, root, not even, nbytes, salt + even * nbytes))
        self._last = next(self._numbers)
        place = Place(self._last, site, self._branch(), batched)
        self.places.setdefault(channel, []).append(place)
        if self.has_marks and not marks.capture(channel, len(ops)):
            self.unmarked.add(channel)
        return place

    def take_back(self, shape: Shape) -> None:
        """For an op whose call has raised."""
        del self.ops[shape[0]][-1], self.places[shape[0]][-1]

    def posted(self, place: Place, work: Any = None) -> None:
        """An op with no work is on its stream itself."""
        if place.batched:
            self._batch.append(place)
        else:
            self._launched([place], work)

    def end_batch(self, work: Any) -> None:
        places, self._batch = self._batch, []
        self._launched(places, work)

    def waited(self, work: Any) -> None:
        self._join(self._posted.pop(work, []))

    def _launched(self, places: list[Place], work: Any) -> None:
        if work is None:
            self._join(places)
        else:
            self._posted[work] = places

    def _join(self, places: list[Place]) -> None:
        """A wait holds up the stream that is current then. If that is another, the op's own runs on."""
        for place in places:
            if place.branch == self._branch():
                place.joined = self._last + 1

    def _branch(self) -> int:
        _, handle = marks.current_place()
        return self._branches.setdefault(handle, len(self._branches))


current: Capture | None = None  # the ops of a capture that we didn't see begin are never counted
