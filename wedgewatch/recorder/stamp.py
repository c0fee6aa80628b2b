"""The hot path: everything that writes a record, a count or an open wait."""

from time import monotonic_ns
from zlib import crc32

from wedgewatch.recorder.layout import (
    CHECK,
    DIGEST,
    DIGEST_FACTOR,
    DIGEST_MASK,
    ENDED,
    ENTERED,
    FAILED,
    FAILED_AT,
    FEED_FLAGS,
    FINISHED,
    FRONT_END,
    HEAD,
    HISTORY_AT,
    PENDING,
    PENDING_CHANGED,
    PENDING_SINCE,
    POLL_SLOT,
    POLLED_AT,
    PROGRESS,
    PROGRESS_AT,
    RECORD,
    RECORD_WORDS,
    REPORTS_PENDING,
    SINCE,
    WAIT_DETAIL,
    WAITED,
    ZERO_AT,
)
from wedgewatch.recorder.ring import Ring
from wedgewatch.recorder.tables import Channel, Lane

# The record's number, its place in the history, its bytes, their CRC, its site and its channel.
Ticket = tuple[int, int, bytes, int, int, Channel | None]

_pack = RECORD.pack
_SIZE = RECORD.size


def enter(
    lane: Lane,
    slot: int,
    channel: Channel | None,
    name: int,
    site: int,
    dtype: int,
    flags: int,
    peer: int,
    tag: int,
    nbytes: int,
    signature: int,
) -> Ticket:
    """Counts the op as entered, adds it to the history and opens `slot`."""
    ring = lane.ring
    words = ring.words
    number = lane.tables.next_record()
    position = number % ring.history
    if not position % (ring.history >> 2):
        lane.tables.keep_busy_history(position)
    if channel is None:
        group = seq = digest = 0
    else:
        # No call lies between reading and writing these, so no other thread can run in between.
        group = channel.group
        row = channel.at
        words[row + ENTERED] = seq = words[row + ENTERED] + 1
        words[row + DIGEST] = digest = (words[row + DIGEST] * DIGEST_FACTOR + signature) & DIGEST_MASK
    now = monotonic_ns()
    record = _pack(number, name, site, dtype, flags, lane.index, group, peer, tag, digest, seq, nbytes, now)
    check = crc32(record)
    at = HISTORY_AT + position * RECORD_WORDS
    memory = ring.bytes
    start = 8 * at
    memory[start : start + _SIZE] = record
    words[at + CHECK] = check
    words[HEAD] = number
    start = 8 * slot
    memory[start : start + _SIZE] = record
    words[slot + CHECK] = check
    words[slot + SINCE] = now
    return number, at, record, check, site, channel


def await_(lane: Lane, slot: int, ticket: Ticket, detail: int) -> None:
    """Opens `slot` for a wait on an op that was entered earlier."""
    number, at, record, check, _, _ = ticket
    ring = lane.ring
    words = ring.words
    now = monotonic_ns()
    if words[slot] != number:
        ring.bytes[8 * slot : 8 * slot + _SIZE] = record
        words[slot + CHECK] = check
    words[slot + WAIT_DETAIL] = detail
    words[slot + SINCE] = now
    if words[at] == number:
        words[at + WAITED] = now


def finish(ring: Ring, ticket: Ticket) -> None:
    number, at, _, _, _, channel = ticket
    words = ring.words
    if channel is not None:
        words[channel.at + FINISHED] += 1
    if words[at] == number:  # or the history has wrapped around since
        words[at + ENDED] = monotonic_ns()


def mark_ended(ring: Ring, ticket: Ticket) -> None:
    """For an op that was seen to complete, and whose `wait()` may or may not follow."""
    if ring.words[ticket[1]] == ticket[0]:
        ring.words[ticket[1] + ENDED] = monotonic_ns()


def fail(ring: Ring, ticket: Ticket) -> None:
    number, at, _, _, _, channel = ticket
    words = ring.words
    now = monotonic_ns()
    if words[at] == number:
        words[at + FAILED] = now
    if channel is not None:
        words[FAILED_AT] = now


def reject(ring: Ring, ticket: Ticket, signature: int) -> None:
    """Takes back the count of a call that raised before it posted anything."""
    fail(ring, ticket)
    channel = ticket[5]
    if channel is not None:
        words = ring.words
        inverse = pow(DIGEST_FACTOR, -1, DIGEST_MASK + 1)
        words[channel.at + ENTERED] -= 1
        words[channel.at + DIGEST] = (words[channel.at + DIGEST] - signature) * inverse & DIGEST_MASK


def poll(lane: Lane, ticket: Ticket, detail: int) -> None:
    """Shows that the thread keeps asking whether an op has completed."""
    slot = lane.slot(POLL_SLOT)
    words = lane.ring.words
    if words[slot] != ticket[0] or not words[slot + SINCE]:
        await_(lane, slot, ticket, detail)
    words[slot + POLLED_AT] = monotonic_ns()


def add_progress(ring: Ring, feed: int, amount: int) -> None:
    words = ring.words
    words[feed + PROGRESS_AT] = monotonic_ns()
    words[feed + PROGRESS] += amount


def set_pending(ring: Ring, feed: int, count: int, front_end: bool) -> None:
    words = ring.words
    now = monotonic_ns()
    before = words[feed + PENDING]
    if count != before:
        if not before or not count:
            # Cleared while nothing is pending, so no reader can pair new work with an old start.
            words[feed + PENDING_SINCE] = now if count else 0
        words[feed + PENDING_CHANGED] = now
        words[feed + PENDING] = count
    if not count:
        words[feed + ZERO_AT] = now
    words[feed + FEED_FLAGS] = REPORTS_PENDING | FRONT_END if front_end else REPORTS_PENDING
