"""Whom one op is waiting for, given how far its peers have got."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job import history
from wedgewatch.analyzers.job.groups import GroupView
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.observation import Actor
from wedgewatch.evidence.history import OPPOSITE, TAG_BUCKETS, Op

LARGE_WORLD = 64  # ranks, from which waits for any of them share one `Peers`


@dataclass(eq=False)
class Peers:
    """Those whom an op needs. All who wait in one collective share one, which keeps the graph linear."""

    absent: list[ProcessView] = field(default_factory=list)  # they have not reached it
    any_one: bool = False  # one of them would do
    view: GroupView | None = None
    seq: int = 0
    # Peers that have arrived and not finished. With nobody absent, the op is stuck below Python.
    present: list[ProcessView] = field(default_factory=list)
    known: bool = True  # false where we can't tell whom it waits for
    queued: dict[ProcessView, Actor] = field(default_factory=dict)  # the absent that have it on this stream

    @cached_property
    def counts_lost(self) -> bool:
        return any(peer.recording.counts_lost for peer in self.absent)


class HostPeers:
    """Finds the peers of the calls that block a thread until they are done, as all of gloo's do."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._shared: dict[tuple[GroupView, int], Peers] = {}
        self._on_store: dict[tuple[str, str], Peers] = {}
        self._on_anybody: dict[GroupView, Peers] = {}
        self._senders: dict[GroupView, dict[int | None, list[ProcessView]]] = {}
        self._open: dict[tuple[ProcessView, str, str, int | None, int], Counter[int]] = {}

    def of(self, process: ProcessView, op: Op) -> Peers:
        """The peers of one op. `op.seq` of a collective is in its group's common numbering."""
        job = self._job
        if op.kind == "waiting":
            targets = [found for target in op.on or op.any_of for found in job.find(process, target)]
            return Peers(targets, any_one=not op.on, known=bool(targets))
        if op.kind == "store":
            return self._store(process, op)
        view = job.view(process, op.group)
        if view is None or not view.members:
            return Peers(known=False)
        if op.kind in OPPOSITE:
            return self._any_source(process, op, view) if op.peer is None else self._pair(process, op, view)
        seq = op.seq if op.kind == "collective" else 0
        if (view, seq) not in self._shared:
            self._shared[view, seq] = _collective(view, seq) if seq else _creation(view)
        return self._shared[view, seq]

    def _store(self, process: ProcessView, op: Op) -> Peers:
        """The peers of a wait at the store: any other rank may set the key."""
        if shared := self._on_store.get((process.world, op.name)):
            return shared
        ranks = self._ranks.get(process.world, [])
        if _are_a_crowd(ranks):
            return self._on_store.setdefault((process.world, op.name), Peers(ranks, any_one=True))
        others = [rank for rank in ranks if rank is not process]
        return Peers(others, any_one=True, known=bool(others))

    @cached_property
    def _ranks(self) -> dict[str, list[ProcessView]]:
        return grouped((p.world, p) for p in self._job.processes if p.rank is not None)

    def _pair(self, process: ProcessView, op: Op, view: GroupView) -> Peers:
        (peer,) = self._job.find(process, op.peer or 0)
        other = counterpart(process, op, peer)
        if other is not None and (other.state == "done" or other.state == op.state == "failed"):
            return Peers(view=view)
        if not self._is_matched(process, op, peer) or peer.out:
            return Peers([peer], view=view)
        return Peers(view=view, present=[peer])

    def _is_matched(self, process: ProcessView, op: Op, peer: ProcessView) -> bool:
        kind = OPPOSITE[op.kind]
        open_wildcards = self._open_tags(peer, op, kind, None)[op.tag] if kind == "recv" else 0
        unfinished = self._open_tags(peer, op, kind, process.rank).keys()
        mine = self._open_tags(process, op, op.kind, op.peer).keys()
        if (unfinished | mine) - {op.tag}:  # several tags share the channel's counts, so go by the tag
            return op.tag in unfinished or open_wildcards > 0
        if _entered(peer, op.group, kind, process.rank, op.tag) + open_wildcards >= op.seq:
            return True
        # Counts that began at different points must not part two calls that plainly face each other.
        return any(
            (wait.op.group, wait.op.kind, wait.op.peer, wait.op.tag) == (op.group, kind, process.rank, op.tag)
            for wait in peer.recording.waits
        )

    def _open_tags(self, process: ProcessView, op: Op, kind: str, peer: int | None) -> Counter[int]:
        """The tags of the unfinished ops on one channel."""
        key = (process, op.group, kind, peer, op.tag % TAG_BUCKETS)
        if key not in self._open:
            ops = history.select(process.ops_on(op.group, kind, peer, op.tag), lambda op: op.state == "open")
            self._open[key] = Counter(other.tag for other in ops)
        return self._open[key]

    def _any_source(self, process: ProcessView, op: Op, view: GroupView) -> Peers:
        for peer in self._senders_to(process, view):
            sent = _entered(peer, op.group, "send", process.rank, op.tag)
            latest = peer.ops_on(op.group, "send", process.rank, op.tag).get(sent)
            if sent > _entered(process, op.group, "recv", peer.rank, op.tag) and (
                not latest or latest.tag == op.tag
            ):
                return Peers([peer], view=view) if peer.out else Peers(view=view, present=[peer])
        if view not in self._on_anybody and _are_a_crowd(view.members):
            self._on_anybody[view] = Peers(view.members, any_one=True, view=view)
        return self._on_anybody.get(view) or Peers(
            [peer for peer in view.members if peer is not process], any_one=True, view=view
        )

    def _senders_to(self, process: ProcessView, view: GroupView) -> list[ProcessView]:
        if view not in self._senders:
            self._senders[view] = grouped(
                (channel.peer, peer)
                for peer in view.members
                for channel in peer.recording.channels
                if (channel.group, channel.kind) == (view.name, "send") and channel.peer != peer.rank
            )
        return self._senders[view].get(process.rank, [])


def counterpart(process: ProcessView, op: Op, peer: ProcessView) -> Op | None:
    """The peer's op with the same number on the channel, if the history still has it."""
    other = peer.ops_on(op.group, OPPOSITE[op.kind], process.rank, op.tag).get(op.seq)
    return other if other is not None and other.tag == op.tag else None


def _are_a_crowd(processes: list[ProcessView]) -> bool:
    """Whether they are so many that all who wait for any of them can share one list, themselves included."""
    return len(processes) > LARGE_WORLD and sum(not (p.gone or p.stopped) for p in processes) > 1


def _collective(view: GroupView, seq: int) -> Peers:
    peers = Peers(view=view, seq=seq)
    for process in view.members:
        if view.entered(process) < seq:
            peers.absent.append(process)
        elif not view.has_finished(process, seq):
            own = view.ops(process).get(seq)
            out = process.stopped or (process.gone and not (own and own.state == "failed"))
            (peers.absent if out else peers.present).append(process)
    return peers


def _creation(view: GroupView) -> Peers:
    def in_setup(process: ProcessView) -> bool:
        return any(wait.op.kind == "setup" and wait.op.group == view.name for wait in process.recording.waits)

    absent = [p for p in view.members if p not in view.parts or ((p.stopped or p.gone) and in_setup(p))]
    return Peers(absent, view=view, present=[p for p in view.parts if in_setup(p)])


def _entered(process: ProcessView, group: str, kind: str, peer: int | None, tag: int) -> int:
    channel = process.channels.get((group, kind, peer, tag % TAG_BUCKETS))
    return channel.entered if channel else 0
