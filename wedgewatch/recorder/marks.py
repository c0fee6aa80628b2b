"""Device marks: has each stream of a GPU write down where it is, just before an op and around a replay.

Marks on a GPU are switched on by a thread of ours, once a trial mark has arrived. The program's own threads
only enqueue marks on the stream that they are about to use. At any failure all marks go off for good.
"""

import errno
import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from wedgewatch import vendors
from wedgewatch.recorder import layout, state, threads
from wedgewatch.recorder.mark_page import MarkPage, PageLost
from wedgewatch.recorder.tables import Channel, Tables

PART = "writing device marks"
TRIAL_DEADLINE = 60.0  # seconds, for which a trial mark may stand behind the program's kernels
CAPTURE_PATIENCE = 0.5  # seconds, for which the first capture waits for a trial, since it can't be done again
CURRENT_DEVICE = -1
_TRIAL_VALUE = 0x6D61726B
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.1  # seconds between two looks for the trial mark

places: list[tuple[int, int]] = [(-1, 0)]  # the GPU and the handle of each stream, by its number
captures: set[int] = set()  # the ids of the graphs that are being captured


def current_place(device: int = CURRENT_DEVICE) -> tuple[int, int]:
    """The GPU and the handle of the thread's current stream."""
    bindings = sys.modules["torch"]._C
    if device == CURRENT_DEVICE:
        device = bindings._cuda_getDevice()
    return device, bindings._cuda_getCurrentRawStream(device)


class _Gpu(NamedTuple):
    """One whose trial mark has arrived."""

    device: vendors.Device
    page_at: int  # the address at which it reaches the page


class Progress(NamedTuple):
    words: bytes  # they change whenever a stream moves
    lags: bool  # some stream has yet to reach a mark


class Marks:
    """The marks that belong to one ring."""

    def __init__(self, tables: Tables, mode: str) -> None:
        self._tables, self.mode = tables, mode
        self.gpus: dict[int, _Gpu] = {}  # empty once they are off
        self.off = mode == "off"
        self._page: MarkPage | None = None
        self._making_page = threads.new_lock()
        self._trials: dict[int, Any] = {}  # by GPU, a lock that is held while its trial lasts
        self._latest: dict[int, int] = {}  # by stream, the last mark that was enqueued
        self._has_waited = False

    def prepare(self, index: int) -> None:
        """Starts the trial on a GPU that the program uses, unless it has had one."""
        if self.off or index in self._trials:
            return
        lasts = threads.new_lock()
        lasts.acquire()
        if self._trials.setdefault(index, lasts) is lasts:
            threads.start(functools.partial(self._try, index))

    def await_trial(self, index: int) -> None:
        if index in self._trials and not self._has_waited:
            self._has_waited = True
            if self._trials[index].acquire(timeout=CAPTURE_PATIENCE):
                self._trials[index].release()

    def _try(self, index: int) -> None:
        try:
            while captures:
                threads.sleep(_LONGEST_PAUSE)
            device = vendors.driver_for(sys.modules["torch"]).device(index)
            if device is None:
                raise vendors.DriverError(f"GPU {index} is not used through its primary context")
            with self._making_page:
                path = self._tables.ring.path.with_suffix(layout.MARKS_SUFFIX)
                page = self._page = self._page or MarkPage(path, device)
            gpu = _Gpu(device, try_mark(device, page, index))
            self._tables.ring.publish(device_marks=self.mode)
            self.gpus[index] = gpu
            if self.off:  # another thread has failed in the meantime
                self.gpus.clear()
        except Exception as error:
            self.fail(error)
        finally:
            self._trials[index].release()

    def write(self, stream: int, mark: int) -> None:
        """Enqueues a mark on a stream, which must be the thread's current one."""
        index, handle = places[stream]
        if gpu := self.gpus.get(index):
            address, written = gpu.page_at + 4 * (layout.FIRST_STREAM_MARK + stream), -1
            self._latest[stream] = max(mark, self._latest.get(stream, 0))
            # Threads that share a stream may overtake each other, and the word must end at the latest mark.
            while written != (written := self._latest[stream]):
                gpu.device.write(handle, address, written & layout.MARK_MASK)

    def capture(self, channel: Channel, value: int) -> bool:
        """Adds a mark to the graph that the thread's current stream captures. Returns whether it could."""
        index, handle = current_place()
        gpu = self.gpus.get(index)
        if gpu is None or not gpu.device.is_capturing(handle):  # the program has spoilt its capture
            return False
        row = (channel.at - layout.CHANNELS_AT) // layout.CHANNEL_WORDS
        gpu.device.write(handle, gpu.page_at + 4 * (layout.FIRST_CHANNEL_MARK + row), value)
        return True

    def progress(self) -> Progress | None:
        """For the heartbeat. It makes no call to the driver."""
        if not self.gpus or self._page is None:
            return None
        latest = list(self._latest.items())
        try:
            words = self._page.read()[layout.FIRST_STREAM_MARK :]
        except (OSError, PageLost) as error:
            if getattr(error, "errno", None) not in (errno.EMFILE, errno.ENFILE):  # these two pass
                self.fail(error)
            return None
        return Progress(bytes(words), any(words[n] != mark & layout.MARK_MASK for n, mark in latest))

    def fail(self, error: Exception) -> None:
        """Readers then ignore all marks, since some op may lack the one that its record promises."""
        state.raise_if_from_signal_handler(error)
        self.off = True
        self.gpus.clear()
        if state.tables is self._tables:
            with state.guarded(PART):
                self._tables.ring.publish(device_marks="")
            expected = isinstance(error, vendors.DriverError | PageLost)
            state.switch_off(PART, error if expected else f"{type(error).__name__}: {error}")


def try_mark(device: vendors.Device, page: MarkPage, index: int) -> int:
    """Waits until a mark has reached the file, and returns the GPU's address for the page.

    It uses no stream of the program's. Raises DriverError if the mark does not arrive.
    """
    page_at, word = device.address_of(page.address), layout.FIRST_TRIAL_MARK + index % layout.TRIAL_MARKS
    device.write(device.threads_stream, page_at + 4 * word, _TRIAL_VALUE + index)
    deadline, pause, runs_seen = time.monotonic() + TRIAL_DEADLINE, _SHORTEST_PAUSE, 0
    while page.read()[word] != _TRIAL_VALUE + index:
        if runs_seen > 1:  # the second look gives the write time to cross the bus
            raise vendors.DriverError(f"GPU {index} has run a trial mark, and it did not arrive")
        if time.monotonic() > deadline:
            raise vendors.DriverError(f"GPU {index} has not run a trial mark in {TRIAL_DEADLINE:g} s")
        runs_seen += not captures and device.is_done(device.threads_stream)
        threads.sleep(_LONGEST_PAUSE if runs_seen > 1 else pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return page_at


def _marks() -> Marks | None:
    tables, settings = state.tables, state.settings
    if tables is None or settings is None:
        return None
    if tables.marks is None:
        with tables.ring.lock:
            if tables.marks is None:
                tables.marks = Marks(tables, settings.device_marks if settings.device_hooks else "off")
                if tables.marks.off:
                    tables.ring.publish(device_marks="off")
    marks: Marks = tables.marks
    return marks


def _safely(step: Callable[[Marks], object]) -> bool:
    """For the steps that are rare. Returns whether this one was done, and gave a true value."""
    marks = _marks()
    try:
        return marks is not None and not marks.off and bool(step(marks))
    except Exception as error:
        assert marks is not None
        marks.fail(error)
        return False


def prepare() -> None:
    """Starts the trial on the thread's GPU if that is in use, so that marks are on by the first op."""
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(index := torch._C._cuda_getDevice()):
        _safely(lambda marks: marks.prepare(index))


def flag(stream: int) -> int:
    """`layout.MARKED` if the next op on this stream gets a mark, and else 0. It goes in the record's tag."""
    # A mark that slipped into a capture would be written again by every replay.
    if stream <= 0 or captures or (marks := _marks()) is None:
        return 0
    if places[stream][0] in marks.gpus:
        return layout.MARKED
    if not marks.off:
        _safely(lambda marks: marks.prepare(places[stream][0]))
    return 0


def before(tag: int, number: int, after: bool = False) -> None:
    """Enqueues the mark of record `number`, on the stream that its tag names.

    Like the op itself, it blocks while the stream's launch queue is full.
    """
    marks = state.tables and state.tables.marks
    if marks:
        try:
            marks.write(tag & layout.STREAM_MASK, 2 * number + after)
        except Exception as error:
            marks.fail(error)


def begin_capture(graph: object) -> bool:
    """Call it before the capture begins. Returns whether the graph is to have marks inside."""

    def is_ready(marks: Marks) -> bool:
        if marks.mode != "graphs":
            return False
        prepare()
        index = sys.modules["torch"]._C._cuda_getDevice()
        marks.await_trial(index)
        return index in marks.gpus

    inside = _safely(is_ready)
    captures.add(id(graph))
    if state.tables and state.tables.ring.writer:
        state.tables.ring.writer.forget_streams()
    return inside


def capture(channel: Channel, value: int) -> bool:
    """Has the graph write `value` into the channel's word, at this point of each replay."""
    return _safely(lambda marks: marks.capture(channel, value))
