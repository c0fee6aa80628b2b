"""What a program tells wedgewatch: its work, its own blocking channels, and context."""

import json
import sys
import time
from collections.abc import Iterable
from contextlib import ContextDecorator
from typing import Any

from wedgewatch.recorder import extension, layout, names, stamp, state
from wedgewatch.recorder.agreements import agree as agree
from wedgewatch.recorder.tables import Lane, Shape, Slot, Tables

NOTES_KEPT = 48
GRACES_KEPT = 32
GRACE_GAP = 1.0  # seconds
Targets = Iterable[int | str] | int | str | None
Whom = tuple[tuple[int | str, ...], tuple[int | str, ...]]  # all of these, or any of those


def _feed(tables: Tables, replica: object) -> int:
    name = tables.ring.status["replica"] if replica is None else str(replica)
    return tables.feeds.get(name) or tables.feed(name)


def _set_pending(n: int, replica: object = None, front_end: bool = False) -> None:
    try:
        tables = state.tables or state.open_tables()
        if tables is not None:
            stamp.set_pending(tables.ring, _feed(tables, replica), max(int(n), 0), front_end)
    except Exception as error:
        lose_clock("set_pending", error)


def _progress(n: int = 1, replica: object = None) -> None:
    try:
        tables = state.tables or state.open_tables()
        # Reading a tensor would wait for its device, so it counts as one.
        amount = n if isinstance(n, (int, float)) or not hasattr(n, "is_cuda") else 1
        if tables is not None and amount > 0:
            stamp.add_progress(tables.ring, _feed(tables, replica), int(amount) or 1)
    except Exception as error:
        lose_clock("progress", error)


set_pending = extension.c.hook_set_pending(_set_pending) if extension.IN_USE else _set_pending
progress = extension.c.hook_progress(_progress) if extension.IN_USE else _progress


def lose_clock(part: str, error: Exception) -> None:
    """Counts that are known to be wrong must not raise an alarm."""
    if part not in state.off:
        state.contain(part, error)
        with state.guarded("the status"):
            state.publish(clock_off=True)


class Block(ContextDecorator):
    """Stamps a stretch of the program's own code: a wait of some kind, or a span of work."""

    def __init__(self, name: object, kind: int, on: Targets = None, any_of: Targets = None) -> None:
        self._arguments = (name, kind, on, any_of)
        self._open: tuple[Lane, Slot, stamp.Ticket] | None = None

    def _recreate_cm(self) -> "Block":
        return Block(*self._arguments)

    def __enter__(self) -> None:
        if state.tracing():
            return
        lane = slot = None
        try:
            lane = state.per_thread.lane or state.new_lane()
            if lane is not None and lane.free_slots:
                name, flags, on, any_of = self._arguments
                if flags == layout.WAITING and _in_event_loop():
                    flags |= layout.MAY_END_UNMET
                whom = None if on is None and any_of is None else (_as_tuple(on), _as_tuple(any_of))
                key = (str(name), flags, whom, names.caller_site(2))
                shape = lane.shapes.get(key) or _block_shape(lane, *key)
                slot = lane.free_slots.pop()
                self._open = (lane, slot, stamp.begin(lane, slot, shape, 0))
        except BaseException as error:
            if lane is not None and slot is not None:  # `__exit__` won't run if this is a signal handler's
                self._open = None
                lane.ring.words[slot.since] = 0
                lane.free_slots.append(slot)
            if not isinstance(error, Exception):
                raise
            state.contain("waiting", error)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._open is not None:
            lane, slot, ticket = self._open
            self._open = None
            try:
                if error_type is None:
                    stamp.end(lane, slot, ticket)
                else:
                    stamp.fail(lane.ring, ticket)
            finally:
                lane.ring.words[slot.since] = 0
                lane.free_slots.append(slot)


def _block_shape(lane: Lane, name: str, flags: int, whom: Whom | None, site: int) -> Shape:
    label = names.label(name, "key" if flags == layout.STORE else "label")
    peer = _targets(*whom) if whom else names.UNKNOWN
    shape = stamp.shape(lane, lane.tables.no_channel, label, site, flags, peer=peer)
    return lane.remember((name, flags, whom, site), shape)


def waiting(name: object, on: Targets, any_of: Targets, timeout: float | None, idle: bool) -> Block:
    if idle:
        return Block(name, layout.IDLE)
    return Block(
        name, layout.WAITING if timeout is None else layout.WAITING | layout.MAY_END_UNMET, on, any_of
    )


def _in_event_loop() -> bool:
    """A coroutine that awaits leaves its thread free to serve others."""
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and asyncio._get_running_loop() is not None


def _targets(on: Targets, any_of: Targets) -> int:
    """The name id of whom a block waits for; its record holds that in place of a peer."""
    plain = [[one if isinstance(one, str) else int(one) for one in _as_tuple(side)] for side in (on, any_of)]
    return names.intern(json.dumps(plain), "label")


def _as_tuple(targets: Targets) -> tuple[int | str, ...]:
    if targets is None:
        return ()
    return (targets,) if isinstance(targets, (int, str)) else tuple(targets)


class Grace(ContextDecorator):
    def __init__(self, name: object, seconds: float) -> None:
        self._arguments = (name, seconds)
        self._entry: dict[str, Any] | None = None

    def _recreate_cm(self) -> "Grace":
        return Grace(*self._arguments)

    def __enter__(self) -> None:
        if state.tracing():
            return
        try:
            tables = state.open_tables()
            if tables is None:
                return
            name, seconds = self._arguments
            now = time.monotonic()
            self._entry = {"name": str(name)[:100], "start": now, "end": now + min(float(seconds), 1e9)}
            with tables.ring.lock:
                graces = _joined(tables.ring.status.get("graces", []), self._entry)
                # The latest to end are kept, which includes all that still last.
                tables.ring.publish(graces=sorted(graces, key=lambda grace: grace["end"])[-GRACES_KEPT:])
        except Exception as error:
            lose_clock("grace", error)

    def __exit__(self, *_: object) -> None:
        if self._entry is not None:
            self._entry["end"] = min(self._entry["end"], time.monotonic())
            self._entry = None
            with state.guarded("grace"):
                state.publish()


def _joined(graces: list[dict[str, Any]], new: dict[str, Any]) -> list[dict[str, Any]]:
    """A grace continues one of its name that has just ended: a request may compile hundreds of kernels."""
    for old in graces:
        if old["name"] == new["name"] and 0 <= new["start"] - old["end"] < GRACE_GAP:
            new["start"] = old["start"]
            return [*(grace for grace in graces if grace is not old), new]
    return [*graces, new]


def note(name: object, value: object) -> None:
    with state.guarded("note"):
        tables = state.open_tables()
        if tables is None:
            return
        key = str(name)[:100]
        text = "<a device tensor>" if getattr(value, "is_cuda", False) else str(value)[:200]
        with tables.ring.lock:
            notes = tables.ring.status.get("notes", [])
            latest = {entry["name"]: entry for entry in notes}
            if key in latest and latest[key]["value"] == text:
                return
            if len(notes) >= NOTES_KEPT:  # a current value outlasts any old one
                notes.remove(next((old for old in notes if latest[old["name"]] is not old), notes[0]))
            tables.ring.publish(notes=[*notes, {"name": key, "value": text, "at": time.monotonic()}])
