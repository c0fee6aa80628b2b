"""Sets of ranks as people write them."""

from collections.abc import Iterable
from itertools import groupby


def fold_ranks(ranks: Iterable[int], most: int = 8) -> str:
    """Gives "0-7, 12", with at most `most` ranges spelled out."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:most])
    left_out = sum(map(len, runs[most:]))
    return f"{text} and {left_out} more" if left_out else text


def name_ranks(ranks: Iterable[int]) -> str:
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {fold_ranks(distinct)}"
