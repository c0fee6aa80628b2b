"""A long list of records, kept column by column in about a tenth of the memory, with nothing left out.

A loop makes the same few calls again and again. Rows that differ only in their counts and times share a
pattern, which is stored once, and about which a question is answered once.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, compress, count
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, overload

from msgspec.structs import astuple

from wedgewatch.evidence import columns
from wedgewatch.evidence.base import Data
from wedgewatch.evidence.columns import Column, packed, take

Row = TypeVar("Row", bound=Data)
Key = TypeVar("Key", bound=Hashable)
ROWS_AT_ONCE = 64  # that are made ahead, or kept; most walks over the rows end within the first few


class _Columns(NamedTuple):
    row: Callable[..., Any]
    by_field: dict[str, Column]
    patterns: Sequence[int]  # the number of each row's pattern
    examples: Sequence[Any] = ()  # the first row of each pattern


class Table(Sequence[Row]):
    """Read-only: each row is made when it is asked for. A slice shares the columns."""

    def __init__(self, whole: _Columns, places: Sequence[int]) -> None:
        self._columns, self._places = whole, places

    @classmethod
    def of(cls, rows: Sequence[Row], varying: Collection[str]) -> "Table[Row]":
        """There must be at least one row. The `varying` fields hold numbers, and are no part of a pattern."""
        rows, fields = tuple(rows), rows[0].__struct_fields__
        codes, firsts = columns.patterns(rows, tuple(field for field in fields if field not in varying))
        patterns, examples = packed(codes), take(rows, firsts)
        by_field = {
            field: columns.of_numbers(rows, field) if field in varying else columns.of_patterns(own, patterns)
            for field, own in zip(fields, zip(*map(astuple, examples), strict=True), strict=True)
        }
        whole = _Columns(type(rows[0]), by_field, patterns)
        kept = examples if len(firsts) <= ROWS_AT_ONCE else cls(whole, packed(firsts))
        return cls(whole._replace(examples=kept), range(len(rows)))

    def column(self, field: str) -> Sequence[Any]:
        return self._columns.by_field[field].at(self._places)

    def pick(self, indices: Sequence[int]) -> "Table[Row]":
        return Table(self._columns, packed(take(self._places, indices)))

    def derive(self, function: Callable[[Row], Any]) -> Sequence[Any]:
        """`function` of each row, called once for each pattern. It may read no varying field."""
        patterns, examples = take(self._columns.patterns, self._places), self._columns.examples
        used = sorted(set(patterns))
        rows = examples.pick(used) if isinstance(examples, Table) else take(examples, used)
        return take(dict(zip(used, map(function, rows), strict=True)), patterns)

    def select(self, test: Callable[[Row], bool]) -> "Table[Row]":
        examples = self._columns.examples
        if len(examples) < len(self) and not any(map(test, examples)):
            return self[:0]
        return Table(self._columns, packed(list(compress(self._places, self.derive(test)))))

    def split(self, key: Callable[[Row], Key]) -> "dict[Key, Table[Row]]":
        """The rows that have each key. The key may read no varying field."""
        numbers = defaultdict[Key, int](count().__next__)
        part_of = tuple(numbers[key(row)] for row in self._columns.examples)
        places = self._places if isinstance(self._places, range) else tuple(self._places)
        parts = _sort_into_parts(places, take(self._columns.patterns, places), part_of)
        return {own: Table(self._columns, parts[n]) for own, n in numbers.items() if n in parts}

    def _row(self, place: int) -> Row:
        row: Row = self._columns.row(
            *[
                None if absent and absent[place] else values[place if codes is None else codes[place]]
                for values, codes, absent in self._columns.by_field.values()
            ]
        )
        return row

    def _rows(self, start: int) -> Iterator[Row]:
        places = self._places[start : start + ROWS_AT_ONCE]
        return map(self._columns.row, *[each.at(places) for each in self._columns.by_field.values()])

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Row]:
        return chain.from_iterable(map(self._rows, range(0, len(self), ROWS_AT_ONCE)))

    def __reversed__(self) -> Iterator[Row]:
        return iter(self[::-1])

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "Table[Row]": ...
    def __getitem__(self, index: int | slice) -> "Row | Table[Row]":
        if isinstance(index, slice):
            return Table(self._columns, self._places[index])
        return self._row(self._places[index])


def column(rows: Sequence[Row], field: str) -> Sequence[Any]:
    """One field of each row, without making the rows of a table."""
    return rows.column(field) if isinstance(rows, Table) else tuple(map(attrgetter(field), rows))


def select(rows: Sequence[Row], test: Callable[[Row], bool]) -> Sequence[Row]:
    """The rows that pass a test, which may read no varying field."""
    return rows.select(test) if isinstance(rows, Table) else list(filter(test, rows))


@lru_cache(maxsize=64)
def _sort_into_parts(
    places: Sequence[int], patterns: Sequence[int], part_of: Sequence[int]
) -> dict[int, Sequence[int]]:
    """The places in each part. Ranks that run the same loop have their patterns in the same order."""
    parts = defaultdict[int, list[int]](list)
    for place, pattern in zip(places, patterns, strict=True):
        parts[part_of[pattern]].append(place)
    return {part: packed(own) for part, own in parts.items()}
