"""The verdict on a job in which no rule has found a wedge."""

import math

from wedgewatch.analyzers.compare import agreement
from wedgewatch.analyzers.job.clock import Clock, most_stalled
from wedgewatch.analyzers.job.gpus import gpu_state
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.observe.observation import Actor, Basis
from wedgewatch.analyzers.report.phrases import (
    at,
    count,
    duration,
    fold_waits,
    sentence,
    who,
    who_is,
)
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.rules.straggler_causes import where
from wedgewatch.analyzers.rules.suspicion import NO_FEED, SUSPICIOUS_AFTER
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.history import COMMUNICATION
from wedgewatch.evidence.table import column

STRICT_ALARM_LINGERS = 5.0  # seconds, so that a short disagreement is not missed between two looks
IDLE_AFTER = 1.0  # seconds since the last progress


def describe(waits: Waits, clocks: list[Clock]) -> Finding:
    """Says whether the job is healthy or idle, or why that can't be told."""
    job = waits.job
    if disagreement := _strict_disagreement(job):
        return disagreement
    if job.paused:
        summary = "Every process of the job is stopped: it has been paused."
        return Finding(causes.PAUSED, summary, unconfirmed=not job.shows.whole_host)
    if not job.shows.timeline:
        return _from_metrics(clocks[0]) or _from_histories(waits) or _idle_ranks(waits) or _undecided(waits)
    if busy := most_stalled(clocks):
        return _with_work(waits, busy)
    if phase := next((clock.phase for clock in clocks if clock.phase), None):
        return Finding(causes.GRACE, f"The job is in a phase known to be long: {phase.name}.")
    progress_age = min(clock.progress_age for clock in clocks)
    if any(clock.fed for clock in clocks) and progress_age >= IDLE_AFTER:
        return Finding(causes.NO_WORK, "No work is pending.", conclusive=True)
    if progress_age < SUSPICIOUS_AFTER:
        return _advancing(progress_age, conclusive=True)
    return _without_a_feed(waits)


def ended(clocks: list[Clock]) -> Finding:
    if any(clock.pending and not clock.requests for clock in clocks):
        return Finding(causes.ENDED_WITH_WORK, "The job has ended before its last step, and shows no wedge.")
    if any(clock.pending for clock in clocks):
        return Finding(causes.ENDED_WITH_WORK, "The job has ended with work pending, and shows no wedge.")
    return Finding(causes.ENDED, "The job has ended, and no work was pending.")


def _strict_disagreement(job: Job) -> Finding | None:
    if not any(any(column(process.recording.agreements, "strict")) for process in job.processes):
        return None
    for run in agreement.disagreements(job):
        recent = run.began_ago - run.lasted < STRICT_ALARM_LINGERS
        if run.strict and recent and not all(process.gone for process in run.odd):
            summary = f"The ranks disagree on a strict value: {run.describe()}"
            return Finding(causes.DISAGREEMENT, summary, alarm="state", conclusive=True)
    return None


def _advancing(progress_age: float, conclusive: bool) -> Finding:
    summary = f"Work advances: the last progress was {duration(progress_age)} ago."
    return Finding(causes.PROGRESS, summary, conclusive=conclusive)


def _with_work(waits: Waits, clock: Clock) -> Finding:
    pending, stalled = clock.owed or f"{count(clock.pending, 'request')} pending", clock.stalled_for or 0.0
    pending = pending if clock.requests or clock.owed else "a step is due"
    if clock.off:
        summary = f"There is work ({pending}), but {clock.off}."
        return Finding(causes.CLOCK_OFF, summary, missing=[f"the progress clock: {clock.off}"])
    if clock.grace:
        return Finding(causes.GRACE, f"The job is in a phase known to be long: {clock.grace}.")
    if clock.expired and not clock.requests:
        return Finding(
            causes.AT_WORK, f"No step has finished for {duration(stalled)}, but nobody is held up."
        )
    if stalled >= max(clock.stall_after / 2, SUSPICIOUS_AFTER):
        summary = (
            f"{clock.lack.capitalize()} for {duration(stalled)}, short of the {duration(clock.stall_after)}"
            f" that make a stall{_where_waits_end(waits.ends(clock.processes))}."
        )
        return Finding(causes.TOO_EARLY, summary, missing=["a later look"])
    if not clock.requests and clock.progress_age == math.inf:
        return Finding(causes.NEW_WORK, "The ranks have yet to finish their first step.")
    if clock.progress_age == math.inf or clock.progress_age > clock.stall_after:
        return Finding(causes.NEW_WORK, f"Work arrived {duration(stalled)} ago ({pending}).")
    return _advancing(clock.progress_age, conclusive=stalled < SUSPICIOUS_AFTER)


def _without_a_feed(waits: Waits) -> Finding:
    """For a job that doesn't say whether work is pending, where an idle server and a stuck one look alike."""
    job = waits.job
    recent = (
        (p, op) for p in job.processes for op in p.recording.ops[-4:] if op.kind in (*COMMUNICATION, "replay")
    )
    finishing = any(op.ended and process.age(op.ended) < SUSPICIOUS_AFTER for process, op in recent)
    if finishing and not any(blocked.peers.absent and blocked.frozen for blocked in waits.blocked.values()):
        summary = "Ops are finishing, and nothing says whether work is pending."
        return Finding(causes.OPS_FINISH, summary, unconfirmed=True, missing=[NO_FEED])
    ends = _where_waits_end(waits.ends(job.processes))
    return Finding(
        causes.NO_FEED,
        f"Nothing says whether work is pending, so the job may be idle{ends}.",
        missing=[NO_FEED],
    )


def _where_waits_end(ends: list[Actor]) -> str:
    site = at(where(ends[0])) if len(ends) == 1 else ""
    return f"; the waits end at {who(actor.process for actor in ends)}{site}" if ends else ""


def _from_metrics(clock: Clock) -> Finding | None:
    if clock.coarse and clock.progress_age == 0:
        return Finding(causes.PROGRESS, "The engine's token counts advance.", unconfirmed=True)
    if clock.coarse and not clock.pending:
        return Finding(causes.NO_WORK, "The engine's metrics show no request.", unconfirmed=True)
    return None


def _from_histories(waits: Waits) -> Finding | None:
    job = waits.job
    # A rank can hang where a record of ops sees nothing, so stacks have the last word.
    if not job.shows.every_op or any(process.info.dumps or process.info.profile for process in job.processes):
        return None
    if waits.blocked:
        found = (waits.principal(p) or next(iter(waits.of[p]), None) for p in job.processes)
        shown = fold_waits(job, filter(None, found), most=2)
        summary = f"Ops were in flight, as in any running job, and the dumps don't show them stuck: {shown}."
        return Finding(
            causes.IN_FLIGHT,
            summary,
            missing=["a sign that these ops don't finish, such as a timeout in a log"],
        )
    if any(len(set(map(view.entered, view.parts))) > 1 for view in job.groups):
        return Finding(
            causes.IN_FLIGHT,
            "No op was pending, but the ranks had got unequally far when their dumps were taken.",
        )
    if job.unseen or not any(process.recording.ops for process in job.processes):
        return Finding(causes.NO_OPS, "These dumps hold no pending op.")
    ranks = count(len(job.lineup.processes), "rank")
    summary = f"Every op in the dumps of {ranks} has finished, and no rank is behind."
    return Finding(causes.NOTHING_PENDING, summary, unconfirmed=True)


def _idle_ranks(waits: Waits) -> Finding | None:
    job = waits.job
    seen = [waits.host(process) for process in job.processes if process.needed and process.known]
    idle = [each.actor.process for each in seen if each.state == "idle" and each.actor.process in job.ranks]
    busy = [each for each in seen if each.state != "idle"]
    # An idle SGLang stage keeps passing empty batches on, so only its metrics show that there is no work.
    passing_on = job.evidence.pending == 0 and all(each.state == "waiting" for each in busy)
    if not idle or job.evidence.pending or (busy and not passing_on):
        return None
    return Finding(
        causes.NO_WORK,
        sentence(f"{who_is(idle)} waiting for new work"),
        basis=Basis.STACK,
    )


def _undecided(waits: Waits) -> Finding:
    job, gpus = waits.job, waits.job.evidence.gpus
    ranks = [waits.host(process) for process in job.ranks if process.known]
    if faulty := next((gpu for gpu in gpus if gpu.faults), None):
        name = faulty.bus_id or faulty.index
        summary = f"GPU {name} has a fault, {faulty.faults[0]}, but nothing here shows a rank that waits"
    elif not ranks and gpus:
        states = sorted(set(map(gpu_state, gpus)) - {"unknown"})
        said = f"the GPUs are {' or '.join(states)}" if states else "the GPUs' state can't be told"
        summary = f"{said}, and GPU readings alone don't show whether a job is wedged"
    elif not ranks:
        summary = "nothing here shows where the ranks are"
        if job.evidence.tokens:
            summary = f"{count(job.evidence.pending or 0, 'request')} pending; a later check will tell more"
    elif all(seen.moved for seen in ranks):
        summary = (
            "the stacks change between samples, so the ranks run; that doesn't show whether work advances"
        )
    elif job.evidence.routine:
        summary = "it may be idle or at work: a healthy job can show these stacks too"
    else:
        summary = "a healthy job can show these stacks too"
    return Finding(causes.NO_RINGS, sentence(summary))
