"""Time and peak memory of `wedgewatch triage` against `torchfrtrace`, on the same constructed dumps.

    python benchmarks/flight_recorder.py [--runs 3] [--growth]

A job of 128 ranks, in tensor-parallel groups of 8, has 2,000 entries on each rank, and one rank never
enters the last collective. Its dumps are read once with stack frames, and once without. `--growth` also
measures ten times the ranks, and ten times the entries. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RANKS, ENTRIES, GROUP_SIZE, CULPRIT = 128, 2000, 8, 77
MOST_TIME_RATIO, MOST_MEMORY_RATIO = 0.25, 0.2
MOST_GROWTH = 12.0  # at ten times the input; the rest is for a noisy machine
ROOT = Path(__file__).parents[1]
FRAMES = [
    {"name": "all_reduce", "filename": "/lib/torch/distributed/distributed_c10d.py", "line": 3245},
    {"name": "wrapper", "filename": "/lib/torch/distributed/c10d_logger.py", "line": 83},
    *({"name": f"layer{depth}", "filename": "/app/train.py", "line": 10 + depth} for depth in range(6)),
]


def write_dumps(folder: Path, ranks: int, entries: int, frames: bool) -> None:
    for rank in range(ranks):
        first = rank - rank % GROUP_SIZE
        groups = [("0", "default_pg"), (str(1 + rank // GROUP_SIZE), "tp")]
        members = [list(range(ranks)), list(range(first, first + GROUP_SIZE))]
        counts, rows = [0, 0], []
        for record in range(entries - (rank == CULPRIT)):
            done = record < entries - 1
            pg_id = int(record % 4 != 3 and done)
            counts[pg_id] += 1
            created = 1_700_000_000 * 10**9 + record * 10**6
            rows.append(
                {
                    **({"frames": list(FRAMES)} if frames else {}),
                    "record_id": record,
                    "pg_id": pg_id,
                    "process_group": groups[pg_id],
                    "collective_seq_id": counts[pg_id],
                    "p2p_seq_id": 0,
                    "op_id": counts[pg_id],
                    "profiling_name": "nccl:all_reduce",
                    "time_created_ns": created,
                    "input_sizes": [[1024, 1 + record % 16]],
                    "input_dtypes": ["BFloat16"],
                    "output_sizes": [[1024, 1 + record % 16]],
                    "output_dtypes": ["BFloat16"],
                    "state": "completed" if done else "scheduled",
                    "time_discovered_started_ns": None,
                    "time_discovered_completed_ns": created + 10**6 if done else None,
                    "retired": done,
                    "timeout_ms": 600_000,
                    "is_p2p": False,
                }
            )
        config = {
            name: {"name": name, "desc": label, "ranks": str(own)}
            for (name, label), own in zip(groups, members, strict=True)
        }
        dump = {"version": "2.10", "pg_config": config, "entries": rows}
        (folder / f"trace_{rank}").write_bytes(pickle.dumps(dump, 2))


def peak_bytes(pid: int) -> int:
    try:
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    except (OSError, IndexError):
        return 0


def measure(command: list[str]) -> tuple[float, float, float, str]:
    """Wall seconds, CPU seconds, the peak MB of the process plus those of its children, and its output."""
    with tempfile.TemporaryFile("w+") as output:
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT)
        children: dict[int, int] = {}
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            for child in psutil.Process(process.pid).children():
                children[child.pid] = peak_bytes(child.pid) or children.get(child.pid, 0)
            time.sleep(0.05)
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        output.seek(0)
        return wall, cpu, (1024 * ended[2].ru_maxrss + sum(children.values())) / 2**20, output.read()


def ours(folder: str) -> tuple[float, float, float]:
    *cost, output = measure([sys.executable, "-m", "wedgewatch", "triage", "--json", folder])
    assert json.JSONDecoder().raw_decode(output[output.index("{") :])[0]["culprits"] == [CULPRIT], output
    return tuple(cost)


def theirs(folder: str) -> tuple[float, float, float]:
    *cost, output = measure([str(Path(sys.executable).with_name("torchfrtrace")), folder, "-p", "trace_"])
    assert f"{{{CULPRIT}}}" in output, output
    return tuple(cost)


def show(name: str, cost: tuple[float, float, float]) -> None:
    print(f"{name:<28}{cost[0]:7.1f} s wall{cost[1]:7.1f} s CPU{cost[2]:7.0f} MB", flush=True)


def compare(frames: bool, runs: int) -> tuple[tuple[float, float, float], bool]:
    """Our cost, and whether it meets the targets."""
    with tempfile.TemporaryDirectory() as folder:
        write_dumps(Path(folder), RANKS, ENTRIES, frames)
        base, torch = map(min, zip(*((ours(folder), theirs(folder)) for _ in range(runs)), strict=True))
    print(f"{'With' if frames else 'Without'} stack frames")
    show("wedgewatch", base)
    show("torchfrtrace", torch)
    wall, cpu, memory = (own / other for own, other in zip(base, torch, strict=True))
    print(f"ratio: {wall:.2f} of the wall time, {cpu:.2f} of the CPU time, {memory:.2f} of the memory\n")
    # On a busy machine, wall time mostly measures the other processes.
    return base, cpu <= MOST_TIME_RATIO and memory <= MOST_MEMORY_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3, help="of each tool, in turn; the fastest counts")
    parser.add_argument("--growth", action="store_true", help="also measure ten times the input")
    options = parser.parse_args()
    base, met = compare(True, options.runs)
    met &= compare(False, options.runs)[1]
    for ranks, entries in [(10 * RANKS, ENTRIES), (RANKS, 10 * ENTRIES)] if options.growth else []:
        with tempfile.TemporaryDirectory() as folder:
            write_dumps(Path(folder), ranks, entries, frames=True)
            cost = ours(folder)
        show(f"{ranks:,} ranks x {entries:,}", cost)
        print(f"growth: {cost[1] / base[1]:.1f} times the CPU time, {cost[2] / base[2]:.1f} times the memory")
        met = met and max(cost[1] / base[1], cost[2] / base[2]) <= MOST_GROWTH
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
