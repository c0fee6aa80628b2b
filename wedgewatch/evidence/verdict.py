"""The answer. Its JSON form is a public interface: add to it, never take away."""

from typing import Literal

import msgspec

from wedgewatch.evidence.hosts import Conclusion
from wedgewatch.evidence.process import Trigger

VerdictKind = Literal["deadlock", "livelock", "straggler", "dead_rank", "healthy", "idle", "inconclusive"]
Confidence = Literal["proven", "likely", "weak"]
Severity = Literal["ok", "warning", "critical"]
Role = Literal["culprit", "waiter", "bystander"]

ROLES: tuple[Role, ...] = ("culprit", "waiter", "bystander")  # in the order of the reports
WEDGES = ("deadlock", "livelock", "straggler", "dead_rank")
_STATES = {
    "queue": "waiting on a queue",
    "lock": "waiting on a lock",
    "disk": "waiting on a disk",
    "gil": "holding the GIL",
    "gc": "collecting garbage",
    "device": "stalled on the GPU",
}


class ProcessVerdict(msgspec.Struct, kw_only=True):
    id: str
    rank: int | None
    name: str
    pid: int | None
    host: str
    role: Role
    state: str
    site: str | None
    waits_on: list[str]
    doing: str = ""  # such as "in all_reduce #12 on group tp"
    gpus: list[str] = []  # by UUID
    call: str = ""  # the library call that `site` made, such as "fit() at lightning/fabric/wrappers.py:136"

    @property
    def place(self) -> str:
        return _place(self.site or "", self.call)

    @property
    def activity(self) -> str:
        """Its state and what it is doing, as one phrase."""
        if self.state in ("waiting", "failed", "blocked", "idle"):
            return self.doing or self.state
        if self.state == "device" and self.doing.startswith("after"):
            return _STATES["device"]  # its last op was only enqueued
        return ", ".join(filter(None, (_STATES.get(self.state, self.state.replace("_", " ")), self.doing)))


class Side(msgspec.Struct, kw_only=True):
    """The ranks that did one thing at the point where histories differ."""

    ranks: list[int]
    op: str
    root: int | None
    nbytes: int | None
    dtype: str
    site: str
    call: str = ""

    @property
    def place(self) -> str:
        return _place(self.site, self.call)


def _place(site: str, call: str) -> str:
    """A site as the reports show it."""
    return f"{site} (in {call})" if call else site


class Difference(msgspec.Struct, kw_only=True):
    group: str
    seq: int
    sides: list[Side]


class Verdict(msgspec.Struct, kw_only=True):
    schema: int = 1
    verdict: VerdictKind
    cause: str
    confidence: Confidence
    trigger: Trigger
    summary: str
    culprits: list[int] = []
    culprit_ids: list[str] = []
    processes: list[ProcessVerdict] = []
    evidence: list[str] = []
    ruled_out: list[str] = []
    missing: list[str] = []
    next_steps: list[str] = []
    warnings: list[str] = []
    first_difference: Difference | None = None
    fingerprint: str = ""  # the same whenever this wedge happens again
    job: str = ""
    alarm: bool = False  # the progress clock or the state justifies an alarm
    severity: Severity = "ok"  # "warning" is what may pass by itself, and is never stopped
    stalled_for: float | None = None  # the longest running progress clock, in seconds
    specimen: str | None = None
    files_used: list[str] = []
    files_unrecognised: list[str] = []

    @property
    def wedged(self) -> bool:
        return self.verdict in WEDGES

    def overruled_by(self, conclusion: Conclusion) -> "Verdict":
        """This host's view of its own processes, under the verdict of a host that sees them all."""
        culprits = set(conclusion.culprits)
        lines = [
            msgspec.structs.replace(p, role="culprit") if p.rank in culprits else p for p in self.processes
        ]
        steps = ["Give `wedgewatch triage` the specimen of a culprit's host, which has the whole wait graph."]
        told = msgspec.structs.asdict(conclusion)
        return msgspec.structs.replace(self, **told, processes=lines, next_steps=steps if culprits else [])
