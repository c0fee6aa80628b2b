"""The state of some jobs in Prometheus's text format, for /metrics and for node-exporter's textfiles."""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import msgspec

from wedgewatch.evidence.text import printable
from wedgewatch.evidence.verdict import ProcessVerdict, Verdict
from wedgewatch.watchdog import judge
from wedgewatch.watchdog.counters import Counts
from wedgewatch.watchdog.judge import Look
from wedgewatch.watchdog.state_file import SlowWarning

MAX_LABEL = 200
MOST_CULPRITS = 8
_SEVERITIES = ("ok", "warning", "critical")
# The names are public. Prometheus puts a `job` label of its own on every series, hence `job_name`.
_GAUGES = {
    "alarm": ("1 while the job's alarm is up.", ()),
    "severity": ("0 ok, 1 warning, 2 critical.", ()),
    "verdict": ("1, with the current verdict in the labels.", ("verdict", "cause", "confidence")),
    "culprit": ("1 for each process to look at first.", ("rank", "process", "site")),
    "slow_rank_share": ("The share of the waiting that a slow rank causes.", ("rank", "process")),
    "stalled_seconds": ("For how long work has been pending with nothing produced.", ()),
    "pending_requests": ("Requests queued or running, where the job reports them.", ()),
    "longest_wait_seconds": ("The age of the oldest open wait, which is large in an idle job too.", ()),
    "processes": ("The job's live processes.", ()),
    "replica_severity": ("The severity of each named replica.", ("replica",)),
    "blind": ("1 while the job is not watched, or a part of the watching is off.", ()),
}
_COUNTERS = {
    "alarms": ("Alarms raised. One that turns critical counts under both severities.", ("severity",)),
    "stops": ("Times that the job has been stopped.", ()),
}


class JobSample(msgspec.Struct):
    verdict: Verdict
    user: str = ""
    pending: int | None = None
    longest_wait: float = 0.0
    processes: int = 0
    culprits: list[ProcessVerdict] = msgspec.field(default_factory=list)
    replicas: dict[str, str] = msgspec.field(default_factory=dict)  # the severity of each
    blind: bool = False
    counts: Counts = Counts()
    started_at: float = 0.0
    slow: list[tuple[ProcessVerdict, float]] = msgspec.field(default_factory=list)

    @property
    def gist(self) -> object:
        """What must not wait for the next regular write."""
        kind = self.verdict.alarm and (self.verdict.verdict, self.verdict.cause, self.verdict.severity)
        return kind, [line.id for line in self.culprits], self.replicas, self.blind, self.counts


def sample(
    look: Look,
    alarms: Mapping[str, Verdict],
    user: str = "",
    blind: bool = False,
    counts: Counts | None = None,
    slow: SlowWarning | None = None,
) -> JobSample:
    """`alarms` holds the verdicts of the open episodes by replica, the worst first. No other counts."""
    verdict = next(iter(alarms.values()), look.verdict)
    if verdict.alarm and not alarms:  # it is about to be announced, or is held back
        verdict = msgspec.structs.replace(verdict, alarm=False, severity="ok")
    if slow and not verdict.alarm:
        verdict, alarms = slow.verdict, {}
    age = time.monotonic() - look.at
    live = [process for process in look.evidence.processes if not judge.is_gone(process)]
    recordings = [process.recording for process in live if process.recording]
    waits = [r.seen_at + age - wait.since for r in recordings for wait in r.waits if wait.op.kind != "span"]
    pending = {clock.replica: clock.pending for clock in look.clocks if clock.fed}
    whole = pending.pop("", look.evidence.pending)  # it may or may not include the replicas' own counts
    culprits = {
        line.id: line
        for each in alarms.values() or [verdict]
        for line in each.processes
        if line.role == "culprit"
    }
    names = {*look.replicas, *alarms} - {""}
    return JobSample(
        msgspec.structs.replace(verdict, stalled_for=look.verdict.stalled_for or verdict.stalled_for),
        user,
        pending=max(whole or 0, sum(pending.values())) if pending else whole,
        longest_wait=max([0.0, *waits]),
        processes=len(live),
        culprits=list(culprits.values())[:MOST_CULPRITS],
        replicas={name: alarms[name].severity if name in alarms else "ok" for name in sorted(names)},
        blind=blind,
        counts=counts or Counts(),
        started_at=min((r.started_at for r in recordings), default=0.0),
        slow=[(p, slow.shares[p.id]) for p in slow.verdict.processes if p.id in slow.shares] if slow else [],
    )


def write(path: str | Path, samples: Sequence[JobSample], unseen: int = 0) -> None:
    """By a rename, from a name that node-exporter doesn't read. It runs as another user, hence the mode."""
    folder = Path(path).parent
    folder.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=folder, prefix=".wedgewatch-", suffix=".draft")
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, 0o644)
            file.write(render(samples, unseen))
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def render(samples: Sequence[JobSample], unseen: int = 0, looked_at: float | None = None) -> bytes:
    # Not at the top: its first import picks its multiprocess mode, which the engines set up late.
    from prometheus_client import generate_latest
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    families = {
        name: kind(f"wedgewatch_{name}", text, labels=("job_name", "user", *more))
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS))
        for name, (text, more) in table.items()
    }
    seen: Counter[tuple[str, str]] = Counter()
    for job in sorted(samples, key=lambda each: each.started_at):  # every writer numbers namesakes alike
        name, user = _label(job.verdict.job), _label(job.user)
        seen[name, user] += 1
        if seen[name, user] > 1:  # or a healthy job would overwrite its wedged namesake
            name += f" #{seen[name, user]}"
        series = {(metric, tuple(map(_label, labels))): value for metric, labels, value in _series(job)}
        for (metric, labels), value in series.items():
            families[metric].add_metric((name, user, *labels), value)
    overall = {
        "jobs": ("The jobs shown here.", len(samples)),
        "unseen": ("Rings, folders and processes that could not be looked at.", unseen),
        "last_look_timestamp_seconds": ("When the jobs were last looked at.", looked_at or time.time()),
    }
    everything = [GaugeMetricFamily(f"wedgewatch_{name}", *each) for name, each in overall.items()]
    return generate_latest(cast(Any, SimpleNamespace(collect=lambda: [*everything, *families.values()])))


def _series(job: JobSample) -> Iterator[tuple[str, tuple[str, ...], float]]:
    verdict = job.verdict
    yield "alarm", (), verdict.alarm
    yield "severity", (), _SEVERITIES.index(verdict.severity)
    yield "verdict", (verdict.verdict, verdict.cause, verdict.confidence), 1
    for line in job.culprits:
        rank = "" if line.rank is None else str(line.rank)
        yield "culprit", (rank, line.name or line.id, line.site or ""), 1
    for line, share in job.slow[:MOST_CULPRITS]:
        yield "slow_rank_share", (str(line.rank), line.name or line.id), share
    yield "stalled_seconds", (), round(verdict.stalled_for or 0.0, 3)
    if job.pending is not None:
        yield "pending_requests", (), job.pending
    yield "longest_wait_seconds", (), round(job.longest_wait, 3)
    yield "processes", (), job.processes
    yield "blind", (), job.blind
    yield "alarms", ("warning",), job.counts.warning
    yield "alarms", ("critical",), job.counts.critical
    yield "stops", (), job.counts.stops
    for replica, severity in job.replicas.items():
        yield "replica_severity", (replica,), _SEVERITIES.index(severity)


def _label(text: str) -> str:
    return printable(text)[:MAX_LABEL]
