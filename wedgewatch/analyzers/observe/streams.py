"""Observes where each stream of ops on a GPU stands.

On NCCL a call returns once its op is enqueued, so a history only says what a GPU was given. torch counts
what it has completed, but not in graphs and not on every backend. Each stream starts out at the oldest op
that is not known to have finished, and `play_forward` takes it on from there.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from wedgewatch.analyzers.job import history
from wedgewatch.analyzers.job.backends import LARGEST_BUFFERED, ROOTED
from wedgewatch.analyzers.job.groups import GroupView
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import RECENT_OPS, ProcessView
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER
from wedgewatch.analyzers.observe import marks
from wedgewatch.analyzers.observe.observation import Actor, Basis, Observation, Queue
from wedgewatch.evidence.history import OPPOSITE, UNKNOWN_OP, Op
from wedgewatch.evidence.table import select

# Ops of one stream. A launch queue has about 1,024 entries, and an op takes two or more.
FURTHEST_BEHIND = 512
DEVICE_SYNCS = ("cuda.synchronize", "accelerator.synchronize")  # these wait for every stream


@dataclass(eq=False)
class Stream:
    """One queue of one process, and how far its GPU has got through it."""

    actor: Actor
    view: GroupView
    ops: Mapping[int, Op]  # by number, as far as the history has them
    enqueued: int
    completed: int | None  # by torch's count, where that is known and current
    completed_at_most: int | None = None  # where that count can be read in two ways
    known_finished: int = 0  # the ops after these are only taken to have finished
    next: int = 1  # the oldest op that has not finished
    started: bool = False  # nothing of its own process holds that op up
    reach: marks.Reach = field(default_factory=marks.Reach)
    doubted: bool = False  # it is taken to be past an op that some peer is not known to have reached
    _op: Op | None = None

    @property
    def process(self) -> ProcessView:
        return self.actor.process

    @property
    def queue(self) -> Queue:
        assert self.actor.queue is not None
        return self.actor.queue

    @property
    def busy(self) -> bool:
        return self.next <= self.enqueued

    @property
    def is_ahead(self) -> bool:
        """Its marks show that the GPU has not got to its oldest unfinished op."""
        return self.next >= self.reach.ahead_from

    @property
    def op(self) -> Op:
        """The oldest op that has not finished. One that the history lacks is known only by its number."""
        if self._op is None or self._op.seq != self.next:
            self._op = self.ops.get(self.next) or self._from_count()
        return self._op

    def _from_count(self) -> Op:
        group, kind, peer = self.queue
        name = UNKNOWN_OP if kind == "collective" else kind
        posted = self.process.quiet_since if self.process.shows.timeline else 0.0
        return Op(name, kind, group, self.next, peer, state="enqueued", posted=posted, uneven=True)  # type: ignore[arg-type]

    @property
    def counted(self) -> bool:
        """torch's count says that the op has not finished."""
        heartbeat = self.process.recording.heartbeat
        old_enough = heartbeat is None or heartbeat - self.op.posted >= FROZEN_AFTER
        return self.completed is not None and not (self.op.replayed or self.in_doubt) and old_enough

    @property
    def is_uncounted(self) -> bool:
        return self.completed is None and not self.completed_at_most

    @property
    def in_doubt(self) -> bool:
        return self.next <= (self.completed_at_most or 0)

    @property
    def may_finish_alone(self) -> bool:
        return self.op.name in ROOTED or (self.op.kind == "send" and self.view.backend.buffers_sends)

    @property
    def may_be_buffered(self) -> bool:
        """All its unfinished ops are sends that are small enough to have finished with no receive."""
        is_buffering = self.queue.kind == "send" and self.view.backend.buffers_sends
        return is_buffering and sum(op.nbytes or 0 for op in self.unfinished()) <= LARGEST_BUFFERED

    @property
    def is_waited_for(self) -> bool:
        """What its thread went on to enqueue comes after one of its unfinished ops."""
        return any(op.state == "enqueued" and not op.overtaken for op in self.unfinished())

    def observation(self) -> Observation:
        process, op, recording = self.process, self.op, self.process.recording
        dated = op.posted and not recording.timeless
        since = process.moment(max(op.posted, recording.device_moved_at)) if dated else None
        basis = Basis.STAMP if process.shows.timeline and not self.view.native else Basis.COUNTER
        return Observation(self.actor, "waiting", basis, since, process.moment(process.now), op, op.site)

    def unfinished(self) -> Iterator[Op]:
        yield self.op
        yield from filter(None, map(self.ops.get, range(self.next + 1, self.enqueued + 1)))


class Marked(NamedTuple):
    """What the marks show of the ops with one number on all sides of a group or a channel."""

    some_ahead: bool = False
    some_there: bool = False  # a side has got to it, or is inside the replay that has it
    unsure: tuple[ProcessView, ...] = ()  # those that may not have got to it


class Streams:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.of: dict[ProcessView, dict[Queue, Stream]] = {}
        self._marked: dict[tuple[object, int], Marked] = {}
        self._sides: dict[object, list[Stream]] = {}
        self._ahead: dict[tuple[object, int], list[Stream]] = {}
        self._enqueued_by_all: dict[object, int] = {}
        on_gpu = {view for view in job.groups if view.backend.only_enqueues}
        for process in job.processes:
            recent = process.recording.ops[-RECENT_OPS:]
            names = {op.group for op in recent if op.stream is not None or op.state == "enqueued"}
            on_gpu.update(filter(None, (job.view(process, name) for name in names)))
        self.views = on_gpu
        self.has_marks = any(map(marks.has_marks, job.processes))
        for process in job.processes if on_gpu else ():
            self.of[process] = {stream.queue: stream for stream in self._streams_of(process)}
        for stream in self:
            self._doubt_unsent_receives(stream)
        for process, streams in self.of.items():
            synced = last_sync(process) if streams else 0
            # An op that has completed shows that all have which its stream had waited for.
            completed = filter(None, (stream.ops.get(stream.completed or 0) for stream in streams.values()))
            ran = {
                op.stream: op.posted
                for op in sorted(completed, key=lambda op: op.posted)
                if op.stream and not op.replayed
            }
            for stream in streams.values():
                if marks.has_marks(process):
                    stream.reach = marks.reach(stream.ops, stream.completed or 0)
                stream.known_finished = self._known_to_have_finished(stream, synced, ran)
                stream.next = stream.known_finished + 1

    def _doubt_unsent_receives(self, stream: Stream) -> None:
        """Takes back the count of receives that nobody has sent to, if a later transfer may have passed them.

        torch gives only a group's latest completed op, but each pair of ranks may have its own communicator.
        """
        process, completed = stream.process, stream.completed
        if stream.queue.kind != "recv" or not completed or not process.shows.timeline:
            return
        for sender in self.sides(stream)[1:]:
            unsent = stream.ops.get(sender.enqueued + 1) if sender.enqueued < completed else None
            if unsent and sender.process.shows.timeline and not sender.process.recording.counts_lost:
                others = (each for each in self.of[process].values() if each.view is stream.view)
                done = (each.ops.get(each.completed or 0) for each in others if each is not stream)
                if any(op and op.posted > unsent.posted for op in done):
                    stream.completed_at_most = stream.completed_at_most or completed
                    stream.completed = sender.enqueued

    def __iter__(self) -> Iterator[Stream]:
        return (stream for streams in self.of.values() for stream in streams.values())

    def busy(self, process: ProcessView) -> list[Stream]:
        """Its streams that have an unfinished op, the oldest first."""
        found = [stream for stream in self.of.get(process, {}).values() if stream.busy]
        return sorted(found, key=lambda stream: (not stream.is_waited_for, *_position(stream.op)))

    def sides(self, stream: Stream) -> list[Stream]:
        """The streams whose ops meet this one's, with itself."""
        key = self._key(stream)
        if key not in self._sides:
            group, kind, rank = stream.queue
            if kind == "collective":
                found = [self.of[process].get(stream.queue) for process in stream.view.parts]
            else:
                peers = self.of.get(self.job.find(stream.process, rank or 0)[0], {})
                found = [stream, peers.get(Queue(group, OPPOSITE[kind], stream.process.rank))]
            self._sides[key] = list(filter(None, found))
        return self._sides[key]

    def ahead_of(self, stream: Stream) -> list[Stream]:
        """The sides that have enqueued more than it has."""
        key = (self._key(stream), stream.enqueued)
        if key not in self._ahead:
            self._ahead[key] = [side for side in self.sides(stream) if side.enqueued > stream.enqueued]
        return self._ahead[key]

    def members(self, stream: Stream) -> list[ProcessView]:
        """The processes that have a part in its ops."""
        if stream.queue.kind == "collective":
            return stream.view.members
        return [stream.process, *self.job.find(stream.process, stream.queue.peer or 0)]

    def meeting_of(self, stream: Stream) -> tuple[object, int]:
        return self._key(stream), stream.next

    def enqueued_by_all(self, stream: Stream) -> int:
        """Of its queue's ops, how many all the sides that left a record have enqueued."""
        key = self._key(stream)
        if key not in self._enqueued_by_all:
            sides = self.sides(stream)
            lacking = len(sides) < sum(process.recorded for process in self.members(stream))
            self._enqueued_by_all[key] = 0 if lacking else min(side.enqueued for side in sides)
        return self._enqueued_by_all[key]

    def holders(self, stream: Stream, assumed: bool) -> list[Stream]:
        """The other streams of its process that have an unfinished op before its own.

        A record may not say an op's stream, or whether it was waited for. With `assumed`, such ops are
        taken to run in the order in which they were posted.
        """
        op = stream.op
        if op.started:
            return []
        others = (each for each in self.of[stream.process].values() if each.busy and each is not stream)
        return [
            each
            for each in others
            if _holds_up(each, op)
            or (assumed and (_may_hold_up(each, op) or (stream.is_ahead and _may_keep_from(each, op))))
        ]

    def marked(self, stream: Stream) -> Marked:
        """Of the meeting that its oldest unfinished op is part of."""
        if not self.has_marks:
            return Marked()
        key = self.meeting_of(stream)
        if key not in self._marked:
            sides, seq = self.sides(stream), stream.next
            there = {side.process for side in sides if max(side.reach.reached, side.known_finished) >= seq}
            needs_all = stream.may_finish_alone or not any(side.known_finished >= seq for side in sides)
            self._marked[key] = Marked(
                any(side.reach.ahead_from <= seq for side in sides),
                any(max(side.reach.may_have_reached, side.completed or 0) >= seq for side in sides),
                tuple(process for process in self.members(stream) if needs_all and process not in there),
            )
        return self._marked[key]

    def some_side_is_ahead(self, stream: Stream) -> bool:
        return self.marked(stream).some_ahead

    def is_awaited(self, stream: Stream) -> bool:
        """Its GPU has not got to an op that a peer's has."""
        return stream.is_ahead and self.marked(stream).some_there

    def is_doubted(self, process: ProcessView) -> bool:
        """Its GPU may be waiting for a peer in an op that is taken to have finished."""
        return any(stream.doubted for stream in self.of.get(process, {}).values())

    def may_precede(self, stream: Stream) -> list[Stream]:
        """The other streams of its process with an older op, which an event may have put before its own."""
        op, others = stream.op, self.of[stream.process].values()
        return [
            each
            for each in others
            if op.stream and each.busy and (each.op.posted, each.op.place) < (op.posted, op.place)
        ]

    def partners(self, process: ProcessView) -> Iterator[ProcessView]:
        """Those whose GPUs may be holding up an op of this process that is taken to have finished."""
        for stream in self.of.get(process, {}).values():
            if stream.known_finished + 1 < stream.next:
                yield from self.members(stream)

    def observe(self) -> Iterator[Observation]:
        return (stream.observation() for process in self.of for stream in self.busy(process))

    @staticmethod
    def _key(stream: Stream) -> object:
        _, kind, peer = stream.queue
        ends = (stream.process.rank, peer)
        return stream.view if kind == "collective" else (stream.view, ends if kind == "send" else ends[::-1])

    def _streams_of(self, process: ProcessView) -> Iterator[Stream]:
        recording = process.recording
        current = not (process.silent or (process.shows.timeline and process.gone))
        views = {
            g.name: view for g in recording.groups if (view := self.job.view(process, g.name)) in self.views
        }
        views = {
            name: view for name, view in views.items() if view.members and not view.parts[process].destroyed
        }
        # An op whose call is still connecting to its peers has been counted, but is on no stream yet.
        connecting = {
            Queue(w.op.group, w.op.kind, peer_of(w.op))
            for w in recording.waits
            if is_connecting(process, w.op)
        }
        for name, view in views.items():
            part, queue = view.parts[process], Queue(name)
            # torch's count has the ops from C++ in it, so it fits only a numbering that has them too.
            fits = view.native if part.hidden else not part.hides
            completed = part.completed if current and fits else None
            enqueued = view.entered(process) - (queue in connecting)
            counted = (enqueued, completed, part.completed_at_most)
            yield Stream(Actor(process, queue=queue), view, view.ops(process), *counted)
        for channel in recording.channels:
            if channel.group in views and channel.peer is not None:
                queue = Queue(channel.group, channel.kind, channel.peer)
                counts = (
                    channel.entered - (queue in connecting),
                    channel.completed if current else None,
                    channel.completed_at_most,
                )
                yield Stream(
                    Actor(process, queue=queue), views[channel.group], process.ops_on(*queue), *counts
                )

    def _known_to_have_finished(self, stream: Stream, synced: int, ran: dict[int, float]) -> int:
        by_all = min(self.enqueued_by_all(stream), stream.enqueued)
        latest = min(stream.enqueued, stream.reach.ahead_from - 1)
        is_known = stream.counted or stream.reach.may_have_reached or latest < stream.enqueued
        done = max(stream.completed or 0, 0 if is_known else by_all - FURTHEST_BEHIND)
        if stream.process.shows.every_wait and done > by_all:
            # The count follows the op that completed last, which may have overtaken one that nobody awaits.
            overtaken = stream.ops.get(by_all + 1)
            if (
                overtaken
                and overtaken.state == "open"
                and overtaken.kind != "send"
                and overtaken.name not in ROOTED
            ):
                return by_all
        part = stream.view.parts[stream.process]
        if stream.queue.kind == "collective" and stream.completed is None and part.completed is not None:
            done = max(
                done,
                part.completed - (0 if stream.view.native else part.hidden or part.completed * part.hides),
            )
        if latest > done and not (synced or ran):  # only an op's own state can tell, so pass over the rest
            ops = history.unbroken(stream.ops, range(done + 1, latest + 1))
            finished = select(ops, _has_finished)
            latest = finished[-1].seq if finished else latest - len(ops)
        for seq in range(latest, done, -1):
            op = stream.ops.get(seq)
            if op is None and stream.completed is None and not stream.view.native:
                return max(seq, done) if seq <= by_all else max(by_all, done)
            waited_for = (
                op
                and op.ended is not None
                and (op.number < synced or op.ended <= ran.get(op.stream or 0, 0.0))
            )
            if op and (_has_finished(op) or waited_for):
                return seq
        return done


def _has_finished(op: Op) -> bool:
    return op.state == "done" or op.mark == "passed"


def _position(op: Op) -> tuple[int, float, int]:
    return op.number, op.posted, op.place


def peer_of(op: Op) -> int | None:
    return None if op.kind == "collective" else op.peer


def is_connecting(process: ProcessView, op: Op) -> bool:
    """Whether a thread that is in this call may be making NCCL's connections, as a queue's first op does."""
    in_the_call = any(wait.op is op and wait.since == op.posted for wait in process.recording.waits)
    return op.seq == 1 and op.stream is not None and op.name != "barrier" and in_the_call


def _holds_up(other: Stream, op: Op) -> bool:
    """Whether one of another stream's unfinished ops surely runs before `op`."""
    if not op.stream:
        return False
    for earlier in other.unfinished():
        if (earlier.posted, earlier.place) >= (op.posted, op.place):
            return False
        one_replay = op.replayed and earlier.number == op.number
        if one_replay and earlier.branch == op.branch and 0 < earlier.joined <= op.place:
            return True
        if earlier.stream == op.stream and earlier.ended is not None and earlier.ended <= op.posted:
            return True
        # torch puts the single sends and receives between two ranks on one stream of its own.
        one_pair = op.kind != "collective" and (earlier.group, peer_of(earlier)) == (op.group, op.peer)
        are_single = not (earlier.batched or op.batched) and (
            one_replay or not (earlier.replayed or op.replayed)
        )
        if one_pair and earlier.stream is not None and are_single:
            return True
    return False


def _may_hold_up(other: Stream, op: Op) -> bool:
    earlier = takewhile(lambda each: 0 < each.number < op.number, other.unfinished())
    return not (other.op.stream and op.stream) and any(
        e.state == "enqueued" and not e.overtaken for e in earlier
    )


def _may_keep_from(other: Stream, op: Op) -> bool:
    """Whether a GPU may be in the other stream's op, and an event may have put `op` behind that."""
    first = other.op
    if other.is_ahead:
        return False
    if not first.number:  # it is from C++, so its place among the others is unknown
        return True
    if first.replayed and op.replayed and first.mark == "reached":
        return first.place <= op.place
    for earlier in takewhile(lambda each: each.posted < op.posted, other.unfinished()):
        # A collective may have been waited for through its future, which leaves no stamp.
        waited = earlier.ended or earlier.waited
        if waited <= op.posted if waited else earlier.kind == "collective":
            return True
    return False


def last_sync(process: ProcessView) -> int:
    """The number of the last stamp that shows its GPU to have finished all the ops that were waited for."""
    syncs = select(process.recording.ops[-FURTHEST_BEHIND:] if process.shows.every_wait else (), _is_sync)
    return syncs[-1].number if syncs else 0


def _is_sync(op: Op) -> bool:
    whole_stream = op.kind == "sync" and (op.name in DEVICE_SYNCS or op.name.startswith("Tensor."))
    return op.state == "done" and (whole_stream or (op.name == "barrier" and op.stream is not None))
