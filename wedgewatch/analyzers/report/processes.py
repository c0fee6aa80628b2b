"""The verdict's line for each process."""

from collections.abc import Iterable

from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER
from wedgewatch.analyzers.observe.observation import Actor, Observation
from wedgewatch.analyzers.report.phrases import at, library_call, op_name, short_site, wait_name
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.rules.straggler_causes import where
from wedgewatch.analyzers.stacks import children, frames
from wedgewatch.analyzers.stacks.frame_table import Activity
from wedgewatch.analyzers.stacks.own_line import site_of
from wedgewatch.analyzers.waits.blocked import Blocked
from wedgewatch.analyzers.waits.peers import Peers
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence.process import Process
from wedgewatch.evidence.verdict import WEDGES, ProcessVerdict, Role

_DOING: dict[Activity | None, str] = {
    "sync": "waiting for the GPU",
    "launch": "in a kernel launch",
    "idle_loop": "waiting for new work",
    "lock": "waiting on a lock",
    "queue": "waiting on a queue",
    "sleep": "asleep",
    "disk": "reading or writing files",
    "compiling": "compiling",
    "breakpoint": "at a breakpoint",
    "terminal": "waiting for input from its terminal",
}


def describe(waits: Waits, finding: Finding) -> list[ProcessVerdict]:
    job, culprits, kind = waits.job, set(finding.culprits), finding.cause.kind
    troubled = kind in WEDGES or (kind == "inconclusive" and any(p.recorded for p in job.processes))
    all_peers = {blocked.peers for blocked in waits.blocked.values()}
    named = {peer for peers in all_peers for peer in peers.absent}
    on_culprit = {peers for peers in all_peers if not culprits.isdisjoint(peers.absent)}
    ids: dict[Peers, list[str]] = {}  # one list for all who wait in one collective
    lines = []
    for process in (*job.processes, *(p for p in job.unseen if p in culprits or p in named)):
        blocked = waits.principal(process)
        if finding.states.get(process) == "turning" or (kind == "healthy" and blocked and not blocked.frozen):
            blocked = None  # it is only passing through
        if process in finding.on_other_threads:
            blocked = None
        waiting = (
            blocked if blocked and not process.stopped and (blocked.failed or not process.gone) else None
        )
        if waiting and waiting.peers not in ids:
            ids[waiting.peers] = (
                [peer.id for peer in waiting.peers.absent] if waiting.peers.known or troubled else []
            )
        held_up = waiting and (waiting.frozen or waiting.failed or waiting.peers in on_culprit)
        is_waiter = (troubled and held_up) or (waiting and waiting.seen.timed_out and not job.shows.timeline)
        role: Role = "culprit" if process in culprits else "waiter" if is_waiter else "bystander"
        site = finding.sites.get(process) or (blocked and blocked.site) or where(Actor.host(process))
        lines.append(
            ProcessVerdict(
                id=process.id,
                rank=process.rank,
                name=process.info.name,
                pid=process.info.pid,
                host=process.host,
                role=role,
                state=finding.states.get(process) or _state(waits, process, blocked),
                site=short_site(site) or None,
                waits_on=ids[waiting.peers] if waiting else [],
                doing=_doing(waits, process, blocked),
                gpus=[gpu.uuid for gpu in job.gpus.of(process.info) if gpu.uuid] or process.info.gpu_uuids,
                call=library_call(site),
            )
        )
        if held_by := finding.children.get(process):
            lines[-1].waits_on = [child.id for child in held_by]
            lines += map(_child_line, held_by)
    return sorted(lines, key=lambda line: (line.rank is None, line.rank or 0, line.id))


def _child_line(child: Process) -> ProcessVerdict:
    stack = children.stack_of(child)
    site = site_of(stack)
    return ProcessVerdict(
        id=child.id,
        rank=None,
        name=child.name,
        pid=child.pid,
        host=child.host,
        role="culprit",
        state=child.status.state if child.status else "unknown",
        site=short_site(site) or None,
        waits_on=[],
        doing=_DOING.get(frames.activity(stack), "") if stack else "",
        call=library_call(site),
    )


def _state(waits: Waits, process: ProcessView, blocked: Blocked | None) -> str:
    seen = waits.host(process)
    if process.gone:
        return "exited" if process.recording.exit == "clean" else "dead"
    if process.stopped or process.state == "stopped":
        return "stopped"
    if blocked:
        return "failed" if blocked.failed else "waiting"
    if seen.state == "idle" or not process.known:
        return seen.state
    if seen.state == "parked" and not process.shows.every_wait:
        return "blocked"
    return "silent" if process.silent else "running"


def _doing(waits: Waits, process: ProcessView, blocked: Blocked | None) -> str:
    stamp = process.stamped_waits.get(process.working_thread)
    if blocked and blocked.peers is not waits.unnamed:
        return f"{'failed ' if blocked.failed else ''}in {wait_name(waits.job, blocked, brief=True)}"
    if not process.shows.every_wait and (blocked or process.series.stack) and not process.gone:
        return doing_of(waits.host(process))
    if stamp and stamp.op.kind in ("idle", "span"):
        return f"in {stamp.op.name}"
    last = process.recording.ops[-1] if process.recording.ops else None
    if last is None:
        return ""
    recent = (
        process.shows.timeline and process.age(last.ended or last.posted) < FROZEN_AFTER and not process.gone
    )
    return "between ops" if recent else f"after {op_name(waits.job, process, last, brief=True)}"


def by_place(waits: Waits, processes: Iterable[ProcessView]) -> list[tuple[str, list[ProcessView]]]:
    """Those that have a stack, by what it shows them to do and where. The commonest place comes first."""
    seen = (waits.host(process) for process in processes if process.series.stack)
    alike = grouped((doing_of(each) + at(each.site), each.actor.process) for each in seen)
    return sorted(alike.items(), key=lambda place: -len(place[1]))


def doing_of(seen: Observation) -> str:
    """What a stack shows a thread to be doing, such as "in all_reduce" or "waiting on a lock"."""
    stack = seen.actor.process.series.stack
    if seen.call and seen.call.kind != "sync":
        return f"in {seen.call.name}"
    if "TimeoutError" in seen.error[:60]:
        return "in a wait that timed out"
    if stack and frames.waits_for_build_lock(stack):
        return "waiting for a compiler's lock"
    if seen.activity == "queue" and children.waits_for_data(stack):
        return "waiting on the data loader"
    unknown = {True: "active", False: "asleep or blocked", None: "outside communication"}
    return _DOING.get(seen.activity) or unknown[stack.active if stack else None]
