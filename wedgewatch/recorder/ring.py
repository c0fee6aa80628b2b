"""The writer's side of a ring file: creating it, and the parts of it that change rarely."""

import contextlib
import json
import mmap
import os
import stat
import threading
import time
import zlib
from pathlib import Path
from typing import Any

from wedgewatch.recorder import extension, layout, names, spare


def private_folder(path: Path) -> None:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    # /dev/shm is open to all, so another user could have made the folder first.
    info = path.stat()
    if os.geteuid() != 0 and info.st_uid not in (0, os.geteuid()) and not info.st_mode & stat.S_ISVTX:
        raise PermissionError(f"{path} belongs to another user")


class Ring:
    def __init__(self, run_dir: Path, history: int, status: dict[str, Any]) -> None:
        self.pid = os.getpid()
        self.history, self.quarter = history, history // 4
        self.status = status
        self.lock = threading.RLock()  # for rare changes; no stamp takes it
        self.path = run_dir / f"{self.pid}-{os.urandom(4).hex()}{layout.SUFFIX}"
        status["path"] = str(self.path)  # tells a copy from the live file
        status["stamp"] = extension.NAME
        self.writer: extension.c.Writer | None = None  # set with the tables, if the stamp in C is in use
        private_folder(run_dir)
        draft = self.path.with_suffix(".draft")
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # Without reserved pages, a store to a full tmpfs would kill the process with SIGBUS.
            os.posix_fallocate(descriptor, 0, layout.file_size(history))
            self._use(mmap.mmap(descriptor, layout.file_size(history)))
            layout.PREAMBLE.pack_into(self.bytes, 0, layout.MAGIC, layout.VERSION, history)
            self.words[layout.HEARTBEAT] = time.monotonic_ns()
            names.mirror(self._write_names)
            self.publish()
            draft.rename(self.path)
            with contextlib.suppress(OSError):
                spare.hold(self.path)
        finally:
            os.close(descriptor)
            draft.unlink(missing_ok=True)

    def _use(self, memory: mmap.mmap) -> None:
        self.bytes = memory
        self.words = memoryview(memory).cast("Q")

    def detach(self) -> None:
        """Sends later writes nowhere, such as the end of a stamp that was open across a fork."""
        self._use(mmap.mmap(-1, len(self.bytes), flags=mmap.MAP_PRIVATE))
        if self.writer is not None:
            self.writer.detach(self.bytes)
        self.lock = threading.RLock()

    def _write_names(self, offset: int, data: bytes) -> None:
        start = 8 * layout.NAMES_AT + offset
        self.bytes[start : start + len(data)] = data
        self.words[layout.NAMES_USED] = offset + len(data)

    def publish(self, **changes: Any) -> None:
        """Writes the status: identity, thresholds, groups, graces and notes."""
        with self.lock:
            self.status.update(changes)
            self._write_blob(layout.STATUS_AT, layout.STATUS_VERSION, self.status)

    def publish_vitals(self, vitals: dict[str, Any]) -> None:
        """For the watchdog thread alone, which therefore needs no lock."""
        self._write_blob(layout.VITALS_AT, layout.VITALS_VERSION, vitals)

    def _write_blob(self, at: int, version_word: int, content: dict[str, Any]) -> None:
        data = json.dumps(content, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")
        version = self.words[version_word] + 1
        blob = layout.BLOB_HEADER.pack(len(data), zlib.crc32(data, version), version) + data
        if len(blob) > layout.BLOB_BYTES:
            raise ValueError(f"{len(blob)} bytes of status don't fit into the ring")
        start = 8 * at + version % 2 * layout.BLOB_BYTES
        self.bytes[start : start + len(blob)] = blob
        self.words[version_word] = version
