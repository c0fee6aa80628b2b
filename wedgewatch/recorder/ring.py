"""The writer's side of a ring file: creating it, and the parts of it that change rarely."""

import json
import os
import stat
import threading
import time
import zlib
from pathlib import Path
from typing import Any

from wedgewatch import debug
from wedgewatch.recorder import extension, layout, names
from wedgewatch.recorder.mapping import Mapping

# The bytes that a ring takes from the start, so that a full tmpfs leaves room for what matters most.
_RESERVED = (
    (0, 8 * (layout.LANES_AT + 6 * layout.LANE_WORDS)),
    (8 * layout.CHANNELS_AT, 2048),
    (8 * layout.NAMES_AT, 6144),
    *((8 * layout.STATUS_AT + area * layout.BLOB_BYTES, 4096) for area in range(4)),  # and the vitals
    (8 * layout.HISTORY_AT, 32768),
)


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
        self.mapping = Mapping(layout.file_size(history))
        self.bytes, self.words = self.mapping.bytes, memoryview(self.mapping.bytes).cast("Q")
        self.write_constants()

    def write_constants(self) -> None:
        """The preamble, the names and the status, all of which this process also knows by heart."""
        layout.PREAMBLE.pack_into(self.bytes, 0, layout.MAGIC, layout.VERSION, self.history)
        self.words[layout.HEARTBEAT] = time.monotonic_ns()
        names.mirror(self._write_names)
        self.publish()

    def make_file(self) -> None:
        """Shows the ring to readers, in a new file. Until this has succeeded, stamps stay in this process."""
        private_folder(self.path.parent)
        self.mapping.move_to(self.path, _RESERVED)
        with debug.suppress(OSError), open(self.path, "rb") as file:
            # Some file systems have no locks, and a sandbox may end one with its descriptor.
            self.publish(locked=layout.is_locked(file.fileno()))

    def detach(self) -> None:
        """Sends later writes nowhere, such as the end of a stamp that was open across a fork."""
        self.mapping.close()
        if self.writer is not None:
            self.writer.detach(self.bytes)
        self.lock = threading.RLock()

    def _write_names(self, offset: int, data: bytes) -> None:
        start = 8 * layout.NAMES_AT + offset
        self.bytes[start : start + len(data)] = data
        self.words[layout.NAMES_USED] = offset + len(data)

    @property
    def stamping_tids(self) -> set[int]:
        """The kernel's ids of the threads that have a lane."""
        words = self.words
        return {words[layout.LANES_AT + n * layout.LANE_WORDS] for n in range(words[layout.LANES_USED])}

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
