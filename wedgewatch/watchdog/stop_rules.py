"""Whether `stop` acts on a job. Every doubt spares it."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from wedgewatch.analyzers import causes
from wedgewatch.analyzers.analyze import analyze, conclude
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.job import STOPPED_AFTER, Job
from wedgewatch.analyzers.phrases import duration
from wedgewatch.collectors import specimen
from wedgewatch.collectors.run_folder import LiveJob, RunFolder
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.process import Evidence
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.watchdog import capture, policy
from wedgewatch.watchdog.episodes import Episode

OPS_IN_A_LOOK = 32
QUIET_FOR = 2.0  # seconds with no progress, at the least
PASSING = ("gc", "compiling")


@dataclass
class Decision:
    stop: bool
    reason: str  # one clause
    verdict: Verdict
    evidence: Evidence | None = None  # with the slow instruments in; None if the rings alone spared the job


def is_final(verdict: Verdict | Finding) -> bool:
    """No wait can mend a proven deadlock or death."""
    return verdict.confidence == "proven" and verdict.verdict in ("deadlock", "dead_rank")


def excuse(verdict: Verdict) -> str:
    """Why a job with this verdict is never stopped, if there is a reason."""
    if not verdict.alarm:
        return "there is no alarm"
    if not verdict.wedged:
        return f"the verdict is {verdict.verdict}, which is no wedge"
    if verdict.severity != "critical":
        return f"it may pass by itself ({verdict.cause})"
    if verdict.confidence == "weak":
        return "the evidence is weak"
    return ""


def judge(job: LiveJob, episode: Episode | None = None, stop_after: float | None = None) -> Decision:
    """Looks at the rings. If a stop is due, it runs the slow instruments, and then looks again."""
    first = Glance(job, episode, stop_after)
    if first.objection:
        return Decision(False, first.objection, first.verdict)
    try:
        with tempfile.TemporaryDirectory(prefix="wedgewatch-") as scratch:
            specimen.write(Path(scratch), job.look())
            capture.complete(Path(scratch), job.rings)
            evidence = specimen.read(Path(scratch))
    except (OSError, InputError) as error:
        return Decision(False, f"no fresh evidence could be taken ({error})", first.verdict)
    return confirm(first, evidence)


def confirm(first: "Glance", evidence: Evidence) -> Decision:
    """`evidence` is complete, and is from about the time of `first`."""
    verdict = analyze(evidence)
    last = Glance(find_again(first.job), first.episode, first.stop_after)
    objection = excuse(verdict) or _computes(evidence, verdict) or last.objection or _change(first, last)
    if objection:
        return Decision(False, objection, verdict if last.verdict.alarm else last.verdict, evidence)
    if is_final(verdict):
        return Decision(
            True,
            f"the {'deadlock' if verdict.verdict == 'deadlock' else 'death'} is proven",
            verdict,
            evidence,
        )
    if last.alarm_age < last.stop_after:
        return Decision(False, "the full evidence proves less than the rings alone", verdict, evidence)
    return Decision(True, f"the alarm has lasted {duration(last.alarm_age)}", verdict, evidence)


def follow(glance: "Glance") -> Decision | None:
    """Word from the store can't start a stop unless this host has raised the alarm too."""
    raised = glance.episode and glance.episode.record.verdict
    if not (glance.stopping_host and raised and len({ring.owner for ring in glance.job.rings}) == 1):
        return None
    verdict = glance.verdict if glance.verdict.wedged else raised
    return Decision(True, f"host {glance.stopping_host} is stopping it", verdict, glance.job.look())


def find_again(job: LiveJob) -> LiveJob:
    """Processes come and go, and a launcher may have put new ranks in the old ones' places."""
    jobs = RunFolder(job.folder).jobs()
    return next((new for new in jobs if any(ring.path == job.rings[0].path for ring in new.rings)), job)


class Glance:
    """What the rings alone say."""

    def __init__(self, job: LiveJob, episode: Episode | None, stop_after: float | None) -> None:
        self.job, self.episode, self.at = job, episode, time.monotonic()
        evidence = job.look(OPS_IN_A_LOOK)
        view = Job(evidence)
        self.verdict = analyze(evidence)
        self.stop_after = stop_after or policy.limits_of(view).stop_after
        self._finding, clocks = conclude(view)
        culprits = set(self._finding.culprits)
        self._clocks = [clock for clock in clocks if culprits.intersection(clock.members)] or clocks
        # A replica that nobody reports on says nothing of progress, unless all are like that.
        self._clocks = [clock for clock in self._clocks if clock.fed] or self._clocks
        self._idle = all(clock.fed and not clock.pending for clock in self._clocks)
        self.progress_age = max((clock.progress_age for clock in self._clocks), default=0.0)
        self.alarm_age = min([self._age_in_rings(), *([episode.lasted] if episode else [])])
        self.stopping_host = evidence.elsewhere.stopping if evidence.elsewhere else ""
        self.objection = self._objection()

    def _age_in_rings(self) -> float:
        """An episode outlives a short recovery, and a reader that has just started has no episode."""
        if self._finding.alarm == "progress_clock":
            overdue = [
                (clock.stalled_for or 0.0) - clock.stall_after for clock in self._clocks if clock.expired
            ]
            return max(overdue, default=0.0)
        stopped = [member.silence - STOPPED_AFTER for member in self._finding.culprits if member.stopped]
        return min(max(stopped, default=self.episode.lasted if self.episode else 0.0), self.progress_age)

    def _objection(self) -> str:
        if not self.verdict.alarm:
            return "there is no alarm"
        if len({ring.owner for ring in self.job.rings}) > 1:
            return "its rings belong to several users"
        if is_final(self.verdict):
            return ""
        if self._finding.culprits and all(member.hearsay for member in self._finding.culprits):
            return "that is for the culprit's own host, which has its stacks and its GPUs"
        if self._idle:
            return "it has no work"
        if self.alarm_age < self.stop_after:
            return f"the alarm has lasted {duration(max(self.alarm_age, 0))} of {duration(self.stop_after)}"
        return ""


def _computes(evidence: Evidence, verdict: Verdict) -> str:
    """A rank can hold the GIL, or swap, while its GPU does good work."""
    if verdict.verdict != "straggler":
        return ""
    view = Job(evidence)
    culprits = [member for member in view.own if member.id in verdict.culprit_ids]
    busy = culprits and all(not member.stopped and causes.is_computing(view, member) for member in culprits)
    return "it may pass by itself (computing)" if busy else ""


def _change(first: Glance, last: Glance) -> str:
    if last.progress_age < max(last.at - first.at, QUIET_FOR):
        return "it still makes progress"
    if last.verdict.cause in PASSING:
        return excuse(last.verdict)
    # More ranks may have died of the first death since, or have joined the cycle.
    same = (
        first.verdict.verdict == last.verdict.verdict
        and first.verdict.culprit_ids == last.verdict.culprit_ids
    )
    if same or (is_final(first.verdict) and is_final(last.verdict)):
        return ""
    return "the wedge changed while the evidence was taken"
