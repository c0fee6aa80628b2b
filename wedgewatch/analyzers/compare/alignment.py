"""Lines the ranks' histories up by group and sequence number, and finds where they differ."""

from dataclasses import dataclass

from wedgewatch.analyzers.job.groups import GroupView
from wedgewatch.analyzers.job.history import numbers
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.report.phrases import at, library_call, short_site, who
from wedgewatch.evidence.history import UNKNOWN_OP, Op, element_size
from wedgewatch.evidence.verdict import Difference, Side

Details = tuple[str, int | None, int | None, str | None]  # name, root, elements and dtype


@dataclass
class Split:
    """One op on which the members of a group, or the two ends of a channel, differ."""

    view: GroupView
    seq: int
    sides: list[dict[ProcessView, Op]]  # the largest first

    @property
    def processes(self) -> list[ProcessView]:
        return [process for side in self.sides for process in side]

    @property
    def ops(self) -> list[Op]:
        return [op for side in self.sides for op in side.values()]

    def describe(self) -> str:
        sides = (f"{who(side)} in {_describe(next(iter(side.values())))}" for side in self.sides[:3])
        return "; ".join(sides) + (f"; and {len(self.sides) - 3} more sides" if len(self.sides) > 3 else "")

    def as_difference(self) -> Difference:
        sides = []
        for side in self.sides:
            op, ranks = next(iter(side.values())), sorted(process.rank or 0 for process in side)
            root = op.peer if op.kind == "collective" else None
            where = {"site": short_site(op.site), "call": library_call(op.site)}
            sides.append(Side(ranks=ranks, op=op.name, root=root, nbytes=op.nbytes, dtype=op.dtype, **where))
        return Difference(group=self.view.title, seq=self.seq, sides=sides)


def _describe(op: Op) -> str:
    root = f" with root {op.peer}" if op.kind == "collective" and op.peer is not None else ""
    size = f" of {op.nbytes:,} bytes {op.dtype}".rstrip() if op.nbytes else ""
    size = size or (f" of {op.numel:,} elements" if op.numel is not None else "")
    return f"{op.name}{size}{root}{at(op.site)}"


def _details(op: Op) -> Details:
    elements = op.numel if op.nbytes is None else op.nbytes // element_size(op.dtype)
    if op.name == "barrier":
        return "barrier", None, None, None
    return op.name, op.peer, None if op.uneven else elements, op.dtype or None


def _left_out(details: Details) -> tuple[bool, ...]:
    return tuple(detail is None for detail in details)


def _fits(one: Details, other: Details) -> bool:
    barrier_in_a_log = ("all_reduce", None, 1, None)
    if barrier_in_a_log in (one, other) and "barrier" in (one[0], other[0]):
        return True
    return all(own is None or theirs is None or own == theirs for own, theirs in zip(one, other, strict=True))


def split_at(view: GroupView, seq: int) -> Split | None:
    ops = {process: op for process in view.parts if (op := view.ops(process).get(seq))}
    ops = {process: op for process, op in ops.items() if op.name != UNKNOWN_OP}
    by_details: dict[Details, dict[ProcessView, Op]] = {}
    for process, op in ops.items():
        by_details.setdefault(_details(op), {})[process] = op
    # A source that leaves a detail out doesn't differ in it, so its ranks join the largest side that fits.
    sides: dict[Details, dict[ProcessView, Op]] = {}
    # Two that leave out the same details can't fit each other, so those pairs are never tried.
    to_try: dict[tuple[bool, ...], list[Details]] = {_left_out(details): [] for details in by_details}
    for details in sorted(
        by_details, key=lambda each: (each.count(None), -len(by_details[each]), repr(each))
    ):
        fitting = [known for known in to_try[_left_out(details)] if _fits(details, known)]
        for left_out in () if fitting else to_try.keys() - {_left_out(details)}:
            to_try[left_out].append(details)
        sides.setdefault(max(fitting, key=lambda known: len(sides[known]), default=details), {}).update(
            by_details[details]
        )
    if len(sides) < 2:
        return None
    ordered = sorted(
        sides.values(), key=lambda side: (-len(side), min(process.rank or 0 for process in side))
    )
    return Split(view, seq, ordered)


def first_split(view: GroupView, after: int = 0) -> Split | None:
    suspects = sorted(seq for seq in view.mismatched if seq > after)
    return next(filter(None, (split_at(view, seq) for seq in suspects)), None)


def digest_split(view: GroupView) -> tuple[int, list[list[ProcessView]]] | None:
    """The earliest sequence number at which running digests can be compared, if they differ there."""
    if len(view.parts) < 2 or not view.exact or len({part.first_seq for part in view.parts.values()}) > 1:
        return None
    known = {numbers(view.ops(process)) or (part.entered,) for process, part in view.parts.items()}
    if not (common := set(known.pop()).intersection(*known)):
        return None
    seq = min(common)
    sides: dict[int | None, list[ProcessView]] = {}
    for process, part in view.parts.items():
        op = view.ops(process).get(seq)
        sides.setdefault(op.digest if op else part.digest, []).append(process)
    if len(sides) < 2 or None in sides:
        return None
    return seq, sorted(sides.values(), key=len, reverse=True)


def odd_ones_out(sides: list[list[ProcessView]]) -> list[ProcessView]:
    """All but a side that holds more than half; everybody if there is no such side."""
    total = sum(map(len, sides))
    return [process for side in sides if 2 * len(side) <= total for process in side]
