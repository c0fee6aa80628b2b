"""The base of all evidence types."""

import msgspec


class Data(msgspec.Struct, omit_defaults=True):
    """Specimens store these as JSON: add fields with a default, and never change or rename one."""


class InputError(Exception):
    """Input that can't be used. The message is one line that names the file and the cause."""
