"""A pipeline whose first rank alone knows of requests, and whose last alone makes tokens."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import wedgewatch

FAULTS = ("", "stuck", "stopped", "gil", "killed", "cycle", "finish", "compile")


def serve(init_method="env://", rank=-1, size=-1):
    wedgewatch.install()
    dist.init_process_group("gloo", init_method, rank=int(rank), world_size=int(size))
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    folder, token = Path(os.environ["CLUSTER_FOLDER"]), torch.zeros(1)
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        _forget_addresses()
    while True:
        order = torch.tensor(_take(folder / "order") if rank == 0 else (0, 0))
        if rank == 0:
            wedgewatch.set_pending(int(FAULTS[order[0]] != "finish"), front_end=True)
        dist.broadcast(order, 0)
        fault, mine = FAULTS[order[0]], order[1] == rank
        if fault == "finish":
            return dist.destroy_process_group()
        if mine and fault:
            _suffer(fault, folder, token, last)
        if rank > 0:
            dist.recv(token, rank - 1)  # takes
        if rank < last:
            dist.send(token, rank + 1)
        else:
            wedgewatch.progress()
            with open(folder / "steps", "a") as steps:
                steps.write(".")
        dist.barrier()
        time.sleep(0.05)


def _forget_addresses():
    """Watched or not, ranks that torchrun restarts would dial the addresses of their dead predecessors."""
    dist.barrier()
    store = dist.distributed_c10d._get_default_store()
    for key in store.list_keys():
        store.delete_key(key)


def _take(path):
    if not path.exists():
        return 0, 0
    fault, rank = path.read_text().split()
    path.unlink()
    return FAULTS.index(fault), int(rank)


def _suffer(fault, folder, token, last):
    if fault == "stopped":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "cycle":
        dist.recv(token, last)  # closes the cycle
    elif fault == "gil":
        sum(range(1 << 60))
    else:
        with wedgewatch.grace("compiling") if fault == "compile" else contextlib.nullcontext():
            while not (folder / "go-on").exists():
                time.sleep(0.05)  # sticks


if __name__ == "__main__":
    serve(*sys.argv[1:])
