"""What libraries of GPU kernels log: FlashInfer's builds, and the timeouts in DeepEP's barrier."""

import re

from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.base import LineSource
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.evidence.logs import Logged

_BUILD = re.compile(r"(Finished l|L)oading JIT ops: (\w{1,300})")
# Thread n of the barrier watches peer n, whose value stays above 0 until that peer arrives.
_BARRIER = re.compile(
    r"DeepEP timeout check failed: (?:rank = (\d{1,2}), thread = (\d{1,2}), value = (-?\d{1,10}))?"
)


class Builds(LineSource):
    cues = ("oading JIT ops: ",)

    open: dict[str, tuple[int, int]] = {}  # by name: how many processes build it, and the progress by then

    def read(self, line: Line) -> bool:
        if "JIT ops" in line.text and (build := _BUILD.search(line.text, 0, 2000)):
            builders = self.open.pop(build[2], (0, 0))[0] + (1 if build[1] == "L" else -1)
            if builders > 0 and len(self.open) < limits.FINDINGS_KEPT:
                self.open[build[2]] = builders, self.found.span.progress.total()
        return False

    def finish(self) -> None:
        for name, (_, progress) in self.open.items():
            if progress == self.found.span.progress.total():
                self.found.log(Speaker(), Logged("building", f"FlashInfer's kernel {name[:60]}"))
                self.found.recognise("kernel builds")


class DeepEp(LineSource):
    cues = ("DeepEP timeout check failed",)

    def read(self, line: Line) -> bool:
        if "DeepEP" in line.text and (said := _BARRIER.search(line.text, 0, 2000)):
            rank, peer, value = said.groups()
            entry = Logged("expert_wait", rank=int(rank) if rank else None)
            entry.text = peer if value and int(value) > 0 else ""
            self.found.logged.setdefault((entry.kind, rank, entry.text), entry)
            self.found.recognise("DeepEP timeouts")
        return False
