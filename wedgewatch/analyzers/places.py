"""Where each process is, as far as its stacks tell."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from wedgewatch.analyzers.frames import Activity, activity, is_parked, main_stack, user_frame
from wedgewatch.evidence.process import Process
from wedgewatch.evidence.stacks import Frame, Profile, Stack, StackDump

STEADY_SHARE = 0.9  # of a profile's samples
FEWEST_PROFILE_SAMPLES = 10

_WAITS = ("communication", "sync", "launch")
_ENGINE = re.compile(r"(?i)vllm|sglang")
_ENGINE_LOOPS = ("worker_busy_loop", "run_scheduler_process", "run_busy_loop")
_ENGINE_SERVICES = ("run_engine_core", "run_detokenizer_process", "launch_server", "run_uvicorn")
_ENGINE_SERVICE_TITLE = re.compile(r"EngineCore|detokenizer|tokenizer|APIServer|[Cc]oordinator|_controller")
# Launchers, data loaders' workers and the like, which belong to a job but are no ranks.
_HELPER_FILE = re.compile(
    r"elastic/agent/|launcher/(?:api|launch|runner)\.py|resource_tracker|compile_worker/"
)
_HELPER_FUNCTIONS = ("_worker_loop", "start_processes", "launch_agent")
_HELPER_TITLE = re.compile(r"torchrun|torch\.distributed\.(?:run|launch)|resource_tracker|pt_data_worker")
_MAY_COMMUNICATE = re.compile(r"recv|send|comm(?!and|it|on)|sync|reduce|gather")
_IN_TORCH = re.compile(r"torch/.*\.py$|c10d\w*\.py$")
_TIMED_OUT = re.compile(r"(?i)timed? ?out")
_FROM_BACKEND = re.compile(r"gloo/|Dist(?:Backend|Store|Network)Error|NCCL|monitoredBarrier")
_LOST_PEER = re.compile(
    r"^Connection (?:closed|reset) by peer|^Read error \[|gloo/.*(?:by peer|Read error|closure)"
)
_INTERRUPTED = re.compile(r"KeyboardInterrupt|SignalException|SystemExit")


@dataclass(eq=False)
class Place:
    process: Process
    stacks: list[Stack]  # of the thread that matters, oldest first
    profiled: bool = False  # the last stack is a profile's commonest
    share: float = 0.0  # of the profile, at that stack
    communicating_share: float = 0.0

    @cached_property
    def stack(self) -> Stack | None:
        return self.stacks[-1] if self.stacks else None

    @cached_property
    def error(self) -> str:
        return self.process.dumps[-1].error if self.process.dumps else ""

    @cached_property
    def timed_out(self) -> bool:
        return self.waits and bool(_TIMED_OUT.search(self.error))

    @cached_property
    def lost_peer(self) -> bool:
        return bool(_LOST_PEER.search(self.error))

    @cached_property
    def raised(self) -> bool:
        """It failed on its own, and not for want of a peer or because somebody ended it."""
        return bool(self.error) and not self.waits and not _INTERRUPTED.search(self.error)

    @cached_property
    def doing(self) -> Activity | None:
        if (
            self.lost_peer
            or _FROM_BACKEND.search(self.error)
            or any(dump.source == "log" for dump in self.process.dumps[-1:])
        ):
            return "communication"
        return activity(self.stack) if self.stack else None

    @cached_property
    def waits(self) -> bool:
        return self.doing in _WAITS

    @cached_property
    def state(self) -> str:
        return self.process.status.state if self.process.status else "unknown"

    @cached_property
    def stopped(self) -> bool:
        return self.state == "stopped" or any(dump.found_stopped for dump in self.process.dumps)

    @cached_property
    def parked(self) -> bool:
        if self.stack is None or not is_parked(self.stack):
            return False
        if self.doing != "compute":
            return True
        # Asleep in an unknown C call: a sleep or a lock, but `work.wait()` and a thread pool look the same.
        innermost = next((frame for frame in self.stack.frames if not frame.native), None)
        if innermost is None or innermost is not self.frame or self.in_engine:
            return False
        return not _MAY_COMMUNICATE.search(innermost.function.lower())

    @cached_property
    def frame(self) -> Frame | None:
        return user_frame(self.stack) if self.stack else None

    @cached_property
    def call(self) -> str:
        """The function of torch that the program has called, else its own if the name tells."""
        if self.stack is None or self.doing == "compute":
            return ""
        frames = self.stack.frames
        inside = frames[: frames.index(self.frame)] if self.frame else frames[:1]
        names = [frame.function.rpartition(".")[2] for frame in inside if _IN_TORCH.search(frame.file)]
        own = self.frame.function.rpartition(".")[2] if self.frame else ""
        public = (name for name in reversed(names) if name != "wrapper" and name[:1] not in "_<")
        return next(public, own if _MAY_COMMUNICATE.search(own) else "")

    @cached_property
    def steady_for(self) -> int:
        """How many of the latest samples are at one place. A steady profile counts as three."""
        dumped = self.stacks[:-1] if self.profiled else self.stacks
        keys = [_key(stack) for stack in reversed(dumped)]
        count = next((n for n, key in enumerate(keys) if key != keys[0]), len(keys))
        return (max(count, 3) if self.share >= STEADY_SHARE else 0) if self.profiled else count

    @cached_property
    def moved(self) -> bool:
        return self.share < STEADY_SHARE if self.profiled else len(self.stacks) > 1 and self.steady_for == 1

    @cached_property
    def never_waited(self) -> bool:
        if self.profiled:
            return self.communicating_share == 0
        return len(self.stacks) > 2 and all(activity(stack) not in _WAITS for stack in self.stacks[-3:])

    @cached_property
    def in_engine(self) -> bool:
        frames = self.stack.frames if self.stack else []
        return bool(_ENGINE.search(self.process.name)) or any(
            _ENGINE.search(frame.file) or frame.function.endswith(_ENGINE_LOOPS) for frame in frames
        )

    @cached_property
    def is_helper(self) -> bool:
        frames = self.stack.frames if self.stack else []
        if any(frame.function.endswith("_worker_loop") for frame in frames):
            return True
        if self.process.rank is not None or self.waits:
            return False
        return bool(_HELPER_TITLE.search(self.process.name)) or _is_parent_of_ranks(frames)

    @cached_property
    def is_rank(self) -> bool:
        """As opposed to a helper, or an engine's front end or core."""
        if self.is_helper:
            return False
        if self.process.rank is not None or not self.in_engine:
            return True
        frames = self.stack.frames if self.stack else []
        if any(frame.function.endswith(_ENGINE_LOOPS[:2]) for frame in frames):
            return True
        service = any(frame.function.endswith(_ENGINE_SERVICES) for frame in frames)
        return self.waits and not service and not _ENGINE_SERVICE_TITLE.search(self.process.name)


def place_of(process: Process) -> Place:
    place = Place(process, [stack for dump in process.dumps if (stack := main_stack(dump))])
    if process.profile and (counts := _main_thread_samples(process.profile)):
        total = sum(count for _, count in counts)
        by_key: Counter[object] = Counter()
        for stack, count in counts:
            by_key[_key(stack)] += count
        key, most = by_key.most_common(1)[0]
        # A dump at the same place also knows whether the thread was asleep.
        commonest = next(
            stack for stack in (*place.stacks[-1:], *(s for s, _ in counts)) if _key(stack) == key
        )
        if total >= FEWEST_PROFILE_SAMPLES:
            waiting = sum(n for stack, n in counts if activity(stack) in _WAITS)
            return Place(process, [*place.stacks, commonest], True, most / total, waiting / total)
        return Place(process, place.stacks or [commonest])
    return place


def _key(stack: Stack) -> object:
    """Dumps of one place differ in native frames, in paths and in how they qualify names."""
    frames = [frame for frame in stack.frames if not frame.native]
    own = user_frame(stack)
    outer = frames[frames.index(own) :] if own else frames
    return tuple((frame.function.rpartition(".")[2], frame.line) for frame in outer)


def _main_thread_samples(profile: Profile) -> list[tuple[Stack, int]]:
    threads: dict[str, list[tuple[Stack, int]]] = {}
    for sample in profile.samples:
        threads.setdefault(sample.stack.thread_id, []).append((sample.stack, sample.count))
    if list(threads) == [""]:  # recorded without --threads, so each stack has to speak for itself
        own = [
            (stack, n)
            for stack, n in threads[""]
            if not any("threading" in f.file for f in stack.frames[-1:])
        ]
        return own or threads[""]
    commonest = [max(samples, key=lambda pair: pair[1])[0] for samples in threads.values()]
    main = main_stack(StackDump("profile", commonest))
    return threads[main.thread_id] if main else []


def _is_parent_of_ranks(frames: list[Frame]) -> bool:
    for frame in frames:
        function = frame.function.rpartition(".")[2]
        if function == "_bootstrap":
            return False  # a forked child has its parent's frames further out
        joins = function == "join" and frame.file.endswith(("process.py", "spawn.py"))
        if joins or _HELPER_FILE.search(frame.file) or function in _HELPER_FUNCTIONS:
            return True
    return False
