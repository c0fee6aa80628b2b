"""Whose dump each is. torch doesn't write the rank into it."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import PurePosixPath

from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.flight.dump import Dump
from wedgewatch.collectors.sources.titles import rank_in

Complain = Callable[[Dump, str], None]
_NUMBER = re.compile(r"\d+")
_ALWAYS_PLAUSIBLE = 256  # with no word on the world's size, a larger number is more likely a pid


def assign(dumps: list[Dump], complain: Complain) -> dict[int, list[Dump]]:
    """Each rank's newest dump of each backend."""
    shared: dict[object, frozenset[int]] = {}
    possible = [_possible(dump, shared) for dump in dumps]
    ranks: list[int | None] = []
    for dump, allowed, named in zip(dumps, possible, _named(dumps, possible), strict=True):
        if allowed is not None and len(allowed) == 1:
            (rank,) = allowed
            if named not in (None, rank) and len(dumps) > 1:
                complain(dump, f"is that of rank {rank} by its content, though its name says {named}")
            ranks.append(rank)
        else:
            ranks.append(named if allowed is None or named in allowed else None)
    taken = set(ranks)
    newest: dict[tuple[int, bool], Dump] = {}
    for dump, allowed, rank_or_none in zip(dumps, possible, ranks, strict=True):
        left = {rank_or_none} if rank_or_none is not None else set(allowed or ()) - taken
        if len(left) != 1:
            complain(dump, "was left out: neither it nor its name gives the rank; name it like rank3")
            continue
        (rank,) = left
        taken.add(rank)
        kept = newest.setdefault((rank, dump.on_device), dump)
        if kept is not dump:
            older, newest[rank, dump.on_device] = sorted((kept, dump), key=_age)
            if _age(kept) != _age(dump):
                complain(older, f"was left out for a newer one of rank {rank}")
    by_rank: dict[int, list[Dump]] = {}
    for (rank, _), dump in sorted(newest.items(), key=lambda item: item[0]):
        by_rank.setdefault(rank, []).append(dump)
    return by_rank


def _age(dump: Dump) -> tuple[int, float]:
    return sum(counts.enqueued + counts.completed for counts in dump.counts.values()), dump.latest


def _possible(dump: Dump, shared: dict[object, frozenset[int]]) -> frozenset[int] | None:
    """A rank is in every group that its dump lists."""
    if dump.rank is not None:
        return frozenset([dump.rank])
    lists = sorted((group.members for group in dump.groups.values() if group.members), key=len)
    if not lists and not dump.world_size:
        return None
    key = (dump.world_size, *lists)
    if key not in shared:
        shared[key] = frozenset(lists[0] if lists else range(dump.world_size)).intersection(*lists[1:])
    return shared[key] or None


def _named(dumps: list[Dump], possible: list[frozenset[int] | None]) -> list[int | None]:
    """The word "rank" in a prefix or a path, or else the last number that tells the files apart."""
    paths = [PurePosixPath(dump.file) for dump in dumps]
    numbers = [[int(n[:20]) for n in reversed(_NUMBER.findall("/".join(path.parts[-3:])))] for path in paths]
    most = max(4 * len(dumps), _ALWAYS_PLAUSIBLE, *(dump.world_size for dump in dumps))
    columns = [[own[place] if place < len(own) else None for own in numbers] for place in range(8)]

    def fit(column: list[int | None]) -> int:
        pairs = zip(column, possible, strict=True)
        return len(
            {n for n, allowed in pairs if n is not None and n < most and (not allowed or n in allowed)}
        )

    column = max(columns, key=fit)
    # A number that all the files share, such as a date or a job's, is nobody's rank.
    telling = len(set(column)) > 1 or (column is columns[0] and bool(_NUMBER.search(paths[0].name)))
    in_file = Counter(dump.file for dump in dumps)
    found = []
    for dump, path, number in zip(dumps, paths, column, strict=True):
        guesses = [dump.prefix_rank]
        if in_file[dump.file] == 1:
            guesses += rank_in(path.name) or rank_in(path.parent.name)
            guesses += [number] if telling and number is not None and number < most else []
        found.append(next((n for n in guesses if n is not None and n < limits.PROCESSES), None))
    return found
