"""py-spy's text dumps, whole or as pasted, and its errors."""

import re
from dataclasses import dataclass, field

from wedgewatch.collectors.instruments.pyspy_formats import known_activity, parse_label, says_stopped
from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.collectors.sources.stacks.dump_source import DumpSource
from wedgewatch.collectors.sources.titles import from_title, guesses_of
from wedgewatch.evidence.stacks import Frame, Stack, StackDump

_PROCESS = re.compile(r"(Parent )?Process (\d{1,9}): ?(.*)")
_THREAD = re.compile(
    r"Thread(?: (0x[0-9A-Fa-f]+|\d{1,20})| <\w{1,20}>| [xX*.]{1,20})?"  # an id may be masked
    r' ?\((active|idle)(\+gil)?\)(?:: ["“]?(.*?)["”]?)?$'
)
_PID_IN_ERROR = re.compile(r"Pid\((\d{1,9})\)")
_PYTHON_FRAME = re.compile(r"[\w.<>]+ \(\S+\.py:\d+\)$")
_NATIVE_FRAME = re.compile(r"[\w:~]+ \((?:lib[\w.+-]+\.so[.\d]*|\w+\.(?:cc|cpp|cu):\d+)\)$")
_LIBRARY = re.compile(r"[\w./+-]+\.\w[\w.+-]*|python[\d.]*|\?")
_STACK_GAP = 3  # this many lines that aren't frames end a stack
_HEADING_REACH = 4


@dataclass
class _Dump:
    subject: Speaker
    titled: bool = False
    parent_pid: int | None = None
    stacks: list[Stack] = field(default_factory=list)
    stopped: bool = False
    gap: int = 0


class PySpyText(DumpSource[_Dump]):
    cues = (
        "Python v",
        "(active",
        "(idle)",
        "waitpid result",
        "Permission Denied",
        re.compile(r"\.(?:py|cc|cpp|cu):\d+\)"),
    )

    def read(self, line: Line) -> bool:
        text, stream = line.text, line.speaker.stream
        if process := _PROCESS.match(text):
            if not process[1]:
                self._drop_tail(stream)
                self._start(line, from_title(process[3], int(process[2]), line.speaker.host, self.found))
                self.dumps[stream].titled = True
            elif stream in self.dumps:
                self.dumps[stream].parent_pid = int(process[2])
        elif thread := _THREAD.match(text[:300]):
            self._add_thread(line, thread)
        elif says_stopped(text) and (pid := _PID_IN_ERROR.search(text)):
            self._add_stopped(int(pid[1]), line.speaker.host)
        elif text.startswith("Permission Denied: Try running again"):
            self.found.complain("py-spy was denied ptrace: run it as root, or with SYS_PTRACE")
        elif (frame := _parse_frame(text)) is None or not self._add_frame(line, frame):
            if stream in self.dumps:
                self.dumps[stream].gap += 1
            self.note_heading(line)
            return False
        return True

    def _start(self, line: Line, subject: Speaker) -> _Dump:
        self.end(line.speaker.stream)
        heading = self.take_heading(line, _HEADING_REACH)
        dump = _Dump(subject._replace(guesses=subject.guesses + heading + guesses_of(line.speaker)))
        self.dumps[line.speaker.stream] = dump
        return dump

    def _drop_tail(self, stream: str) -> None:
        """A paste may begin among the last threads of another process's dump, which say nothing of it."""
        dump = self.dumps.get(stream)
        if dump and not (dump.titled or dump.subject.guesses or self.found.processes):
            outermost = [stack.frames[-1] for stack in dump.stacks if stack.frames]
            if all(frame.file.endswith("threading.py") for frame in outermost):
                del self.dumps[stream]

    def _add_thread(self, line: Line, thread: re.Match[str]) -> None:
        thread_id, name = thread[1] or "", thread[4] or ""
        tid = int(thread_id) if thread_id.isdecimal() and len(thread_id) < 10 else None
        owns_gil = bool(thread[3]) or None
        stack = Stack(
            [], name, thread_id, tid, known_activity(thread[2] == "active", tid, owns_gil), owns_gil
        )
        dump = self.dumps.get(line.speaker.stream)
        apart = dump and dump.stacks and self.heading_above(line, _HEADING_REACH) and not dump.titled
        if dump is None or apart or dump.stopped or any(_excludes(stack, other) for other in dump.stacks):
            # People fold processes that are at one place into several Thread lines above one stack.
            if dump and dump.stacks and not dump.stacks[-1].frames:
                stack.frames = dump.stacks[-1].frames
            dump = self._start(line, Speaker(host=line.speaker.host))
        if len(dump.stacks) < limits.THREADS_KEPT:
            dump.stacks.append(stack)
        dump.gap = 0

    def _add_frame(self, line: Line, frame: Frame) -> bool:
        dump = self.dumps.get(line.speaker.stream)
        is_python = bool(_PYTHON_FRAME.match(line.text))
        under_heading = self.heading_above(line, _HEADING_REACH)
        ended = dump is not None and dump.stacks and dump.stacks[-1].frames and _is_whole(dump.stacks[-1])
        if dump is None or (is_python and dump.gap and ended and (under_heading or dump.gap >= _STACK_GAP)):
            if not (is_python or _NATIVE_FRAME.match(line.text)):
                return False
            dump = self._start(line, Speaker(host=line.speaker.host))
        elif not is_python and (dump.gap >= _STACK_GAP or not dump.stacks):
            return False
        if not dump.stacks:
            dump.stacks.append(Stack([]))
        if len(dump.stacks[-1].frames) < limits.FRAMES_KEPT:
            dump.stacks[-1].frames.append(frame)
        dump.gap = 0
        return True

    def _add_stopped(self, pid: int, host: str) -> None:
        # The error goes to another stream than the title, and srun's label can't be told from its "1:".
        titled = [dump for dump in self.dumps.values() if dump.subject.pid == pid and not dump.stacks]
        if titled:
            titled[-1].stopped = True
        else:
            self.found.add_dump(Speaker(pid=pid, host=host), StackDump("py-spy", found_stopped=True))
        self.found.recognise("py-spy dump")

    def keep(self, dump: _Dump) -> None:
        subject = dump.subject if dump.titled else self._name_by_thread(dump)
        if subject is None:
            return
        if not dump.stacks and not dump.stopped:
            self.found.process(subject, maybe=True)
            return
        process = self.found.add_dump(subject, StackDump("py-spy", dump.stacks, found_stopped=dump.stopped))
        process.parent_pid = dump.parent_pid
        self.found.recognise("py-spy dump")

    def _name_by_thread(self, dump: _Dump) -> Speaker | None:
        main = next((stack for stack in dump.stacks if stack.thread_name == "MainThread"), dump.stacks[0])
        if not main.thread_id and not main.thread_name and len(main.frames) < 2:
            return None  # a lone line that looks like a frame
        pid = main.tid if main.thread_name == "MainThread" else None
        unnamed = "" if main.thread_id else f"stack {len(self.found.processes)}"
        return dump.subject._replace(pid=pid, name=main.thread_id, stream=unnamed)


def _parse_frame(text: str) -> Frame | None:
    function, gap, place = text.rpartition("  (")  # people line the places up
    frame = parse_label(f"{function.rstrip()} ({place}" if gap else text)
    if frame is None or not (frame.line or _LIBRARY.fullmatch(frame.file)):
        return None
    if not frame.native and " " in frame.function:
        return None
    return frame


def _excludes(stack: Stack, other: Stack) -> bool:
    """Whether two stacks must be of different dumps, as one has one main thread and no thread twice."""
    same_id = bool(stack.thread_id) and stack.thread_id == other.thread_id
    return same_id or stack.thread_name == other.thread_name == "MainThread"


def _is_whole(stack: Stack) -> bool:
    """Whether it can't go on after lines of a log. A stack with no Thread line can end anywhere."""
    return not (stack.thread_id or stack.thread_name) or stack.frames[-1].function.endswith(
        ("<module>", "_bootstrap", "_as_main")
    )
