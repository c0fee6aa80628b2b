"""The one path from evidence to a verdict, for the live alarm and for every command."""

import re
from dataclasses import replace
from typing import NamedTuple

from wedgewatch.analyzers.job.clock import Clock, clocks
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.report import context, probes, processes, undecided
from wedgewatch.analyzers.report.confidence import confidence
from wedgewatch.analyzers.report.phrases import who
from wedgewatch.analyzers.rules import (
    cycles,
    deaths,
    front_ends,
    logged,
    mismatch,
    no_wedge,
    other_hosts,
    queues,
    severity,
    shutdown,
    stall,
    standstill,
    start_up,
    stragglers,
    suspicion,
)
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.fingerprint import fingerprint
from wedgewatch.evidence.process import Evidence
from wedgewatch.evidence.verdict import WEDGES, Severity, Verdict

REPLICAS_APART = 8  # stalled replicas that are explained one by one
_NEEDS_A_LIVE_JOB = re.compile(r"wedgewatch capture|--pid|/proc/|still runs|^Restart the job")


class Judgement(NamedTuple):
    finding: Finding
    waits: Waits
    clocks: list[Clock]
    stalled: bool  # something besides the finding shows that work is stuck


def analyze(evidence: Evidence) -> Verdict:
    """Judges the evidence, and gives the whole report."""
    verdict = to_verdict(conclude(Job(evidence)))
    told = evidence.elsewhere.conclusion if evidence.elsewhere else None
    return verdict.overruled_by(told) if told else verdict


def conclude(job: Job) -> Judgement:
    """Applies the rules. A watcher that asks often can stop here, without the report."""
    judgement = _first_that_fits(job)
    cause = judgement.finding.cause
    open_still = cause in (causes.AWAITING_NEWS, causes.OUT_OF_SIGHT, causes.UNREACHABLE_WHEN_IDLE)
    is_trouble = cause.kind in WEDGES or judgement.finding.alarm or open_still
    if job.has_ended and job.shows.timeline and not is_trouble:
        job.rewind()
        judgement = _first_that_fits(job, ended=True)
        judgement.finding.alarm = None
        judgement.finding.evidence.append(
            "The whole job has ended since; this is how it stood at its last heartbeat."
        )
    return judgement


def _first_that_fits(job: Job, ended: bool = False) -> Judgement:
    """Tries the rules in order: faults that need no clock, then stalls, then warnings and guesses."""
    running = clocks(job)
    expired = [clock for clock in running if clock.expired and not job.has_ended]
    in_phase = [clock for clock in running if clock.phase]
    waits = Waits(job, stuck=job.evidence.known_stalled or bool(expired))
    timed_out, still = deaths.timed_out(waits), standstill.find(waits)
    # A source that says so itself, or an alarm whose feed is no longer among the evidence.
    told = job.evidence.known_stalled or job.evidence.trigger == "progress_clock"
    stalled = bool(expired or timed_out) or told or still.shown
    finding = None
    if not (job.evidence.elsewhere and job.evidence.elsewhere.overall):  # else another host has judged it
        finding = (
            mismatch.find(waits, stalled)
            or other_hosts.find(waits, running)
            or deaths.find(waits, running)
            or stragglers.find_stopped(waits, running)
            or cycles.find(waits, stalled, running)
            or shutdown.find(waits, running)
            or front_ends.find(waits, running)
        )
        if finding is None and not (timed_out or job.has_ended) and (expired or in_phase):
            graded = [severity.of_stall(waits, clock) for clock in _at_most_a_few(expired)]
            graded += [start_up.find(waits, clock) for clock in in_phase[:REPLICAS_APART]]
            finding = (
                other_hosts.behind(waits, _merge(found)) if (found := list(filter(None, graded))) else None
            )
            stalled |= finding is not None
        elif finding is None and stalled:
            apart = _at_most_a_few(expired) or [replace(running[0], processes=job.processes)]
            finding = other_hosts.behind(waits, _merge([stall.explain(waits, clock) for clock in apart]))
            finding = deaths.after_timeouts(finding, timed_out)
    if finding is not None and timed_out and finding.cause is not causes.AWAITING_NEWS:
        finding.alarm = "state"
    if finding is None and ended:
        finding = no_wedge.ended(running)
    if finding is None and not job.paused:
        finding = front_ends.find_slow(waits) or queues.find(running)
    finding = finding or suspicion.find(waits, running) or no_wedge.describe(waits, running)
    finding = logged.refine(finding, waits, stalled)
    if not told:
        standstill.add_doubts(finding, waits, still)
    return Judgement(finding, waits, running, stalled)


def _at_most_a_few(expired: list[Clock]) -> list[Clock]:
    """The first few clocks, and one for all the rest: each one's waits may lead through the whole job."""
    apart, rest = expired[:REPLICAS_APART], expired[REPLICAS_APART:]
    everyone = list(dict.fromkeys(process for clock in rest for process in clock.processes))
    return [*apart, *(replace(clock, processes=everyone) for clock in rest[:1])]


def _merge(findings: list[Finding]) -> Finding:
    """One finding for several stalled replicas: the gravest, with all their culprits."""
    first = min(
        findings,
        key=lambda finding: (finding.cause.kind == "inconclusive", finding.may_pass, not finding.alarm),
    )
    for other in findings:
        if other.summary != first.summary:
            first.evidence.append(other.summary)
        if other.cause.kind == first.cause.kind:
            first.culprits = list(dict.fromkeys([*first.culprits, *other.culprits]))
            first.sites |= other.sites
    return first


def to_verdict(judgement: Judgement) -> Verdict:
    """Puts a judgement into words, with its confidence, its evidence and the next steps."""
    finding, waits, running, stalled = judgement
    job, culprits = waits.job, sorted(finding.culprits, key=lambda process: process.sort_key)
    undecided.reword(finding, waits)
    finding.evidence[:0] = _earlier_runs(job.evidence)
    warnings = context.add(waits, running, finding)
    level: Severity = "ok"
    if finding.alarm or finding.cause.kind in WEDGES or finding.may_pass or warnings:
        level = "critical" if finding.alarm and not finding.may_pass else "warning"
    verdict = Verdict(
        verdict=finding.cause.kind,
        cause=finding.cause.name,
        confidence=confidence(finding, waits, stalled),
        trigger=job.evidence.trigger or finding.alarm or "manual",
        summary=f"{finding.summary} {other_hosts.where_culprits_are(job, finding)}".rstrip(),
        culprits=sorted({process.rank for process in culprits if process.rank is not None}),
        culprit_ids=[process.id for process in culprits],
        processes=processes.describe(waits, finding),
        evidence=list(dict.fromkeys(finding.evidence)),
        ruled_out=finding.ruled_out,
        missing=list(dict.fromkeys(finding.missing)),
        next_steps=_next_steps(finding, job),
        warnings=warnings,
        first_difference=finding.difference,
        job=job.evidence.job,
        alarm=finding.alarm is not None,
        severity=level,
        stalled_for=max(
            (clock.stalled_for for clock in running if clock.stalled_for is not None), default=None
        ),
    )
    verdict.fingerprint = fingerprint(verdict)
    return verdict


def _earlier_runs(evidence: Evidence) -> list[str]:
    if evidence.runs == 1:
        return []
    lines = [f"The logs span {evidence.runs} runs, with a restart between each two. Only the last is judged."]
    for run in reversed(evidence.earlier):
        finding, waits, *_ = conclude(Job(run.evidence))
        undecided.reword(finding, waits)
        lines.append(f"An earlier incident{f', on {run.when}' * bool(run.when)}: {finding.summary}")
    return lines


def _next_steps(finding: Finding, job: Job) -> list[str]:
    if finding.next_steps:
        return finding.next_steps
    first = next((process.info for process in finding.culprits if process.info.pid), None)
    pid, place = (first.pid, f"On host {first.host}: " * job.spans_hosts) if first else ("PID", "")
    steps = probes.core_dump_steps(job)
    advice = finding.advice or (finding.cause.for_training if job.trains else ())
    steps += [
        place * ("{pid}" in step) + step.format(who=who(finding.culprits), pid=pid)
        for step in advice or finding.cause.advice_given(has_core_dump=bool(steps))
    ]
    if undecided.is_over(job) and not any(p.series.stack and p.info.pid for p in finding.culprits):
        about = f"Read the end of the log of {who(finding.culprits)}, for what it did last."
        steps = [step for step in steps if not _NEEDS_A_LIVE_JOB.search(step)] or [about] * bool(
            finding.culprits
        )
    if finding.cause.kind == "straggler" and (
        remote := next((p for p in finding.culprits if p.remote), None)
    ):
        steps.insert(0, f"Read the specimen on host {remote.host}, which has its stacks.")
    return steps
