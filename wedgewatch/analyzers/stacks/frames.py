"""What a stack says that its thread is doing."""

import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise, takewhile

from wedgewatch import engines
from wedgewatch.analyzers.stacks import frame_table as table
from wedgewatch.analyzers.stacks.frame_table import Activity
from wedgewatch.evidence.stacks import Frame, Stack, StackDump

WAITS = ("communication", "sync", "launch")

# A queue is built on a lock, and a collective may poll with a sleep: the purpose beats the means.
_PRECEDENCE: tuple[Activity, ...] = (
    "compiling", "sync", "communication", "launch", "idle_loop", "queue", "disk", "sleep", "lock",
)  # fmt: skip
_OURS = re.compile(r"(?:^|/)wedgewatch/(?:(?:recorder|engines|watchdog)/.*|\w+\.py$)")
_LIBRARIES = re.compile(r"(?:^|/)(?:torch|optree|zmq)/|(?:^|/)(?:distributed_c10d|c10d_logger)\.py$")
_STANDARD_FOLDER = re.compile(r"/lib(?:64)?/python3[\d.t]*/(?!(?:site|dist)-packages/)")
# For stacks that other tools took. A process that reports its own knows of more places.
_INSTALLED = re.compile(r"(?:^|/)(?:site|dist)-packages/|/bin/[^/.]+$|^<(?!ipython)|/c[a-z2-7]{51}\.py$")
_MODEL_CALL = re.compile(r"_call_impl|forward|_?execute_model|_engine_run_backward")
_RAY = re.compile(r"(?:^|/)ray/")
_RAY_RUNNER = re.compile(r"(?:^|/)ray/(?:air/_internal/util|_private/function_manager|.*/thread_runner)\.py$")
_LOCK_FRAMES = 6  # from a file lock's innermost frame to the code that takes it
_FORWARD_LOOPS = engines.all_of(lambda engine: engine.forward_loops)
# py-spy shortens a script's path to its name, and scripts often have these names.
_ALSO_SCRIPTS = {"test", "code", "profile", "trace", "stat", "token", "types", "select", "parser"}


def activity(stack: Stack) -> Activity:
    python = python_frames(stack)
    enclosing = {_look_up(frame.file, frame.function, enclosing=True) for frame in python}
    if "breakpoint" in enclosing:
        return "breakpoint"
    if stack.reads_terminal:
        return "terminal"
    if "idle_loop" in enclosing or _waits_in_top_loop(python):
        return "idle_loop"
    found = _innermost_activities(stack.frames)
    if "compiling" in enclosing and "communication" not in found:
        return "compiling"
    for candidate in _PRECEDENCE:
        if candidate in found:
            return candidate
    code = python[0].code if python else ""
    called = table.CALLS.get(call_of(stack))
    return called or _search(table.CODE, code) or _search(table.KERNEL, stack.wchan) or "compute"


def call_of(stack: Stack) -> str:
    """The name of the function in C that the thread is in, where its frames say."""
    # A function mode passes each call on under a name of its own.
    return next((frame.call for frame in stack.frames if frame.function != "__torch_function__"), "")


def is_parked(stack: Stack) -> bool:
    """Whether it is blocked off the CPU, and not in communication, a sync or an engine's idle loop."""
    doing = activity(stack)
    if doing == "compute":
        # A C call such as time.sleep leaves no frame, so only the thread's state shows it.
        return stack.active is False and not _in_backward(stack)
    return doing in ("lock", "queue", "sleep", "disk", "breakpoint", "terminal") and not stack.active


def awaits_a_thread(stack: Stack, *, or_an_event: bool) -> bool:
    """Whether it waits for what another thread hands it: a future, a queue's item, or its own end."""
    inner = takewhile(lambda frame: is_plumbing(frame.file), python_frames(stack))
    calls = {(frame.file.rpartition("/")[2], bare_name(frame.function)) for frame in inner}
    if awaits_a_task(stack):
        return True
    is_event = or_an_event and ("threading.py", "wait") in calls
    return (is_event or not calls.isdisjoint(table.HANDOVERS)) and not _loads_data(stack)


def awaits_a_task(stack: Stack) -> bool:
    """Whether it is a pool's idle worker. That waits in C, which leaves no frame."""
    innermost = python_frames(stack)[:1]
    return any(f.file.endswith("futures/thread.py") and f.function == "_worker" for f in innermost)


def runs_a_task(stack: Stack) -> bool:
    """Whether it is a pool's worker that has one."""
    return any(f.file.endswith("futures/thread.py") and bare_name(f.function) == "run" for f in stack.frames)


def listens(stack: Stack) -> bool:
    """Whether it waits for a connection or a message from outside, as a server's loop does."""
    return any(f.file.endswith(("/selectors.py", "/socket.py")) for f in python_frames(stack)[:1])


def waits_for_build_lock(stack: Stack) -> bool:
    """Whether it waits for the lock under which another process builds a kernel or an extension."""
    inner = python_frames(stack)[:_LOCK_FRAMES]
    return (
        any(table.FILE_LOCK.search(frame.file) for frame in inner[:2])
        and bare_name(inner[0].function) != "release"
        and (activity(stack) == "compiling" or any(table.BUILDER.search(frame.file) for frame in inner))
    )


def python_frames(stack: Stack) -> list[Frame]:
    return [frame for frame in stack.frames if not frame.native]


def bare_name(function: str) -> str:
    """Returns a function's name without its class, which only some dumps print."""
    return function.rpartition(".")[2]


def user_frame(stack: Stack) -> Frame | None:
    """The innermost Python frame outside the standard library, torch, zmq and wedgewatch's own hooks."""
    return next((frame for frame in stack.frames if not frame.native and not is_plumbing(frame.file)), None)


def is_own(frame: Frame) -> bool:
    """Whether it is the user's own code, and not installed as a library."""
    return not (frame.native or frame.installed or is_plumbing(frame.file) or _INSTALLED.search(frame.file))


def own_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's own code."""
    return next(filter(is_own, since_fork(stack)), None)


def since_fork(stack: Stack) -> Iterable[Frame]:
    """Its Python frames, without the outer ones that a forked child has from its parent."""
    return takewhile(lambda frame: not _starts_a_child(frame), python_frames(stack))


def _starts_a_child(frame: Frame) -> bool:
    return bare_name(frame.function) == "_bootstrap" and "process" in frame.file


def runs_the_model(stack: Stack) -> bool:
    return _loads_data(stack) or any(_MODEL_CALL.fullmatch(bare_name(f.function)) for f in stack.frames)


def takes_over_from(main: Stack, others: list[Stack]) -> Stack | None:
    """The thread that does the work beside a main thread that only waits, as a Ray actor's does."""
    doing = activity(main)
    if main.active or doing in (*WAITS, "compiling", "disk") or runs_the_model(main):
        return None
    others = [stack for stack in others if not is_helper(stack)]
    own = [] if own_frame(main) else list(filter(own_frame, others))
    return next(filter(runs_the_model, others), own[0] if own else None)


def main_stack(dump: StackDump) -> Stack | None:
    """The thread that matters: the main one, unless that only waits while another communicates or works."""
    stacks = [stack for stack in dump.stacks if stack.frames and not is_helper(stack)]
    if not stacks:
        return None
    main = next((stack for stack in stacks if _is_main(stack)), None)
    others = [stack for stack in stacks if stack is not main]
    blocked = [stack for stack in others if activity(stack) in WAITS]
    if main is None:
        return (blocked or others)[0]
    doing = activity(main)
    if doing in ("lock", "queue", "sync") and (forward := next(filter(_runs_a_batch, others), None)):
        return forward
    if doing == "idle_loop" and (task := next(filter(_runs_a_task_of_ray, (*blocked, *others)), None)):
        return task
    if doing == "idle_loop":
        return next((stack for stack in blocked if activity(stack) == "sync"), None) or (
            takes_over_from(main, others) or main
        )
    if main.active or doing in (*WAITS, "compiling", "disk") or _loads_data(main):
        return main
    if blocked:
        return blocked[0]
    if working := takes_over_from(main, others):
        return working
    hands_off = doing in ("lock", "queue") or _in_backward(main)
    if hands_off and (at_work := [stack for stack in others if stack.active and user_frame(stack)]):
        return at_work[0]
    if doing == "lock" and any(bare_name(frame.function) in ("join", "result") for frame in main.frames[:3]):
        return next((stack for stack in others if user_frame(stack)), main)
    return main


def _runs_a_batch(stack: Stack) -> bool:
    """Whether it is an engine's forward thread, and does not itself wait for the main thread's next batch."""
    names = (bare_name(frame.function) for frame in stack.frames)
    return any(name in _FORWARD_LOOPS for name in names) and activity(stack) != "queue"


def _runs_a_task_of_ray(stack: Stack) -> bool:
    """Whether it is the thread in which Ray runs a training function or an actor's method."""
    python = python_frames(stack)
    inner = list(takewhile(lambda frame: not _RAY_RUNNER.search(frame.file), python))
    return len(inner) < len(python) and any(
        not (is_plumbing(frame.file) or _RAY.search(frame.file)) for frame in inner
    )


def _innermost_activities(frames: list[Frame]) -> set[Activity]:
    found: set[Activity] = set()
    below_python = True
    for frame in frames:
        if frame.native:
            # Native frames further out only called back into Python.
            if below_python:
                found.update(kind for kind, pattern in table.NATIVE if pattern.match(frame.function))
            continue
        below_python = False
        if known := _look_up(frame.file, frame.function, enclosing=False):
            found.add(known)
        if not is_plumbing(frame.file) and known in (None, "communication"):
            break
    return found


def _waits_in_top_loop(python: list[Frame]) -> bool:
    return any(pair in table.IDLE_CALLS for pair in pairwise(bare_name(frame.function) for frame in python))


@lru_cache(maxsize=8192)
def _look_up(file: str, function: str, enclosing: bool) -> Activity | None:
    file, function = file[-200:], bare_name(function)[:200]
    for rule in table.ENCLOSING if enclosing else table.INNERMOST:
        if rule.function.fullmatch(function) and rule.file.search(file):
            return rule.activity
    return None


def _search(rules: Iterable[tuple[Activity, re.Pattern[str]]], text: str) -> Activity | None:
    return next((kind for kind, pattern in rules if pattern.search(text)), None)


def is_our_thread(stack: Stack) -> bool:
    """One that wedgewatch has started in the process. Only some instruments know it by a name."""
    outermost = [frame.file for frame in python_frames(stack)[-1:]]
    return stack.thread_name.startswith("wedgewatch") or any(map(_OURS.search, outermost))


@lru_cache(maxsize=8192)
def is_plumbing(file: str) -> bool:
    if file.startswith("<frozen ") or _OURS.search(file) or _LIBRARIES.search(file):
        return True
    top = file.partition("/")[0].removesuffix(".py")
    return bool(_STANDARD_FOLDER.search(file)) or (
        top in sys.stdlib_module_names and top not in _ALSO_SCRIPTS
    )


def _is_main(stack: Stack) -> bool:
    if stack.thread_name == "MainThread":
        return True
    # A child forked from a thread keeps that thread's name and outer frames.
    return any(frame.function == "<module>" or _starts_a_child(frame) for frame in stack.frames)


def is_helper(stack: Stack) -> bool:
    if stack.thread_name == "MainThread":
        return False
    if table.HELPER_THREAD.search(stack.thread_name):
        return True
    # Without a name, a thread is known by the function that it was started with.
    started = [frame for frame in python_frames(stack) if not frame.file.endswith("threading.py")]
    if not python_frames(stack):  # a thread of NCCL's, CUDA's or torch's own
        return not any(table.RUNS_THE_PROGRAM.search(frame.function) for frame in stack.frames)
    if not started or _is_main(stack):
        return False
    entry = started[-1]
    return bool(table.HELPER_FILE.search(entry.file) or table.HELPER_THREAD.search(entry.function))


def _in_backward(stack: Stack) -> bool:
    """Whether it called autograd, and so sleeps while other threads do its work and its reductions."""
    innermost = python_frames(stack)[:1]
    return any(bare_name(frame.function) in ("_engine_run_backward", "backward") for frame in innermost)


def _loads_data(stack: Stack) -> bool:
    return any(frame.file.endswith("dataloader.py") for frame in stack.frames)
