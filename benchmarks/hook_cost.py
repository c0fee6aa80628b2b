"""What the hooks add to an op, as a ratio of what torch's flight recorder adds to an all_reduce, in one run.

Four processes take turns on one core: one bare, one with the flight recorder, and one for each stamp, with no
flight recorder. Each runs small ops from a stack of a given depth, and measures the CPU time of all its
threads. Two like processes differ by about as much as the C stamp costs, so each turn of a stamp is compared
with a turn of the same process with the hooks taken off. A figure is the median of the differences.
Exit 1 if the stamp in C is over its limit.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OPS_PER_TURN = 1024  # the chores come once in so many ops, and the median must not hide them
DEPTH = 30  # frames
LIMIT = 0.35  # for each case with the stamp in C, as a ratio to the flight recorder
STAMPS = ("python", "c")
CASES = (
    "all_reduce",
    "broadcast",
    "async all_reduce and wait",
    "send and recv",
    "progress",
    "set_pending",
    "waiting",
    "engine's step",
    "engine's queue",
    "engine's count",
    "engine's all_reduce",
    "empty call",
)
# These need a GPU, or the simulator. They leave out device marks, whose cost is the driver's.
GPU_CASES = ("host sync", "event's record", "engine's all_reduce on GPU", "engine's send on GPU")


class Engine:
    """Empty functions, which get the hooks that vLLM's functions of these kinds get."""

    unique_name, ranks, rank_in_group = "tp:0", (0, 1), 0
    _wedgewatch_peers = ("1",)

    def step(self): ...
    def dequeue(self, timeout=None, indefinite=False): ...
    def update_from_output(self, outputs): ...
    def _all_reduce_out_place(self, tensor): ...
    def send(self, tensor, dst=None): ...


def hook_engine() -> None:
    from wedgewatch.engines.vllm import waits
    from wedgewatch.recorder import calls, state
    from wedgewatch.recorder.engines import hooks

    def count(_, outputs, *__, **___):
        calls.set_pending(len(outputs), "dp0")
        calls.progress(1, "dp0")

    state.publish(world_size=2)
    by_name = {hook.path.rpartition(".")[2]: hook for part in waits.PARTS[:-1] for hook in part.hooks}
    by_name["step"] = by_name["_process_engine_step"]
    by_name["update_from_output"] = hooks.Hook("", count, hot=True)
    for name in by_name.keys() & vars(Engine).keys():
        hooks.wrap(hooks.Part("an engine", ()), by_name[name], Engine, name)


def cases() -> dict:
    import torch
    import torch.distributed as dist

    import wedgewatch

    tensor, other = torch.ones(4), torch.ones(4)
    pair, engine, outputs = pair_with_no_wire(torch, dist), Engine(), [0]

    def send_and_recv():
        dist.send(tensor, group=pair, group_dst=1)
        dist.irecv(other, group=pair, group_src=1).wait()  # `recv` wants a group that torch has listed

    def waiting():
        with wedgewatch.waiting("queue", on=[0]):
            pass

    functions = (
        lambda: dist.all_reduce(tensor),
        lambda: dist.broadcast(tensor, 0),
        lambda: dist.all_reduce(tensor, async_op=True).wait(),
        send_and_recv,
        lambda: wedgewatch.progress(),
        lambda: wedgewatch.set_pending(1),
        waiting,
        lambda: engine.step(),
        lambda: engine.dequeue(timeout=1),
        lambda: engine.update_from_output(outputs),
        lambda: engine._all_reduce_out_place(tensor),
        lambda: None,
    )
    found = dict(zip(CASES, functions, strict=True))
    if torch.cuda.is_available():
        on_gpu, event, stage = tensor.cuda(), torch.cuda.Event(), Engine()
        stage.device, stage.unique_name = on_gpu.device, "pp:0"
        functions = (
            lambda: event.synchronize(),
            lambda: event.record(),
            lambda: engine._all_reduce_out_place(on_gpu),
            lambda: stage.send(on_gpu),
        )
        found.update(zip(GPU_CASES, functions, strict=True))
    return found


def pair_with_no_wire(torch, dist):
    """gloo's sockets cost a hundred times what the hooks do, so torch's own fake backend stands in."""
    group = dist.ProcessGroup(dist.HashStore(), 0, 2)
    fake = torch._C._distributed_c10d.FakeProcessGroup
    backend = getattr(fake, "_create_internal", fake)(0, 2)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
    return group


@contextlib.contextmanager
def hooks_taken_off():
    """Unlike `uninstall`, this keeps the ring, whose first use is slower."""
    import wedgewatch
    from wedgewatch.recorder import patches

    calls, wedgewatch._calls = wedgewatch._calls, None
    applied = list(patches._applied)
    patches.undo_all()
    yield
    for owner, name, _, wrapper in applied:
        setattr(owner, name, wrapper)
    patches._applied.extend(applied)
    wedgewatch._calls = calls


def worker(variant: str, folder: str, stack: int) -> None:
    import torch.distributed as dist

    import wedgewatch

    if variant in ("python", "c"):
        from wedgewatch.recorder import state

        wedgewatch.install(run_dir=folder, stall_after=1e6)  # `set_pending` is timed with no progress
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if variant in ("python", "c"):
        hook_engine()
    functions = cases()

    def turn(function, depth: int) -> float:
        if depth > 1:
            return turn(function, depth - 1)
        for _ in range(OPS_PER_TURN // 10):  # the other processes have emptied the CPU's caches
            function()
        start = time.process_time_ns()
        for _ in range(OPS_PER_TURN):
            function()
        return (time.process_time_ns() - start) / OPS_PER_TURN / 1000

    for line in sys.stdin:
        with hooks_taken_off():
            without = turn(functions[line.strip()], stack - 3)
        print(without, turn(functions[line.strip()], stack - 3), flush=True)
    if variant in ("python", "c"):
        assert state.tables.ring.status["stamp"] == variant and not state.off, state.off
    wedgewatch.uninstall()
    dist.destroy_process_group()


def start(variant: str, folder: str, depth: int) -> subprocess.Popen:
    variables = {
        "TORCH_FR_BUFFER_SIZE": "2000" if variant == "flight recorder" else "0",
        "WEDGEWATCH_STAMP": "c" if variant == "c" else "python",
        "WEDGEWATCH_DEVICE_MARKS": "off",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, __file__, "--worker", variant, folder, f"--depth={depth}"]
    return subprocess.Popen(
        command, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def ask(process: subprocess.Popen, case: str) -> list[float]:
    """Microseconds for each op, without the hooks and with them."""
    print(case, file=process.stdin, flush=True)
    return [float(figure) for figure in process.stdout.readline().split()]


def measure(variants: list[str], chosen: list[str], turns: int, depth: int, times: dict) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        workers = {variant: start(variant, f"{folder}/{variant}", depth) for variant in variants}
        for process in workers.values():
            ask(process, "all_reduce")
            # On one core, gloo's threads take turns with the caller the same way in every process.
            for thread in os.listdir(f"/proc/{process.pid}/task"):
                os.sched_setaffinity(int(thread), {max(os.sched_getaffinity(0))})
        for case in chosen:
            for _ in range(turns):
                for variant, process in workers.items():
                    times.setdefault((case, variant), []).append(ask(process, case))
        for process in workers.values():
            process.communicate()
            assert process.returncode == 0


class Costs:
    """What the stamps add to the chosen cases, in microseconds."""

    def __init__(
        self, stamps: list[str], chosen: list[str], turns: int, rounds: int, depth: int = DEPTH
    ) -> None:
        self.times: dict[tuple[str, str], list[list[float]]] = {}
        chosen = list(dict.fromkeys(["all_reduce", *chosen]))
        for _ in range(rounds):
            measure(["bare", "flight recorder", *stamps], chosen, turns, depth, self.times)
        self.unit = self.added("all_reduce", "flight recorder")

    def added(self, case: str, variant: str, part: slice = slice(None)) -> float:
        own, bare = self.times[case, variant][part], self.times[case, "bare"][part]
        if variant == "flight recorder":
            return statistics.median(a[1] - b[1] for a, b in zip(own, bare, strict=True))
        return statistics.median(hooked - without for without, hooked in own)


def main(stamps: list[str], chosen: list[str], turns: int, rounds: int, depth: int) -> int:
    from wedgewatch.recorder import extension

    if "c" in stamps and not extension.IN_USE:
        print("The stamp in C isn't built or is switched off, so it is left out.")
        stamps.remove("c")
    costs = Costs(stamps, chosen, turns, rounds, depth)
    added, times, unit = costs.added, costs.times, costs.unit
    print(f"The flight recorder adds {unit:.2f} µs to an all_reduce. Ratios are to that.")
    print(f"{'':28}{'not installed':>14}" + "".join(f"{stamp + ' stamp':>22}" for stamp in stamps))
    for case in chosen:
        columns = "".join(f"{added(case, s):+12.2f} µs{added(case, s) / unit:7.2f}" for s in stamps)
        print(f"{case:28}{statistics.median(t[1] for t in times[case, 'bare']):11.3f} µs{columns}")
    print(f"With no hooks in either turn, the same method gives {added('all_reduce', 'bare'):+.2f} µs.")
    parts = [slice(turns * n, turns * (n + 1)) for n in range(rounds)]
    for stamp in stamps:
        ratios = [added("all_reduce", stamp, p) / added("all_reduce", "flight recorder", p) for p in parts]
        print(f"all_reduce, {stamp} stamp, round by round:", *(f"{ratio:.2f}" for ratio in ratios))
    over = [case for case in chosen if "c" in stamps and added(case, "c") > LIMIT * unit]
    if over:
        print(f"Over the limit of {LIMIT} with the stamp in C: {', '.join(over)}.")
    return int(bool(over))


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=25, help="for each case in each round")
    parser.add_argument("--rounds", type=int, default=3, help="each starts new processes")
    parser.add_argument(
        "--depth", type=int, default=DEPTH, help="of the stack, which the flight recorder walks"
    )
    parser.add_argument("--case", action="append", choices=CASES + GPU_CASES, help="beside all_reduce")
    parser.add_argument("--gpu", action="store_true", help="add the cases that need a GPU or the simulator")
    parser.add_argument("--stamp", action="append", choices=STAMPS, help="by default both")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        worker(*arguments.worker, arguments.depth)
    else:
        chosen = list(dict.fromkeys(["all_reduce", *(arguments.case or CASES), *GPU_CASES * arguments.gpu]))
        stamps = arguments.stamp or list(STAMPS)
        sys.exit(main(stamps, chosen, arguments.turns, arguments.rounds, arguments.depth))
