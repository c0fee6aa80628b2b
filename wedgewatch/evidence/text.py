"""Makes text that came from a job or a file fit for a terminal or a log."""

from collections.abc import Sequence


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def first_few(items: Sequence[object], most: int) -> str:
    """Gives "a, b and 3 more"."""
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most:,} more" if items[most:] else "")
