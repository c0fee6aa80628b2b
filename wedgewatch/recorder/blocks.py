"""Stamps a stretch of code as a wait or as a span of work. c/blocks.c has the twins of what runs often.

    with open_block("queue", layout.WAITING, (0,), None):
        ...

dynamo can trace a `Block` but not its twin from `open_block`, so a caller that may be compiled first asks
`state.tracing()`.
"""

import json
import sys
from collections.abc import Iterable
from contextlib import ContextDecorator

from wedgewatch.recorder import extension, layout, marks, names, stamp, state
from wedgewatch.recorder.tables import Lane, Shape, Slot

PART = "waiting"
Targets = Iterable[int | str] | int | str | None


class Opened:
    """An op in which its thread is, for as long as a `with` statement lasts."""

    __slots__ = ("_lane", "_nbytes", "_shape", "_slot", "_tag", "_ticket")

    def __init__(self, lane: Lane, shape: Shape, nbytes: int, tag: int = 0) -> None:
        """An op on a GPU gives its `tag`, which says whether it gets a device mark."""
        self._lane, self._shape, self._nbytes, self._tag = lane, shape, nbytes, tag
        self._slot: Slot | None = None
        self._ticket: stamp.Ticket | None = None

    def __enter__(self) -> None:
        lane = self._lane
        try:
            self._ticket = stamp.enter(lane, self._shape, self._nbytes)
            self._slot = lane.free_slot()
            if self._slot is not None:
                stamp.show(lane.ring, self._slot, self._ticket)
            if self._tag & layout.MARKED:
                marks.before(self._tag, self._ticket[0])
        except BaseException as error:
            self.__exit__(None)  # the `with` statement won't, if this is a signal handler's
            if not isinstance(error, Exception):
                raise
            state.contain(PART, error)

    def mark_end(self) -> None:
        """Enqueues a second device mark, for an op that has just been enqueued."""
        if self._tag & layout.MARKED and self._ticket is not None:
            marks.before(self._tag, self._ticket[0], after=True)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        ring, slot, ticket, self._ticket = self._lane.ring, self._slot, self._ticket, None
        if ticket is not None:
            if slot is not None:
                ring.words[slot.since] = 0
            (stamp.finish if error_type is None else stamp.fail)(ring, ticket)


class Block(ContextDecorator):
    """A block of the kind in `flags`. A wait is for all of `on`, or for one of `any_of`."""

    def __init__(self, name: object, flags: int, on: Targets = None, any_of: Targets = None) -> None:
        self._arguments = (name, flags, on, any_of)
        self._opened: Opened | None = None

    def _recreate_cm(self) -> "Block":
        return Block(*self._arguments)

    def __enter__(self) -> None:
        if state.tracing():
            return
        if self._opened is not None:  # it is entered twice
            self.__exit__(None)
        name, flags, on, any_of = self._arguments
        try:
            lane = state.per_thread.lane or state.new_lane()
            if lane is not None:
                if flags == layout.WAITING and _in_event_loop():
                    flags |= layout.MAY_END_UNMET
                self._opened = Opened(lane, _shape(lane, name, flags, on, any_of, names.caller_site(2)), 0)
                self._opened.__enter__()
        except BaseException as error:
            self.__exit__(None)  # the `with` statement won't, if this is a signal handler's
            if not isinstance(error, Exception):
                raise
            state.contain(PART, error)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._opened is not None:
            opened, self._opened = self._opened, None
            opened.__exit__(error_type)


def _in_event_loop() -> bool:
    """A coroutine that awaits leaves its thread free to serve others."""
    running_loop = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return running_loop is not None and running_loop() is not None


def _shape(lane: Lane, name: object, flags: int, on: Targets, any_of: Targets, site: int) -> Shape:
    whom = None if on is None and any_of is None else (_as_tuple(on), _as_tuple(any_of))
    key = (str(name), flags, whom, site)
    if known := lane.shapes.get(key):
        return known
    pool = "key" if flags == layout.STORE else "label"
    label = names.term(str(name)) if flags == layout.SYNC else names.label(name, pool)
    peer = name_targets(*whom) if whom else names.UNKNOWN
    return lane.remember(key, stamp.shape(lane, lane.tables.no_channel, label, site, flags, peer=peer))


def name_targets(on: Targets, any_of: Targets) -> int:
    """Returns the name id of whom a block waits for. Its record holds that in place of a peer."""
    plain = [[one if isinstance(one, str) else int(one) for one in _as_tuple(side)] for side in (on, any_of)]
    number = names.whole(json.dumps(plain))
    if number == names.UNKNOWN:
        state.switch_off("noting new peers of waits", "the program has named too many")
    return number


def _as_tuple(targets: Targets) -> tuple[int | str, ...]:
    if targets is None:
        return ()
    return (targets,) if isinstance(targets, (int, str)) else tuple(targets)


# The C code calls these by name. None makes it leave the call to the Python stamp.


def call_slot() -> int | None:
    lane = state.per_thread.lane or state.new_lane()
    return None if lane is None else lane.call_slot.at


def block_shape(name: str, flags: int, on: Targets, any_of: Targets, site: int) -> Shape | None:
    lane = state.per_thread.lane
    return None if lane is None else _shape(lane, name, flags, on, any_of, site)


def block_raised(ticket: stamp.Ticket) -> None:
    if state.tables is not None:
        stamp.fail(state.tables.ring, ticket)


raise_if_programs_own = state.raise_if_programs_own

open_block = extension.c.hook_block(Block, sys.modules[__name__]) if extension.IN_USE else Block
