"""Stamps the waits in which ranks meet: `init_process_group`, `new_group` and the store."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from wedgewatch.recorder import identity, layout, marks, names, stamp, state
from wedgewatch.recorder.blocks import Block, Opened
from wedgewatch.recorder.patches import Function
from wedgewatch.recorder.tables import Lane
from wedgewatch.recorder.torch_groups import WORLD_NAME, KnownGroup, c10d, groups_of

PART = "stamping group creation"


class _Meeting:
    """An open wait for the other members of a group to come and create it too."""

    def __init__(self, lane: Lane, known: KnownGroup, op: str) -> None:
        self.lane, self.known = lane, known
        self.groups = groups_of(lane.tables)
        channel = self.groups.channel(known, layout.SETUP)
        site = names.caller_site(2)
        self._opened = Opened(lane, stamp.shape(lane, channel, names.term(op), site, layout.SETUP), 0)
        self._opened.__enter__()

    def close(self, failed: bool) -> None:
        self._opened.__exit__(Exception if failed else None)
        if failed:
            self.groups.retire(self.known)


_announced_world: KnownGroup | None = None  # from the rendezvous, until its group is created


def join_world(world: str, rank: int, size: int) -> None:
    state.publish(rank=rank, **identity.in_world(world, size), **identity.from_ray())


def noting_departure(original: Function) -> Function:
    """The peers of a rank that leaves early fail at once, and a launcher may end it before its next beat."""

    def update_default_group(pg: Any) -> Any:
        with state.guarded(PART):
            if state.tables is not None:
                state.publish(left=pg is None)
        return original(pg)

    return update_default_group


def world_of_store(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "path"):
        return identity.file_world(store.path)
    return identity.tcp_world(store.host, store.port) if hasattr(store, "port") else ""


def stamped_rendezvous(original: Function) -> Function:
    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Iterator[Any]:
        steps = original(url, rank, world_size, **kwargs)
        meeting = None
        with state.guarded(PART):
            meeting = _begin_rendezvous(url, rank, world_size)
        return steps if meeting is None else _first_step_within(meeting, steps)

    return rendezvous


def _begin_rendezvous(url: str, rank: int, size: int) -> _Meeting | None:
    lane = state.per_thread.lane or state.new_lane()
    if lane is None or c10d()._world.default_pg is not None:
        return None
    launched = identity.from_launcher()
    rank = rank if rank >= 0 else launched.get("expected_rank", -1)
    size = size if size > 0 else launched.get("world_size", -1)
    if rank < 0 or size < 0:
        return None
    join_world(identity.world_at(url), rank, size)
    return _Meeting(lane, groups_of(lane.tables).announce(WORLD_NAME, range(size)), "init_process_group")


def _first_step_within(meeting: _Meeting, steps: Iterator[Any]) -> Iterator[Any]:
    global _announced_world
    try:
        first = next(steps)
    except BaseException:
        meeting.close(failed=True)
        raise
    meeting.close(failed=False)
    _announced_world = meeting.known
    yield first
    yield from steps


def stamped_group_helper(original: Function) -> Function:
    """Both `init_process_group` and `new_group` end in this helper, however they were imported."""
    signature = inspect.signature(original)

    def new_process_group_helper(*args: Any, **kwargs: Any) -> Any:
        meeting = None
        with state.guarded(PART):
            meeting = _begin_group(signature.bind(*args, **kwargs).arguments)
        if meeting is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException:
            meeting.close(failed=True)
            raise
        meeting.close(failed=False)
        with state.guarded(PART):
            meeting.groups.bind(meeting.known, result[0])
        return result

    return new_process_group_helper


def _begin_group(arguments: dict[str, Any]) -> _Meeting | None:
    global _announced_world
    lane = state.per_thread.lane or state.new_lane()
    if lane is None:
        return None
    groups, name = groups_of(lane.tables), str(arguments["group_name"])
    if arguments.get("backend") != "gloo":
        with state.guarded(marks.PART):
            marks.prepare()
    world = c10d()._world.default_pg
    if world is None:
        known, _announced_world = _announced_world, None
        size = arguments["group_size"]
        if size < 0:  # MPI learns it later
            return None
        if known is None:
            join_world(world_of_store(arguments["store"]), arguments["group_rank"], size)
            known = groups.announce(name, range(size))
        lane.ring.publish(plan=[])
        return _Meeting(lane, known, "init_process_group")
    ranks = arguments["global_ranks_in_group"]
    if not ranks:  # a second world, made with torch's internals
        return None
    if name.isdecimal():  # a hashed name means that only the members take part
        groups.plan(name, ranks)
    if world.rank() not in ranks:
        return None
    return _Meeting(lane, groups.announce(name, ranks, str(arguments.get("group_desc"))), "new_group")


def stamped_store_call(method: str, original: Function) -> Function:
    def store_call(store: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A launcher talks to the store too, and needs no ring for that.
        if state.tracing() or state.tables is None:
            return original(store, *args, **kwargs)
        key = args[0] if args and isinstance(args[0], str | list) else ""
        with Block(f"store.{method} {re.sub('[0-9]+', '#', str(key)[:80])}".strip(), layout.STORE):
            return original(store, *args, **kwargs)

    return store_call
