"""What all the reports do to text that came from a job."""

import re
from collections.abc import Iterable

from wedgewatch.collectors.privacy.redact import redact
from wedgewatch.evidence.ranks import fold_ranks
from wedgewatch.evidence.text import printable
from wedgewatch.evidence.verdict import ProcessVerdict

_PEER = re.compile(r"\b(to|from) rank \d+")
_MOST_NAMES = 2


def clean(text: str) -> str:
    return printable(redact(text))


def who(lines: Iterable[ProcessVerdict], most: int = 8) -> str:
    distinct = {line.id: line for line in lines}.values()
    ranks = [line.rank for line in distinct if line.rank is not None]
    names = [line.name or line.id for line in distinct if line.rank is None]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES} more"]
    if ranks:
        names.insert(0, f"{'rank' if len(ranks) == 1 else 'ranks'} {fold_ranks(ranks, most)}")
    return ", ".join(names)


def without_peer(text: str) -> str:
    """The stages of many pipelines do the same thing, each with another peer."""
    return _PEER.sub(r"\1 a peer", text)


def awaited(lines: Iterable[ProcessVerdict]) -> list[str]:
    lists = {id(line.waits_on): line.waits_on for line in lines}  # a collective's members share one
    return list(dict.fromkeys(peer for peers in lists.values() for peer in peers))


def size(nbytes: int | None) -> str:
    """Exact, since a difference of a few bytes may be the whole story."""
    if not nbytes:
        return ""
    unit = next((unit for unit in (30, 20, 10) if nbytes % (1 << unit) == 0), 0)
    return f"{nbytes >> unit:,} {('B', 'KiB', 'MiB', 'GiB')[unit // 10]}"
