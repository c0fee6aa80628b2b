"""The time and memory of triage, for 100 and for 1,000 generated ranks with full rings.

python -m benchmarks.scale.triage [--rounds N] [CASE...]
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import wedgewatch.cli.main  # so that the memory is the command's, and no import is timed
from benchmarks.scale.evidence import Constructed
from benchmarks.scale.faults import FAULTS
from benchmarks.scale.outcome import faults_in, report_lines
from benchmarks.scale.program import Layout

SMALL, LARGE = Layout(4, 5, 5), Layout(4, 5, 50)
MOST_RATIO, MOST_BYTES = 12, 10**9
FULL = 4096
# A fault, the ops in each ring, and the form on disk. The busy copy of a history can hold as many again.
CASES = {
    "stopped": ("stopped", FULL, Constructed.write),
    "host_sync": ("host_sync", FULL, Constructed.write),
    "mismatch": ("mismatch", FULL, Constructed.write),
    "dead": ("dead", FULL, Constructed.write),
    "long_cycle": ("long_cycle", FULL, Constructed.write_rings),
    "old_drift": ("old_drift", 2 * FULL, Constructed.write_rings),
}


def triage(folder, scenario):
    start = time.process_time()
    verdict = wedgewatch.triage(folder)
    report_lines(verdict)
    seconds = time.process_time() - start
    # ru_maxrss would count the parent's memory from before the exec.
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return seconds, peak, faults_in(verdict, scenario)


def in_a_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(triage, *arguments).result()


def measure(fault, history, write, rounds):
    """For each size the best time and the highest peak, with the sizes taking turns."""
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        jobs = [(Path(small), FAULTS[fault](SMALL)), (Path(large), FAULTS[fault](LARGE))]
        for folder, scenario in jobs:
            write(Constructed(scenario, history), folder)
        turns = [[in_a_new_process(*job) for job in jobs] for _ in range(rounds)]
    for runs in zip(*turns, strict=True):
        seconds, peaks, wrong = zip(*runs, strict=True)
        yield min(seconds), max(peaks), max(wrong)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"Generated jobs: {SMALL} and {LARGE}. CPU seconds, best of {arguments.rounds}.\n")
    print(f"| Fault | Read from | Ops per rank | {SMALL.size} ranks | {LARGE.size:,} ranks | Ratio | Peak |")
    print("| --- " * 7 + "|")
    missed = []
    for name in arguments.cases or CASES:
        _, history, write = CASES[name]
        (small, _, wrong), (large, peak, more) = measure(*CASES[name], arguments.rounds)
        form = "specimens" if write is Constructed.write else "ring files"
        figures = f"{small:.1f} s | {large:.1f} s | {large / small:.1f} | {peak / 1e6:.0f} MB"
        print(f"| `{name}` | {form} | {history:,} | {figures} |", flush=True)
        wrong += more + ["too slow"] * (large > MOST_RATIO * small) + ["too large"] * (peak >= MOST_BYTES)
        missed += [f"{name}: {each}" for each in wrong]
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
