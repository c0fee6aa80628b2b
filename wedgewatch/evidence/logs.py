"""What logs say, as they say it. The judge decides what it means."""

from typing import Literal

from wedgewatch.evidence.base import Data
from wedgewatch.evidence.stacks import Stack

UNIQUE_ID = "UNIQUE_ID"  # stands for an op in a `LoggedOp`: the wait for the id that sets up a communicator
FLUSHED = "flushed after an earlier error"  # ends the text of a `transport` message that is only an effect

LoggedKind = Literal[
    "exception",
    "exit",  # its launcher saw it fail before any other, and had at least `siblings` ranks to end
    "died",  # an engine has found `rank` dead; the text is the signal that killed it, if it names one
    "timeout",  # of an op, in a line that doesn't show whose it is
    "gloo_timeout",  # of a send or a receive, whose error is among its process's dumps
    "barrier_failed",  # `rank` of a group has `waited` in a monitored barrier for those that are `absent`
    "dump_signal",  # the timeout of `rank` has set off a dump
    "watchdog_stuck",  # torch's heartbeat monitor has found NCCL's watchdog thread stuck
    "gil_held",  # and then could not get the GIL
    "transport",  # NCCL has lost its `link` to `peer`
    "store",  # a wait at the store has failed; `peer` is the store's address, where it could not be reached
    "stall",  # an engine's watchdog has seen no progress
    "delay",  # an engine has waited long, which may be harmless
    "starting",  # start-up is waiting for another process, which may be harmless
    "building",  # it has begun to build a kernel, and not said that it has finished
    "expert_wait",  # DeepEP's barrier timed out on `rank` of a host; the text is one that had not come
    "cancelled",  # the scheduler has ended the job, for the reason in the text
    "repeats_dropped",  # Ray has left out other ranks' copies of a complaint
    "no_answer",  # it didn't answer a request for its stacks
]


class Logged(Data):
    """One message."""

    kind: LoggedKind
    text: str = ""
    process: str = ""  # the id of the process that it is about, where the log shows that
    host: str = ""
    rank: int | None = None
    link: str = ""
    peer: str = ""
    thread: str = ""  # the name of the thread that an exception ended, unless that is the main one
    stack: Stack | None = None
    absent: tuple[int, ...] = ()
    waited: float = 0.0
    siblings: int = 0
    at: float | None = None  # the time in its line, in seconds since 1 January


class PeerOp(Data):
    """The last collective of a member of a group, as another member reports it."""

    local: int
    seq: int  # 0 if it has joined none
    op: str = ""
    finished: bool = False
    numel: int | None = None


class LoggedOp(Data):
    """One rank in one group. It has an op if the rank's wait ended there, and not only gave its counts."""

    process: str
    local: int  # its rank within the group
    group_id: str = ""  # a number that only this rank uses
    guid: str = ""  # the group's name on all ranks, which older versions don't print
    label: str = ""
    seq: int = 0
    op: str = ""  # by torch's name
    name: str = ""  # by the hooks' name
    numel: int | None = None
    uneven: bool = False
    sizes: tuple[int, ...] = ()  # of its input and its output, in elements
    waited: float = 0.0
    site: str = ""
    enqueued: int | None = None
    completed: int | None = None
    pair: tuple[int, ...] = ()  # the two ranks within the group that a communicator is being set up for
    peers: list[PeerOp] = []
    lost_store: bool = False  # the wait ended because the store had gone
    at: float | None = None  # the time in its line, in seconds since 1 January
