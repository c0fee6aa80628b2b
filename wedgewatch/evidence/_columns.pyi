"""Its source is _columns.c. The rows must be of one type, whose fields are slots."""

def patterns(rows: tuple[object, ...], fields: tuple[str, ...], /) -> tuple[list[int], list[int]]:
    """As `columns.patterns`."""

def numbers(rows: tuple[object, ...], field: str, /) -> tuple[str, bytes, bytes] | None:
    """An `array`'s type code and bytes, and a byte for each row that says if it has None, if any has.

    None unless the values are all floats, or all fit an unsigned 64-bit integer.
    """
