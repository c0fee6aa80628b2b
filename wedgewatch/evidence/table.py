"""A long list of records, kept column by column in about a tenth of the memory, with nothing left out.

A loop makes the same few calls again and again. Rows that differ only in their counts and times share a
pattern, which is stored once, and about which a question is answered once.
"""

import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import lru_cache, reduce
from itertools import accumulate, chain, compress, count, repeat
from operator import attrgetter, getitem, iadd, itemgetter
from typing import Any, NamedTuple, TypeVar, overload

from msgspec.structs import astuple

from wedgewatch.evidence.base import Data

Row = TypeVar("Row", bound=Data)
Key = TypeVar("Key", bound=Hashable)
ROWS_AT_ONCE = 64  # that are made ahead, or kept; most walks over the rows end within the first few


class _Column(NamedTuple):
    values: Sequence[Any]
    codes: Sequence[int] | None = None  # each row's index into `values`, unless that is its own place
    absent: bytes = b""  # marks the rows that have None

    def at(self, places: Sequence[int]) -> Sequence[Any]:
        if len(self.values) == 1:
            return (self.values[0],) * len(places)
        values = _take(self.values, places if self.codes is None else _take(self.codes, places))
        if self.absent and any(absent := _take(self.absent, places)):
            return tuple(map(getitem, zip(values, repeat(None)), absent))
        return values


class _Columns(NamedTuple):
    row: Callable[..., Any]
    by_field: dict[str, _Column]
    patterns: Sequence[int]  # the number of each row's pattern
    examples: Sequence[Any] = ()  # the first row of each pattern


class Table(Sequence[Row]):
    """Read-only: each row is made when it is asked for. A slice shares the columns."""

    def __init__(self, columns: _Columns, places: Sequence[int]) -> None:
        self._columns, self._places = columns, places

    @classmethod
    def of(cls, rows: Sequence[Row], varying: Collection[str]) -> "Table[Row]":
        """There must be at least one row. The `varying` fields hold numbers, and are no part of a pattern."""
        fields, zeros = rows[0].__struct_fields__, bytes(len(rows))
        cells: list[Any] = reduce(iadd, map(astuple, rows), [])
        by_field, repeating = {}, {}
        for start, field in enumerate(fields):
            values = cells[start :: len(fields)]
            if values[0] == values[-1] and values.count(values[0]) == len(values):
                by_field[field] = _Column(values[:1], zeros)
            elif field in varying:
                by_field[field] = _numbers(values)
            else:
                repeating[field] = values
        numbers = defaultdict[object, int](count().__next__)
        codes = list(map(numbers.__getitem__, zip(*repeating.values(), strict=True))) or zeros
        patterns = packed(codes)
        for field, own in zip(repeating, zip(*numbers, strict=True), strict=True):
            by_field[field] = _Column(list(map({}.setdefault, own, own)), patterns)  # one object for equals
        columns = _Columns(type(rows[0]), {f: by_field[f] for f in fields}, patterns)
        firsts = list(accumulate(range(len(numbers) or 1), lambda start, each: codes.index(each, start)))
        examples = _take(rows, firsts) if len(firsts) <= ROWS_AT_ONCE else cls(columns, packed(firsts))
        return cls(columns._replace(examples=examples), range(len(rows)))

    def column(self, field: str) -> Sequence[Any]:
        return self._columns.by_field[field].at(self._places)

    def pick(self, indices: Sequence[int]) -> "Table[Row]":
        return Table(self._columns, packed(_take(self._places, indices)))

    def derive(self, function: Callable[[Row], Any]) -> Sequence[Any]:
        """`function` of each row, called once for each pattern. It may read no varying field."""
        patterns, examples = _take(self._columns.patterns, self._places), self._columns.examples
        used = sorted(set(patterns))
        rows = examples.pick(used) if isinstance(examples, Table) else _take(examples, used)
        return _take(dict(zip(used, map(function, rows), strict=True)), patterns)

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
        parts = _sort_into_parts(places, _take(self._columns.patterns, places), part_of)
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


def packed(numbers: Sequence[Any], formats: str = "BHIQq") -> Sequence[Any]:
    """The numbers in the first of these `struct` formats that holds them all, or else as they are."""
    for code in formats:
        try:
            return array(code, struct.Struct(f"{len(numbers)}{code}").pack(*numbers))
        except struct.error:
            continue
    return numbers


def _take(values: Any, places: Sequence[int]) -> tuple[Any, ...]:
    if len(places) < 2:
        return tuple(map(values.__getitem__, places))
    if isinstance(places, range):
        return tuple(values[places.start : None if places.stop < 0 else places.stop : places.step])
    return itemgetter(*places)(values)  # type: ignore[no-any-return]


@lru_cache(maxsize=64)
def _sort_into_parts(
    places: Sequence[int], patterns: Sequence[int], part_of: Sequence[int]
) -> dict[int, Sequence[int]]:
    """The places in each part. Ranks that run the same loop have their patterns in the same order."""
    parts = defaultdict[int, list[int]](list)
    for place, pattern in zip(places, patterns, strict=True):
        parts[part_of[pattern]].append(place)
    return {part: packed(own) for part, own in parts.items()}


def _numbers(values: list[Any]) -> _Column:
    formats = "d" if isinstance(next(value for value in values if value is not None), float) else "IQq"
    # What is absent is mostly the end of the latest op, which `packed` would come to last.
    if values[-1] is not None and (numbers := packed(values, formats)) is not values:
        return _Column(numbers)
    known = packed([value or 0 for value in values], formats)
    return _Column(known, None, bytes([value is None for value in values]))
