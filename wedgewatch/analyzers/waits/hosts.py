"""Works out what a thread waits for, from what it was observed to be in."""

import dataclasses

from msgspec.structs import replace

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import RECENT_OPS, ProcessView
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER
from wedgewatch.analyzers.observe.observation import Basis, Observation, Queue
from wedgewatch.analyzers.observe.streams import DEVICE_SYNCS, Stream, Streams, is_connecting, peer_of
from wedgewatch.analyzers.waits.blocked import Blocked, Certainty
from wedgewatch.analyzers.waits.gpu_peers import GpuPeers
from wedgewatch.analyzers.waits.peers import HostPeers, Peers
from wedgewatch.evidence.history import COMMUNICATION, UNKNOWN_OP, Op


class HostWaits:
    def __init__(self, job: Job, streams: Streams, host_peers: HostPeers, gpu_peers: GpuPeers) -> None:
        self._job, self._streams, self._host_peers, self._gpu_peers = job, streams, host_peers, gpu_peers
        self.unnamed = Peers(known=False)  # shared by the waits that don't say whom they are for

    def resolve(self, seen: Observation) -> Blocked | None:
        """None for a thread that waits for nobody."""
        call = seen.call
        if seen.state == "idle" or (call and call.kind == "idle"):
            return None
        if (
            call is None
            or call.kind in ("sync", "replay")
            or (seen.basis < Basis.STAMP and not _names_peers(call))
        ):
            return self._behind_own_ops(seen)
        process = seen.actor.process
        view = self._job.view(process, call.group)
        op = replace(call, seq=call.seq + view.shift(process)) if view and call.kind == "collective" else call
        on_host = self._host_peers.of(process, op)
        if not on_host.known and seen.basis < Basis.STAMP:
            return Blocked(seen, op, self.unnamed)
        if view not in self._streams.views or view is None or call.kind not in COMMUNICATION or seen.failed:
            return Blocked(seen, op, on_host, self._certainty(seen, op, on_host))
        if is_connecting(process, call):
            peers = self._gpu_peers.of_connection(process, op, view, on_host)
            others = call.kind != "collective" and any(peer.rank != call.peer for peer in peers.absent)
            unsure = call.batched or others
            return Blocked(seen, op, peers, Certainty.LIKELY if unsure else self._certainty(seen, op, peers))
        stream = self._streams.of[process].get(Queue(call.group, call.kind, peer_of(call)))
        if stream is None or not stream.busy or stream.next > op.seq:
            return self._behind_own_ops(seen) or Blocked(seen, op, on_host)
        # A barrier's wait lasts until the op has run. Other calls block only while the launch queue is full.
        certainty = self._certainty(seen, op, on_host) if call.name == "barrier" else Certainty.LIKELY
        return self._behind(seen, stream, certainty)

    def _certainty(self, seen: Observation, op: Op, peers: Peers) -> Certainty:
        process, view, since = seen.actor.process, peers.view, seen.since
        if seen.basis < Basis.STAMP or seen.may_end_unmet or not seen.old or op.kind == "store":
            return Certainty.LIKELY
        if (view is None or process.state == "unknown") and since:
            # Nothing shows a message under way here, so it must have had the chance to take one.
            recording = process.recording
            could_run_since = min(since.ago, process.moment(recording.thawed_at).ago)
            if (
                could_run_since - process.moment(recording.heartbeat or process.now).ago < FROZEN_AFTER / 2
                or process.silent
            ):
                return Certainty.LIKELY
        if view is not None and op.kind == "collective":
            return Certainty.SURE if view.exact else Certainty.LIKELY
        return Certainty.LIKELY if process.recording.counts_lost or peers.counts_lost else Certainty.SURE

    def _behind_own_ops(self, seen: Observation) -> Blocked | None:
        """For a thread that is in a sync or in communication of no known op, or may be."""
        process, call = seen.actor.process, seen.call
        waits = call is not None and (seen.state == "waiting" or seen.basis == Basis.STAMP)
        if not waits and (
            seen.state not in ("working", "unknown") or seen.activity in ("compiling", "sleep")
        ):
            return None
        busy = self._streams.busy(process)
        awaited = [stream for stream in busy if waits and call and _sync_awaits(call, stream)]
        holding = awaited or [stream for stream in busy if stream.is_waited_for]
        if process in self._gpu_peers.behind:
            holding = [self._gpu_peers.behind[process]]
        # Where waits are not recorded, an unfinished op on the host has to stand for one.
        every_wait = process.shows.every_wait
        on_host = self._oldest_on_host(process) if call or not every_wait else None
        if on_host and not (holding and every_wait):
            if call is None and not process.recording.timeless:
                seen = dataclasses.replace(
                    seen, since=process.moment(on_host.posted), until=process.moment(process.now)
                )
            seen = dataclasses.replace(seen, basis=seen.basis if call else Basis.COUNTER)
            return Blocked(seen, on_host, self._host_peers.of(process, on_host))
        if holding:
            certainty = self._certainty_of_sync(seen, bool(awaited)) if waits else Certainty.POSSIBLE
            stream, *others = holding[:1] if awaited else _first_of_each_cuda_stream(holding)
            return dataclasses.replace(self._behind(seen, stream, certainty), other_streams=tuple(others))
        if call is None:
            return None
        if not every_wait:
            return Blocked(seen, call, self.unnamed) if waits else None
        if not waits and (seen.activity != "compute" or not self._may_have_kernels(process)):
            return None
        return self._on_own_gpu(seen, call, Certainty.LIKELY if waits else Certainty.POSSIBLE)

    def _certainty_of_sync(self, seen: Observation, names_op: bool) -> Certainty:
        if names_op and seen.basis == Basis.STAMP and seen.old:
            return Certainty.SURE
        # A tensor's method waits for its thread's current stream, of which there is no record.
        process, call = seen.actor.process, seen.call
        is_method = (
            seen.basis == Basis.STACK and seen.activity == "sync" and call and "synchronize" not in call.name
        )
        is_lasting = is_method and seen.unmoved_for >= self._job.thresholds.stall_after
        return Certainty.LASTING if is_lasting and process.uses_one_stream else Certainty.LIKELY

    def _may_have_kernels(self, process: ProcessView) -> bool:
        return bool(process.info.gpu_uuids) and self._job.gpus.states_of(process.info) != {"idle"}

    def _behind(self, seen: Observation, stream: Stream, certainty: Certainty) -> Blocked:
        first = self._gpu_peers.first_in_line(stream)
        if seen.call is None:  # all that is known of this wait is what the stream shows
            on_stream = first.observation()
            seen = dataclasses.replace(
                seen,
                since=on_stream.since,
                until=on_stream.until,
                basis=min(on_stream.basis, seen.basis or on_stream.basis),
            )
        return Blocked(seen, first.op, self._gpu_peers.awaited_by(first), certainty, stream)

    def _on_own_gpu(self, seen: Observation, call: Op, certainty: Certainty) -> Blocked:
        """Every op could have finished. Without a count that says so, the last may still be the one."""
        streams = self._streams.of.get(seen.actor.process, {}).values()
        last = [(op, s) for s in streams if (s.completed or 0) < s.enqueued and (op := s.ops.get(s.enqueued))]
        for op, stream in sorted(last, key=lambda each: -each[0].number)[:1]:
            if op.state == "enqueued" and (peers := self._gpu_peers.of_last(stream)).absent:
                return Blocked(seen, op, peers, certainty)
        return Blocked(seen, call, Peers(), certainty)

    def _oldest_on_host(self, process: ProcessView) -> Op | None:
        """The oldest op that was posted on the host and has not finished; one that lacks a peer is first."""
        recording, job = process.recording, self._job
        views = {
            g.name: view
            for g in recording.groups
            if (view := job.view(process, g.name)) and view not in self._streams.views
        }
        ops = recording.ops[-RECENT_OPS:] if process.shows.every_wait else recording.ops
        posted = (
            [op for op in ops if op.state == "open" and op.kind in COMMUNICATION and op.group in views]
            if views
            else []
        )
        posted = [op for op in posted if not (op.kind == "collective" and views[op.group].native)]
        posted.sort(key=lambda op: op.overtaken)
        if lacking := next((op for op in posted if self._host_peers.of(process, op).absent), None):
            return lacking
        for name, view in views.items():
            if view.native:
                if hidden := next((op for op in view.ops(process).values() if op.state == "open"), None):
                    return hidden
                if not view.parts[process].native_ops and view.entered(process) > view.entered_by_all:
                    return Op(
                        UNKNOWN_OP, "collective", name, view.entered_by_all + 1, state="open", uneven=True
                    )
        return posted[0] if posted and not process.shows.every_wait else None


def _sync_awaits(sync: Op, stream: Stream) -> bool:
    """Whether a sync surely can't end before one of the stream's unfinished ops has."""
    if sync.name in DEVICE_SYNCS:
        return True
    on_its_stream = (op for op in stream.unfinished() if op.stream == sync.stream and op.state == "enqueued")
    is_named = sync.kind == "sync" and sync.stream
    return bool(is_named) and any((op.ended or 0.0) <= sync.posted for op in on_its_stream)


def _first_of_each_cuda_stream(streams: list[Stream]) -> list[Stream]:
    """Most syncs wait for one CUDA stream, and don't say which. The one that was used last comes first."""
    first: dict[int, Stream] = {}
    last_used: dict[int, float] = {}
    for stream in streams:
        for op in stream.unfinished():
            if op.state == "enqueued":
                first.setdefault(op.stream or 0, stream)
                last_used[op.stream or 0] = max(last_used.get(op.stream or 0, 0.0), op.posted)
    numbers = sorted(first.keys() - {0}, key=lambda number: -last_used[number])
    return list(dict.fromkeys(map(first.__getitem__, numbers))) if len(numbers) > 1 else streams[:1]


def _names_peers(call: Op) -> bool:
    return bool(call.group or call.on or call.any_of)
