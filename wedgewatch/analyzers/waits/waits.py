"""Every actor that waits, and the graph of who waits for whom."""

from collections.abc import Iterable
from functools import cached_property
from itertools import chain

from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job.backends import ROOTED
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.merge import Observations, observe
from wedgewatch.analyzers.observe.observation import Actor, Basis, Observation
from wedgewatch.analyzers.observe.play_forward import play_forward
from wedgewatch.analyzers.observe.streams import Stream, Streams
from wedgewatch.analyzers.waits.blocked import Blocked, Certainty
from wedgewatch.analyzers.waits.gpu_peers import GpuPeers
from wedgewatch.analyzers.waits.graph import Node, WaitGraph
from wedgewatch.analyzers.waits.hosts import HostWaits
from wedgewatch.analyzers.waits.peers import HostPeers, Peers
from wedgewatch.analyzers.waits.threads import awaited_sibling, on_standby, threads_that_could_act
from wedgewatch.evidence.history import Op


class Waits:
    """What the rules read. If work is known to be `stuck`, even a wait for new work needs a peer."""

    def __init__(self, job: Job, stuck: bool = False, seen: Observations | None = None) -> None:
        self.job = job
        self.seen = observe(job) if seen is None else seen
        self.streams = play_forward(Streams(job))
        idle = {process for process in self.streams.of if self.gpu(process).state == "idle"}
        self.host_peers, self.gpu_peers = HostPeers(job), GpuPeers(self.streams, idle)
        self.working = set(job.working)
        self._graphs: dict[Certainty, WaitGraph] = {}
        hosts = HostWaits(job, self.streams, self.host_peers, self.gpu_peers)
        self.unnamed = hosts.unnamed
        threads = dict.fromkeys([*map(Actor.host, job.processes), *(a for a in self.seen if a.queue is None)])
        self.blocked = {actor: blocked for actor in threads if (blocked := hosts.resolve(self.seen[actor]))}
        for observation in self.streams.observe():
            self.seen[observation.actor] = observation
            self.blocked[observation.actor] = self._at_op(observation)
        self._name_the_unnamed(stuck)
        self.stopped_short: set[ProcessView] = set()
        self._drop_guesses_that_explain_nothing()
        self.of: dict[ProcessView, list[Blocked]] = {process: [] for process in job.processes}
        for blocked in self.blocked.values():
            self.of[blocked.process].append(blocked)

    def _at_op(self, seen: Observation) -> Blocked:
        process, queue = seen.actor.process, seen.actor.queue
        assert queue is not None
        stream = self.streams.of[process][queue]
        first = self.gpu_peers.first_in_line(stream)
        peers = self.gpu_peers.awaited_by(first)
        # Without torch's count, only a host that stays blocked shows that its GPU is not moving.
        host = self.blocked.get(Actor.host(process))
        # An op that needs no running peer is left unfinished for a late one, and that is only a guess.
        is_held = self.gpu_peers.holders(stream) or (stream.counted and not stream.is_ahead)
        guessed = stream.may_finish_alone and not is_held and self.streams.some_side_is_ahead(stream)
        # It shows nothing if all those ops may have been buffered: a long kernel holds a host up too.
        is_shown = _stays_behind_a_stream(host) and not all(
            each.may_be_buffered for each in self.streams.busy(process)
        )
        unfinished = (first.counted or is_shown) and not guessed
        exact = first.view.exact and first.view.backend.counts_all_ops and not peers.counts_lost
        sure = seen.basis == Basis.STAMP and seen.old and unfinished and exact
        return Blocked(seen, first.op, peers, Certainty.SURE if sure else Certainty.LIKELY, stream)

    def _name_the_unnamed(self, stuck: bool) -> None:
        """Points the waits that name nobody at the ranks that don't wait, unless those are the majority."""
        ranks = [process for process in self.job.ranks if process.known and not process.shows.every_wait]
        for actor in map(Actor.host, ranks):
            if stuck and (seen := self.seen[actor]).state == "idle":
                self.blocked[actor] = Blocked(seen, Op("the wait for new work", "waiting"), self.unnamed)
        outside = [process for process in ranks if Actor.host(process) not in self.blocked]
        waiting = [self.blocked[Actor.host(process)] for process in set(ranks).difference(outside)]
        idle = any(self.host(process).state == "idle" for process in outside)
        if len(outside) <= len(waiting) and not idle and not any(blocked.seen.moved for blocked in waiting):
            self.unnamed.absent, self.unnamed.any_one = outside, True

    def _drop_guesses_that_explain_nothing(self) -> None:
        """Drops the guess that a thread waits for its GPU where that leads nowhere: it may be stuck."""
        while guesses := [b for b in self.blocked.values() if b.certainty == Certainty.POSSIBLE]:
            graph = self.graph(Certainty.POSSIBLE)
            ends = graph.ends()
            stuck = [end for end in ends if isinstance(end, Actor) and self._is_stuck_by_itself(end)]
            explained, on_no_cycle = graph.reaching(stuck), graph.reaching(ends)
            awaited = set(chain(*graph.targets.values()))
            guesses = [blocked for blocked in guesses if blocked.actor not in explained]
            short = [blocked for blocked in guesses if self._has_stopped_short(blocked)]
            dropped = short or [
                blocked
                for blocked in guesses
                if blocked.actor in awaited and not blocked.seen.blank and blocked.actor not in on_no_cycle
            ]
            if not dropped:
                return
            self.stopped_short.update(blocked.process for blocked in short)
            for blocked in dropped:
                del self.blocked[blocked.actor]
            self._graphs.clear()

    def _is_stuck_by_itself(self, end: Actor) -> bool:
        return end.process in self.gpu_peers.behind or (end not in self.blocked and end.process.known)

    def _has_stopped_short(self, blocked: Blocked) -> bool:
        """Whether most peers with the same unfinished ops have enqueued more, while its host is unseen."""
        process = blocked.process
        if not blocked.seen.blank or blocked.stream is None:
            return False
        if any(peer.unseen for peer in blocked.peers.absent):  # that one explains it as well
            return False
        own = self._unfinished(process, before=None)
        for stream in self.streams.of[process].values():
            ahead = self.streams.ahead_of(stream) if stream.queue.kind == "collective" else []
            if ahead and 2 * len(ahead) >= len(self.streams.sides(stream)):
                for side in ahead[:4]:
                    next_op = side.ops.get(stream.enqueued + 1)
                    if next_op and own == self._unfinished(side.process, next_op):
                        return True
        return False

    def _unfinished(self, process: ProcessView, before: Op | None) -> list[tuple[str, int | None]]:
        ops = sorted(chain(*map(Stream.unfinished, self.streams.busy(process))), key=lambda op: op.number)
        return [
            (op.name, None if op.uneven else op.nbytes)
            for op in ops
            if not before or op.number < before.number
        ]

    def graph(self, certainty: Certainty) -> WaitGraph:
        """The waits that are at least so certain.

        POSSIBLE has every edge, and names the culprits. LIKELY has only old waits, and only the edges without
        which an op can't finish, so its cycles are deadlocks where work is stuck. LASTING needs no such sign,
        and SURE proves one.
        """
        if certainty not in self._graphs:
            graph = self._graphs[certainty] = WaitGraph()
            for blocked in self.blocked.values():
                process = blocked.process
                if process.stopped or (process.gone and not blocked.failed) or blocked.certainty < certainty:
                    continue
                if certainty == Certainty.POSSIBLE or blocked.frozen:
                    graph.add(blocked.actor, self._targets(graph, blocked, certainty))
        return self._graphs[certainty]

    def _targets(self, graph: WaitGraph, blocked: Blocked, certainty: Certainty) -> list[Node]:
        """The nodes that one wait points at: its peers, or the streams of its own GPU that must run first."""
        stream, behind = blocked.stream, self.gpu_peers.behind.get(blocked.process)
        if stream is None:
            return self._peers_node(graph, blocked, blocked.op, blocked.peers, certainty)
        if blocked.other_streams and not behind:
            return _one_of(graph, blocked, [each.actor for each in (stream, *blocked.other_streams)])
        if blocked.actor != stream.actor or (behind and behind is not stream):
            return [(behind or stream).actor]
        if behind:
            return []
        if not self.gpu_peers.holders(stream):
            peers_node = self._peers_node(graph, blocked, blocked.op, blocked.peers, certainty)
            earlier = self._may_hold_back(blocked, stream, certainty) if peers_node else []
            return _one_of(graph, blocked, [*peers_node, *earlier]) if earlier else peers_node
        holders = self.streams.holders(stream, assumed=False)
        if holders or certainty > Certainty.POSSIBLE:
            return [holder.actor for holder in holders]
        # It may be running after all, and then it waits for the hosts that have not enqueued its op.
        peers = self.gpu_peers.of(stream)
        if (peers, "hosts") not in graph.targets:
            late = [
                peer for peer in peers.absent if peer not in peers.queued or peer in self.gpu_peers.behind
            ]
            graph.add((peers, "hosts"), [peers.queued.get(peer) or Actor.host(peer) for peer in late])
        hosts: list[Node] = [(peers, "hosts")] if (peers, "hosts") in graph.targets else []
        return [*(holder.actor for holder in self.gpu_peers.holders(stream)), *hosts]

    def _may_hold_back(self, blocked: Blocked, stream: Stream, certainty: Certainty) -> list[Actor]:
        """The earlier streams that may keep an op from beginning, if it needs no running peer to finish."""
        if not (stream.may_finish_alone and blocked.peers.queued):
            return []
        earlier = self.streams.may_precede(stream)
        if certainty == Certainty.POSSIBLE:  # a receive that was posted ahead makes nobody a culprit
            earlier = [each for each in earlier if each.is_waited_for or each.queue.kind != "recv"]
        return [each.actor for each in earlier]

    def _peers_node(
        self, graph: WaitGraph, blocked: Blocked, op: Op, peers: Peers, certainty: Certainty
    ) -> list[Node]:
        if not peers.absent or (not peers.known and certainty > Certainty.POSSIBLE):
            return []
        # A rooted op finishes on some ranks before others have entered it.
        rooted = certainty > Certainty.POSSIBLE and op.kind == "collective" and op.name in ROOTED
        root = op.peer if rooted and op.peer != blocked.process.rank else None
        node = (peers, rooted, root)
        if node not in graph.targets:
            absent = [peer for peer in peers.absent if root is not None and peer.rank == root] or peers.absent
            any_one = peers.any_one or (rooted and (root is not None or op.name == "broadcast"))
            graph.add(node, [self._who_must_act(graph, blocked, peer, certainty) for peer in absent], any_one)
        return [node]

    def _who_must_act(
        self, graph: WaitGraph, blocked: Blocked, peer: ProcessView, certainty: Certainty
    ) -> Node:
        if stream := blocked.peers.queued.get(peer):
            return stream
        awaited = (blocked.process, blocked.op, blocked.peers.view, peer)
        likeliest, possible = threads_that_could_act(*awaited, self._syncing.get(peer, []))
        if certainty <= Certainty.LIKELY:
            sibling = awaited_sibling(peer, likeliest, self._blocked_threads.get(peer, ()))
            return Actor(peer, likeliest if sibling is None else sibling)
        held = self._holds_next_op(Actor(peer, likeliest)) if blocked.stream else None
        standby = on_standby(*awaited)
        is_overdue = blocked.lasted >= self.job.thresholds.stall_after
        may_rest = standby.expected or self._reports_no_work
        given_up = certainty < Certainty.SURE and is_overdue and not may_rest
        # A thread that takes over may have a CUDA stream of its own, so nothing need hold its op back.
        threads = set() if given_up else standby.threads - {likeliest}
        actors: list[Node] = [held] if held else []
        actors += [Actor(peer, thread) for thread in sorted(threads if held else threads | possible)]
        if len(actors) == 1:
            return actors[0]
        node = (peer, frozenset(actors))
        graph.add(node, actors, any_one=True)
        return node

    def on_standby(self, waiting: Iterable[Blocked]) -> list[Actor]:
        """The side threads that have yet to make a call that these wait for, and may."""
        one_of_each = {blocked.peers: blocked for blocked in waiting}.values()
        found = (
            Actor(peer, thread)
            for blocked in one_of_each
            for peer in blocked.peers.absent
            for thread in sorted(on_standby(blocked.process, blocked.op, blocked.peers.view, peer).threads)
        )
        return list(dict.fromkeys(found))

    def _holds_next_op(self, thread: Actor) -> Actor | None:
        """For a blocked thread that uses one CUDA stream: the op behind which its next must stand."""
        blocked, process = self.blocked.get(thread), thread.process
        if not (blocked and _stays_behind_a_stream(blocked) and blocked.op.stream):
            return None
        if not process.uses_one_stream:
            return None
        return next((stream.actor for stream in self.streams.busy(process) if stream.is_waited_for), None)

    @cached_property
    def _blocked_threads(self) -> dict[ProcessView, list[int]]:
        """Those that have long waited for a peer."""
        sure = (b for b in self.blocked.values() if b.frozen and b.certainty > Certainty.POSSIBLE)
        actors = (b.actor for b in sure if b.peers.absent and not b.failed)
        return grouped((a.process, a.thread) for a in actors if a.queue is None and a.thread is not None)

    @cached_property
    def awaited_threads(self) -> dict[ProcessView, list[int]]:
        """The threads at which waits end. They need not be the working ones of their processes."""
        ends = (end for end in self.graph(Certainty.POSSIBLE).ends() if isinstance(end, Actor))
        free = (end for end in ends if end.queue is None and end not in self.blocked)
        # An engine's threads each keep to their job.
        return grouped(
            (a.process, a.thread) for a in free if a.thread is not None and not a.process.info.role
        )

    @cached_property
    def _reports_no_work(self) -> bool:
        counts = {feed.pending for process in self.job.processes for feed in process.recording.feeds}
        return counts - {None} == {0}

    @cached_property
    def _syncing(self) -> dict[ProcessView, list[int]]:
        waiting = (seen for seen in self.seen.values() if seen.state == "waiting")
        actors = (seen.actor for seen in waiting if seen.call and seen.call.kind == "sync")
        return grouped((actor.process, actor.thread) for actor in actors if actor.thread is not None)

    def host(self, process: ProcessView) -> Observation:
        """What is seen of the thread that does its work."""
        return self.seen[Actor.host(process)]

    def gpu(self, process: ProcessView) -> Observation:
        """What is seen of its GPU as a whole."""
        return self.seen[Actor.gpu(process)]

    def timed_out(self) -> list[Blocked]:
        """The waits that have ended in a timeout."""
        return [blocked for blocked in self.blocked.values() if blocked.seen.timed_out]

    def holding_up(self, process: ProcessView) -> list[Blocked]:
        """Its threads' waits, and its GPU's ops that hold up other work. A receive posted ahead does not."""
        return [
            b
            for b in self.of.get(process, [])
            if b.actor.queue is None or (b.stream and b.stream.is_waited_for)
        ]

    def ends(self, processes: Iterable[ProcessView]) -> list[Actor]:
        """The actors that the waits of these processes lead to, and that wait for nobody themselves."""
        graph = self.graph(Certainty.POSSIBLE)
        starts = [
            b.actor for process in processes for b in self.holding_up(process) if b.actor in graph.targets
        ]
        found = [
            node for node in graph.reachable(starts) if isinstance(node, Actor) and node not in graph.targets
        ]
        return sorted(found, key=lambda actor: actor.process.sort_key)

    def principal(self, process: ProcessView) -> Blocked | None:
        """The wait to show for a process."""
        unseen = self.host(process).state == "unknown"  # then the op at which its GPU stands is all there is
        own = (blocked for blocked in self.holding_up(process) if unseen or blocked.actor.queue is None)
        return self.blocked.get(Actor.host(process)) or next(own, None)

    def shown(self, blocked: Blocked) -> Blocked:
        """For a stream's wait, that of the thread behind the same op, which shows the sync too."""
        host = self.blocked.get(Actor.host(blocked.process))
        return host if host and blocked.stream and host.op is blocked.op else blocked

    def waiting_for(self, processes: Iterable[ProcessView]) -> list[Blocked]:
        """One wait of each other process that one of these is absent from, the longest first."""
        wanted, found = set(processes), dict[ProcessView, Blocked]()
        lacking = {peers for peers in self._all_peers if not wanted.isdisjoint(peers.absent)}
        for blocked in self.blocked.values():
            if blocked.peers in lacking and blocked.process not in wanted:
                found.setdefault(blocked.process, blocked)
        return sorted(
            found.values(),
            key=lambda b: (b.process.rank is None, -round(min(b.lasted, 1e9)), b.process.rank or 0),
        )

    @cached_property
    def _all_peers(self) -> set[Peers]:
        return {blocked.peers for blocked in self.blocked.values()}

    @cached_property
    def lacked(self) -> set[ProcessView]:
        """Those that are absent from a wait that has lasted."""
        holding = (blocked for process in self.of for blocked in self.holding_up(process) if blocked.frozen)
        return {peer for peers in {blocked.peers for blocked in holding} for peer in peers.absent}

    @cached_property
    def waited_on(self) -> dict[ProcessView, list[Peers]]:
        """The waits of threads that can still run, by whom they can't do without."""
        able = (b for b in self.blocked.values() if not (b.process.gone or b.process.stopped or b.failed))
        awaited = dict.fromkeys(b.peers for b in able if b.actor.queue is None and b.seen.call)
        needed = (
            each for each in awaited if not each.any_one or all(p.gone or p.stopped for p in each.absent)
        )
        return grouped((peer, peers) for peers in needed for peer in peers.absent)


def _stays_behind_a_stream(thread: Blocked | None) -> bool:
    return bool(thread and thread.stream and thread.frozen and thread.certainty > Certainty.POSSIBLE)


def _one_of(graph: WaitGraph, blocked: Blocked, targets: list[Node]) -> list[Node]:
    """For a wait that is for one of these, and so is endless only if all of them are."""
    graph.add((blocked, "one of"), targets, any_one=True)
    return [(blocked, "one of")]
