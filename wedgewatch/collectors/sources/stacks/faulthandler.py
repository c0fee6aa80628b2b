"""faulthandler's dumps, alone or within a log."""

import re
from dataclasses import dataclass, field

from wedgewatch.collectors.instruments import faulthandler_dump
from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.collectors.sources.stacks.dump_source import DumpSource
from wedgewatch.evidence.process import Status
from wedgewatch.evidence.stacks import Stack, StackDump

_FATAL = re.compile(r"Fatal Python error: (Segmentation fault|Bus error|Illegal instruction|Floating)")
_SIGNALS = {"S": "SIGSEGV", "B": "SIGBUS", "I": "SIGILL", "F": "SIGFPE"}
_OUTERMOST = ("<module>", "_run_module_as_main")


@dataclass
class _Dump:
    speaker: Speaker
    signal: str
    stacks: list[Stack] = field(default_factory=list)


class Faulthandler(DumpSource[_Dump]):
    cues = ("most recent call first",)

    signals: dict[str, str] = {}

    def read(self, line: Line) -> bool:
        text, stream = line.text, line.speaker.stream
        if text.endswith("call first):") and (thread := faulthandler_dump.THREAD.search(text[-200:])):
            self._add_thread(line, Stack([], thread[2] or "", thread[1] or ""))
            return True
        if stream in self.dumps and (frame := faulthandler_dump.parse_frame(text)):
            frames = self.dumps[stream].stacks[-1].frames
            if len(frames) < limits.FRAMES_KEPT:
                frames.append(frame)
            return True
        if text.startswith(("Timeout (", "Fatal Python error")):
            self.end(stream)
            if fatal := _FATAL.match(text):
                self.signals[stream] = _SIGNALS[fatal[1][0]]
        else:
            self.note_heading(line)
        return False

    def _add_thread(self, line: Line, stack: Stack) -> None:
        stream = line.speaker.stream
        if dump := self.dumps.get(stream):
            # The main thread comes last.
            after_main = any(frame.function in _OUTERMOST for frame in dump.stacks[-1].frames[-1:])
            repeated = any(other.thread_id == stack.thread_id for other in dump.stacks)
            headed = any(rank not in dump.speaker.guesses for rank in self.heading_above(line, 1))
            if after_main or repeated or headed or len(dump.stacks) >= limits.THREADS_KEPT:
                self.end(stream)
        if stream not in self.dumps:
            guesses = self.take_heading(line, 3) + line.speaker.guesses
            self.dumps[stream] = _Dump(line.speaker._replace(guesses=guesses), self.signals.pop(stream, ""))
        self.dumps[stream].stacks.append(stack)

    def keep(self, dump: _Dump) -> None:
        if not any(stack.frames for stack in dump.stacks):
            return
        speaker = dump.speaker
        if speaker.rank is None and speaker.pid is None and not speaker.name:
            speaker = speaker._replace(name=dump.stacks[-1].thread_id)
        process = self.found.add_dump(speaker, StackDump("faulthandler", dump.stacks))
        if dump.signal:
            process.status = Status("gone", exit_signal=dump.signal)
        self.found.recognise("faulthandler dump")
