"""The ring file's format, shared by its writer and its readers.

A word is an unsigned little-endian 64-bit integer, stored in one instruction. Whatever is larger
carries a checksum, so a reader can reject a torn copy whatever the CPU's memory ordering.
Times are nanoseconds of CLOCK_MONOTONIC, or seconds inside JSON.

The parts follow each other in this order:

    header      the preamble, then single words
    feeds       each replica's pending and progress counts
    lanes       each thread's open waits, which wrap-around never evicts
    channels    how many ops were entered and finished, for each group, peer, direction and tag bucket
    names       the text that records refer to
    status      a blob with identity, thresholds, groups, graces and notes; `RingStatus` lists its keys
    vitals      a blob from the heartbeat with stacks, exceptions and hidden ops; `RingVitals` lists its keys
    agreements  the digests of `agree`, and then those of every 64th step
    history     records; number n, counted from 1, lies in row n modulo the history's length
    busy copy   the history as it was when progress or some kind of op last ceased, safe from an idle loop
"""

import os
import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

MAGIC = b"WEDGERNG"
VERSION = 1
SUFFIX = ".ring"
PREAMBLE = struct.Struct("<8sII")  # magic, version, history length
GENERATED_JOB = re.compile("job-[0-9a-f]{8}")  # an id that the user did not choose
LAUNCHER_VARIABLE = "WEDGEWATCH_LAUNCHER"  # the id of the `wedgewatch run` that started the process
RAS_VARIABLE = "NCCL_RAS_ADDR"
TICK = 0.5  # seconds between heartbeats

# Beside a ring: a reader's request for a faulthandler dump, and the dump.
STACKS_REQUEST_SUFFIX = ".want-stacks"
STACKS_SUFFIX = ".stacks"
# The same for the tensors of `snapshot`, and the seconds that their copies may take in all.
SNAPSHOTS_REQUEST_SUFFIX = ".want-snapshots"
SNAPSHOTS_SUFFIX = ".snapshots"
SNAPSHOTS_TAKE = 2.0
CORE_DUMP_PREFIX = "gpu-core-"  # of the pipe that asks a driver for a core dump, and of the dump
DRAFT_SUFFIX = ".draft"  # a ring that is being made

# Header words.
HEARTBEAT = 2
THAWED_AT = 3
HEAD = 4  # the number of the latest record
EXIT_AT = 5
EXIT_FAILED = 6
CLOSING_AT = 7
GC_SINCE = 8
FAILED_AT = 9
NATIVE_AT = 10  # when a group's own sequence number last moved
LANES_USED = 11
FEEDS_USED = 12
CHANNELS_USED = 13
NAMES_USED = 14  # bytes
AGREE_HEAD = 15
STATUS_VERSION = 16
VITALS_VERSION = 17
AGREE_STRICT = 18  # not zero once a strict value has been recorded
WATCHDOG_TID = 19
DEVICE_STUCK_SINCE = 20  # not zero while its GPU has ops that don't finish, as far as the heartbeat can tell
AGENT_AT = 21  # this and the next two are written from outside: when the job's agent last read the ring
MAIL = 22  # changes when the agent has left something for this process to log or to call
STOPPING_AT = 23  # when `stop` began to end the job
DEVICE_MOVED_AT = 24  # when its GPU was last seen to complete an op or to reach a mark
IN_HAND = 27  # a front end's HTTP requests, and the pieces of their preparation
SCRATCH = 28  # four words that nobody reads, for the counts of stamps that have no channel
HEADER_WORDS = 32

# A record: number, op name, site, dtype, kind and flags, lane, group, peer, tag, digest, seq, bytes, posted.
# A record with no group has a JSON list of its targets as its peer. A sync's target is a stream's number.
RECORD = struct.Struct("<QHHHBBIiiIQQQ")
# Its Adler-32 and three times follow it. A time before `posted` is left from an earlier record.
CHECK, WAITED, ENDED, FAILED = 7, 8, 9, 10
KIND_OF_OP = 1  # the word with op name, site and dtype
GROUP, GROUP_MASK = 2, 0xFFFFFFFF  # the word with the group, and its bits
RECORD_WORDS = 11
NO_PEER = -1
DIGEST_FACTOR = 1_000_003
DIGEST_MASK = 0xFFFFFFFF

KINDS = ("collective", "send", "recv", "setup", "waiting", "store", "idle", "sync", "replay", "span")
COLLECTIVE, SEND, RECV, SETUP, WAITING, STORE, IDLE, SYNC, REPLAY, SPAN = range(len(KINDS))
BACKWARD = "backward"  # the name of a backward pass's span
BOUNDED_WAIT = "bounded_wait "  # a block's name, before the caller's name for the site
PARKED_THREAD = "wedgewatch-wait-"  # a thread's name, before its caller's kernel thread id
AUTOGRAD_THREAD = "pt_autograd"  # a thread's name, before its number
KNOWN_NAMES = (BACKWARD, BOUNDED_WAIT, PARKED_THREAD, AUTOGRAD_THREAD)  # readers go by these beginnings
KIND_MASK = 0x0F
UNEVEN = 0x10  # sizes may differ between ranks
DEVICE = 0x20  # the call ends when the op is enqueued
MAY_END_UNMET = 0x40  # the caller set a timeout, or the thread isn't really blocked
ON_STREAM = 0x80  # it runs on a GPU, and its tag is a stream's number with these flags:
STREAM_MASK = 0xFF  # streams are numbered from 1; 0 is any other
BATCHED = 0x100  # it is launched together with its neighbours
# The record stands for all the ops that a graph's replay has on the channel. Its size is their number,
# and its name a JSON list of runs of like ops, each as [name, dtype, root, uneven, bytes, length].
# Its dtype is [whether the ops have marks, a list of their places], each with `captures.Place`'s fields as
# [number, site, branch, joined, batched].
REPLAYED = 0x200
MARKED = 0x400  # a device mark was enqueued before it; a replay has another after it

# Beside a ring: its device marks, as 32-bit words that the GPUs write.
MARKS_SUFFIX = ".marks"
MARKS_MAGIC = b"WEDGEMRK"
MARKS_HEADER = struct.Struct("<8sQ")  # magic, and whether the words are only the heartbeat's copy
FIRST_TRIAL_MARK, TRIAL_MARKS = 4, 60  # by GPU
# By stream: twice the number of the last record that it has reached, plus one after a replay.
FIRST_STREAM_MARK = FIRST_TRIAL_MARK + TRIAL_MARKS
# By channel: how many of its ops a replay that is under way has reached.
FIRST_CHANNEL_MARK = FIRST_STREAM_MARK + STREAM_MASK + 1
MARK_WORDS = 2048
MARK_MASK = 0xFFFFFFFF

# A feed: one replica's counts. The replica's name id is stored plus one, so that zero means unused.
FEED_NAME, FEED_FLAGS, PENDING, PENDING_SINCE, PENDING_CHANGED, ZERO_AT, PROGRESS, PROGRESS_AT = range(8)
REPORTS_PENDING, FRONT_END = 1, 2
FEED_WORDS = 8
FEEDS = 128

# A lane: one thread and its open waits. Each slot is a record with its Adler-32, then these words.
LANE_TID, LANE_NAME, LANE_HEADER_WORDS = 0, 1, 2
SINCE, WAIT_DETAIL, POLLED_AT = 8, 9, 10  # the slot is open while SINCE is not zero
TIMEOUT_BIT = 1 << 16  # in WAIT_DETAIL, above the id of the site that waits
CALL_SLOT, POLL_SLOT, SLOTS = 0, 1, 12
LANE_WORDS = LANE_HEADER_WORDS + SLOTS * RECORD_WORDS
LANES = 64
SHARED_LANE = LANES - 1  # for threads beyond the table; its waits mean nothing

# A channel: a group's collectives, or one direction with one peer. The peer is stored plus one.
CHANNEL_GROUP, CHANNEL_KIND, CHANNEL_PEER, CHANNEL_TAG, ENTERED, FINISHED, DIGEST, USERS = range(8)
CHANNEL_WORDS = 8
CHANNELS = 1024
TAG_BUCKETS = 16

# An agreement: number, name, members, site, strict, step, digest, time; then its Adler-32.
AGREEMENT = struct.Struct("<QHHHHqQQ")
AGREEMENT_WORDS = 6
AGREEMENTS = 4096
# Every 64th step is kept a second time, which reaches 16 times as far back.
SPARSE_AGREEMENTS, SPARSE_STEP = 1024, 64

SITE_SEPARATOR = " > "  # between a line, the call that it made, and the library's line
NAMES_BYTES = 256 * 1024  # lines of UTF-8; an id is a line number

# A blob is JSON, written in turn to one of two areas, each headed by length, CRC-32 and version.
# The version counts the writes, and seeds the CRC.
BLOB_HEADER = struct.Struct("<IIQ")
BLOB_BYTES = 96 * 1024

# Where each part starts, in words.
FEEDS_AT = HEADER_WORDS
LANES_AT = FEEDS_AT + FEEDS * FEED_WORDS
CHANNELS_AT = LANES_AT + LANES * LANE_WORDS
NAMES_AT = CHANNELS_AT + CHANNELS * CHANNEL_WORDS
STATUS_AT = NAMES_AT + NAMES_BYTES // 8
VITALS_AT = STATUS_AT + 2 * BLOB_BYTES // 8
AGREEMENTS_AT = VITALS_AT + 2 * BLOB_BYTES // 8
SPARSE_AGREEMENTS_AT = AGREEMENTS_AT + AGREEMENTS * AGREEMENT_WORDS
HISTORY_AT = SPARSE_AGREEMENTS_AT + SPARSE_AGREEMENTS * AGREEMENT_WORDS
# The history is followed by a copy of it, taken when the process last stopped being busy.
MIN_HISTORY, MAX_HISTORY = 64, 1 << 20


def child_stem(pid: int) -> str:
    """What a worker without a ring has in place of its ring's stem, for the files of a stack dump."""
    return f"child-{pid}"


def file_size(history: int) -> int:
    return 8 * (HISTORY_AT + 2 * history * RECORD_WORDS)


def is_locked(descriptor: int) -> bool:
    """Whether the writer of this ring is alive, in whatever container. It holds a lock on the file."""
    import fcntl  # Windows has none, and `triage` runs there

    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


class PidSpace(NamedTuple):
    """A pid means something only within one of these."""

    boot_id: str
    namespace: int

    @classmethod
    def here(cls) -> "PidSpace":
        with open("/proc/sys/kernel/random/boot_id") as boot_id:
            return cls(boot_id.read().strip(), os.stat("/proc/self/ns/pid").st_ino)


STAT_STATE, STAT_START_TICKS, STAT_MEMORY, STAT_EXIT_STATUS = 0, 19, 20, 49


def stat_fields(pid: int) -> list[bytes]:
    """/proc/PID/stat from the state on. Its start time, unlike psutil's, ignores the wall clock."""
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
        fields = stat.read(2048).rpartition(b")")[2].split()
    if len(fields) <= STAT_EXIT_STATUS:  # it went between the open and the read
        raise ProcessLookupError(pid)
    return fields


def as_runs(ranks: Iterable[int]) -> list[list[int]]:
    """Ranks as [first, count, step] runs, so that a group of thousands takes a few bytes."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == 1:
            runs[-1][1:] = [2, rank - runs[-1][0]]
        elif runs and rank == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][1] += 1
        else:
            runs.append([rank, 1, 1])
    return runs
