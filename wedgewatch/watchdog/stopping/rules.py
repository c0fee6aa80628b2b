"""Whether `stop` acts on a job. Every doubt spares it."""

import time
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from wedgewatch.analyzers.job.job import STOPPED_AFTER
from wedgewatch.collectors.jobs.run_folder import LiveJob, RunFolder
from wedgewatch.collectors.specimens import specimen
from wedgewatch.evidence import causes
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.process import Evidence
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.watchdog import episodes
from wedgewatch.watchdog.episodes import Episode
from wedgewatch.watchdog.judge import OPS_IN_A_LOOK, Clock, Look, duration
from wedgewatch.watchdog.specimens import capture

QUIET_FOR = 2.0  # seconds with no progress, at the least


@dataclass
class Case:
    """One replica's alarm."""

    state: episodes.State
    stop_after: float


@dataclass
class Decision:
    stop: bool
    reason: str  # one clause
    verdict: Verdict
    evidence: Evidence | None = None  # with the slow instruments in; None if the rings alone spared the job


def is_final(verdict: Verdict) -> bool:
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


def objection(job: LiveJob, look: Look, case: Case) -> str:
    """Why no stop is due yet, from the rings alone."""
    verdict = look.verdict
    here = {process.id for process in look.evidence.processes if process.news_age is None}
    if not verdict.alarm:
        return "there is no alarm"
    if len({ring.owner for ring in job.rings}) > 1:
        return "its rings belong to several users"
    if look.is_being_debugged:
        return "one of its processes is at a breakpoint"
    if is_final(verdict):
        return ""
    if verdict.culprit_ids and here.isdisjoint(verdict.culprit_ids):
        return "that is for the culprit's own host, which has its stacks and its GPUs"
    if all(clock.fed and not (clock.pending or clock.in_phase) for clock in _clocks(look)):
        return "it has no work"
    if (age := _alarm_age(look, case)) < case.stop_after:
        return f"the alarm has lasted {duration(max(age, 0))} of {duration(case.stop_after)}"
    return ""


def judge(job: LiveJob, case: Case, fresh_specimen: Path | None = None) -> Decision:
    """Looks at the rings. If a stop is due, it runs the slow instruments, and then looks again.

    A `fresh_specimen` that shows enough saves running them.
    """
    first = look_at(job.look(OPS_IN_A_LOOK), case)
    if reason := objection(job, first, case):
        return Decision(False, reason, first.verdict)
    try:
        if fresh_specimen and (decision := confirm(job, case, first, specimen.read(fresh_specimen))).stop:
            decision.verdict.specimen = str(fresh_specimen)
            return decision
        measured = capture.measure(look_at(job.look(), case).evidence, [ring.path for ring in job.rings])
    except (OSError, InputError) as error:
        return Decision(False, f"no fresh evidence could be taken ({error})", first.verdict)
    return confirm(job, case, first, measured)


def confirm(job: LiveJob, case: Case, first: Look, measured: Evidence) -> Decision:
    """`measured` has the slow evidence, and is from about the time of `first`."""
    job = find_again(job)
    full, last = Look(measured), look_at(job.look(OPS_IN_A_LOOK), case)
    verdict = full.verdict
    computes = verdict.verdict == "straggler" and full.culprits_compute
    reason = excuse(verdict) or "it may pass by itself (computing)" * computes
    if reason := reason or objection(job, last, case) or _change(first, last, measured):
        return Decision(False, reason, verdict if last.verdict.alarm else last.verdict, measured)
    if is_final(verdict):
        what = "deadlock" if verdict.verdict == "deadlock" else "death"
        return Decision(True, f"the {what} is proven", verdict, measured)
    if (age := _alarm_age(last, case)) < case.stop_after:
        return Decision(False, "the full evidence proves less than the rings alone", verdict, measured)
    # A rank that has just finished compiling or computing looks stuck for a moment.
    since = case.state.critical_since
    if case.state.episode and (since is None or time.monotonic() - since < case.stop_after):
        return Decision(
            False, f"it has not been critical for a whole {duration(case.stop_after)}", verdict, measured
        )
    return Decision(True, f"the alarm has lasted {duration(age)}", verdict, measured)


def follow(job: LiveJob, look: Look, episode: Episode) -> Decision | None:
    """Joins another host's stop. Word from the store starts none unless this host has an `episode` too."""
    host = look.evidence.elsewhere.stopping if look.evidence.elsewhere else ""
    if not host or look.is_being_debugged or len({ring.owner for ring in job.rings}) > 1:
        return None
    verdict = replace(look.verdict if look.verdict.wedged else episode.verdict)
    return Decision(True, f"host {host} is stopping it", verdict, job.look())


def find_again(job: LiveJob) -> LiveJob:
    """Processes come and go, and a launcher may have put new ranks in the old ones' places."""
    jobs = RunFolder(job.folder).jobs()
    return next((new for new in jobs if any(ring.path == job.anchor.path for ring in new.rings)), job)


def look_at(evidence: Evidence, case: Case) -> Look:
    whole = Look(evidence)
    return whole.by_replica().get(case.state.replica) or whole


def _clocks(look: Look) -> list[Clock]:
    culprits = set(look.verdict.culprit_ids)
    clocks = [clock for clock in look.clocks if culprits & clock.members] or look.clocks
    # A replica that nobody reports on says nothing of progress, unless all are like that.
    return [clock for clock in clocks if clock.fed] or clocks


def _progress_age(look: Look) -> float:
    return max((clock.progress_age for clock in _clocks(look)), default=0.0)


def _alarm_age(look: Look, case: Case) -> float:
    """By the rings and by the episode, which outlives a short recovery."""
    episode = case.state.episode
    lasted = [time.monotonic() - episode.started] if episode else []
    if look.verdict.trigger == "progress_clock":
        return min([max((c.overdue for c in _clocks(look) if c.overdue is not None), default=0.0), *lasted])
    stopped = [
        recording.seen_at - recording.heartbeat - STOPPED_AFTER
        for process in look.evidence.processes
        if process.id in look.verdict.culprit_ids and look.cause is causes.STOPPED
        if (recording := process.recording) and recording.heartbeat
    ]
    return min([max(stopped or lasted, default=0.0), _progress_age(look), *lasted])


def _change(first: Look, last: Look, measured: Evidence) -> str:
    if _progress_age(last) < max(last.at - first.at, QUIET_FOR):
        return "it still makes progress"
    # By the rings alone, any stuck GPU may be in one long kernel.
    sampled = Look(replace(last.evidence, gpus=measured.gpus, ras=measured.ras)).verdict
    if sampled.severity == "warning":
        return excuse(sampled)
    before, now = first.verdict, last.verdict
    # More ranks may have died of the first death since, or have joined the cycle.
    if (before.verdict, before.culprit_ids) == (now.verdict, now.culprit_ids) or (
        is_final(before) and is_final(now)
    ):
        return ""
    return "the wedge changed while the evidence was taken"
