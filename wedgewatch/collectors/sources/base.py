"""What a source is, and where it puts what it finds."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import IO, ClassVar, NamedTuple

import msgspec

from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.flight.dump import Dump
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.collectors.sources.runs import Run, Runs, Span
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.gpu import Gpu
from wedgewatch.evidence.logs import Logged, LoggedOp
from wedgewatch.evidence.process import Process
from wedgewatch.evidence.ras import RasReport
from wedgewatch.evidence.stacks import StackDump

Cue = str | re.Pattern[str]
# The exit codes, as Python reports them, that show a process to have been killed.
# Not SIGABRT, which ends a rank whose watchdog timed out, nor SIGTERM, which a launcher sends.
KILLERS = {"-9": "SIGKILL", "-11": "SIGSEGV", "-7": "SIGBUS", "-4": "SIGILL", "-8": "SIGFPE"}


@dataclass
class Found:
    """What one file holds, or one run in it. `merge` joins those of all files into the evidence."""

    file: str
    written_at: float | None = None  # Unix time; a copy or a zip makes it later
    part: int = 0  # counts the places where the file was cut
    span: Span = field(default_factory=Span)
    kinds: list[str] = field(default_factory=list)  # the sources that recognised something
    processes: dict[Speaker, Process] = field(default_factory=dict)
    # These count only if other evidence shows them to be part of the job, as most lines of ps are not.
    maybe: dict[Speaker, Process] = field(default_factory=dict)
    gpus: list[Gpu] = field(default_factory=list)
    logged: dict[Hashable, Logged] = field(default_factory=dict)  # by topic, so that the latest stands
    logged_ops: list[LoggedOp] = field(default_factory=list)
    ras: list[RasReport] = field(default_factory=list)
    flight: list[Dump] = field(default_factory=list)
    findings: dict[str, str] = field(default_factory=dict)  # by topic, so that the latest stands
    problems: list[str] = field(default_factory=list)
    world_size: int = 0
    axis_sizes: dict[str, int] = field(default_factory=dict)
    pending: int | None = None

    def process(self, speaker: Speaker, *, maybe: bool = False) -> Process:
        """Returns the speaker's process. Its id is provisional: `merge` replaces it."""
        known = self.maybe if maybe else self.processes
        if speaker not in known:
            if len(known) >= limits.PROCESSES:
                raise InputError(f"{self.file}: more than the limit of {limits.PROCESSES:,} processes")
            known[speaker] = Process(
                f"{self.file}#{self.part}.{len(self.processes) + len(self.maybe)}",
                rank=speaker.rank,
                name=speaker.name,
                pid=speaker.pid,
                host=speaker.host,
                position=dict(speaker.position),
            )
        return known[speaker]

    def add_dump(self, speaker: Speaker, dump: StackDump, *, maybe: bool = False) -> Process:
        process = self.process(speaker, maybe=maybe)
        process.dumps = [*process.dumps, dump][-limits.DUMPS_KEPT :]
        return process

    def log(self, speaker: Speaker, entry: Logged, *, replaces: bool = True) -> Hashable:
        """Keeps a message, and returns its topic. The speaker joins the job only if it is surely a rank."""
        if speaker.is_named:
            is_rank = speaker.rank is not None or any(axis != "dp" for axis, _ in speaker.position)
            entry.process = self.process(speaker, maybe=not (is_rank or speaker.guesses)).id
        entry.host = entry.host or speaker.host
        topic = entry.kind, entry.process, entry.host, entry.rank, entry.peer
        if len(self.logged) < limits.MESSAGES_KEPT and (replaces or topic not in self.logged):
            self.logged[topic] = entry
        return topic

    def add_op(self, op: LoggedOp) -> None:
        if len(self.logged_ops) < limits.PROCESSES:
            self.logged_ops.append(op)

    def add_ras(self, report: RasReport) -> None:
        """Keeps the last two reports, which tell frozen counts from moving ones."""
        self.ras = [*self.ras[-1:], report]

    def recognise(self, kind: str) -> None:
        if kind not in self.kinds:
            self.kinds.append(kind)

    def note(self, topic: str, finding: str) -> None:
        if topic in self.findings or len(self.findings) < limits.FINDINGS_KEPT:
            self.findings[topic] = finding

    def complain(self, problem: str) -> None:
        message = f"{self.file}: {problem}"
        if message not in self.problems and len(self.problems) < limits.FINDINGS_KEPT:
            self.problems.append(message)


class Log:
    """One file while it is read: the part that is being filled in, and the runs before that."""

    def __init__(self, file: str, written_at: float | None) -> None:
        self.found = Found(file, written_at)
        self.runs = Runs()
        self.kinds: list[str] = []

    def cut(self) -> None:
        """Ends the current part."""
        found = self.found
        self.kinds += [kind for kind in found.kinds if kind not in self.kinds]
        self.runs.add(Run([found], found.span))
        self.found = Found(found.file, found.written_at, found.part + 1)


class LineSource(msgspec.Struct):
    """Reads text. It is shown the lines around its cues, and more for as long as it asks."""

    # A cue is looked for before prefixes and JSON escapes come off, so it has no quote and no anchor.
    cues: ClassVar[tuple[Cue, ...]] = ()
    latest_cues: ClassVar[tuple[str, ...]] = ()  # lines that come by the million, of which the last matter
    only_the_last: ClassVar[bool] = False  # of many records in a row, only each speaker's last few matter

    found: Found

    def read(self, line: Line) -> bool:
        """Reads one line, and returns whether the lines that follow may belong with it."""
        raise NotImplementedError

    def finish(self) -> None:
        """Completes what is still open at the end of the file."""


class FileSource(NamedTuple):
    """Reads a whole file, binary or not, that it knows by its first bytes."""

    recognises: Callable[[bytes], bool]
    read: Callable[[IO[bytes], Found], bytes | None]  # gives back what turns out to be text


class JsonSource(NamedTuple):
    """Reads a JSON value, which may lie inside a log or a paste."""

    name: str
    key: str  # one that this format has and no other
    read: Callable[[str, Speaker, Found], None]


def shorten(text: str, most: int = 200) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
