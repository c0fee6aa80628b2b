"""A process's ops by channel and sequence number."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, count, takewhile
from operator import attrgetter, ne
from typing import Any

from wedgewatch.evidence.columns import packed
from wedgewatch.evidence.history import TAG_BUCKETS, Op, Recording
from wedgewatch.evidence.table import Table

ChannelKey = tuple[str, str, int | None, int]  # group, kind, peer and tag
Signature = tuple[str, int | None, int | None, str]  # name, root, size and dtype


class NumberedOps(Mapping[int, Op]):
    """Stands in for a dict where the history is a table, whose rows must not all be made at once."""

    def __init__(self, waiting: dict[int, Op], history: Table[Op]) -> None:
        seqs = history.column("seq")
        self.seqs: Sequence[int] = range(seqs[0], seqs[0] + len(seqs))
        if seqs != tuple(self.seqs):
            places = dict(zip(seqs, range(len(seqs)), strict=True))
            self.seqs = packed(sorted(places))
            history = history.pick([places[seq] for seq in self.seqs])
        self.history = history
        self.lost = {seq: op for seq, op in waiting.items() if seq not in self.seqs}

    def __getitem__(self, seq: int) -> Op:
        at = bisect_left(self.seqs, seq)
        return self.history[at] if at < len(self.seqs) and self.seqs[at] == seq else self.lost[seq]

    def __iter__(self) -> Iterator[int]:
        return chain(self.lost, self.seqs)

    def __len__(self) -> int:
        return len(self.lost) + len(self.seqs)

    def values(self) -> Iterable[Op]:  # type: ignore[override]
        return chain(self.lost.values(), self.history)


def fields(ops: Mapping[int, Op], *names: str, since: int = 0) -> Iterable[tuple[Any, ...]]:
    """Two or more fields of each op. Those numbered below `since` may be left out."""
    if not isinstance(ops, NumberedOps):
        return map(attrgetter(*names), ops.values())
    columns = map(ops.history[bisect_left(ops.seqs, since) :].column, names)
    return chain(fields(ops.lost, *names), zip(*columns, strict=True))


def numbers(ops: Mapping[int, Op]) -> Sequence[int]:
    """The sequence numbers in order, in a form that can be hashed."""
    in_a_row = isinstance(ops, NumberedOps) and isinstance(ops.seqs, range) and not ops.lost
    return ops.seqs if in_a_row else tuple(ops)  # type: ignore[attr-defined]


def derive(ops: Mapping[int, Op], function: Callable[[Op], Any]) -> tuple[Any, ...]:
    """`function` of each op, in order. It may read none of the fields in `Op.VARYING`."""
    if isinstance(ops, NumberedOps):
        return (*map(function, ops.lost.values()), *ops.history.derive(function))
    return tuple(map(function, ops.values()))


def unbroken(ops: Mapping[int, Op], seqs: range) -> Sequence[Op]:
    """The ops with these numbers, from after the last one that the history lacks."""
    if not (isinstance(ops, NumberedOps) and seqs and seqs[-1] in ops.seqs):
        return [ops[seq] for seq in takewhile(ops.__contains__, reversed(seqs))][::-1]
    known, last = ops.seqs, bisect_left(ops.seqs, seqs[-1])
    first = bisect_left(range(last), known[last] - last, key=lambda at: known[at] - at)
    return ops.history[max(first, last + 1 - len(seqs)) : last + 1]


def select(ops: Mapping[int, Op], test: Callable[[Op], bool]) -> Sequence[Op]:
    """The ops that pass a test, which may read none of the fields in `Op.VARYING`."""
    if isinstance(ops, NumberedOps) and not ops.lost:
        return ops.history.select(test)
    return list(filter(test, ops.values()))


def signature(op: Op) -> Signature:
    """What must be the same on every rank. The site needn't be: ranks may call from different lines."""
    return op.name, op.peer, None if op.uneven else op.numel if op.nbytes is None else op.nbytes, op.dtype


def call_of(op: Op) -> tuple[str, Signature]:
    return op.site, signature(op)


def differing(members: Iterable[Mapping[int, Op]], aspect: Callable[[Op], object]) -> set[int]:
    """The sequence numbers at which the members' ops differ in this aspect."""
    codes = defaultdict[object, int](count().__next__)
    # Most members have the same history, and one stands for them all.
    histories = {(numbers(ops), derive(ops, lambda op: codes[aspect(op)])) for ops in members}
    seen: dict[int, int] = {}
    found: set[int] = set()
    for seqs, own in histories if len(histories) > 1 else ():
        if (usual := tuple(map(seen.setdefault, seqs, own))) != own:
            found.update(compress(seqs, map(ne, usual, own)))
    return found


def by_channel(recording: Recording) -> dict[ChannelKey, Mapping[int, Op]]:
    """An open wait's op counts too, since the history may have lost it."""
    history = recording.ops
    listed = defaultdict[ChannelKey | None, dict[int, Op]](dict)
    for op in chain((wait.op for wait in recording.waits), () if isinstance(history, Table) else history):
        listed[_channel(op)][op.seq] = op
    tables = history.split(_channel) if isinstance(history, Table) else {}
    numbered = {key: NumberedOps(listed[key], table) for key, table in tables.items() if key}
    return {key: numbered.get(key, ops) for key, ops in listed.items() if key}


def _channel(op: Op) -> ChannelKey | None:
    if op.state == "rejected":
        return None
    if op.kind == "collective":
        return op.group, op.kind, None, 0
    return (op.group, op.kind, op.peer, op.tag % TAG_BUCKETS) if op.kind in ("send", "recv") else None
