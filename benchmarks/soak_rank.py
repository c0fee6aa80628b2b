"""One rank of the soak: it trains a small model while two more threads communicate. The data is generated."""

import gc
import hashlib
import json
import os
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from soak_checks import IDLE_EVERY, STALL_AFTER, planned

import wedgewatch
from wedgewatch.recorder import layout, state

STEPS = 50  # in a round, on each thread
PAUSE = 0.02  # seconds after a step


class Rank:
    def __init__(self) -> None:
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.groups = {name: dist.new_group(group_desc=name) for name in ("collectives", "ring")}
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.progress_at, self.longest_gap = time.monotonic(), 0.0

    def random(self, seq: int, *shape: int) -> torch.Tensor:
        return torch.randn(*shape, generator=torch.Generator().manual_seed(seq * self.world + self.rank))

    def planned_tensor(self, seq: int) -> torch.Tensor:
        plan = planned(seq)
        return self.random(seq, plan.length).to(getattr(torch, plan.dtype))

    def train(self, step: int) -> torch.Tensor:
        batch = self.random(step, 16, 32)
        self.optimizer.zero_grad()
        (self.model(batch) - batch.sin().sum(1, keepdim=True)).square().mean().backward()
        for work in [dist.all_reduce(weights.grad, async_op=True) for weights in self.model.parameters()]:
            work.wait()
        self.optimizer.step()
        wedgewatch.progress()
        now = time.monotonic()
        self.progress_at, self.longest_gap = now, max(self.longest_gap, now - self.progress_at)
        wedgewatch.agree("step", step, step=step, strict=True)
        return torch.nn.utils.parameters_to_vector(self.model.parameters()).detach()

    def collect(self, seq: int) -> torch.Tensor:
        tensor, group = self.planned_tensor(seq), self.groups["collectives"]
        if planned(seq).collective == "all_reduce":
            dist.all_reduce(tensor, group=group)
        else:
            dist.broadcast(tensor, seq % self.world, group=group)
        return tensor

    def pass_on(self, seq: int) -> torch.Tensor:
        tensor, group = self.planned_tensor(seq), self.groups["ring"]
        received, before = torch.empty_like(tensor), (self.rank - 1) % self.world
        sending = dist.isend(tensor, (self.rank + 1) % self.world, group=group)
        with wedgewatch.waiting("the previous stage", on=[before]):
            dist.recv(received, before, group=group)
        sending.wait()
        return received

    def round(self, number: int) -> str:
        """A hash of every bit of every result. Two threads are new each time, so lanes change hands."""

        def stream(step) -> str:
            results = hashlib.sha256()
            for seq in range(number * STEPS + 1, (number + 1) * STEPS + 1):
                results.update(bytes(step(seq).view(torch.uint8).tolist()))
                time.sleep(PAUSE)
            return results.hexdigest()

        wedgewatch.note("round", number)
        with ThreadPoolExecutor(2, thread_name_prefix="stream") as pool:
            others = pool.map(stream, (self.collect, self.pass_on))
            return " ".join([stream(self.train), *others])

    def sabotage(self, number: int, leaked: list[object]) -> None:
        """One fault for each check."""
        leaked += [os.urandom(1 << 20), os.open(os.devnull, os.O_RDONLY)]
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        splice_records()
        if number == 2:
            # Not the last bit, which would be rounded away.
            self.model[2].bias.data.view(torch.int32).bitwise_xor_(1 << 12)
            time.sleep(1.5 * STALL_AFTER)


def splice_records() -> None:
    """Gives records the second half of an older one, as a torn copy has, and a checksum that fits."""
    ring, width = state.tables.ring, 8 * layout.RECORD_WORDS
    for back in range(32):
        at, older = (
            8 * layout.HISTORY_AT + (ring.words[layout.HEAD] - back - more) % ring.history * width
            for more in (0, 101)
        )
        record = ring.bytes[at : at + 32] + ring.bytes[older + 32 : older + layout.RECORD.size]
        ring.bytes[at : at + 8 * layout.WAITED] = record + zlib.adler32(record).to_bytes(8, "little")


def main(folder: Path, sabotaged: bool) -> None:
    me, process, leaked = Rank(), psutil.Process(), []
    gc.freeze()  # or each collection would walk all of torch
    idle_at, end = time.monotonic() + IDLE_EVERY, torch.zeros(1)
    with open(folder / f"rounds-{me.rank}", "w", buffering=1) as rounds:
        for number in range(sys.maxsize):
            if me.rank == 0 and time.monotonic() > idle_at:  # the others wait in the broadcast
                wedgewatch.set_pending(0)
                time.sleep(1.5 * STALL_AFTER)
                idle_at = time.monotonic() + IDLE_EVERY
            dist.broadcast(end.fill_((folder / "flag-end").exists()), 0)
            if me.rank == 0:
                wedgewatch.set_pending(0 if end else 1)
            if end:
                break
            me.progress_at = time.monotonic()
            if sabotaged and me.rank == 1:
                me.sabotage(number, leaked)
            results = me.round(number)
            gc.collect()  # garbage is no leak
            memory = process.memory_info()
            usage = {
                "bytes": memory.rss - memory.shared,
                "objects": sys.getallocatedblocks(),
                "threads": process.num_threads(),
                "descriptors": process.num_fds(),
            }
            print(json.dumps({"results": results, "longest_gap": me.longest_gap, **usage}), file=rounds)
    dist.destroy_process_group()
