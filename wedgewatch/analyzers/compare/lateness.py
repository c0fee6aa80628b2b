"""Finds the ranks that are steadily late to collectives while work still advances.

The rank that arrives last spends the least time in an op, which needs no common clock.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from wedgewatch.analyzers.compare import stages
from wedgewatch.analyzers.compare.glimpses import Moment
from wedgewatch.analyzers.job.groups import GroupView
from wedgewatch.analyzers.job.history import fields
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.report.phrases import count, duration, sentence, verb, who
from wedgewatch.evidence.history import Op

OPS_LOOKED_AT = 512
FEWEST_LATE_OPS = 8
NOTICEABLE = 0.005  # seconds
SHARE_OF_DELAY = 0.8
SHARE_OF_TIME = 0.2
OVER_AFTER = 3.0  # seconds in which it was not late, at the least
MOST_WARNINGS = 4


class Arrival(NamedTuple):
    """One collective that all have finished, or one glimpse of their GPUs."""

    at: float  # on the clock of the group's first member on this host
    took: float  # since the one before
    delays: dict[str, float]  # by id, for those that came later than most
    seq: int = 0


class Slow(NamedTuple):
    """Processes that hold the others up."""

    ids: tuple[str, ...]
    text: str
    share: float  # of the waiting
    lasted: float = math.inf


def warnings(job: Job) -> list[str]:
    found = (late_ranks(view, arrivals(view)) for view in comparable(job))
    return [each.text for each in {each.ids: each for each in filter(None, found)}.values()][:MOST_WARNINGS]


def comparable(job: Job) -> list[GroupView]:
    """The groups whose members all have the same to do. A pipeline's stages do not."""
    return [
        view
        for view in job.groups
        if len(view.parts) > 1
        and (len(view.parts) == len(view.members) or view.backend.only_enqueues)
        and not (view.native or all(process.remote for process in view.parts))
        and not stages.has_several(view.parts)
    ]


def arrivals(view: GroupView, within: float = math.inf) -> list[Arrival]:
    """Those of the last `within` seconds, the oldest first. A host's stamps don't time an op on a GPU."""
    if view.backend.only_enqueues:
        return []
    processes = sorted(view.parts, key=lambda process: process.remote)
    seqs = range(max(view.entered_by_all - OPS_LOOKED_AT, 0) + 1, view.entered_by_all + 1)
    ends = dict(fields(view.ops(processes[0]), "seq", "ended", since=seqs.start))
    times = (map(_time_in(view.ops(process), seqs.start).get, seqs) for process in processes)
    by_op = zip(seqs, zip(*times, strict=True), strict=True)
    whole: list[Any] = [(ends[seq], seq, spent) for seq, spent in by_op if None not in spent]
    found = [
        Arrival(end, max(end - before, 0.0), _delays(processes, spent), seq)
        for (before, _, _), (end, seq, spent) in pairwise(whole)
        if processes[0].age(before) <= within
    ]
    return _without_the_held_up(processes, found)


def _time_in(ops: Mapping[int, Op], since: int) -> dict[int, float]:
    """By sequence number. In a rooted op ranks wait by design, as an idle server does for a request."""
    rows = fields(ops, "seq", "posted", "waited", "ended", "state", "peer", since=since)
    return {
        seq: ended - (waited or posted)
        for seq, posted, waited, ended, state, root in rows
        if ended and state == "done" and root is None
    }


def glimpsed(view: GroupView, moments: list[Moment], within: float) -> list[Arrival]:
    """A rank is late in a moment at which most of the others wait for it, and it waits for nobody."""
    found, ranks = [], [process for process in view.parts if process.recording.glimpses]
    for moment in moments if len(ranks) > 1 else ():
        waits = (wait for process in ranks for wait in moment.waits.get(process, ()))
        here = [w for w in waits if (w.op.group, w.op.kind, w.op.peer) == (view.name, "collective", None)]
        lacked = Counter(peer for wait in here for peer in wait.peers)
        late = ("" if p in moment.waits else p.id for p, n in lacked.items() if 2 * n >= len(ranks))
        if ranks[0].age(moment.at) <= within:
            seq = here[0].op.seq if here else 0
            found.append(Arrival(moment.at, moment.took, dict.fromkeys(late, moment.took), seq))
    return found


def _delays(processes: list[ProcessView], spent: Sequence[float]) -> dict[str, float]:
    ordered = sorted(spent)
    if (usual := ordered[len(spent) // 2]) - ordered[0] < NOTICEABLE:
        return {}
    return {p.id: usual - own for p, own in zip(processes, spent, strict=True) if usual - own >= NOTICEABLE}


def _without_the_held_up(processes: list[ProcessView], found: list[Arrival]) -> list[Arrival]:
    """A rank that is late because it has itself waited, in another group or for a stage, is not slow."""
    costs = _costs(found)
    if max(costs.values(), default=0.0) < SHARE_OF_TIME * sum(each.took for each in found) / 2 or not costs:
        return found
    span = found[-1].at - found[0].at + found[0].took
    waited = {process.id: stages.time_waiting(process, span) for process in processes}
    usual = median(sorted(waited.values())[len(waited) // 2 :])
    innocent = {name for name, cost in costs.items() if usual - waited[name] < cost / 2}
    return [
        each._replace(delays={"" if name in innocent else name: delay for name, delay in each.delays.items()})
        for each in found
    ]


def _costs(found: Iterable[Arrival]) -> dict[str, float]:
    costs: dict[str, float] = defaultdict(float)
    for arrival in found:
        for name, delay in arrival.delays.items():
            costs[name] += delay
    return costs


def late_ranks(view: GroupView, found: Sequence[Arrival]) -> Slow | None:
    """Those that cause most of the waiting, from the first time that they did until now."""
    costs = _costs(found)
    costs.pop("", None)
    if not costs:
        return None
    worst = max(costs, key=costs.__getitem__)
    found = found[next(n for n, each in enumerate(found) if worst in each.delays) :]
    late = [each for each in found if worst in each.delays]
    cost, span = costs[worst], sum(each.took for each in found)
    waiting = sum(max(each.delays.values(), default=0.0) for each in found)
    lasted, since = late[-1].at - late[0].at, found[-1].at - late[-1].at
    by_op: dict[int, float] = defaultdict(float)
    for each in late:
        by_op[each.seq] += each.delays[worst]
    goes_on = since < min((lasted + since) / 4, max(OVER_AFTER, 5 * lasted / len(by_op)))
    steady = len(by_op) >= FEWEST_LATE_OPS and goes_on and max(by_op.values()) < cost / 2
    them = [process for process in view.parts if costs.get(process.id, 0.0) >= SHARE_OF_DELAY * waiting]
    if not (steady and them) or cost < SHARE_OF_TIME * span:
        return None
    seen = f"by {duration(cost / len(by_op))} on average in {count(len(by_op), 'collective')}"
    if view.backend.only_enqueues:
        seen = f"in {len(late):,} of {len(found):,} looks at the GPUs' streams"
    text = (
        f"{who(them)} {verb(them, 'is', 'are')} steadily late on {view.title}: {seen}, which is"
        f" {cost / waiting:.0%} of the waiting and costs the others {min(cost / span, 1):.0%} of their time"
    )
    return Slow(tuple(process.id for process in them), sentence(text), cost / waiting, lasted)
