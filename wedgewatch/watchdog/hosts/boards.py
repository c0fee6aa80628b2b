"""Keys and values in a torch TCP store, beside a torch file store, or in Ray's. Any call here may block."""

import math
import os
import socket
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from wedgewatch import debug
from wedgewatch.collectors.jobs import side_files
from wedgewatch.watchdog.hosts.address import Address

TIMEOUT = 2.0
_PREFIX = "wedgewatch-1"  # the version of the exchange


class Board(Protocol):
    def put(self, key: str, value: bytes) -> None: ...

    def get(self, keys: list[str]) -> list[bytes]:
        """Empty for a key that was never put."""

    def append(self, key: str, value: bytes) -> None:
        """It may lose a race, so the caller checks."""
        self.put(key, self.get([key])[0] + value)

    def drop(self, keys: list[str]) -> None: ...


def load(address: Address) -> None:
    """The slow imports, so that they count against no deadline."""
    if address.scheme == "ray":
        os.environ["RAY_BACKEND_LOG_LEVEL"] = "fatal"
        import ray  # noqa: F401


def connect(address: Address) -> Board:
    kinds: dict[str, Callable[[str, str], Board]] = {"tcp": TcpBoard, "file": FileBoard, "ray": RayBoard}
    return kinds[address.scheme](address.place, f"{_PREFIX}.{address.name}.")


class TcpBoard(Board):
    """Speaks the protocol of torch's `TCPStore` itself: importing torch takes seconds, and 200 MB.

    A request is its number in one byte, and then its arguments. A string is its length in 8 bytes, and then
    its bytes. See torch/csrc/distributed/c10d/TCPStoreBackend.hpp; the numbers have stood since torch 2.2.
    """

    _VALIDATE, _SET, _COMPARE_SET, _APPEND, _MULTI_GET = 0, 1, 2, 9, 10
    _MAGIC = 0x3C85F7CE
    _LONGEST_VALUE = 8 << 20

    def __init__(self, place: str, prefix: str) -> None:
        host, _, port = place.rpartition(":")
        self._socket = socket.create_connection((host.strip("[]"), int(port)), TIMEOUT)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(struct.pack("=BI", self._VALIDATE, self._MAGIC))
        self._replies = self._socket.makefile("rb")
        self._prefix = f"/{prefix}"  # as torch's own client names its keys
        self._present: set[str] = set()

    def _send(self, request: int, *strings: bytes, counted: bool = False) -> None:
        head = struct.pack("=BQ", request, len(strings)) if counted else bytes([request])
        self._socket.sendall(head + b"".join(struct.pack("=Q", len(each)) + each for each in strings))

    def _receive(self) -> bytes:
        head = self._replies.read(8)
        length = struct.unpack("=Q", head)[0] if len(head) == 8 else math.inf
        if length > self._LONGEST_VALUE or len(value := self._replies.read(int(length))) < length:
            raise ConnectionError("it has closed the connection, or is no torch store")
        return value

    def _name(self, key: str) -> bytes:
        return (self._prefix + key).encode()

    def put(self, key: str, value: bytes) -> None:
        self._send(self._SET, self._name(key), value)

    def get(self, keys: list[str]) -> list[bytes]:
        for key in set(keys) - self._present:  # the store fails a get of an absent key, so it is made, empty
            self._send(self._COMPARE_SET, self._name(key), b"", b"")
            self._receive()
            self._present.add(key)
        if keys:
            self._send(self._MULTI_GET, *map(self._name, keys), counted=True)
        return [self._receive() for _ in keys]

    def append(self, key: str, value: bytes) -> None:
        self._send(self._APPEND, self._name(key), value)

    def drop(self, keys: list[str]) -> None:
        for key in keys:
            self.put(key, b"")  # another host's get would fail on a deleted key


class FileBoard(Board):
    """A file for each key. torch's own file only grows, and the last to close it removes it."""

    def __init__(self, place: str, prefix: str) -> None:
        self._folder, self._prefix = Path(f"{place}.wedgewatch"), prefix
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if self._folder.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{self._folder} belongs to another user")

    def put(self, key: str, value: bytes) -> None:
        side_files.write(self._folder / (self._prefix + key), value, os.geteuid())

    def get(self, keys: list[str]) -> list[bytes]:
        values = dict.fromkeys(keys, b"")
        for key in keys:
            with debug.suppress(FileNotFoundError):
                values[key] = side_files.read(self._folder / (self._prefix + key))
        return [values[key] for key in keys]

    def drop(self, keys: list[str]) -> None:
        for key in keys:
            (self._folder / (self._prefix + key)).unlink(missing_ok=True)
        with debug.suppress(OSError):
            self._folder.rmdir()


class RayBoard(Board):
    """A bare client of the cluster's store: `ray.init` would start a driver, and a job of its own."""

    def __init__(self, place: str, prefix: str) -> None:
        from ray._raylet import GcsClient

        self._client, self._space = GcsClient(address=place), prefix.encode()

    def put(self, key: str, value: bytes) -> None:
        self._client.internal_kv_put(key.encode(), value, True, self._space, TIMEOUT)

    def get(self, keys: list[str]) -> list[bytes]:
        found = self._client.internal_kv_multi_get([key.encode() for key in keys], self._space, TIMEOUT)
        return [found.get(key.encode(), b"") for key in keys]

    def drop(self, keys: list[str]) -> None:
        for key in keys:
            self._client.internal_kv_del(key.encode(), False, self._space, TIMEOUT)
