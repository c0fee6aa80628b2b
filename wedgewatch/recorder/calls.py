"""What a program tells wedgewatch: its work, its own blocking channels, and context."""

import json
import sys
import time
from collections.abc import Iterable
from contextlib import ContextDecorator
from typing import Any

from wedgewatch.recorder import layout, names, stamp, state
from wedgewatch.recorder.agreements import agree as agree
from wedgewatch.recorder.tables import Lane, Slot, Tables

NOTES_KEPT = 48
GRACES_KEPT = 32
Targets = Iterable[int | str] | int | str | None


def _feed(tables: Tables, replica: object) -> int:
    name = tables.ring.status["replica"] if replica is None else str(replica)
    return tables.feeds.get(name) or tables.feed(name)


def set_pending(n: int, replica: object = None, front_end: bool = False) -> None:
    try:
        tables = state.tables or state.open_tables()
        if tables is not None:
            stamp.set_pending(tables.ring, _feed(tables, replica), max(int(n), 0), front_end)
    except Exception as error:
        lose_clock("set_pending", error)


def progress(n: int = 1, replica: object = None) -> None:
    try:
        tables = state.tables or state.open_tables()
        # Reading a tensor would wait for its device, so it counts as one.
        amount = n if isinstance(n, int | float) or not hasattr(n, "is_cuda") else 1
        if tables is not None and amount > 0:
            stamp.add_progress(tables.ring, _feed(tables, replica), int(amount) or 1)
    except Exception as error:
        lose_clock("progress", error)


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
        try:
            lane = state.per_thread.lane or state.new_lane()
            if lane is not None and lane.free_slots:
                name, flags, on, any_of = self._arguments
                if flags == layout.WAITING and _in_event_loop():
                    flags |= layout.MAY_END_UNMET
                label = names.label(name, "key" if flags == layout.STORE else "label")
                whom = _targets(on, any_of)
                site = names.caller_site(2)
                slot = lane.free_slots.pop()
                ticket = stamp.enter(
                    lane, stamp.shape(lane, lane.tables.no_channel, label, site, flags, peer=whom), 0
                )
                self._open = (lane, slot, ticket)
                stamp.show(lane.ring, slot, ticket)
        except Exception as error:
            state.contain("waiting", error)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._open is not None:
            lane, slot, ticket = self._open
            self._open = None
            lane.ring.words[slot.since] = 0
            lane.free_slots.append(slot)
            (stamp.finish if error_type is None else stamp.fail)(lane.ring, ticket)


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


_target_ids: dict[tuple[Any, ...], int] = {}


def _targets(on: Targets, any_of: Targets) -> int:
    """The name id of whom a block waits for; its record holds that in place of a peer."""
    if on is None and any_of is None:
        return names.UNKNOWN
    key = (_as_tuple(on), _as_tuple(any_of))
    known = _target_ids.get(key)
    if known is None:
        plain = [[whom if isinstance(whom, str) else int(whom) for whom in side] for side in key]
        known = names.intern(json.dumps(plain), "label")
        if known:
            _target_ids[key] = known
    return known


def _as_tuple(targets: Targets) -> tuple[int | str, ...]:
    if targets is None:
        return ()
    return (targets,) if isinstance(targets, int | str) else tuple(targets)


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
                graces = [*tables.ring.status.get("graces", ()), self._entry]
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
