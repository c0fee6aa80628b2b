"""A tiny language model on four gloo ranks: two pipeline stages, each split over two tensor shards.

Run as a program: SCENARIO STORE_FILE.
"""

import itertools
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

import wedgewatch
from wedgewatch.cli.demo.scenarios import READY

STAGES, SHARDS = 2, 2
WORLD = STAGES * SHARDS
VOCABULARY, WIDTH = 64, 32
CACHE_SLOTS, TOKENS_PER_REQUEST = 4, 6
FAULT_AT_STEP = 12
SECONDS_PER_STEP = 0.03  # stands in for the time that a real model takes


class Scheduler:
    """Rank 0's request queue."""

    def __init__(self, requests: int | None) -> None:
        self.queue: queue.Queue[int] = queue.Queue(maxsize=1)
        self.running: list[list[int]] = []
        self.free_slots = CACHE_SLOTS
        threading.Thread(target=self._clients, args=(requests,), daemon=True).start()

    def _clients(self, requests: int | None) -> None:
        for number in itertools.islice(itertools.count(), requests):
            self.queue.put(number % VOCABULARY)

    def next_batch(self) -> list[int]:
        wedgewatch.set_pending(self.queue.qsize() + len(self.running))
        if self.free_slots and not (self.running and self.queue.empty()):
            self.running.append([self.queue.get()])  # an idle server blocks here
            self.free_slots -= 1
            wedgewatch.set_pending(self.queue.qsize() + len(self.running))
        return [tokens[-1] for tokens in self.running]

    def record(self, new_tokens: list[int], leak: bool) -> None:
        for tokens, token in zip(self.running, new_tokens, strict=True):
            tokens.append(token)
        unfinished = [tokens for tokens in self.running if len(tokens) <= TOKENS_PER_REQUEST]
        self.free_slots += 0 if leak else len(self.running) - len(unfinished)
        self.running = unfinished


class Shard:
    """One rank's slice of the model."""

    def __init__(self, rank: int) -> None:
        self.rank, self.stage = rank, rank // SHARDS
        groups = [dist.new_group(range(n * SHARDS, (n + 1) * SHARDS), group_desc="tp") for n in range(STAGES)]
        self.tensor_group = groups[self.stage]
        torch.manual_seed(0)
        self.embedding = torch.randn(VOCABULARY, WIDTH)
        torch.manual_seed(1 + rank)
        self.up, self.down = torch.randn(WIDTH, 2 * WIDTH), torch.randn(2 * WIDTH, WIDTH) / WIDTH

    def next_tokens(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding[tokens]
        if self.stage > 0:
            dist.recv(hidden, self.rank - SHARDS)
        partial = torch.relu(hidden @ self.up) @ self.down
        dist.all_reduce(partial, group=self.tensor_group)
        hidden += partial
        if self.stage < STAGES - 1:
            dist.send(hidden, self.rank + SHARDS)
        chosen = (hidden @ self.embedding.T).argmax(dim=1)
        dist.broadcast(chosen, WORLD - 1)
        return chosen


def serve(rank: int, scenario: str, store: str, ready: int) -> None:
    wedgewatch.install()
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=WORLD)
    shard, statistics = Shard(rank), dist.new_group(group_desc="stats")
    scheduler = Scheduler(12 if scenario == "idle" else None) if rank == 0 else None
    for step in itertools.count():
        fault = scenario if step >= FAULT_AT_STEP else None
        batch = [scheduler.next_batch() if scheduler else None]
        dist.broadcast_object_list(batch, 0)
        if fault == "straggler" and rank == 1:
            queue.Queue().get()
        if fault == "dead_rank" and rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        if batch[0]:
            tokens = shard.next_tokens(torch.tensor(batch[0])).tolist()
            if rank == WORLD - 1:
                wedgewatch.progress(len(tokens))
            if scheduler:
                scheduler.record(tokens, leak=fault == "livelock")
        if fault == "deadlock" and rank == 2:
            dist.all_reduce(torch.ones(1), group=statistics)
        if rank == 0 and step == FAULT_AT_STEP - 1:
            os.write(ready, f"{READY}\n".encode())
        time.sleep(SECONDS_PER_STEP)


def main(scenario: str, store: str) -> None:
    torch.set_num_threads(1)
    ready = os.dup(1)
    os.dup2(2, 1)  # some releases of gloo print as they connect
    fork = multiprocessing.get_context("fork")  # so that torch is imported once
    for rank in range(WORLD):
        fork.Process(target=serve, args=(rank, scenario, store, ready)).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
