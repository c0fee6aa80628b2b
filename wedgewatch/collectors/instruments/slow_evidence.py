"""Adds stacks, profiles, rates and GPU samples to a specimen. Each instrument has a deadline."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from wedgewatch.collectors.instruments import children, gpu_samples, pyspy, ras, self_dump, snapshots
from wedgewatch.collectors.instruments.instrument import Unavailable, run_together
from wedgewatch.collectors.jobs import processes
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.collectors.specimens import specimen
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.process import Process, Status
from wedgewatch.evidence.stacks import StackDump

PROFILE_SECONDS = 3.0
USAGE_SECONDS = 2.0
DEADLINE = 20.0
PARALLEL_DUMPS = 8
_OUT_OF_REACH = "stacks: the pid belongs to another namespace or host; capture from there"


def add(
    folder: Path,
    targets: Sequence[Process],
    rings: Sequence[RingFile],
    profiled: Sequence[str],
    with_locals: bool = False,
    asks_ras: bool = False,
    parents: Sequence[str] = (),
) -> None:
    """Runs all instruments at once.

    `profiled` has the ids of those that are worth a profile, and `parents` of those that wait for a child.
    """
    live = [process for process in targets if processes.is_reachable(process)]
    ring_of = {ring.id: ring for ring in rings}
    usage: dict[str, Status] = {}
    missing: dict[str, list[str]] = defaultdict(list)
    for process in targets:
        if process.status and process.status.state == "unknown":
            missing[_OUT_OF_REACH].append(process.id)

    turn = threading.Semaphore(PARALLEL_DUMPS)

    def take_stacks(process: Process) -> None:
        dumps: list[StackDump] = []
        # With no ring to say how long it has waited, only a second look tells stuck from busy.
        for pause in (0.0,) if process.recording else (0.0, PROFILE_SECONDS):
            time.sleep(pause)
            with turn, _same_process(process):
                dumps.append(_dump(process, ring_of.get(process.id), missing))
            specimen.write_json(specimen.process_file(folder, "stacks", process), dumps)

    def take_profile(process: Process) -> None:
        with _same_process(process):
            profile = pyspy.profile(process.pid or 0, seconds=PROFILE_SECONDS)
        specimen.write_json(specimen.process_file(folder, "profiles", process), profile)

    def take_locals(process: Process) -> None:
        with turn, _same_process(process):
            found = pyspy.local_variables(process.pid or 0)
        specimen.write_json(specimen.process_file(folder, "locals", process), found)

    def take_children(process: Process) -> None:
        found = children.of_each([process.id], rings)[process.id]
        specimen.write_json(specimen.process_file(folder, "children", process), found)

    def take_usage(process: Process) -> None:
        with _same_process(process):
            measured = processes.measure_usage(process, USAGE_SECONDS)
        usage[process.id] = measured

    def take_snapshots(process: Process) -> None:
        taken = snapshots.take(ring_of[process.id])
        specimen.write_json(specimen.process_file(folder, "snapshots", process), taken)

    def take_ras() -> None:
        if answer := ras.report(targets, rings, asks_ras and not (folder / specimen.RAS_ANSWER).exists()):
            specimen.write_json(folder / specimen.RAS, [answer[0]])
            specimen.write_text(folder / specimen.RAS_ANSWER, answer[1].encode())

    to_copy = [p for p in live if p.id in ring_of and ring_of[p.id].status.has_snapshots]
    to_profile = [process for process in live if process.id in profiled and not _is_stopped(process)]
    tasks: list[tuple[str, str, Callable[[], None]]] = [
        *(("stacks", process.id, partial(take_stacks, process)) for process in live),
        *(("profile", process.id, partial(take_profile, process)) for process in to_profile),
        *(("children", p.id, partial(take_children, p)) for p in live if p.id in parents and p.id in ring_of),
        *(("locals", process.id, partial(take_locals, process)) for process in live if with_locals),
        *(("CPU and memory rates", process.id, partial(take_usage, process)) for process in live),
        *(("snapshots", process.id, partial(take_snapshots, process)) for process in to_copy),
        ("NCCL's RAS", "", take_ras),
        ("GPU samples", "", lambda: specimen.write_json(folder / specimen.GPUS, gpu_samples.sample_gpus())),
    ]
    _run_all(tasks, missing)
    specimen.write_json(folder / specimen.USAGE, dict(usage))
    lines = [_with_whom(reason, ids, len(live)) for reason, ids in list(missing.items())]
    specimen.write_json(folder / specimen.INSTRUMENTS, specimen.Instruments(lines))


@contextmanager
def _same_process(process: Process) -> Iterator[None]:
    """Raises if the pid passes to another process, which must not be paused and is no evidence."""
    if not processes.is_reachable(process):
        raise ProcessLookupError
    yield
    if not processes.is_reachable(process) and processes.status_of(process.pid or 0, None).state != "gone":
        raise ProcessLookupError


def _is_stopped(process: Process) -> bool:
    return process.status is not None and process.status.state in ("stopped", "traced")


def _dump(process: Process, ring: RingFile | None, missing: dict[str, list[str]]) -> StackDump:
    try:
        return pyspy.dump(process.pid or 0, stopped=_is_stopped(process), native=ring is None)
    except Unavailable as error:
        if ring is None:
            raise
        missing[f"py-spy: {error}"].append(process.id)
        return self_dump.dump(ring)


def _run_all(tasks: list[tuple[str, str, Callable[[], None]]], missing: dict[str, list[str]]) -> None:
    """Runs the tasks, and notes in `missing` why any has failed."""

    def run(instrument: str, whom: str, task: Callable[[], None]) -> None:
        try:
            task()
        except (psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
            missing[f"{instrument}: the process ended during the capture"].append(whom)
        except (Unavailable, InputError, OSError, psutil.Error) as error:
            missing[f"{instrument}: {error}"].append(whom)
        except Exception as error:  # nobody reads this process's stderr, and no instrument may fail unseen
            missing[f"{instrument}: a fault in wedgewatch ({error!r})"].append(whom)

    returned = run_together([partial(run, *task) for task in tasks], time.monotonic() + DEADLINE)
    for (instrument, whom, _), in_time in zip(tasks, returned, strict=True):
        if not in_time:
            missing[f"{instrument}: no answer within {DEADLINE:.0f} s"].append(whom)


def _with_whom(reason: str, ids: list[str], total: int) -> str:
    return reason if ids == [""] or len(ids) >= total > 0 else f"{reason} ({', '.join(sorted(ids))})"
