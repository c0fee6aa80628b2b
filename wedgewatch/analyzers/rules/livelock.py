"""Ops keep finishing while work is pending and nothing is produced."""

from itertools import pairwise

from wedgewatch.analyzers.compare import channels
from wedgewatch.analyzers.job.clock import Clock
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER, HEARTBEAT_PERIOD
from wedgewatch.analyzers.observe.observation import Actor
from wedgewatch.analyzers.report.phrases import (
    at,
    count,
    duration,
    sentence,
    verb,
    wait_name,
    who,
    who_is,
)
from wedgewatch.analyzers.rules import queues
from wedgewatch.analyzers.rules.computing import is_computing
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.history import BACKWARD, COMMUNICATION, Op

LONGEST_PERIOD = 256
FEWEST_REPEATS = 3
MOST_OPS_SHOWN = 6
SAMPLED_EVERY = 17  # ops; a prime, so that a loop shows more than one of its own


def is_turning(actor: Actor, window: float) -> bool:
    """Whether the thread finished ops all through the last `window` seconds."""
    process = actor.process
    if not process.shows.timeline:
        return False
    # A sample mostly shows it, and a fast loop has thousands of ops in the window.
    if any(_finished_all_through(actor, window, every) for every in (SAMPLED_EVERY, 1)):
        return True
    return actor.thread == process.working_thread and _issues_hidden_ops(process)


def _finished_all_through(actor: Actor, window: float, every: int) -> bool:
    recent, ends = actor.process.unbroken_ops, []
    for op in recent[::-every]:
        if op.thread == actor.thread and _is_past(op):
            ends.append(actor.process.age(op.ended or op.posted))
            if ends[-1] >= window or ends[0] >= window / 3:
                break
    else:
        if every > 1:
            return False
        if recent and recent[0].number <= 1:
            ends.append(window)  # the history is whole, so nothing finished before it
    gaps = [later - earlier for earlier, later in pairwise([0.0, *(min(age, window) for age in ends)])]
    return bool(ends) and ends[0] < window / 3 and max(gaps) < window / 2


def _is_past(op: Op) -> bool:
    """Whether its thread is done with it. An op awaited through its future is never stamped as ended."""
    past = op.ended is not None or (op.kind == "collective" and not op.waited)
    return past and op.kind not in ("idle", "setup") and op.name != BACKWARD


def _issues_hidden_ops(process: ProcessView) -> bool:
    recording = process.recording
    stamped = any(
        op.kind in COMMUNICATION and process.age(op.posted) < 2 * FROZEN_AFTER for op in recording.ops[-8:]
    )
    recent = recording.native_at > 0 and process.age(recording.native_at) < 2 * HEARTBEAT_PERIOD
    return recent and not stamped and any(group.hides for group in recording.groups)


def describe(waits: Waits, clock: Clock, turning: list[Actor]) -> Finding:
    """Describes the loop that the `turning` threads are in, and any receive that it starves."""
    job = waits.job
    processes = list(dict.fromkeys(actor.process for actor in turning))
    stalled = f"{clock.lack} for {duration(clock.stalled_for or 0.0)}"
    finding = Finding(causes.NO_PROGRESS, "", alarm="progress_clock")
    finding.states = dict.fromkeys(processes, "turning")
    loop = f"{who(processes)} {verb(processes, 'keeps', 'keep')} finishing ops"
    first = min(turning, key=lambda actor: (actor.process.rank is None, actor.process.rank or 0))
    finished = [op for op in first.process.unbroken_ops if op.thread == first.thread and _is_past(op)]
    if period := _period(finished, sizes=True) or _period(finished, sizes=False):
        ops, seconds = period
        names = [op.name for op in ops[:MOST_OPS_SHOWN]] + ["..."] * (len(ops) > MOST_OPS_SHOWN)
        loop = (
            f"{who(processes)} {verb(processes, 'keeps', 'keep')} turning ({', '.join(names)},"
            f" every {duration(seconds)})"
        )
        steps = ", ".join(f"{op.name}{at(op.site)}" for op in ops[:MOST_OPS_SHOWN])
        repeats = (
            f"{who([first.process])} repeats {count(len(ops), 'op')} with a period of {duration(seconds)}"
        )
        finding.evidence.append(sentence(f"{repeats}: {steps}"))
    summary = f"{loop}, but {stalled}"
    waiting = [
        b for p in clock.processes for b in waits.holding_up(p) if b.peers.absent and b.op.kind == "recv"
    ]
    starved = sorted(
        (b for b in waiting if b.lasted >= max(clock.stall_after / 2, FROZEN_AFTER)), key=lambda b: -b.lasted
    )
    if starved:
        finding.cause = causes.STARVED_RECEIVE
        summary += (
            f"; {who([starved[0].process])} is starved in {wait_name(job, starved[0], with_sites=True)}"
        )
        if boundary := channels.first_boundary(waits.streams, starved):
            finding.culprits = [boundary.stage]
            summary += f", and the counts part at {who(finding.culprits)}"
    finding.summary = f"{sentence(summary)} {'' if starved else queues.describe(clock)}".rstrip()
    if computing := [process for process in processes if is_computing(waits, process)]:
        finding.excused = True
        finding.evidence.append(
            sentence(f"{who_is(computing)} computing: one long step, or work done over again")
        )
    return finding


def _period(ops: list[Op], sizes: bool) -> tuple[list[Op], float] | None:
    """The shortest sequence with which the history ends several times over, and how long one takes."""
    ops = ops[-FEWEST_REPEATS * LONGEST_PERIOD :]
    tokens = [(op.name, op.group, op.peer, op.site, sizes and op.nbytes) for op in reversed(ops)]
    best_length = best_reach = 0
    for length in range(1, len(tokens) // FEWEST_REPEATS + 1):
        reach = next((i for i in range(length, len(tokens)) if tokens[i] != tokens[i - length]), len(tokens))
        if reach >= FEWEST_REPEATS * length and reach > best_reach:
            best_length, best_reach = length, reach
        if reach == len(tokens):
            break
    if not best_length:
        return None
    turns = (best_reach - 1) // best_length
    seconds = (ops[-1].posted - ops[-1 - turns * best_length].posted) / turns
    # Start with the first op in the source, so that the same loop always reads the same.
    loop = ops[-best_length:]
    start = min(
        range(best_length), key=lambda i: (loop[i].site.rpartition(":")[0], len(loop[i].site), loop[i].site)
    )
    return loop[start:] + loop[:start], seconds
