"""Takes a specimen. As a program, it adds the slow evidence to one: SPECIMEN [RING...]."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.collectors import slow_evidence, specimen
from wedgewatch.collectors.ring import RingFile
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.process import Evidence
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import boot, retention

VERDICT = "verdict.json"
STOP_LOG = "stop.log"
MOST_PROFILES = 4


def begin(evidence: Evidence, verdict: Verdict, specimen_dir: Path) -> Path:
    """Writes the rings, the states, the manifest and the verdict so far."""
    folder = specimen.create(specimen_dir, evidence)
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
    retention.prune(folder.parent, settings.keep_specimens, settings.keep_megabytes, spare=folder)


def complete(folder: Path, rings: Sequence[RingFile]) -> Verdict:
    """Runs the slow instruments, and judges again with what they found."""
    evidence = specimen.read(folder)
    first = analyze(evidence)
    # With nobody to blame yet, a profile may still tell a long computation from a livelock.
    suspects = first.culprit_ids or [
        line.id for line in first.processes if first.wedged and line.rank is not None
    ]
    slow_evidence.add(folder, evidence.processes, rings, suspects[:MOST_PROFILES])
    verdict = analyze(specimen.read(folder))
    verdict.specimen = str(folder)
    specimen.write_json(folder / VERDICT, verdict)
    return verdict


def complete_in_background(folder: Path, rings: Sequence[RingFile]) -> "subprocess.Popen[bytes]":
    """In a session of its own: the job may be killed at any moment, and py-spy can't pause its own caller."""
    root = str(Path(__file__).parents[2])
    program = f"import sys; sys.path.append({root!r}); import {__name__} as capture; capture.main()"
    return subprocess.Popen(
        [sys.executable, "-c", program, os.path.abspath(folder), *(str(ring.path) for ring in rings)],
        env=boot.without_hooks(os.environ),
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    rings = []
    for path in sys.argv[2:]:
        with contextlib.suppress(InputError):
            rings.append(RingFile(Path(path)))
    complete(Path(sys.argv[1]), rings)
