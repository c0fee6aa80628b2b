"""Run as a script: two processes that wait for each other, on gloo if a STORE is given.

It has no call to `install`, so its rings show that the hooks of `wedgewatch run` take.
"""

import os
import sys
import threading
import time

import wedgewatch


def wait_on_gloo(rank: int, store: str) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(4))
    dist.recv(torch.ones(4), 1 - rank)


def wait_without_torch(peer: int) -> None:
    with wedgewatch.waiting("drill", on=[str(peer)]):
        time.sleep(3600)


def end_with_the_doctor() -> None:
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    if store := "".join(sys.argv[1:]):
        import torch.distributed  # noqa: F401  # once, for both

    first = os.getpid()
    second = os.fork()
    threading.Thread(target=end_with_the_doctor, daemon=True).start()
    if store:
        wait_on_gloo(0 if second else 1, store)
    else:
        wait_without_torch(second or first)


if __name__ == "__main__":
    main()
