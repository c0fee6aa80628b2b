"""Whom an op on a GPU is waiting for, and which GPUs have fallen behind their peers'."""

from collections.abc import Container

from wedgewatch.analyzers.job.backends import ROOTED
from wedgewatch.analyzers.job.groups import GroupView
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.streams import Stream, Streams, is_connecting, peer_of
from wedgewatch.analyzers.waits.graph import WaitGraph
from wedgewatch.analyzers.waits.peers import Peers
from wedgewatch.evidence.history import Op

A_FEW = 3  # GPUs that may fail at once, though they are most of a small group


class GpuPeers:
    def __init__(self, streams: Streams, idle: Container[ProcessView] = ()) -> None:
        """`idle` are the processes whose GPUs run no kernel."""
        self._streams = streams
        self._shared: dict[object, Peers] = {}
        self._holders = {s: streams.holders(s, assumed=True) for p in streams.of for s in streams.busy(p)}
        # Each with the stream that shows it. Such a GPU waits for nobody, whatever else it has been given.
        self.behind: dict[ProcessView, Stream] = {}
        meetings: dict[object, list[Stream]] = {}
        for stream in self._holders:
            meetings.setdefault(streams.meeting_of(stream), []).append(stream)
        behind = {stream: None for waiting in meetings.values() for stream in self._fallen_behind(waiting)}
        for stream in behind:
            # A batch completes as one, so an op in it may be done and only wait for the others.
            if all(each in behind for each in streams.busy(stream.process) if _one_batch(stream.op, each.op)):
                self.behind.setdefault(stream.process, stream)
        # By the marks, these have not got to an op that a peer has, and are in no other op.
        self.short = {p: stream for p, stream in self._short_of_an_op().items() if p not in self.behind}
        # One that runs no kernel waits for a word or an event, which another may owe it.
        self.behind |= {process: stream for process, stream in self.short.items() if process not in idle}

    def _short_of_an_op(self) -> dict[ProcessView, Stream]:
        streams, found = self._streams, dict[ProcessView, Stream]()
        awaited = [s for s in self._holders if streams.is_awaited(s) and not streams.is_doubted(s.process)]
        awaited.sort(key=lambda stream: (stream.op.number, stream.op.place))
        for stream in awaited:
            if all(holder.is_ahead for holder in self._holders[stream]):
                found.setdefault(stream.process, stream)
        for stream in self._only_seeming_to_wait({s for s in awaited if s.process not in found}, found):
            found.setdefault(stream.process, stream)
        return {process: stream for process, stream in found.items() if not process.out}

    def _only_seeming_to_wait(self, held: set[Stream], free: Container[ProcessView]) -> list[Stream]:
        """Those whose wait for another CUDA stream is a guess, and the only guess in a cycle.

        A receive that was posted ahead on a side stream looks like that, and holds nothing up.
        """
        streams, graph = self._streams, WaitGraph()
        guessed = {s for s in held if all(each.is_ahead for each in streams.holders(s, assumed=False))}
        for stream, holders in self._holders.items() if guessed else ():
            if stream.process not in free:
                meeting = streams.meeting_of(stream)
                graph.add(stream, holders or [meeting] * (not stream.is_ahead))
                if meeting not in graph.targets:
                    late = (s for s in streams.sides(stream) if s.next < stream.next or s.is_ahead)
                    graph.add(meeting, (side for side in late if side.busy and side.next <= stream.next))
        cycles = ([s for s in cycle if isinstance(s, Stream) and s in guessed] for cycle in graph.cycles())
        return [guesses[0] for guesses in cycles if len({stream.process for stream in guesses}) == 1]

    def holders(self, stream: Stream) -> list[Stream]:
        """The streams of its own process that it waits for, or may."""
        return self._holders[stream]

    def _fallen_behind(self, waiting: list[Stream]) -> list[Stream]:
        """Of the streams at one op: the few that have not finished or started it, as the rest have."""
        first, streams = waiting[0], self._streams
        sides, seq = streams.sides(first), first.next
        if not all(stream.counted for stream in waiting):
            return []
        if finished := any((side.completed or 0) >= seq for side in sides):
            behind = waiting if seq <= streams.enqueued_by_all(first) else []
        else:
            some_started = any(stream.op.started for stream in waiting)
            behind = [stream for stream in waiting if some_started and not stream.op.started]
        # Unless the peers have finished an op that needs it, a stream may only be queued behind another.
        if not finished or first.op.name in ROOTED or first.op.kind == "recv":
            behind = [stream for stream in behind if not self._holders[stream]]
        return behind if len(behind) <= max(len(sides) // 2, A_FEW) else []

    def first_in_line(self, stream: Stream) -> Stream:
        """The stream of the same process whose op must run before all that holds this one up."""
        if behind := self.behind.get(stream.process):
            return behind
        passed = set()
        while (holders := self._holders[stream]) and stream not in passed:
            passed.add(stream)
            stream = min(holders, key=lambda holder: (holder.op.number, holder.op.place))
        return stream

    def awaited_by(self, stream: Stream) -> Peers:
        """As `of`, but a GPU that has fallen behind waits for nobody."""
        return (
            Peers(view=stream.view, present=[stream.process])
            if stream.process in self.behind
            else self.of(stream)
        )

    def of(self, stream: Stream) -> Peers:
        """The peers of the oldest op on a stream that has not finished."""
        key = self._streams.meeting_of(stream)
        if key not in self._shared:
            self._shared[key] = self._at(stream, stream.next)
        return self._shared[key]

    def of_last(self, stream: Stream) -> Peers:
        """The peers of a stream's last op, which could have finished, unless one of them is out or unseen."""
        key = (self._streams.meeting_of(stream)[0], stream.enqueued, "last")
        if key not in self._shared:
            members = self._streams.members(stream)
            absent = [
                peer
                for peer in members
                if peer.unseen or peer.stopped or (peer.gone and not peer.left_cleanly)
            ]
            self._shared[key] = Peers(
                absent, view=stream.view, seq=stream.enqueued * (stream.queue.peer is None)
            )
        return self._shared[key]

    def _at(self, stream: Stream, seq: int) -> Peers:
        peers = Peers(view=stream.view, seq=seq if stream.queue.kind == "collective" else 0)
        sides = {side.process: side for side in self._streams.sides(stream)}
        for process in self._streams.members(stream):
            side = sides.get(process)
            if side is None or side.enqueued < seq:
                peers.absent.append(process)
                if process in self.behind:
                    peers.queued[process] = self.behind[process].actor
            elif process.stopped or process.gone:
                # One that has left cleanly did its part, unless its marks show that it never got there.
                if (side.completed or 0) < seq and (not process.left_cleanly or side.reach.ahead_from <= seq):
                    peers.absent.append(process)
            elif side.next > seq:
                continue
            elif process in self.behind or side.next < seq or self._holders[side]:
                peers.absent.append(process)
                peers.queued[process] = self.behind.get(process, side).actor
            else:
                peers.present.append(process)
        return peers

    def of_connection(self, process: ProcessView, op: Op, view: GroupView, on_host: Peers) -> Peers:
        """The peers of a call that is making NCCL's connections. Any op on the same ones joins in that."""
        whole_group = op.kind == "collective" or op.batched
        key = (view, op.kind == "collective", whole_group or (process, op.peer))
        if key not in self._shared:
            if op.kind == "collective":
                absent = [peer for peer in on_host.absent if peer.out or not _is_connecting(peer, view)]
            elif op.batched:
                absent = [peer for peer in view.members if peer.out or not _has_used(peer, view, None)]
            else:
                ends = [peer for peer in view.members if peer.rank == op.peer]
                absent = [peer for peer in ends if peer.out or not _has_used(peer, view, process.rank)]
                if not absent and any(is_connecting(p, w.op) for p in ends for w in p.recording.waits):
                    # Both ends are here. The NCCL2 backend connects the whole group for them.
                    absent = [peer for peer in view.members if not _has_used(peer, view, None)]
            self._shared[key] = Peers(absent, view=view, seq=on_host.seq)
        return self._shared[key]


def _one_batch(one: Op, other: Op) -> bool:
    together = (one.batched and other.batched) or 0 < one.number == other.number
    return together and one.group == other.group and "collective" not in (one.kind, other.kind)


def _is_connecting(process: ProcessView, view: GroupView) -> bool:
    ops = (wait.op for wait in process.recording.waits if wait.op.group == view.name)
    return any(is_connecting(process, op) and (op.batched or peer_of(op) is None) for op in ops)


def _has_used(process: ProcessView, view: GroupView, with_rank: int | None) -> bool:
    channels = (channel for channel in process.recording.channels if channel.group == view.name)
    transfers = any(channel.entered and with_rank in (None, channel.peer) for channel in channels)
    return transfers or (with_rank is None and view.entered(process) > 0)
