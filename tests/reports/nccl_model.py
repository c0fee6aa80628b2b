"""A model of an NCCL job that writes constructed flight-recorder dumps, for want of a GPU.

Hosts enqueue until a sync. A device runs its ops in order, but doesn't wait for an asynchronous one.
"""

import json
import os
import pickle
import random
from collections import Counter
from dataclasses import dataclass, field

START_NS = 1_700_000_000 * 10**9
SYNC = "sync"


@dataclass
class Call:
    group: str
    name: str = "all_reduce"
    size: int = 1024
    messages: tuple = ()  # (kind, global peer); more than one, or `batched`, makes a batch
    batched: bool = False
    blocks: bool = True


def message(group, kind, peer, **options):
    return Call(group, messages=((kind, peer),), **options)


@dataclass
class Model:
    groups: dict  # name: (description, members)
    programs: dict  # rank: [Call or SYNC]
    host_stops: dict = field(default_factory=dict)  # rank: the index of the first call that it never makes
    device_stops: dict = field(default_factory=dict)  # rank: the index of the first call that never starts
    timing: bool = False

    def __post_init__(self):
        self.enqueued = dict.fromkeys(self.programs, 0)
        self.begun = {rank: set() for rank in self.programs}
        self.done = {rank: set() for rank in self.programs}
        self.open = {rank: [] for rank in self.programs}
        self.meetings = {rank: self._meetings(rank) for rank in self.programs}
        self.arrived = Counter()

    def _meetings(self, rank):
        counts, found = Counter(), {}
        for index, call in enumerate(self.programs[rank]):
            if call != SYNC:
                ends = [(rank, peer) if kind == "send" else (peer, rank) for kind, peer in call.messages]
                lanes = [(call.group, pair) for pair in ends] or [(call.group, self.groups[call.group][1])]
                counts.update(lanes)
                found[index] = [(lane, counts[lane]) for lane in lanes]
        return found

    def advance(self, rank):
        program, unfinished, moved = self.programs[rank], self.open[rank], False
        while (index := self.enqueued[rank]) < min(len(program), self.host_stops.get(rank, len(program))):
            if program[index] == SYNC and any(program[each].blocks for each in unfinished):
                break
            unfinished += [] if program[index] == SYNC else [index]
            self.enqueued[rank], moved = index + 1, True
        for index in list(unfinished):
            if index >= self.device_stops.get(rank, len(program)):
                break
            meetings = self.meetings[rank][index]
            if index not in self.begun[rank]:
                self.begun[rank].add(index)
                self.arrived.update(meetings)
                moved = True
            if all(self.arrived[lane, seq] == len(lane[1]) for lane, seq in meetings):
                self.done[rank].add(index)
                unfinished.remove(index)
                moved = True
            elif program[index].blocks:
                break
        return moved

    def run(self, rounds=10**6):
        for _ in range(rounds):
            if not sum(map(self.advance, self.programs)):
                break
        return self

    def dump(self, rank, only_active=False, keep=2000, blind_from=None):
        """From the call `blind_from` on, it can't read its events, as after a CUDA error."""
        own = [name for name, (_, members) in self.groups.items() if rank in members]
        entries, status, collectives, messages = [], {}, Counter(), Counter()
        for index, call in enumerate(self.programs[rank][: self.enqueued[rank]]):
            if call == SYNC:
                continue
            label, members = self.groups[call.group]
            (messages if call.messages else collectives)[call.group] += 1
            done = index in self.done[rank] and (blind_from is None or index < blind_from)
            started = self.timing and index in self.begun[rank]
            state = "completed" if done else "started" if started else "scheduled"
            names = [
                f"{kind} {members.index(rank)}{'->' if kind == 'send' else '<-'}{members.index(peer)}"
                for kind, peer in call.messages
            ]
            rows = [(name, state) for name in names or [call.name]]
            if call.batched or len(names) > 1:
                rows = [*((name, "scheduled") for name in names), ("coalesced", state)]
            for name, state in rows:
                created = START_NS + index * 10**6
                entries.append(
                    {
                        "frames": [
                            {"name": "all_reduce", "filename": "/lib/torch/distributed/c10d.py", "line": 9},
                            {"name": "step", "filename": "/app/train.py", "line": 40 + len(call.name)},
                        ],
                        "record_id": len(entries),
                        "pg_id": own.index(call.group),
                        "process_group": (call.group, label),
                        "collective_seq_id": collectives[call.group],
                        "p2p_seq_id": messages[call.group],
                        "op_id": len(entries) + 1,
                        "profiling_name": f"nccl:{name}",
                        "time_created_ns": created,
                        "input_sizes": [[call.size]],
                        "input_dtypes": ["Float"],
                        "output_sizes": [[call.size]],
                        "output_dtypes": ["Float"],
                        "state": state,
                        "time_discovered_completed_ns": created + 10**8 if state == "completed" else None,
                        "retired": state == "completed",
                        "timeout_ms": 600_000,
                        "is_p2p": bool(call.messages),
                    }
                )
            counts = status.setdefault(str(own.index(call.group)), {"last_completed_collective": -1})
            counts["last_enqueued_collective"] = (messages if call.messages else collectives)[call.group]
            if done:
                counts["last_completed_collective"] = counts["last_enqueued_collective"]
        used = [name for name in own if name == "0" or str(own.index(name)) in status]
        status.setdefault("0", {"last_enqueued_collective": -1, "last_completed_collective": -1})
        config = {
            name: {"name": name, "desc": self.groups[name][0], "ranks": str(list(self.groups[name][1]))}
            for name in used
        }
        kept = [entry for entry in entries[-keep:] if not (only_active and entry["state"] == "completed")]
        return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": kept}

    def dumps(self, **options):
        return {rank: self.dump(rank, **options) for rank in self.programs}


def flat(programs, **options):
    return Model({"0": ("default_pg", tuple(programs))}, programs, **options)


def training(tp, pp, dp, steps=3, seed=0, batched=False, async_sends=False, **options):
    """Tensor, pipeline and data parallel, with the ranks shuffled over the places."""
    places = [(t, p, d) for p in range(pp) for d in range(dp) for t in range(tp)]
    ranks = list(range(len(places)))
    random.Random(seed).shuffle(ranks)
    rank_at = dict(zip(places, ranks, strict=True))
    groups, group_of = {"0": ("default_pg", tuple(sorted(ranks)))}, {}
    for axis, label in enumerate(("tp", "pp", "dp")):
        alike = {}
        for place in places:
            alike.setdefault(place[:axis] + place[axis + 1 :], []).append(rank_at[place])
        for members in alike.values():
            group_of.update({(rank, label): str(len(groups)) for rank in members})
            groups[str(len(groups))] = (label, tuple(sorted(members)))
    programs = {}
    for (t, p, d), rank in sorted(rank_at.items(), key=lambda item: item[1]):
        layer = [Call(group_of[rank, "tp"], name) for name in ("_all_gather_base", "all_reduce")] * (tp > 1)
        calls = []
        for step in (1, -1):
            for _ in range(2):
                for kind, peer in (("recv", (t, p - step, d)), (None, None), ("send", (t, p + step, d))):
                    if kind is None:
                        calls += layer
                    elif peer in rank_at:
                        blocks = not (async_sends and kind == "send")
                        pipe = group_of[rank, "pp"]
                        calls.append(message(pipe, kind, rank_at[peer], batched=batched, blocks=blocks))
        calls += [Call(group_of[rank, "dp"], "_reduce_scatter_base")] * (dp > 1)
        programs[rank] = [*calls, Call("0", size=1), SYNC] * steps
    return Model(groups, programs, **options)


def save(folder, dumps, name="trace_{}", as_json=False):
    folder.mkdir(parents=True, exist_ok=True)
    for rank, dump in dumps.items():
        path = folder / name.format(rank)
        path.write_bytes(json.dumps(dump, sort_keys=True).encode() if as_json else pickle.dumps(dump, 2))
    return folder


def written(folder, seconds_after_start):
    for path in folder.iterdir():
        os.utime(path, (START_NS / 1e9 + seconds_after_start,) * 2)
    return folder
