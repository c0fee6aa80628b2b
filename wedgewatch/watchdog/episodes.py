"""An alarm episode, shared by all the watchers of a job through one small file beside its rings."""

import contextlib
import os
import time
from pathlib import Path

import msgspec

from wedgewatch.collectors import specimen
from wedgewatch.collectors.run_folder import LiveJob
from wedgewatch.evidence.verdict import Verdict

SUFFIX = ".alarm"


class Record(msgspec.Struct):
    started: float  # on the monotonic clock; it also tells one episode from the next
    verdict: Verdict | None = None  # None until the watcher that opened it has taken the specimen
    over: bool = False  # the job ended with the alarm up


class Episode:
    def __init__(self, path: Path, record: Record) -> None:
        self.path = path
        self.record = record

    @property
    def lasted(self) -> float:
        return time.monotonic() - self.record.started

    @classmethod
    def of(cls, job: LiveJob) -> "Episode | None":
        """Under any ring's name, since a job's oldest ring changes when ranks meet."""
        stems = {ring.path.stem for ring in job.rings}
        for name in sorted(os.listdir(job.folder)):
            if name.endswith(SUFFIX) and name.removesuffix(SUFFIX) in stems:
                with contextlib.suppress(OSError, msgspec.DecodeError):
                    path = job.folder / name
                    return cls(path, msgspec.json.decode(path.read_bytes(), type=Record))
        return None

    @classmethod
    def claim(cls, job: LiveJob) -> "Episode | None":
        """Of all the watchers that try at once, exactly one succeeds."""
        episode = cls(job.rings[0].path.with_suffix(SUFFIX), Record(time.monotonic()))
        draft = episode.path.with_suffix(f".claim-{os.urandom(4).hex()}")
        try:
            specimen.write_text(draft, msgspec.json.encode(episode.record))
            os.link(draft, episode.path)
        except FileExistsError:
            return None
        finally:
            draft.unlink(missing_ok=True)
        return episode

    def save(self) -> None:
        specimen.write_text(self.path, msgspec.json.encode(self.record))

    def close(self) -> bool:
        """True for the one watcher that gets to say so."""
        try:
            self.path.unlink()
        except FileNotFoundError:
            return False
        return True
