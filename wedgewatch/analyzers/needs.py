"""Whom one op is waiting for, given what its peers have entered."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from wedgewatch.analyzers.groups import GroupView
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import COMMUNICATION, Member
from wedgewatch.evidence.history import TAG_BUCKETS, Op

OPPOSITE = {"send": "recv", "recv": "send"}
LARGE_WORLD = 64


@dataclass(eq=False)
class Need:
    """The members of one collective share one of these, which keeps the graph linear in the ranks."""

    absent: list[Member] = field(default_factory=list)
    any_one: bool = False
    view: GroupView | None = None
    seq: int = 0
    # Peers that have arrived and not finished. With nobody absent, the op is stuck below Python.
    present: list[Member] = field(default_factory=list)
    known: bool = True  # false where we can't tell whom it waits for

    @cached_property
    def counts_lost(self) -> bool:
        return any(peer.recording.counts_lost for peer in self.absent)


class Needs:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._shared: dict[tuple[GroupView, int], Need] = {}
        self._on_store: dict[tuple[str, str], Need] = {}
        self._on_anybody: dict[GroupView, Need] = {}
        self._senders: dict[GroupView, dict[int | None, list[Member]]] = {}
        self._open: dict[tuple[Member, str, str, int | None, int], Counter[int]] = {}

    def of(self, member: Member, op: Op) -> Need:
        """`op.seq` of a collective is in its group's common numbering."""
        job = self._job
        if op.kind == "waiting":
            targets = [found for target in op.on or op.any_of for found in job.find(member, target)]
            return Need(targets, any_one=not op.on, known=bool(targets))
        if op.kind == "store":
            return self._store(member, op)
        view = job.view(member, op.group)
        if view is None or not view.members:
            return Need(known=False)
        if op.kind in OPPOSITE:
            return self._any_source(member, op, view) if op.peer is None else self._pair(member, op, view)
        seq = op.seq if op.kind == "collective" else 0
        if (view, seq) not in self._shared:
            self._shared[view, seq] = _collective(view, seq) if seq else _creation(view)
        return self._shared[view, seq]

    def _store(self, member: Member, op: Op) -> Need:
        """Any other rank may set the key."""
        if shared := self._on_store.get((member.world, op.name)):
            return shared
        ranks = self._ranks.get(member.world, [])
        if _are_a_crowd(ranks):
            return self._on_store.setdefault((member.world, op.name), Need(ranks, any_one=True))
        others = [rank for rank in ranks if rank is not member]
        return Need(others, any_one=True, known=bool(others))

    @cached_property
    def _ranks(self) -> dict[str, list[Member]]:
        worlds: dict[str, list[Member]] = {}
        for member in self._job.members:
            if member.rank is not None:
                worlds.setdefault(member.world, []).append(member)
        return worlds

    def _pair(self, member: Member, op: Op, view: GroupView) -> Need:
        (peer,) = self._job.find(member, op.peer or 0)
        other = counterpart(member, op, peer)
        if other is not None and (other.state == "done" or other.state == op.state == "failed"):
            return Need(view=view)
        if not self._is_matched(member, op, peer) or _is_out(peer):
            return Need([peer], view=view)
        return Need(view=view, present=[peer])

    def _is_matched(self, member: Member, op: Op, peer: Member) -> bool:
        kind = OPPOSITE[op.kind]
        open_wildcards = self._open_tags(peer, op, kind, None)[op.tag] if kind == "recv" else 0
        unfinished = self._open_tags(peer, op, kind, member.rank).keys()
        mine = self._open_tags(member, op, op.kind, op.peer).keys()
        if (unfinished | mine) - {op.tag}:  # several tags share the channel's counts, so go by the tag
            return op.tag in unfinished or open_wildcards > 0
        if _entered(peer, op.group, kind, member.rank, op.tag) + open_wildcards >= op.seq:
            return True
        # Counts that began at different points must not part two calls that plainly face each other.
        return any(
            (wait.op.group, wait.op.kind, wait.op.peer, wait.op.tag) == (op.group, kind, member.rank, op.tag)
            for wait in peer.recording.waits
        )

    def _open_tags(self, member: Member, op: Op, kind: str, peer: int | None) -> Counter[int]:
        """Of one channel. Kept, since a host sync asks about every op in the history."""
        key = (member, op.group, kind, peer, op.tag % TAG_BUCKETS)
        if key not in self._open:
            ops = member.ops_on(op.group, kind, peer, op.tag).values()
            self._open[key] = Counter(other.tag for other in ops if other.state == "open")
        return self._open[key]

    def _any_source(self, member: Member, op: Op, view: GroupView) -> Need:
        for peer in self._senders_to(member, view):
            sent = _entered(peer, op.group, "send", member.rank, op.tag)
            latest = peer.ops_on(op.group, "send", member.rank, op.tag).get(sent)
            if sent > _entered(member, op.group, "recv", peer.rank, op.tag) and (
                not latest or latest.tag == op.tag
            ):
                return Need([peer], view=view) if _is_out(peer) else Need(view=view, present=[peer])
        if view not in self._on_anybody and _are_a_crowd(view.members):
            self._on_anybody[view] = Need(view.members, any_one=True, view=view)
        return self._on_anybody.get(view) or Need(
            [peer for peer in view.members if peer is not member], any_one=True, view=view
        )

    def _senders_to(self, member: Member, view: GroupView) -> list[Member]:
        if view not in self._senders:
            senders = self._senders[view] = {}
            for peer in view.members:
                for channel in peer.recording.channels:
                    if (channel.group, channel.kind) == (view.name, "send") and channel.peer != peer.rank:
                        senders.setdefault(channel.peer, []).append(peer)
        return self._senders[view].get(member.rank, [])

    def oldest_unfinished(self, member: Member) -> Op | None:
        """What a host sync waits for. On a device, an op that has returned may still lack a peer."""
        candidates = [
            op for op in member.recording.ops if op.state in ("open", "enqueued") and op.kind in COMMUNICATION
        ]
        unsure = None
        for op in candidates:
            view = self._job.view(member, op.group)
            if view is None or (op.kind == "collective" and view.native):
                continue
            if op.kind == "collective" and op.seq <= view.reached_by_all:
                completed = view.parts[member].completed
                if completed is not None and op.seq > completed:
                    return op
                unsure = op if completed is None and view.has_unseen else unsure
            elif absent := self.of(member, op).absent:
                if not all(peer.placeholder or _is_out(peer) for peer in absent) or op.kind == "collective":
                    return op
                unsure = op
        return self._oldest_hidden(member) or unsure

    def _oldest_hidden(self, member: Member) -> Op | None:
        for group in member.recording.groups:
            view = self._job.view(member, group.name)
            if view is None or not view.native:
                continue
            unfinished = [op for op in view.ops(member).values() if op.state == "open"]
            if unfinished:
                return replace(unfinished[0], thread=member.working_thread)
            if not group.native_ops and view.entered(member) > view.reached_by_all:
                return Op(
                    "collective", "collective", group.name, view.reached_by_all + 1, state="open", uneven=True
                )
        return None


def counterpart(member: Member, op: Op, peer: Member) -> Op | None:
    """The peer's op with the same number on the channel, if the history still has it."""
    other = peer.ops_on(op.group, OPPOSITE[op.kind], member.rank, op.tag).get(op.seq)
    return other if other is not None and other.tag == op.tag else None


def _are_a_crowd(members: list[Member]) -> bool:
    """Then those who wait for any of them can share one need: counting the waiter too changes nothing."""
    return len(members) > LARGE_WORLD and sum(not (member.gone or member.stopped) for member in members) > 1


def _is_out(member: Member) -> bool:
    """Whatever its last stamp says, such a process does its part of no op."""
    return (
        member.stopped or member.gone or (member.failure is not None and member.failure.kind in COMMUNICATION)
    )


def _collective(view: GroupView, seq: int) -> Need:
    need = Need(view=view, seq=seq)
    for member in view.members:
        if view.reached(member) < seq:
            need.absent.append(member)
        elif not view.has_finished(member, seq):
            own = view.ops(member).get(seq)
            out = member.stopped or (member.gone and not (own and own.state == "failed"))
            (need.absent if out else need.present).append(member)
    return need


def _creation(view: GroupView) -> Need:
    def in_setup(member: Member) -> bool:
        return any(wait.op.kind == "setup" and wait.op.group == view.name for wait in member.recording.waits)

    absent = [m for m in view.members if m not in view.parts or ((m.stopped or m.gone) and in_setup(m))]
    return Need(absent, view=view, present=[m for m in view.parts if in_setup(m)])


def _entered(member: Member, group: str, kind: str, peer: int | None, tag: int) -> int:
    channel = member.channels.get((group, kind, peer, tag % TAG_BUCKETS))
    return channel.entered if channel else 0
