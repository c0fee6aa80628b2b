"""Python's tracebacks, alone or within a log."""

import re
from dataclasses import dataclass, field

from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.base import LineSource, shorten
from wedgewatch.collectors.sources.logs.store import place_in
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.evidence.logs import Logged
from wedgewatch.evidence.stacks import Frame, Stack, StackDump

FRAME = re.compile(r'File "([^"]{0,1000})", line (\d{1,9}), in (.{1,400})')
# As Rich draws them, for Typer, Lightning and Accelerate. Of a path that it wraps, the end is enough.
_BOXED_FRAME = re.compile(r"│ ?(\S{1,1000}):(\d{1,9}) in (\S{1,400}) *│$")
_BOXED_CODE = re.compile(r"│ ❱ +\d+ ")
# By its name, or by its module and a message: a log's "INFO: ..." or a line of code may stand in between.
_EXCEPTION = re.compile(
    r"(?:\w+\.)*(?:[A-Z]\w*(?:Error|Interrupt|Exit|Timeout|Iteration)|\w*Exception|\w*Empty)(?:$|: )"
    r"|(?:[a-z_]\w*\.)+[A-Z][a-z]\w*: "
)
_IN_THREAD = re.compile(r"Exception in thread (.{1,100}):$")
_LONGEST_GAP = 20  # lines between two frames of a traceback
_OUTLIVED_BY = 3  # lines that show progress; an engine logs one or two more for the time before a hang
_KINDS_KEPT = 4  # of exceptions, for each process


@dataclass
class _Traceback:
    speaker: Speaker
    thread: str
    progress: int  # how much the log had shown by then
    frames: list[Frame] = field(default_factory=list)
    gap: int = 0
    error: str = ""
    headed: bool = True  # without its first line, only an exception shows that it is a traceback


class Tracebacks(LineSource):
    cues = ("Traceback (most recent call last",)
    only_the_last = True

    open: dict[str, _Traceback] = {}
    heard: set[str] = set()
    chained: set[str] = set()
    threads: dict[str, str] = {}
    ended: dict[Speaker, dict[object, _Traceback]] = {}  # the latest of each kind
    anonymous: int = 0

    def read(self, line: Line) -> bool:
        text, stream = line.text, line.speaker.stream
        if text.endswith(("Traceback (most recent call last):", "─╮")) and "Traceback (most" in text:
            self._end(stream, "")
            self.open[stream] = _Traceback(
                line.speaker, self.threads.pop(stream, ""), self._progress(line.speaker)
            )
            return True
        traceback = self.open.get(stream)
        if traceback is None and stream not in self.heard and FRAME.match(text):  # a paste may begin here
            traceback = self.open[stream] = _Traceback(
                line.speaker, "", self._progress(line.speaker), headed=False
            )
        if traceback is None:
            if text.startswith(("During handling of the above", "The above exception was")):
                if stream in self.heard:  # or else the chain's first part is not in the paste
                    self.chained.add(stream)
            elif thread := _IN_THREAD.search(text[-200:]):
                self.threads[stream] = thread[1]
            return False
        if frame := FRAME.match(text) or _BOXED_FRAME.match(text):
            traceback.frames.append(Frame(frame[3], frame[1], int(frame[2])))
            del traceback.frames[: -limits.FRAMES_KEPT]
            traceback.gap = 0
        elif text[0] in "│╰":
            if traceback.frames and (code := _BOXED_CODE.match(text)):
                traceback.frames[-1].code = shorten(text[code.end() :].strip("│ "))
        elif _EXCEPTION.match(text, 0, 300):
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
        if any(traceback.headed for traceback in self.open.values()):
            self.found.complain("a traceback is cut short")
        for stream in list(self.open):
            self._end(stream, "")
        for speaker, kinds in self.ended.items():
            for traceback in kinds.values():
                if self._progress(speaker) - traceback.progress < _OUTLIVED_BY:
                    self._add(speaker, traceback)

    def _progress(self, speaker: Speaker) -> int:
        return self.found.span.progress_of(speaker.replica)

    def _end(self, stream: str, error: str) -> None:
        traceback = self.open.pop(stream, None)
        if traceback is None or not traceback.frames or not (traceback.headed or error):
            return
        self.found.recognise("traceback")
        self.heard.add(stream)
        if stream in self.chained:
            self.chained.discard(stream)  # the first of a chain shows where the thread was
            return
        speaker, traceback.error = traceback.speaker, error
        if speaker.rank is None and (own := place_in(error)) is not None:
            speaker = speaker.at_place(own)
        elif not speaker.is_named:
            # Nothing tells whether two of these come from one process.
            self.anonymous = self.anonymous % limits.THREADS_KEPT + 1
            speaker = speaker._replace(stream=f"{stream} traceback {self.anonymous}")
            self.ended.pop(speaker, None)
        kinds = self.ended.pop(speaker, {})
        kind = error.partition(":")[0], traceback.frames[-1].site
        kinds.pop(kind, None)
        self.ended[speaker] = dict([*kinds.items(), (kind, traceback)][-_KINDS_KEPT:])
        if len(self.ended) > limits.PROCESSES // 10:
            del self.ended[next(iter(self.ended))]

    def _add(self, speaker: Speaker, traceback: _Traceback) -> None:
        stack, error = Stack(traceback.frames[::-1]), traceback.error
        in_torch = any("torch/distributed/" in frame.file for frame in stack.frames[:3])
        in_launcher = any("distributed/launcher/" in frame.file for frame in stack.frames)
        is_rank = speaker.rank is not None or bool(speaker.position)
        certain = is_rank or ((in_torch or error.startswith("KeyboardInterrupt")) and not in_launcher)
        process = self.found.process(speaker, maybe=not certain)
        # The end of another thread doesn't show where the process is, unless that one communicates.
        if (in_torch or not traceback.thread) and not in_launcher:
            self.found.add_dump(speaker, StackDump("traceback", [stack], error=error), maybe=not certain)
        if error:
            entry = Logged("exception", error, process.id, speaker.host, thread=traceback.thread, stack=stack)
            self.found.logged[object()] = entry
