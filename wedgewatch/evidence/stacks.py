"""Stacks and profiles of a process."""

from wedgewatch.evidence.base import Data


class Frame(Data, gc=False):
    function: str
    file: str = ""
    line: int = 0
    native: bool = False
    code: str = ""  # the line's text, which only a traceback gives
    call: str = ""  # the name of what it is calling, which only a process's own report gives
    installed: bool = False  # its process has reported that the file is a library's

    @property
    def site(self) -> str:
        return f"{self.file}:{self.line}"


class Stack(Data):
    frames: list[Frame]  # innermost first
    thread_name: str = ""
    thread_id: str = ""  # as the dump prints it
    tid: int | None = None  # the kernel's
    active: bool | None = None
    owns_gil: bool | None = None
    wchan: str = ""  # the kernel function in which it sleeps
    since: float | None = None  # on its process's clock: each heartbeat from then on has found it here
    reads_terminal: bool = False
    lock_files: list[str] = []  # that its code names while it sleeps, which only its own report gives
    locks_by_kernel: bool = False  # that code asks the kernel for them, so a file left over locks nothing


class StackDump(Data):
    """All threads of one process at one moment."""

    source: str  # py-spy, faulthandler, traceback or self-report
    stacks: list[Stack] = []
    at: float | None = None  # Unix time
    found_stopped: bool = False  # the dump failed because the process was stopped
    error: str = ""  # the exception that a traceback ends in, or the error that a log gives

    @property
    def is_past(self) -> bool:
        """It shows where an error was raised, and not where the threads still were when it was taken."""
        return self.source in ("traceback", "log")

    @property
    def is_of_recording(self) -> bool:
        """It was written with the process's recording, at the last heartbeat, and is as current as that."""
        return self.source == "self-report"


class SampledStack(Data):
    stack: Stack
    count: int


class Profile(Data):
    samples: list[SampledStack]
    seconds: float | None = None
