"""Stacks that Python prints itself: faulthandler's dumps, and tracebacks."""

import re
from dataclasses import dataclass, field

from wedgewatch.collectors import faulthandler_dump
from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.base import Found, LineSource, shorten
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.collectors.sources.titles import rank_in_heading
from wedgewatch.evidence.process import Status
from wedgewatch.evidence.stacks import Frame, Stack, StackDump

_FATAL = re.compile(r"Fatal Python error: (Segmentation fault|Bus error|Illegal instruction|Floating)")
_SIGNALS = {"S": "SIGSEGV", "B": "SIGBUS", "I": "SIGILL", "F": "SIGFPE"}
_TRACEBACK_FRAME = re.compile(r'File "([^"]{0,1000})", line (\d{1,9}), in (.{1,400})')
_EXCEPTION = re.compile(r"(?:\w+\.)*[A-Z]\w*(?:Error|Exception|Interrupt|Exit|Empty|Timeout)(?:$|: )")
_OUTERMOST = ("<module>", "_run_module_as_main")
_LONGEST_GAP = 20  # lines between two frames of a traceback


@dataclass
class _Dump:
    speaker: Speaker
    signal: str
    stacks: list[Stack] = field(default_factory=list)


class Faulthandler(LineSource):
    cues = ("most recent call first",)

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.dumps: dict[str, _Dump] = {}
        self.signals: dict[str, str] = {}
        self.heading: tuple[int, tuple[int, ...]] = (0, ())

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
            self._end(stream)
            if fatal := _FATAL.match(text):
                self.signals[stream] = _SIGNALS[fatal[1][0]]
        elif rank := rank_in_heading(text):
            self.heading = line.number, rank
        return False

    def finish(self) -> None:
        for stream in list(self.dumps):
            self._end(stream)

    def _add_thread(self, line: Line, stack: Stack) -> None:
        stream = line.speaker.stream
        if dump := self.dumps.get(stream):
            # The main thread comes last.
            after_main = any(frame.function in _OUTERMOST for frame in dump.stacks[-1].frames[-1:])
            repeated = any(other.thread_id == stack.thread_id for other in dump.stacks)
            if after_main or repeated or len(dump.stacks) >= limits.THREADS_KEPT:
                self._end(stream)
        if stream not in self.dumps:
            (at, rank), self.heading = self.heading, (0, ())
            guesses = (rank if line.number - at <= 3 else ()) + line.speaker.guesses
            self.dumps[stream] = _Dump(line.speaker._replace(guesses=guesses), self.signals.pop(stream, ""))
        self.dumps[stream].stacks.append(stack)

    def _end(self, stream: str) -> None:
        dump = self.dumps.pop(stream, None)
        if dump is None or not any(stack.frames for stack in dump.stacks):
            return
        speaker = dump.speaker
        if speaker.rank is None and speaker.pid is None and not speaker.name:
            speaker = speaker._replace(name=dump.stacks[-1].thread_id)
        process = self.found.add_dump(speaker, StackDump("faulthandler", dump.stacks))
        if dump.signal:
            process.status = Status("gone", exit_signal=dump.signal)
        self.found.recognise("faulthandler dump")


@dataclass
class _Traceback:
    speaker: Speaker
    frames: list[Frame] = field(default_factory=list)
    gap: int = 0


class Tracebacks(LineSource):
    cues = ("Traceback (most recent",)

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.open: dict[str, _Traceback] = {}
        self.chained: set[str] = set()
        self.anonymous = 0

    def read(self, line: Line) -> bool:
        text, stream = line.text, line.speaker.stream
        if text.endswith("Traceback (most recent call last):"):
            self._end(stream, "")
            self.open[stream] = _Traceback(line.speaker)
            return True
        traceback = self.open.get(stream)
        if traceback is None:
            if text.startswith(("During handling of the above", "The above exception was")):
                self.chained.add(stream)
            return False
        if frame := _TRACEBACK_FRAME.match(text):
            traceback.frames.append(Frame(frame[3], frame[1], int(frame[2])))
            del traceback.frames[: -limits.FRAMES_KEPT]
            traceback.gap = 0
        elif _EXCEPTION.match(text[:300]):
            self._end(stream, shorten(text, 400))
            return False
        elif traceback.gap > _LONGEST_GAP:
            self._end(stream, "")
        else:
            if traceback.frames and not traceback.gap:
                traceback.frames[-1].code = shorten(text)
            traceback.gap += 1
        return True

    def finish(self) -> None:
        if self.open:
            self.found.complain("a traceback is cut short")
        for stream in list(self.open):
            self._end(stream, "")

    def _end(self, stream: str, error: str) -> None:
        traceback = self.open.pop(stream, None)
        if traceback is None or not traceback.frames:
            return
        self.found.recognise("traceback")
        if stream in self.chained:
            self.chained.discard(stream)  # the first of a chain shows where the thread was
            return
        speaker = traceback.speaker
        is_rank = speaker.rank is not None or bool(speaker.position)
        in_torch = any("torch/distributed/" in frame.file for frame in traceback.frames[-3:])
        if not is_rank and speaker.pid is None and not speaker.name and not speaker.guesses:
            # Nothing tells whether two of these come from one process.
            self.anonymous = self.anonymous % limits.THREADS_KEPT + 1
            speaker = speaker._replace(stream=f"{stream} traceback {self.anonymous}")
        dump = StackDump("traceback", [Stack(traceback.frames[::-1])], error=error)
        interrupted = error.startswith("KeyboardInterrupt")
        self.found.add_dump(speaker, dump, maybe=not (is_rank or in_torch or interrupted))
