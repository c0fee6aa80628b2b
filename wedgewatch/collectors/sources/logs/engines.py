"""Reads the inference engines' log messages, and saved copies of their /metrics pages."""

import re

import msgspec

from wedgewatch import engines
from wedgewatch.collectors.sources import limits, times
from wedgewatch.collectors.sources.base import KILLERS, LineSource
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.engines.facts import Message
from wedgewatch.evidence.logs import Logged
from wedgewatch.evidence.process import Status

_MESSAGES = engines.all_of(lambda engine: engine.messages)
_EACH_COUNTS = ("launch", "process", "rank", "death", "stall")  # of the other kinds, only the latest do
_EXIT_CODE = re.compile(r"exit code:? (-\d{1,3})\b")
_GAUGES = {name: kind for name, kind in engines.METRICS.items() if kind != "tokens"}
_SAMPLE = re.compile(r"([\w:]+)(\{.*\})? (\d{1,24})(?:\.[\de+]{0,24})?(?: \d+)?$")


class EngineLog(LineSource):
    cues = tuple(message.cue for message in _MESSAGES if message.kind in _EACH_COUNTS)
    latest_cues = tuple(message.cue for message in _MESSAGES if message.kind not in _EACH_COUNTS)

    stalls: dict[tuple[Speaker, str], Logged] = {}

    def read(self, line: Line) -> bool:
        text = line.text[:100_000]  # a dump of a step lists all its requests
        for message in _MESSAGES:
            if message.cue in text and (match := re.search(message.pattern, text)):
                self._note(message, match, line)
        return False

    def _note(self, message: Message, match: re.Match[str], line: Line) -> None:
        said, speaker, span = match.groupdict(""), line.speaker, self.found.span
        if message.kind == "launch":
            span.start(line.raw)
            return
        if message.kind == "process":
            if speaker.position and not speaker.pid and said.get("pid"):
                self.found.process(speaker._replace(pid=int(said["pid"])), maybe=True)
            return
        self.found.recognise("engine log")
        if message.kind == "rank":
            span.start(line.raw, int(said["rank"]))
            self.found.world_size = int(said["world_size"])
            if speaker.pid:
                self.found.process(speaker._replace(rank=int(said["rank"])), maybe=True)
        elif message.kind == "death":
            local = said.get("local_rank")
            span.trouble("death", line.raw, int(local) if local else None)
            self._note_death(said, line)
        elif message.kind in ("load", "note"):
            self.found.note(message.cue, message.finding.format_map(said))
        elif message.kind == "progress":
            self._note_progress(speaker.replica)
        elif len(self.stalls) < limits.MESSAGES_KEPT:
            if message.kind == "stall":
                span.trouble("stall", line.raw, None)
            self.stalls[speaker, message.cue] = Logged(message.kind, message.finding.format_map(said))

    def _note_progress(self, replica: int | None) -> None:
        """Drops the stalls that are over. One replica's work says nothing of another's."""
        span = self.found.span
        span.progress[replica] += 1
        self.stalls = {
            (speaker, cue): entry
            for (speaker, cue), entry in self.stalls.items()
            if replica is not None and speaker.replica not in (None, replica)
        }
        if not self.stalls:
            span.troubles = {trouble for trouble in span.troubles if trouble[0] != "stall"}

    def _note_death(self, said: dict[str, str], line: Line) -> None:
        code, host = _EXIT_CODE.search(line.text), line.speaker.host
        killer = KILLERS.get(code[1], "") if code else ""
        # A parent that reports its children by pid also reports those that it has ended itself.
        if killer and said.get("pid"):
            dead = self.found.process(Speaker(pid=int(said["pid"]), host=host))
            dead.status = Status("gone", exit_signal=killer)
        for rank in re.findall(r"\b\d{1,6}\b", said.get("ranks") or said.get("local_rank", "")):
            entry = Logged("died", killer, rank=int(rank), at=times.time_in(line.raw))
            self.found.log(Speaker(host=host), entry, replaces=bool(killer))

    def finish(self) -> None:
        # Only a stall after the last sign of progress still stands.
        for (speaker, _), entry in self.stalls.items():
            if entry.kind != "starting":
                self.found.note(entry.text, entry.text)
            self.found.log(speaker, entry)


class EngineMetrics(LineSource):
    # Without the engine's prefix, so that one search finds both spellings.
    cues = tuple(
        metric.name.rpartition(":")[2]
        for metric in engines.all_of(lambda engine: engine.metrics)
        if metric.kind != "tokens"
    )

    gauges: dict[str, dict[str, int]] = msgspec.field(default_factory=lambda: {"running": {}, "waiting": {}})

    def read(self, line: Line) -> bool:
        sample = _SAMPLE.match(line.text[:2000])
        if sample and sample[1] in _GAUGES and len(series := self.gauges[_GAUGES[sample[1]]]) < 10_000:
            series[sample[2] or ""] = int(sample[3])
            self.found.recognise("engine metrics")
        return False

    def finish(self) -> None:
        if any(self.gauges.values()):
            # Each stage of a pipeline counts the same requests.
            running, waiting = (max(series.values(), default=0) for series in self.gauges.values())
            self.found.pending = running + waiting
            self.found.note(
                "metrics",
                f"The metrics show {running} running and {waiting} waiting; they freeze in a wedge.",
            )
