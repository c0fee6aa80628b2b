"""What was read from inside the GPUs, in words: snapshots rank beside rank, races, and core dumps."""

from collections import defaultdict
from typing import NamedTuple

from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.report.phrases import at, count, listed, who
from wedgewatch.evidence.probes import StableCount

MOST_NAMES = 4
MOST_SIDES = 8
MOST_VALUES = 8  # in a line; a report's table has more


class Side(NamedTuple):
    processes: list[ProcessView]
    values: tuple[str, ...]


class Comparison(NamedTuple):
    """One name's snapshots, with the processes that have the same values on one side."""

    name: str
    dtype: str
    sides: list[Side]  # the fewest processes first
    differing: list[int]  # the places at which the sides differ

    def places(self, most: int) -> list[int]:
        """Those to show: all of a short tensor, and otherwise where the sides differ."""
        everywhere = list(range(max(len(side.values) for side in self.sides)))
        return everywhere if len(everywhere) <= most else (self.differing or everywhere)[:most]

    def row(self, side: Side, most: int) -> list[str]:
        return [side.values[place] if place < len(side.values) else "-" for place in self.places(most)]


def compare_snapshots(job: Job) -> list[Comparison]:
    """Those that differ come first."""
    by_name: dict[tuple[str, str], dict[tuple[str, ...], list[ProcessView]]] = defaultdict(dict)
    for process in job.processes:
        for snapshot in process.info.snapshots:
            if snapshot.values:
                by_name[snapshot.name, snapshot.dtype].setdefault(tuple(snapshot.values), []).append(process)
    found = []
    for (name, dtype), alike in by_name.items():
        sides = sorted((Side(them, values) for values, them in alike.items()), key=lambda s: len(s.processes))
        places = range(max(map(len, alike)))
        differing = [place for place in places if len({values[place : place + 1] for values in alike}) > 1]
        found.append(Comparison(name, dtype, sides, differing))
    return sorted(found, key=lambda each: not each.differing)


def snapshot_lines(job: Job) -> list[str]:
    lines = []
    for each in compare_snapshots(job)[:MOST_NAMES]:
        places, length = each.places(MOST_VALUES), max(len(side.values) for side in each.sides)
        which = (
            ""
            if len(places) == length
            else f", at element{'s' * (len(places) > 1)} {', '.join(map(str, places))} of {length:,}"
        )
        sides = [
            f"{who(s.processes)}: [{' '.join(each.row(s, MOST_VALUES))}]" for s in each.sides[:MOST_SIDES]
        ]
        sides += [f"{len(each.sides) - MOST_SIDES} more"] * (len(each.sides) > MOST_SIDES)
        lines.append(f"Snapshot {each.name}{which}: {'; '.join(sides)}.")
    return lines


def _stable_blocks(job: Job) -> dict[str, list[tuple[ProcessView, StableCount]]]:
    return grouped((each.name, (p, each)) for p in job.processes for each in p.recording.stable)


def races(job: Job) -> list[str]:
    lines = []
    for name, counts in _stable_blocks(job).items():
        if raced := [(process, counted) for process, counted in counts if counted.changed]:
            changed, hit, blocks = (
                sum(getattr(c, f) for _, c in raced) for f in ("changed", "raced", "blocks")
            )
            lines.append(
                f"A race on {who(process for process, _ in raced)}: {count(changed, 'element')} of {name}"
                f" changed inside the stable block{at(raced[0][1].site)},"
                f" in {hit:,} of {count(blocks, 'run')}."
            )
    return lines[:MOST_NAMES]


def ruled_out(job: Job) -> list[str]:
    """Of the finished blocks only: the race may lie in the one that is stuck."""
    return [
        f"An earlier race on {name}: nothing changed in {count(blocks, 'finished run')} of its stable block."
        for name, counts in _stable_blocks(job).items()
        if (blocks := sum(c.blocks for _, c in counts)) and not any(c.changed for _, c in counts)
    ][:MOST_NAMES]


def gaps(job: Job) -> list[str]:
    failed = ((p, snapshot) for p in job.processes for snapshot in p.info.snapshots if snapshot.problem)
    alike = grouped(((snapshot.name, snapshot.problem), process) for process, snapshot in failed)
    lines = [f"snapshot {name} of {who(them)}: {problem}" for (name, problem), them in alike.items()]
    for dump in job.evidence.core_dumps:
        if dump.problem:
            start = f"; its start is in {dump.file}" if dump.file else ""
            lines.append(f"the GPU core dump of {_owner(job, dump.process)}: {dump.problem}{start}")
    return lines


def core_dump_steps(job: Job) -> list[str]:
    whole = [dump for dump in job.evidence.core_dumps if not dump.problem]
    if not whole:
        return []
    first, rest = whole[0], [_owner(job, dump.process) for dump in whole[1:]]
    size = f"{first.nbytes / 1e6:,.1f} MB"
    command = first.viewer.replace("{file}", first.file) or first.file
    more = f" The specimen also names a dump of {listed(rest)}." * bool(rest)
    return [f"Open the GPU core dump of {_owner(job, first.process)} ({size}): `{command}`.{more}"]


def _owner(job: Job, process_id: str) -> str:
    return next((who([process]) for process in job.processes if process.id == process_id), process_id)
