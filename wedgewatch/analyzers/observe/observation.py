"""Actors, and what one piece of evidence says about one of them."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER, Moment
from wedgewatch.analyzers.stacks.frame_table import Activity
from wedgewatch.evidence.history import Op

State = Literal[
    "gone",
    "stopped",
    "frozen",  # its process is alive, and runs no Python
    "waiting",  # for a peer or for its GPU
    "idle",  # it waits for new work
    "parked",  # it is blocked in anything else, such as a lock, a queue or a sleep
    "working",
    "unknown",
]


class Basis(IntEnum):
    """What an observation rests on, the weakest first."""

    SILENCE = 0  # only that a process said nothing, where others did
    GPU_SAMPLE = 1
    STACK = 2
    LOG_LINE = 3
    COUNTER = 4  # torch's own counts and records of ops
    STAMP = 5  # the hooks' stamps, the heartbeat, and the kernel's state that is read with them


class Queue(NamedTuple):
    """The ops that NCCL runs in order: a group's collectives, or the transfers one way with one peer."""

    group: str
    kind: str = "collective"
    peer: int | None = None


KERNELS = Queue("", "kernels")  # all else that a GPU runs


class Actor(NamedTuple):
    """A thread of a process, or a stream of ops on its GPU."""

    process: ProcessView
    thread: int | None = None
    queue: Queue | None = None

    @classmethod
    def host(cls, process: ProcessView) -> "Actor":
        """The thread that does the process's work."""
        return cls(process, process.working_thread)

    @classmethod
    def gpu(cls, process: ProcessView) -> "Actor":
        return cls(process, queue=KERNELS)


@dataclass
class Observation:
    actor: Actor
    state: State
    basis: Basis
    since: Moment | None = None  # None where it isn't known when the state began
    until: Moment | None = None  # when it was last known to hold
    call: Op | None = None  # what it waits in
    site: str = ""
    activity: Activity | None = None
    error: str = ""  # what it raised or logged
    # How a wait may end, or has:
    may_end_unmet: bool = False  # it has a timeout of its own, or the thread only polls
    failed: bool = False
    timed_out: bool = False
    lost_peer: bool = False
    # What repeated looks show, where no time is known:
    looks: int = 0  # how many of the latest found it at one place
    moved: bool = False
    unmoved_for: float = 0.0  # seconds in which frequent looks have all found it in this call

    @property
    def lasted(self) -> float | None:
        return None if self.since is None or self.until is None else max(self.since.ago - self.until.ago, 0.0)

    @property
    def blank(self) -> bool:
        """Nothing shows what the actor does, nor even that it waits for no peer."""
        return self.state == "unknown" and not self.actor.process.shows.every_wait

    @property
    def old(self) -> bool:
        """It is no mere glimpse of a running job, as far as is known."""
        return self.lasted is None or self.lasted >= FROZEN_AFTER
