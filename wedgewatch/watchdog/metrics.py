"""The state of some jobs as a textfile for node-exporter.

Never import this in a served process: prometheus-client picks its multiprocess mode when it is first
imported, and the engines set that up later.
"""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.analyzers.clock import clocks
from wedgewatch.analyzers.job import Job
from wedgewatch.evidence.process import Evidence
from wedgewatch.evidence.text import printable
from wedgewatch.evidence.verdict import Verdict

MAX_LABEL = 200
MOST_CULPRITS = 8
_SEVERITIES = ("ok", "warning", "critical")
# The names are public. Prometheus puts a `job` label of its own on every series, hence `job_name`.
_GAUGES = {
    "alarm": ("1 while the job's alarm is up.", ()),
    "severity": ("0 ok, 1 warning, 2 critical.", ()),
    "verdict": ("1, with the current verdict in the labels.", ("verdict", "cause", "confidence")),
    "culprit": ("1 for each process to look at first.", ("rank", "process", "site")),
    "stalled_seconds": ("For how long work has been pending with nothing produced.", ()),
    "pending_requests": ("Requests queued or running, where the job reports them.", ()),
    "longest_wait_seconds": ("The age of the oldest open wait, which is large in an idle job too.", ()),
    "processes": ("The job's live processes.", ()),
}


@dataclass
class JobSample:
    verdict: Verdict
    user: str
    pending: int | None
    longest_wait: float
    processes: int


def sample(evidence: Evidence, verdict: Verdict | None = None, user: str = "") -> JobSample:
    view = Job(evidence)
    live = [member for member in view.members if not member.gone]
    counts = {clock.replica: clock.pending for clock in clocks(view) if clock.fed}
    waits = [m.age(wait.since) for m in live for wait in m.recording.waits if wait.op.kind != "span"]
    whole = counts.pop("", evidence.pending)  # it may or may not include the replicas' own counts
    pending = max(whole or 0, sum(counts.values())) if counts else whole
    return JobSample(verdict or analyze(evidence), user, pending, max(waits, default=0.0), len(live))


def write(path: str | Path, samples: Sequence[JobSample]) -> None:
    """By a rename, from a name that node-exporter doesn't read. It runs as another user, hence the mode."""
    folder = Path(path).parent
    folder.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=folder, prefix=".wedgewatch-", suffix=".draft")
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, 0o644)
            file.write(render(samples))
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def render(samples: Sequence[JobSample]) -> bytes:
    registry = CollectorRegistry()

    def gauge(name: str, text: str, labels: Sequence[str] = ()) -> Gauge:
        return Gauge(f"wedgewatch_{name}", text, labels, registry=registry)

    gauge("jobs", "The jobs in this file.").set(len(samples))
    gauge("last_look_timestamp_seconds", "When this file was written.").set(time.time())
    gauges = {name: gauge(name, text, ("job_name", "user", *more)) for name, (text, more) in _GAUGES.items()}
    seen: Counter[tuple[str, str]] = Counter()
    for job in samples:
        name, user = _label(job.verdict.job), _label(job.user)
        seen[name, user] += 1
        if seen[name, user] > 1:  # or a healthy job would overwrite its wedged namesake
            name += f" #{seen[name, user]}"
        for metric, labels, value in _series(job):
            gauges[metric].labels(name, user, *map(_label, labels)).set(value)
    return generate_latest(registry)


def _series(job: JobSample) -> Iterator[tuple[str, tuple[str, ...], float]]:
    verdict = job.verdict
    yield "alarm", (), verdict.alarm
    yield "severity", (), _SEVERITIES.index(verdict.severity)
    yield "verdict", (verdict.verdict, verdict.cause, verdict.confidence), 1
    for line in [line for line in verdict.processes if line.role == "culprit"][:MOST_CULPRITS]:
        yield (
            "culprit",
            ("" if line.rank is None else str(line.rank), line.name or line.id, line.site or ""),
            1,
        )
    yield "stalled_seconds", (), round(verdict.stalled_for or 0.0, 3)
    if job.pending is not None:
        yield "pending_requests", (), job.pending
    yield "longest_wait_seconds", (), round(job.longest_wait, 3)
    yield "processes", (), job.processes


def _label(text: str) -> str:
    return printable(text)[:MAX_LABEL]
