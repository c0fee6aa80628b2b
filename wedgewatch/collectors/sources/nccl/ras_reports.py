"""One answer of NCCL's RAS. Processes are named by provisional id, and ranks are a communicator's own."""

from dataclasses import dataclass, field


@dataclass
class Communicator:
    size: int
    processes: dict[int, str] = field(default_factory=dict)  # the text form names only outliers
    counts: dict[str, dict[int, int]] = field(default_factory=dict)  # launches, by operation and rank
    tallies: dict[str, dict[int, int]] = field(default_factory=dict)  # ranks, by operation and launches
    missing: list[int] = field(default_factory=list)


@dataclass
class Report:
    taken: str = ""
    size: int = 0  # of the job
    communicators: dict[str, Communicator] = field(default_factory=dict)
    # The processes that didn't answer; True if RAS takes one for dead.
    silent: dict[str, bool] = field(default_factory=dict)
