"""Backtraces of gdb, cuda-gdb and pstack: `bt`, or `thread apply all bt`."""

import re
from dataclasses import dataclass, field

from wedgewatch.collectors.instruments.pyspy_formats import LONGEST_NAME
from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.collectors.sources.stacks.dump_source import DumpSource
from wedgewatch.collectors.sources.titles import guesses_of
from wedgewatch.evidence.stacks import Frame, Stack, StackDump

_THREAD = re.compile(
    r'Thread (\d{1,6}) \((?:Thread 0x[\da-f]+ \()?(?:LWP|process) (\d{1,9})\)?(?: "([^"]{0,40})")?'
)
_FRAME = re.compile(r"#(\d{1,5}) +(?:0x[\da-f]+ in |(?=[^\s(]{1,400}(?:\([^()]{0,400}\))? \())(.+)")
_PLACE = re.compile(r"(?:^| )(?:from (\S+)|at (\S+):(\d{1,9}))$")
_ATTACHED = re.compile(r"Attaching to process (\d{1,9})")
_HEADING_REACH = 60  # lines; gdb prints much as it attaches


@dataclass
class _Dump:
    subject: Speaker
    stacks: list[Stack] = field(default_factory=list)
    numbers: set[str] = field(default_factory=set)  # gdb's own, of the threads


class Gdb(DumpSource[_Dump]):
    cues = (
        re.compile(r"#\d+ +\**0x[0-9a-f]+ in "),
        re.compile(r"#0 +\w+ \("),
        "(LWP ",
        "Attaching to process",
    )

    pid: int | None = None
    depth: int = -1  # of the last frame

    def read(self, line: Line) -> bool:
        text, stream = line.text, line.speaker.stream
        if frame := _FRAME.match(text.replace("**", "")):  # people mark a frame in bold
            self._add_frame(line, int(frame[1]), frame[2])
        elif thread := _THREAD.match(text):
            dump = self.dumps.get(stream)
            if dump is None or thread[1] in dump.numbers or not dump.numbers:
                dump = self._start(line)
            dump.numbers.add(thread[1])
            name, tid = "MainThread" if thread[1] == "1" else thread[3] or "", int(thread[2])
            if len(dump.stacks) < limits.THREADS_KEPT:
                dump.stacks.append(Stack([], name, thread[2], tid))
            self.depth = -1
        elif attached := _ATTACHED.match(text):
            self.end(stream)
            self.pid = int(attached[1])
        else:
            self.note_heading(line)
            return False
        return True

    def _start(self, line: Line) -> _Dump:
        self.end(line.speaker.stream)
        guesses = self.take_heading(line, _HEADING_REACH) + guesses_of(line.speaker)
        subject = Speaker(None, self.pid, line.speaker.host, guesses=guesses)
        self.dumps[line.speaker.stream] = dump = _Dump(subject)
        self.pid = None
        return dump

    def _add_frame(self, line: Line, depth: int, rest: str) -> None:
        dump = self.dumps.get(line.speaker.stream)
        if dump is None or depth <= self.depth:  # a plain `bt`, which is of the main thread after attaching
            dump = self._start(line)
            dump.stacks.append(Stack([], "MainThread"))
        self.depth = depth
        place = _PLACE.search(rest[-LONGEST_NAME:])
        function = rest.replace("(anonymous namespace)::", "").partition("(")[0].strip()[:LONGEST_NAME]
        file, number = (place[1] or place[2], int(place[3] or 0)) if place else ("", 0)
        if len(dump.stacks[-1].frames) < limits.FRAMES_KEPT:
            function = function.removeprefix("void ").removeprefix("non-virtual thunk to ")
            dump.stacks[-1].frames.append(Frame(function, file, number, native=True))

    def keep(self, dump: _Dump) -> None:
        if sum(len(stack.frames) for stack in dump.stacks) < 2:
            return
        main = next((stack.tid for stack in dump.stacks if stack.thread_name == "MainThread"), None)
        subject = dump.subject._replace(pid=dump.subject.pid or main)
        if subject.pid is None:
            subject = subject._replace(stream=f"backtrace {len(self.found.processes)}")
        self.found.add_dump(subject, StackDump("gdb", dump.stacks))
        self.found.recognise("gdb backtrace")
