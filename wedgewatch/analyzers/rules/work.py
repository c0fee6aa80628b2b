"""Says whether a process has worked lately, and at what."""

import math

from wedgewatch.analyzers.job.process import RECENT_OPS, ProcessView
from wedgewatch.analyzers.observe.observation import Actor, Basis
from wedgewatch.analyzers.observe.work import signs_of
from wedgewatch.analyzers.report.phrases import duration, listed, sentence, who
from wedgewatch.analyzers.stacks.frame_table import COMPILER_PROGRAMS
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence.history import COMMUNICATION
from wedgewatch.evidence.work import Child, Sign

SAME_MOMENT = 3.0  # seconds, within which signs are reported together


def is_held_up(waits: Waits, process: ProcessView) -> bool:
    """Whether it has long waited for a peer or in a stamped call, so its CPU and children end no stall.

    They may if it is another of its threads that the peers wait for, such as one that writes a checkpoint.
    """
    blocked = waits.blocked.get(Actor.host(process))
    is_waiting = blocked and blocked.frozen and (blocked.peers.absent or blocked.seen.basis == Basis.STAMP)
    return bool(is_waiting) and process not in waits.awaited_threads


def signs(waits: Waits, process: ProcessView) -> list[Sign]:
    """Its signs of work that could end a stall, the latest first."""
    beside = set(waits.awaited_threads.get(process, ())) - {process.working_thread}
    found = signs_of(process, waits.host(process), waits.gpu(process), set(map(process.tid, beside)))
    if is_held_up(waits, process):  # a large op may itself take long
        inside = not waits.blocked[Actor.host(process)].peers.absent
        return [sign for sign in found if inside and sign.pid is None and sign.kind in ("network", "gpu")]
    return found


def since_work(waits: Waits, process: ProcessView) -> float:
    """Seconds since its last sign of work. Infinite if none was seen."""
    work, found = process.info.work, signs(waits, process)
    return max(work.until - found[0].at, 0.0) if work and found else math.inf


def since_op(process: ProcessView) -> float:
    """Seconds since it last entered or finished an op."""
    recording, kinds = process.recording, (*COMMUNICATION, "replay", "setup")
    times = [op.ended or op.posted for op in recording.ops[-RECENT_OPS:] if op.kind in kinds]
    last = max([*times, recording.native_at, recording.device_moved_at])
    return process.age(last) if last else math.inf


def works(waits: Waits, process: ProcessView) -> bool:
    """Whether it has shown a sign of work in the last seconds."""
    return since_work(waits, process) < process.thresholds.stall_after / 2


def of_side_thread(waits: Waits, actor: Actor) -> str:
    """What a thread has lately been seen to do while the working one waits. Empty if nothing."""
    process, work, tid = actor.process, actor.process.info.work, actor.process.tid(actor.thread)
    for sign in signs_of(process, waits.host(process), waits.gpu(process), {tid}):
        # Nothing says which thread has used a file or a connection, or has started a child.
        may_be_its = sign.tid in (tid, None) and sign.kind != "gpu"
        if work and may_be_its and work.until - sign.at < process.thresholds.stall_after:
            return _phrase(sign, "it" if sign.pid is None else "a child")
    return ""


def runs_compiler(waits: Waits, process: ProcessView) -> bool:
    """Whether one of its children is a compiler that has worked in the last seconds."""
    if (work := process.info.work) is None:
        return False
    compilers = {child.pid for child in work.children if COMPILER_PROGRAMS.fullmatch(child.name)}
    lately = work.until - process.thresholds.stall_after / 2
    return any(sign.pid in compilers and sign.at > lately for sign in signs(waits, process))


def name_of(child: Child) -> str:
    return f"{child.name or 'a process'} (pid {child.pid})"


def at_what(waits: Waits, process: ProcessView) -> str:
    """Such as "it receives or sends 3.1 MB/s and cc1plus (pid 812) uses 1.0 cores"."""
    work, found = process.info.work, signs(waits, process)
    names = {child.pid: name_of(child) for child in work.children} if work else {}
    said: dict[object, str] = {}
    for sign in found:
        if found[0].at - sign.at < SAME_MOMENT:
            said.setdefault((sign.kind, sign.pid is None), _phrase(sign, names.get(sign.pid or 0, "it")))
    return listed(list(said.values())[:3])


def _phrase(sign: Sign, subject: str) -> str:
    rate = f"{sign.rate / 1e6:.1f} MB/s" if sign.rate >= 1e6 else f"{sign.rate / 1e3:.1f} kB/s"
    if sign.kind == "cpu" and sign.tid is None and sign.pid is None:
        return f"its short-lived children use {sign.rate:.0%} of a core"
    return {
        "cpu": f"{subject} uses {sign.rate:.0%} of a core",
        "data": f"{subject} reads or writes {rate}",
        "network": f"{subject} receives or sends {rate}",
        "disk": f"a slow disk answers {subject}",
        "gpu": "its GPU computes",
    }.get(sign.kind, "files are written beside its lock")


def evidence_on(waits: Waits, process: ProcessView) -> str:
    """One sentence on what was measured, if anything was."""
    if (work := process.info.work) is None or process.stopped or is_held_up(waits, process):
        return ""
    if works(waits, process):
        return sentence(f"{who([process])} works: {at_what(waits, process)}")
    quiet = min(since_work(waits, process), work.until - work.since)
    lacking = "has used a CPU, moved data or computed on a GPU"
    return sentence(
        f"{who([process])} is parked: for at least {duration(quiet)}, neither it nor a child {lacking}"
    )
