"""Triage a large constructed log, and compare it with a bare Python loop over the same lines.

    python benchmarks/large_log.py [MEGABYTES]

The log mixes access lines, engine statistics and progress bars, and ends in an NCCL timeout.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROUTINE = (
    'INFO:     127.0.0.1:{n} - "POST /v1/completions HTTP/1.1" 200 OK\n'
    "[2026-01-02 03:04:05 TP0] Decode batch, #running-req: 8, #token: {n}, gen throughput (token/s): 911.2\n"
    "(APIServer pid=9210) INFO 01-02 03:04:05 [logger.py:41] Received request cmpl-{n}: max_tokens=128\n"
    "\x1b[36m[rank0]:\x1b[0m Train: 20%|██        | {n}/99999 [3:40:16<14:52:25, 35.55s/it]\r"
)
TIMEOUT = (
    "[rank{rank}]:[E102 03:04:05.436955737 ProcessGroupNCCL.cpp:689] [Rank {rank}] Watchdog caught "
    "collective operation timeout: WorkNCCL(SeqNum=7219, OpType=ALLREDUCE, NumelIn=64, NumelOut=64, "
    "Timeout(ms)=600000) ran for 600097 milliseconds before timing out.\n"
)
BARE_LOOP = "import sys\nfor line in open(sys.argv[1], encoding='utf-8'): pass"


def write_log(path, megabytes):
    chunk = "".join(ROUTINE.format(n=n) for n in range(3000)).encode()
    with path.open("wb") as log:
        while log.tell() < megabytes * 1_000_000:
            log.write(chunk)
        log.write("".join(TIMEOUT.format(rank=rank) for rank in (0, 1, 3)).encode())


def measure(*arguments):
    """Gives the output, the CPU seconds and the peak megabytes of a Python child."""
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE)
    output = child.stdout.read()
    _, _, usage = os.wait4(child.pid, 0)
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    largest = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "server.log")
        for megabytes in (largest // 10, largest):
            write_log(path, megabytes)
            _, bare, _ = measure("-c", BARE_LOOP, path)
            output, seconds, peak = measure("-m", "wedgewatch", "triage", "--json", path)
            verdict = json.loads(output)
            assert (verdict["verdict"], verdict["culprits"]) == ("straggler", [2]), verdict["summary"]
            print(
                f"{megabytes} MB: peak {peak:.0f} MB, {seconds:.1f} CPU s, "
                f"{seconds / bare:.1f} times a bare loop over its lines"
            )


if __name__ == "__main__":
    main()
