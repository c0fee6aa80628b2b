"""Lines the ranks' histories up by group and sequence number, and finds where they differ."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from wedgewatch.analyzers.groups import GroupView
from wedgewatch.analyzers.member import Member
from wedgewatch.analyzers.numbered import fields
from wedgewatch.analyzers.phrases import at, short_site, who
from wedgewatch.evidence.history import Op
from wedgewatch.evidence.verdict import Difference, Side

Signature = tuple[str, int | None, int | None, str]


@dataclass
class Split:
    """One op on which the members of a group, or the two ends of a channel, differ."""

    view: GroupView
    seq: int
    sides: list[dict[Member, Op]]  # the largest first

    @property
    def members(self) -> list[Member]:
        return [member for side in self.sides for member in side]

    @property
    def ops(self) -> list[Op]:
        return [op for side in self.sides for op in side.values()]

    def describe(self) -> str:
        sides = (f"{who(side)} in {_describe(next(iter(side.values())))}" for side in self.sides[:3])
        return "; ".join(sides) + (f"; and {len(self.sides) - 3} more sides" if len(self.sides) > 3 else "")

    def as_difference(self) -> Difference:
        sides = []
        for side in self.sides:
            op, ranks = next(iter(side.values())), sorted(member.rank or 0 for member in side)
            root = op.peer if op.kind == "collective" else None
            sides.append(
                Side(
                    ranks=ranks,
                    op=op.name,
                    root=root,
                    nbytes=op.nbytes,
                    dtype=op.dtype,
                    site=short_site(op.site),
                )
            )
        return Difference(group=self.view.title, seq=self.seq, sides=sides)


def _describe(op: Op) -> str:
    root = f" with root {op.peer}" if op.kind == "collective" and op.peer is not None else ""
    size = f" of {op.nbytes:,} bytes {op.dtype}".rstrip() if op.nbytes else ""
    size = size or (f" of {op.numel:,} elements" if op.numel is not None else "")
    return f"{op.name}{size}{root}{at(op.site)}"


def signature(op: Op) -> Signature:
    """What must be the same on every member. The site needn't be: ranks may call from different lines."""
    return op.name, op.peer, None if op.uneven else _size(op), op.dtype


def signatures(ops: Mapping[int, Op]) -> Iterator[tuple[int, Signature]]:
    """The `signature` of each, by sequence number."""
    rows = fields(ops, "seq", "name", "peer", "uneven", "nbytes", "numel", "dtype")
    for seq, name, peer, uneven, nbytes, numel, dtype in rows:
        yield seq, (name, peer, None if uneven else numel if nbytes is None else nbytes, dtype)


def _size(op: Op) -> int | None:
    return op.numel if op.nbytes is None else op.nbytes


def split_at(view: GroupView, seq: int) -> Split | None:
    ops = {member: op for member in view.parts if (op := view.ops(member).get(seq))}
    # A source that leaves a detail out doesn't differ in it.
    vague = {op.name for op in ops.values() if op.uneven or _size(op) is None}
    sides: dict[object, dict[Member, Op]] = {}
    for member, op in ops.items():
        sides.setdefault(op.name if op.name in vague else signature(op), {})[member] = op
    if len(sides) < 2:
        return None
    ordered = sorted(sides.values(), key=lambda side: (-len(side), min(member.rank or 0 for member in side)))
    return Split(view, seq, ordered)


def first_split(view: GroupView, after: int = 0) -> Split | None:
    seen: dict[int, Signature] = {}
    suspects = set()
    for member in view.parts:
        for seq, own in signatures(view.ops(member)):
            if seen.setdefault(seq, own) != own and seq > after:
                suspects.add(seq)
    return next(filter(None, (split_at(view, seq) for seq in sorted(suspects))), None)


def digest_split(view: GroupView) -> tuple[int, list[list[Member]]] | None:
    """The earliest sequence number at which running digests can be compared, if they differ there."""
    if not view.exact or len({part.first_seq for part in view.parts.values()}) > 1:
        return None
    if len(view.parts) < 2:
        return None
    known = (view.ops(member) or [part.entered] for member, part in view.parts.items())
    common = set(next(known))
    common.intersection_update(*known)
    if not common:
        return None
    seq = min(common)
    sides: dict[int | None, list[Member]] = {}
    for member, part in view.parts.items():
        op = view.ops(member).get(seq)
        sides.setdefault(op.digest if op else part.digest, []).append(member)
    if len(sides) < 2 or None in sides:
        return None
    return seq, sorted(sides.values(), key=len, reverse=True)


def odd_ones_out(sides: list[list[Member]]) -> list[Member]:
    """All but a side that holds more than half; everybody if there is no such side."""
    total = sum(map(len, sides))
    return [member for side in sides if 2 * len(side) <= total for member in side]
