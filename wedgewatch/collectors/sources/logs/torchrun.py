"""torchrun's failure report."""

import re

from wedgewatch.collectors.sources import times
from wedgewatch.collectors.sources.base import KILLERS, LineSource
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.evidence.logs import Logged
from wedgewatch.evidence.process import Status

_FAILED_RANK = re.compile(r"rank +: (\d{1,7}) \(local_rank")
_EXIT_CODE = re.compile(r"exitcode +: (-?\d{1,3}) \(pid: (\d{1,9})\)")
_FAILED = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,4}) \(pid: (\d{1,9})\)")
_SIGNALLED = re.compile(r"Sending process (\d{1,9}) closing signal")
_HEADING = "Root Cause (first observed failure)"
_SIGNALS_WITHIN = 2.0  # seconds, in which a launcher signals all its ranks


class TorchrunFailure(LineSource):
    """Reads the launcher's last words, which name the first rank that it saw fail."""

    cues = (_HEADING, "failed (exitcode: ", " closing signal")

    ranks: dict[str, int | None] = {}
    signalled: dict[str, tuple[set[str], Line]] = {}  # by stream: the pids of one round, and its last line

    def read(self, line: Line) -> bool:
        text, stream = line.text, line.speaker.stream
        if " closing signal" in text and (signalled := _SIGNALLED.search(text)):
            pids, last = self.signalled.get(stream, (set(), line))
            pids = pids if _of_one_round(last, line) else set()
            pids.add(signalled[1])
            self.signalled[stream] = pids, line
        if "(exitcode: " in text and (first := _FAILED.search(text)):
            # The report comes only after the last attempt, and this line after each.
            self.found.span.trouble("death", line.raw, None)
            who = Speaker(pid=int(first[3]), host=line.speaker.host, name=f"local rank {first[2]}")
            pids, _ = self.signalled.pop(stream, (set(), line))
            self._add(who, first[1], siblings=max(len(pids - {first[3]}), int(first[2])))
        if text.startswith(_HEADING):
            self.ranks[stream] = None
            return True
        if stream not in self.ranks:
            return False
        if failed := _FAILED_RANK.match(text):
            self.ranks[stream] = int(failed[1])
        elif (ended := _EXIT_CODE.match(text)) and (rank := self.ranks.pop(stream)) is not None:
            code = ended[1]
            self.found.span.troubles.add(("death", rank))
            self.found.span.ended.add(rank)
            self.found.note(f"exit {rank}", f"torchrun first saw rank {rank} fail, with exit code {code}.")
            self._add(Speaker(rank=rank, pid=int(ended[2]), host=line.speaker.host), code)
        return False

    def _add(self, speaker: Speaker, code: str, siblings: int = 0) -> None:
        if code in KILLERS:
            self.found.process(speaker).status = Status("gone", exit_signal=KILLERS[code])
        self.found.log(speaker, Logged("exit", f"exit code {code}", siblings=siblings))
        self.found.recognise("torchrun failure")


def _of_one_round(earlier: Line, later: Line) -> bool:
    """Whether two signals belong to one end of the job. The ranks' own lines may come between them."""
    apart = times.between(times.time_in(earlier.raw), times.time_in(later.raw))
    return later.number - earlier.number <= 1 or (apart is not None and abs(apart) <= _SIGNALS_WITHIN)
