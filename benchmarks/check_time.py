"""How long `wedgewatch check` takes on a healthy host, beside a bare start of Python, in one run.

Real gloo ranks fill their rings and keep serving. The check searches the whole host, so this runs itself
in a pid and a mount namespace of its own, which needs root. The figures are medians over the turns.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

SERVER = """
import os, sys, time, torch, torch.distributed as dist, wedgewatch
ranks, rank = int(sys.argv[1]), 0
for child in range(1, ranks):
    if not os.fork():
        rank = child
        break
wedgewatch.install(job="benchmark", action="log", stall_after=600)
dist.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=ranks)
own = [dist.new_group([each]) for each in range(ranks)][rank]
tensor = torch.zeros(4)
for _ in range(5000):
    dist.all_reduce(tensor, group=own)
dist.barrier()
wedgewatch.set_pending(1)
print(flush=True)
while True:
    dist.all_reduce(tensor)
    wedgewatch.progress()
    time.sleep(0.2)
"""
ISOLATED = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]


def seconds_of(command: list[str]) -> tuple[float, float]:
    """On the wall clock, and of CPU."""
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--turns", type=int, default=15)
    arguments = parser.parse_args()
    if os.getpid() != 1:  # as the first process of the namespace, its end is the ranks' end too
        script = 'mount -t tmpfs tmpfs /dev/shm && exec "$@"'
        os.execvp(ISOLATED[0], [*ISOLATED, script, "sh", sys.executable, *sys.argv])
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    check = [sys.executable, "-m", "wedgewatch", "check"]
    commands = {"python -c pass": [sys.executable, "-c", "pass"], "check": check}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", SERVER, str(arguments.ranks), f"{folder}/store"]
        server = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert server.stdout and all(server.stdout.readline() for _ in range(arguments.ranks))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
        os.environ["PYTHONPYCACHEPREFIX"] = folder
        subprocess.run(check, check=True)
        turns = [list(map(seconds_of, commands.values())) for _ in range(arguments.turns)]
    for name, times in zip(commands, zip(*turns, strict=True), strict=True):
        wall, cpu = map(statistics.median, zip(*times, strict=True))
        print(f"{name:15} {wall:.3f} s, {cpu:.3f} s of CPU")
    ratio = statistics.median(ours[0] / bare[0] for bare, ours in turns)
    print(f"check takes {ratio:.1f} times as long as a bare Python")


if __name__ == "__main__":
    main()
