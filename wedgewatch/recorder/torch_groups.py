"""Names process groups and their channels in the ring, the same way on every rank."""

import contextlib
import itertools
import os
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from wedgewatch.recorder import layout, stamp
from wedgewatch.recorder.tables import Channel, Lane, Tables

WORLD_NAME = "0"
RETIRED_KEPT = 32
PLAN_KEPT = 64
NAMES_KEPT = 4096


def c10d() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]


def members_of(group: Any) -> list[int] | None:
    """Global ranks, given a group or the ranks themselves; empty for all, and None for a non-member."""
    if group is None:
        return []
    if isinstance(group, Iterable):
        return sorted(map(int, group))
    return None if isinstance(group, int) else sorted(_global_ranks(group)) or None


def _global_ranks(group: Any) -> tuple[int, ...]:
    """Empty for a group outside the default world, whose ranks mean nothing in ours."""
    world = c10d()._world
    ranks = world.pg_group_ranks.get(group)
    if not ranks or world.default_pg is None or ranks.get(world.default_pg.rank()) != group.rank():
        return ()
    return tuple(sorted(ranks, key=ranks.get)) if len(ranks) <= world.default_pg.size() else ()


@dataclass
class KnownGroup:
    serial: int
    ranks: tuple[int, ...]
    entry: dict[str, Any]  # what the ring's status says of it
    channels: dict[tuple[int, int, int], Channel] = field(default_factory=dict)
    group: "weakref.ref[Any] | None" = None
    native_offset: int = 0  # steps of its own sequence number that stand for no collective since

    @property
    def on_gloo(self) -> bool:
        return bool(self.entry["backend"] == "gloo")

    def native_seq(self) -> int | None:
        group = self.group() if self.group else None
        try:
            return None if group is None else int(group._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):  # not every backend counts
            return None


class Groups:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._serials = itertools.count(1)
        self._uses: dict[str, int] = {}
        self._worlds, self._world_was_made = 1, False
        self._retired: deque[KnownGroup] = deque()
        self.live: dict[int, KnownGroup] = {}  # by id(group)

    def announce(self, name: str, ranks: Iterable[int], label: str = "") -> KnownGroup:
        """Lists a group before it exists, so that readers see who has arrived to create it."""
        ring, members = self._tables.ring, tuple(ranks)
        with ring.lock:
            entry = {
                "name": self._unique(name),
                "members": layout.as_runs(members),
                "label": "" if label in ("undefined", "None") else label[:60],
                "backend": "",
            }
            known = KnownGroup(next(self._serials), members, entry)
            listed = ring.status.setdefault("groups", {})
            listed[known.serial] = entry
            while len(self._retired) > RETIRED_KEPT:
                listed.pop(self._retired.popleft().serial, None)
            ring.publish()
            return known

    def _unique(self, name: str) -> str:
        """torch starts its numbering again in each world, and reuses the hashed name of a destroyed group."""
        if name.isdecimal():
            if name == WORLD_NAME and self._world_was_made:
                self._worlds, self._world_was_made = self._worlds + 1, False
            uses = self._worlds
        else:
            uses = self._uses[name] = self._uses.pop(name, 0) + 1
            if len(self._uses) > NAMES_KEPT:
                del self._uses[next(iter(self._uses))]
        return name if uses == 1 else f"{name}#{uses}"

    def plan(self, name: str, ranks: Iterable[int]) -> None:
        ring = self._tables.ring
        with ring.lock:
            step = {"name": name, "members": layout.as_runs(sorted(ranks))}
            ring.publish(plan=[*ring.status.get("plan", ())[1 - PLAN_KEPT :], step])

    def bind(self, known: KnownGroup, group: Any) -> None:
        with contextlib.suppress(AttributeError, RuntimeError):  # not every backend has a name
            known.entry["backend"] = group._get_backend_name()
        self._world_was_made |= known.entry["name"].partition("#")[0] == WORLD_NAME
        known.group = weakref.ref(group)
        known.native_offset = known.native_seq() or 0
        self.live[id(group)] = known
        weakref.finalize(group, self._on_collected, id(group)).atexit = False
        self._tables.ring.publish()

    def _on_collected(self, key: int) -> None:
        if os.getpid() == self._tables.ring.pid:
            self.retire(self.live.pop(key))

    def retire(self, known: KnownGroup) -> None:
        self._tables.retire(list(known.channels.values()))
        self._retired.append(known)

    def adopt(self, group: Any, earlier: int = 0) -> KnownGroup:
        """Takes on a group that was made out of our sight and has run `earlier` collectives."""
        with self._tables.ring.lock:
            if id(group) in self.live:
                return self.live[id(group)]
            ranks = _global_ranks(group)
            if ranks:
                known = self.announce(group.group_name, ranks, str(group.group_desc))
            else:
                known = self.announce("foreign", ())
            known.entry["first_seq"] = earlier + 1
            self.bind(known, group)
            stamp.count(self._tables.ring, self.channel(known, layout.COLLECTIVE), earlier, earlier)
            known.native_offset -= earlier
            return known

    def adopt_existing(self) -> None:
        """Ranks may install at different points, so each starts from the count that torch has."""
        groups = list(c10d()._world.pg_names)
        counts = _collectives_in_flight_recorder() if groups else {}
        for group in groups:
            on_nccl = group._get_backend_name() == "nccl"
            earlier = group._get_sequence_number_for_group() if on_nccl else counts.get(group.group_name, 0)
            self.adopt(group, earlier)

    def channel(self, known: KnownGroup, kind: int, peer: int = layout.NO_PEER, bucket: int = 0) -> Channel:
        """`peer` is a rank within the group."""
        with self._tables.ring.lock:
            key = (kind, peer, bucket)
            if key not in known.channels:
                whom = known.ranks[peer] if 0 <= peer < len(known.ranks) else layout.NO_PEER
                channel = self._tables.new_channel(known.serial, kind, whom, bucket, known.ranks)
                channel.on_device = not known.on_gloo
                channel.any_source = kind == layout.RECV and peer == layout.NO_PEER
                known.channels[key] = channel
            return known.channels[key]

    def use(self, lane: Lane, group: Any, kind: int, peer: int, bucket: int) -> Channel:
        """The channel, with the lane's thread marked as one of its users."""
        channel = self.channel(self.adopt(group), kind, peer, bucket)
        lane.ring.words[channel.at + layout.USERS] |= 1 << lane.index
        return channel


def gloo_flight_recorder() -> list[dict[str, Any]]:
    """Its entries, oldest first. NCCL's are left alone: dumping them queries CUDA events."""
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, "_dump_fr_trace", None)
    # Without stack traces, whose first use imports sympy for seconds. The pickle is this process's own.
    return pickle.loads(dump(True, False, False)).get("entries", []) if dump else []


def _collectives_in_flight_recorder() -> dict[str, int]:
    # gloo's own sequence number won't do here, as it counts sends and receives too.
    return {entry["process_group"][0]: entry["collective_seq_id"] for entry in gloo_flight_recorder()}


def groups_of(tables: Tables) -> Groups:
    with tables.ring.lock:
        if tables.groups is None:
            tables.groups = Groups(tables)
        groups: Groups = tables.groups
        return groups
