"""Ends a wedged job: the evidence first, then the diagnosis, then SIGTERM, then SIGKILL."""

import contextlib
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from wedgewatch.analyzers.phrases import duration
from wedgewatch.collectors import host_news, side_files
from wedgewatch.collectors import specimen as specimens
from wedgewatch.collectors.run_folder import LiveJob
from wedgewatch.evidence.text import printable
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import capture, diagnosis, helpers
from wedgewatch.watchdog.family import Family, Identity
from wedgewatch.watchdog.stop_rules import Decision, find_again

EXIT_CODE = 75  # EX_TEMPFAIL
STOPPING = "STOPPING"
AT_STOP = "at-stop"  # within the alarm's specimen: the evidence on which the job was stopped
SECONDS_TO_DIE = 5.0
DISK_DEADLINE = 10.0
OTHER_HOSTS_DEADLINE = 10.0
_MARK = ".stopping"
_POLL = 0.1
_MOST_PIDS = 16


def is_stopping(job: LiveJob) -> bool:
    """It stays true once the stop is over, unless a restart has joined the old rings under their name."""
    born = max(ring.status.started_at + (ring.status.wall_offset or 0.0) for ring in job.rings)
    for ring in job.rings:
        with contextlib.suppress(OSError):
            if ring.path.with_suffix(_MARK).lstat().st_mtime >= born:
                return True
    return False


def launcher_mark(run_dir: Path, launcher: str) -> Path:
    """Tells a `wedgewatch run` that its job was stopped. It outlives the rings, and `run` removes it."""
    return run_dir / f"run-{specimens.file_name(launcher)}{_MARK}"


class Ending(NamedTuple):
    killed: list[int]  # the pids that needed SIGKILL
    left: list[int]  # and those that outlived it


def end_job(job: LiveJob, kill_after: float) -> Ending:
    """The signals alone. It imports nothing and starts nothing, so root may call it as the job's user."""
    family = Family(job)
    living = family.living()
    _mark(job, family)
    _await_other_hosts(job)
    killed, left = _end(family, living, kill_after)
    return Ending([each.pid for each in killed], [each.pid for each in left])


def carry_out(
    job: LiveJob,
    decision: Decision,
    settings: Settings,
    specimen: Path | None = None,
    say: Callable[[str], object] = helpers.tell,
    end: Callable[[LiveJob, float], Ending] = end_job,
) -> bool:
    """Whether the job is stopped, or in a dry run would be. `specimen` is the alarm's, if it has one."""
    if not decision.stop:
        raise ValueError(f"job {job.name} is not to be stopped: {decision.reason}")
    # A disk that is full or hung may be the very cause of the wedge. The rings then keep the evidence.
    folder = helpers.within(DISK_DEADLINE, lambda: _keep_evidence(decision, settings, specimen))
    decision.verdict.specimen = str(folder) if folder else None
    told: list[str] = []

    def report(*lines: str) -> None:
        for line in map(printable, lines):
            told.append(f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {line}\n")
            say(line)
        if folder is not None:
            path, text = folder / capture.STOP_LOG, "".join(told).encode()
            helpers.within(DISK_DEADLINE, lambda: specimens.write_text(path, text))

    job = find_again(job)
    pids = [identity.pid for identity in Family(job).living()]
    if not pids:
        report(f"job {job.name} is not stopped: none of its processes may be signalled from here.")
        return False
    lead, send = ("dry run: would stop", "would send") if settings.dry_run else (STOPPING, "sending")
    report(
        f"{lead} job {job.name}, as {decision.reason}: {diagnosis.headline(decision.verdict)}",
        *(f"  {line}" for line in diagnosis.both_sides(decision.verdict)),
        f"  specimen: {folder}"
        if folder
        else f"  no specimen could be written; see the rings in {job.folder}",
        f"  {send} SIGTERM to {_pids(pids)}, and SIGKILL to any left after {duration(settings.kill_after)}",
    )
    if settings.dry_run:
        return True
    killed, left = end(job, settings.kill_after)
    if left:
        report(
            f"job {job.name} is not fully stopped: SIGKILL did not end {_pids(left)}. A process may be"
            " stuck in the kernel or a driver, or be the first of its container."
        )
    else:
        report(f"stopped job {job.name}" + (f"; {_pids(killed)} needed SIGKILL." if killed else "."))
    return not left


def _keep_evidence(decision: Decision, settings: Settings, specimen: Path | None) -> Path:
    assert decision.evidence is not None
    if specimen is not None and decision.verdict.specimen == str(specimen):
        return specimen  # the job was judged on it
    if specimen is not None and specimen.is_dir():
        (specimen / AT_STOP).mkdir(mode=0o700, exist_ok=True)
        capture.write_whole(specimen / AT_STOP, decision.evidence, decision.verdict)
        return specimen
    folder = specimens.create(settings.specimen_dir, decision.evidence)
    capture.write_whole(folder, decision.evidence, decision.verdict)
    capture.make_room(folder, settings)
    return folder


def _mark(job: LiveJob, family: Family) -> None:
    """So that no watcher reports the deaths that follow. The marks are empty, and fit on a full tmpfs."""
    launchers = {ring.status.launcher for ring in job.rings} - {""}
    for path in (
        *(ring.path.with_suffix(_MARK) for ring in family.rings[:1]),
        *(launcher_mark(job.folder, name) for name in launchers),
    ):
        with contextlib.suppress(OSError):
            side_files.write(path, b"", job.rings[0].owner)


def _await_other_hosts(job: LiveJob) -> None:
    """The store may end with this host's processes, so the others must hear of the stop first."""
    deadline = time.monotonic() + OTHER_HOSTS_DEADLINE
    while (found := host_news.read(job.anchor.path)) and time.monotonic() < deadline:
        header, news = found
        if not (header.current and news.holdouts):
            break
        time.sleep(_POLL)


def _end(family: Family, living: list[Identity], kill_after: float) -> tuple[list[Identity], list[Identity]]:
    """Those that needed SIGKILL, and those that outlived it."""
    for number in (signal.SIGTERM, signal.SIGCONT):  # a stopped process takes no SIGTERM until it runs
        for identity in living:
            family.send(identity, number)
    deadline = time.monotonic() + kill_after
    while (living := family.living()) and time.monotonic() < deadline:
        time.sleep(_POLL)
    killed: set[Identity] = set()
    deadline = time.monotonic() + SECONDS_TO_DIE
    while living and time.monotonic() < deadline:
        # All are frozen before any is killed, or a child born in between would lose its parent unseen.
        frozen: set[Identity] = set()
        while (fresh := set(living) - frozen) and time.monotonic() < deadline:
            for identity in fresh:
                family.send(identity, signal.SIGSTOP)
            frozen |= fresh
            living = family.living()
        for identity in frozen.union(living):
            family.send(identity, signal.SIGKILL)
        killed |= frozen
        time.sleep(_POLL)
        living = family.living()
    return sorted(killed), living


def _pids(pids: list[int]) -> str:
    more = f" and {len(pids) - _MOST_PIDS} more" if len(pids) > _MOST_PIDS else ""
    return f"pid{'s' if len(pids) > 1 else ''} {', '.join(map(str, pids[:_MOST_PIDS]))}{more}"
