"""Work that is owed though no count shows it: it was begun, was sent on, or waits at a front end's door."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER
from wedgewatch.analyzers.stacks import frames
from wedgewatch.evidence.history import Feed, Wait

# Of `stall_after`. Work that stood still for this long, or for a second, was not served.
LONGEST_SPELLS = 0.25
# An idle rank waits for a message. It may also wait in one of these.
_MAY_AWAIT_WORK = ("broadcast", "barrier", "scatter", "monitored_barrier")
Span = tuple[float, float]  # how long ago it began, and ended


class Debt(NamedTuple):
    age: float
    what: str  # for the report, as in "a step is unfinished"
    requested: bool = True  # a request is known to lie behind it


def of_replica(
    processes: list[ProcessView], feeds: list[tuple[ProcessView, Feed]], still_for: float, stall_after: float
) -> Debt | None:
    """The oldest debt of a replica whose `feeds` show no progress, and no excuse, for `still_for` seconds."""
    live = [process for process in processes if process.shows.timeline and not process.gone]
    spells = _unserved(feeds, still_for, min(FROZEN_AFTER, LONGEST_SPELLS * stall_after))
    counting = {process: feed for process, feed in feeds if feed.pending is not None}
    debts = [
        *_steps(live, counting, spells),
        *_routed(feeds),
        *(_waits(live, counting, spells, stall_after) if spells else ()),
        *_ignored(live, counting, spells, stall_after),
    ]
    lasting = (debt for debt in debts if debt.age >= min(FROZEN_AFTER, stall_after / 2))
    return max(lasting, key=lambda debt: (debt.age >= stall_after and debt.requested, debt.age), default=None)


def _unserved(feeds: list[tuple[ProcessView, Feed]], still_for: float, shortest: float) -> list[Span]:
    """The stretches in which work was pending and nothing was produced, the oldest first."""
    # A scheduler may leave its count behind when it goes to rest, but a front end doesn't.
    in_front = [(process, feed) for process, feed in feeds if feed.front_end and feed.pending is not None]
    spans = []
    for process, feed in in_front or feeds:
        for since, until in feed.spells:
            if until is None:
                until = process.now if feed.pending else feed.pending_changed
            spans.append((min(process.age(since), still_for), process.age(until)))
    merged: list[Span] = []
    for began, ended in sorted((span for span in spans if span[0] - span[1] >= shortest), reverse=True):
        if merged and began >= merged[-1][1]:
            merged[-1] = (merged[-1][0], min(merged[-1][1], ended))
        else:
            merged.append((began, ended))
    return merged


def _within(spells: list[Span], seconds: float) -> float:
    """For how many of the last `seconds` clients waited."""
    return sum(max(min(began, seconds) - ended, 0.0) for began, ended in spells)


def _steps(live: list[ProcessView], counting: dict[ProcessView, Feed], spells: list[Span]) -> Iterator[Debt]:
    """The open steps. A scheduler's always counts, and another span only if a client has waited for it."""
    for process in live:
        feed = counting.get(process)
        for wait in process.recording.waits:
            if wait.op.kind == "span":
                age = process.age(wait.since)
                requested = _within(spells, age) > 0 or bool(feed and feed.pending)
                if process.info.role and (feed or requested):
                    yield Debt(age, "a step is unfinished", requested)


def _routed(feeds: list[tuple[ProcessView, Feed]]) -> Iterator[Debt]:
    """Requests that were sent to a replica after its schedulers last looked for any."""
    for router, sent in feeds:
        takers = [
            (process, feed)
            for process, feed in (feeds if sent.routed else ())
            if process.host == router.host and process is not router and feed.pending is not None
        ]
        takers = [(process, feed) for process, feed in takers if not feed.front_end]
        if takers and not any(process.recording.switched_off or process.gone for process, _ in takers):
            looked = max(max(feed.zero_at, feed.pending_changed, feed.progress_at) for _, feed in takers)
            untaken = [at for at in sent.routed if at > looked]
            if untaken and not any(feed.pending for _, feed in takers):
                yield Debt(router.age(untaken[0]), "requests were sent to it and not taken")


def _waits(
    live: list[ProcessView], counting: dict[ProcessView, Feed], spells: list[Span], stall_after: float
) -> Iterator[Debt]:
    """Waits that held clients up, and that have not ended since."""
    if any(process.rank is not None and _awaits_requests(process) for process in counting):
        return
    first_rank = min((process.rank for process in live if process.rank is not None), default=None)
    fronts = {
        name for p, feed in counting.items() if feed.front_end for name in (p.id, str(p.info.pid), p.rank)
    }
    for process in live:
        for wait in process.stamped_waits.values():
            if _is_mid_step(wait, process.rank == first_rank, fronts):
                age = process.age(wait.since)
                waited = _within(spells, age)
                began_for_a_client = any(began >= age >= ended for began, ended in spells)
                began_for_a_client |= any(0 < age - began < FROZEN_AFTER for began, _ in spells)
                if waited and (began_for_a_client or waited >= stall_after):
                    yield Debt(min(age, spells[0][0]), "a step is unfinished")


def _awaits_requests(process: ProcessView) -> bool:
    """Whether it rests until a request comes. Its peers may wait for it in any op meanwhile."""
    stamp, stack = process.stamped_waits.get(process.working_thread), process.stack()
    if stamp:
        return stamp.op.kind == "idle" and not process.info.role
    return stack is not None and frames.activity(stack) in ("queue", "idle_loop")


def _is_mid_step(wait: Wait, in_first_rank: bool, fronts: set[int | str | None]) -> bool:
    """Whether a wait is for a result, not for new work, which flows from the front end to rank 0 and on."""
    op = wait.op
    if op.kind == "collective":
        is_root = in_first_rank and op.peer not in fronts - {None}
        return is_root or op.name not in _MAY_AWAIT_WORK
    if op.kind == "recv":
        return in_first_rank and op.peer is not None and op.peer not in fronts
    if op.kind == "waiting":
        targets = {*op.on, *op.any_of}
        return in_first_rank and bool(targets) and not wait.timeout and fronts.isdisjoint(targets)
    return op.kind in ("send", "sync", "replay")


def _ignored(
    live: list[ProcessView], counting: dict[ProcessView, Feed], spells: list[Span], stall_after: float
) -> Iterator[Debt]:
    """Client after client has given up, on a process that can't act or on an engine that did nothing."""
    if not spells:
        return
    ages = [process.silence for process in live if process.needed and process.silent]
    if engine := [p for p in live if p.info.role and not is_front_end(p)]:
        reports = (p.age(max(f.zero_at, f.pending_changed)) for p, f in counting.items() if p in engine)
        ages.append(min([*(process.age(process.quiet_since) for process in engine), *reports]))
    if (waited := _within(spells, max(ages, default=0.0))) >= stall_after:
        yield Debt(waited, "clients have given up on it")


def is_front_end(process: ProcessView) -> bool:
    recording = process.recording
    return recording.loop_watched or any(f.front_end and f.pending is not None for f in recording.feeds)


def at_front_end(process: ProcessView, progress_age: float) -> Debt | None:
    """For how long a front end has kept requests from going any further."""
    recording, holdup = process.recording, process.recording.holdup
    backlog = process.status.backlog
    if process.gone or not (backlog or holdup or recording.in_hand):
        return None
    queued_for = 0.0 if backlog is None else math.inf if backlog.waited is None else backlog.waited
    wanted_for = math.inf if recording.in_hand else queued_for
    if process.silent:
        age = min(process.silence, wanted_for)
    elif holdup and holdup.whole_loop:
        age = min(process.age(holdup.since), wanted_for)
    elif holdup and not holdup.may_pass:
        age = process.age(holdup.since)
    elif backlog and not recording.loop_watched and _only_rests(process):
        age = min(backlog.waited or 0.0, progress_age, _since_report(process))
    else:
        return None
    age = min(age, process.since_thaw)
    return Debt(age, "requests wait at the front end") if age else None


def _only_rests(process: ProcessView) -> bool:
    """Whether it has no work and waits for no rank. If it does wait for one, the progress clock runs."""
    recording = process.recording
    busy = any(feed.pending for feed in recording.feeds)
    return not busy and all(wait.op.kind == "idle" for wait in recording.waits)


def _since_report(process: ProcessView) -> float:
    """Seconds since its count last changed. Zero before its first request, as it may still be starting."""
    changed = max((feed.pending_changed for feed in process.recording.feeds), default=0)
    return process.age(changed) if changed else 0.0
