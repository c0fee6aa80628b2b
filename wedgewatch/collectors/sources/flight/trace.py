"""One rank's ops, from its dump of each backend."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from wedgewatch.collectors.sources.flight.dump import Dump, GroupInfo, Row
from wedgewatch.evidence.history import Group, Op

# Ops on a lane meet in order: a group's collectives, or the messages from one rank to another.
Lane = tuple[str] | tuple[str, int, int]
GLOO_SUFFIX = "#gloo"


@dataclass(eq=False)
class Pending:
    op: Op
    lane: Lane
    step: int  # its place among the rank's ops; those of one batch share it
    overtaken: bool = False
    started: bool = False


@dataclass(eq=False)
class Trace:
    rank: int
    dumps: dict[str, Dump] = field(default_factory=dict)  # by the name of each group in it
    groups: dict[str, Group] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)
    pending: list[Pending] = field(default_factory=list)
    expired: list[Op] = field(default_factory=list)
    entered: Counter[Lane] = field(default_factory=Counter)
    finished: Counter[Lane] = field(default_factory=Counter)
    collectives: dict[str, dict[int, Op]] = field(default_factory=lambda: defaultdict(dict))

    def lane_of(self, op: Op) -> Lane:
        if op.peer is None:
            return (op.group,)
        return (op.group, self.rank, op.peer) if op.kind == "send" else (op.group, op.peer, self.rank)

    def info(self, name: str) -> GroupInfo:
        groups = self.dumps[name].groups
        return groups.get(name) or groups[name.removesuffix(GLOO_SUFFIX)]

    def reopen(self, op: Op) -> None:
        op.state = "enqueued" if self.dumps[op.group].on_device else "open"
        lane = self.lane_of(op)
        self.finished[lane] = min(self.finished[lane], op.seq - 1)
        self.pending = sorted([*self.pending, Pending(op, lane, op.number)], key=lambda each: each.op.number)


def trace_of(rank: int, dumps: list[Dump], both_backends: bool) -> Trace:
    trace = Trace(rank)
    rows: list[tuple[Dump, dict[str, str], Row]] = []
    for dump in dumps:
        # One group can have a backend of each kind, and each counts its own ops.
        suffix = GLOO_SUFFIX if both_backends and not dump.on_device else ""
        names = {name: name + suffix for name in dump.groups}
        for name, info in dump.groups.items():
            trace.dumps[names[name]] = dump
            trace.groups[names[name]] = Group(names[name], info.members, info.label, dump.backend)
        rows += [(dump, names, row) for row in dump.rows]
        dump.rows = []
    if len(dumps) > 1:
        rows.sort(key=lambda each: each[2].posted)
    steps: dict[tuple[int, int], int] = {}
    for number, (dump, names, row) in enumerate(rows, 1):
        call = dump.calls[row.call]
        op = Op(call.name, call.kind, names[call.group], row.seq, call.peer, 0, call.nbytes, call.dtype)
        op.site, op.uneven, op.posted, op.number = call.site, call.uneven, row.posted, number
        trace.ops.append(op)
        if call.peer is None:
            trace.collectives[op.group][op.seq] = op
        if row.progress == "expired":
            trace.expired.append(op)
        elif row.progress != "done":
            op.state = "enqueued" if dump.on_device else "open"
            step = steps.setdefault((id(dump), row.step), number)
            started = row.progress == "started"
            trace.pending.append(Pending(op, trace.lane_of(op), step, row.overtaken, started))
    return trace
