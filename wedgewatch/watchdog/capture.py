"""Takes a specimen. As a helper, it adds the slow evidence to one."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.collectors import slow_evidence, specimen
from wedgewatch.collectors.ring import RingFile
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.process import Evidence
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import helpers, retention
from wedgewatch.watchdog.helpers import Helpers

VERDICT = "verdict.json"
STOP_LOG = "stop.log"
MOST_PROFILES = 4
MOST_RINGLESS_PROFILES = 16


def begin(evidence: Evidence, verdict: Verdict, specimen_dir: Path, token: str = "") -> Path:
    """Writes the rings, the states, the manifest and the verdict so far."""
    token = token or os.urandom(4).hex()
    try:
        folder = specimen.create(specimen_dir, evidence, token)
    except OSError:
        # On a full disk, or a folder with nothing in it would pass for the latest specimen.
        for empty in (*specimen_dir.glob(f"*-{token}/rings"), *specimen_dir.glob(f"*-{token}")):
            with contextlib.suppress(OSError):
                empty.rmdir()
        raise
    verdict.specimen = str(folder)
    specimen.write_json(folder / VERDICT, verdict)
    return folder


def write_whole(folder: Path, evidence: Evidence, verdict: Verdict) -> None:
    """For evidence to which nothing will be added."""
    specimen.write(folder, evidence)
    specimen.write_json(folder / specimen.INSTRUMENTS, specimen.Instruments([]))
    verdict.specimen = str(folder)
    specimen.write_json(folder / VERDICT, verdict)


def make_room(folder: Path, settings: Settings) -> None:
    retention.prune(folder.parent, settings.keep_specimens, settings.keep_megabytes, [folder])


def complete(folder: Path, rings: Sequence[RingFile], with_locals: bool = False) -> Verdict:
    """Runs the slow instruments, and judges again with what they found."""
    evidence = specimen.read(folder)
    first = analyze(evidence)
    # With nobody to blame yet, a profile may still tell a long computation from a livelock.
    suspects = first.culprit_ids or [
        line.id for line in first.processes if first.wedged and line.rank is not None
    ]
    # With no ring, only a profile shows that a process stays where its dumps found it.
    ringless = [process.id for process in evidence.processes if process.recording is None]
    profiled = [*suspects[:MOST_PROFILES], *ringless[:MOST_RINGLESS_PROFILES]]
    slow_evidence.add(folder, evidence.processes, rings, profiled, with_locals)
    verdict = analyze(specimen.read(folder))
    verdict.specimen = str(folder)
    specimen.write_json(folder / VERDICT, verdict)
    return verdict


def complete_in_background(
    folder: Path, rings: Sequence[RingFile], settings: Settings | None = None, starter: Helpers | None = None
) -> None:
    """The job may be killed at any moment, and py-spy can't pause its own caller.

    With `settings`, it also makes room in the specimen folder, and keeps locals if they ask for that.
    """
    request = (folder.absolute(), [ring.path.absolute() for ring in rings], settings)
    (starter or Helpers()).start("capture", request, folder, quiet=True)


def main(request: bytes) -> None:
    folder, paths, settings = helpers.decode(request, tuple[Path, list[Path], Settings | None])
    rings = []
    for path in paths:
        with contextlib.suppress(InputError):
            rings.append(RingFile(path))
    try:
        complete(folder, rings, settings is not None and settings.stack_locals)
    finally:
        if settings is not None:
            make_room(folder, settings)
