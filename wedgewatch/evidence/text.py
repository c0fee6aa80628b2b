"""Keeps text that came from a job or a file from acting on a terminal or a log."""


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
