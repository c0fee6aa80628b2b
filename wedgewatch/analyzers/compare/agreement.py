"""Compares the values that ranks passed to `agree`."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, groupby

from wedgewatch.analyzers.compare.alignment import odd_ones_out
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.report.phrases import at, duration, verb, who
from wedgewatch.evidence.history import Agreement
from wedgewatch.evidence.table import column


@dataclass(slots=True)
class Step:
    """What the ranks gave at one step. It keeps one call, since a large job has millions."""

    first: Agreement  # of the first process
    shared: set[int]  # the digests that all have given
    callers: list[list[ProcessView]] = field(default_factory=list)  # in lists that made the same calls
    digests: list[int] = field(default_factory=list)  # the last of each list
    strict: bool = False

    def add(self, processes: list[ProcessView], entries: list[Agreement]) -> None:
        # A rank may give several values for one step, and be caught between two of them.
        self.shared &= {entry.digest for entry in entries}
        last, usual = entries[-1], self.first.digest
        self.callers.append(processes)
        self.digests.append(usual if last.digest == usual else last.digest)  # one object for equal ones
        self.strict |= last.strict


@dataclass
class Disagreement:
    name: str
    scope: tuple[object, ...]
    odd: list[ProcessView]
    first: Agreement
    began_ago: float
    agreed_before: int | None  # the last step known to agree before it
    ended: Agreement | None  # the first step that agreed again
    lasted: float
    strict: bool

    def describe(self) -> str:
        step = self.first.step
        exact = self.agreed_before is not None and step - self.agreed_before <= 1
        start = f"step {step}" if exact else f"step {step} or earlier"
        if not exact and self.agreed_before is not None:
            start += f" (they agreed at step {self.agreed_before})"
        when = f"{start}{at(self.first.site)}, {duration(self.began_ago)} ago"
        text = f'"{self.name}" first differed on {who(self.odd)} at {when}'
        if self.ended is None:
            return f"{text}, and still differs."
        return f"{text}; the ranks agreed again at step {self.ended.step}, after {duration(self.lasted)}."


def disagreements(job: Job) -> list[Disagreement]:
    """Returns each run of steps at which ranks gave different values, the earliest first."""
    series: dict[tuple[str, tuple[object, ...]], dict[int, Step]] = defaultdict(dict)
    for _, alike in groupby(job.processes, _all_but_times):
        process, *_ = processes = list(alike)
        for (name, members), calls in _calls_of(process).items():
            steps = series[name, (process.world, members or process.info.replica)]
            for number, entries in calls.items():
                if number not in steps:
                    steps[number] = Step(entries[0], {entry.digest for entry in entries})
                steps[number].add(processes, entries)
    found = [run for (name, scope), steps in series.items() for run in _runs(name, scope, steps)]
    return sorted(found, key=lambda run: -run.began_ago)


def _all_but_times(process: ProcessView) -> list[object]:
    """Returns a process's calls without their times. Neighbours mostly match, and one is read for all."""
    fields = ("step", "digest", "name", "members", "strict")
    return [process.world, process.info.replica, *(column(process.recording.agreements, f) for f in fields)]


def _calls_of(process: ProcessView) -> dict[tuple[str, tuple[int, ...]], dict[int, list[Agreement]]]:
    """Returns its calls of `agree` by name and members, then by step."""
    calls: dict[tuple[str, tuple[int, ...]], dict[int, list[Agreement]]] = {}
    by_identity: dict[tuple[str, int], dict[int, list[Agreement]]] = {}  # spares hashing a large tuple
    for entry in process.recording.agreements:
        key = (entry.name, id(entry.members))
        if key not in by_identity:
            by_identity[key] = calls.setdefault((entry.name, entry.members), {})
        by_identity[key].setdefault(entry.step, []).append(entry)
    return calls


def _runs(name: str, scope: tuple[object, ...], steps: dict[int, Step]) -> list[Disagreement]:
    runs: list[Disagreement] = []
    agreed, current = None, None
    for number in sorted(steps):
        step = steps[number]
        if len(step.callers) == len(step.callers[0]) == 1:
            continue
        process, entry = step.callers[0][0], step.first
        if not step.shared:
            if current is None:
                sides = defaultdict[int, list[ProcessView]](list)
                for others, digest in zip(step.callers, step.digests, strict=True):
                    sides[digest] += others
                odd, ago = odd_ones_out(list(sides.values())), process.age(entry.at)
                current = Disagreement(name, scope, odd, entry, ago, agreed, None, ago, False)
                runs.append(current)
            current.strict |= step.strict
        elif current is None:
            agreed = number
        elif set(current.odd).issubset(chain(*step.callers)):  # the others may be ahead of the odd rank
            current.ended, current.lasted = entry, current.began_ago - process.age(entry.at)
            agreed, current = number, None
    return runs


def lone_values(job: Job) -> list[str]:
    """Warns of values that are compared within a group of one, which keeps nobody in step."""
    alike: dict[tuple[str, int, int | None, int], list[ProcessView]] = defaultdict(list)
    for process in job.processes:
        if 1 not in map(len, column(process.recording.agreements, "members")):
            continue
        by_name = defaultdict(list)
        for entry in process.recording.agreements:
            by_name[entry.name].append(entry)
        for name, entries in by_name.items():
            phases = [(lone, next(run).step) for lone, run in groupby(entries, lambda e: len(e.members) == 1)]
            starts = [index for index, (lone, _) in enumerate(phases) if lone]
            if starts:
                end = phases[starts[-1] + 1][1] if starts[-1] + 1 < len(phases) else None
                alike[name, phases[starts[-1]][1], end, len(starts)].append(process)
    lines = []
    for (name, start, end, times), processes in list(alike.items())[:3]:
        span = (
            f"has covered one rank only since step {start}"
            if end is None
            else f"covered one rank only from step {start} until step {end}"
        )
        again = f"; that is the latest of {times} such spells" if times > 1 else ""
        lines.append(
            f'On {who(processes)}, "{name}" {span}, so {verb(processes, "it", "each")}'
            f" is compared with nobody{again}."
        )
    return lines
