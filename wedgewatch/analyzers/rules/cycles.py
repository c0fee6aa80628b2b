"""Deadlocks in which waits form a cycle."""

from collections.abc import Sequence
from itertools import chain

from wedgewatch.analyzers.compare.alignment import odd_ones_out
from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job.clock import Clock
from wedgewatch.analyzers.job.history import signature
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER
from wedgewatch.analyzers.observe.observation import Actor, Basis
from wedgewatch.analyzers.report import training_advice
from wedgewatch.analyzers.report.confidence import ENOUGH_LOOKS
from wedgewatch.analyzers.report.phrases import at, fold_waits, how_long, sentence, verb, who
from wedgewatch.analyzers.rules import devices, severity, work
from wedgewatch.analyzers.rules.finding import Finding, weakest
from wedgewatch.analyzers.rules.straggler_causes import READ_TRACEBACK
from wedgewatch.analyzers.rules.suspicion import NO_FEED
from wedgewatch.analyzers.stacks.own_line import site_of
from wedgewatch.analyzers.waits.blocked import Blocked, Certainty
from wedgewatch.analyzers.waits.graph import WaitGraph
from wedgewatch.analyzers.waits.threads import dead_caller
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.history import OPPOSITE, DeadThread

_WHICH_SEND = "the start of the dumps, which would show which send belongs to which receive"
_SEE_IF_IT_LASTS = "If the job still makes no progress, restart it."
_WHO_FINISHED = "the flight recorder's dumps, which show how far each rank had got in every group"


def find(waits: Waits, stalled: bool, clocks: Sequence[Clock] = ()) -> Finding | None:
    proven = _cycles(waits.graph(Certainty.SURE))
    if stalled:
        cores = _cycles(waits.graph(Certainty.LIKELY)) or _leading_nowhere(waits)
    else:
        has_lasting_sync = any(blocked.certainty == Certainty.LASTING for blocked in waits.blocked.values())
        may_last = has_lasting_sync or any(process.side_threads for process in waits.job.processes)
        # A clock that is about to run out will say more than the length of the waits does.
        too_soon = any(clock.grace or (clock.stalled_for or 0.0) >= clock.stall_after / 2 for clock in clocks)
        cores = _cycles(waits.graph(Certainty.LASTING)) if may_last and not too_soon else []
    on_core = set(chain(*proven, *cores))
    if not on_core:
        return None
    # The stricter graphs show that it is a deadlock, and the full one shows who is part of it.
    whole = [cycle for cycle in _cycles(waits.graph(Certainty.POSSIBLE)) if on_core.intersection(cycle)]
    cycles = [_one_for_each_op(waits, cycle) for cycle in whole or proven or cores]
    on_cycle = list(chain(*cycles))
    processes = list(dict.fromkeys(blocked.process for blocked in on_cycle))
    # A long kernel ahead of a buffered send, or of a sync, looks the same until it ends.
    rests_on_gpus = any(
        _may_be_behind_a_kernel(waits.blocked[actor]) for actor in chain(*(whole or proven or cores))
    )
    involved = dict.fromkeys(chain(processes, *map(waits.streams.partners, processes)))
    if rests_on_gpus and (busy := devices.computing(waits, involved)):
        return devices.describe_computing(waits, busy, on_cycle) if stalled else None
    if any(
        blocked.op.kind in OPPOSITE and blocked.op.group in waits.job.lineup.unaligned for blocked in on_cycle
    ):
        return _cycle_or_failed_gpu(waits, on_cycle, _WHICH_SEND)
    standby = [] if proven else waits.on_standby(on_cycle)
    if severity.work_counts(clocks) and (at_work := _behind_a_side_thread(waits, standby, on_cycle)):
        return at_work
    culprits = list(dict.fromkeys(chain(*map(_culprits, cycles))))
    assumed = not proven and any(_absence_is_assumed(waits, blocked) for blocked in on_cycle)
    if not proven and len(culprits) == len(processes) and _is_one_reading_of_many(on_cycle, assumed):
        return _cycle_or_failed_gpu(waits, on_cycle, _WHO_FINISHED)
    lasted = how_long(*on_cycle)
    bereft = _without_their_threads(on_cycle, bool(proven))
    if bereft:
        (first, dead), culprits = next(iter(bereft.items())), list(bereft)
        lead = (
            f'the thread "{dead.name}" of {who([first])} died of {dead.error}{at(dead.site)}, and'
            f" {who(processes)} have waited {lasted} for each other"
        )
    elif len(processes) == 1:
        lead = f"the threads of {who(processes)} have waited {lasted} for each other"
    elif len(culprits) < len(processes):
        differs = verb(culprits, "differs", "differ")
        lead = f"{who(culprits)} {differs} from the others, in a cycle of waits {lasted} old"
    else:
        lead = f"{who(processes)} have waited {lasted} for each other"
    unsampled = rests_on_gpus and not devices.are_sampled(waits, processes)
    may_be_buffered = any(b.stream and b.process.shows.timeline and b.op.kind == "send" for b in on_cycle)
    finding = Finding(
        causes.CYCLE,
        sentence(f"{lead}: {fold_waits(waits.job, on_cycle, first=set(culprits))}"),
        culprits,
        "state" if proven or not stalled else "progress_clock",
        excused=unsampled and may_be_buffered,
        basis=Basis.STAMP if proven else weakest(on_cycle),
        conclusive=bool(proven) and not unsampled,
        unconfirmed=assumed or any(map(_names_no_sure_peer, on_cycle)),
        sites={b.process: (b.op.site if b.stream else "") or b.site for b in on_cycle},
    )
    if not (proven or stalled):
        _add_doubts_of_length(finding)
    restart = _SEE_IF_IT_LASTS if finding.may_pass or standby else causes.CYCLE.advice[0]
    finding.advice = (restart, *causes.CYCLE.advice[1:])
    if bereft:
        finding.sites |= {process: dead.site for process, dead in bereft.items() if dead.site}
        finding.states = dict.fromkeys(bereft, causes.EXCEPTION.name)
        finding.on_other_threads = set(bereft)
        finding.advice = (restart, READ_TRACEBACK)
    elif waits.job.trains and len(culprits) < len(processes):
        odd = next(blocked for blocked in on_cycle if blocked.process in culprits)
        finding.advice = (*training_advice.on_cycle(odd.op, culprits), *finding.advice)
    if assumed:
        finding.evidence.append("A GPU that has failed in an op which its peers finished looks the same.")
        finding.missing.append(_WHO_FINISHED)
    if len(cycles) > 1:
        finding.evidence.append(f"There are {len(cycles)} separate cycles.")
    if finding.conclusive:
        finding.evidence.append("No op that a peer has posted or finished matches these waits.")
    else:
        finding.evidence.append(f"The cycle is not proven: {_doubt(on_cycle, bool(proven), standby)}.")
    return finding


def _without_their_threads(on_cycle: list[Blocked], proven: bool) -> dict[ProcessView, DeadThread]:
    """The processes on the cycle that an exception has left without a thread, before the cycle closed.

    That thread made the awaited calls, or it died as its process went quiet, and may have fed the caller.
    """
    found: dict[ProcessView, DeadThread] = {}
    waiting = {blocked.process for blocked in on_cycle if blocked.process.recording.dead_threads}
    for process in () if proven else waiting:
        for dead in process.recording.dead_threads:
            if abs(dead.at - process.quiet_since) < FROZEN_AFTER:
                found[process] = dead
    for blocked in {blocked.peers: blocked for blocked in on_cycle}.values() if waiting else ():
        for peer in waiting.intersection(blocked.peers.absent):
            if caller := dead_caller(blocked.process, blocked.op, peer):
                found[peer] = caller
    closed = min(blocked.lasted for blocked in on_cycle) - FROZEN_AFTER
    in_order = sorted(found, key=lambda process: process.sort_key)
    return {process: found[process] for process in in_order if process.age(found[process].at) >= closed}


def _behind_a_side_thread(waits: Waits, standby: list[Actor], on_cycle: list[Blocked]) -> Finding | None:
    """Names a thread that works, such as on a checkpoint, and may make an awaited call afterwards."""
    for actor in standby:
        if doing := work.of_side_thread(waits, actor):
            process = actor.process
            lead = f"{_name_thread(actor)} is at work ({doing}), and may yet end these waits"
            summary = sentence(f"{lead}: {fold_waits(waits.job, on_cycle)}")
            stack = next((each for each in process.own_stacks if each.tid == process.tid(actor.thread)), None)
            sites = {process: site_of(stack)} if stack else {}
            return Finding(causes.WORKING, summary, [process], "progress_clock", sites=sites)
    return None


def _name_thread(actor: Actor) -> str:
    tid = actor.process.tid(actor.thread)
    name = next(thread.name for thread in actor.process.recording.side_threads if thread.tid == tid)
    return f'the thread "{name}" of {who([actor.process])}'


def _add_doubts_of_length(finding: Finding) -> None:
    """For a cycle that only the length of its waits shows, with no sign that work is stuck."""
    finding.looks = ENOUGH_LOOKS  # each heartbeat has looked
    # A loop that polls a tensor on the CPU has the same stack, and so has a sync with another stream.
    # A side thread may be about to send for the first time.
    finding.excused = True
    finding.missing.append(NO_FEED)


def _cycle_or_failed_gpu(waits: Waits, on_cycle: list[Blocked], missing: str) -> Finding:
    them, places = who(blocked.process for blocked in on_cycle), fold_waits(waits.job, on_cycle)
    summary = sentence(f"{them} wait for each other, or the GPU of one of them has failed: {places}")
    return Finding(causes.CYCLE_OR_DEVICE, summary, missing=[missing])


def _cycles(graph: WaitGraph) -> list[list[Actor]]:
    found = [[node for node in cycle if isinstance(node, Actor)] for cycle in graph.cycles()]
    return sorted(found, key=lambda cycle: min(actor.process.sort_key for actor in cycle))


def _leading_nowhere(waits: Waits) -> list[list[Actor]]:
    """Cycles that need ops to run in the order of their posting, where nothing else can explain the waits."""
    graph = waits.graph(Certainty.POSSIBLE)
    explained = graph.reaching(graph.ends())
    return [
        cycle
        for cycle in _cycles(graph)
        if cycle[0] not in explained
        and any(actor.queue for actor in cycle)
        and all(waits.blocked[actor].frozen for actor in cycle)
    ]


def _one_for_each_op(waits: Waits, cycle: list[Actor]) -> list[Blocked]:
    """The cycle's waits to show. Of a thread and its streams behind one op, the thread's says most."""
    found: dict[object, Blocked] = {}
    for actor in sorted(cycle, key=lambda actor: actor.process.sort_key):
        shown = waits.shown(waits.blocked[actor])
        found.setdefault((actor.process, id(shown.op)), shown)
    return list(found.values())


def _may_be_behind_a_kernel(blocked: Blocked) -> bool:
    stream = blocked.stream
    return stream is not None and (
        blocked.actor.queue is None or stream.may_finish_alone or not stream.counted
    )


def _is_one_reading_of_many(on_cycle: list[Blocked], assumed: bool) -> bool:
    """Whether the cycle may be an illusion. Behind a failed GPU all time out, and guesses close any chain."""
    if any(blocked.seen.timed_out and blocked.peers.any_one for blocked in on_cycle):
        return [blocked.op.name for blocked in on_cycle] not in (["recv"] * 2, ["send"] * 2)
    return assumed and len(set(map(_place, on_cycle))) > 2


def _absence_is_assumed(waits: Waits, blocked: Blocked) -> bool:
    """Whether an absent peer tells only of another op on its GPU, and so may have finished this one."""
    view = blocked.peers.view
    return view is not None and any(
        peer not in view.parts and not peer.shows.every_op and waits.streams.busy(peer)
        for peer in blocked.peers.absent
    )


def _names_no_sure_peer(blocked: Blocked) -> bool:
    """Whether it needs a rank that was not seen, or only the group of its send or receive is known."""
    view = blocked.peers.view
    if view is not None:
        return view.has_unseen and any(peer.unseen for peer in blocked.peers.absent)
    return any(peer.unseen for peer in blocked.peers.absent) or (
        blocked.seen.timed_out and blocked.peers.any_one
    )


def _culprits(cycle: list[Blocked]) -> list[ProcessView]:
    sides = grouped((_place(blocked), blocked.process) for blocked in cycle)
    return odd_ones_out(list(sides.values())) or [blocked.process for blocked in cycle]


def _place(blocked: Blocked) -> object:
    """The same for the ranks that sit in one collective."""
    op, view = blocked.op, blocked.peers.view
    if op.kind != "collective" or view is None:
        return blocked.peers if op.kind == "setup" else blocked.actor
    # Some ranks get through a broadcast before all have entered it, and stop in the group's next op.
    # They are held up by the same absence as those still inside, so they count as inside too.
    seq = min(op.seq, view.entered_by_all + 1)
    return view, seq, signature(view.ops(blocked.process).get(seq, op))


def _doubt(on_cycle: list[Blocked], but_for_gpus: bool, standby: list[Actor]) -> str:
    if but_for_gpus:
        return "without GPU samples, long kernels ahead of these ops look the same"
    if any(blocked.seen.may_end_unmet for blocked in on_cycle):
        return "a wait on it has a timeout of its own"
    if min(blocked.certainty for blocked in on_cycle) == Certainty.LASTING:
        return "a sync on it doesn't say which of its GPU's work it waits for"
    if any(blocked.certainty < Certainty.SURE for blocked in on_cycle):
        return "a wait on it is known only from stacks, logs or torch's own counts"
    such_as = f", such as {_name_thread(standby[0])}," if standby else ""
    return f"another live thread{such_as} could use one of its channels"
