"""What a rule concludes. `analyze` turns the first one that fits into the verdict."""

from dataclasses import dataclass, field

from wedgewatch.analyzers.member import Member
from wedgewatch.evidence.process import Trigger
from wedgewatch.evidence.verdict import Confidence, Difference, VerdictKind


@dataclass
class Finding:
    verdict: VerdictKind
    cause: str
    confidence: Confidence
    summary: str
    culprits: list[Member] = field(default_factory=list)
    alarm: Trigger | None = None  # what justifies an alarm, if anything does
    may_pass: bool = False  # it can end by itself, so it is only a warning
    evidence: list[str] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)  # before the usual ones for its cause
    difference: Difference | None = None
    waiters: list[Member] = field(default_factory=list)  # besides those with an open wait
    states: dict[Member, str] = field(default_factory=dict)  # where a rule knows better than "running"
    doing: dict[Member, str] = field(default_factory=dict)
    sites: dict[Member, str] = field(default_factory=dict)  # where a rule knows better than the last stamp
