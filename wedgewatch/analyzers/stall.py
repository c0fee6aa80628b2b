"""Explains a replica that produces nothing, when no mismatch, death, stop or cycle does."""

from wedgewatch.analyzers import below_python, livelock, stragglers
from wedgewatch.analyzers.clock import Clock
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.phrases import at, duration, how_long, sentence, verb, who
from wedgewatch.analyzers.strands import Strand, Strands


def explain(strands: Strands, clock: Clock) -> Finding:
    window = min(clock.stalled_for or clock.stall_after, clock.stall_after)
    members = [member for member in clock.members if member.recorded and not member.gone]
    everyone = [Strand(member, member.working_thread) for member in members if member in strands.working]
    ends = stragglers.chain_ends(strands, [member for member in clock.members if member.recorded])
    turning = [strand for strand in dict.fromkeys([*everyone, *ends]) if livelock.is_turning(strand, window)]
    moving = set(turning)
    graph = strands.graph("all")
    unblocked = [strand for strand in everyone if strand not in graph.targets]

    def is_inside(strand: Strand) -> bool:
        blocked = strands.blocked.get(strand)
        if blocked is None or blocked.failed or not blocked.need.known or not blocked.frozen:
            return False
        return blocked.wait.op.kind in ("sync", "replay") or not strand.member.silent

    def is_idle(strand: Strand) -> bool:
        stamp = strand.member.stamped_waits.get(strand.thread)
        return stamp is not None and stamp.op.kind == "idle" and not strand.member.silent

    def silent_among(candidates: list[Strand]) -> list[Strand]:
        seen = [strand for strand in candidates if strand.member.recorded or strand.member.process.dumps]
        return [s for s in seen if not (s in moving or s.member.gone or is_inside(s) or is_idle(s))]

    unseen = [strand for strand in ends if not strand.member.recorded]
    # A process that only hands out work has nothing to stamp, so its silence counts last.
    workers = [
        s for s in unblocked if s.member.needed and not any(f.front_end for f in s.member.recording.feeds)
    ]
    if silent := silent_among(ends):
        finding = stragglers.describe(strands, silent + _never_arrived(strands, unseen), "progress_clock")
    elif gone := [strand.member for strand in ends if strand.member.gone]:
        summary = sentence(f"{who(gone)} {verb(gone, 'has', 'have')} exited, and others still wait")
        finding = Finding("dead_rank", "exited", "likely", summary, gone)
    elif absent := _never_arrived(strands, unseen):
        finding = stragglers.describe(strands, absent, "progress_clock")
    elif any(b.frozen for b in stragglers.direct_waiters(strands, [strand.member for strand in unseen])):
        finding = _out_of_sight(strands, unseen)
    elif turning:
        finding = livelock.describe(strands, clock, turning)
    elif not ends and (silent := _left_behind(strands, silent_among(workers))):
        finding = stragglers.describe(strands, silent, "progress_clock")
    elif inside := [strands.blocked[s] for s in dict.fromkeys([*ends, *unblocked]) if is_inside(s)]:
        finding = below_python.describe(strands, inside)
    elif last := _long_awaited(strands, ends) or silent_among(workers) or silent_among(unblocked):
        finding = stragglers.describe(strands, last, "progress_clock")
    else:
        summary = f"Work has been pending for {duration(window)}, but every process waits for new work."
        finding = Finding("inconclusive", "lost_work", "weak", summary)
    finding.alarm = "progress_clock"
    # With nobody waiting on a rank and no stack of it, nothing shows that it isn't waiting itself.
    guessed = finding.cause in ("stuck", "busy") and not any(m.process.dumps for m in finding.culprits)
    if unseen or (guessed and not ends):
        finding.confidence = "weak"
    return finding


def _long_awaited(strands: Strands, ends: list[Strand]) -> list[Strand]:
    awaited = {
        peer for need in {b.need for b in strands.blocked.values() if b.frozen} for peer in need.absent
    }
    return [strand for strand in ends if strand.member in awaited]


def _left_behind(strands: Strands, silent: list[Strand]) -> list[Strand]:
    """With nobody waiting on them, they are suspects only if no other rank is stuck inside an op."""
    return (
        [] if any(blocked.frozen and blocked.need.known for blocked in strands.blocked.values()) else silent
    )


def _never_arrived(strands: Strands, unseen: list[Strand]) -> list[Strand]:
    """A rank has no ring until it joins, so here the lack of one is itself the finding."""
    waits = stragglers.direct_waiters(strands, [strand.member for strand in unseen])
    joining = bool(waits) and all(blocked.op.name == "init_process_group" for blocked in waits)
    on_file = any(member.process.world.startswith("file:") for member in strands.job.members)
    return unseen if joining and (on_file or not strands.job.on_other_hosts) else []


def _out_of_sight(strands: Strands, unseen: list[Strand]) -> Finding:
    members = [strand.member for strand in unseen]
    first = stragglers.direct_waiters(strands, members)[0]
    return Finding(
        "inconclusive",
        "out_of_sight",
        "weak",
        f"The waits lead to {who(members)}, of which there is no record; {who([first.member])} has waited"
        f" {how_long(first)} in {first.op.name}{at(first.wait.site)}.",
    )
