"""Names process groups and their channels in the ring, the same way on every rank."""

import contextlib
import itertools
import json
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
from wedgewatch.recorder.torch_counts import TorchCounts

WORLD_NAME = "0"
RETIRED_KEPT = 32
PLAN_KEPT = 64
NAMES_KEPT = 4096
HOST_SIDE = "#gloo"  # ends the name of the part of a group that runs its ops on CPU tensors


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


@dataclass(eq=False)
class KnownGroup:
    serial: int
    ranks: tuple[int, ...]
    entry: dict[str, Any]  # what the ring's status says of it
    channels: dict[tuple[int, int, int], Channel] = field(default_factory=dict)
    group: "weakref.ref[Any] | None" = None
    # With a backend for each kind of tensor, as in "cpu:gloo,cuda:nccl", each numbers and orders its own ops.
    host_side: "KnownGroup | None" = None

    def __post_init__(self) -> None:
        self.counts = TorchCounts(self._torchs_number, self._stamped)

    @property
    def on_gloo(self) -> bool:
        return bool(self.entry["backend"] == "gloo")

    @property
    def on_nccl(self) -> bool:
        return "nccl" in self.entry["backend"]

    def _torchs_number(self) -> int | None:
        group = self.group() if self.group else None
        try:
            return None if group is None else int(group._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):  # not every backend counts
            return None

    def _stamped(self) -> int:
        # gloo's number counts sends and receives too.
        kinds = (layout.COLLECTIVE, layout.SEND, layout.RECV) if self.on_gloo else (layout.COLLECTIVE,)
        return sum(channel.entered for key, channel in list(self.channels.items()) if key[0] in kinds)


class Groups:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._serials = itertools.count(1)
        self._uses: dict[str, int] = {}
        self._worlds, self._world_was_made = 1, False
        self._retired: deque[KnownGroup] = deque()
        self.live: dict[int, KnownGroup] = {}  # by id(group)
        self.batches = weakref.WeakKeyDictionary[Any, list[Any]]()  # tickets, by work

    def announce(self, name: str, ranks: Iterable[int], label: str = "") -> KnownGroup:
        """Lists a group before it exists, so that readers see who has arrived to create it."""
        with self._tables.ring.lock:
            return self._list(self._unique(name), tuple(ranks), label)

    def _list(self, name: str, members: tuple[int, ...], label: str) -> KnownGroup:
        ring = self._tables.ring
        with ring.lock:
            entry = {
                "name": name,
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
        known.counts.offset = known.counts.torchs() or 0
        if known.on_nccl and any(device.type == "cpu" for device in getattr(group, "_device_types", ())):
            known.host_side = self._list(known.entry["name"] + HOST_SIDE, known.ranks, known.entry["label"])
            known.host_side.entry["backend"] = "gloo"
        self.live[id(group)] = known
        weakref.finalize(group, self._on_collected, id(group)).atexit = False
        self._tables.ring.publish()

    def _on_collected(self, key: int) -> None:
        if os.getpid() == self._tables.ring.pid:
            self.retire(self.live.pop(key))

    def retire(self, known: KnownGroup) -> None:
        self._tables.retire(list(known.channels.values()))
        self._retired.append(known)
        known.entry["destroyed"] = True  # published with the next change, such as the group that replaces it
        if known.host_side:
            self.retire(known.host_side)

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
            known.counts.offset -= earlier
            known.counts.numbers_transfers = False
            return known

    def adopt_existing(self) -> None:
        """Ranks may install at different points, so each starts from the count that torch has."""
        groups = list(c10d()._world.pg_names)
        counts = _collectives_in_flight_recorder() if groups else {}
        for group in groups:
            on_host = counts.get(group.group_name, 0)
            on_nccl = "nccl" in group._get_backend_name()
            known = self.adopt(group, group._get_sequence_number_for_group() if on_nccl else on_host)
            if known.host_side:
                known.host_side.entry["first_seq"] = on_host + 1
                stamp.count(
                    self._tables.ring, self.channel(known.host_side, layout.COLLECTIVE), on_host, on_host
                )
            # torch lists a group in its status from its first op on.
            known.counts.numbers_transfers = on_nccl and not nccl_status([known])

    def channel(self, known: KnownGroup, kind: int, peer: int = layout.NO_PEER, bucket: int = 0) -> Channel:
        """`peer` is a rank within the group."""
        with self._tables.ring.lock:
            key = (kind, peer, bucket)
            if key not in known.channels:
                whom = known.ranks[peer] if 0 <= peer < len(known.ranks) else layout.NO_PEER
                channel = self._tables.new_channel(known.serial, kind, whom, bucket, known.ranks)
                channel.any_source = kind == layout.RECV and peer == layout.NO_PEER
                known.channels[key] = channel
            return known.channels[key]

    def use(self, lane: Lane, group: Any, kind: int, peer: int, bucket: int, on_stream: bool) -> Channel:
        """The channel, with the lane's thread marked as one of its users."""
        known = self.adopt(group)
        channel = self.channel(known if on_stream else known.host_side or known, kind, peer, bucket)
        channel.on_device = not known.on_gloo
        lane.ring.words[channel.at + layout.USERS] |= 1 << lane.index
        return channel


def nccl_status(groups: Iterable[KnownGroup]) -> dict[KnownGroup, tuple[int, int]]:
    """torch's numbers of the last op enqueued and the last completed. It touches no CUDA event.

    The NCCL2 backend keeps no such status, and has no `uid` to look it up by.
    """
    torch, uids = sys.modules["torch"], {}
    for known in groups:
        if (group := known.group and known.group()) is not None:
            backend = group._get_backend(torch.device("cuda")) if hasattr(group, "_get_backend") else group
            uids[known] = getattr(getattr(backend, "wrapped_pg", backend), "uid", None)
    if not any(uid is not None for uid in uids.values()):
        return {}
    status = json.loads(torch._C._distributed_c10d._dump_nccl_trace_json(False, False)).get("pg_status", {})
    rows = {known: status.get(str(uid), {}) for known, uid in uids.items() if uid is not None}
    return {
        known: (int(row.get("last_enqueued_collective", -1)), int(row.get("last_completed_collective", -1)))
        for known, row in rows.items()
        if row
    }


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
