"""What the hooks add to an op, as a ratio of what torch's flight recorder adds, in one run.

Three processes take turns: one bare, one with the flight recorder, and one with the hooks and no flight
recorder. Each runs small gloo all_reduces from a stack 30 frames deep, and measures the CPU time of all its
threads. The figure is the median over the turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

DEPTH = 30
OPS_PER_TURN = 500
VARIANTS = {"bare": "0", "flight recorder": "2000", "hooks": "0"}  # TORCH_FR_BUFFER_SIZE


def worker(variant: str, folder: str) -> None:
    import torch
    import torch.distributed as dist

    import wedgewatch

    if variant == "hooks":
        wedgewatch.install(run_dir=folder)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tensor = torch.ones(4)

    def turn(depth: int) -> float:
        if depth > 1:
            return turn(depth - 1)
        start = time.process_time_ns()
        for _ in range(OPS_PER_TURN):
            dist.all_reduce(tensor)
        return (time.process_time_ns() - start) / OPS_PER_TURN / 1000

    for _ in sys.stdin:
        print(turn(DEPTH - 2), flush=True)
    dist.destroy_process_group()


def main(turns: int) -> None:
    # On one core, gloo's worker thread takes turns with the caller the same way in every process.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        workers = {
            variant: subprocess.Popen(
                [sys.executable, __file__, "--worker", variant, folder],
                env=os.environ | {"TORCH_FR_BUFFER_SIZE": size, "GLOO_SOCKET_IFNAME": "lo"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for variant, size in VARIANTS.items()
        }
        times: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
        for _ in range(turns):
            for variant, process in workers.items():
                print(file=process.stdin, flush=True)
                times[variant].append(float(process.stdout.readline()))
        for process in workers.values():
            process.communicate()
    bare = times.pop("bare")
    added = {
        variant: statistics.median(cost - base for cost, base in zip(costs, bare, strict=True))
        for variant, costs in times.items()
    }
    print(f"a bare all_reduce takes {statistics.median(bare):.2f} µs")
    for variant, cost in added.items():
        print(f"{variant}: +{cost:.2f} µs")
    print(f"hooks / flight recorder = {added['hooks'] / added['flight recorder']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    worker(*arguments.worker) if arguments.worker else main(arguments.turns)
