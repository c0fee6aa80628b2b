"""Which of a peer's threads would have to act for a wait to be met."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from wedgewatch.analyzers.job.groups import GroupView
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.stacks import frames
from wedgewatch.analyzers.waits.peers import LARGE_WORLD
from wedgewatch.evidence.history import COMMUNICATION, OPPOSITE, Channel, DeadThread, Op

_RECENT_OPS = 256
_WARM_UP = 8  # calls on a channel, which needn't come from the thread that will serve it


def threads_that_could_act(
    waiter: ProcessView, op: Op, view: GroupView | None, peer: ProcessView, syncing: list[int]
) -> tuple[int, set[int]]:
    """The thread that would most likely do it, and all that might. `syncing` wait for its GPU."""
    matching, others = _callers(waiter, op, view, peer), set[int]()
    if op.kind in OPPOSITE:
        others = {thread for channel in _channels(waiter, op, view, peer) for thread in channel.threads}
    elif op.kind not in COMMUNICATION:
        live = {thread.id for thread in peer.recording.threads}
        others = {own.thread for own in peer.recording.ops[-_RECENT_OPS:] if own.name == op.name} & live
    working = peer.stamped_waits.get(peer.working_thread)
    if op.kind == "waiting" and working and working.op.kind == "idle":
        # It has handed the rest of the step to a thread that waits for the device.
        matching.update(syncing)
        others.add(peer.working_thread)
    if not matching:
        likeliest, possible = _on_first_use(op, view, peer)
        return likeliest, possible | others
    calls = reversed(list(_answers(waiter, op, peer).values())) if len(matching) > 1 else ()
    latest = next((own.thread for own in calls if own.thread in matching), None)
    if latest is None:
        latest = peer.working_thread if peer.working_thread in matching else min(matching)
    return latest, matching | others


class Standby(NamedTuple):
    """The side threads that have not made an awaited call, but may do so, or start a thread that does."""

    threads: set[int]
    expected: bool = False  # no other thread has shown that the call is its job


def on_standby(waiter: ProcessView, op: Op, view: GroupView | None, peer: ProcessView) -> Standby:
    """In an idle server every main thread may sit in a receive, until another thread sends a request."""
    if view is None or op.kind not in COMMUNICATION or not peer.side_threads:
        return Standby(set())
    if peer.info.role:  # an engine's threads each keep to their job
        return Standby(set())
    callers, answers = _callers(waiter, op, view, peer), _answers(waiter, op, peer)
    others = peer.side_threads.keys() - callers
    latest = answers[max(answers)] if answers else None
    has_ended = latest is not None and latest.thread not in callers and not view.native
    is_new = latest is not None and any(peer.side_threads[thread] > latest.posted for thread in others)
    expected = has_ended or is_new or op.seq <= _WARM_UP
    if trainer := peer.training_thread:
        # A training loop keeps to itself what it has long used. Another group may be a checkpoint's.
        if trainer.id in callers and not expected:
            return Standby(set())
        # It is never idle, so a long wait for a first collective is worth a warning.
        expected = expected and (op.kind in OPPOSITE or has_ended)
        others -= {trainer.id}
    return Standby(others, expected)


def awaited_sibling(peer: ProcessView, thread: int, blocked: Collection[int]) -> int | None:
    """The `blocked` thread from which this one awaits a result, if no third thread could give it one."""
    if peer.info.role or thread in blocked or not blocked:  # an engine's adapter stamps such waits
        return None
    stacks = {stack.tid: stack for stack in peer.own_stacks if not frames.is_helper(stack)}
    for each in blocked:
        stacks.pop(peer.tid(each), None)
    own = stacks.pop(peer.tid(thread), None)
    if own is None or not frames.awaits_a_thread(own, or_an_event=peer.main_thread in blocked):
        return None
    at_rest = (frames.awaits_a_thread(s, or_an_event=False) or frames.listens(s) for s in stacks.values())
    return min(blocked, key=lambda each: (each != peer.main_thread, each)) if all(at_rest) else None


def dead_caller(waiter: ProcessView, op: Op, peer: ProcessView) -> DeadThread | None:
    """The thread that last made the awaited call, if an exception has ended it since."""
    died = [each for each in peer.recording.dead_threads if each.had_stamped]
    if not died or op.kind not in COMMUNICATION or not (answers := _answers(waiter, op, peer)):
        return None
    latest = answers[max(answers)]
    if any(thread.id == latest.thread for thread in peer.recording.threads):
        return None
    return next((each for each in died if each.at >= latest.posted), None)


def _answers(waiter: ProcessView, op: Op, peer: ProcessView) -> Mapping[int, Op]:
    """The calls with which the peer has met such waits before."""
    if op.kind in OPPOSITE:
        return peer.ops_on(op.group, OPPOSITE[op.kind], waiter.rank, op.tag)
    return peer.ops_on(op.group)


def _callers(waiter: ProcessView, op: Op, view: GroupView | None, peer: ProcessView) -> set[int]:
    """The live threads that have made the awaited call before."""
    if op.kind in OPPOSITE:
        return {t for c in _channels(waiter, op, view, peer) if c.kind != op.kind for t in c.threads}
    return set(view.parts[peer].threads if op.kind == "collective" and view and peer in view.parts else ())


def _channels(waiter: ProcessView, op: Op, view: GroupView | None, peer: ProcessView) -> list[Channel]:
    """The peer's channels with the waiter, both ways."""
    for_all_waiters = op.peer is None and view is not None and len(view.members) > LARGE_WORLD
    channels = (channel for channel in peer.recording.channels if channel.group == op.group)
    return [channel for channel in channels if for_all_waiters or channel.peer in (waiter.rank, None)]


def _on_first_use(op: Op, view: GroupView | None, peer: ProcessView) -> tuple[int, set[int]]:
    """For a call that no thread has made yet. A listener may wait beside one with nothing to send so far."""
    main = peer.stamped_waits.get(peer.main_thread)
    if view is None or main is None or main.op.kind not in (*COMMUNICATION, "waiting"):
        others = () if peer.main_is_joining else (peer.main_thread,)
        return peer.working_thread, {peer.working_thread, *others}
    on_group = {thread for c in peer.recording.channels if c.group == op.group for thread in c.threads}
    on_group.update(view.parts[peer].threads if peer in view.parts else ())
    return peer.main_thread, {peer.main_thread, *on_group}
