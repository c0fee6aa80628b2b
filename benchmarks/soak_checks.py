"""What the soak's ranks are known to do, and how to tell a torn record or a leak by that."""

from collections.abc import Iterator
from statistics import median_low
from typing import NamedTuple

from wedgewatch.evidence.history import Op, Recording

STALL_AFTER = 10
IDLE_EVERY = 120  # seconds


class Plan(NamedTuple):
    collective: str
    dtype: str
    length: int


def planned(seq: int) -> Plan:
    """On the groups "collectives" and "ring", an op follows from its sequence number."""
    return Plan(
        "all_reduce" if seq % 3 else "broadcast", "float32" if seq % 2 else "float64", 1 + seq * 37 % 251
    )


def torn_records(recording: Recording) -> Iterator[Op]:
    """Judges by content alone, and owes nothing to the ring's checksums."""
    labels = {group.name: group.label for group in recording.groups}
    latest: dict[tuple[str, str], Op] = {}
    for op in recording.ops:
        before, latest[op.group, op.kind] = latest.get((op.group, op.kind)), op
        if op.group and before and not (before.seq < op.seq and before.posted < op.posted):
            yield op
    for op in (*recording.ops, *(wait.op for wait in recording.waits)):
        if labels.get(op.group) in ("collectives", "ring"):
            plan = planned(op.seq)
            name = plan.collective if labels[op.group] == "collectives" else op.kind
            nbytes = plan.length * int(plan.dtype[-2:]) // 8
            if (op.name, op.dtype, op.nbytes) != (name, plan.dtype, nbytes):
                yield op


def growth(rounds: list[dict], measure: str) -> int:
    """From the second fifth of the run to the last. The first is left for warming up."""
    values, fifth = [line[measure] for line in rounds], max(len(rounds) // 5, 1)
    return median_low(values[-fifth:]) - median_low(values[fifth : 2 * fifth])
