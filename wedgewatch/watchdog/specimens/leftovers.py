"""The rings of processes that have ended. They lie in the job's own shared memory, so only a few may stay."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from wedgewatch import debug
from wedgewatch.collectors.jobs import run_folder
from wedgewatch.collectors.jobs.run_folder import LiveJob, RunFolder
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.evidence.base import InputError
from wedgewatch.recorder import layout
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import judge, state_file
from wedgewatch.watchdog.agent import contact
from wedgewatch.watchdog.judge import Look
from wedgewatch.watchdog.specimens import capture
from wedgewatch.watchdog.state_file import JobState

# Both sizes together stay below `recorder.state.LEFTOVERS_BUDGET`, so that a new ring rarely has to wait.
KEEP_JOBS, KEEP_JOB_BYTES = 3, 8 << 20
KEEP_HELPERS, KEEP_HELPER_BYTES = 16, 2 << 20  # of a job that goes on
KEEP_HELPERS_FOR = 60.0  # seconds beyond stall_after; their last progress still counts until then
ORPHANED_AFTER = 60.0  # seconds, for a file that lies beside no ring


def remove_if_spent(job: LiveJob, state: JobState) -> bool:
    """For a job that has ended. Its rings stay if they may hold a wedge that nobody has captured."""
    if state.open or state.ended_in:
        spent = state.is_captured
    else:
        here = Look(job.look_here(judge.OPS_IN_A_LOOK, 0))
        spent = not (here.work_is_left or Look(job.look(judge.OPS_IN_A_LOOK, 0)).verdict.alarm)
    if spent:
        job.remove()
    return spent


def keep_evidence_only(job: LiveJob) -> None:
    for ring in job.rings:
        for pattern in (contact.RECEIVERS_SUFFIX, f"{contact.MAIL_SUFFIX}*", state_file.SPARE_SUFFIX):
            for path in job.folder.glob(ring.path.stem + pattern):
                path.unlink(missing_ok=True)


def drop_helpers(job: LiveJob, keep: str) -> None:
    """Removes all but the latest rings of a live job's ended workers. The ring with the stem `keep` stays."""
    ended = [
        ring
        for ring in job.rings[1:]
        if ring.path.stem != keep and not run_folder.is_essential(ring) and run_folder.is_gone(ring)
    ]
    ended.sort(key=lambda ring: (_last_progress(ring), ring.time_of(layout.HEARTBEAT)), reverse=True)
    room = KEEP_HELPER_BYTES
    for number, ring in enumerate(ended):
        room -= ring.size
        age = time.monotonic() - ring.time_of(layout.HEARTBEAT)
        if (
            number >= KEEP_HELPERS
            or (number and room < 0)
            or age > ring.status.thresholds.stall_after + KEEP_HELPERS_FOR
        ):
            run_folder.remove_ring(ring)


def _last_progress(ring: RingFile) -> int:
    return max(ring.words[layout.FEEDS_AT + layout.PROGRESS_AT : layout.LANES_AT : layout.FEED_WORDS])


def sweep_folder(settings: Settings, at_any_cost: bool = False) -> list[str]:
    """Brings this user's leftovers in the run folder within their bounds. Returns what failed.

    `at_any_cost` is for a process that needs the room now: it waits for no agent, and for no disk.
    """
    jobs = [job for job in RunFolder(settings.run_dir).jobs() if job.owner == os.geteuid()]
    for job in jobs:
        if at_any_cost and not job.is_gone:
            drop_helpers(job, keep=state_file.find(job).stem)
    _remove_debris(settings.run_dir)
    in_use = {
        contact.receivers_of_run(job.folder, ring.status.launcher) for job in jobs for ring in job.rings
    }
    for path in set(settings.run_dir.glob(f"run-*{contact.RECEIVERS_SUFFIX}")) - in_use:  # of a killed `run`
        with debug.suppress(OSError):
            if time.time() - path.lstat().st_mtime > ORPHANED_AFTER:
                path.unlink()
    ended = [job for job in jobs if job.is_gone and (at_any_cost or not contact.has_agent(job.rings[0].path))]
    return sweep(ended, settings, at_any_cost)


def sweep(ended: Sequence[LiveJob], settings: Settings, at_any_cost: bool = False) -> list[str]:
    """Turns all but the latest few into specimens. Returns what failed."""
    problems, states = [], {id(job): state_file.read(state_file.find(job)) for job in ended}
    # The job's next run finishes what a killed agent had yet to tell.
    untold = [job for job in ended if states[id(job)].open or states[id(job)].to_send]
    left = [job for job in ended if job in untold or not remove_if_spent(job, states[id(job)])]
    for job in _beyond_the_bound(left):
        try:
            evidence = job.look()
            if evidence.processes and not states[id(job)].is_captured:  # or another sweep has been quicker
                evidence.missing.append("stacks, profiles and GPU samples: the job had ended")
                # Named after its ring, so that two sweeps at once make one specimen.
                folder = capture.begin(evidence, settings.specimen_dir, job.rings[0].path.stem[-8:])
                capture.finish(folder)
                capture.make_room(folder, settings)
        except (OSError, InputError) as error:
            fate = "are removed to make room" if at_any_cost else "stay"
            problems.append(f"the rings of the ended job {job.name} {fate}, as their capture failed: {error}")
            if not at_any_cost:
                continue
        job.remove()
    return problems


def _beyond_the_bound(jobs: Sequence[LiveJob]) -> list[LiveJob]:
    """The oldest first."""
    jobs = sorted(jobs, key=lambda job: max(ring.time_of(layout.HEARTBEAT) for ring in job.rings))
    room = KEEP_JOB_BYTES
    for _ in range(min(KEEP_JOBS, len(jobs))):
        room -= sum(ring.size for ring in jobs[-1].rings)
        if room < 0:
            break
        jobs.pop()
    return jobs


def _remove_debris(folder: Path) -> None:
    """What a process left that was killed while it made its ring, or whose ring was cut short or removed."""
    for path in folder.glob(f"[0-9]*-{'[0-9a-f]' * 8}.*"):
        with debug.suppress(OSError):
            info, ring = path.lstat(), path.with_suffix(layout.SUFFIX)
            if info.st_uid != os.geteuid():
                continue
            age = time.time() - info.st_mtime
            is_cut_short = path == ring and info.st_size < layout.file_size(0)
            if is_cut_short or (path.suffix == layout.DRAFT_SUFFIX and age > 1):
                with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                    if not layout.is_locked(file.fileno()):
                        path.unlink()
            elif age > ORPHANED_AFTER and not ring.exists():
                path.unlink()
