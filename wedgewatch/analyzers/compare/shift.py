"""Finds a pairing shift: one rank made an extra collective, so every later one meets the wrong partner.

The ops may be alike in everything but their sites, so the job runs on and exchanges wrong data.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from wedgewatch.analyzers.job.groups import GroupView
from wedgewatch.analyzers.job.history import call_of, derive
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.report.phrases import at, count, verb, who
from wedgewatch.evidence.history import Op

LARGEST_SHIFT = 8
FEWEST_CONFIRMING_OPS = 4
MOST_PROCESSES = 64  # compared with the reference; a shift is looked for pair by pair


@dataclass
class Shift:
    view: GroupView
    ahead: list[ProcessView]
    by: int
    first: Op  # the first shifted op, on a rank that is ahead
    partner: Op
    older_than_history: bool

    def describe(self) -> str:
        lead = f"{who(self.ahead)} {verb(self.ahead, 'is', 'are')} {count(self.by, 'op')}"
        pairing = f"{self.first.name}{at(self.first.site)} meets {self.partner.name}{at(self.partner.site)}"
        if self.older_than_history:
            return f"{lead} out of step on {self.view.title}, since before the history begins: {pairing}"
        return (
            f"{lead} ahead on {self.view.title}: from #{self.first.seq} on,"
            f" ops pair wrongly; there, {pairing}"
        )


def find_shift(view: GroupView, since: int) -> Shift | None:
    """Returns the group's shift, if any. `since` is the first sequence number at which calls differ."""
    processes = [process for process in view.parts if view.ops(process)][:MOST_PROCESSES]
    if len(processes) < 2 or view.native or max(view.ops(processes[0])) < since + FEWEST_CONFIRMING_OPS:
        return None
    shared = set.intersection(*(set(view.ops(process)) for process in processes))
    seqs = _latest_run(shared)
    histories: dict[tuple[Hashable, ...], list[ProcessView]] = {}
    for process in processes:
        ops = view.ops(process)
        calls = dict(zip(ops, derive(ops, call_of), strict=True))
        histories.setdefault(tuple(map(calls.__getitem__, seqs)), []).append(process)
    (usual, majority), *others = sorted(histories.items(), key=lambda item: -len(item[1]))
    for tokens, minority in others:
        found = _compare(tokens, usual)
        if found:
            index, by = found
            ahead, behind = (minority, majority) if by > 0 else (majority, minority)
            first, partner = (view.ops(side[0])[seqs[index]] for side in (ahead, behind))
            return Shift(view, ahead, abs(by), first, partner, index == 0 and seqs[0] > 1)
    return None


def _latest_run(seqs: set[int]) -> list[int]:
    first = last = max(seqs, default=0)
    while first - 1 in seqs:
        first -= 1
    return list(range(first, last + 1)) if seqs else []


def _compare(own: Sequence[Hashable], usual: Sequence[Hashable]) -> tuple[int, int] | None:
    """The index of the first shifted op, and by how many `own` is ahead (or behind, if negative)."""
    # Ranks may call from different lines, as a root and its followers do. Lines that both use pair
    # with themselves, and the others as they first did.
    common = set(own) & set(usual)
    pairing: dict[Hashable, Hashable] = {token: token for token in common}
    taken = set(common)
    for index, (mine, theirs) in enumerate(zip(own, usual, strict=True)):
        if mine not in pairing and theirs not in taken:
            pairing[mine] = theirs
            taken.add(theirs)
        if pairing.get(mine) != theirs:
            return _shift_from(index, [pairing.get(token) for token in own], usual, common)
    return None


def _shift_from(
    index: int, own: Sequence[Hashable], usual: Sequence[Hashable], common: set[Hashable]
) -> tuple[int, int] | None:
    for by in range(1, LARGEST_SHIFT + 1):
        for longer, shorter, sign in ((own, usual, 1), (usual, own, -1)):
            rest = list(longer[index + by :])
            if len(rest) < FEWEST_CONFIRMING_OPS or rest != list(shorter[index : index + len(rest)]):
                continue
            # In a loop of one op, an extra call looks just like a branch that one rank takes instead.
            # Only a one-off call among lines that all ranks share is taken for a shift.
            if len(set(rest)) > 1 or (set(rest) <= common and index > 0):
                return index, sign * by
    return None
