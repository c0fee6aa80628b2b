"""The memory of a ring, and the file behind it.

The memory keeps its address for life, so the file can be replaced under the stamps. No descriptor stays
open, because a program may close all of its descriptors and reuse their numbers.
"""

import ctypes
import errno
import fcntl
import mmap
import os
from collections.abc import Iterator, Sequence
from functools import partial
from operator import methodcaller
from pathlib import Path

from wedgewatch import debug
from wedgewatch.recorder import layout

try:
    from wedgewatch.recorder import _isolation
except ImportError:  # there was no compiler
    _isolation = None  # type: ignore[assignment]

_MAP_FIXED, _PROT_NONE, _READ_WRITE = 0x10, 0, mmap.PROT_READ | mmap.PROT_WRITE
_EMPTY_PAGE = bytes(mmap.PAGESIZE)
_libc = ctypes.PyDLL(None, use_errno=True)  # its calls keep the GIL, so no stamp runs during one
_libc.mmap.restype = _libc.pwrite.restype = ctypes.c_long
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.pwrite.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class Mapping:
    def __init__(self, size: int) -> None:
        self.bytes = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.inode: int | None = None  # None while no file is behind the memory
        self.has_private_pages = False  # stamps have gone to pages that the file could not give
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))
        self._lock_page, self._pid = 0, os.getpid()

    def move_to(self, path: Path, reserved: Sequence[tuple[int, int]]) -> None:
        """Puts a new file at `path` behind the memory, with the same content, and holds that file's lock.

        Only the pages in use and the `reserved` ranges take room. If there is none even for those, it raises
        OSError, and leaves an empty file where there was none, so that readers know of this process.
        """
        draft = path.with_suffix(layout.DRAFT_SUFFIX)
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW, 0o600)
        lock_page = 0
        try:
            lock_page = _lock(draft)
            try:
                self._fill(descriptor, reserved)
            except OSError:
                if not path.exists():
                    os.ftruncate(descriptor, 0)
                    draft.rename(path)
                    lock_page, self._lock_page = self._lock_page, lock_page
                raise
            draft.rename(path)
            lock_page, self._lock_page = self._lock_page, lock_page
        finally:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
            if lock_page:
                _libc.munmap(lock_page, mmap.PAGESIZE)

    def _fill(self, descriptor: int, reserved: Sequence[tuple[int, int]]) -> None:
        size = len(self.bytes)
        os.ftruncate(descriptor, size)
        # Unguarded, a store to a page that a full tmpfs can't give would kill the process.
        for start, length in reserved if _isolation else [(0, size)]:
            os.posix_fallocate(descriptor, start, min(length, size - start))
        used = list(self._pages_in_use())
        for start, length in used:
            os.posix_fallocate(descriptor, start, length)
        copies = [partial(_libc.pwrite, descriptor, self._address + at, length, at) for at, length in used]
        switch = partial(
            _libc.mmap, self._address, size, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0
        )
        self.keep_guard()
        # No bytecode runs between these calls, so no other thread can stamp into a page that has been copied.
        results = list(map(methodcaller("__call__"), [*copies, switch]))
        if -1 in results:
            raise OSError(errno.EIO, "the ring could not be mapped")
        self.inode, self.has_private_pages = os.fstat(descriptor).st_ino, False

    def _pages_in_use(self) -> Iterator[tuple[int, int]]:
        for start in range(0, len(self.bytes), mmap.PAGESIZE):
            if not _EMPTY_PAGE.startswith(page := self.bytes[start : start + mmap.PAGESIZE]):
                yield start, len(page)

    def keep_guard(self) -> None:
        """Call it often: the program may have installed a handler for SIGBUS since the last time."""
        if _isolation and _isolation.guard(self._address, len(self.bytes)):
            self.has_private_pages = True

    def close(self) -> None:
        """Lets go of the file and its lock. Later writes go nowhere."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        _libc.mmap(self._address, len(self.bytes), _READ_WRITE, flags, -1, 0)
        if self._lock_page and self._pid == os.getpid():  # a fork never had it
            _libc.munmap(self._lock_page, mmap.PAGESIZE)
        self._lock_page, self.inode = 0, None
        if _isolation:
            _isolation.guard(0, 0)


def map_for_life(size: int, descriptor: int = -1) -> int:
    """Maps a file, or new memory, where no fork inherits it and nothing unmaps it. Returns the address."""
    flags = mmap.MAP_SHARED | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
    address: int = _libc.mmap(None, size, _READ_WRITE, flags, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _libc.madvise(address, size, mmap.MADV_DONTFORK)
    if descriptor >= 0 and _isolation and hasattr(_isolation, "guard_too"):  # an old build lacks it
        _isolation.guard_too(address, size)
    return address


def _lock(path: Path) -> int:
    """Locks a file for as long as the page whose address it returns is mapped.

    A mapping keeps its open file alive, and with it the lock. Forks don't inherit this one, and it ends
    with the process or at an exec.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with debug.suppress(OSError):  # a file system without locks; the ring's status then says so
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        page: int = _libc.mmap(None, mmap.PAGESIZE, _PROT_NONE, mmap.MAP_SHARED, descriptor, 0)
        if page == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        _libc.madvise(page, mmap.PAGESIZE, mmap.MADV_DONTFORK)
        return page
    finally:
        os.close(descriptor)
