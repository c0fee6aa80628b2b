"""The rings in a run folder, sorted into jobs."""

import contextlib
import math
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from wedgewatch.collectors import host_news, processes
from wedgewatch.collectors.ring import RingFile
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.process import Evidence
from wedgewatch.recorder import layout


def is_gone(ring: RingFile) -> bool:
    return processes.status_of_ring(ring.status).state == "gone"


def is_member(ring: RingFile) -> bool:
    """A rank or a process that an adapter has declared: one that the job can't do without."""
    status = ring.status
    return status.rank is not None or status.expected_rank is not None or bool(status.role)


@dataclass
class LiveJob:
    rings: list[RingFile]  # oldest first

    @property
    def folder(self) -> Path:
        return self.rings[0].path.parent

    @property
    def name(self) -> str:
        return job_name(self.rings)

    @property
    def anchor(self) -> RingFile:
        """The news of other hosts lies beside it. A launcher's ring would outlive a restart."""
        return next(filter(is_member, self.rings), self.rings[0])

    @property
    def has_reporter(self) -> bool:
        header = host_news.header(self.anchor.path)
        return header is not None and header.current

    def look(self, tail: int | None = None, agreements: int | None = None) -> Evidence:
        """The whole job: this host now, and the others as they were last heard."""
        evidence = self.look_here(tail, agreements)
        if evidence.processes:
            host_news.add_to(evidence, self.anchor.path)
        return evidence

    def look_here(self, tail: int | None = None, agreements: int | None = None) -> Evidence:
        """The rings and the process states, now."""
        evidence = Evidence(job=self.name)
        for ring in self.rings:
            # The state comes first: a process that is gone by then has written all that it will.
            status = processes.status_of_ring(ring.status)
            try:
                process = ring.read(tail, agreements)
            except InputError as error:
                evidence.missing.append(f"ring: {error}")
                continue
            process.status = status
            evidence.processes.append(process)
        # Reading takes time, and the order of deaths shows only in ages that count from one moment.
        last_read = max(ring.read_at for ring in self.rings)
        for process in filter(host_news.is_gone, evidence.processes):
            if process.recording:
                process.recording.seen_at = last_read
        return evidence

    def remove(self) -> None:
        for ring in self.rings:
            remove_ring(ring)


def has_ended(job: LiveJob) -> bool:
    """On this host. A launcher may outlive the ranks."""
    return all(map(is_gone, [ring for ring in job.rings if is_member(ring)] or job.rings))


def job_name(rings: list[RingFile]) -> str:
    given = [ring.status.job for ring in rings if not ring.status.job.startswith(layout.GENERATED_JOB_PREFIX)]
    generated = {ring.status.job for ring in rings}
    worlds = [ring.status.world for ring in rings if ring.status.world] if len(generated) > 1 else []
    return (given or worlds or [rings[0].status.job])[0]


def remove_ring(ring: RingFile) -> None:
    """With the small files that share its stem."""
    for path in ring.path.parent.glob(f"{ring.path.stem}.*"):
        with contextlib.suppress(OSError):
            path.unlink()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.problems: list[str] = []  # rings that could not be read
        self._rings: dict[str, RingFile] = {}

    def jobs(self) -> list[LiveJob]:
        try:
            names = [name for name in os.listdir(self.path) if name.endswith(layout.SUFFIX)]
        except FileNotFoundError:
            names = []
        known, self._rings, self.problems = self._rings, {}, []
        for name in names:
            try:
                if name in known:
                    known[name].refresh()
                self._rings[name] = known.get(name) or RingFile(self.path / name)
            except InputError as error:
                self.problems.append(str(error))
        rings = list(self._rings.values())
        return [LiveJob(job) for job in sort_into_jobs(rings, {ring for ring in rings if is_gone(ring)})]


def sort_into_jobs(rings: list[RingFile], ended: set[RingFile]) -> list[list[RingFile]]:
    """Processes are one job if they share its id or a rendezvous, and lived at the same time."""
    rings = sorted(rings, key=lambda ring: (ring.status.started_at, ring.status.pid, ring.path.name))
    alive_until = {ring: _last_sign(ring) + layout.TICK if ring in ended else math.inf for ring in rings}
    jobs = []
    for job in _linked(rings, alive_until):
        replaced = _before_restart([ring for ring in job if is_member(ring)], alive_until)
        jobs.append([ring for ring in job if ring not in replaced])
        if replaced:
            jobs.extend(sort_into_jobs(list(replaced), ended))
    return jobs


def _last_sign(ring: RingFile) -> float:
    return max(ring.time_of(layout.HEARTBEAT), ring.time_of(layout.EXIT_AT))


def _linked(rings: list[RingFile], alive_until: dict[RingFile, float]) -> list[list[RingFile]]:
    job_of = {ring: [ring] for ring in rings}
    longest_lived: dict[tuple[str, ...], RingFile] = {}
    for ring in rings:
        status = ring.status
        for key in (("job", status.job, status.boot_id), ("world", status.world, status.boot_id)):
            earlier = longest_lived.get(key) if key[1] else None
            if earlier and status.started_at <= alive_until[earlier] and job_of[earlier] is not job_of[ring]:
                job_of[earlier].extend(job_of[ring])
                job_of.update(dict.fromkeys(job_of[ring], job_of[earlier]))
            if earlier is None or alive_until[ring] > alive_until[earlier]:
                longest_lived[key] = ring
    jobs: dict[int, list[RingFile]] = defaultdict(list)
    for ring in rings:
        jobs[id(job_of[ring])].append(ring)
    return list(jobs.values())


def _before_restart(members: list[RingFile], alive_until: dict[RingFile, float]) -> set[RingFile]:
    """A launcher or a front end outlives a restart, and must not join the old ranks to the new ones."""
    replaced: set[RingFile] = set()
    holders: dict[tuple[object, ...], RingFile] = {}
    for ring in members:
        status = ring.status
        rank = status.expected_rank if status.rank is None else status.rank
        place = (status.replica, rank, status.role, status.name if rank is None else "")
        earlier = holders.get(place)
        if earlier and alive_until[earlier] - layout.TICK < status.started_at:
            # Its whole world goes with it, so that a new rank never waits on an old one.
            replaced.add(earlier)
            replaced.update(
                old
                for old in members
                if old.status.world == earlier.status.world
                and alive_until[old] - layout.TICK < status.started_at
            )
        holders[place] = ring
    return replaced
