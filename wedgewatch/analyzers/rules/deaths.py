"""Ranks that are gone, and which of them went first."""

import math
from bisect import bisect_left
from collections.abc import Callable

from wedgewatch.analyzers.job.clock import SHUTDOWN_GRACE, Clock, work_is_left
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import (
    FROZEN_AFTER,
    HEARTBEAT_PERIOD,
    NEWS_ERROR,
    Moment,
    surely_before,
)
from wedgewatch.analyzers.observe import states
from wedgewatch.analyzers.observe.observation import Basis
from wedgewatch.analyzers.report import training_advice
from wedgewatch.analyzers.report.phrases import at, fold_waits, op_name, sentence, verb, who, who_has
from wedgewatch.analyzers.rules import silence
from wedgewatch.analyzers.rules.failures import (
    Failure,
    against,
    blamed,
    caused_by,
    ended_soon_after_failing,
    failures_of,
)
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.causes import Cause

MISSED_AFTER = 2.0  # seconds of pending work that show a death to be no part of a normal end
FAILURES_AT_ONCE = 1.0  # seconds
OUTLIVED_BY = 0.25  # seconds, in which one signal reaches all of a server's processes
DEATHS_AT_ONCE = 0.005  # seconds, where somebody saw them go
_CRASHES = ("SIGABRT", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE")


def find(waits: Waits, clocks: list[Clock]) -> Finding | None:
    """Names the ranks whose end the job can't do without, and leaves out those that ended because of them."""
    job = waits.job
    gone = [process for process in job.processes if process.gone and process.needed]
    if not gone:
        return _lost_peers(waits)
    if job.has_ended and len(gone) > 1 and not job.shows.timeline:
        return None  # nothing says which went first
    failures = sorted(failures_of(waits, job.processes), key=lambda failure: -failure.at.ago)
    # A rank that fails an op and then ends is a casualty, and the fault lies with whom it failed against.
    casualties = {f.process for f in failures if f.op.kind != "waiting" or any(peer.gone for peer in f.peers)}
    casualties = {process for process in casualties if not process.gone or ended_soon_after_failing(process)}
    suspects = {process: None for process in gone if process not in casualties}
    failures = caused_by(failures, suspects)
    first_failure = failures[0].at if failures else None
    closings = _closings(job)
    candidates = [process for process in suspects if not _shut_down(closings, process, first_failure)]
    accused = blamed(
        job, [f for f in failures if f.at.ago >= failures[0].at.ago - FAILURES_AT_ONCE], suspects
    )
    accused |= _ended_the_job(job, candidates)
    missed = [p for p in candidates if p in accused or _is_awaited(waits, p) or not p.shows.timeline]
    missed = missed or _leaving_work_pending(job, candidates, clocks)
    is_pending = any(clock.pending for clock in clocks)
    if not is_pending:
        missed = _lost_by_a_server(job, candidates, closings) or missed
    # A clean exit is a normal end, unless it left work undone.
    has_work = is_pending or work_is_left(job)
    fed = any(clock.fed for clock in clocks)
    has_work |= not fed and any(f.process.recording.exit == "failed" for f in failures)
    found_dead = set(_found_dead(job))
    culprits = [p for p in missed if has_work or not p.left_cleanly or p in found_dead]
    if not culprits and (fed or not missed):
        return None
    first = _went_first(job, culprits or missed, candidates, accused, first_failure)
    finding = _describe(waits, first, failures, has_work)
    if not culprits:
        finding.alarm, finding.conclusive = None, False
    named = set(first)
    if later := [process for process in gone if process not in named]:
        finding.evidence.append(sentence(f"{who(later)} ended afterwards"))
    return finding


def _lost_peers(waits: Waits) -> Finding | None:
    """Names whom the ranks have lost, where they log a closed connection and no process is seen gone."""
    lost = [blocked.process for blocked in waits.blocked.values() if blocked.seen.lost_peer]
    if not lost:
        return None
    others = [waits.host(p) for p in waits.job.ranks if p.known and not waits.of[p]]
    if others and all(seen.error for seen in others):
        raised = [seen.actor.process for seen in others]
        summary = (
            f"{who(raised)} raised {others[0].error[:120].rstrip('.')}, and peers lost their connections"
        )
        return Finding(causes.DIED_OF_EXCEPTION, sentence(summary), raised, basis=Basis.LOG_LINE)
    silent = silence.missing_beside_complaints(waits)
    if silent and not waits.timed_out():
        summary = f"{who(silent)} logged nothing, while {who(lost)} lost a connection"
        return Finding(causes.EXITED, sentence(summary), silent, basis=Basis.SILENCE)
    return None


def after_timeouts(finding: Finding, ended: list[ProcessView]) -> Finding:
    """Names the ranks that `ended` after a timeout, if the finding shows nobody whom they waited for."""
    if not ended or finding.cause.kind == "straggler" or finding.cause is causes.OUT_OF_SIGHT:
        return finding
    summary = sentence(f"{who_has(ended)} ended after a wait failed")
    return Finding(causes.DIED_OF_EXCEPTION, summary, ended, unconfirmed=True, evidence=[finding.summary])


def timed_out(waits: Waits) -> list[ProcessView]:
    """The ranks that ended soon after a long wait for a live peer failed. The fault lies further on."""
    job = waits.job
    ended = (p for p in job.processes if p.gone and p.needed and ended_soon_after_failing(p))
    failures = [failure for failure in failures_of(waits, ended) if failure.op.kind != "waiting"]
    if not failures:
        return []
    # A wait also fails when its peer leaves, as at the end of every idle server.
    left = {p for p in job.processes if not p.failure and (p.gone or p.recording.exit or p.recording.left)}
    deserted, closings = set(against(failures, left)), _closings(job)
    return [
        f.process
        for f in failures
        if (f.op.ended or 0.0) - (f.op.waited or f.op.ended or 0.0) >= FROZEN_AFTER
        and f not in deserted
        and not _shut_down(closings, f.process, f.at)
    ]


def surely_first(job: Job) -> list[ProcessView]:
    """The deaths that no other explains: each is its host's first, and follows no failed op or SIGTERM."""
    failures = [p for p in job.processes if p.failure]
    failed = {p.host: p.moment(p.failure.ended or 0.0).ago for p in failures if p.failure}
    return [
        process
        for process in _first_on_their_hosts(job)
        if not (process.failure or process.left_cleanly or _was_terminated(process))
        and _gone_for(process) >= failed.get(process.host, 0.0) - FAILURES_AT_ONCE
    ]


def _first_on_their_hosts(job: Job) -> list[ProcessView]:
    gone = sorted((p for p in job.processes if p.gone and p.needed and not p.left_cleanly), key=_gone_for)
    first = {process.host: process for process in gone}

    def is_first(process: ProcessView) -> bool:
        rival = first[process.host]
        seen = all(p.status.gone_for is not None for p in (process, rival))
        return _gone_for(rival) - _gone_for(process) <= (DEATHS_AT_ONCE if seen else HEARTBEAT_PERIOD)

    return list(filter(is_first, gone))


def _gone_for(process: ProcessView) -> float:
    seen = process.status.gone_for
    return process.last_moment.ago if seen is None else seen + process.read_ago


def _was_terminated(process: ProcessView) -> bool:
    return process.status.exit_signal == "SIGTERM"


def _has_a_fate_of_its_own(process: ProcessView) -> bool:
    ended_badly = process.recording.exit == "failed" or process.status.exit_signal or process.status.exit_code
    return bool(ended_badly) and not _was_terminated(process)


def _may_follow_at_once(job: Job, process: ProcessView) -> bool:
    """Whether a SIGTERM to the job could have brought about its end in the same moment.

    A handler may exit or crash. A launcher sends SIGKILL only long after its SIGTERM, and the kernel sends
    it at once only to the child of a process that has ended.
    """
    return process.status.exit_signal != "SIGKILL" or any(
        p.gone and p.info.pid and p.info.pid == process.info.parent_pid for p in job.processes
    )


def _ended_the_job(job: Job, candidates: list[ProcessView]) -> set[ProcessView]:
    """The ranks that were seen to end badly, too soon for a launcher's SIGTERM to be the cause.

    On NCCL no op fails when a peer dies, so this may be all that shows it.
    """
    seen = {p for p in job.ranks if p.status.gone_for is not None}
    first_terminated = max(map(_gone_for, filter(_was_terminated, seen)), default=math.inf)

    def went_too_soon(process: ProcessView) -> bool:
        lead = _gone_for(process) - first_terminated
        return not _may_follow_at_once(job, process) if abs(lead) <= DEATHS_AT_ONCE else lead > 0

    return {p for p in seen.intersection(candidates) if _has_a_fate_of_its_own(p) and went_too_soon(p)}


def _closings(job: Job) -> list[float]:
    """How long ago each orderly shutdown began, the latest first."""
    closers = [process for process in job.processes if process.recording.closing_at]
    return sorted(p.moment(p.recording.closing_at).ago + min(p.error, NEWS_ERROR) for p in closers)


def _shut_down(closings: list[float], process: ProcessView, first_failure: Moment | None) -> bool:
    went_ago = max((first_failure or process.last_moment.later_by(HEARTBEAT_PERIOD)).ago, 0.0)
    return bisect_left(closings, went_ago) < bisect_left(closings, went_ago + SHUTDOWN_GRACE)


def _is_awaited(waits: Waits, process: ProcessView) -> bool:
    patience = MISSED_AFTER + waits.job.oldest_news
    if process.recording.exit == "clean" and process.age(process.last_sign) < patience:
        return False  # its last message may still be on its way
    return process in waits.waited_on


def _leaving_work_pending(job: Job, candidates: list[ProcessView], clocks: list[Clock]) -> list[ProcessView]:
    """Those that the rest of the job has outlived, and since whose end pending work has not advanced."""

    def ran_until(other: ProcessView) -> float:
        # An exception may be the effect of a death, but an op's failure shows that for a rank.
        follows = other.recording.exit == "failed" and (other.failure or other.rank is None)
        margin = 0.0 if follows else HEARTBEAT_PERIOD if other.recording.exit == "failed" else MISSED_AFTER
        return (other.age(other.last_sign) if other.gone else other.lag) + margin

    outlived_if_before = min(map(ran_until, job.working), default=math.inf)
    busy = sorted((clock for clock in clocks if clock.pending), key=lambda clock: clock.progress_age)
    longest_stall = {process: clock.progress_age for clock in busy for process in clock.processes}
    return [
        process
        for process in candidates
        if process.recording.exit != "clean"
        and (went_ago := process.age(process.last_sign)) > outlived_if_before
        and longest_stall.get(process, -math.inf) >= min(went_ago, MISSED_AFTER)
    ]


def _found_dead(job: Job) -> list[ProcessView]:
    """Those that the engine itself has missed, however politely they went."""
    lost = ((finder, pid) for finder in job.processes for pid in finder.recording.lost)
    return [dead for finder, pid in lost for dead in job.find(finder, str(pid))]


def _lost_by_a_server(job: Job, candidates: list[ProcessView], closings: list[float]) -> list[ProcessView]:
    """The engine's processes that went while another ran on. It needs them all, even while it is idle."""
    if lost := [process for process in _found_dead(job) if process in candidates]:
        return lost
    parts = [process for process in job.processes if process.info.role]

    def went_unasked(process: ProcessView) -> bool:
        went = process.last_moment
        # Its children may have left first, and the exception be no more than its answer to that.
        follows = process.recording.exit == "failed" and any(
            p.left_cleanly and p.last_moment > went for p in parts
        )
        # A signal to the whole server may end a worker before the front end has handled it.
        signalled = not _has_a_fate_of_its_own(process) and any(
            0 <= went.ago - ago < MISSED_AFTER for ago in closings
        )
        was_seen = process.status.gone_for is not None
        gone_by = went._replace(ago=_gone_for(process)) if was_seen else went.later_by(HEARTBEAT_PERIOD)
        outlived = any(surely_before(gone_by, other.last_moment, by=OUTLIVED_BY) for other in parts)
        return outlived and not (process.left_cleanly or follows or signalled)

    return [process for process in candidates if process in parts and went_unasked(process)]


def _went_first(
    job: Job,
    missed: list[ProcessView],
    candidates: list[ProcessView],
    accused: set[ProcessView],
    first_failure: Moment | None,
) -> list[ProcessView]:
    """Those that died first. A launcher ends the others within moments, and they must not be blamed."""
    survivors = [p for p in job.processes if p.rank is not None and not p.gone and not p.silent]
    # A rank that has run on for a while shows that no launcher has acted, so every death is its own.
    last_death = min(process.last_moment for process in candidates)
    beats = (process.moment(process.recording.heartbeat or process.now) for process in survivors)
    if any(surely_before(last_death, beat, by=2 * HEARTBEAT_PERIOD) for beat in beats):
        known = set(missed)
        missed = [process for process in candidates if process in known or process.recording.exit != "clean"]
    elif all(map(_was_terminated, missed)):
        missed = [*missed, *filter(_has_a_fate_of_its_own, candidates)]
    launcher_acted = any(map(_was_terminated, job.processes))
    first_death = max(process.last_moment for process in missed)
    preferences: tuple[Callable[[ProcessView], bool], ...] = (
        lambda p: (
            not (first_failure and surely_before(first_failure, p.last_moment, by=HEARTBEAT_PERIOD / 10))
        ),
        lambda p: not surely_before(first_death, p.last_moment, by=2 * HEARTBEAT_PERIOD),
        lambda p: not _was_terminated(p),
        # A rank that has been reaped no longer shows its SIGTERM.
        lambda p: not launcher_acted or p in accused or _has_a_fate_of_its_own(p),
        set(_first_on_their_hosts(job) if job.spans_hosts else ()).__contains__,
    )
    for prefers in preferences:
        missed = list(filter(prefers, missed)) or missed
    return missed


def _was_leaving(process: ProcessView) -> bool:
    """Whether it had destroyed its groups, and was then ended by its launcher as its peers failed."""
    return process.recording.left and not _has_a_fate_of_its_own(process)


def _last_line(process: ProcessView) -> str:
    """Where it raised, or else where it last took part if it left. Its stack would only show it leaving."""
    recording = process.recording
    if recording.raised:
        return recording.raised[0].site
    return next((op.site for op in reversed(recording.ops) if op.site), "") if recording.left else ""


def _advice(job: Job, process: ProcessView, cause: Cause) -> tuple[str, ...]:
    if cause is causes.EXITED and job.trains and (process.left_cleanly or _was_leaving(process)):
        return training_advice.UNEVEN_INPUTS, *cause.advice
    if process.status.exit_signal in _CRASHES:
        return ("It crashed or aborted by itself. Read the end of the log of {who}.",)
    return ()


def _describe(waits: Waits, first: list[ProcessView], failures: list[Failure], has_work: bool) -> Finding:
    job, process = waits.job, first[0]
    status, raised, basis = process.status, process.recording.raised, states.basis_of(process)
    if process.recording.exit == "failed" and raised:
        cause, fate = causes.DIED_OF_EXCEPTION, f"died of {raised[0].text}{at(raised[0].site)}"
    elif process.recording.exit:
        cause, fate = causes.EXITED, "exited before the others were done"
    elif _was_leaving(process) and against(failures, set(first)):
        cause, fate = causes.EXITED, "left the process group before the others were done"
    elif status.exit_signal:
        cause, fate = causes.KILLED, f"{verb(first, 'was', 'were')} killed by {status.exit_signal}"
    elif status.exit_code:
        cause, fate = causes.EXITED, f"exited with code {status.exit_code}"
    elif not process.shows.timeline:  # a clean exit would look the same
        cause, fate = causes.EXITED, f"{verb(first, 'is', 'are')} gone"
    else:
        cause, fate = causes.KILLED, f"{verb(first, 'is', 'are')} gone, with no clean exit"
    failed = against(failures, set(first))
    lacking = {peers for dead in first for peers in waits.waited_on.get(dead, ())}
    waiting = [b for b in waits.waiting_for(first) if b.peers in lacking and not b.process.gone]
    if failed:
        other, op = failed[0].process, failed[0].op
        effect = (
            f"{who([other])} failed against {verb(first, 'it', 'them')} in"
            f" {op_name(job, other, op)}{at(op.site)}"
        )
    else:
        effect = fold_waits(job, waiting, most=1) or ("work is pending" if has_work else "")
    # A mismatch can kill a rank, and only the ring of the other side would show it.
    inside = [b.peers.view for dead in first for b in waits.of[dead]]
    inside += [job.view(dead, op.group) for dead in first for op in dead.died_in]
    return Finding(
        cause,
        sentence("; ".join(filter(None, (f"{who(first)} {fate}", effect)))),
        first,
        "state" if basis == Basis.STAMP or job.evidence.known_stalled else None,
        basis=basis,
        conclusive=True,
        advice=_advice(job, process, cause),
        unconfirmed=any(view and view.has_unseen for view in inside),
        sites={dead: site for dead in first if (site := _last_line(dead))},
    )
