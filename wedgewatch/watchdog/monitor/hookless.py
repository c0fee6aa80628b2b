"""Checks a job that has no rings, from its process states, repeated stacks, GPUs and metrics."""

import fcntl
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
import psutil

from wedgewatch import debug
from wedgewatch.collectors.instruments import engine_metrics, pyspy
from wedgewatch.collectors.instruments.instrument import Unavailable
from wedgewatch.collectors.jobs import host_folders, host_processes, processes
from wedgewatch.collectors.jobs.host_processes import ProcessTree
from wedgewatch.collectors.specimens import specimen
from wedgewatch.evidence.process import Evidence, Process
from wedgewatch.watchdog import judge
from wedgewatch.watchdog.monitor import acts, gpus, trace
from wedgewatch.watchdog.monitor.results import JobReport, Part, Request, Trace

SAMPLES = 3
INTERVAL = 1.0
PARALLEL_DUMPS = 8
METRICS_SECONDS = 5.0
LESS_IS_KNOWN = (
    "It has no hooks, so who waits for whom is unknown, a livelock looks like work, and it is never"
    " stopped: start it under `wedgewatch run`."
)


def check_jobs(
    trees: Sequence[ProcessTree], request: Request, earlier: dict[str, JobReport]
) -> Iterator[Part]:
    """All at once, so that many jobs take as long as one."""
    looks = [_Look(tree) for tree in trees]
    for url in request.metrics_urls:
        owner = next((look for look in looks if look.serves(url)), None)
        if owner is None and len(looks) == len(request.metrics_urls) == 1 and request.pids:
            owner = looks[0]
        if owner is None or owner.url:
            looks.append(owner := _Look(None))
        owner.url = url
    left = request.deadline - time.monotonic()
    pool = ThreadPoolExecutor(PARALLEL_DUMPS + 1)  # never joined: the worker's end ends its threads
    readings = pool.submit(gpus.sample, request.deadline) if trees else None
    for number in range(SAMPLES):
        began = time.monotonic()
        steps = [step for look in looks for step in look.sample(pool, min(METRICS_SECONDS, left / 5))]
        for step in steps:
            step.result()
        if number < SAMPLES - 1:
            time.sleep(max(min(INTERVAL, left / 5) - (time.monotonic() - began), 0))
    for look in looks:
        look.evidence.gpus, gpu_trouble = readings.result() if readings and look.tree else ([], "")
        yield from look.judge(request, earlier.get(look.key), gpu_trouble)


class _Look:
    def __init__(self, tree: ProcessTree | None) -> None:
        self.tree = tree
        self.evidence = Evidence(host_processes.describe(tree) if tree else [], routine=True)
        self.url = ""
        self.loads: list[tuple[float, dict[str, engine_metrics.Load]]] = []
        self.metrics_trouble = ""
        self.unread: dict[str, str] = {}  # by process id
        self.sleeps: dict[str, set[int]] = defaultdict(set)  # the kernel's count, at each sample
        self.ran: set[str] = set()  # seen in a state other than stopped

    @property
    def key(self) -> str:
        first = next(iter(self.evidence.processes), None)
        return f"{first.pid}:{first.start_ticks}" if first else engine_metrics.without_secrets(self.url)

    def serves(self, url: str) -> bool:
        port = engine_metrics.local_port(url)
        return bool(self.tree and port and host_processes.listens_on(self.tree, port))

    def sample(self, pool: ThreadPoolExecutor, seconds: float) -> list[Future[None]]:
        steps = [pool.submit(self._fetch, seconds)] if self.url and not self.metrics_trouble else []
        return steps + [pool.submit(self._dump, process, seconds) for process in self.evidence.processes]

    def _fetch(self, seconds: float) -> None:
        try:
            loads = engine_metrics.fetch(self.url, seconds)
            self.loads.append((time.monotonic(), loads))
        except Unavailable as error:
            self.metrics_trouble = str(error)

    def _dump(self, process: Process, seconds: float) -> None:
        process.status = processes.status_of(process.pid or 0, process.start_ticks)
        if process.status.state != "stopped":
            self.ran.add(process.id)
        with debug.suppress(psutil.Error):
            self.sleeps[process.id].add(psutil.Process(process.pid).num_ctx_switches().voluntary)
        if process.status.state != "gone" and process.id not in self.unread:
            try:  # without native frames, which would pause a server that may be healthy
                process.dumps.append(pyspy.dump(process.pid or 0, deadline=seconds))
            except Unavailable as error:
                self.unread[process.id] = str(error)

    def judge(self, request: Request, earlier: JobReport | None, gpu_trouble: str) -> Iterator[Part]:
        evidence = self.evidence
        for process in evidence.processes:
            if process.status and process.status.state == "stopped" and process.id in self.ran:
                process.status.state = "sleeping"  # only in passing, as far as is known
        # Workers come and go in a healthy job, and without an exit mark an end says nothing.
        evidence.processes = [p for p in evidence.processes if p.status and p.status.state != "gone"]
        if self.metrics_trouble:
            yield Part(problem=f"the metrics at {self.metrics_trouble}")
        if not evidence.processes and not self.loads:
            return
        evidence.job = host_processes.name_of(evidence.processes) if evidence.processes else self.key
        unread = [self.unread[p.id] for p in evidence.processes if p.id in self.unread and not p.dumps]
        evidence.missing += [f"stacks: {reason}" for reason in unread[:1]]
        evidence.missing += [f"GPU samples: {gpu_trouble}"] if gpu_trouble else []
        shared = request.notes_folder and request.notes_folder / f"check-{specimen.file_name(self.key)}.json"
        # A capture that is under way pauses each process for its native frames, which wakes it once.
        enough = SAMPLES if shared and shared.exists() else 2
        for process in evidence.processes:
            if process.status:
                process.status.woke = len(self.sleeps[process.id]) >= enough
        seen = (earlier and earlier.trace) or Trace()
        seen = trace.follow(seen, evidence, self.loads, request.settings.stall_after)
        verdict = judge.analyze(evidence)
        report = JobReport(
            key=self.key,
            name=evidence.job,
            user=host_folders.user_name(self.tree.owner) if self.tree else "",
            hooks=False,
            notes=[LESS_IS_KNOWN],
            trace=seen,
        )
        acts.judge_as(report, verdict, evidence, request)
        if report.state == "ok" and gpus.HUNG in gpu_trouble:
            report.state, report.summary = "warning", "NVML does not answer, as on a sick GPU."
            report.notes.append(gpu_trouble)
        elif report.state == "ok" and not self.loads and not any(p.dumps for p in evidence.processes):
            report.state = "unknown"
            report.summary = "Its stacks can't be read, so only its states are known."
            report.notes += unread[:1]
        if verdict.severity != "ok":
            if earlier and earlier.episode:
                report.episode, report.specimen = earlier.episode, earlier.specimen
            report.episode = report.episode or time.monotonic()
            yield Part(report)
            if verdict.wedged and not report.specimen and request.settings.action != "log":
                _capture_once(report, evidence, shared, request)
            verdict.specimen = report.specimen
        elif shared:
            shared.unlink(missing_ok=True)
        yield Part(report)


def _capture_once(report: JobReport, evidence: Evidence, shared: Path | None, request: Request) -> None:
    """There is no episode file beside any rings, so checks with other flags meet at `shared`."""
    if shared is None:
        return acts.take_specimen(report, evidence, [], request.settings.specimen_dir, request)
    with open(shared, "a+b") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        note.seek(0)
        with debug.suppress(msgspec.DecodeError):
            report.specimen = msgspec.json.decode(note.read(), type=str)
        if not report.specimen:
            acts.take_specimen(report, evidence, [], request.settings.specimen_dir, request)
            note.write(msgspec.json.encode(report.specimen) if report.specimen else b"")
