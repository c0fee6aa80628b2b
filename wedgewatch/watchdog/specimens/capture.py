"""Takes a specimen: first the rings, at once, and then the slow evidence."""

import glob
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from wedgewatch import debug
from wedgewatch.collectors.instruments import slow_evidence
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.collectors.specimens import specimen
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.probes import CoreDump
from wedgewatch.evidence.process import Evidence, Process
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder import layout
from wedgewatch.recorder import settings as defaults
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import judge
from wedgewatch.watchdog.specimens import core_dumps, retention

STOP_LOG = "stop.log"
EARLIER = "earlier-"  # within a specimen: what it held before the wedge changed
MOST_EARLIER = 3
MOST_PROFILES = 4
MOST_RINGLESS_PROFILES = 16
DEADLINE = slow_evidence.DEADLINE + 5


def if_ours(path: str | None) -> Path | None:
    """None if the specimen has been pruned, or is another user's, as when root's `check` took it."""
    with debug.suppress(OSError):
        if path and os.lstat(path).st_uid == os.geteuid():
            return Path(path)
    return None


def find(specimen_dir: Path, token: str) -> Path | None:
    """The specimen whose name ends in `token`."""
    with debug.suppress(OSError):
        return next(
            (path.parent for path in specimen_dir.glob(f"*Z-*-{glob.escape(token)}/{specimen.MANIFEST}")),
            None,
        )
    return None


def begin(evidence: Evidence, specimen_dir: Path, token: str = "") -> Path:
    """Writes the rings, the states, the manifest and the verdict so far."""
    token = token or os.urandom(4).hex()
    if specimen_dir in defaults.fallback_specimen_dirs():  # anybody could have made it first
        specimen_dir.mkdir(mode=0o700, exist_ok=True)
        if not defaults.is_private(specimen_dir):
            raise PermissionError(f"{specimen_dir} is not private to this user")
    try:
        folder = specimen.create(specimen_dir, evidence, token)
    except OSError:
        # On a full disk, or a folder with nothing in it would pass for the latest specimen.
        for empty in (*specimen_dir.glob(f"*-{token}/rings"), *specimen_dir.glob(f"*-{token}")):
            with debug.suppress(OSError):
                empty.rmdir()
        raise
    write_verdict(folder, evidence)
    return folder


def write_verdict(folder: Path, evidence: Evidence) -> Verdict:
    verdict = replace(judge.analyze(evidence), specimen=str(folder))
    specimen.write_json(folder / specimen.VERDICT, verdict)
    return verdict


def read_verdict(folder: Path) -> Verdict | None:
    with debug.suppress(OSError, msgspec.MsgspecError):
        return msgspec.json.decode((folder / specimen.VERDICT).read_bytes(), type=Verdict)
    return None


def write_whole(folder: Path, evidence: Evidence) -> None:
    """For evidence to which nothing will be added."""
    specimen.write(folder, evidence)
    write_verdict(folder, evidence)
    finish(folder)


def finish(folder: Path) -> None:
    """Marks a specimen as complete without its slow evidence."""
    specimen.write_json(folder / specimen.INSTRUMENTS, specimen.Instruments([]))


def revise(folder: Path, evidence: Evidence) -> None:
    """Makes a specimen show the wedge as it is now. What it showed before moves into a folder within it."""
    kept = folder / f"{EARLIER}{min(len(list(folder.glob(f'{EARLIER}*'))) + 1, MOST_EARLIER)}"
    shutil.rmtree(kept, ignore_errors=True)
    shutil.copytree(
        folder, kept, ignore=shutil.ignore_patterns(f"{EARLIER}*", "at-stop", f"{layout.CORE_DUMP_PREFIX}*")
    )
    for name in (specimen.INSTRUMENTS, specimen.USAGE, specimen.GPUS, specimen.RAS):
        (folder / name).unlink(missing_ok=True)
    specimen.write(folder, evidence)
    current = {specimen.process_file(folder, "rings", process) for process in evidence.processes}
    earlier = {*folder.glob("rings/*.json"), *folder.glob("stacks/*.json"), *folder.glob("children/*")}
    for path in earlier - current:
        path.unlink()
    write_verdict(folder, evidence)


def make_room(folder: Path, settings: Settings) -> None:
    retention.prune(folder.parent, settings.keep_specimens, settings.keep_megabytes, [folder])


def complete(
    folder: Path, rings: Sequence[Path], with_locals: bool = False, is_kept: bool = True
) -> Evidence:
    """Runs the slow instruments, and judges again with what they found. Returns all the evidence."""
    evidence = specimen.read(folder)
    first = judge.analyze(evidence)
    # With nobody to blame yet, a profile may still tell a long computation from a livelock.
    suspects = first.culprit_ids or [
        line.id for line in first.processes if first.wedged and line.rank is not None
    ]
    # With no ring, only a profile shows that a process stays where its dumps found it.
    ringless = [process.id for process in evidence.processes if process.recording is None]
    profiled = [*suspects[:MOST_PROFILES], *ringless[:MOST_RINGLESS_PROFILES]]
    parents, files = judge.waiting_for_children(evidence, first), []
    for path in rings:
        with debug.suppress(InputError):
            files.append(RingFile(path))
    slow_evidence.add(
        folder, evidence.processes, files, profiled, with_locals, is_kept and first.alarm, parents
    )
    evidence = specimen.read(folder)
    write_verdict(folder, evidence)
    return evidence


def add_core_dumps(
    folder: Path, rings: Sequence[Path], stopped_for: Verdict | None = None, within: float = core_dumps.LIMIT
) -> list[CoreDump]:
    """Dumps the GPUs that a complete specimen finds stuck. It comes last, since a dump halts its process."""
    verdict = stopped_for or read_verdict(folder)
    if not (verdict and (wanted := core_dumps.wanted(rings, verdict, stopping=stopped_for is not None))):
        return []
    dumps = core_dumps.take(folder, wanted, within)
    write_verdict(folder, specimen.read(folder))
    return dumps


def complete_detached(folder: Path, rings: Sequence[Path], settings: Settings) -> None:
    """For `check`, which ends before the instruments do. A fork in a session of its own waits for them."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # and with them the check's locks
            complete(folder, rings, settings.stack_locals)
            add_core_dumps(folder, rings)
            make_room(folder, settings)
    finally:
        os._exit(0)


def measure(evidence: Evidence, rings: Sequence[Path]) -> Evidence:
    """The evidence with the slow instruments in, and no specimen."""
    with tempfile.TemporaryDirectory(prefix="wedgewatch-") as scratch:
        specimen.write(Path(scratch), evidence)
        return complete(Path(scratch), rings, is_kept=False)


def with_measurements(evidence: Evidence, measured: Evidence) -> Evidence:
    """A later look at the rings, with the stacks, profiles, rates and GPU samples of an earlier one."""
    by_id = {process.id: process for process in measured.processes}

    def merged(process: Process) -> Process:
        earlier, status = by_id.get(process.id), process.status
        if earlier is None or judge.is_gone(process) or judge.is_gone(earlier):
            return process
        dumps = [*process.dumps, *(dump for dump in earlier.dumps if not dump.is_of_recording)]
        status = status.with_usage(earlier.status) if earlier.status and status else status
        return replace(
            process,
            dumps=dumps,
            profile=earlier.profile,
            status=status,
            snapshots=earlier.snapshots,
            children=earlier.children,
        )

    missing = list(dict.fromkeys([*evidence.missing, *measured.missing]))
    return replace(
        evidence,
        processes=list(map(merged, evidence.processes)),
        gpus=measured.gpus,
        ras=measured.ras,
        missing=missing,
    )
