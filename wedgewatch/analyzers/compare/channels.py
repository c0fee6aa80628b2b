"""Compares sends with the messages taken, and finds the stage of a pipeline at which the counts part."""

from dataclasses import dataclass
from operator import attrgetter

from wedgewatch.analyzers.job import history
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.observation import Queue
from wedgewatch.analyzers.observe.streams import Streams
from wedgewatch.analyzers.report.phrases import count, who
from wedgewatch.analyzers.waits.blocked import Blocked
from wedgewatch.evidence.history import TAG_BUCKETS, Channel

IN_FLIGHT = 16  # a stage's inbound count may be this far ahead and still belong to the same stream
MOST_LINES = 8


@dataclass
class Boundary:
    stage: ProcessView
    ahead_by: int  # messages that it has taken beyond the awaited one
    text: str


def count_lines(streams: Streams, waits: list[Blocked]) -> list[str]:
    """Describes each channel that somebody waits on, and each with a send that has not been taken."""
    job = streams.job
    awaited = {(b.process, b.op.group, b.op.kind, b.op.peer, b.op.tag % TAG_BUCKETS) for b in waits}
    lines: dict[tuple[ProcessView, ProcessView, str, int], str] = {}
    for process in job.processes:
        for (group, kind, rank, tag), channel in process.channels.items():
            if rank is None:
                continue
            (peer,) = job.find(process, rank)
            sender, receiver = (process, peer) if kind == "send" else (peer, process)
            sends = sender.channels.get((group, "send", receiver.rank, tag))
            receives = receiver.channels.get((group, "recv", sender.rank, tag))
            sent = sends.entered if sends else 0
            taken = _taken(streams, receiver, receives) if receives else 0
            ops = process.ops_on(group, kind, rank, tag)
            latest = ops.get(sent) if sent > taken else None
            stuck = latest is not None and process.age(latest.posted) > 1
            if not peer.unseen and ((process, group, kind, rank, tag) in awaited or stuck):
                view = job.view(process, group)
                tags = sorted(set(history.derive(ops, attrgetter("tag"))) or {channel.tag})
                where = (view.title if view else group) + (
                    f", tag {tags[0]}" if len(tags) == 1 and tags[0] else ""
                )
                lines[sender, receiver, group, tag] = (
                    f"Channel {sender.rank} -> {receiver.rank} on {where}:"
                    f" {count(sent, 'send')} entered, {taken:,} taken."
                )
    found = list(lines.values())
    if len(found) > MOST_LINES:
        found[MOST_LINES:] = [f"{len(found) - MOST_LINES} more channels."]
    return found


def _taken(streams: Streams, process: ProcessView, channel: Channel) -> int:
    stream = streams.of.get(process, {}).get(Queue(channel.group, channel.kind, channel.peer))
    if stream and history.select(stream.ops, attrgetter("replayed")):  # torch's count leaves these out
        return stream.next - 1
    return channel.finished if channel.completed is None else channel.completed


def boundary(streams: Streams, starved: Blocked) -> Boundary | None:
    """Follows the message that a receive waits for upstream, to the last stage that had it."""
    op = starved.op
    if op.kind != "recv" or op.peer is None or not starved.peers.absent:
        return None
    visited, downstream, stage = {starved.process}, starved.process, starved.peers.absent[0]
    while stage not in visited:
        visited.add(stage)
        inbound = [c for c in stage.recording.channels if c.kind == "recv" and c.peer is not None]
        inbound = [c for c in inbound if c.peer != downstream.rank] or inbound
        if not inbound:
            return None
        counts = [(c, _taken(streams, stage, c)) for c in inbound]
        channel, taken = min(counts, key=lambda pair: _distance(pair[0], pair[1], starved))
        if op.seq <= taken <= op.seq + IN_FLIGHT:
            return Boundary(
                stage,
                taken - op.seq,
                f"The counts part at {who([stage])}:"
                f" it has taken {count(taken, 'message')} from rank"
                f" {channel.peer}, and #{op.seq} has not gone on to {who([downstream])}.",
            )
        downstream, stage = stage, streams.job.find(stage, channel.peer or 0)[0]
    return None


def _distance(channel: Channel, taken: int, starved: Blocked) -> tuple[bool, bool, int]:
    op = starved.op
    gap = abs(taken - op.seq)
    return gap > IN_FLIGHT, (channel.group, channel.tag) != (op.group, op.tag % TAG_BUCKETS), gap


def first_boundary(streams: Streams, waits: list[Blocked]) -> Boundary | None:
    receives = sorted((b for b in waits if b.op.kind == "recv"), key=lambda blocked: -blocked.lasted)
    found = _first_of(streams, receives)
    # A stage that is itself starved, by one whose counts fit better, only passes the lack on.
    while found:
        upstream = _first_of(streams, [blocked for blocked in receives if blocked.process is found.stage])
        if upstream is None or upstream.ahead_by >= found.ahead_by:
            break
        found = upstream
    return found


def _first_of(streams: Streams, receives: list[Blocked]) -> Boundary | None:
    return next(filter(None, (boundary(streams, blocked) for blocked in receives[:MOST_LINES])), None)
