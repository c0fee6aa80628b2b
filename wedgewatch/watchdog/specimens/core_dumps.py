"""Has the GPUs of a wedge dump their state, under `gpu_core_dump`, and puts the files into the specimen."""

import glob
import os
import shutil
import stat
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import psutil
from msgspec.structs import replace

from wedgewatch import debug
from wedgewatch.collectors.instruments.instrument import Unavailable
from wedgewatch.collectors.jobs import processes, run_folder
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.collectors.specimens import specimen
from wedgewatch.evidence import causes
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.probes import CoreDump
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder.layout import CORE_DUMP_PREFIX
from wedgewatch.watchdog.agent import contact
from wedgewatch.watchdog.background import Task

LIMIT = 60.0  # seconds, for all the dumps of one wedge
SETTLES_IN = 1.0  # seconds for which a finished file has not grown
MOST_PROCESSES = 4
_POLL = 0.1


def wanted(rings: Sequence[Path], verdict: Verdict, stopping: bool = False) -> list[RingFile]:
    """The armed processes to dump: the culprits, or if there is none, the first ranks that wait.

    A dump halts its process, so a job that may still be working gets none. One that aborts its process
    is taken only when the job is being stopped.
    """
    cause = causes.find(verdict.verdict, verdict.cause)
    if not (cause and cause.on_device and verdict.severity == "critical"):
        return []
    armed = {}
    for path in rings:
        with debug.suppress(InputError):
            ring = RingFile(path)
            if (asked := ring.status.core_dumps) and (stopping or not asked.aborts):
                armed[ring.id] = ring
    lines = sorted(verdict.processes, key=lambda line: (line.role != "waiter", line.rank or 0))
    suspects = verdict.culprit_ids or [line.id for line in lines if line.rank is not None]
    here = [armed[each] for each in suspects if each in armed]
    return [r for r in here if processes.is_local(r.status) and not run_folder.is_gone(r)][:MOST_PROCESSES]


def take(folder: Path, rings: Sequence[RingFile], within: float = LIMIT) -> list[CoreDump]:
    """Dumps those that the specimen has no dump of, and returns all that it has.

    If somebody else is taking dumps of the job, this waits for them first.
    """
    deadline = time.monotonic() + within
    path = min(ring.path for ring in rings).with_suffix(".core-lock")
    with open(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644), "rb") as turn:
        if not contact.lock_file(turn.fileno(), deadline):
            return _recorded(folder)
        done = _recorded(folder)
        tasks = {
            ring: Task(partial(_dump, ring, folder, deadline))
            for ring in rings
            if ring.id not in {dump.process for dump in done}
        }
        for ring, task in tasks.items():
            dump = task.wait(max(deadline - time.monotonic(), 0.0) + SETTLES_IN)
            done.append(dump or CoreDump(ring.id, problem=str(task.error or "the disk does not answer")))
        specimen.write_json(folder / specimen.CORE_DUMPS, done)
        return done


def _recorded(folder: Path) -> list[CoreDump]:
    with debug.suppress(InputError):
        return specimen.decode(folder / specimen.CORE_DUMPS, list[CoreDump])  # type: ignore[no-any-return]
    return []


def _dump(ring: RingFile, folder: Path, deadline: float) -> CoreDump:
    asked, began = ring.status.core_dumps, time.monotonic()
    assert asked is not None
    if ring.owner != os.geteuid():  # the ring names the paths, so root must not follow them
        raise Unavailable("only the job's own user may ask for it")
    if processes.status_of_ring(ring).state in ("stopped", "traced"):
        raise Unavailable("the process is stopped")
    if deadline - began < 2 * SETTLES_IN:
        raise Unavailable("no time was left for it")
    is_ours = Path(asked.file).name.startswith(CORE_DUMP_PREFIX)  # or else the user chose its place
    if is_ours:  # the job's own folder of specimens, which `check` and `capture` need not use
        Path(ring.status.thresholds.specimen_dir).mkdir(mode=0o700, parents=True, exist_ok=True)
    before = _files(asked.file)
    _trigger(asked.pipe)
    seen, since = before, began
    while time.monotonic() < deadline:
        time.sleep(_POLL)
        if (now := _files(asked.file)) != seen:
            seen, since = now, time.monotonic()
        fresh = [path for path, (size, _) in seen.items() if size and seen[path] != before.get(path)]
        if fresh and time.monotonic() - since >= SETTLES_IN and not _is_open(fresh[0], ring.status.pid):
            dump = CoreDump(ring.id, fresh[0], seen[fresh[0]][0], viewer=asked.viewer)
            if not is_ours:
                return dump
            kept = folder / f"{CORE_DUMP_PREFIX}{specimen.file_name(ring.id)}{Path(dump.file).suffix}"
            os.chmod(dump.file, 0o600)
            return replace(dump, file=str(shutil.move(dump.file, kept)))
    late = next((path for path in seen if seen[path] != before.get(path)), "")
    problem = f"it {'was not finished' if late else 'did not appear'} within {deadline - began:.0f} s"
    return CoreDump(ring.id, late, problem=problem)


def _files(pattern: str) -> dict[str, tuple[int, int]]:
    """The size and time of each."""
    found = {}
    for path in glob.glob(pattern):
        with debug.suppress(OSError):
            info = os.stat(path)
            found[path] = info.st_size, info.st_mtime_ns
    return found


def _trigger(pattern: str) -> None:
    pipes = [path for path in sorted(glob.glob(pattern)) if stat.S_ISFIFO(os.lstat(path).st_mode)]
    if not pipes:
        raise Unavailable("the driver has made no pipe for it; it may have started before it was armed")
    try:
        descriptor = os.open(pipes[-1], os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError as error:
        raise Unavailable(f"the driver does not read its pipe ({error.strerror})") from None
    try:
        os.write(descriptor, b"1")
    finally:
        os.close(descriptor)


def _is_open(path: str, pid: int) -> bool:
    with debug.suppress(psutil.Error):
        return any(file.path == os.path.realpath(path) for file in psutil.Process(pid).open_files())
    return False


def describe(dump: CoreDump) -> str:
    """A line for the log."""
    return f"GPU core dump of {dump.process}: {'; '.join(filter(None, (dump.file, dump.problem)))}"
