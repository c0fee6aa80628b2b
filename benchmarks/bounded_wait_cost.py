"""The time of a small gloo exchange with `bounded_wait`, as a ratio to the same with `work.wait()`."""

import multiprocessing
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import wedgewatch

ROUNDS, CALLS = 9, 200


def run_rank(rank: int, folder: str) -> None:
    wedgewatch.install(run_dir=f"{folder}/run")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    tensor = torch.zeros(4)

    def round_trip(wait):
        for post in (dist.isend, dist.irecv) if rank else (dist.irecv, dist.isend):
            wait(post(tensor, 1 - rank))

    def all_reduce(wait):
        wait(dist.all_reduce(tensor, async_op=True))

    for exchange in (round_trip, all_reduce):
        times = {"wait": [], "bounded_wait": []}
        for _ in range(ROUNDS):
            for name, wait in zip(times, (lambda work: work.wait(), wedgewatch.bounded_wait), strict=True):
                began = time.perf_counter()
                for _ in range(CALLS):
                    exchange(wait)
                times[name].append((time.perf_counter() - began) / CALLS * 1e6)
        plain, bounded = map(statistics.median, times.values())
        if rank == 0:
            print(
                f"{exchange.__name__}: {plain:.0f} µs, bounded {bounded:.0f} µs, ratio {bounded / plain:.1f}"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, folder)) for rank in (0, 1)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
