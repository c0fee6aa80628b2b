"""Small ids for the text that records refer to: op names, dtypes, sites and labels.

A site is the innermost line of the user's own code. Where that line has called a library, the site adds the
call and the library's innermost line.

The table belongs to the process and not to a ring, so ids stay valid in a forked child.
"""

import os
import re
import threading
from collections.abc import Callable, Iterator
from sys import _getframe
from types import CodeType, FrameType, TracebackType

from wedgewatch.recorder import extension, installed, layout
from wedgewatch.recorder.callee import callee

UNKNOWN = 0
MAX_LENGTH = 1024
NO_ROOM = "(a name for which there was no room)"
# Each pool has its own share of the table, so that text made up per request can't crowd out the rest.
_KILOBYTES = {"site": 112, "label": 44, "route": 32, "graph": 32, "key": 20, "spare": 8, "term": 7}
_room = {pool: 1024 * size for pool, size in _KILOBYTES.items()}
assert sum(_room.values()) < layout.NAMES_BYTES

_ids = {"": UNKNOWN}
_table = bytearray(b"\n")
_lock = threading.RLock()
_copy_to: Callable[[int, bytes], None] | None = None


def intern(text: str, pool: str = "site") -> int:
    known = _ids.get(text)
    if known is not None:
        return known
    line = text.replace("\n", " ").replace("\0", " ").encode(errors="replace") + b"\n"
    with _lock:
        if text in _ids:
            return _ids[text]
        # Charging short names eight bytes keeps every id within 16 bits.
        cost = max(len(line), 8)
        if cost > _room[pool]:
            return UNKNOWN
        _room[pool] -= cost
        offset, number = len(_table), len(_ids)
        # No call lies between these two, so no fork or signal handler can part an id from its line.
        _table[offset:] = line
        _ids[text] = number
        if _copy_to:
            _copy_to(offset, line)
        return number


def label(text: object, pool: str = "label") -> int:
    """For text that the program chose. Where its pool is full, only what readers go by is kept."""
    name = str(text)[:MAX_LENGTH]
    number = intern(name, pool)
    if number or not name:
        return number
    return term(next(filter(name.startswith, layout.KNOWN_NAMES), NO_ROOM))


def term(text: str) -> int:
    """For our own few words, such as ops and dtypes. Ranks are compared by them, so none may be lost."""
    number = intern(text, "term")
    if text and not number:
        raise OverflowError("there are too many kinds of ops and dtypes")
    return number


def whole(text: str, pool: str = "label") -> int:
    """For text that a verdict rests on, which gets spare room. If that is full too, it returns UNKNOWN."""
    return intern(text, pool) or intern(text, "spare")


def text_of(number: int) -> str:
    return _table.split(b"\n")[number].decode(errors="replace")


def mirror(copy_to: Callable[[int, bytes], None]) -> None:
    """Sends the table, and every later line, to `copy_to(offset, data)`."""
    global _copy_to
    with _lock:
        _copy_to = copy_to
        copy_to(0, bytes(_table))


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)

# What a frame is to a site. c/sites.c has the same numbers.
PLUMBING, LIBRARY, OWN, OUTERMOST = range(4)
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_plumbing_paths = [
    os.path.join(_PACKAGE, "recorder", ""),
    os.path.join(_PACKAGE, "engines", ""),
    os.path.join(_PACKAGE, "watchdog", ""),
    os.path.join(_PACKAGE, "__init__.py"),
]
# A call into the rest of torch is named beside the line. These need not be, since their op has their name.
_UNSTAMPED_TORCH = re.compile(r"/torch/(?!cuda/|accelerator/|distributed/(?:distributed_c10d|c10d_logger))")
_ANONYMOUS = re.compile(r"[_<]|wrap|decorate|inner$")
MAX_CODES = 8192
# By id(code), since hashing a code object is slow.
_kinds: dict[int, int] = {}
_sites: dict[tuple[int, int, int], int] = {}  # with the instruction, and the library's site
_codes_kept_alive: list[CodeType] = []
_library_lines = {UNKNOWN: ""}  # by site


def treat_as_library(path: str) -> None:
    """No line is ever shown of the files that start with this path."""
    if path not in _plumbing_paths:
        _plumbing_paths.append(path)
        _forget_codes()
        if extension.IN_USE:
            extension.c.name_sites_with(kind_of, _site_of)


def _forget_codes() -> None:
    _sites.clear()
    _kinds.clear()
    _codes_kept_alive.clear()


def kind_of(code: CodeType) -> int:
    path = code.co_filename
    if code.co_name == "_bootstrap" and path.endswith("multiprocessing/process.py"):
        return OUTERMOST  # the frames beyond it are the parent's, from before the fork
    if path.startswith(tuple(_plumbing_paths)) or installed.is_plumbing(path):
        return PLUMBING
    return LIBRARY if installed.is_library(path) else OWN


def _caller_site(depth: int, /) -> int:
    """The site's id, looking outwards from `depth` frames up. Without own code, it is a library's line."""
    try:
        frame: FrameType | None = _getframe(depth)
    except ValueError:  # a thread that was started on torch's own function
        return UNKNOWN
    library = UNKNOWN
    while frame is not None:
        try:
            kind = _kinds[id(frame.f_code)]
            if kind == OWN:
                return _sites[id(frame.f_code), frame.f_lasti, library]
            if kind == LIBRARY and not library:
                library = _sites[id(frame.f_code), frame.f_lasti, library]
        except KeyError:
            _learn(frame, library)
        else:
            frame = None if kind == OUTERMOST else frame.f_back
    return library


def _learn(frame: FrameType, library: int) -> None:
    code = frame.f_code
    if len(_codes_kept_alive) >= MAX_CODES:
        _forget_codes()
    if id(code) in _kinds:
        site = _site_of(frame, library)
        _codes_kept_alive.append(code)  # again, since another thread may have forgotten it meanwhile
        _sites[id(code), frame.f_lasti, library] = site
    else:
        kind = kind_of(code)
        _codes_kept_alive.append(code)
        _kinds[id(code)] = kind


def _site_of(frame: FrameType, library: int) -> int:
    """For a frame of this thread. `library` is the site of the innermost library's frame that it called."""
    path = frame.f_code.co_filename
    line = f"{path}:{frame.f_lineno}"
    if installed.is_library(path):
        site = intern(line)
        _library_lines[site] = line if site else ""
        return site
    called: list[CodeType] = []
    inner: FrameType | None = _getframe(1)
    while inner is not None and inner is not frame:
        called.insert(0, inner.f_code)
        inner = inner.f_back
    text = _site_text(line, callee(frame.f_code, max(frame.f_lasti, 0)), called, _library_lines[library])
    return intern(text) or intern(line)


def site_of_error(error: BaseException) -> str:
    """The site at which it was raised, as text."""
    called: list[CodeType] = []
    library_line = innermost = ""
    for entry in reversed(list(_entries(error.__traceback__))):
        code = entry.tb_frame.f_code
        line, kind = f"{code.co_filename}:{entry.tb_lineno}", kind_of(code)
        if kind == OWN:
            return _site_text(line, callee(code, max(entry.tb_lasti, 0)), called, library_line)
        library_line, innermost = library_line or line * (kind == LIBRARY), innermost or line
        called.insert(0, code)
    return library_line or innermost


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _site_text(line: str, name: str, called: list[CodeType], library_line: str) -> str:
    """`line` calls `name`, which has led through the `called` functions, the outermost first."""
    if not (library_line or (called and _UNSTAMPED_TORCH.search(called[0].co_filename))):
        return line
    if not name or name.startswith("__"):
        name = next((code.co_name for code in called if not _ANONYMOUS.match(code.co_name)), "")
    return layout.SITE_SEPARATOR.join([line, name, library_line] if library_line else [line, name])


caller_site = extension.c.caller_site if extension.IN_USE else _caller_site
if extension.IN_USE:
    extension.c.name_sites_with(kind_of, _site_of)
