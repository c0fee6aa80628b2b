"""Tells the runs of a job apart, in a log that spans restarts and among several such logs.

A log is cut wherever a new run may begin. The parts are joined again unless one surely came after the other,
because the logs of several hosts, one after the other in a file, look much like restarts.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from wedgewatch.collectors.sources import limits, times

if TYPE_CHECKING:
    from wedgewatch.collectors.sources.base import Found

Trouble = Literal["timeout", "store", "death", "stall", "watchdog"]

PAUSE = 60.0  # seconds between two complaints of one kind, after which the second may be a new run's
ONE_INCIDENT = 600.0  # seconds within which different ranks' complaints belong together
NEVER_TWICE = 3600.0  # seconds; a rank that makes the same complaint after so long has been restarted
ANY_TIME_ZONE = 15 * 3600.0  # seconds; clocks of one job's hosts differ by less
_ROTATED = re.compile(r"(.*?)(?:\.(\d{1,3})|[-.](\d{8}[\d-]*|\d{4}-\d\d-\d\d))?(?:\.(?:gz|xz|bz2|zst))?")


class NewRun(Exception):
    """The line that is being read may be the first of a new run."""


@dataclass
class Span:
    """What a part of a log shows of the life of a run."""

    began: float | None = None
    launched: bool = False  # it has a line that a launcher or a server prints once, as it starts
    started: set[int] = field(default_factory=set)  # the ranks that have joined the world
    troubles: set[tuple[Trouble, int | None]] = field(default_factory=set)  # each with its rank
    ended: set[int] = field(default_factory=set)  # the ranks that can't complain again
    first_trouble: float | None = None
    last_trouble: float | None = None
    progress: Counter[int | None] = field(default_factory=Counter)  # lines that show it, by their replica

    def progress_of(self, replica: int | None) -> int:
        """The lines that show one replica's work to advance. None stands for any replica."""
        return self.progress.total() if replica is None else self.progress[replica] + self.progress[None]

    def start(self, raw: str, rank: int | None = None) -> None:
        """Notes that a rank has joined the world or, without one, that the job was launched."""
        long_after = (times.between(self.began, times.time_in(raw)) or 0.0) > NEVER_TWICE
        if self.troubles or (rank is None and (self.progress or long_after)):
            raise NewRun
        self.began = times.time_in(raw) if self.began is None else self.began
        self.launched |= rank is None
        self.started |= set() if rank is None else {rank}

    def trouble(self, kind: Trouble, raw: str, rank: int | None) -> None:
        at = times.time_in(raw)
        paused = abs(times.between(self.last_trouble, at) or 0.0) > PAUSE
        if paused and kind != "stall" and any(kind == known for known, _ in self.troubles):
            raise NewRun
        self.troubles.add((kind, rank))
        if at is not None:
            self.first_trouble = at if self.first_trouble is None else self.first_trouble
            # Lines may come from clocks in different zones, and a run must not end before it began.
            if (times.between(self.first_trouble, at) or 0.0) >= 0:
                self.last_trouble = at

    @property
    def earliest(self) -> float | None:
        return self.first_trouble if self.began is None else self.began

    @property
    def troubled(self) -> set[int]:
        return {rank for _, rank in self.troubles if rank is not None}

    def join(self, other: "Span") -> None:
        self.began = other.began if self.began is None else self.began
        # One host's log may follow another's in a file, so `other` need not be the later part.
        ends = (self.first_trouble, self.last_trouble, other.first_trouble, other.last_trouble)
        if known := [time for time in ends if time is not None]:
            ordered = sorted(known, key=lambda time: times.between(known[0], time) or 0.0)
            self.first_trouble, self.last_trouble = ordered[0], ordered[-1]
        self.launched |= other.launched
        self.started |= other.started
        self.troubles |= other.troubles
        self.ended |= other.ended
        self.progress += other.progress

    def is_before(self, other: "Span", *, in_order: bool) -> bool:
        """Whether `other` is of a later run. `in_order` says that it comes later in one log."""
        gap = times.between(self.last_trouble, other.earliest)
        if not self.troubles:
            later = (times.between(self.began, other.began) or 0.0) >= PAUSE
            return in_order and other.launched and later
        least = 0.0 if in_order else 1.0 if other.began is not None else ONE_INCIDENT
        if (gap or 0.0) < least:
            return False
        apart = times.between(self.last_trouble, other.first_trouble)
        if in_order and other.launched and gap is not None:
            return True
        if apart is not None and abs(apart) < ONE_INCIDENT and self.troubled.isdisjoint(other.troubled):
            return False
        same_kind = {kind for kind, _ in self.troubles} & {kind for kind, _ in other.troubles}
        return bool(
            (in_order and other.launched)
            or self.troubled & other.started
            or (in_order and self.troubled != {rank for _, rank in self.troubles} and self._restarts(other))
            or (self.ended & other.troubled and same_kind)
            or (self.troubles & other.troubles and (apart or 0.0) > NEVER_TWICE)
            or ((same_kind or other.launched or other.started) and (gap or 0.0) > ANY_TIME_ZONE)
        )

    def _restarts(self, other: "Span") -> bool:
        """Every rank that had joined the world joins it again."""
        return bool(self.started) and self.started <= other.started


@dataclass
class Run:
    parts: list["Found"] = field(default_factory=list)
    span: Span = field(default_factory=Span)

    def join(self, other: "Run") -> None:
        self.parts += other.parts
        self.span.join(other.span)


@dataclass
class Runs:
    """The last run, and the latest of the earlier ones that ended in trouble."""

    last: Run = field(default_factory=Run)
    earlier: list[Run] = field(default_factory=list)
    count: int = 1

    def add(self, run: Run) -> None:
        """Adds what comes next in the log."""
        if self.last.span.is_before(run.span, in_order=True):
            self.last, run = run, self.last
        elif not run.span.is_before(self.last.span, in_order=False):
            self.last.join(run)
            return
        self.count += 1
        self.earlier = [*self.earlier, *[run] * bool(run.span.troubles)][-limits.RUNS_KEPT :]


def across_files(logs: list[tuple[str, Runs]]) -> Runs:
    """Takes the runs of each file, by name, and finds the last run of them all."""
    whole, joined = Runs(), _join_rotated(logs)
    earlier = [run for log in joined for run in log.earlier]
    dated = [log.last for log in joined if log.last.span.earliest is not None]
    some_time = dated[0].span.earliest if dated else None
    newest = sorted(dated, key=lambda run: times.between(some_time, run.span.earliest) or 0.0)[-64:]
    over = [run for run in dated if any(run.span.is_before(new.span, in_order=False) for new in newest)]
    ends = {run.span.last_trouble for run in (*earlier, *over)}
    for log in joined:
        # Its own file may not show the restart that followed this trouble.
        ago = (times.between(log.last.span.last_trouble, end) for end in ends)
        if not log.earlier and any(seconds is not None and seconds >= 0 for seconds in ago):
            earlier.append(log.last)
        else:
            whole.last.join(log.last)
    some_time = next((run.span.first_trouble for run in earlier), None)
    for run in sorted(earlier, key=lambda run: times.between(some_time, run.span.first_trouble) or 0.0):
        previous = whole.earlier[-1] if whole.earlier else Run()
        apart = times.between(previous.span.last_trouble, run.span.first_trouble)
        other_files = {part.file for part in previous.parts}.isdisjoint(part.file for part in run.parts)
        if apart is not None and apart < ONE_INCIDENT and other_files:
            previous.join(run)
        else:
            whole.earlier.append(run)
    whole.count = max([len(whole.earlier) + 1, *(log.count for log in joined)])
    del whole.earlier[: -limits.RUNS_KEPT]
    return whole


def _join_rotated(logs: list[tuple[str, Runs]]) -> list[Runs]:
    """Reads `a.log.2.gz`, `a.log.1` and `a.log` as one log."""
    names = {name for name, _ in logs}
    families = defaultdict[object, list[tuple[tuple[bool, int, str], Runs]]](list)
    for place, (name, log) in enumerate(logs):
        match = _ROTATED.fullmatch(name)
        stem, number, date = match.groups() if match and match[1] in names else (place, None, None)
        families[stem].append(((not (number or date), -int(number or 0), date or ""), log))
    joined = []
    for family in families.values():
        first, *later = (log for _, log in sorted(family, key=lambda member: member[0]))
        for log in later:
            for run in (*log.earlier, log.last):
                first.add(run)
        first.count = max([first.count, *(log.count for log in later)])
        joined.append(first)
    return joined
