"""The two JSON blobs of a ring, as types. The recorder writes them as plain dictionaries."""

import msgspec

from wedgewatch.collectors.rings.ring_records import Runs
from wedgewatch.evidence.history import DeadThread, Grace, Note, Op, Raised, SideThread, Thresholds
from wedgewatch.evidence.probes import StableCount
from wedgewatch.evidence.serving import Holdup, Queue
from wedgewatch.evidence.stacks import Stack


class GroupEntry(msgspec.Struct):
    name: str
    members: Runs
    label: str = ""
    backend: str = ""
    first_seq: int = 1
    destroyed: bool = False


class CoreDumpEntry(msgspec.Struct):
    """As `vendors.interface.CoreDumps`."""

    pipe: str
    file: str
    aborts: bool = True
    viewer: str = ""


class RingStatus(msgspec.Struct):
    """A process's identity and settings. Its own threads write it when something rare changes."""

    pid: int
    start_ticks: int
    boot_id: str
    pid_namespace: int
    host: str
    path: str = ""
    parent_pid: int | None = None
    name: str = ""
    started_at: float = 0.0
    wall_offset: float | None = None
    stamp: str = ""
    job: str = ""
    default_job: str = ""  # the name to show while `job` is a generated id
    versions: dict[str, str] = {}
    variables: dict[str, str] = {}
    launcher: str = ""
    replica: str = ""
    role: str = ""
    position: dict[str, int] = {}
    rank: int | None = None
    expected_rank: int | None = None
    world: str = ""
    world_size: int | None = None
    single_host: bool = False
    left: bool = False  # it has destroyed its process groups
    store: str = "auto"
    listen: str = ""
    ray_address: str = ""
    gpu_uuids: list[str] = []
    other_gpu_uuids: list[str] = []
    device_marks: str = ""
    thresholds: Thresholds = msgspec.field(default_factory=Thresholds)
    stack_signal: int | None = None
    stack_descriptor: int | None = None  # where that signal's dump goes
    locked: bool = False  # its writer holds a lock on the file for as long as it lives
    follows: list[str] = []  # the rings whose processes had only just ended when this one was made
    on_alarm: bool = False  # the program has given a callback
    has_snapshots: bool = False
    core_dumps: CoreDumpEntry | None = None
    ras_address: str = ""
    clock_off: bool = False
    counts_lost: bool = False
    off: dict[str, str] = {}
    groups: dict[int, GroupEntry] = {}
    plan: list[GroupEntry] = []
    graces: list[Grace] = []
    notes: list[Note] = []
    raised: list[Raised] = []
    dead_threads: list[DeadThread] = []
    loop_watched: bool = False
    holdup: Holdup | None = None
    queues: dict[str, Queue] = {}  # by replica
    ending_at: float = 0.0
    dumps_until: float = 0.0  # the engine runs py-spy on itself, which is no sign of work
    lost: list[int] = []


class RingVitals(msgspec.Struct):
    """What the watchdog thread has seen. The fields after `head` hold only while that is the ring's head."""

    left: bool = False
    hiding: list[int] = []
    completed: dict[int, int] = {}  # collectives on the GPU, by group
    transfers_completed: dict[int, int] = {}  # by the channel's row
    completed_at_most: dict[int, int] = {}  # these two only where they may be more
    transfers_completed_at_most: dict[int, int] = {}
    stable: list[StableCount] = []
    spells: dict[str, list[tuple[float, float | None]]] = {}  # these two by replica
    routed: dict[str, list[float]] = {}
    side_threads: list[SideThread] = []
    head: int | None = None
    stacks: list[Stack] = []
    raised: list[Raised] = []
    hidden: dict[int, int] = {}
    native_ops: dict[int, list[Op]] = {}
