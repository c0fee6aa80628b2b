"""The job that was recorded here. At step 70, rank 1 receives where it should send."""

import multiprocessing
import threading

import torch
import torch.distributed as dist

import wedgewatch


def listen():
    with wedgewatch.waiting("control", any_of=[0, 2], timeout=3600):
        threading.Event().wait()


def serve(rank):
    wedgewatch.install(stall_after=2, history=64, job="format-1")
    dist.init_process_group("gloo", "file:///srv/store", rank=rank, world_size=3)
    pair = dist.new_group([0, 1], group_desc="pair")
    batch = torch.ones(8)
    with wedgewatch.grace("warm-up", seconds=60):
        dist.broadcast(batch, 2)
    if rank == 1:
        threading.Thread(target=listen, name="listener", daemon=True).start()
    wedgewatch.note("phase", "decode")
    wedgewatch.set_pending(5, front_end=rank == 0)
    for step in range(71):
        wedgewatch.agree("queue head", step + (rank == 1 and step == 70), step=step)
        if rank == 0 or (rank == 1 and step == 70):
            dist.recv(batch, 1 - rank, group=pair, tag=3)
        elif rank == 1:
            dist.send(batch, 0, group=pair, tag=3)
        work = dist.all_reduce(batch, async_op=True)
        work.wait()
        wedgewatch.progress()


if __name__ == "__main__":
    for rank in range(3):
        multiprocessing.get_context("fork").Process(target=serve, args=(rank,)).start()
