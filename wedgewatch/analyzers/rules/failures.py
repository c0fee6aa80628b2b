"""Ops that failed, and which of the processes that are gone could have caused that."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import HEARTBEAT_PERIOD, Moment, surely_before
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence.history import Op

FAILURE_KILLS_WITHIN = 10.0  # seconds


@dataclass(eq=False)
class Failure:
    process: ProcessView
    op: Op
    at: Moment
    peers: list[ProcessView]  # any of which could have caused it; the members of a group share one list


def failures_of(waits: Waits, processes: Iterable[ProcessView]) -> list[Failure]:
    return [_failure(waits, process, process.failure) for process in processes if process.failure]


def _failure(waits: Waits, process: ProcessView, op: Op) -> Failure:
    view = waits.job.view(process, op.group)
    if op.kind == "waiting":
        peers = waits.host_peers.of(process, op).absent
    elif op.kind != "collective" and op.peer is not None:
        peers = waits.job.find(process, op.peer)
    else:
        peers = view.members if view else []
    return Failure(process, op, process.moment(op.ended or 0.0), peers)


def ended_soon_after_failing(process: ProcessView) -> bool:
    op = process.failure
    return op is not None and process.last_sign - (op.ended or 0.0) < FAILURE_KILLS_WITHIN


def against(failures: list[Failure], processes: set[ProcessView]) -> list[Failure]:
    """Those that have one of `processes` among their peers."""
    hit = {
        key for key, first in _one_for_each_list(failures).items() if not processes.isdisjoint(first.peers)
    }
    return [failure for failure in failures if id(failure.peers) in hit]


def caused_by(failures: list[Failure], suspects: Container[ProcessView]) -> list[Failure]:
    """Those that came late enough for a suspect among their peers to be the cause."""
    earliest = {
        key: _earliest_effects(_suspected(first, suspects), first.op)
        for key, first in _one_for_each_list(failures).items()
    }
    return [failure for failure in failures if _may_follow(failure.at, earliest[id(failure.peers)])]


def blamed(job: Job, failures: list[Failure], suspects: Container[ProcessView]) -> set[ProcessView]:
    """For each failure, the likeliest of the suspects that had gone by then."""
    in_one_op: dict[tuple[int, int | None], list[Failure]] = {}
    for failure in failures:
        view = job.view(failure.process, failure.op.group) if failure.op.kind == "collective" else None
        seq = failure.op.seq + view.shift(failure.process) if view else None
        in_one_op.setdefault((id(failure.peers), seq), []).append(failure)
    # A failed send or receive names its peer, whose death also explains a failure of its group.
    named = {
        peer
        for failure in failures
        if failure.op.kind in ("send", "recv") and len(failure.peers) == 1
        for peer in _suspected(failure, suspects)
    }
    found: set[ProcessView] = set()
    for (_, seq), alike in in_one_op.items():
        first, unexplained = alike[0], [failure.at for failure in alike]
        suspected = _suspected(first, suspects)
        for peers in (list(named.intersection(suspected)), *_by_likelihood(job, first, seq, suspected)):
            last = min(unexplained, default=None)
            found.update(
                peer for peer in peers if last and _may_follow(last, _earliest_effects([peer], first.op))
            )
            effects = _earliest_effects(peers, first.op)
            unexplained = [moment for moment in unexplained if not _may_follow(moment, effects)]
    return found


def _by_likelihood(
    job: Job, failure: Failure, seq: int | None, peers: list[ProcessView]
) -> list[list[ProcessView]]:
    view = job.view(failure.process, failure.op.group)
    if view is None or seq is None:
        return [peers]
    raised = [peer for peer in peers if peer.recording.exit == "failed"]
    return [raised, [peer for peer in peers if view.entered(peer) < seq], peers]


def _one_for_each_list(failures: list[Failure]) -> dict[int, Failure]:
    """One failure for each list of peers, so that a group that fails as a whole is gone through once."""
    return {id(failure.peers): failure for failure in failures}


def _suspected(failure: Failure, suspects: Container[ProcessView]) -> list[ProcessView]:
    # A group's list stands for all its failures. A suspect in it outlived its own, so that is out of reach.
    itself = failure.process if failure.op.kind == "waiting" else None
    return [peer for peer in failure.peers if peer in suspects and peer is not itself]


def _earliest_effects(peers: Iterable[ProcessView], op: Op) -> list[Moment]:
    """From when on the going of one of them can have made the op fail: one moment for each host."""

    def lingers(peer: ProcessView) -> float:
        """A process that exits by itself may close its groups well before it is gone."""
        was_leaving = peer.recording.exit or peer.recording.left
        return FAILURE_KILLS_WITHIN if was_leaving and op.group else HEARTBEAT_PERIOD

    moments = sorted(peer.last_moment.later_by(-lingers(peer)) for peer in peers)
    return list({moment.host: moment for moment in moments}.values())


def _may_follow(failure: Moment, effects: list[Moment]) -> bool:
    return any(not surely_before(failure, effect) for effect in effects)
