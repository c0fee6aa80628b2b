"""Which of a peer's threads would have to act for a wait to be met."""

from collections.abc import Mapping

from wedgewatch.analyzers.job.backends import ROOTED
from wedgewatch.analyzers.job.groups import GroupView
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.waits.peers import LARGE_WORLD
from wedgewatch.evidence.history import COMMUNICATION, OPPOSITE, Channel, Op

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


def threads_that_could_take_over(
    waiter: ProcessView, op: Op, view: GroupView | None, peer: ProcessView, idle: bool
) -> set[int]:
    """The side threads that have not made the awaited call, but may do so, or start a thread that does.

    In an idle server every main thread may sit in a receive, until another thread sends the next request.
    `idle` says that the job's feeds show no work.
    """
    if view is None or op.kind not in COMMUNICATION or not peer.side_threads:
        return set()
    answers = _answers(waiter, op, peer)
    latest = answers[max(answers)] if answers else None
    callers = _callers(waiter, op, view, peer)
    others = peer.side_threads.keys() - callers
    if latest and not callers and not view.native:  # the threads that made it have ended
        return others
    if op.kind == "collective" and op.name not in ROOTED:  # all members make it alike
        return set()
    if idle or op.seq <= _WARM_UP:
        return others
    return {thread for thread in others if latest and peer.side_threads[thread] > latest.posted}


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
