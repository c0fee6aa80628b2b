"""What to do about each cause. docs/verdicts.md says more."""

from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.phrases import who

_CORE_DUMP = (
    "Take a GPU core dump: start the job with CUDA_ENABLE_USER_TRIGGERED_COREDUMP=1 and"
    " CUDA_COREDUMP_PIPE=/tmp/cuda.pipe.%p, write to that pipe when it wedges, and open the dump in cuda-gdb."
)
_TRANSPORT = "Look for Xid lines in `dmesg`, and at the network between the ranks (NCCL_DEBUG=INFO shows it)."
_PASSES = (
    "This can end by itself. If it is normal here, wrap it in `wedgewatch.grace` or raise --stall-after."
)

# {who} is the culprits, and {pid} the first one's pid.
_STEPS = {
    "cycle": [
        "Restart the job: these waits can't be met.",
        "Compare the order of the calls on {who} at these lines.",
    ],
    "mismatch": [
        "Find the input or branch that differs on {who} before this op; `wedgewatch.agree` can watch it."
    ],
    "group_plans": ["Make every rank call new_group for every group, in the same order, member or not."],
    "below_python": [_CORE_DUMP, _TRANSPORT],
    "host_sync": ["The sync only shows the wait: the stuck kernel was launched before it.", _CORE_DUMP],
    "graph_replay": ["Run once without CUDA graphs, so that every op is stamped.", _CORE_DUMP],
    "device": [_TRANSPORT, _CORE_DUMP],
    "stopped": ["Resume it with `kill -CONT {pid}`, and find out who stopped it."],
    "gc": ["Call gc.freeze() after start-up, or collect on all ranks at the same step.", _PASSES],
    "compiling": ["Warm this shape up before serving; TORCH_LOGS=recompiles says why it compiles.", _PASSES],
    "computing": ["Call `wedgewatch.progress` for each prefill chunk.", _PASSES],
    "exception": ["Fix the exception, and log it before any clean-up that can block."],
    "gil": ["Run `py-spy dump --native --pid {pid}` to see the call that holds the GIL."],
    "swapping": ["Free memory on that host, or raise the job's memory limit."],
    "throttled": ["Check the CPU limit, affinity and neighbours of pid {pid} (nr_throttled in cpu.stat)."],
    "lock": ["Find the thread that holds the lock: `py-spy dump --pid {pid}`."],
    "queue": ["Look at what should fill that queue, such as the workers of a data loader."],
    "disk": ["Check the file system that pid {pid} reads: `cat /proc/{pid}/stack`."],
    "slow": ["Compare its input, CPU and GPU clocks with those of its peers."],
    "stuck": ["Look at that line; `py-spy dump --native --pid {pid}` shows what it calls."],
    "busy": ["Take a profile: `py-spy top --pid {pid}`."],
    "idle": [
        "It has gone back to waiting for work without doing its part: look for a skipped send or reply."
    ],
    "never_arrived": [
        "Check that {who} was started, with the same address and world size, and read its log."
    ],
    "absent": ["Read the end of the log of {who}, and dump its stack if it still runs."],
    "killed": ["Look for the OOM killer in `dmesg`, and read the end of the log of {who}."],
    "exited": ["Read the end of the log of {who}."],
    "no_progress": [
        "Find why the scheduler admits or finishes no request; `wedgewatch.note` can record its state."
    ],
    "starved_receive": ["Find where the awaited message is dropped on its way."],
    "lost_work": ["Find where requests are lost between the process that counts them and the workers."],
    "out_of_sight": ["Run `wedgewatch capture` on the other hosts, and triage the specimens together."],
    "unreachable": ["See whether that host is up and can be reached; if so, run `wedgewatch capture` there."],
    "awaiting_news": ["Look again in a few seconds."],
    "paused": ["Resume the job with SIGCONT."],
    "disagreement": ["Find what changed the value on those ranks at that step."],
}


def for_finding(finding: Finding, spans_hosts: bool = False) -> list[str]:
    first = next((member.process for member in finding.culprits if member.process.pid), None)
    pid, place = (first.pid, f"On host {first.host}: " * spans_hosts) if first else ("PID", "")
    usual = _STEPS.get(finding.cause, [])
    if finding.verdict == "dead_rank" and finding.cause == "exception":
        usual = _STEPS["exited"]
    steps = [place * ("{pid}" in step) + step.format(who=who(finding.culprits), pid=pid) for step in usual]
    if finding.verdict == "straggler" and (heard := next((m for m in finding.culprits if m.hearsay), None)):
        steps.insert(0, f"Read the specimen on host {heard.process.host}, which has its stacks.")
    return [*finding.next_steps, *steps]
