"""Each thread that waits, what it waits for, and which thread of a peer would have to act."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec.structs import replace

from wedgewatch.analyzers import frames
from wedgewatch.analyzers.acting_threads import threads_that_could_act
from wedgewatch.analyzers.gpu import gpu_state
from wedgewatch.analyzers.graph import Node, WaitGraph
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import FROZEN_AFTER, Member
from wedgewatch.analyzers.needs import Need, Needs
from wedgewatch.evidence.history import Op, Wait

_IN_TORCH = re.compile(r"(?:^|/)torch/|torchinductor")
_ROOT_FIRST = ("broadcast", "scatter", "gather", "reduce")

# "all": every edge that the wait rules give. "sure": only old waits, and only the edges without which
# the op can't finish. "proof": also no wait that may end unmet, and no channel with a free thread.
Strictness = Literal["all", "sure", "proof"]


class Strand(NamedTuple):
    member: Member
    thread: int


@dataclass
class Blocked:
    strand: Strand
    wait: Wait
    op: Op  # what must finish: for a host sync, the oldest unfinished op
    need: Need
    lasted: float
    failed: bool = False  # the wait has ended in an error, and nothing has succeeded since

    @property
    def member(self) -> Member:
        return self.strand.member

    @property
    def frozen(self) -> bool:
        return self.lasted >= FROZEN_AFTER

    @property
    def certain(self) -> bool:
        """It is surely blocked, and only its peers can end that."""
        member, wait, view = self.member, self.wait, self.need.view
        if (
            wait.timeout
            or wait.inferred
            or self.failed
            or not self.frozen
            or wait.op.kind in ("sync", "store")
        ):
            return False
        if view is None or member.state == "unknown":
            # Nothing shows a message under way here, so it must have had the chance to take one.
            ran_since = max(wait.since, member.recording.thawed_at)
            if (member.recording.heartbeat or member.now) - ran_since < FROZEN_AFTER / 2 or member.silent:
                return False
        if view is not None and self.op.kind == "collective":
            return view.exact
        return not (member.recording.counts_lost or self.need.counts_lost)


class Strands:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.needs = Needs(job)
        self.working = set(job.working)
        by_time = sorted(
            (member for member in job.members if member.recorded), key=lambda member: -member.now
        )
        self._first_read = {member.process.host: member.now for member in by_time}
        self.blocked: dict[Strand, Blocked] = {}
        self.of: dict[Member, list[Blocked]] = {}
        for member in job.members:
            self.of[member] = self._blocked_in(member)
            self.blocked.update((blocked.strand, blocked) for blocked in self.of[member])
        self._graphs: dict[Strictness, WaitGraph] = {}

    def _blocked_in(self, member: Member) -> list[Blocked]:
        found = {
            thread: self._resolve(member, wait, member.age(wait.since))
            for thread, wait in member.stamped_waits.items()
            if wait.op.kind not in ("idle", "span")
        }
        failure = member.failure
        if failure and failure.kind != "waiting" and failure.thread not in found:
            wait = Wait(failure, failure.waited or failure.posted, failure.site, failure.thread, timeout=True)
            found[failure.thread] = self._resolve(member, wait, (failure.ended or 0.0) - wait.since)
            found[failure.thread].failed = True
        stamped = member.stamped_waits.get(member.working_thread)
        free = member.working_thread not in found and (not stamped or stamped.op.kind == "span")
        if free and (unstamped := self._unstamped_wait(member)):
            found[member.working_thread] = unstamped
        return list(found.values())

    def _resolve(self, member: Member, wait: Wait, lasted: float) -> Blocked:
        op = wait.op
        if op.kind in ("sync", "replay"):
            op = self.needs.oldest_unfinished(member) or op
        elif op.kind == "collective" and (view := self.job.view(member, op.group)) and view.native:
            op = replace(op, seq=op.seq + view.shift(member))
        elif op.kind == "waiting":
            # Rings are read in turn. Counts vouch for torch's waits, but this one must span all the reads.
            before = max(self.job.oldest_news - member.lag, 0.0)
            lasted = min(lasted, max(self._first_read[member.process.host] - before - wait.since, 0.0))
        need = Need() if op.kind in ("sync", "replay") else self.needs.of(member, op)
        return Blocked(Strand(member, wait.thread), wait, op, need, lasted)

    def _unstamped_wait(self, member: Member) -> Blocked | None:
        """A thread can block in torch's C++, or in a kernel launch behind a full queue."""
        stack = member.stack() if member.recorded and not member.gone else None
        if stack is None or not stack.frames:
            return None
        doing = frames.activity(stack)
        spinning = any(gpu_state(gpu) == "spinning" for gpu in self.job.gpus.of(member.process))
        on_device = doing in ("sync", "launch") or (
            spinning and doing == "compute" and not frames.is_parked(stack)
        )
        in_torch = doing in ("compute", "communication") and bool(_IN_TORCH.search(stack.frames[0].file))
        if not on_device and (not in_torch or member.silent):
            return None
        recording, thread, user = member.recording, member.working_thread, frames.user_frame(stack)
        since = max(recording.native_at, *(op.ended or op.posted for op in recording.ops[-1:]), 0.0)
        name = "a kernel launch" if on_device and doing != "sync" else "a call into torch"
        site = (user or stack.frames[0]).site
        wait = Wait(Op(name, "sync", site=site, state="open"), since, site, thread, inferred=True)
        blocked = self._resolve(member, wait, member.age(since))
        return blocked if on_device or blocked.op is not wait.op else None

    def principal(self, member: Member) -> Blocked | None:
        """The wait to show for a process."""
        own = self.of.get(member, [])
        return self.blocked.get(Strand(member, member.working_thread)) or (own[0] if own else None)

    def graph(self, strictness: Strictness) -> WaitGraph:
        if strictness not in self._graphs:
            self._graphs[strictness] = self._build(strictness)
        return self._graphs[strictness]

    def _build(self, strictness: Strictness) -> WaitGraph:
        graph = WaitGraph()
        for strand, blocked in self.blocked.items():
            member, need, op = strand.member, blocked.need, blocked.op
            if member.stopped or (member.gone and not blocked.failed) or not need.absent:
                continue
            if (strictness == "sure" and not blocked.frozen) or (
                strictness == "proof" and not blocked.certain
            ):
                continue
            # gloo finishes a rooted op on some ranks before others have entered it.
            rooted = strictness != "all" and op.kind == "collective" and op.name in _ROOT_FIRST
            root = op.peer if rooted and op.peer != member.rank else None
            node = (need, rooted, root)
            graph.add(strand, [node])
            if node not in graph.targets:
                absent = [
                    peer for peer in need.absent if root is not None and peer.rank == root
                ] or need.absent
                any_one = need.any_one or (rooted and (root is not None or op.name == "broadcast"))
                graph.add(node, [self._target(graph, blocked, peer, strictness) for peer in absent], any_one)
        return graph

    def _target(self, graph: WaitGraph, blocked: Blocked, peer: Member, strictness: Strictness) -> Node:
        likeliest, possible = threads_that_could_act(blocked.member, blocked.op, blocked.need.view, peer)
        if strictness != "proof" or possible == {likeliest}:
            return Strand(peer, likeliest)
        node = (peer, frozenset(possible))
        graph.add(node, [Strand(peer, thread) for thread in sorted(possible)], any_one=True)
        return node

    def waiting_for(self, members: Iterable[Member]) -> list[Blocked]:
        """Every wait from which one of `members` is absent, in the order of `blocked`."""
        by_absentee, by_need = self._index
        needs = {need for member in members for need in by_absentee.get(member, ())}
        return [blocked for _, blocked in sorted(entry for need in needs for entry in by_need[need])]

    @cached_property
    def _index(self) -> tuple[dict[Member, list[Need]], dict[Need, list[tuple[int, Blocked]]]]:
        by_need: dict[Need, list[tuple[int, Blocked]]] = {}
        for place, blocked in enumerate(self.blocked.values()):
            by_need.setdefault(blocked.need, []).append((place, blocked))
        by_absentee: dict[Member, list[Need]] = {}
        for need in by_need:
            for peer in need.absent:
                by_absentee.setdefault(peer, []).append(need)
        return by_absentee, by_need

    @cached_property
    def waited_on(self) -> dict[Member, list[Need]]:
        """The needs of processes that can still run, by whom they can't do without."""
        needs = {
            b.need: None for b in self.blocked.values() if not (b.member.gone or b.member.stopped or b.failed)
        }
        index: dict[Member, list[Need]] = {}
        for need in needs:
            if not need.any_one or all(peer.gone or peer.stopped for peer in need.absent):
                for peer in need.absent:
                    index.setdefault(peer, []).append(need)
        return index
