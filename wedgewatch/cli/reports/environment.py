"""What a maintainer asks first about a job: its versions, topology, GPUs, flags and variables."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.report.phrases import count
from wedgewatch.evidence.process import Evidence, Process
from wedgewatch.evidence.ranks import name_ranks

MOST_COMMANDS, MOST_GROUPS = 3, 8


def describe(evidence: Evidence, job: Job) -> Iterator[tuple[str, list[str]]]:
    """Yields each heading that the evidence can fill, with its lines."""
    processes = evidence.processes
    parts = {
        "Versions": _settings([(p, p.versions) for p in processes], " "),
        "Topology": [*_size(processes), *_groups(job)],
        "GPUs": _gpus(evidence),
        "Commands": _commands(processes),
        "Variables": _settings([(p, p.variables) for p in processes], "="),
    }
    return ((heading, lines) for heading, lines in parts.items() if lines)


def _settings(by_process: Iterable[tuple[Process, Mapping[str, str]]], separator: str) -> list[str]:
    """A value that differs between ranks is a lead, so it comes with the ranks that have it."""
    holders: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for process, values in by_process:
        for name, value in values.items():
            holders[name][value] += [] if process.rank is None else [process.rank]
    return [
        f"{name}{separator}{value}" + (f" ({name_ranks(ranks)})" if len(values) > 1 and ranks else "")
        for name, values in holders.items()
        for value, ranks in list(values.items())[:MOST_GROUPS]
    ]


def _size(processes: list[Process]) -> list[str]:
    ranks = [process for process in processes if process.rank is not None]
    if not ranks:
        return []
    world = max(process.world_size or 0 for process in ranks)
    line = f"{len(ranks)} of {world} ranks seen" if world > len(ranks) else count(len(ranks), "rank")
    if hosts := {process.host for process in ranks} - {""}:
        line += f" on {count(len(hosts), 'host')}"
    sizes: Counter[str] = Counter()
    for process in processes:
        sizes |= {axis: index + 1 for axis, index in process.position.items()}
    return [", ".join([line, *(f"{axis.upper()}={size}" for axis, size in sorted(sizes.items()))])]


def _groups(job: Job) -> list[str]:
    kinds = Counter(
        (
            "unnamed" if group.short_title.startswith("group ") else group.short_title,
            len(group.ranks),
            next((part.backend for part in group.parts.values() if part.backend), ""),
        )
        for group in job.groups
        if len(group.ranks) > 1
    )
    return [
        f"{title}: {count(number, 'group')} of {size} ranks" + (f" on {backend}" if backend else "")
        for (title, size, backend), number in list(kinds.items())[:MOST_GROUPS]
    ]


def _gpus(evidence: Evidence) -> list[str]:
    kinds = Counter((gpu.name, gpu.mig, gpu.driver) for gpu in evidence.gpus if gpu.name or gpu.driver)
    return [
        f"{number} x {name or 'GPU'}" + " with MIG" * mig + (f", driver {driver}" if driver else "")
        for (name, mig, driver), number in kinds.items()
    ]


def _commands(processes: list[Process]) -> list[str]:
    """A worker's title has no flags, so the longest lines are those that started the job."""
    commands = {p.status.command for p in processes if p.status and p.status.command}
    ordered = sorted(commands, key=lambda command: (-command.count(" -"), command))
    return [command for command in ordered[:MOST_COMMANDS] if " -" in command] or ordered[:1]
