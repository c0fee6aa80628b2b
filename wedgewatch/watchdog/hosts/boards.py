"""Keys and values in a torch TCP store, beside a torch file store, or in Ray's. Any call here may block."""

import contextlib
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from wedgewatch.collectors import side_files
from wedgewatch.watchdog.hosts.address import Address

TIMEOUT = 2.0
_PREFIX = "wedgewatch-1"  # the version of the exchange


class Board(Protocol):
    def put(self, key: str, value: bytes) -> None: ...

    def get(self, keys: list[str]) -> list[bytes]:
        """Empty for a key that was never put."""

    def append(self, key: str, value: bytes) -> None:
        """It may lose a race, so the caller checks."""

    def drop(self, keys: list[str]) -> None: ...


def load(address: Address) -> None:
    """The slow imports, so that they count against no deadline."""
    if address.scheme == "tcp":
        os.environ["TORCH_CPP_LOG_LEVEL"] = "FATAL"  # or each failed call prints a stack into the job's log
        import torch.distributed  # noqa: F401
    elif address.scheme == "ray":
        os.environ["RAY_BACKEND_LOG_LEVEL"] = "fatal"
        import ray  # noqa: F401


def connect(address: Address) -> Board:
    kinds: dict[str, Callable[[str, str], Board]] = {"tcp": TcpBoard, "file": FileBoard, "ray": RayBoard}
    return kinds[address.scheme](address.place, f"{_PREFIX}.{address.name}.")


class TcpBoard:
    def __init__(self, place: str, prefix: str) -> None:
        from torch.distributed import TCPStore

        host, _, port = place.rpartition(":")
        # With no world size, the store doesn't count this client among the ranks that it waits for.
        self._store = TCPStore(host.strip("[]"), int(port), timeout=timedelta(seconds=TIMEOUT))
        self._prefix = prefix
        self._present: set[str] = set()

    def put(self, key: str, value: bytes) -> None:
        self._store.set(self._prefix + key, value)

    def get(self, keys: list[str]) -> list[bytes]:
        names = [self._prefix + key for key in keys]
        for name in set(names) - self._present:  # a get waits for an absent key, so it is made, empty
            self._store.compare_set(name, "", "")
            self._present.add(name)
        return list(self._store.multi_get(names)) if names else []

    def append(self, key: str, value: bytes) -> None:
        self._store.append(self._prefix + key, value)

    def drop(self, keys: list[str]) -> None:
        for key in keys:
            self.put(key, b"")  # another host's get would wait for a deleted key


class FileBoard:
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
            with contextlib.suppress(FileNotFoundError):
                values[key] = side_files.read(self._folder / (self._prefix + key))
        return [values[key] for key in keys]

    def append(self, key: str, value: bytes) -> None:
        self.put(key, self.get([key])[0] + value)

    def drop(self, keys: list[str]) -> None:
        for key in keys:
            (self._folder / (self._prefix + key)).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._folder.rmdir()


class RayBoard:
    """A bare client of the cluster's store: `ray.init` would start a driver, and a job of its own."""

    def __init__(self, place: str, prefix: str) -> None:
        from ray._raylet import GcsClient

        self._client, self._space = GcsClient(address=place), prefix.encode()

    def put(self, key: str, value: bytes) -> None:
        self._client.internal_kv_put(key.encode(), value, True, self._space, TIMEOUT)

    def get(self, keys: list[str]) -> list[bytes]:
        found = self._client.internal_kv_multi_get([key.encode() for key in keys], self._space, TIMEOUT)
        return [found.get(key.encode(), b"") for key in keys]

    def append(self, key: str, value: bytes) -> None:
        self.put(key, self.get([key])[0] + value)

    def drop(self, keys: list[str]) -> None:
        for key in keys:
            self._client.internal_kv_del(key.encode(), False, self._space, TIMEOUT)
