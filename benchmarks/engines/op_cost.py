"""What one stamp of an adapter costs, with its wrapper: the CPU time that it adds to an empty method."""

import statistics
import tempfile
import time

import wedgewatch
from wedgewatch.recorder import calls, layout
from wedgewatch.recorder.engines import hooks


class Queue:
    def bare(self, timeout=None):
        pass

    def dequeue(self, timeout=None):
        pass


def seconds_per_stamp(calls_per_turn=2000, turns=25):
    def turn(method):
        start = time.thread_time()
        for _ in range(calls_per_turn):
            method(timeout=1)
        return (time.thread_time() - start) / calls_per_turn

    def waiting(*_, **__):
        return calls.Block("dequeue", layout.WAITING, ("1",))

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        wedgewatch.install(run_dir=folder)
        try:
            hooks.wrap(hooks.Part("a queue", ()), hooks.Hook("", waiting), Queue, "dequeue")
            return statistics.median(turn(Queue().dequeue) - turn(Queue().bare) for _ in range(turns))
        finally:
            wedgewatch.uninstall()
