"""A long list of records, kept column by column in about a tenth of the memory, with nothing left out."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from operator import attrgetter, getitem, is_
from typing import Any, NamedTuple, TypeVar, overload

from msgspec.structs import astuple

from wedgewatch.evidence.base import Data

Row = TypeVar("Row", bound=Data)
Column = Callable[[Sequence[int]], Iterable[Any]]  # gives the values at these places
_FEW = 256  # distinct values, so that a byte can stand for each


class _Columns(NamedTuple):
    row: Callable[..., Any]
    by_field: dict[str, Column]


class Table(Sequence[Row]):
    """Read-only: each row is made when it is asked for. A slice shares the columns."""

    def __init__(self, columns: _Columns, places: Sequence[int]) -> None:
        self._columns, self._places = columns, places

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Table[Row]":
        """There must be at least one row."""
        values = zip(*map(astuple, rows), strict=True)
        by_field = dict(zip(rows[0].__struct_fields__, map(_pack, values), strict=True))
        return cls(_Columns(type(rows[0]), by_field), range(len(rows)))

    def column(self, field: str) -> Iterable[Any]:
        return self._columns.by_field[field](self._places)

    def pick(self, indices: Iterable[int]) -> "Table[Row]":
        return Table(self._columns, narrowest(list(map(self._places.__getitem__, indices))))

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Row]:
        return map(self._columns.row, *map(self.column, self._columns.by_field))

    def __reversed__(self) -> Iterator[Row]:
        return iter(self[::-1])

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "Table[Row]": ...
    def __getitem__(self, index: int | slice) -> "Row | Table[Row]":
        if isinstance(index, slice):
            return Table(self._columns, self._places[index])
        return next(iter(Table(self._columns, [self._places[index]])))


def column(rows: Sequence[Row], field: str) -> Iterable[Any]:
    """One field of each row, without making the rows of a table."""
    return rows.column(field) if isinstance(rows, Table) else map(attrgetter(field), rows)


def columns(rows: Sequence[Row], *fields: str) -> Iterator[tuple[Any, ...]]:
    return zip(*(column(rows, field) for field in fields), strict=True)


def narrowest(numbers: Sequence[int]) -> Sequence[int]:
    for code in "HIQq":
        try:
            return array(code, numbers)
        except OverflowError:
            continue
    return numbers


def _pack(values: Sequence[Any]) -> Column:
    first = values[0]
    if first == values[-1] and values.count(first) == len(values):
        return lambda places: repeat(first, len(places))
    distinct = set(values)
    sample = next(value for value in distinct if value is not None)
    if len(distinct) <= _FEW or not isinstance(sample, int | float):
        return _coded(values, list(distinct))
    if None not in distinct:
        return _numbers(values, sample)
    known = _numbers([sample if value is None else value for value in values], sample)
    absent = bytes(map(is_, values, repeat(None)))
    return lambda places: map(getitem, zip(known(places), repeat(None)), map(absent.__getitem__, places))


def _coded(values: Sequence[Any], distinct: list[Any]) -> Column:
    code_of = {value: code for code, value in enumerate(distinct)}
    codes = array("B" if len(distinct) <= _FEW else "I", map(code_of.__getitem__, values))
    return lambda places: map(distinct.__getitem__, map(codes.__getitem__, places))


def _numbers(values: Sequence[Any], sample: float) -> Column:
    numbers: Sequence[float] = array("d", values) if isinstance(sample, float) else narrowest(values)
    return lambda places: map(numbers.__getitem__, places)
