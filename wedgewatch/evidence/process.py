"""A process with all that is known about it, and the evidence on a whole job."""

from typing import Literal

from msgspec.structs import replace

from wedgewatch.evidence.base import Data
from wedgewatch.evidence.gpu import Gpu
from wedgewatch.evidence.history import Recording
from wedgewatch.evidence.hosts import Elsewhere
from wedgewatch.evidence.logs import Logged, LoggedOp
from wedgewatch.evidence.probes import CoreDump, Snapshot
from wedgewatch.evidence.ras import RasReport
from wedgewatch.evidence.serving import Backlog
from wedgewatch.evidence.stacks import Profile, StackDump
from wedgewatch.evidence.work import Work

Trigger = Literal["progress_clock", "state", "manual"]
# "unknown" is a pid that can't be resolved from here: another namespace, boot or host.
RunState = Literal["running", "sleeping", "disk", "stopped", "traced", "gone", "unknown"]


class Status(Data):
    """What the kernel says. Rates are measured between two readings."""

    state: RunState = "unknown"
    stopped_for: float | None = None  # seconds; where a ring has a heartbeat, that tells instead
    exit_signal: str = ""  # known only while a dead process is a zombie
    exit_code: int | None = None
    command: str = ""  # with secrets redacted
    cpu_cores: float | None = None
    run_queue_share: float | None = None  # of the time, ready to run but given no CPU
    major_faults_per_s: float | None = None
    swapped_bytes: int | None = None
    gone_for: float | None = None  # seconds, where somebody saw it go
    woke: bool = False  # its main thread ran and slept again while its stacks were being taken
    backlog: Backlog | None = None  # read only for a front end that may not be accepting

    def with_usage(self, measured: "Status") -> "Status":
        """With the rates of another reading. What was read together with the rings stays."""
        return replace(measured, state=self.state, backlog=self.backlog)


class Process(Data):
    id: str  # unique in the job; "host:pid" where both are known
    rank: int | None = None
    name: str = ""
    pid: int | None = None
    host: str = ""
    parent_pid: int | None = None
    start_ticks: int | None = None  # with the pid, tells it from a later process
    role: str = ""  # declared by an engine adapter
    position: dict[str, int] = {}  # such as {"pp": 1, "tp": 0}
    replica: str = ""
    # Ranks are unique within a world, which is one rendezvous. Most jobs have one.
    world: str = ""
    world_size: int | None = None
    single_host: bool = False  # its world is known to lie on this host alone
    expected_rank: int | None = None  # what its launcher set, before it has joined a world
    gpu_uuids: list[str] = []
    other_gpu_uuids: list[str] = []  # it has a context on these, and has run no op there
    versions: dict[str, str] = {}  # of Python, torch, NCCL and the like
    variables: dict[str, str] = {}  # NCCL's and their like, with harmless values only
    status: Status | None = None
    recording: Recording | None = None
    dumps: list[StackDump] = []  # oldest first
    profile: Profile | None = None
    # The whole type is quoted, or msgspec could not decode it on Python 3.10.
    children: "list[Process]" = []  # its descendants, looked at only while it may be waiting for one
    news_age: float | None = None  # for a process on another host: how long ago its summary arrived
    read_apart: bool = False  # at a moment that bears no known relation to the other hosts' readings
    still_for: float | None = None  # seconds for which earlier looks have found it at the same place
    work: Work | None = None  # None unless its signs of work are being sampled
    snapshots: list[Snapshot] = []


class Tokens(Data):
    """What an engine's own metrics show over several looks. They count no token during a prefill."""

    flat_for: float | None  # the longest that a replica with requests has counted none; None if none has any
    advancing: bool
    stall_after: float


class EarlierRun(Data):
    """A run that ended in trouble before the one that is judged."""

    evidence: "Evidence"
    when: str = ""  # as its log has it


class Evidence(Data):
    processes: list[Process] = []
    gpus: list[Gpu] = []
    job: str = ""
    job_id: str = ""  # where the name is a default, which other jobs may have too
    taken_at: str = ""  # in ISO 8601, once it has been stored
    trigger: Trigger | None = None  # what started the look; None lets the analysis say
    missing: list[str] = []  # instruments that could not run, each with its reason
    findings: list[str] = []  # facts from logs and the like, for the report
    logged: list[Logged] = []
    logged_ops: list[LoggedOp] = []
    runs: int = 1  # that the logs span; all else here is of the last
    earlier: list[EarlierRun] = []
    # Whoever took it says that work is stuck. `Job` also concludes that from logs and from NCCL's RAS.
    known_stalled: bool = False
    pending: int | None = None  # requests that saved metrics or logs show
    tokens: Tokens | None = None
    routine: bool = False  # a periodic check took it, and nobody has said that anything is wrong
    constructed: bool = False  # written for a test or an example, not recorded
    elsewhere: Elsewhere | None = None  # None unless a reporter listens for other hosts
    ras: list[RasReport] = []  # oldest first
    core_dumps: list[CoreDump] = []
