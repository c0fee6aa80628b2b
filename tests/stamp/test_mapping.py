"""The memory that GPUs write their marks to, with each build of the C code that a checkout may hold."""

import ctypes
import mmap
from types import SimpleNamespace

import pytest

from wedgewatch.recorder import mapping


@pytest.mark.parametrize("build", ["current", "old", "absent"])
def test_a_file_is_mapped_for_life_and_guarded_where_the_build_can(tmp_path, monkeypatch, build):
    guarded, path = [], tmp_path / "marks"
    builds = {
        "current": SimpleNamespace(guard=None, guard_too=lambda *span: guarded.append(span)),
        "old": SimpleNamespace(guard=None),
        "absent": None,
    }
    monkeypatch.setattr(mapping, "_isolation", builds[build])
    path.write_bytes(bytes(mmap.PAGESIZE))
    with open(path, "r+b") as file:
        address = mapping.map_for_life(mmap.PAGESIZE, file.fileno())
    ctypes.memmove(address, b"mark", 4)
    assert path.read_bytes()[:4] == b"mark"
    assert guarded == [(address, mmap.PAGESIZE)] * (build == "current")
