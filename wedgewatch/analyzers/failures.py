"""Ops that failed, and which of the processes that are gone could have caused that."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass

from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import HEARTBEAT_PERIOD, Member
from wedgewatch.analyzers.strands import Strands
from wedgewatch.evidence.history import Op

FAILURE_KILLS_WITHIN = 10.0


@dataclass(eq=False)
class Failure:
    member: Member
    op: Op
    ago: float
    peers: list[Member]  # any of which could have caused it; the members of a group share one list


def failure_of(strands: Strands, member: Member) -> Failure | None:
    if (op := member.failure) is None:
        return None
    view = strands.job.view(member, op.group)
    if op.kind == "waiting":
        peers = strands.needs.of(member, op).absent
    elif op.kind != "collective" and op.peer is not None:
        peers = strands.job.find(member, op.peer)
    else:
        peers = view.members if view else []
    return Failure(member, op, member.ago(op.ended or 0.0), peers)


def ended_soon_after_failing(member: Member) -> bool:
    return (
        member.failure is not None and member.last_sign - (member.failure.ended or 0.0) < FAILURE_KILLS_WITHIN
    )


def against(failures: list[Failure], members: set[Member]) -> list[Failure]:
    """Those that have one of `members` among their peers."""
    hit = {key for key, first in _one_for_each_list(failures).items() if not members.isdisjoint(first.peers)}
    return [failure for failure in failures if id(failure.peers) in hit]


def caused_by(failures: list[Failure], suspects: Container[Member]) -> list[Failure]:
    """Those that came late enough for a suspect among their peers to be the cause."""
    reach = {
        key: _reach(_suspected(first, suspects), first.op)
        for key, first in _one_for_each_list(failures).items()
    }
    return [failure for failure in failures if failure.ago < reach[id(failure.peers)]]


def blamed(job: Job, failures: list[Failure], suspects: Container[Member]) -> set[Member]:
    """Each failure blames the likeliest of the suspects that had gone by then."""
    in_one_op: dict[tuple[int, int | None], list[Failure]] = {}
    for failure in failures:
        view = job.view(failure.member, failure.op.group) if failure.op.kind == "collective" else None
        seq = failure.op.seq + view.shift(failure.member) if view else None
        in_one_op.setdefault((id(failure.peers), seq), []).append(failure)
    # A failed send or receive names its peer, whose death also explains a failure of its group.
    named = {
        peer
        for failure in failures
        if failure.op.kind in ("send", "recv") and len(failure.peers) == 1
        for peer in _suspected(failure, suspects)
    }
    found: set[Member] = set()
    for (_, seq), alike in in_one_op.items():
        first, unexplained = alike[0], [failure.ago for failure in alike]
        suspected = _suspected(first, suspects)
        for peers in (list(named.intersection(suspected)), *_by_likelihood(job, first, seq, suspected)):
            latest, reach = min(unexplained, default=math.inf), _reach(peers, first.op)
            found.update(peer for peer in peers if latest < _reach([peer], first.op))
            unexplained = [ago for ago in unexplained if ago >= reach]
    return found


def _by_likelihood(job: Job, failure: Failure, seq: int | None, peers: list[Member]) -> list[list[Member]]:
    view = job.view(failure.member, failure.op.group)
    if view is None or seq is None:
        return [peers]
    raised = [peer for peer in peers if peer.recording.exit == "failed"]
    return [raised, [peer for peer in peers if view.entered(peer) < seq], peers]


def _one_for_each_list(failures: list[Failure]) -> dict[int, Failure]:
    """A whole group can fail at once, and its members must be gone through only once."""
    return {id(failure.peers): failure for failure in failures}


def _suspected(failure: Failure, suspects: Container[Member]) -> list[Member]:
    # A group's list stands for all its failures. A suspect in it outlived its own, so that is out of reach.
    itself = failure.member if failure.op.kind == "waiting" else None
    return [peer for peer in failure.peers if peer in suspects and peer is not itself]


def _reach(peers: Iterable[Member], op: Op) -> float:
    """How long ago a failure may lie for one of them to be its cause."""

    def lingers(peer: Member) -> float:
        """A process that exits by itself may close its groups well before it is gone."""
        return FAILURE_KILLS_WITHIN if peer.recording.exit and op.group else HEARTBEAT_PERIOD

    return max((peer.age(peer.last_sign) + peer.slack + lingers(peer) for peer in peers), default=-math.inf)
