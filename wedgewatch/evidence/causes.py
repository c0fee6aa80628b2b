"""Every cause that a verdict can have. The rules, `stop`, `check` and docs/verdicts.md read this table."""

from typing import NamedTuple

from wedgewatch.evidence.verdict import VerdictKind


class Cause(NamedTuple):
    kind: VerdictKind
    name: str
    meaning: str
    advice: tuple[str, ...] = ()  # {who} stands for the culprits, and {pid} for the first one's pid
    may_pass: bool = False  # it can end by itself, so it is a warning, and is never stopped
    is_work: bool = False  # it may pass for no longer than `max_busy`
    for_training: tuple[str, ...] = ()  # takes the place of advice that speaks of serving

    @property
    def on_device(self) -> bool:
        """Whether a GPU is stuck, so that its core dump would tell more."""
        return _CORE_DUMP in self.advice

    def advice_given(self, has_core_dump: bool) -> list[str]:
        return [step for step in self.advice if not (has_core_dump and step == _CORE_DUMP)]


ALL: list[Cause] = []


def find(kind: str, name: str) -> Cause | None:
    """The cause that a verdict names. None for one that only a later release knows."""
    return next((cause for cause in ALL if (cause.kind, cause.name) == (kind, name)), None)


def _add(
    kind: VerdictKind,
    name: str,
    meaning: str,
    *advice: str,
    may_pass: bool = False,
    is_work: bool = False,
    for_training: tuple[str, ...] = (),
) -> Cause:
    ALL.append(Cause(kind, name, meaning, advice, may_pass or is_work, is_work, for_training))
    return ALL[-1]


_CORE_DUMP = (
    "Take a GPU core dump: `wedgewatch run --gpu-core-dump` starts the job with"
    " CUDA_ENABLE_USER_TRIGGERED_COREDUMP=1, and puts the dump into the next specimen."
)
_TRANSPORT = "Look for Xid lines in `dmesg`, and at the network between the ranks (NCCL_DEBUG=INFO shows it)."
_PASSES = (
    "This can end by itself. If it is normal here, wrap it in `wedgewatch.grace` or raise --stall-after."
)
_READ_LOG = "Read the end of the log of {who}."
_DUMP_AGAIN = "If the job hangs, dump every rank again while it does, and add `py-spy dump` of each."

CYCLE = _add(
    "deadlock",
    "cycle",
    "Each rank waits for another on the cycle.",
    "Restart the job: these waits can't be met.",
    "Compare the order of the calls on {who} at these lines.",
)
MISMATCH = _add(
    "deadlock",
    "mismatch",
    "At one place in a group's order, ranks differ in op, root, size or dtype. On gloo this can abort a"
    " rank, and it is still the cause.",
    "Find the input or branch that differs on {who} before this op; `wedgewatch.agree` can watch it.",
)
GROUP_PLANS = _add(
    "deadlock",
    "group_plans",
    "Ranks called `new_group` with different ranks, or in different orders.",
    "Make every rank call new_group for every group, in the same order, member or not.",
)
BELOW_PYTHON = _add(
    "deadlock",
    "below_python",
    "All ranks are inside one op, or behind a full launch queue, and it does not finish.",
    _CORE_DUMP,
    _TRANSPORT,
)
TRANSPORT = _add(
    "deadlock",
    "transport",
    "All ranks wait, and NCCL has logged a failed connection.",
    _TRANSPORT,
)
HOST_SYNC = _add(
    "deadlock",
    "host_sync",
    "The ranks wait for their GPUs, in `.item()` or its like, and every op has been enqueued by all of them.",
    "The sync only shows the wait: the stuck kernel was launched before it.",
    _CORE_DUMP,
)
GRAPH_REPLAY = _add(
    "deadlock",
    "graph_replay",
    "The same, after the replay of a CUDA graph. Nothing shows how far a GPU has got inside one.",
    "Run once without CUDA graphs, so that each op shows whether it has finished.",
    _CORE_DUMP,
)

NO_PROGRESS = _add(
    "livelock",
    "no_progress",
    "Ops keep finishing, and nothing is produced. It is a warning if the ranks compute, since one long step"
    " looks the same.",
    "Find why the scheduler admits or finishes no request; `wedgewatch.note` can record its state.",
    for_training=("Find why these ranks repeat their ops without finishing a step.",),
)
STARVED_RECEIVE = _add(
    "livelock",
    "starved_receive",
    "One rank is parked in a receive, while the others keep finishing ops.",
    "Find where the awaited message is dropped on its way.",
)
STARVED_REQUEST = _add(
    "livelock",
    "starved_request",
    "A request has got nothing for three times `stall_after`, while later ones were served.",
    "Read the scheduler's reason. Aborting the request frees its client, and the server needs no restart.",
    may_pass=True,
)

STOPPED = _add(
    "straggler",
    "stopped",
    "It has been in state `T` for 2 s, or held by a debugger for `stall_after`, or three times that in"
    " an engine's start-up.",
    "Resume it with `kill -CONT {pid}`, and find out who stopped it.",
)
GIL = _add(
    "straggler",
    "gil",
    "Its heartbeat has ceased, and it is not stopped, so a call holds the GIL.",
    "Run `py-spy dump --native --pid {pid}` to see the call that holds the GIL.",
)
GC = _add(
    "straggler",
    "gc",
    "It is in a long garbage collection.",
    "Call gc.freeze() after start-up, or collect on all ranks at the same step.",
    _PASSES,
    is_work=True,
)
COMPILING = _add(
    "straggler",
    "compiling",
    "A compiler's frames are on its stack.",
    "Warm this shape up before serving; TORCH_LOGS=recompiles says why it compiles.",
    _PASSES,
    for_training=("Pad batches to a few shapes; TORCH_LOGS=recompiles says why it compiles.", _PASSES),
    is_work=True,
)
COMPUTING = _add(
    "straggler",
    "computing",
    "Its GPU computes or keeps completing ops, or its CPU is busy inside torch.",
    "Call `wedgewatch.progress` for each prefill chunk.",
    _PASSES,
    for_training=("If this is an evaluation, share its batches among all ranks.", _PASSES),
    is_work=True,
)
WORKING = _add(
    "straggler",
    "working",
    "No request is pending, and it or a child uses a CPU or moves data, as in an evaluation or a checkpoint.",
    "If that line should have ended by now, it is an endless loop: `py-spy top --pid {pid}` shows it.",
    "If it is normal here, wrap it in `wedgewatch.grace`. It turns critical after --max-busy.",
    is_work=True,
)
START_UP = _add(
    "straggler",
    "start_up",
    "An engine's start-up has shown no work for three times `stall_after`, or has outlasted `max_busy`.",
    "Look at that line, and at what it waits for: a mount, a server or another host.",
    "If start-up does take this long here, raise --max-busy.",
)
FILE_LOCK = _add(
    "straggler",
    "file_lock",
    "It waits for a file lock that a process outside the job holds.",
    "Look at the lock's holder, and end it if it is left over from an earlier run.",
)
STALE_LOCK = _add(
    "straggler",
    "stale_lock",
    "It waits for a lock file that nobody holds, and beside which nothing is being written.",
    "If no other host or container uses that lock file, remove it by hand; the job then goes on.",
)
BREAKPOINT = _add(
    "straggler",
    "breakpoint",
    "It is at a `breakpoint()`, or otherwise in a Python debugger. The job is never stopped.",
    "Continue it in its debugger. If nobody is debugging, remove the breakpoint, or set PYTHONBREAKPOINT=0.",
    may_pass=True,
)
TERMINAL = _add(
    "straggler",
    "terminal",
    "It waits for somebody to type, as at a login prompt. The job is never stopped.",
    "Answer it in the job's terminal, or give that answer in a flag or a variable.",
    may_pass=True,
)
EXCEPTION = _add(
    "straggler",
    "exception",
    "It, or the thread that did its work, has raised an exception, and the process has not ended.",
    "Fix the exception, and log it before any clean-up that can block.",
)
LOCK = _add(
    "straggler",
    "lock",
    "It waits for a lock, or for another thread's result.",
    "Find the thread that holds the lock: `py-spy dump --pid {pid}`.",
)
QUEUE = _add(
    "straggler",
    "queue",
    "It waits on a queue.",
    "Look at what should fill or empty that queue, such as the workers of a data loader.",
)
DISK = _add(
    "straggler",
    "disk",
    "It waits for a file system.",
    "Check the file system that pid {pid} reads: `cat /proc/{pid}/stack`.",
)
THROTTLED = _add(
    "straggler",
    "throttled",
    "It is ready to run, and gets no CPU for 80% of the time. It is a warning if it computes.",
    "Check the CPU limit, affinity and neighbours of pid {pid} (nr_throttled in cpu.stat).",
)
SWAPPING = _add(
    "straggler",
    "swapping",
    "It has at least 50 major page faults a second.",
    "Free memory on that host, or raise the job's memory limit.",
)
STUCK = _add(
    "straggler",
    "stuck",
    "It sleeps, spins in one small loop, or has one line that holds 80% of a 3 s profile.",
    "Look at that line; `py-spy dump --native --pid {pid}` shows what it calls.",
)
SLOW = _add(
    "straggler",
    "slow",
    "It runs at changing lines. The report shows where the time goes.",
    "Compare its input, CPU and GPU clocks with those of its peers.",
)
BUSY = _add(
    "straggler", "busy", "It runs, and there is no profile yet.", "Take a profile: `py-spy top --pid {pid}`."
)
WAITING = _add("straggler", "waiting", "It is in a wait that names nobody.", "Look at that wait.")
IDLE = _add(
    "straggler",
    "idle",
    "It waits for new work while others wait for it.",
    "It has gone back to waiting for work without doing its part: look for a skipped send or reply.",
)
DEVICE = _add(
    "straggler",
    "device",
    "Its GPU has got less far than its peers', is idle while theirs spin, or reports a fault.",
    _TRANSPORT,
    _CORE_DUMP,
)
NEVER_ARRIVED = _add(
    "straggler",
    "never_arrived",
    "It has not reached `init_process_group`, or a `new_group` that its peers are in.",
    "Check that {who} was started, with the same address and world size, and read its log.",
)
EXITING = _add(
    "straggler",
    "exiting",
    "It is stuck in the interpreter's shutdown, or its server was told to end three times `stall_after` ago.",
    "Run `py-spy dump --native --pid {pid}` to see what holds it up.",
)
SILENT = _add(
    "straggler",
    "silent",
    "Its heartbeat has ceased, and its state can't be read from here.",
    "Run `wedgewatch capture` inside its container.",
)
UNREACHABLE = _add(
    "straggler",
    "unreachable",
    "Its host has fallen silent in the store. The rank itself may be well.",
    "See whether that host is up and can be reached; if so, run `wedgewatch capture` there.",
)
REMOTE_PEER = _add(
    "straggler",
    "remote_peer",
    "Requests wait for a remote prefill or a KV transfer. It is a warning, until nothing else advances and"
    " the engine's own timeout has passed.",
    "Look at the other server, and at the network between the two.",
)
OUTSIDE_PEER = _add(
    "straggler",
    "outside_peer",
    "Ranks wait on a process group that they share with another job, such as a trainer's.",
    "Run `wedgewatch capture` on the job that has the group's other members.",
)
ABSENT = _add(
    "straggler",
    "absent",
    "Logs or dumps show only that it never came to the op.",
    "Read the end of the log of {who}, and dump its stack if it still runs.",
)

KILLED = _add(
    "dead_rank",
    "killed",
    "It is gone with no exit mark: a signal, the OOM killer, an abort or `os._exit`.",
    "Look for the OOM killer in `dmesg`, and read the end of the log of {who}.",
)
DIED_OF_EXCEPTION = _add("dead_rank", "exception", "An uncaught exception ended it.", _READ_LOG)
EXITED = _add("dead_rank", "exited", "It exited while work was pending and others needed it.", _READ_LOG)

NO_FEED = _add("inconclusive", "no_feed", "Nothing says whether work is pending, so the job may be idle.")
TOO_EARLY = _add("inconclusive", "too_early", "Nothing is produced, but not yet for `stall_after`.")
OUT_OF_SIGHT = _add(
    "inconclusive",
    "out_of_sight",
    "The waits lead to a rank of which there is no record.",
    "Run `wedgewatch capture` on the other hosts, and triage the specimens together.",
)
UNREACHABLE_WHEN_IDLE = _add(
    "inconclusive",
    "unreachable",
    "An op failed against a host that has fallen silent, and no work was pending.",
    *UNREACHABLE.advice,
)
AWAITING_NEWS = _add(
    "inconclusive",
    "awaiting_news",
    "A rank has just failed or gone, and another host has not been heard since.",
    "Look again in a few seconds.",
)
CLOCK_OFF = _add("inconclusive", "clock_off", "Progress can't be read here; `missing` says why.")
LOST_WORK = _add(
    "inconclusive",
    "lost_work",
    "Work is pending, but every process waits for new work.",
    "Find where requests are lost between the process that counts them and the workers.",
)
PAUSED = _add(
    "inconclusive",
    "paused",
    "Every process is stopped, which is taken as deliberate.",
    "Resume the job with SIGCONT.",
)
ENDED_WITH_WORK = _add("inconclusive", "ended", "The job ended with work pending, and shows no wedge.")
FLAT_TOKENS = _add(
    "inconclusive",
    "flat_tokens",
    "An engine's metrics show requests and no new token. A long prefill looks the same.",
    may_pass=True,
)
IN_FLIGHT = _add(
    "inconclusive", "in_flight", "Dumps show ops under way, as those of any running job do.", _DUMP_AGAIN
)
CYCLE_OR_DEVICE = _add(
    "inconclusive",
    "cycle_or_device",
    "Dumps or logs show waits in a cycle, but not which ops had finished. A failed GPU looks the same.",
    "Look for Xid lines in `dmesg` on those ranks' hosts, and at the ends of their logs.",
)
UNNAMED_PEERS = _add(
    "inconclusive",
    "unnamed_peers",
    "Ranks timed out in sends or receives, and the log doesn't name their peers.",
    "Add the flight recorder's dumps, which name the peers, or `py-spy dump` of the other ranks.",
)
NO_OPS = _add(
    "inconclusive", "nothing_pending", "Dumps hold no pending op, but some are empty or missing.", _DUMP_AGAIN
)
LOST_LINK = _add(
    "inconclusive",
    "transport",
    "NCCL has logged a failed connection. Its peer has ended, or the network has failed.",
    "Read the other hosts' logs for a rank that ended first. If none did, check the network.",
)
WATCHDOG_STUCK = _add(
    "inconclusive", "watchdog_stuck", "torch's heartbeat monitor has found NCCL's watchdog thread stuck."
)
NOT_JOINED = _add("inconclusive", "not_joined", "A wait at the store failed while a group was being set up.")
RAISED = _add("inconclusive", "raised", "A log has an exception, and no rank that waits.")
RESTARTED = _add("inconclusive", "restarted", "A log spans several runs, and the last shows no hang.")
NO_RINGS = _add(
    "inconclusive",
    "no_rings",
    "Stacks, logs or GPU readings don't show whether the job is wedged, or where.",
    "Start the job under `wedgewatch run`, which records who waits for whom.",
)

PROGRESS = _add("healthy", "progress", "Work advances.")
NEW_WORK = _add("healthy", "new_work", "Work has only just arrived.")
GRACE = _add("healthy", "grace", "The job is in a phase that is known to be long.")
AT_WORK = _add("healthy", "at_work", "No step has finished lately, but the ranks work, and nobody waits.")
SLOW_RANK = _add(
    "healthy",
    "slow_rank",
    "Work advances, but a rank or a pipeline stage has held the others up for 10 s. It is never stopped.",
    "Compare the input, the CPU and the GPU's clocks of {who} with those of the other ranks.",
    "`py-spy top --pid {pid}` shows where its time goes.",
    may_pass=True,
)
AWAITING_PEER = _add("healthy", "remote_peer", "Requests wait for another server, and have not for long.")
OPS_FINISH = _add("healthy", "ops_finish", "Ops are finishing, and nothing says whether work is pending.")
NOTHING_PENDING = _add("healthy", "nothing_pending", "Every op in the dumps has finished.", _DUMP_AGAIN)
DISAGREEMENT = _add(
    "healthy",
    "disagreement",
    "The ranks differ in a value that was given to `agree` with `strict=True`. This is an alarm.",
    "Find what changed the value on those ranks at that step.",
)
NO_WORK = _add("idle", "no_work", "No work is pending.")
ENDED = _add("idle", "ended", "The job has ended, and no work was pending.")
