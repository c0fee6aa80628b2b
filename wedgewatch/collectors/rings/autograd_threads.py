"""Shows the ops of autograd's threads as what they are to the user: part of a call of `backward`.

On a GPU, the thread that calls it sleeps while one of autograd's runs the hooks, and FSDP's issue ops.
"""

from bisect import bisect_right
from itertools import chain

from wedgewatch.evidence.history import BACKWARD, Recording
from wedgewatch.evidence.sites import Site
from wedgewatch.recorder.layout import AUTOGRAD_THREAD


def fold(recording: Recording) -> None:
    helpers = {thread.id for thread in recording.threads if thread.name.startswith(AUTOGRAD_THREAD)}
    if not helpers:
        return
    ops = list(chain(recording.ops, (wait.op for wait in recording.waits)))
    passes = [op for op in ops if op.kind == "span" and op.name == BACKWARD and op.thread not in helpers]
    if not passes:
        return
    passes.sort(key=lambda op: op.posted)

    def caller_at(time: float) -> tuple[int, str]:
        latest = passes[max(bisect_right(passes, time, key=lambda op: op.posted) - 1, 0)]
        return latest.thread, latest.site

    def own(site: str, callers: str) -> str:
        """A hook that the user wrote has a line of its own, and a library's has none."""
        in_library = "-packages/" in Site.of(site).line
        return str(Site.of(callers)._replace(library_line=site)) if in_library else site or callers

    for op in ops:
        if op.thread in helpers:
            op.thread, site = caller_at(op.posted)
            op.site = own(op.site, site)
    for wait in recording.waits:
        if wait.thread in helpers:
            wait.thread, site = caller_at(wait.since)
            wait.site = own(wait.site, site)
    for table in (recording.groups, recording.channels):
        for row in table:
            row.threads = tuple(dict.fromkeys(passes[-1].thread if n in helpers else n for n in row.threads))
    recording.threads = [thread for thread in recording.threads if thread.id not in helpers]
