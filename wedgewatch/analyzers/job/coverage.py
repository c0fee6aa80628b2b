"""What each kind of record can be trusted to show.

Rules often conclude from what is not there: a rank has stamped no wait, so it waits for no peer. That holds
only if the record would have shown a wait. So a rule asks `process.shows` or `job.shows`, and never which
tool wrote the record.
"""

from collections.abc import Iterable
from typing import NamedTuple

from wedgewatch.evidence.history import Recording


class Coverage(NamedTuple):
    # It runs up to the reading. So ages are real, it would show a clean exit, and a later look tells more.
    timeline: bool = False
    # It has each call in which a thread blocks on a peer. A thread outside these waits for no peer.
    every_wait: bool = False
    # It lists all the process's groups, and how far it has got in each.
    every_op: bool = False
    # All of its host's processes have one, with their parts in the job. Any other rank is not running there.
    whole_host: bool = False


# Stacks, log lines and any source that is not listed show only what they state.
BY_SOURCE = {
    "ring": Coverage(timeline=True, every_wait=True, every_op=True, whole_host=True),
    "flight recorder": Coverage(every_op=True),
}
_NOTHING = Coverage()


def of(recording: Recording | None) -> Coverage:
    return BY_SOURCE.get(recording.source, _NOTHING) if recording else _NOTHING


def of_any(recordings: Iterable[Recording | None]) -> Coverage:
    """What at least one of the records shows."""
    return Coverage(*map(any, zip(*set(map(of, recordings)), strict=True)))
