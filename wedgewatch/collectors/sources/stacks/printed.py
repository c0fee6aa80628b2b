"""Each thread's stack as `traceback.print_stack` gives it, from vLLM's watchdog or Ray Train."""

import re
from dataclasses import dataclass, field

from wedgewatch import engines
from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.base import shorten
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.collectors.sources.stacks.dump_source import DumpSource
from wedgewatch.collectors.sources.stacks.tracebacks import FRAME
from wedgewatch.evidence.logs import Logged
from wedgewatch.evidence.stacks import Frame, Stack, StackDump

_DUMP = re.compile(r"Call stack dump #\d+ at .{0,40} due to (.{1,40})")
_THREADS = (
    re.compile(r"--- (?:\((?P<name>Main)\))?thread (?P<id>\d{1,20}) ---"),
    re.compile(r"# Thread(?:ID)?:? (?P<id>\d{1,20})(?: \((?P<name>.{0,100})\))?"),
    re.compile(r"# Thread: (?P<name>.{0,100})\((?P<id>\d{1,20})\)"),
)
_FILE_NAMES = [re.compile(name) for name in engines.all_of(lambda engine: engine.dump_files)]
_LONGEST_GAP = 3  # lines after a frame: its code, and the marks below that


@dataclass
class _Dump:
    speaker: Speaker
    reason: str = ""
    stacks: list[Stack] = field(default_factory=list)
    gap: int = 0


class PrintedStacks(DumpSource[_Dump]):
    cues = ("Call stack dump #", re.compile(r"thread \d+ ---"), "# Thread")

    stalled_at: dict[Speaker, list[str]] = {}  # the main thread's lines at a timeout, while it stays there

    def read(self, line: Line) -> bool:
        text, stream = line.text, line.speaker.stream
        dump = self.dumps.get(stream)
        if begun := _DUMP.match(text):
            self._start(line).reason = begun[1]
        elif text[0] in "-#" and (thread := next(filter(None, (t.fullmatch(text) for t in _THREADS)), None)):
            again = dump is not None and any(stack.thread_id == thread["id"] for stack in dump.stacks)
            if dump is None or again or self.heading or len(dump.stacks) >= limits.THREADS_KEPT:
                dump = self._start(line)
            name = "MainThread" if thread["name"] == "Main" else thread["name"] or ""
            dump.stacks.append(Stack([], name, thread["id"]))
            dump.gap = 0
        elif dump and dump.stacks and dump.gap <= _LONGEST_GAP and (frame := FRAME.match(text)):
            if len(dump.stacks[-1].frames) < limits.FRAMES_KEPT:
                dump.stacks[-1].frames.insert(0, Frame(frame[3], frame[1], int(frame[2])))
            dump.gap = 0
        else:
            if dump and dump.stacks and dump.stacks[-1].frames and not dump.gap:
                dump.stacks[-1].frames[0].code = shorten(text)
            else:
                self.note_heading(line)
            if dump:
                dump.gap += 1 + _LONGEST_GAP * text.startswith("Traceback")
            return False
        return True

    def finish(self) -> None:
        super().finish()
        for speaker in self.stalled_at:
            self.found.log(speaker, Logged("stall"))
            self.found.note("dump", "An engine's watchdog dumped these stacks when a step made no progress.")

    def _start(self, line: Line) -> _Dump:
        self.end(line.speaker.stream)
        speaker = line.speaker._replace(guesses=self.take_heading(line, 4) + line.speaker.guesses)
        if named := next(filter(None, (name.search(self.found.file) for name in _FILE_NAMES)), None):
            own = int(named["rank"]) if named["rank"] else None
            speaker = Speaker(own, int(named["pid"]), name=named["name"] or "")
        self.dumps[line.speaker.stream] = dump = _Dump(speaker)
        return dump

    def keep(self, dump: _Dump) -> None:
        if not any(stack.frames for stack in dump.stacks):
            return
        main = next((stack for stack in dump.stacks if stack.thread_name == "MainThread"), dump.stacks[0])
        # A dump at a signal runs on top of what the main thread was doing.
        handlers = [at for at, frame in enumerate(main.frames) if frame.function == "signal_handler"]
        del main.frames[: handlers[-1] + 1 if handlers else 0]
        speaker = dump.speaker if dump.speaker.is_named else dump.speaker._replace(name=main.thread_id)
        lines = [frame.site for frame in main.frames]
        if "timeout" in dump.reason:
            self.stalled_at[speaker] = lines
        elif self.stalled_at.get(speaker) != lines:
            self.stalled_at.pop(speaker, None)
        self.found.add_dump(speaker, StackDump("printed", dump.stacks))
        self.found.recognise("printed stacks")
