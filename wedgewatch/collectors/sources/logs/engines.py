"""What vLLM and SGLang say in their logs."""

import re

from wedgewatch.collectors.sources.base import Found, LineSource
from wedgewatch.collectors.sources.logs.exits import KILLERS
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.evidence.process import Status

_VLLM_LOAD = re.compile(
    r"prompt throughput: (?P<prompt>[\d.]+) tokens/s, "
    r"Avg generation throughput: (?P<output>[\d.]+) tokens/s, "
    r"Running: (?P<running>\d{1,9}) reqs,.{0,40}? (?:Waiting|Pending): (?P<waiting>\d{1,9})"
)
_RANK = re.compile(r"world_size=(\d{1,6}) rank=(\d{1,6}) local_rank")
_OWN_DUMP = re.compile(r"Pyspy dump for PID (\d{1,9})")  # older titles lack the position
_DIED = re.compile(
    r"Worker proc VllmWorker-(\d{1,6}) died unexpectedly|Rank (\d{1,6}) scheduler is dead"
    r"|RayWorkerProc rank=\[([\d, ]{1,500})\] died unexpectedly"
    r"|Subprocess \S+ \(pid=(?P<pid>\d{1,9})\) crashed with"
)
_EXIT_CODE = re.compile(r"exit code:? (-\d{1,3})\b")
_NCCL_TIMEOUT = "Watchdog caught collective"
# The cue, what it says, and whether it shows that work was stuck. A long compile also gives the last.
_STALLS = (
    ("watchdog timeout (", "SGLang's watchdog saw a batch make no progress.", True),
    ("Watchdog timeout (", "SGLang's watchdog saw a batch make no progress.", True),
    ("TimeoutError: RPC call to", "vLLM's engine timed out while it waited for its workers.", True),
    ("Engine iteration timed out", "vLLM's engine timed out in a step.", True),
    ("Health check failed. Server couldn", "SGLang's health check got no answer from its ranks.", False),
    ("No available shared memory broadcast", "vLLM waited a minute or more for a worker's queue.", False),
)


class EngineLog(LineSource):
    cues = (
        "local_rank=",
        "Init torch distributed",
        "died unexpectedly",
        "scheduler is dead",
        "crashed with exit",
        _NCCL_TIMEOUT,
    )
    latest_cues = ("generation throughput", "Decode batch", "Prefill batch", *(cue for cue, _, _ in _STALLS))

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.stalls: dict[str, bool] = {}
        self.timed_out = False

    def read(self, line: Line) -> bool:
        text = line.text[:2000]
        if line.speaker.pid and line.speaker.position:
            self.found.process(line.speaker, maybe=True)  # tells which rank a pid is
        elif line.speaker.position and (dumped := _OWN_DUMP.match(text)):
            self.found.process(line.speaker._replace(pid=int(dumped[1])), maybe=True)
        if "generation throughput" in text and (load := _VLLM_LOAD.search(text)):
            running, waiting = int(load["running"]), int(load["waiting"])
            self.found.note(
                "load",
                f"vLLM last logged {running} running and {waiting} waiting, at {load['output']} tokens/s.",
            )
            if (load["prompt"] + load["output"]).strip("0."):
                self.stalls.clear()
        elif text.startswith(("Decode batch", "Prefill batch")):
            self.stalls.clear()
        elif "local_rank=" in text and (rank := _RANK.search(text)):
            self.found.world_size, self.timed_out = int(rank[1]), False
            if line.speaker.pid:
                self.found.process(line.speaker._replace(rank=int(rank[2])), maybe=True)
        elif ("died" in text or "dead" in text or "crashed" in text) and (died := _DIED.search(text)):
            self._note_death(died, line.speaker.host)
        elif stalls := {finding: stuck for cue, finding, stuck in _STALLS if cue in text}:
            self.stalls.update(stalls)
        else:
            self.timed_out |= _NCCL_TIMEOUT in text
            return False
        self.found.recognise("engine log")
        return False

    def _note_death(self, died: re.Match[str], host: str) -> None:
        code = _EXIT_CODE.search(died.string)
        killer = KILLERS.get(code[1], "") if code else ""
        # After a timeout, NCCL's watchdog ends the ranks that waited. SGLang also reports those that it ends.
        if not killer and (self.timed_out or died["pid"]):
            return
        if died["pid"]:
            dead = [Speaker(pid=int(died["pid"]), host=host)]
        elif died[3]:
            dead = [Speaker(rank=int(rank)) for rank in re.findall(r"\b\d{1,6}\b", died[3])]
        else:  # these number the workers of one host
            dead = [Speaker(guesses=(int(died[1] or died[2]),), host=host)]
        for who in dead:
            self.found.process(who).status = Status("gone", exit_signal=killer)

    def finish(self) -> None:
        # Only a stall after the last sign of progress still stands.
        for finding, stuck in self.stalls.items():
            self.found.note(finding, finding)
            self.found.known_stalled |= stuck
