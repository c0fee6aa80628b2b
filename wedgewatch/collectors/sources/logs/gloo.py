"""Error lines of gloo."""

import re

from wedgewatch.collectors.sources.base import LineSource, shorten
from wedgewatch.collectors.sources.prefixes import NOBODY, Line
from wedgewatch.evidence.logs import Logged
from wedgewatch.evidence.stacks import StackDump

_TIMED_OUT = re.compile(r"Timed out waiting \d+ms for (?:send|recv) operation")
_LOST_PEER = re.compile(r"Connection (?:closed|reset) by peer|Read error \[")
_BARRIER = re.compile(
    r"\[Rank (\d{1,6})\]: Ranks? ((?:\d{1,6},? )+)failed to pass monitoredBarrier in (\d{1,12}) ms"
)
_WRONG_SIZE = re.compile(r"op\.preamble\.length <= op\.nbytes\. (\d+) vs (\d+)")


class GlooErrors(LineSource):
    cues = (
        "Timed out waiting",
        re.compile(r"gloo.{0,120}(?:by peer|Read error)"),
        "monitoredBarrier",
        "op.preamble",
    )

    def read(self, line: Line) -> bool:
        text = line.text[:2000]
        if "monitoredBarrier" in text and (barrier := _BARRIER.search(text)):
            self._add_barrier(line, barrier)
        elif "op.preamble" in text and (sizes := _WRONG_SIZE.search(text)):
            self._add_error(line, sizes)
            self.found.note("size", f"gloo received {sizes[1]} bytes where {sizes[2]} were expected.")
        elif "imed out" in text and (timeout := _TIMED_OUT.search(text)):
            self.found.span.trouble("timeout", line.raw, line.speaker.rank)
            self._add_error(line, timeout)
            self.found.log(NOBODY, Logged("gloo_timeout"))
        elif "gloo" in text and (lost := _LOST_PEER.search(text)):
            self._add_error(line, lost)
        return False

    def _add_error(self, line: Line, error: re.Match[str]) -> None:
        dump = StackDump("log", error=shorten(error.string[error.start() :]))
        self.found.add_dump(line.speaker, dump, maybe=not line.speaker.is_named)
        self.found.note(error[0][:12], f"A rank's log says: {dump.error}")
        self.found.recognise("gloo errors")

    def _add_barrier(self, line: Line, barrier: re.Match[str]) -> None:
        reporter, absent = int(barrier[1]), tuple(map(int, re.findall(r"\d+", barrier[2])))
        self.found.span.trouble("timeout", line.raw, line.speaker.rank)
        speaker = line.speaker._replace(rank=reporter) if line.speaker.rank is None else line.speaker
        self.found.log(
            speaker, Logged("barrier_failed", rank=reporter, absent=absent, waited=int(barrier[3]) / 1000)
        )
        self.found.recognise("gloo errors")
