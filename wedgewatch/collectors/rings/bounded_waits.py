"""Shows a `bounded_wait` as what it is to its peers: the caller's own wait on the op, with a timeout.

The ring has it in two pieces: the caller's `waiting` block, and either its polls or a parked thread's wait.
"""

from msgspec.structs import replace

from wedgewatch.evidence.history import Recording, Wait
from wedgewatch.recorder.layout import BOUNDED_WAIT, PARKED_THREAD


def blocks(recording: Recording) -> list[Wait]:
    return [w for w in recording.waits if w.op.kind == "waiting" and w.op.name.startswith(BOUNDED_WAIT)]


def join_pieces(recording: Recording) -> None:
    parked = {thread.id: thread.name for thread in recording.threads if thread.name.startswith(PARKED_THREAD)}
    for wait in recording.waits:
        if wait.thread in parked:  # its caller may be in `on_stall`, or have given up
            wait.timeout, wait.site = True, wait.op.site
    tids = {thread.id: thread.tid for thread in recording.threads}
    for block in blocks(recording):
        name = f"{PARKED_THREAD}{tids.get(block.thread)}"
        pieces = [
            wait
            for wait in recording.waits
            if parked.get(wait.thread) == name or (wait.thread == block.thread and wait.inferred)
        ]
        if pieces:
            latest = pieces[-1]
            whole = replace(latest, thread=block.thread, site=block.site, timeout=True, inferred=False)
            recording.waits = [*(wait for wait in recording.waits if wait is not latest), whole]
