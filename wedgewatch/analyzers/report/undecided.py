"""The words of `inconclusive` on saved files: what was seen, what that rules out, and what would decide."""

import math
from collections.abc import Callable
from typing import NamedTuple

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.logged import WAIT_FOR_ID
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe import logs
from wedgewatch.analyzers.report import quotes
from wedgewatch.analyzers.report.phrases import (
    at,
    count,
    duration,
    fold_waits,
    sentence,
    verb,
    wait_name,
    who,
    who_is,
)
from wedgewatch.analyzers.report.processes import by_place, doing_of
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.stacks.frames import activity
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.causes import Cause

GPUS_PER_HOST = 8  # the most that a host usually has
NEXT_TIME = "Next time, start the job under `wedgewatch run`, which records who waits for whom."
_TAKE_STACKS = "While it hangs, take `py-spy dump --native` of every rank, three times some seconds apart."
_STACKS_OF_A_TIMEOUT = (
    "Add the stacks that the engine logged at its timeout. If it logged none, take `py-spy dump --native`"
    " of every rank when it next hangs."
)
_LOOK_FOR_COMPILER = (
    "See whether a compiler runs (`pgrep -a 'ninja|nvcc'`). If one does, give it time. If none does, remove"
    " the stale lock from ~/.cache/flashinfer."
)
_RAY_LOGS = "/tmp/ray/session_latest/logs"
_FLIGHT_RECORDER = "Add the flight recorder's dumps, which show how far each rank had got in every group."


class _Words(NamedTuple):
    seen: str
    ruled_out: str
    decides: str
    cause: Cause | None = None


def reword(finding: Finding, waits: Waits) -> None:
    job = waits.job
    if job.shows.timeline or job.evidence.routine or job.evidence.tokens:
        return
    if finding.cause is causes.LOST_LINK:
        finding.ruled_out.append("A plain wait for a late rank: that keeps its connections.")
    if finding.cause not in (causes.NO_RINGS, causes.OUT_OF_SIGHT):
        return
    if words := next(filter(None, (describe(waits) for describe in _IN_ORDER)), None):
        finding.cause = words.cause or finding.cause
        keeps_case = words.seen[1:2].isupper()  # as "vLLM" does
        finding.summary = f"{words.seen.rstrip('.')}." if keeps_case else sentence(words.seen.rstrip("."))
        finding.ruled_out += filter(None, [words.ruled_out])
    dumps = "Add the dumps and logs of the ranks that are missing."
    decides = words.decides if words else dumps if finding.cause is causes.OUT_OF_SIGHT else _TAKE_STACKS
    finding.next_steps = [decides, NEXT_TIME]


def is_over(job: Job) -> bool:
    """Whether the logs show the run's end, so that there is no process left to look at."""
    errors = any(dump.error for process in job.processes for dump in process.info.dumps)
    ended = (
        job.evidence.logged_ops or job.logged("exit") or job.logged("watchdog_stuck") or job.logged("store")
    )
    return not job.shows.timeline and bool(ended or errors or job.logged("timeout"))


def _cancelled(waits: Waits) -> _Words | None:
    job = waits.job
    dumped = any(not dump.error for process in job.processes for dump in process.info.dumps)
    if dumped or job.evidence.logged_ops or job.logged("stall") or not (said := job.logged("cancelled")):
        return None
    return _Words(
        f"Slurm ended the job ({said[0][0].text}), which also cuts the connections between its ranks",
        "",
        "See whether the log shows progress until then. If it does, the job did not hang.",
    )


def _lost_store(waits: Waits) -> _Words | None:
    ids = {op.process for op in waits.job.evidence.logged_ops if op.lost_store}
    if not (them := [process for process in waits.job.processes if process.id in ids]):
        return None
    return _Words(
        f"{who(them)} lost the connection to the store while waiting for NCCL's unique id",
        "A plain wait for a late rank: that ends in a timeout.",
        "Add the log of rank 0's host, which has the store: look for the first process that ended there.",
    )


def _timeouts(waits: Waits) -> _Words | None:
    job = waits.job
    timed_out = [
        b for p in job.processes if p.recording.waits and (b := waits.principal(p)) and b.seen.timed_out
    ]
    if not timed_out:
        return None
    them = [blocked.process for blocked in timed_out]
    places = {(blocked.op.name, blocked.op.group, blocked.op.seq) for blocked in timed_out}
    if len(places) > 1:
        seen = f"{who(them)} timed out in {len(places)} different ops ({fold_waits(job, timed_out, most=2)})"
    else:
        own = next((op for op in job.evidence.logged_ops if op.process == them[0].id and op.op), None)
        place = wait_name(job, timed_out[0], with_sites=True)
        kind = f", probably {quotes.kind_of(own)}" if own and quotes.kind_of(own) else ""
        seen = f"{who(them)} timed out after {duration(timed_out[0].lasted)} in {place}{kind}"
    same = len(places) == 1 and len(them) > 1
    ruled_out = sentence(
        f"that {who(them)} came late: {verb(them, 'it', 'they')} had reached the op"
        + ", with the same type and size" * same
    )
    decides = _other_logs(waits) if _unheard(waits) or len(places) == 1 else _FLIGHT_RECORDER
    return _Words(f"{seen}; {_coverage(waits)}", ruled_out, decides)


def _unheard(waits: Waits) -> list[ProcessView]:
    job = waits.job
    return [*job.unseen, *(p for p in job.ranks if not p.known and not waits.of[p])]


def _coverage(waits: Waits) -> str:
    job = waits.job
    stuck = [process for _, process in job.logged("watchdog_stuck") if process and not process.known]
    unheard = [process for process in _unheard(waits) if process not in stuck]
    if stuck:
        return f"NCCL's watchdog thread was stuck on {who(stuck)}, in a CUDA call or for the GIL"
    if unheard and job.logged("stall") and not job.evidence.logged_ops:
        return f"there is no stack of {who(unheard)}"
    if not unheard:
        return "nothing here shows whom they waited for"
    heard = {
        process.rank // GPUS_PER_HOST for process in job.ranks if process.known and process.rank is not None
    }
    hosts = math.ceil((max(process.rank or 0 for process in (*unheard, *job.ranks)) + 1) / GPUS_PER_HOST)
    if len(heard) == 1 < hosts and sum(process.known for process in job.ranks) > 1:
        least = "" if any(process.info.world_size for process in job.ranks) else "at least "
        return f"this looks like one host's log of {least}{hosts}, with nothing from {who(unheard)}"
    return f"there is nothing from {who(unheard)}"


def _other_logs(waits: Waits) -> str:
    whose = who(unheard) if (unheard := _unheard(waits)) else "all the other ranks"
    if waits.job.logged("repeats_dropped"):
        return f"Ray dropped some ranks' errors as repeats. Add the logs of {whose} from {_RAY_LOGS}."
    return f"Add the whole logs of {whose}: look for the rank with no such error, or an earlier one."


def _dump_signal(waits: Waits) -> _Words | None:
    job = waits.job
    heard = [process for _, process in job.logged("dump_signal") if process]
    counted = [process for process in job.processes if process.recording.groups]
    if not heard and all(process.shows.every_op for process in counted):
        return None
    heard, first = heard or counted, logs.timed_out_first(job)
    done = [process for process in heard if not waits.of[process] and process not in first]
    origin = who(first) if first else "a rank"
    seen = f"{origin} timed out and set off a dump, but no line here names the op"
    if done:
        seen += f"; {who(done)} had no op open on the world group, and may have come late"
    elif first and not any(waits.of[process] for process in first):
        seen += ", which was not on the world group"
    log = f"the log of {origin}" if first else "the logs of the other ranks"
    return _Words(
        seen,
        sentence(f"that {origin} came late: a timeout is the end of a wait") if first else "",
        f"Add {log}: the line `Watchdog caught collective operation timeout` has the op.",
    )


def _watchdogs(waits: Waits) -> _Words | None:
    if not (seen := quotes.stuck_watchdogs(waits.job)):
        return None
    ruled_out = "A plain wait for a late rank: a watchdog that runs would have logged that as a timeout."
    return _Words(seen, ruled_out, quotes.NATIVE_STACKS, causes.WATCHDOG_STUCK)


def _store(waits: Waits) -> _Words | None:
    job = waits.job
    said = job.logged("store")
    for_id = [blocked.process for blocked in waits.blocked.values() if blocked.op.name == WAIT_FOR_ID]
    them = [process for _, process in said if process and process.rank is not None]
    subject = who(them) if them else "a rank"
    if for_id:
        seen = f"{who(for_id)} waited in vain for NCCL's unique id from the first rank of a group"
        decides = "Add the log of that group's first rank, which had not come to the group's first op."
    elif peer := next((entry.peer for entry, _ in said if entry.peer), None):
        seen = f"{subject} could not connect to the store at {peer}, so the job never started"
        decides = f"Check that rank 0 was started on {peer}, and that the other hosts can reach that address."
    elif joined := next((entry.text for entry, _ in said if entry.text), None):
        seen = f"start-up timed out at the store: {joined}"
        decides = "Add the logs of all hosts, and look for the rank that was not started, or failed early."
    elif said:
        seen = (
            f"{subject} timed out at the store, waiting for a key that another rank sets; {_coverage(waits)}"
        )
        return _Words(seen, "A fault of a GPU or of NCCL: the wait was at the store.", _other_logs(waits))
    else:
        return None
    return _Words(seen, "A hang in a collective: none had begun on this group.", decides, causes.NOT_JOINED)


def _failed_waits(waits: Waits) -> _Words | None:
    job = waits.job
    failed = [b for b in waits.blocked.values() if b.seen.error and (b.seen.timed_out or b.seen.lost_peer)]
    if not failed:
        if said := job.logged("timeout"):
            return _Words(said[0][0].text, "", "Add the lines above this one, which begin with `[rankN]:`.")
        return None
    lost = any(blocked.seen.lost_peer for blocked in failed)
    them = [blocked.process for blocked in failed]
    subject = who(them) if all(process.rank is not None for process in them) else count(len(them), "rank")
    subject = "a rank" if subject == "1 rank" else subject
    what = "lost the connection to a peer" if lost else "timed out"
    place = wait_name(job, failed[0], with_sites=True)
    ruled_out = "A peer that is merely slow: it would have kept its connection." if lost else ""
    return _Words(
        f"{subject} {what} in {place}; {_coverage(waits)}",
        ruled_out or sentence(f"that {subject} came late: the error is that of a wait"),
        _other_logs(waits),
    )


def _engine_stall(waits: Waits) -> _Words | None:
    job = waits.job
    stalls, delays = job.logged("stall"), job.logged("delay")
    if not (stalls or delays):
        return None
    said = next((entry.text for entry, _ in (*stalls, *delays) if entry.text), "A step made no progress.")
    ruled_out = "An idle server: work was under way." if stalls else ""
    raised = quotes.exceptions(job)[:1]
    if places := _places(waits):
        unheard = _unheard(waits)
        decides = (
            f"Add the stacks or the log of {who(unheard)}, which the ranks here may be waiting for."
            if unheard
            else "Take `py-spy dump --native` while it hangs: it tells a stuck GPU from an endless loop."
        )
        return _Words(
            f"{said} Then {places}{_spins(waits)}" + f"; {_coverage(waits)}" * bool(unheard),
            ruled_out,
            decides,
        )
    if build := quotes.open_build(job):
        return _Words(f"{said} {build}", ruled_out, _LOOK_FOR_COMPILER)
    doubt = "No stack shows where the ranks were" if stalls else "A long compile or load gives this too"
    if raised:
        return _Words(
            f"{said} {raised[0]}", ruled_out, "Look at that exception first: it may have set off the wait."
        )
    return _Words(f"{said} {doubt}", ruled_out, _STACKS_OF_A_TIMEOUT if stalls else _TAKE_STACKS)


def _experts(waits: Waits) -> _Words | None:
    if not (seen := quotes.expert_waits(waits.job)):
        return None
    ruled_out = "That the ranks which logged this came late: they were waiting."
    decides = "Add the log of that host's other ranks: look for one with an earlier error, or a long compile."
    return _Words(seen, ruled_out, decides)


def _starting(waits: Waits) -> _Words | None:
    job = waits.job
    if _places(waits):
        return None
    if build := quotes.open_build(job):
        return _Words(build, "", _LOOK_FOR_COMPILER)
    if not (said := job.logged("starting")):
        return None
    waiting = [process for _, process in said if process and process.rank is not None]
    whom = f"the rank that logs no such line, as {who(waiting)} did" if waiting else "the engine's processes"
    return _Words(
        f"{said[-1][0].text}; a slow start gives this too",
        "A hang in the job's own work: no line shows that it had begun.",
        f"If it still waits, take `py-spy dump --native` of {whom}.",
    )


def _engine_alone(waits: Waits) -> _Words | None:
    """Stacks of an engine's other processes, which are no ranks."""
    job = waits.job
    others = [waits.host(process) for process in job.processes if process.series.stack]
    if not others or _places(waits) or any(gpu.faults for gpu in job.evidence.gpus):
        return None
    seen = next((each for each in others if each.state == "waiting"), others[0])
    place = f"{who([seen.actor.process])} is {doing_of(seen)}{at(seen.site)}"
    decides = "Add the stacks of the workers that hold the GPUs, taken at the same time."
    return _Words(f"{place}; it is no rank, and no rank's stack is here", "", decides)


def _spins(waits: Waits) -> str:
    stacks = [stack for process in waits.job.ranks if (stack := process.series.stack)]
    in_c = all(stack.active and not stack.owns_gil and activity(stack) == "compute" for stack in stacks)
    return ", which probably is a wait for a GPU" if in_c and waits.job.logged("stall") else ""


def _crash(waits: Waits) -> _Words | None:
    job = waits.job
    if not all(dump.is_past and dump.stacks for process in job.ranks for dump in process.info.dumps):
        return None
    if raised := quotes.exceptions(job):
        decides = "Fix that exception. If other ranks hung after it, add their logs."
        return _Words(f"{raised[0]} No rank is seen to wait", "", decides, causes.RAISED)
    if timeouts := [entry for entry, _ in job.logged("exception") if "Timeout" in entry.text[:60]]:
        seen = f"a process {quotes.raising(timeouts[-1])}: it waited for another, which is not seen here"
        return _Words(seen, "That this process is the cause: it was waiting.", _TAKE_STACKS)
    if ended := job.logged("exit"):
        entry, process = ended[-1]
        subject = who([process]) if process else "a rank"
        why = ", an abort, as after an NCCL timeout" * entry.text.endswith(" -6")
        decides = "Add the lines above the launcher's report, which have that rank's own error."
        return _Words(f"the launcher saw {subject} fail first, with {entry.text}{why}", "", decides)
    return None


def _restart(waits: Waits) -> _Words | None:
    evidence = waits.job.evidence
    if evidence.runs == 1 or evidence.known_stalled or any(process.known for process in waits.job.ranks):
        return None
    decides = "To look into an earlier run, give triage the log up to its restart."
    seen = f"the job was restarted, and the last of its {evidence.runs} runs has logged no sign of a hang"
    return _Words(
        seen, "That an earlier incident goes on: the job has started anew.", decides, causes.RESTARTED
    )


def _stacks(waits: Waits) -> _Words | None:
    job = waits.job
    ranks = [waits.host(process) for process in job.ranks if process.series.stack]
    if not ranks or all(seen.moved for seen in ranks) or any(gpu.faults for gpu in job.evidence.gpus):
        return None
    places, unheard = _places(waits), _unheard(waits)
    if job.evidence.known_stalled:
        return _Words(f"work was stuck, and {places}; {_coverage(waits)}", "", _other_logs(waits))
    all_wait = len(ranks) > 1 and all(seen.state == "waiting" for seen in ranks)
    ruled_out = "That one of these ranks is stuck in its own Python code: all of them wait." * all_wait
    if unheard or len(ranks) == 1:
        decides = (
            f"Add the stacks of {who(unheard) if unheard else 'the other ranks'}, taken at the same time."
        )
    elif all(seen.looks > 1 for seen in ranks):
        decides = (
            "Add the job's log, or `nvidia-smi dmon`: a timeout or spinning GPUs would show that it is stuck."
        )
    else:
        decides = _TAKE_STACKS
    outside = [seen.actor.process for seen in ranks if seen.state != "waiting"]
    if len(outside) == 1 and len(ranks) > 2 and not (unheard or job.in_engine):
        decides += f" If the job does hang, look first at {who(outside)}, which alone does not wait."
    if all_wait and all(seen.call and seen.call.name.startswith("recv") for seen in ranks):
        return _Words(f"{places}; none of them sends, so if this lasts it is a deadlock", ruled_out, decides)
    return _Words(f"{places}; a healthy job can show these stacks too", ruled_out, decides)


def _no_complaint(waits: Waits) -> _Words | None:
    job, evidence = waits.job, waits.job.evidence
    shown = evidence.known_stalled or evidence.logged or evidence.gpus or evidence.ras or evidence.findings
    if shown or evidence.pending is not None or any(process.known for process in job.processes):
        return None
    seen = "nothing here is a sign of a hang, but a job that hangs logs nothing until a timeout passes"
    return _Words(seen, "", f"See whether the log still grows. {_TAKE_STACKS}")


def _places(waits: Waits) -> str:
    places = by_place(waits, waits.job.ranks)
    parts = [f"{who_is(them)} {doing}" for doing, them in places[:2]]
    return ", and ".join(parts + ["the rest are elsewhere"] * (len(places) > 2))


_IN_ORDER: tuple[Callable[[Waits], _Words | None], ...] = (
    _cancelled, _timeouts, _watchdogs, _dump_signal, _lost_store, _store, _experts, _engine_stall,
    _failed_waits, _crash, _starting, _restart, _stacks, _engine_alone, _no_complaint,
)  # fmt: skip
