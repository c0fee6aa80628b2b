"""How far a finding can be trusted."""

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.observe.observation import Basis
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.verdict import Confidence

ENOUGH_LOOKS = 3  # at the same stacks, to stand in for a sign that work is stuck
# Ranks that wait for each other, or for a stopped one, do so whatever the others do.
_STAND_WITHOUT_THE_UNSEEN = (causes.CYCLE, causes.STOPPED, causes.UNREACHABLE)


def confidence(finding: Finding, waits: Waits, stalled: bool) -> Confidence:
    """The weakest basis decides. `stalled` says that something besides the finding shows work to be stuck."""
    only_glimpsed = finding.basis <= Basis.STACK and not stalled and finding.looks < ENOUGH_LOOKS
    undecided = finding.cause.kind == "inconclusive" and finding.cause is not causes.PAUSED
    if finding.basis == Basis.SILENCE or only_glimpsed or undecided or finding.unconfirmed:
        return "weak"
    if _could_be_overturned(finding, waits):
        return "weak"
    return "proven" if finding.conclusive and finding.basis == Basis.STAMP else "likely"


def _could_be_overturned(finding: Finding, waits: Waits) -> bool:
    """Whether what is not known of some process, its record or whether it still runs, could change it."""
    job = waits.job
    if any(process.state == "unknown" and process.silent for process in job.working):
        return True
    if finding.cause.kind == "healthy":
        troubled = any(blocked.frozen or blocked.failed for blocked in waits.blocked.values())
        return _is_partly_seen(job) and (troubled or job.evidence.trigger in ("state", "progress_clock"))
    stands = finding.cause in _STAND_WITHOUT_THE_UNSEEN or finding.cause.kind == "dead_rank"
    return bool(job.unseen) and not stands


def _is_partly_seen(job: Job) -> bool:
    return bool(job.unseen) or any(process.state == "unknown" for process in job.working)
