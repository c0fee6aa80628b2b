"""A helper's view of one alarm episode, from its start to its end."""

from dataclasses import dataclass
from pathlib import Path

from wedgewatch.analyzers.job import Job
from wedgewatch.collectors.run_folder import LiveJob, RunFolder
from wedgewatch.watchdog.episodes import Episode


@dataclass
class Case:
    """What a watcher hands to a helper."""

    episode_file: Path
    started: float


class Follower:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._folder = RunFolder(case.episode_file.parent)

    def job(self) -> LiveJob | None:
        """None once its rings have been removed."""
        stem = self._case.episode_file.stem
        return next((job for job in self._folder.jobs() if any(r.path.stem == stem for r in job.rings)), None)

    def episode(self, job: LiveJob) -> Episode | None:
        """None once it has been cleared, even if the next has begun."""
        episode = Episode.of(job)
        return episode if episode and episode.record.started == self._case.started else None


def has_ended(job: LiveJob) -> bool:
    """A launcher may outlive all that did the work."""
    view = Job(job.look_here(tail=1, agreements=0))
    return all(member.gone for member in view.working or view.members)
