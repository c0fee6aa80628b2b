"""`bounded_wait`: the turns of waiting, of calling the program's hook, and of giving up."""

import math
import time
from collections.abc import Callable
from typing import Any

import wedgewatch
from wedgewatch.analyzers.report.phrases import count, duration
from wedgewatch.evidence.text import printable
from wedgewatch.recorder import state
from wedgewatch.recorder.layout import BOUNDED_WAIT
from wedgewatch.watchdog import wording
from wedgewatch.watchdog.waits import resumable
from wedgewatch.watchdog.waits.stalled_waits import Lookout

UNSTAMPED_FOR = 0.1  # most waits end sooner, and need no second entry in the history
LOOK_EVERY = 0.25
Resumable = resumable.Polled | resumable.Parked


def wait(
    work: Any, site: str, stall_after: float | None, on_stall: Callable[[], object] | None, max_turns: int
) -> Any:
    if stall_after is not None and not (isinstance(stall_after, int | float) and stall_after > 0):
        raise ValueError(f"stall_after must be a positive number of seconds, not {stall_after!r}")
    if not isinstance(max_turns, int) or max_turns < 0:
        raise ValueError(f"max_turns must be a whole number, not {max_turns!r}")
    if on_stall is not None and not callable(on_stall):
        raise TypeError(f"on_stall must be callable, not {on_stall!r}")
    if work is None:  # what torch returns to a rank outside the group
        return True
    with resumable.wait_on(work) as op:
        return _take_turns(op, work, site, stall_after or math.inf, on_stall, max_turns)


def _take_turns(
    op: Resumable, work: Any, site: str, limit: float, on_stall: Callable[[], object] | None, max_turns: int
) -> Any:
    began = turn_began = time.monotonic()
    turns = 0
    if op.is_done(work, min(UNSTAMPED_FOR, limit)):
        return op.result(work)
    lookout = Lookout()
    while True:
        with wedgewatch.waiting(f"{BOUNDED_WAIT}{site}", timeout=limit):
            reason = _await_stall(op, work, lookout, turn_began, limit, turns)
            if reason and turns == max_turns:
                error = _error(site, reason, turns, time.monotonic() - began, lookout)
                if not op.is_done(work, 0):
                    raise error
                reason = ""
        if not reason:
            break
        turns += 1
        _warn(f"the wait at {site} is stalled, as {reason}; turn {turns} of {max_turns}.")
        if on_stall is not None:
            on_stall()
        turn_began = time.monotonic()
    result = op.result(work)
    if turns:
        lasted = duration(time.monotonic() - began)
        _warn(f"the wait at {site} has ended, after {lasted} and {count(turns, 'turn')}.")
    return result


def _warn(text: str) -> None:
    state.log.warning("wedgewatch: %s", printable(text))


def _await_stall(
    op: Resumable,
    work: Any,
    lookout: Lookout,
    since: float,
    limit: float,
    turns: int,
) -> str:
    """Why the wait is stalled, or "" once it has ended."""
    while not op.is_done(work, max(min(LOOK_EVERY, since + limit - time.monotonic()), 0.0)):
        waited, reason = time.monotonic() - since, ""
        if waited >= limit:
            return f"nothing has come in {duration(limit)}"
        if Lookout.PART not in state.off:
            with state.guarded(Lookout.PART):
                reason = lookout.why_stalled(waited, again=turns > 0)
        if reason and not op.is_done(work, 0):
            return reason
    return ""


def _error(
    site: str, reason: str, turns: int, lasted: float, lookout: Lookout
) -> "wedgewatch.StalledWaitError":
    verdict = None
    with state.guarded(Lookout.PART):
        verdict = lookout.explain()
    lines = [
        f"the wait at {site} is still stalled after {duration(lasted)} and {count(turns, 'turn')}: {reason}."
    ]
    if verdict is None:
        lines.append("There is no ring to tell what its peer is doing; see wedgewatch.install().")
    else:
        lines += [wording.headline(verdict), *wording.both_sides(verdict)]
    error = wedgewatch.StalledWaitError("\n  ".join(lines))
    error.site, error.turns, error.verdict = site, turns, verdict
    return error
