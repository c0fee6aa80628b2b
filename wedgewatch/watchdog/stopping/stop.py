"""Ends a wedged job: the evidence first, then the diagnosis, then SIGTERM, then SIGKILL."""

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from wedgewatch.collectors.jobs import host_news, run_folder
from wedgewatch.collectors.jobs.run_folder import LiveJob
from wedgewatch.collectors.specimens import specimen as specimens
from wedgewatch.evidence.text import first_few, printable
from wedgewatch.recorder import layout
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import background, policy, wording
from wedgewatch.watchdog.agent import claim
from wedgewatch.watchdog.background import Task
from wedgewatch.watchdog.judge import OPS_IN_A_LOOK, Look, duration
from wedgewatch.watchdog.specimens import capture, core_dumps
from wedgewatch.watchdog.stopping.process_tree import Identity, ProcessTree
from wedgewatch.watchdog.stopping.rules import Decision, find_again

EXIT_CODE = 75  # EX_TEMPFAIL
AT_STOP = "at-stop"  # within the alarm's specimen: the evidence on which the job was stopped
SECONDS_TO_DIE = 5.0
DISK_DEADLINE = 10.0
OTHER_HOSTS_DEADLINE = 10.0
_POLL = 0.1
_MOST_PIDS = 16


def is_stopping(job: LiveJob) -> bool:
    """It stays true once the stop is over, unless a launcher that was spared has started new ranks."""
    return 0 < max(ring.time_of(layout.STOPPING_AT) for ring in job.rings) >= ranks_started_at(job)


def ranks_started_at(job: LiveJob) -> float:
    """When the latest of its ranks started."""
    ranks = list(filter(run_folder.is_essential, job.rings)) or job.rings[:1]
    return max(ring.status.started_at for ring in ranks)


class Ending(NamedTuple):
    killed: list[int]  # the pids that needed SIGKILL
    left: list[int]  # and those that outlived it


def end_job(job: LiveJob, kill_after: float, ranks_only: bool = False) -> Ending:
    """The signals alone. It imports nothing and starts nothing, so root may call it as the job's user."""
    tree = ProcessTree(job, ranks_only)
    living = tree.living()
    claim.mark(tree.rings, layout.STOPPING_AT, time.monotonic_ns())  # so that the deaths are no news
    _await_other_hosts(job)
    killed, left = _end(tree, living, kill_after)
    return Ending([each.pid for each in killed], [each.pid for each in left])


def carry_out(
    job: LiveJob,
    decision: Decision,
    settings: Settings,
    specimen: Path | None = None,
    say: Callable[[str], object] = background.tell,
    end: Callable[[LiveJob, float, bool], Ending] = end_job,
    dump_within: float = core_dumps.LIMIT,
) -> bool:
    """Whether the job is stopped, or in a dry run would be. `specimen` is the alarm's, if it has one."""
    if not decision.stop:
        raise ValueError(f"job {job.name} is not to be stopped: {decision.reason}")
    # A disk that is full or hung may be the very cause of the wedge. The rings then keep the evidence.
    folder = Task(lambda: _keep_evidence(decision, settings, specimen)).wait(DISK_DEADLINE)
    decision.verdict.specimen = str(folder) if folder else None
    told: list[str] = []

    def report(*lines: str) -> None:
        for line in map(printable, lines):
            told.append(f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {line}\n")
            say(line)
        if folder is not None:
            path, text = folder / capture.STOP_LOG, "".join(told).encode()
            Task(lambda: specimens.write_text(path, text)).wait(DISK_DEADLINE)

    if not settings.dry_run and (dumps := _await_core_dumps(job, decision, folder, dump_within)):
        report(*dumps)
        if not Look(find_again(job).look(OPS_IN_A_LOOK)).verdict.alarm:
            report(f"job {job.name} is not stopped: its alarm ended while its GPUs were dumped.")
            return False
    job = find_again(job)
    ranks_only = "ranks" in (settings.stop_scope, policy.settings_of(job).stop_scope)
    tree = ProcessTree(job, ranks_only)
    pids = [identity.pid for identity in tree.living()] + [os.getpid()] * tree.includes_this_process
    if not pids:
        report(f"job {job.name} is not stopped: none of its processes may be signalled from here.")
        return False
    lead, send = ("dry run: would stop", "would send") if settings.dry_run else ("STOPPING", "sending")
    report(
        f"{lead} job {job.name}, as {decision.reason}: {wording.headline(decision.verdict)}",
        *(f"  {line}" for line in wording.both_sides(decision.verdict)),
        f"  specimen: {folder}"
        if folder
        else f"  no specimen could be written; see the rings in {job.folder}",
        f"  {send} SIGTERM to {_pids(pids)}, and SIGKILL to any left after {duration(settings.kill_after)}",
    )
    if settings.dry_run:
        return True
    killed, left = end(job, settings.kill_after, ranks_only)
    if left:
        report(
            f"job {job.name} is not fully stopped: SIGKILL did not end {_pids(left)}. A process may be"
            " stuck in the kernel or a driver, or be the first of its container."
        )
    else:
        spared = ", and left its launcher to start new ranks" * ranks_only
        forced = f"; {_pids(killed)} needed SIGKILL" if killed else ""
        report(f"stopped job {job.name}{spared}{forced}.")
    if tree.includes_this_process:  # an agent on a thread
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(settings.kill_after)
        os.kill(os.getpid(), signal.SIGKILL)
    return not left


def leave_to_probe(job: LiveJob, decision: Decision, settings: Settings, specimen: Path | None) -> bool:
    """Keeps the evidence as a stop does, for a supervisor that ends the job once /live fails."""
    folder = Task(lambda: _keep_evidence(decision, settings, specimen)).wait(DISK_DEADLINE)
    where = f"Specimen: {folder}" if folder else "No specimen could be written."
    for line in _await_core_dumps(job, decision, folder, core_dumps.LIMIT):
        background.tell(line)
    background.tell(f"/live now fails for job {job.name}, as {decision.reason}. {where}")
    return False


def _await_core_dumps(job: LiveJob, decision: Decision, folder: Path | None, within: float) -> list[str]:
    """A signal would cut a dump short. Returns a line on each."""
    if folder is None:
        return []
    rings = [ring.path for ring in job.rings]
    taking = Task(lambda: capture.add_core_dumps(folder, rings, decision.verdict, within))
    return list(map(core_dumps.describe, taking.wait(within + 2 * core_dumps.SETTLES_IN) or []))


def _keep_evidence(decision: Decision, settings: Settings, specimen: Path | None) -> Path:
    assert decision.evidence is not None
    if specimen is not None and decision.verdict.specimen == str(specimen):
        return specimen  # the job was judged on it
    if specimen is not None and specimen.is_dir():
        (specimen / AT_STOP).mkdir(mode=0o700, exist_ok=True)
        capture.write_whole(specimen / AT_STOP, decision.evidence)
        return specimen
    folder = capture.begin(decision.evidence, settings.specimen_dir)
    capture.write_whole(folder, decision.evidence)
    capture.make_room(folder, settings)
    return folder


def _await_other_hosts(job: LiveJob) -> None:
    """The store may end with this host's processes, so the others must hear of the stop first."""
    deadline = time.monotonic() + OTHER_HOSTS_DEADLINE
    while (found := host_news.read(job.anchor.path)) and time.monotonic() < deadline:
        header, news = found
        if not (header.current and news.holdouts):
            break
        time.sleep(_POLL)


def _end(
    tree: ProcessTree, living: list[Identity], kill_after: float
) -> tuple[list[Identity], list[Identity]]:
    """Those that needed SIGKILL, and those that outlived it."""
    for number in (signal.SIGTERM, signal.SIGCONT):  # a stopped process takes no SIGTERM until it runs
        for identity in living:
            tree.send(identity, number)
    deadline = time.monotonic() + kill_after
    while (living := tree.living()) and time.monotonic() < deadline:
        time.sleep(_POLL)
    killed: set[Identity] = set()
    deadline = time.monotonic() + SECONDS_TO_DIE
    while living and time.monotonic() < deadline:
        # All are frozen before any is killed, or a child born in between would lose its parent unseen.
        frozen: set[Identity] = set()
        while (fresh := set(living) - frozen) and time.monotonic() < deadline:
            for identity in fresh:
                tree.send(identity, signal.SIGSTOP)
            frozen |= fresh
            living = tree.living()
        for identity in frozen.union(living):
            tree.send(identity, signal.SIGKILL)
        killed |= frozen
        time.sleep(_POLL)
        living = tree.living()
    return sorted(killed), living


def _pids(pids: list[int]) -> str:
    return f"pid{'s' if len(pids) > 1 else ''} {first_few(pids, _MOST_PIDS)}"
