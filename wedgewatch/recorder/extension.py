"""Loads the stamp in C, where it was built and WEDGEWATCH_STAMP doesn't ask for the one in Python."""

import logging
import os
from typing import TYPE_CHECKING

from wedgewatch.recorder import layout

VARIABLE = "WEDGEWATCH_STAMP"
INTERFACE_VERSION = 8  # moves on with each change to _stamp.pyi, or to what the C code calls
_asked_for = os.environ.get(VARIABLE, "").strip().lower()

IN_USE = False
if TYPE_CHECKING or _asked_for != "python":
    try:
        from wedgewatch.recorder import _stamp as c
    except ImportError:
        pass
    else:
        # An editable install may hold an old build.
        IN_USE = (c.LAYOUT_VERSION, getattr(c, "INTERFACE_VERSION", 1)) == (layout.VERSION, INTERFACE_VERSION)
NAME = "c" if IN_USE else "python"

if _asked_for not in ("", NAME):
    _why = "the stamp in C isn't built" if _asked_for == "c" else "it must be c or python"
    logging.getLogger("wedgewatch").error(
        "wedgewatch: %s is %.80r, but %s; using %s", VARIABLE, _asked_for, _why, NAME
    )

__all__ = ["IN_USE", "NAME", "c"]
