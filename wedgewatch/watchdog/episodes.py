"""An alarm episode, shared by all the watchers of a job through one small file beside its rings."""

import contextlib
import functools
import os
import time
from pathlib import Path
from typing import Annotated

import msgspec

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.collectors import processes, side_files, specimen
from wedgewatch.collectors.run_folder import LiveJob
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder import layout, spare

SUFFIX = ".alarm"


class Record(msgspec.Struct):
    started: float  # on the monotonic clock; it also tells one episode from the next
    verdict: Verdict | None = None  # None until the watcher that opened it has taken the specimen
    over: bool = False  # the job ended with the alarm up
    token: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{0,8}$")] = ""  # ends the name of its specimen
    claimed_by: tuple[int, int, int] | None = None  # a watcher's pid namespace, pid and start
    revised: bool = False  # the wedge has changed since the specimen


def specimen_of(verdict: Verdict | None) -> Path | None:
    """None if it has been pruned, or if root's `check` took it where this user can't reach."""
    return (
        Path(verdict.specimen)
        if verdict and verdict.specimen and os.access(verdict.specimen, os.W_OK)
        else None
    )


def _this_process() -> tuple[int, int, int]:
    start_ticks = int(layout.stat_fields(os.getpid())[layout.STAT_START_TICKS])
    return layout.PidSpace.here().namespace, os.getpid(), start_ticks


def settle(verdict: Verdict) -> Verdict | None:
    """The verdict on an alarm's specimen, once that is complete."""
    with contextlib.suppress(InputError):
        if verdict.specimen and os.path.exists(Path(verdict.specimen, specimen.INSTRUMENTS)):
            return _verdict_on(verdict.specimen)
    return None


@functools.lru_cache(maxsize=4)
def _verdict_on(folder: str) -> Verdict:
    verdict = analyze(specimen.read(Path(folder)))
    verdict.specimen = folder
    return verdict


class Episode:
    def __init__(self, path: Path, record: Record, owner: int) -> None:
        self.path = path
        self.record = record
        self.owner = owner  # of the job's rings

    @property
    def lasted(self) -> float:
        return time.monotonic() - self.record.started

    @classmethod
    def of(cls, job: LiveJob) -> "Episode | None":
        """Under any ring's name, since a job's oldest ring changes when ranks meet."""
        stems = {ring.path.stem for ring in job.rings}
        for name in sorted(os.listdir(job.folder)):
            if name.endswith(SUFFIX) and name.removesuffix(SUFFIX) in stems:
                with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeError, RecursionError):
                    path = job.folder / name
                    record = msgspec.json.decode(side_files.read(path), type=Record)
                    return cls(path, record, job.rings[0].owner)
        return None

    @classmethod
    def claim(cls, job: LiveJob) -> "Episode | None":
        """Of all the watchers that try at once, exactly one succeeds."""
        record = Record(time.monotonic(), token=os.urandom(4).hex(), claimed_by=_this_process())
        episode = cls(job.rings[0].path.with_suffix(SUFFIX), record, job.rings[0].owner)
        for ring in job.rings:
            with contextlib.suppress(OSError):
                spare.release(ring.path)
        try:
            side_files.write(episode.path, msgspec.json.encode(episode.record), episode.owner, replace=False)
        except FileExistsError:
            return None
        return episode

    def take_over(self) -> bool:
        """True for one watcher, if the one that claimed the episode has died before it could report."""
        if self.record.claimed_by is None:
            return False
        namespace, pid, start_ticks = self.record.claimed_by
        if namespace != _this_process()[0] or processes.status_of(pid, start_ticks).state != "gone":
            return False
        try:
            side_files.write(self.duty(f"after-{pid}"), b"", self.owner, replace=False)
        except FileExistsError:
            return False
        latest = msgspec.json.decode(side_files.read(self.path), type=Record)
        if latest != self.record:  # it did report, in its last moment
            return False
        self.record.claimed_by = _this_process()
        self.save()
        return True

    def save(self) -> None:
        side_files.write(self.path, msgspec.json.encode(self.record), self.owner)

    def settled(self) -> Verdict | None:
        """The verdict with the slow evidence in, while it holds. Only for a job of this user's."""
        return settle(self.record.verdict) if self.record.verdict and not self.record.revised else None

    def duty(self, name: str) -> Path:
        """The lock file of something that is done once in an episode."""
        return self.path.with_suffix(f".{name}-{self.record.started * 1000:.0f}")

    def close(self) -> bool:
        """True for the one watcher that gets to say so."""
        try:
            self.path.unlink()
        except FileNotFoundError:
            return False
        for path in self.path.parent.glob(self.duty("*").name):
            path.unlink(missing_ok=True)
        return True
