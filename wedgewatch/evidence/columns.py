"""Packs the fields of many rows into columns. It does so in C, where that was built."""

import struct
from array import array
from collections.abc import Sequence
from functools import lru_cache
from itertools import count, repeat
from operator import attrgetter, getitem, itemgetter
from typing import Any, NamedTuple

try:
    from wedgewatch.evidence import _columns
except ImportError:
    _columns = None  # type: ignore[assignment]


class Column(NamedTuple):
    values: Sequence[Any]
    codes: Sequence[int] | None = None  # each row's index into `values`, unless that is its own place
    absent: bytes = b""  # marks the rows that have None

    def at(self, places: Sequence[int]) -> Sequence[Any]:
        if len(self.values) == 1:
            return (self.values[0],) * len(places)
        values = take(self.values, places if self.codes is None else take(self.codes, places))
        if self.absent and any(absent := take(self.absent, places)):
            return tuple(map(getitem, zip(values, repeat(None)), absent))
        return values


def patterns(rows: tuple[object, ...], fields: tuple[str, ...]) -> tuple[list[int], list[int]]:
    """Numbers the combinations of these fields. Returns each row's number, and each number's first row."""
    if _columns:
        return _columns.patterns(rows, fields)
    seen: dict[object, int] = {}
    twins = list(map(seen.setdefault, map(attrgetter(*fields), rows), count()))
    return list(take(dict(zip(seen.values(), count())), twins)), list(seen.values())


def of_patterns(values: Sequence[Any], codes: Sequence[int]) -> Column:
    """The column of a field that has one of these values in each pattern."""
    if values.count(values[0]) == len(values):
        return Column(values[:1], codes=_zeros(len(codes)))
    return Column(list(map({}.setdefault, values, values)), codes)  # one object for equals


def of_numbers(rows: tuple[object, ...], field: str) -> Column:
    """The column of a field that holds a number, or None."""
    values: Sequence[Any]
    if found := _columns and _columns.numbers(rows, field):
        code, data, absent = found
        values = array(code, data)
    else:
        values = list(map(attrgetter(field), rows))
        absent = bytes([value is None for value in values]) if None in values else b""
        formats = "d" if float in map(type, values) else "IQq"
        values = packed([value or 0 for value in values] if absent else values, formats)
    return Column(values, None, absent) if not absent or 0 in absent else Column([None], _zeros(len(rows)))


def packed(numbers: Sequence[Any], formats: str = "BHIQq") -> Sequence[Any]:
    """The numbers in the first of these `struct` formats that holds them all, or else as they are."""
    for code in formats:
        try:
            return array(code, struct.Struct(f"{len(numbers)}{code}").pack(*numbers))
        except struct.error:
            continue
    return numbers


def take(values: Any, places: Sequence[int]) -> tuple[Any, ...]:
    if len(places) < 2:
        return tuple(map(values.__getitem__, places))
    if isinstance(places, range):
        return tuple(values[places.start : None if places.stop < 0 else places.stop : places.step])
    return itemgetter(*places)(values)  # type: ignore[no-any-return]


@lru_cache(maxsize=8)
def _zeros(length: int) -> bytes:
    return bytes(length)
