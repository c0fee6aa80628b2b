"""Accounts for collectives that are issued from C++, out of the hooks' sight.

DDP's reducer, functional collectives and compiled graphs show only in each group's own sequence
number and in torch's flight recorder. The watchdog thread reads those; no stamp pays for it.
"""

import json
import math
import sys
from typing import Any

from wedgewatch.recorder import layout
from wedgewatch.recorder.tables import Tables
from wedgewatch.recorder.torch_groups import KnownGroup, gloo_flight_recorder

OPS_KEPT = 16  # for each group
GROUPS_KEPT = 16
_DTYPES = {
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Byte": ("uint8", 1),
}


def live_groups(tables: Tables) -> list[KnownGroup]:
    return list(tables.groups.live.values()) if tables.groups else []


def ops_issued(tables: Tables) -> int:
    return sum(known.native_seq() or 0 for known in live_groups(tables))


def hidden_counts(tables: Tables) -> dict[int, int]:
    """By group serial. Never too high, since an op is counted before it is posted."""
    counts = {}
    for known in live_groups(tables):
        native = known.native_seq()
        if native is not None:
            counted = (layout.COLLECTIVE, layout.SEND, layout.RECV) if known.on_gloo else (layout.COLLECTIVE,)
            counts[known.serial] = max(native - known.native_offset - _entered(known, counted), 0)
    return counts


def _entered(known: KnownGroup, kinds: tuple[int, ...]) -> int:
    channels = list(known.channels.items())
    return sum(channel.entered for key, channel in channels if key[0] in kinds)


def latest_ops(tables: Tables, hidden: dict[int, int]) -> dict[int, list[dict[str, Any]]]:
    """The flight recorder's last entries of each group, numbered as the hooks would have."""
    by_name: dict[str, list[dict[str, Any]]] = {}
    for entry in gloo_flight_recorder():
        by_name.setdefault(entry["process_group"][0], []).append(entry)
    ops = {}
    for known in live_groups(tables)[-GROUPS_KEPT:]:
        entries = by_name.get(known.entry["name"].partition("#")[0], [])[-OPS_KEPT:]
        if entries and known.serial in hidden:
            total = _entered(known, (layout.COLLECTIVE,)) + hidden[known.serial]
            shift = total - entries[-1]["collective_seq_id"]
            ops[known.serial] = [
                _as_op(entry, shift) for entry in entries if entry["collective_seq_id"] + shift > 0
            ]
    return ops


def _as_op(entry: dict[str, Any], shift: int) -> dict[str, Any]:
    name = entry["profiling_name"].partition(":")[2]
    kinds = entry["input_dtypes"]
    dtype, width = _DTYPES.get(kinds[0], (kinds[0].lower(), 1)) if kinds else ("", 0)
    return {
        "name": name,
        "kind": "collective",
        "seq": entry["collective_seq_id"] + shift,
        "nbytes": width * sum(map(math.prod, entry["input_sizes"])),
        "dtype": dtype,
        "state": "done" if entry["retired"] else "open",
        # Only for these is the input the same on every rank.
        "uneven": name not in ("all_reduce", "broadcast", "reduce"),
    }


def completed_on_device(tables: Tables) -> dict[int, int]:
    """NCCL's own count of completed collectives. The status-only dump touches no CUDA event."""
    on_nccl = [known for known in live_groups(tables) if known.entry["backend"] == "nccl"]
    if not on_nccl:
        return {}
    torch = sys.modules["torch"]
    status = json.loads(torch._C._distributed_c10d._dump_nccl_trace_json(False, False)).get("pg_status", {})
    counts = {}
    for known in on_nccl:
        group = known.group and known.group()
        row = group and status.get(str(group._get_backend(torch.device("cuda")).uid))
        # Sends and receives overwrite the same fields with numbers of their own.
        only_collectives = not _entered(known, (layout.SEND, layout.RECV))
        if row and only_collectives:
            counts[known.serial] = max(int(row["last_completed_collective"]), 0)
    return counts
