"""Puts the parts that were copied from a ring together as a recording."""

from typing import NamedTuple

from msgspec.structs import replace

from wedgewatch.collectors.rings import autograd_threads, bounded_waits
from wedgewatch.collectors.rings import ring_records as decode
from wedgewatch.collectors.rings.mark_words import MarkWords
from wedgewatch.collectors.rings.ring_records import NS, Names
from wedgewatch.collectors.rings.ring_status import RingStatus, RingVitals
from wedgewatch.evidence.history import TAG_BUCKETS, Channel, Feed, Group, Op, Recording
from wedgewatch.recorder import layout


class Tables(NamedTuple):
    words: "memoryview[int]"  # the header, the feeds and the lanes
    status: RingStatus
    vitals: RingVitals
    names: Names
    counts: bytes
    history: bytes
    agreed: bytes
    marks: MarkWords | None


def as_recording(tables: Tables, now: float, whole: bool) -> Recording:
    """Decodes the tables. `whole` says that all of the history was copied."""
    words, status, vitals, names, counts, history, agreed, marks = tables
    group_names = Names({serial: entry.name for serial, entry in status.groups.items()})
    by_serial = _groups(status, vitals)
    groups, channels = (
        list(by_serial.values()),
        decode.channels(counts, by_serial, vitals.transfers_completed, vitals.transfers_completed_at_most),
    )
    ops = decode.ops(history, names, group_names, marks)
    _update_digests(groups, channels, ops, whole)
    ended = words[layout.EXIT_AT]
    recording = Recording(
        stamp=status.stamp,
        seen_at=now,
        wall_offset=status.wall_offset,
        started_at=status.started_at,
        heartbeat=words[layout.HEARTBEAT] * NS,
        thawed_at=words[layout.THAWED_AT] * NS,
        exit=("failed" if words[layout.EXIT_FAILED] else "clean") if ended else None,
        exit_at=ended * NS,
        closing_at=words[layout.CLOSING_AT] * NS,
        gc_since=words[layout.GC_SINCE] * NS or None,
        native_at=words[layout.NATIVE_AT] * NS,
        device_moved_at=words[layout.DEVICE_MOVED_AT] * NS,
        device_marks=status.device_marks if marks or status.device_marks == "off" else "",
        left=status.left or vitals.left,
        counts_lost=status.counts_lost,
        thresholds=status.thresholds,
        clock_off=status.clock_off,
        switched_off=status.off,
        threads=decode.threads(words, names, status.pid),
        side_threads=vitals.side_threads,
        groups=groups,
        channels=channels,
        plan=[Group(step.name, decode.expand(step.members)) for step in status.plan],
        feeds=_with_reports(decode.feeds(words, names, now), status, vitals),
        graces=status.graces,
        notes=status.notes,
        raised=status.raised or vitals.raised,
        dead_threads=status.dead_threads,
        waits=decode.waits(words, names, group_names, now),
        agreements=decode.agreements(agreed, names),
        ops=ops,
        stable=vitals.stable,
        in_hand=words[layout.IN_HAND],
        loop_watched=status.loop_watched,
        holdup=status.holdup,
        ending_at=status.ending_at,
        lost=status.lost,
    )
    autograd_threads.fold(recording)
    bounded_waits.join_pieces(recording)
    return recording


def _with_reports(feeds: list[Feed], status: RingStatus, vitals: RingVitals) -> list[Feed]:
    """A router has no count of its own, and like a front end it only hands work out."""
    counted = {feed.replica for feed in feeds}
    feeds += [Feed(replica, front_end=True) for replica in vitals.routed if replica not in counted]
    for feed in feeds:
        feed.spells, feed.routed = vitals.spells.get(feed.replica, []), vitals.routed.get(feed.replica, [])
        feed.queue = status.queues.get(feed.replica)
    return feeds


def _groups(status: RingStatus, vitals: RingVitals) -> dict[int, Group]:
    return {
        serial: Group(
            entry.name,
            decode.expand(entry.members),
            entry.label,
            entry.backend,
            first_seq=entry.first_seq,
            destroyed=entry.destroyed,
            completed=vitals.completed.get(serial),
            completed_at_most=vitals.completed_at_most.get(serial),
            hides=serial in vitals.hiding,
            hidden=vitals.hidden.get(serial),
            native_ops=[replace(op, group=entry.name) for op in vitals.native_ops.get(serial, ())],
        )
        for serial, entry in status.groups.items()
    }


def _update_digests(groups: list[Group], channels: list[Channel], ops: list[Op], whole: bool) -> None:
    """Takes digests from the latest ops. A channel's own is current only once its ops leave the history."""
    latest: dict[tuple[object, ...], int | None] = {}
    for op in ops:
        if op.group and op.state != "rejected":
            way = () if op.kind == "collective" else (op.peer, op.tag % TAG_BUCKETS)
            latest[op.group, op.kind, op.seq, way] = op.digest
    for group in groups:
        key = (group.name, "collective", group.entered, ())
        group.digest = latest.get(key, group.digest if whole else None)
    for channel in channels:
        place = (channel.group, channel.kind, channel.entered, (channel.peer, channel.tag))
        channel.digest = latest.get(place, channel.digest if whole else None)
