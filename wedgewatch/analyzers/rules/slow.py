"""Ranks that steadily hold the others up while work advances. One look is too short to show that."""

import math
from collections import deque
from dataclasses import dataclass, field

from wedgewatch.analyzers.compare import glimpses, lateness, stages
from wedgewatch.analyzers.compare.glimpses import Moment
from wedgewatch.analyzers.compare.lateness import Arrival, Slow
from wedgewatch.analyzers.compare.stages import Paces
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.report.phrases import listed, sentence, who
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.evidence import causes

# All in seconds.
STEADY_FOR = 10.0
WINDOWS = (15.0, 60.0, 240.0)  # the long ones are for long steps
PACE_WINDOWS = (3.0, *WINDOWS)
FORGOTTEN_AFTER = 30.0  # with no work
MOST_ARRIVALS = 4096  # of one group


@dataclass
class _Pipeline:
    usual: dict[int, Paces] = field(default_factory=dict)
    slow: Slow | None = None
    slow_since: float = 0.0


class Record:
    """What successive looks at one job have shown. Times are on the clock of the host that looks."""

    def __init__(self) -> None:
        self._arrivals: dict[str, deque[Arrival]] = {}
        self._pipelines: dict[tuple[str, ...], _Pipeline] = {}
        self._found: list[Slow] = []
        self._worked_at = -math.inf

    @property
    def is_suspicious(self) -> bool:
        return bool(self._found)

    @property
    def steady(self) -> list[Slow]:
        """The worst first."""
        found = sorted(self._found, key=lambda each: each.share)
        return list({each.ids: each for each in found if each.lasted >= STEADY_FOR}.values())[::-1]

    def rest(self, now: float) -> None:
        """For a look that finds no work."""
        if now - self._worked_at > FORGOTTEN_AFTER:
            self._found, self._arrivals = [], {}
            for pipeline in self._pipelines.values():
                pipeline.slow = None

    def add(self, job: Job, now: float) -> None:
        self._worked_at = now
        moments = glimpses.moments(job)
        found = [*self._late_ranks(job, moments, now), *self._slow_stages(job, moments, now)]
        self._found = list(filter(None, found))

    def _late_ranks(self, job: Job, moments: list[Moment], now: float) -> list[Slow | None]:
        known, self._arrivals, found = self._arrivals, {}, []
        for view in lateness.comparable(job):
            seen = self._arrivals[view.name] = known.get(view.name) or deque(maxlen=MOST_ARRIVALS)
            last, within = seen[-1].at if seen else -math.inf, _in_work_for(job, view.members)
            on_gpus = view.backend.only_enqueues
            fresh = lateness.glimpsed(view, moments, within) if on_gpus else lateness.arrivals(view, within)
            seen += [each for each in fresh if each.at > last]
            while seen and now - seen[0].at > WINDOWS[-1]:
                seen.popleft()
            windows = ([each for each in seen if seen[-1].at - each.at <= window] for window in WINDOWS)
            late = filter(None, (lateness.late_ranks(view, window) for window in windows))
            found.append(max(late, key=lambda each: each.lasted >= STEADY_FOR, default=None))
        return found

    def _slow_stages(self, job: Job, moments: list[Moment], now: float) -> list[Slow | None]:
        known, self._pipelines = self._pipelines, {}
        for members in stages.pipelines(job):
            key, within = tuple(process.id for process in members), _in_work_for(job, members)
            pipeline = self._pipelines[key] = known.get(key) or _Pipeline()
            glimpsed = stages.glimpsed_paces(members, moments, within)
            if not pipeline.usual and (first := glimpsed or stages.paces(members, within, first=True)):
                pipeline.usual[stages.size_of(first)] = first
            timed = (stages.paces(members, min(window, within)) for window in PACE_WINDOWS)
            if (paces := glimpsed or next((each for each in timed if each), {})) and pipeline.usual:
                _follow(pipeline, members, paces, now)
        return [pipeline.slow for pipeline in self._pipelines.values()]


def _follow(pipeline: _Pipeline, members: list[ProcessView], paces: Paces, now: float) -> None:
    found = stages.slowdown(paces, pipeline.usual)
    if found is None:
        pipeline.slow = None
        pipeline.usual.setdefault(stages.size_of(paces), paces)
        return
    if pipeline.slow is None or pipeline.slow.ids != (found.id,):
        pipeline.slow_since = now
    text = (
        f"{who(process for process in members if process.id == found.id)} is steadily late in its pipeline:"
        f" its stage takes {found.growth:.1f} times as long as it did, which is {found.share:.0%} of the"
        f" waiting and costs the others {found.cost:.0%} of their time"
    )
    pipeline.slow = Slow((found.id,), sentence(text), found.share, now - pipeline.slow_since)


def _in_work_for(job: Job, processes: list[ProcessView]) -> float:
    """Seconds for which they have had work and no grace. A rank that waits for requests looks slow too."""
    replicas = {"", *(process.replica for process in processes)}
    feeds = [(process, feed) for process, feed in job.feeds if feed.pending]
    ages = [p.age(feed.pending_since) for p, feed in feeds if feed.replica in replicas or replicas == {""}]
    pending_for = math.inf if job.thresholds.always_busy else max(ages, default=0.0)
    return min([pending_for, *(p.age(grace.end) for p in processes for grace in p.recording.graces)])


def describe(job: Job, found: list[Slow]) -> Finding:
    ids = {name for each in found for name in each.ids}
    culprits = [process for process in job.processes if process.id in ids]
    throttled = [
        sentence(f"the GPU of {who([process])} is throttled: {listed(gpu.throttled)}")
        for process in culprits[: lateness.MOST_WARNINGS]
        for gpu in job.gpus.of(process.info)
        if gpu.throttled
    ]
    summary = " ".join([*(each.text for each in found[: lateness.MOST_WARNINGS]), *throttled])
    return Finding(causes.SLOW_RANK, summary, culprits, "state", states=dict.fromkeys(culprits, "slow"))
