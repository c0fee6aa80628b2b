"""Reads a ring file. It copies and never maps, so it can't block the writer or die of a truncation."""

import contextlib
import io
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar
from zlib import crc32

import msgspec
from msgspec.structs import replace

from wedgewatch.collectors.privacy import redact
from wedgewatch.collectors.rings import mark_words
from wedgewatch.collectors.rings.ring_recording import Tables, as_recording
from wedgewatch.collectors.rings.ring_records import LAUNCH_QUEUE, NS, Names, records
from wedgewatch.collectors.rings.ring_status import RingStatus, RingVitals
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.history import Recording
from wedgewatch.evidence.process import Process
from wedgewatch.evidence.stacks import StackDump
from wedgewatch.recorder import layout

Blob = TypeVar("Blob")
BLOB_RETRIES = 3
_NO_TRAPS = os.O_NONBLOCK | os.O_NOFOLLOW  # in another user's folder, a ring may be a FIFO or a link
_IDENTITY = set(Process.__struct_fields__) & set(RingStatus.__struct_fields__)


class RingFile:
    """One ring on disk. It keeps what changes rarely, so that a watcher can read it again cheaply."""

    def __init__(self, path: Path, keep_open: bool = False) -> None:
        """With `keep_open`, the ring can still be read after its file has been removed."""
        self.path = path
        self.inode = 0
        self.removed = False
        self.has_writer: bool | None = None  # None if the ring can't tell
        self._keep_open = keep_open
        self._file: io.FileIO | None = None
        self.refresh()

    def _forget(self) -> None:
        self._blobs: dict[int, tuple[int, Any]] = {}
        self._names, self._names_read = Names(), 0
        self._lanes_used = 1

    @contextlib.contextmanager
    def _open(self) -> Iterator[int]:
        try:
            self.removed = False
            file = self._file if self._file and self._inode_at_path() == self.inode else self._reopen()
            try:
                yield file.fileno()
            finally:
                if not self._keep_open:
                    self.close()
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}") from None
        except (ValueError, IndexError, msgspec.MsgspecError) as error:
            raise InputError(f"{self.path}: the ring is damaged ({error})") from None

    def _inode_at_path(self) -> int | None:
        try:
            return os.lstat(self.path).st_ino
        except FileNotFoundError:
            return None

    def _reopen(self) -> io.FileIO:
        try:
            file = io.FileIO(self.path, opener=lambda path, flags: os.open(path, flags | _NO_TRAPS))
        except FileNotFoundError:
            self.removed = True
            if self._file is None:
                raise
            return self._file
        self.close()
        self._file = file
        return file

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    def refresh(self) -> None:
        """Reads the header, the feeds and the lanes into `words`, and the status if it has changed."""
        with self._open() as descriptor:
            self._refresh(descriptor)

    def _refresh(self, descriptor: int) -> None:
        info = os.fstat(descriptor)
        if not stat.S_ISREG(info.st_mode):
            raise InputError(f"{self.path}: not a regular file")
        if info.st_ino != self.inode:  # its writer has made it again
            self._forget()
        self.owner, self.inode, self.size = info.st_uid, info.st_ino, 512 * info.st_blocks
        # The lock comes first: a process that is gone by then has written all that it will.
        locked = self._is_locked(descriptor)
        if self.has_writer:
            self.has_writer = locked
        self.read_at = time.monotonic()
        data = os.pread(descriptor, 8 * (layout.LANES_AT + self._lanes_used * layout.LANE_WORDS), 0)
        self._check_preamble(data, info.st_size)
        self.words = memoryview(data).cast("Q")
        if self._lanes_used < min(self.words[layout.LANES_USED], layout.LANES):
            self._lanes_used = min(self.words[layout.LANES_USED], layout.LANES)
            return self._refresh(descriptor)
        self.status = self._blob(descriptor, layout.STATUS_AT, layout.STATUS_VERSION, RingStatus)
        self.has_writer = locked if self.status.locked else None

    def _is_locked(self, descriptor: int) -> bool | None:
        try:
            if layout.is_locked(descriptor):
                return True
        except (OSError, ImportError):  # a copy, on a file system or a system without locks
            return None
        # A writer lets go of the old file just after it has put a new one in its place.
        return self._inode_at_path() not in (None, self.inode)

    def _check_preamble(self, data: bytes, size: int) -> None:
        if not layout.MAGIC.startswith(data[: len(layout.MAGIC)]):
            raise InputError(f"{self.path}: not a wedgewatch ring")
        if len(data) < layout.PREAMBLE.size:
            raise InputError(f"{self.path}: the ring is truncated ({size} bytes)")
        _, version, self.history = layout.PREAMBLE.unpack_from(data)
        if version > layout.VERSION:
            raise InputError(
                f"{self.path}: the ring has the newer format version {version}, and this wedgewatch"
                f" reads up to {layout.VERSION}; upgrade wedgewatch"
            )
        if not layout.MIN_HISTORY <= self.history <= layout.MAX_HISTORY:
            raise ValueError(f"a history of {self.history} entries")
        if size < layout.file_size(self.history):
            raise InputError(
                f"{self.path}: the ring is truncated ({size} of {layout.file_size(self.history)} bytes)"
            )

    def _blob(self, descriptor: int, at: int, version_word: int, shape: type[Blob]) -> Blob:
        version = self.words[version_word]
        if at not in self._blobs or self._blobs[at][0] < version:
            if version == 0 and shape is RingVitals:
                return shape()
            for attempt in range(2 * BLOB_RETRIES):  # the latest area first, then the other
                start = 8 * at + (version + attempt) % 2 * layout.BLOB_BYTES
                header = os.pread(descriptor, layout.BLOB_HEADER.size, start).ljust(layout.BLOB_HEADER.size)
                length, check, found = layout.BLOB_HEADER.unpack(header)
                data = os.pread(descriptor, min(length, layout.BLOB_BYTES), start + len(header))
                if length and crc32(data, found & 0xFFFFFFFF) == check:
                    self._blobs[at] = (found, msgspec.json.decode(data, type=shape))
                    break
        if at not in self._blobs:
            raise ValueError("its status fails its checksum")
        blob: Blob = self._blobs[at][1]
        return blob

    def time_of(self, word: int) -> float:
        return self.words[word] * NS

    @property
    def id(self) -> str:
        return f"{self.status.host}:{self.status.pid}"

    def read(
        self, tail: int | None = None, agreements: int | None = None, now: float | None = None
    ) -> Process:
        """Reads the process, with only the last `tail` ops if given. `now` is the clock of a copied ring."""
        with self._open() as descriptor:
            self._refresh(descriptor)
            recording, vitals = self._recording(descriptor, tail, agreements, now or self.read_at)
        status = self.status
        wall = (
            recording.heartbeat + status.wall_offset if recording.heartbeat and status.wall_offset else None
        )
        process = Process(
            id=self.id,
            recording=recording,
            dumps=[StackDump("self-report", vitals.stacks, wall)] if vitals.stacks else [],
            **{field: getattr(status, field) for field in _IDENTITY},
        )
        return redact.scrub(process)

    def _recording(
        self, descriptor: int, tail: int | None, agreements: int | None, now: float
    ) -> tuple[Recording, RingVitals]:
        words, status = self.words, self.status
        used = min(words[layout.CHANNELS_USED], layout.CHANNELS)
        counts = os.pread(descriptor, 8 * used * layout.CHANNEL_WORDS, 8 * layout.CHANNELS_AT)
        marks = (
            mark_words.read(self.path, words, counts, now) if status.device_marks not in ("", "off") else None
        )
        history = self._history(descriptor, tail)
        if tail and marks and not marks.is_moving and marks.lag_beyond(records(history)):
            history = self._history(descriptor, self.history)  # the op that holds the GPU is further back
        agreed = self._agreements(descriptor, agreements)
        vitals = self._blob(descriptor, layout.VITALS_AT, layout.VITALS_VERSION, RingVitals)
        if vitals.head != words[layout.HEAD]:
            vitals = replace(vitals, head=None, stacks=[], raised=[], hidden={}, native_ops={})
        tables = Tables(words, status, vitals, self._read_names(descriptor), counts, history, agreed, marks)
        return as_recording(tables, now, whole=tail is None), vitals

    def _history(self, descriptor: int, tail: int | None) -> bytes:
        at, width, length = layout.HISTORY_AT, layout.RECORD_WORDS, self.history
        if tail is not None:
            if tail and self.words[layout.DEVICE_STUCK_SINCE]:
                # The op that holds the GPU may lie far behind the host, and a replay leaves several records.
                tail = max(tail, 4 * LAUNCH_QUEUE)
            return _latest(descriptor, at, width, length, self.words[layout.HEAD], tail)
        live = os.pread(descriptor, 8 * width * length, 8 * at)
        # The live records come last, so that they replace their older copies.
        return os.pread(descriptor, 8 * width * length, 8 * (at + width * length)) + live

    def _agreements(self, descriptor: int, tail: int | None) -> bytes:
        at, width, head = layout.AGREEMENTS_AT, layout.AGREEMENT_WORDS, self.words[layout.AGREE_HEAD]
        if tail is not None or not head:
            return _latest(descriptor, at, width, layout.AGREEMENTS, head, tail or 0)
        return os.pread(descriptor, 8 * (layout.HISTORY_AT - at), 8 * at)

    def _read_names(self, descriptor: int) -> Names:
        used = int.from_bytes(os.pread(descriptor, 8, 8 * layout.NAMES_USED), "little")
        if (fresh := min(used, layout.NAMES_BYTES) - self._names_read) > 0:
            data = os.pread(descriptor, fresh, 8 * layout.NAMES_AT + self._names_read)
            *lines, _ = data.partition(b"\0")[0].split(b"\n")
            self._names.update(enumerate((line.decode(errors="replace") for line in lines), len(self._names)))
            self._names_read += sum(map(len, lines)) + len(lines)
        return self._names


def _latest(descriptor: int, at: int, width: int, length: int, head: int, count: int) -> bytes:
    """The last `count` rows of a circular table, in which row number n lies at n modulo its length."""
    count = min(count, head, length)
    if not count:
        return b""
    first = (head - count + 1) % length
    before_wrap = min(count, length - first)
    data = os.pread(descriptor, 8 * width * before_wrap, 8 * (at + width * first))
    if count > before_wrap:
        data += os.pread(descriptor, 8 * width * (count - before_wrap), 8 * at)
    return data
