"""Runs one generated job to its alarm or its end, and sets the verdict beside the truth."""

import contextlib
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import msgspec
import torch

import wedgewatch
from benchmarks.campaign import truth
from benchmarks.campaign.plan import Plan, make_plan
from benchmarks.campaign.rank import HEALTHY_SECONDS, STALL_AFTER, Rank
from wedgewatch.collectors.jobs.run_folder import RunFolder
from wedgewatch.collectors.specimens import specimen
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog.run import Launcher

DEADLINE = 120.0
ALARM_DEADLINE = 20.0
LOOK_EVERY = 1.9  # seconds between two saved looks at a healthy job
FORK = multiprocessing.get_context("fork")


@dataclass
class Result:
    seed: int
    job: str
    behaviour: str
    expected: tuple[str, list[int]]
    at_alarm: tuple[str, list[int]]
    complete: tuple[str, list[int]]  # from the specimen, with its stacks and profile
    trigger: str = ""
    seconds: float | None = None  # from the fault to the specimen's manifest
    longest_gap: float = 0.0  # between two steps before any fault: a noisy machine can really stall a job

    @property
    def right(self) -> bool:
        return list(self.expected) == list(self.at_alarm) == list(self.complete)


def run(seed: int, keep_in: Path | None = None, keep_all: bool = False) -> Result:
    """Runs the seed's job. Call it in a process of its own: it changes the environment, and forks.

    The job's folder is copied to `keep_in` if the verdict was wrong, or with `keep_all` in any case.
    A healthy job leaves no specimen, so with `keep_all` its evidence is saved in `looks/` from time to time.
    """
    plan = make_plan(seed)
    with tempfile.TemporaryDirectory(prefix="campaign-", dir="/dev/shm", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        settings = Settings.resolve(
            stall_after=STALL_AFTER, run_dir=folder / "run", specimen_dir=folder / "specimens"
        )
        with open(folder / "log", "w") as log:
            os.dup2(log.fileno(), 2)
        watch = Launcher(settings)
        os.environ.update(
            watch.environment if plan.outside else settings.as_variables(),
            GLOO_SOCKET_IFNAME="lo",
            GPULAB_SHM=tempfile.mkdtemp(prefix="gpus-", dir=folder),  # each job has simulated GPUs of its own
        )
        ranks = [FORK.Process(target=_serve, args=(plan, rank, folder)) for rank in range(plan.world)]
        hogs = [FORK.Process(target=_hog, args=(plan,)) for _ in range(plan.behaviour == "CPU-starved")]
        for process in (*ranks, *hogs):
            process.start()
        with watch if plan.outside else contextlib.nullcontext():
            try:
                result = _observe(plan, folder, ranks, save_looks=keep_all and not plan.faulty)
            finally:
                watch.mark_closing()
                for process in (*ranks, *hogs):
                    process.kill()
                for process in (*ranks, *hogs):
                    process.join()
        if keep_in and (keep_all or not result.right):
            large = shutil.ignore_patterns("gpus-*", "*.draft", *["run"] * result.right)
            shutil.copytree(folder, keep_in / str(seed), ignore=large, dirs_exist_ok=True)
        return result


def _share_one_core(plan: Plan) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[plan.seed % len(cores)]})


def _hog(plan: Plan) -> None:
    _share_one_core(plan)
    end = time.monotonic() + HEALTHY_SECONDS
    while time.monotonic() < end:
        pass


def _serve(plan: Plan, rank: int, folder: Path) -> None:
    torch.set_num_threads(1)
    if plan.backend == "nccl":
        from benchmarks.campaign.gpu_rank import GpuRank

        server: Rank = GpuRank(plan, rank, folder)
    else:
        server = Rank(plan, rank, folder)
    if plan.behaviour == "CPU-starved":
        _share_one_core(plan)
        os.nice(10)
    server.serve()


def _save_look(folder: Path) -> None:
    (folder / "looks").mkdir(exist_ok=True)
    for job in RunFolder(folder / "run").jobs():
        (folder / "looks" / f"{time.time():.3f}.json").write_bytes(msgspec.json.encode(job.look()))


def _observe(plan: Plan, folder: Path, ranks: list[BaseProcess], save_looks: bool) -> Result:
    deadline, to_pause = time.monotonic() + DEADLINE, plan.behaviour == "paused and resumed"
    next_look, codes = time.monotonic() + LOOK_EVERY / 4, []
    while not (manifests := list(folder.glob("specimens/*/manifest.json"))) and time.monotonic() < deadline:
        codes = [rank.exitcode for rank in ranks]
        if plan.launcher_kills and any(codes):
            time.sleep(0.1)  # torchrun's monitor interval
            for rank in ranks:
                rank.terminate()
        if None not in codes and not plan.faulty:
            assert not any(codes), (folder / "log").read_text()
            break
        if (folder / "fault").exists():
            deadline = min(deadline, time.monotonic() + ALARM_DEADLINE)
        if to_pause and (folder / "progress").exists():
            to_pause = False
            _signal_all(ranks, signal.SIGSTOP, then_wait=2 * STALL_AFTER)
            if save_looks:
                _save_look(folder)
            _signal_all(ranks, signal.SIGCONT, then_wait=0)
        if save_looks and time.monotonic() > next_look:
            _save_look(folder)
            next_look = time.monotonic() + LOOK_EVERY
        time.sleep(0.05)
    nothing: tuple[str, list[int]] = ("no alarm", [])
    result = Result(plan.seed, plan.describe(), plan.behaviour, nothing, nothing, nothing)
    if manifests:
        taken = manifests[0].parent
        while not (taken / "verdict.json").exists():
            time.sleep(0.02)
        first = json.loads((taken / "verdict.json").read_text())
        specimen.await_completion(taken)
        verdict = wedgewatch.triage(taken)
        result.at_alarm, result.complete = (
            (first["verdict"], first["culprits"]),
            (verdict.verdict, verdict.culprits),
        )
        result.trigger = verdict.trigger
        if (folder / "fault").exists():
            result.seconds = manifests[0].stat().st_mtime - float((folder / "fault").read_text().split()[0])
    # Else a job that broke by itself, or hung before its fault, would count for or against wedgewatch.
    assert manifests or (folder / "fault").exists() or None not in codes, (folder / "log").read_text()
    positions = {
        rank: json.loads((folder / f"position-{rank}").read_text() or "{}") for rank in range(plan.world)
    }
    for position in positions.values():
        position["settled"] = time.time() - position.get("at", 0) > 1
    steps = [float(line) for path in folder.glob("progress") for line in path.read_text().split()]
    result.longest_gap = max((later - earlier for earlier, later in itertools.pairwise(steps)), default=0.0)
    result.expected = truth.answer(plan, positions)
    if result.at_alarm == truth.second_answer(plan):
        result.expected = result.at_alarm
    return result


def _signal_all(ranks: list[BaseProcess], number: int, then_wait: float) -> None:
    for rank in ranks:
        os.kill(rank.pid, number)
    time.sleep(then_wait)
