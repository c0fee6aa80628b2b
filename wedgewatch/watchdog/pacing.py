"""Says when a job is worth a look, from the first page of each ring. Looks are what costs CPU."""

import time

from wedgewatch.analyzers.job.clock import SAMPLED_FROM
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER
from wedgewatch.collectors.jobs import backlog, run_folder
from wedgewatch.collectors.jobs.run_folder import LiveJob
from wedgewatch.collectors.rings import ring_records
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.collectors.rings.ring_records import NS
from wedgewatch.recorder import layout
from wedgewatch.watchdog import policy
from wedgewatch.watchdog.judge import Clock

# All in seconds.
LONGEST_REST = 10.0
IDLE_REST = 60.0  # while no work is pending, no clock can run out
IDLE_AFTER = 5.0
LONGEST_TICK = 3.0  # between two reads of an idle job's rings, which is where its agent's CPU goes
UNEASY_REST = 2.0  # while a process is silent or has failed, after the first ALERT_FOR of that
ALERT_FOR = 5.0
SHORT_REST = 1.0  # after a new agreement or a change of status
AGREEMENTS_SAMPLED = 32
LOOKS_IN_A_PHASE = 8  # in each `stall_after`


class Pacer:
    def __init__(self) -> None:
        self.is_idle = False  # no work is pending, and nothing has changed for a while
        self._signs: object = None
        self._changed_at = self._looked_at = self._worked_at = 0.0
        self._longest_stall = 0.0
        self._in_phase = self._is_owed = False
        self._agree_heads: dict[RingFile, int] = {}
        self._statuses: list[int] = []
        self._heads: list[int] = []

    def is_due(self, job: LiveJob) -> bool:
        now = time.monotonic()
        frozen = [_frozen_waits(ring) for ring in job.rings]
        trouble = [_trouble(ring) for ring in job.rings]
        signs = (
            frozen,
            trouble,
            [(ring.has_writer, ring.removed, ring.words[layout.EXIT_AT]) for ring in job.rings],
        )
        # Where nobody reports the pending work, any op counts as work.
        is_fed = any(ring.words[layout.FEEDS_USED] for ring in job.rings)
        heads, self._heads = self._heads, [] if is_fed else [ring.words[layout.HEAD] for ring in job.rings]
        if self._is_owed or any(map(_has_work, job.rings)) or heads != self._heads:
            self._worked_at = now
        self.is_idle = now - max(self._worked_at, self._changed_at) > IDLE_AFTER
        if signs != self._signs:
            self._signs, self._changed_at = signs, now
            return True
        # No clock can run out sooner than this, whatever has happened since the last look.
        stall_after = policy.shortest_stall(job)
        rest = _next_mark(self._longest_stall, stall_after) - self._longest_stall
        rest = IDLE_REST if self.is_idle and self._looked_at > self._worked_at else min(rest, LONGEST_REST)
        if self._in_phase:
            rest = min(rest, stall_after / LOOKS_IN_A_PHASE)
        if any(trouble):
            rest = min(rest, 0.0 if now - self._changed_at < ALERT_FOR else UNEASY_REST)
        if any(frozen) and self._looked_at < self._changed_at + FROZEN_AFTER:
            rest = min(rest, FROZEN_AFTER)  # a proof may also need the next heartbeats
        if self._new_agreements(job) or self._statuses != _statuses(job):
            rest = min(rest, SHORT_REST)
        return now - self._looked_at >= rest

    def tick(self, job: LiveJob) -> float:
        """The seconds until `is_due` should be asked again."""
        stall_after = policy.shortest_stall(job)
        return min(max(stall_after / 6, layout.TICK), LONGEST_TICK) if self.is_idle else layout.TICK

    def _new_agreements(self, job: LiveJob) -> int:
        return max(ring.words[layout.AGREE_HEAD] - self._agree_heads.get(ring, 0) for ring in job.rings)

    def agreements_to_read(self, job: LiveJob) -> int:
        """A sample, or where they are strict, all since the last look."""
        strict = any(ring.words[layout.AGREE_STRICT] for ring in job.rings)
        return AGREEMENTS_SAMPLED + strict * max(self._new_agreements(job), 0)

    def looked(self, job: LiveJob, clocks: list[Clock]) -> None:
        self._looked_at = time.monotonic()
        self._longest_stall = max((clock.stalled_for for clock in clocks), default=0.0)
        self._in_phase = any(clock.in_phase for clock in clocks)
        self._is_owed = any(clock.pending for clock in clocks)
        self._worked_at = self._looked_at if self._is_owed else self._worked_at
        self._agree_heads = {ring: ring.words[layout.AGREE_HEAD] for ring in job.rings}
        self._statuses = _statuses(job)


def _next_mark(stalled: float, stall_after: float) -> float:
    """The time on the clock by which the next look is due. Signs of work must be sampled before an alarm."""
    if stalled >= SAMPLED_FROM * stall_after:
        return stall_after
    return stall_after * SAMPLED_FROM * (1 if stalled >= FROZEN_AFTER else 2)


def _statuses(job: LiveJob) -> list[int]:
    return [ring.words[layout.STATUS_VERSION] for ring in job.rings]


def _has_work(ring: RingFile) -> bool:
    end = layout.FEEDS_AT + min(ring.words[layout.FEEDS_USED], layout.FEEDS) * layout.FEED_WORDS
    pending = ring.words[layout.FEEDS_AT + layout.PENDING : end : layout.FEED_WORDS]
    status = ring.status
    return bool(
        status.thresholds.always_busy
        or any(pending)
        or status.holdup
        or status.ending_at
        or backlog.of_front_end(ring)
    )


def _frozen_waits(ring: RingFile) -> list[int]:
    words, limit = ring.words, (ring.read_at - FROZEN_AFTER) / NS
    lanes = ring_records.lanes(words)
    slots = (
        slot
        for _, at in lanes
        for slot in range(at + layout.LANE_HEADER_WORDS, at + layout.LANE_WORDS, layout.RECORD_WORDS)
    )
    opened = [
        words[slot + layout.SINCE]
        for slot in slots
        if 0 < words[slot + layout.SINCE] < limit and _kind(words[slot + layout.KIND_OF_OP]) != layout.IDLE
    ]
    if 0 < words[layout.DEVICE_STUCK_SINCE] < limit:
        opened.append(words[layout.DEVICE_STUCK_SINCE])
    # A thread that ends can complete a proof, and a sync counts once it has lasted `stall_after`.
    long_ago = limit - (ring.status.thresholds.stall_after + FROZEN_AFTER) / NS
    return opened and [*opened, len(lanes), max(opened) < long_ago]


def _kind(word: int) -> int:
    """From the word of a record that ends with its flags and its lane."""
    return word >> 48 & layout.KIND_MASK


def _trouble(ring: RingFile) -> tuple[int, ...]:
    silent = ring.read_at - ring.time_of(layout.HEARTBEAT) > 2 * layout.TICK
    if silent and ring.has_writer is False and not run_folder.is_essential(ring):
        silent = ring.read_at - ring.time_of(layout.HEARTBEAT) < LONGEST_REST  # a helper may simply be done
    failed_at = ring.words[layout.FAILED_AT]
    recent_failure = failed_at and ring.read_at - failed_at * NS < LONGEST_REST
    return (silent, failed_at) if silent or recent_failure else ()
