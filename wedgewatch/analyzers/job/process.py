"""One process of the job, with its evidence indexed and the questions that every rule asks of it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

from wedgewatch.analyzers.job import coverage, history
from wedgewatch.analyzers.job.timeline import NEWS_ERROR, SILENT_AFTER, Moment
from wedgewatch.analyzers.stacks import frames
from wedgewatch.analyzers.stacks.frame_table import HELPER_MODULE, HELPER_THREAD
from wedgewatch.analyzers.stacks.series import Series, series_of
from wedgewatch.evidence.history import (
    BACKWARD,
    COMMUNICATION,
    TAG_BUCKETS,
    Channel,
    Op,
    Recording,
    Thread,
    Thresholds,
    Wait,
)
from wedgewatch.evidence.process import Process, RunState, Status
from wedgewatch.evidence.stacks import Stack, StackDump
from wedgewatch.evidence.table import column

RECENT_OPS = 64
_TORN_IN_A_ROW = 16
_NO_STATUS = Status()


class ProcessView:
    def __init__(self, info: Process, unseen: bool = False) -> None:
        self.info = info
        self.id, self.rank, self.world, self.host = info.id, info.rank, info.world, info.host
        self.unseen = unseen  # a rank that others name, and of which nothing was seen
        self.recorded = info.recording is not None
        self.recording = info.recording or Recording()
        self.shows = coverage.of(info.recording)
        self.now = self.recording.seen_at
        self.state: RunState = self.status.state
        if self.state == "unknown" and any(dump.found_stopped for dump in info.dumps):
            self.state = "stopped"
        self.remote = info.news_age is not None  # on another host, and known from that host's news
        # A live process on another host is shown as it was; a dead one has not changed since.
        self.lag = 0.0 if self.gone else info.news_age or 0.0
        self.error = math.inf if info.read_apart else NEWS_ERROR * self.remote
        # `Job` sets these five, since they depend on the other processes.
        self.read_ago = self.lag  # with how long the rest of its host's rings took to read
        self.stopped = False  # for long enough to count
        self.needed = self.rank is not None or bool(info.role)  # the job can't do without it
        self.launched_less = False  # collectives than a peer, counting those that no stamp shows
        self.peers_train_on: set[str] = set()  # the names of their threads

    def __repr__(self) -> str:
        return f"<{self.id} rank {self.rank}>"

    @property
    def uses_one_stream(self) -> bool:
        """Whether its recent ops on a GPU were all on one CUDA stream."""
        return len({op.stream for op in self.recording.ops[-RECENT_OPS:]} - {None}) == 1

    def age(self, time: float) -> float:
        """How long before it was read a time on its own clock was."""
        return max(self.now - time, 0.0)

    def moment(self, time: float) -> Moment:
        """The place on the job's timeline of a time on its own clock."""
        return Moment(self.age(time) + self.read_ago, self.error, self.host)

    @property
    def sort_key(self) -> tuple[bool, int, str]:
        return self.rank is None, self.rank or 0, self.id

    @property
    def known(self) -> bool:
        """Something shows what it is doing, or was."""
        return self.recorded or bool(self.info.dumps or self.info.profile)

    @property
    def out(self) -> bool:
        """It does its part of no op, whatever its last stamp says."""
        return self.stopped or self.gone or (self.failure is not None and self.failure.kind in COMMUNICATION)

    @property
    def gone(self) -> bool:
        return self.state == "gone"

    @property
    def runs(self) -> bool:
        """Whether it was on a CPU at the latest look. Without a timeline, that may be a stack's."""
        stack = None if self.shows.timeline else self.stack()
        return self.state == "running" or bool(stack and stack.active)

    @property
    def status(self) -> Status:
        """What the kernel says of it. All fields are empty where nobody has asked."""
        return self.info.status or _NO_STATUS

    @property
    def wants_a_core(self) -> bool:
        """Whether it was measured to run, or to be ready to, for most of the time."""
        return (self.status.cpu_cores or 0) + (self.status.run_queue_share or 0) > 0.5

    @property
    def since_thaw(self) -> float:
        """Seconds since it last ran again after being frozen. Infinite if it never was."""
        return self.age(self.recording.thawed_at) if self.recording.thawed_at else math.inf

    @property
    def gpu_has_just_moved(self) -> bool:
        """Whether its GPU has completed an op or reached a mark just now."""
        moved_at = self.recording.device_moved_at
        return bool(moved_at) and self.age(moved_at) < SILENT_AFTER

    @property
    def thresholds(self) -> Thresholds:
        return self.recording.thresholds or Thresholds()

    @property
    def silence(self) -> float:
        """Seconds since its watchdog thread last ran."""
        beat = self.recording.heartbeat
        return 0.0 if beat is None else self.age(beat)

    @property
    def silent(self) -> bool:
        return self.silence > SILENT_AFTER

    @cached_property
    def last_sign(self) -> float:
        """The last moment at which it is known to have run."""
        recording = self.recording
        stamps = (op.ended or op.waited or op.posted for op in recording.ops[-RECENT_OPS:])
        return max(
            recording.heartbeat or 0.0, recording.exit_at, *stamps, *(f.progress_at for f in recording.feeds)
        )

    @property
    def last_moment(self) -> Moment:
        return self.moment(self.last_sign)

    @cached_property
    def quiet_since(self) -> float:
        """When it last posted or finished an op, from Python or from C++."""
        last = max(
            (op.ended or op.posted for op in self.recording.ops[-1:]), default=self.recording.started_at
        )
        return max(last, self.recording.native_at)

    @cached_property
    def failure(self) -> Op | None:
        """The first of the failed ops with which its communication ends, if it does."""
        first = None
        for op in reversed(self.recording.ops[-RECENT_OPS:]):
            if op.state in ("failed", "rejected") and (op.group or op.on or op.any_of):
                first = op
            elif op.kind in COMMUNICATION and op.state != "open":
                break
        # A wait of the program's own may time out as a matter of course.
        moved_on = first and any(feed.progress_at > (first.ended or 0.0) for feed in self.recording.feeds)
        return None if first and first.kind == "waiting" and moved_on else first

    @property
    def died_in(self) -> list[Op]:
        """The ops that it had posted and not finished when it went, whether or not it waited for them."""
        recent = self.recording.ops[-RECENT_OPS:] if self.gone else ()
        return [op for op in recent if op.state == "open" and op.kind in COMMUNICATION]

    @cached_property
    def replica(self) -> str:
        """The one that it was installed in, or else the only one whose work it reports."""
        reported = {
            feed.replica for feed in self.recording.feeds if feed.pending is not None and not feed.front_end
        }
        return self.info.replica or (reported.pop() if len(reported) == 1 else "")

    @property
    def left_cleanly(self) -> bool:
        """Whether it ended well. `sys.exit(3)` leaves the clean mark too, so the exit code counts."""
        return self.recording.exit == "clean" and not self.status.exit_code

    @cached_property
    def unbroken_ops(self) -> Sequence[Op]:
        """The latest ops, without the busy history that was kept from before a stretch that is lost."""
        numbers = column(self.recording.ops, "number")
        holes = (i for i in range(len(numbers) - 1, 0, -1) if numbers[i] - numbers[i - 1] > _TORN_IN_A_ROW)
        return self.recording.ops[next(holes, 0) :]

    @cached_property
    def channels(self) -> dict[tuple[str, str, int | None, int], Channel]:
        return {(c.group, c.kind, c.peer, c.tag % TAG_BUCKETS): c for c in self.recording.channels}

    @cached_property
    def _ops_by_channel(self) -> dict[history.ChannelKey, Mapping[int, Op]]:
        return history.by_channel(self.recording)

    def ops_on(
        self, group: str, kind: str = "collective", peer: int | None = None, tag: int = 0
    ) -> Mapping[int, Op]:
        """By sequence number."""
        return self._ops_by_channel.get((group, kind, peer, tag % TAG_BUCKETS), {})

    @cached_property
    def stamped_waits(self) -> dict[int, Wait]:
        """Each thread's innermost open stamp."""
        waits = self.recording.waits
        return {wait.thread: wait for wait in sorted(waits, key=lambda wait: not wait.inferred)}

    @cached_property
    def main_thread(self) -> int:
        """-1 for a main thread that has never stamped."""
        threads = self.recording.threads
        return next((thread.id for thread in threads if thread.main), -1) if threads else 0

    @cached_property
    def side_threads(self) -> dict[int, float]:
        """When each was first seen, of the threads beside the main one that may run the user's code."""
        ids = {thread.tid: thread.id for thread in self.recording.threads}
        return {
            ids.get(thread.tid, -thread.tid): thread.since
            for thread in self.recording.side_threads
            if not (HELPER_THREAD.search(thread.name) or HELPER_MODULE.match(thread.runs))
        }

    @cached_property
    def own_stacks(self) -> list[Stack]:
        """Those that it has reported itself, which are from the moment of its ring."""
        return next((dump.stacks for dump in self.info.dumps if dump.is_of_recording), [])

    @cached_property
    def main_is_joining(self) -> bool:
        """Its main thread only waits for other threads to end."""
        innermost = [f for stack in self.own_stacks if stack.tid == self.info.pid for f in stack.frames[:2]]
        return any(f.file.endswith("threading.py") and f.function in ("join", "_shutdown") for f in innermost)

    @cached_property
    def _recent_ops(self) -> list[Op]:
        """Of the threads that are alive, and may be at work."""
        live = {thread.id for thread in self.recording.threads} or set(self.stamped_waits)
        if self.main_is_joining and live - {self.main_thread}:
            live.discard(self.main_thread)
        return [op for op in self.recording.ops[-RECENT_OPS:] if op.thread in live and op.kind != "setup"]

    @cached_property
    def training_thread(self) -> Thread | None:
        """The one that made the latest backward pass."""
        latest = next((op for op in reversed(self._recent_ops) if op.name == BACKWARD), None)
        return next((each for each in self.recording.threads if latest and each.id == latest.thread), None)

    @cached_property
    def working_thread(self) -> int:
        """The thread that trains, or does most of its communication. Below -1 it is minus a kernel id."""
        if self.training_thread:
            return self.training_thread.id
        recent = self._recent_ops
        counts = Counter(op.thread for op in [op for op in recent if op.kind in COMMUNICATION] or recent)
        usual = self.main_thread if self.recording.threads else next(iter(self.stamped_waits), 0)
        usual = max(counts, key=lambda thread: (counts[thread], thread == self.main_thread), default=usual)
        stamps_tell = any(op.kind != "store" for op in recent) and not any(
            g.hides for g in self.recording.groups
        )
        if stamps_tell or usual in self.stamped_waits or (tid := self._unstamped_worker()) is None:
            return usual
        return next((thread.id for thread in self.recording.threads if thread.tid == tid), -tid)

    def _unstamped_worker(self) -> int | None:
        """The kernel id of a thread that does the work beside the main one, by its process's own report."""
        main = next((stack for stack in self.own_stacks if stack.tid == self.info.pid), None)
        others = [stack for stack in self.own_stacks if stack is not main]
        if main is None or not others or frames.runs_the_model(main):
            return None
        found = next((stack for stack in others if stack.thread_name in self.peers_train_on), None)
        found = found or frames.takes_over_from(main, others) or (others[0] if self.main_is_joining else None)
        return found.tid if found else None

    @cached_property
    def series(self) -> Series:
        """Its dumps and its profile, as one series of looks at the thread that matters."""
        return series_of(self.info)

    def stack(self, thread: int | None = None) -> Stack | None:
        """A thread's latest stack. Its own report comes first while current, being of the ring's moment."""
        dumps = [dump for dump in reversed(self.info.dumps) if dump.stacks]
        current = not self.silent and self.state not in ("stopped", "traced")
        latest = max(dumps, key=lambda dump: dump.at or math.inf, default=None)
        current |= latest is not None and latest.is_of_recording and latest.at is not None
        dumps.sort(key=lambda dump: dump.is_of_recording != current)
        return self.stack_in(dumps[0], thread) if dumps else None

    def stack_in(self, dump: StackDump, thread: int | None = None) -> Stack | None:
        tid = self.tid(thread)
        own = next((stack for stack in dump.stacks if tid and stack.tid == tid), None)
        return own or frames.main_stack(dump)

    def tid(self, thread: int | None = None) -> int | None:
        wanted = self.working_thread if thread is None else thread
        if wanted < -1:
            return -wanted
        return next((known.tid for known in self.recording.threads if known.id == wanted), None)
