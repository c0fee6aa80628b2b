"""What a rule concludes. `report` turns the first one that fits into the verdict."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.observation import Basis
from wedgewatch.analyzers.waits.blocked import Blocked
from wedgewatch.evidence.causes import Cause
from wedgewatch.evidence.process import Process, Trigger
from wedgewatch.evidence.verdict import Difference


@dataclass
class Finding:
    cause: Cause
    summary: str
    culprits: list[ProcessView] = field(default_factory=list)
    alarm: Trigger | None = None  # what justifies an alarm, if anything does
    excused: bool = False  # something still works that may end it, whatever its cause
    overdue: bool = False  # it has been excused for as long as it may be
    # The confidence follows from these four.
    basis: Basis = Basis.STAMP  # the weakest that it rests on
    conclusive: bool = False  # nothing that still runs could change it
    unconfirmed: bool = False  # evidence that is missing could overturn it
    looks: int = 0  # at stacks, which all showed the same
    evidence: list[str] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    advice: tuple[str, ...] = ()  # what fits this very wedge, in place of its cause's advice
    # Culprits whose line is another thread's, so that their working thread's wait is beside the point.
    on_other_threads: set[ProcessView] = field(default_factory=set)
    children: dict[ProcessView, list[Process]] = field(default_factory=dict)  # that hold the culprits up
    next_steps: list[str] = field(default_factory=list)  # in place of all advice, where that doesn't fit
    difference: Difference | None = None
    states: dict[ProcessView, str] = field(default_factory=dict)  # where a rule knows better than "running"
    sites: dict[ProcessView, str] = field(default_factory=dict)  # where it knows better than the last stamp

    @property
    def may_pass(self) -> bool:
        """It can end by itself, so it is only a warning."""
        return (self.excused or self.cause.may_pass) and not self.overdue


def weakest(waits: Iterable[Blocked]) -> Basis:
    return min((blocked.seen.basis for blocked in waits), default=Basis.STAMP)
