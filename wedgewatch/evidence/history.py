"""What a process did and what it waits for, from its ring or from another tool's record.

Times are seconds on that process's own clock. Compare them with its `Recording.seen_at`, and
never between hosts.
"""

import re
from collections.abc import Sequence
from typing import ClassVar, Literal

from wedgewatch.evidence.base import Data
from wedgewatch.evidence.probes import StableCount
from wedgewatch.evidence.serving import Holdup, Queue

Kind = Literal[
    "collective",
    "send",
    "recv",
    "setup",  # init_process_group or new_group
    "waiting",  # a channel that is not torch's; `on` or `any_of` says whom it waits for
    "store",  # a key that any other process may set
    "idle",  # a wait for new work
    "sync",  # the host waits for its device
    "replay",  # a CUDA graph launch
    "span",  # work, not a wait: a whole step, say
]
# On a device backend a call returns once the op is "enqueued", which doesn't mean that it finished.
# A "rejected" call raised before anything was posted, so it holds no sequence number.
OpState = Literal["open", "enqueued", "done", "failed", "rejected"]
# Where an op's stream is, by its device marks. It is "inside" a replay that has no marks of its own. An op
# that it has "reached" may have finished too. An op with no mark has "".
Mark = Literal["", "ahead", "inside", "reached", "passed"]
COMMUNICATION = ("collective", "send", "recv")
OPPOSITE = {"send": "recv", "recv": "send"}
Target = int | str  # a global rank, or the id or role of a process

UNKNOWN_OP = "collective"  # the name of one that is known only from a count
BACKWARD = "backward"  # the name of a backward pass's span
TAG_BUCKETS = 16  # a channel counts the tags that are equal modulo this


class Op(Data, gc=False):
    # What differs each time that a loop makes the same call.
    VARYING: ClassVar = ("seq", "posted", "waited", "ended", "digest", "number")

    name: str
    kind: Kind
    group: str = ""
    seq: int = 0  # from 1, within the group's collectives or within the channel
    peer: int | None = None  # a global rank: the other side, or a collective's root
    tag: int = 0
    nbytes: int | None = None
    dtype: str = ""
    site: str = ""
    thread: int = 0
    state: OpState = "done"
    posted: float = 0.0
    waited: float | None = None
    ended: float | None = None
    uneven: bool = False  # sizes may legally differ between ranks
    digest: int | None = None  # of the group's or channel's ops up to and including this one
    on: tuple[Target, ...] = ()
    any_of: tuple[Target, ...] = ()
    number: int = 0  # position among all the stamps of the process
    numel: int | None = None  # from a source that counts elements and not bytes
    # For an op on a GPU: the process's own number for its stream, or 0 where that is unknown. Once such an op
    # has `ended`, whatever is posted on that stream runs after it. For a sync: the stream that it waits for.
    stream: int | None = None
    batched: bool = False  # it was launched together with its neighbours, and runs beside them
    replayed: bool = False  # it is part of a graph's replay, of which torch doesn't count the completed ops
    # These three come from records that follow each op on the device, as torch's flight recorder does.
    started: bool = False  # the device has begun it
    overtaken: bool = False  # a later op has finished, so this one holds nothing up
    overdue: bool = False  # it ended after its timeout, perhaps without its peers
    mark: Mark = ""
    # The ops of one replay share `number` and `posted`, and these give their order, where it is known.
    place: int = 0  # among the ops of its graph, from 1
    branch: int = 0  # the stream on which it was captured
    joined: int = 0  # the ops of its branch from this place on run after it; 0 if none is known to


def element_size(dtype: str) -> int:
    """In bytes. A dtype's name gives its bits, as in "bfloat16" and "float8_e4m3fn"."""
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0][:3]) // 8, 1) if bits else 1


class Wait(Data):
    """A thread inside a blocking call. Of a thread's nested waits, the innermost comes last."""

    op: Op
    since: float
    site: str = ""  # where it blocks, which for an async op is not where it was posted
    thread: int = 0
    timeout: bool = False  # the caller set its own, so the wait can end unmet
    inferred: bool = False  # from a stack or a counter, not from a stamp


class Group(Data):
    name: str
    members: tuple[int, ...] = ()  # global ranks; empty where they aren't known
    label: str = ""  # the description that the program gave it
    backend: str = ""
    entered: int = 0
    finished: int = 0
    digest: int | None = None
    first_seq: int = 1  # the first collective that the digest covers
    threads: tuple[int, ...] = ()  # live threads that have used it
    completed: int | None = None  # collectives that the device has completed, where known
    started: int | None = None  # only in the first release's bundles
    hides: bool = False  # it has had collectives issued from C++, which `entered` leaves out
    hidden: int | None = None  # how many; None when there is no current count
    # The flight recorder's latest entries, numbered with the hidden ones counted in.
    native_ops: list[Op] = []
    destroyed: bool = False
    transfers_finished: int | None = (
        None  # sends and receives with all peers, where the channels' counts are partial
    )
    timeout: float = 0.0  # of its ops, where known
    # "loose" counts may be those of its sends and receives, and "unknown" ones mean nothing.
    counts: Literal["exact", "loose", "unknown"] = "exact"
    completed_at_most: int | None = None  # where torch's count can also be read as more than `completed`


class Channel(Data):
    """One direction of point-to-point traffic with one peer."""

    group: str
    kind: Literal["send", "recv"]
    peer: int | None  # None counts the receives from any source
    tag: int = 0
    entered: int = 0
    finished: int = 0
    digest: int | None = None
    threads: tuple[int, ...] = ()
    completed: int | None = None  # those that the device has completed, where known
    completed_at_most: int | None = None


class Thread(Data):
    id: int  # as in `Op.thread`
    name: str = ""
    tid: int | None = None
    main: bool = False


class SideThread(Data):
    """A thread of Python's beside the main one, whether or not it has stamped."""

    tid: int
    name: str = ""
    runs: str = ""  # the module and name of the function or class that it was started with
    since: float = 0.0  # when the heartbeat first saw it


class Feed(Data):
    """What one process says about one replica's work. The replica "" is the whole job."""

    replica: str = ""
    pending: int | None = None  # None until the process has reported any count
    pending_since: float = 0.0
    pending_changed: float = 0.0
    zero_at: float = 0.0  # when it last reported nothing pending
    front_end: bool = False
    progress: int = 0
    progress_at: float = 0.0
    # When work was pending, from and until, since this process's last progress. The last may be open.
    spells: list[tuple[float, float | None]] = []
    routed: list[float] = []  # some of the times at which this process sent the replica a request
    queue: Queue | None = None


class Grace(Data):
    name: str
    start: float
    end: float  # in the future while it lasts
    # The program's own holds whatever happens. An adapter names a state in which the engine rests by design,
    # or else a phase or a part of start-up, which holds only for as long as something works.
    kind: Literal["own", "state", "phase", "start_up"] = "own"

    @property
    def is_phase(self) -> bool:
        return self.kind in ("phase", "start_up")


class Note(Data):
    name: str
    value: str
    at: float


class Agreement(Data, gc=False):
    """One `agree` call."""

    VARYING: ClassVar = ("step", "digest", "at")

    name: str
    step: int
    digest: int
    at: float
    members: tuple[int, ...] = ()  # the ranks that must share the value; empty means all
    strict: bool = False
    site: str = ""


class Raised(Data):
    """An exception that a thread is still handling, or that ended the process."""

    text: str
    site: str = ""


class DeadThread(Data):
    """A thread that an exception has ended, while its process ran on."""

    name: str
    error: str  # the type alone, since a message can quote a prompt
    site: str = ""
    at: float = 0.0
    had_stamped: bool = False


class Thresholds(Data):
    stall_after: float = 20.0
    stop_after: float = 120.0
    action: str = "capture"
    always_busy: bool = False
    specimen_dir: str = ""
    chosen: bool = False  # set by the program's own call, not inherited
    kill_after: float = 10.0
    dry_run: bool = False
    metrics_file: str = ""
    keep_specimens: int = 50
    keep_megabytes: int = 1024
    stack_locals: bool = False
    stop_scope: str = "job"
    max_busy: float | None = None  # None from a release that sampled no signs of work


class Saved(Data):
    """What is known of a record that another tool saved, at a moment that it doesn't give."""

    written_at: float | None = None  # its file's time, which a copy makes later
    whole: bool = False  # it has every op since the start
    just_finished: bool = False  # an op finished in the moment before it was saved


class Glimpse(Data):
    """How far its GPU's streams had got, at a moment at which its neighbours were read too."""

    at: float
    reached: dict[int, int]  # by `Op.stream`: the number of the last op


class Recording(Data):
    source: str = "ring"
    stamp: str = ""  # which implementation wrote the ring
    seen_at: float = 0.0
    wall_offset: float | None = None  # add it to a time to get Unix time
    started_at: float = 0.0
    heartbeat: float | None = None
    thawed_at: float = 0.0  # when it last ran again after being frozen
    exit: Literal["clean", "failed"] | None = None
    exit_at: float = 0.0
    closing_at: float = 0.0  # when an orderly shutdown began
    gc_since: float | None = None
    native_at: float = 0.0  # when torch last counted an op, hidden ones included
    device_moved_at: float = 0.0  # when its GPU was last seen to complete an op or to reach a mark
    device_marks: str = ""  # the setting, or "" where none have arrived or they have failed
    glimpses: list[Glimpse] = []  # only in the readings that look for slow ranks
    left: bool = False  # it has destroyed its process groups
    counts_lost: bool = False  # an op went uncounted, so it can't be aligned with the others
    thresholds: Thresholds | None = None
    clock_off: bool = False  # progress can't be read, so its absence means nothing
    switched_off: dict[str, str] = {}  # parts of the recorder that aren't working, and why
    threads: list[Thread] = []
    side_threads: list[SideThread] = []
    groups: list[Group] = []
    channels: list[Channel] = []
    plan: list[Group] = []  # every group it was asked to create, in order, as a member or not
    feeds: list[Feed] = []
    graces: list[Grace] = []
    notes: list[Note] = []
    raised: list[Raised] = []
    dead_threads: list[DeadThread] = []  # the latest few, the oldest first
    waits: list[Wait] = []
    # In triage these two may be a `Table`.
    agreements: Sequence[Agreement] = []
    ops: Sequence[Op] = []  # oldest first
    timeless: bool = False  # its source doesn't say when it was seen, so the length of a wait is unknown
    saved: Saved | None = None
    stable: list[StableCount] = []
    # These are a front end's.
    in_hand: int = 0  # HTTP requests that it has begun to answer, and pieces of their preparation
    loop_watched: bool = False  # a stuck event loop would show as a holdup
    holdup: Holdup | None = None
    ending_at: float = 0.0  # when the whole server was told to end
    lost: list[int] = []  # the pids of the children that the engine itself has found dead
