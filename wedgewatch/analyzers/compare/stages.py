"""Measures how long each stage of a pipeline works, and finds one that has become slower than it was.

The stage with the most to do holds the others up by design, so a stage is compared only with its own past.
"""

import math
from collections.abc import Collection, Mapping
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from wedgewatch.analyzers.compare.glimpses import FEWEST_GLIMPSES, Moment
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.evidence.history import COMMUNICATION, Channel, Op

OPS_LOOKED_AT = 2048
SLICES = 3  # the middle one of which counts, so that a warm-up or a pause does not
FEWEST_TRANSFERS = 12
FIRST_TRANSFERS = 60  # that show how fast a stage was at first
GROWTH = 1.5  # of a stage's work, by itself and also over the other stages'
GROWTH_AT_A_NEW_SIZE = 3.0  # over the other stages'; large batches may weigh more on one of them
SHARE_OF_TIME = 0.2  # for which it must work more than the others
SHORTEST_WORK = 0.001  # seconds; less is noise
_WAITS = (*COMMUNICATION, "waiting", "store", "idle")


class Pace(NamedTuple):
    work: float  # seconds for each transfer
    busy: float  # the share of its time in which it does not wait
    size: int  # of its messages, as a power of four


Paces = dict[str, Pace]  # of one pipeline, by id


class Slowdown(NamedTuple):
    id: str
    growth: float
    share: float  # of the others' waiting
    cost: float  # the share of their time


def has_several(processes: Collection[ProcessView]) -> bool:
    """Whether some of these pass work on to each other."""
    ranks = {process.rank for process in processes}
    channels = (channel for process in processes for channel in process.recording.channels)
    return any(channel.peer in ranks and _is_regular(channel) for channel in channels)


def _is_regular(channel: Channel) -> bool:
    return channel.entered >= FEWEST_TRANSFERS // 2


def pipelines(job: Job) -> list[list[ProcessView]]:
    """The sets of ranks that sends and receives connect."""
    by_rank = {(process.world, process.rank): process for process in job.ranks if process.shows.timeline}
    joined = {process: {process} for process in by_rank.values()}
    for process in by_rank.values():
        for channel in filter(_is_regular, process.recording.channels):
            peer = by_rank.get((process.world, channel.peer), process)
            if peer not in joined[process]:
                joined[process] |= joined[peer]
                joined |= dict.fromkeys(joined[peer], joined[process])
    distinct = {id(each): each for each in joined.values()}.values()
    found = (sorted(each, key=lambda process: process.sort_key) for each in distinct)
    return [each for each in found if len(each) > 1 and not all(process.remote for process in each)]


def time_waiting(process: ProcessView, within: float) -> float:
    """For how long it has waited, in the `within` seconds up to the end of its last wait."""
    waits = _waits(process, math.inf)
    end = max((op.ended or 0.0 for op in waits), default=0.0)
    return _covered(waits, end - within, end)


def paces(pipeline: list[ProcessView], within: float, first: bool = False) -> Paces:
    """Over the last `within` seconds, or over the `first` transfers in them. Empty if there are too few."""
    found = {process.id: _pace(process, within, first) for process in pipeline}
    return {name: pace for name, pace in found.items() if pace} if all(found.values()) else {}


def glimpsed_paces(pipeline: list[ProcessView], moments: list[Moment], within: float) -> Paces:
    """The same for stages on GPUs. All the time in which a stream waits for no peer counts as its work."""
    moments = [moment for moment in moments if pipeline[0].age(moment.at) <= within]
    if len(moments) < FEWEST_GLIMPSES:
        return {}
    found, start, end = {}, moments[0].at, moments[-1].at
    for process in pipeline:
        reached = [each.reached for each in process.recording.glimpses if start <= each.at <= end]
        ops = (op for op in process.unbroken_ops if op.kind in ("send", "recv") and op.stream and reached)
        transfers = [
            op for op in ops if reached[0][op.stream or 0] < op.number <= reached[-1][op.stream or 0]
        ]
        if len(transfers) < FEWEST_TRANSFERS:
            return {}
        busy = sum(process not in moment.waits for moment in moments) / len(moments)
        found[process.id] = Pace(busy * (end - start) / len(transfers), busy, _size(transfers))
    return found


def _size(transfers: list[Op]) -> int:
    return (sum(op.nbytes or 0 for op in transfers) // len(transfers)).bit_length() // 2


def _waits(process: ProcessView, within: float) -> list[Op]:
    ops = process.unbroken_ops[-OPS_LOOKED_AT:]
    threads = {op.thread for op in ops if op.kind in COMMUNICATION}
    ended = (op for op in ops if op.ended and op.kind in _WAITS and op.thread in threads)
    return sorted(
        (op for op in ended if process.age(op.posted) <= within), key=lambda op: op.waited or op.posted
    )


def _covered(waits: list[Op], start: float, end: float) -> float:
    covered, reach = 0.0, start
    for op in waits:
        began, ended = max(op.waited or op.posted, reach), min(op.ended or 0.0, end)
        covered, reach = covered + max(ended - began, 0.0), max(reach, ended)
    return covered


def _pace(process: ProcessView, within: float, first: bool) -> Pace | None:
    waits = _waits(process, within)
    transfers = [op for op in waits if op.kind in ("send", "recv") and op.stream is None]
    transfers = transfers[: FIRST_TRANSFERS + 1] if first else transfers
    # Slices of whole steps: from one use of a line to another, with an equal number of uses in between.
    kinds = [(op.kind, op.peer, op.site) for op in transfers]
    marks = [n for n, kind in enumerate(kinds) if kind == kinds[-1]]
    if len(transfers) <= FEWEST_TRANSFERS or len(marks) <= SLICES:
        return None
    works, shares = [], []
    for start, end in pairwise(marks[:: -((len(marks) - 1) // SLICES)][SLICES::-1]):
        began, ended = transfers[start].ended or 0.0, transfers[end].ended or 0.0
        work = max(ended - began - _covered(waits, began, ended), 0.0)
        works.append(work / (end - start))
        shares.append(work / max(ended - began, 1e-9))
    return Pace(median(works), median(shares), _size(transfers))


def size_of(pipeline: Paces) -> int:
    return max(pace.size for pace in pipeline.values())


def slowdown(now: Paces, usual: Mapping[int, Paces]) -> Slowdown | None:
    """`usual` has the same pipeline's first paces, by the size of its messages."""
    name = max(now, key=lambda name: now[name].busy)
    nearest = min(usual, key=lambda size: abs(size - size_of(now)))
    growths = {
        each: max(pace.work, SHORTEST_WORK) / max(usual[nearest][each].work, SHORTEST_WORK)
        for each, pace in now.items()
    }
    growth, others = growths.pop(name), median(pace.busy for each, pace in now.items() if each != name)
    needed = GROWTH if nearest == size_of(now) else GROWTH_AT_A_NEW_SIZE
    cost = now[name].busy - others
    if growth < GROWTH or growth < needed * median(growths.values()) or cost < SHARE_OF_TIME:
        return None
    return Slowdown(name, growth, cost / (1 - others), cost)
