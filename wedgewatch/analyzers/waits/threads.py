"""Which of a peer's threads would have to act for a wait to be met."""

from wedgewatch.analyzers.job.groups import GroupView
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.waits.peers import LARGE_WORLD
from wedgewatch.evidence.history import COMMUNICATION, OPPOSITE, Op

_RECENT_OPS = 256


def threads_that_could_act(
    waiter: ProcessView, op: Op, view: GroupView | None, peer: ProcessView, syncing: list[int]
) -> tuple[int, set[int]]:
    """The thread that would most likely do it, and all that might. `syncing` wait for its GPU."""
    matching: set[int] = set()  # those that have made the awaited call before
    others: set[int] = set()
    history: list[Op] = []
    if op.kind in OPPOSITE:
        for_all_waiters = op.peer is None and view is not None and len(view.members) > LARGE_WORLD
        for channel in peer.recording.channels:
            if channel.group == op.group and (for_all_waiters or channel.peer in (waiter.rank, None)):
                (matching if channel.kind != op.kind else others).update(channel.threads)
        history = list(peer.ops_on(op.group, OPPOSITE[op.kind], waiter.rank, op.tag).values())
    elif op.kind == "collective" and view is not None and peer in view.parts:
        matching.update(view.parts[peer].threads)
        history = list(peer.ops_on(op.group).values()) if len(matching) > 1 else []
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
    latest = next((own.thread for own in reversed(history) if own.thread in matching), None)
    if latest is None:
        latest = peer.working_thread if peer.working_thread in matching else min(matching)
    return latest, matching | others


def _on_first_use(op: Op, view: GroupView | None, peer: ProcessView) -> tuple[int, set[int]]:
    """For a call that no thread has made yet. A listener may wait beside one with nothing to send so far."""
    main = peer.stamped_waits.get(peer.main_thread)
    if view is None or main is None or main.op.kind not in (*COMMUNICATION, "waiting"):
        others = () if peer.main_is_joining else (peer.main_thread,)
        return peer.working_thread, {peer.working_thread, *others}
    on_group = {thread for c in peer.recording.channels if c.group == op.group for thread in c.threads}
    on_group.update(view.parts[peer].threads if peer in view.parts else ())
    return peer.main_thread, {peer.main_thread, *on_group}
