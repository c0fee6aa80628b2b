"""A dump as torch writes it. Fields that no verdict needs are left out."""

from typing import Annotated, Any

import msgspec

from wedgewatch.collectors.sources import limits

Count = Annotated[int, msgspec.Meta(ge=-1, le=(1 << 63) - 1)]
Name = Annotated[str, msgspec.Meta(max_length=1000)]
Sizes = tuple[Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)], ...]
Rank = Annotated[int, msgspec.Meta(ge=0, lt=limits.PROCESSES)]


class Entry(msgspec.Struct, gc=False):
    process_group: tuple[Name, Name]
    profiling_name: Name
    collective_seq_id: Count
    p2p_seq_id: Count = 0
    record_id: Count | None = None
    pg_id: Count | None = None
    time_created_ns: Count = 0
    time_discovered_completed_ns: Count | None = None
    timeout_ms: Count = 0
    state: Name = "scheduled"
    retired: bool = False
    input_sizes: Sizes = ()
    output_sizes: Sizes = ()
    input_dtypes: tuple[Name, ...] = ()
    frames: Any = None  # the bulk of a dump, of which one frame is read


class _Config(msgspec.Struct):
    ranks: str | tuple[Rank, ...] = ()
    desc: Name = ""


class _Status(msgspec.Struct):
    last_enqueued_collective: Count = -1
    last_completed_collective: Count = -1


class Document(msgspec.Struct):
    """Decode it with strict=False: the JSON form has its counts as strings."""

    pg_config: dict[Name, _Config] = {}
    pg_status: dict[Count, _Status] = {}
    entries: list[Entry] = []
