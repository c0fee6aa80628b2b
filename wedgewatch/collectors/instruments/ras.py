"""Asks a wedged job's own NCCL for its RAS report, once.

A query runs inside the ranks, and has crashed them. So it is made only where nothing is known against it:
on a recent NCCL, while no communicator is being made, and at an address that is the job's alone.
"""

import ipaddress
import os
import re
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from wedgewatch import debug
from wedgewatch.collectors.instruments.instrument import Unavailable
from wedgewatch.collectors.jobs import processes, side_files
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.collectors.sources.nccl.ras import decode
from wedgewatch.collectors.work import counters
from wedgewatch.evidence.history import COMMUNICATION, Recording
from wedgewatch.evidence.process import Process
from wedgewatch.evidence.ras import RasReport
from wedgewatch.recorder import layout

# A query crashed 2.26 during start-up (NCCL's issues 1669 and 1718), corrupted memory before 2.29.2 when a
# rank was missing (1762), and crashed 2.29.7 while a communicator was being made (2346).
OLDEST_SAFE = (2, 30)
GATHER_SECONDS = 2  # for which RAS waits for each rank
DEADLINE = GATHER_SECONDS + 6.0  # seconds; RAS may take 5 more than it is given
MAX_BYTES = side_files.MAX_BYTES // 2
SUFFIX = ".ras"  # beside a ring: the answer, which holds for as long as the job stands still
_DEFAULT_PORT = 28028
_LIBRARY = re.compile(r" (/.*/libnccl[^/ ]*\.so[.\d]*(?: \(deleted\))?)$", re.MULTILINE)
_PLUGIN = re.compile(r"libnccl[-_](?:net|tuner|profiler|env|gin|ofi|ep)")
_BANNER = re.compile(rb"NCCL version (\d+)\.(\d+)\.(\d+)\D")
_SETTING = re.compile(rf"^{layout.RAS_VARIABLE}=(.*)$", re.MULTILINE)
_LISTENING = "0A"


class _Kept(msgspec.Struct):
    position: int  # of the job, when it was asked
    answer: str = ""
    problem: str = ""


class _Listener(NamedTuple):
    host: str
    port: int
    inode: int


def report(
    targets: Sequence[Process], rings: Sequence[RingFile], may_ask: bool
) -> tuple[RasReport, str] | None:
    """The report and its text. None if no rank listens, or if RAS has not been asked from here."""
    if not rings:
        return None
    first = min(rings, key=lambda ring: (ring.status.started_at, ring.path))
    path, position, kept = first.path.with_suffix(SUFFIX), _position(targets), None
    with debug.suppress(OSError, msgspec.MsgspecError):
        kept = msgspec.json.decode(side_files.read(path), type=_Kept)
    if kept is None or kept.position != position:
        if not may_ask or (address := _safe_address(targets, rings)) is None:
            return None
        kept = _Kept(position)
        try:
            kept.answer = _ask(address)
        except Unavailable as error:
            kept.problem = str(error)
        with debug.suppress(OSError):
            side_files.write(path, msgspec.json.encode(kept), first.owner)
    try:
        if not kept.problem:
            return decode(kept.answer), kept.answer
    except (msgspec.MsgspecError, RecursionError) as error:
        raise Unavailable(f"its answer can't be read: {error}") from None
    raise Unavailable(kept.problem)


def _position(targets: Sequence[Process]) -> int:
    """A number that grows with every op and all progress on this host, and not while a rank only polls."""
    recordings = [p.recording for p in targets if p.recording and p.news_age is None]
    return (
        sum(group.entered for each in recordings for group in each.groups)
        + sum(channel.entered for each in recordings for channel in each.channels)
        + sum(feed.progress for each in recordings for feed in each.feeds)
    )


def _safe_address(targets: Sequence[Process], rings: Sequence[RingFile]) -> tuple[str, int] | None:
    """Where the job's ranks listen. Raises Unavailable if they do, and must not be asked."""
    if not any(process.rank == 0 and process.news_age is None for process in targets):
        return None  # a report covers all hosts, so one of them asks
    ring_of = {ring.id: ring for ring in rings}
    on_nccl = [
        (process, libraries)
        for process in targets
        if process.id in ring_of and processes.is_reachable(process)
        if (libraries := _libraries(process.pid or 0))
    ]
    listeners = _listeners() if on_nccl else []
    own: dict[_Listener, Process] = {}
    for process, _ in on_nccl:
        port = _port(process.pid or 0, ring_of[process.id].status.ras_address)
        sockets = counters.sockets_among(counters.links(process.pid or 0))
        own |= {each: process for each in listeners if each.port == port and each.inode in sockets}
    if not own:
        return None
    if any(
        _is_starting(process.recording)
        for process in targets
        if process.recording and process.rank is not None
    ):
        raise Unavailable("not asked, since a query can crash a rank that is starting or making a group")
    # By path, since the ranks share their libraries.
    for library, pid in {path: process.pid for process, paths in on_nccl for path in paths}.items():
        version = _version(Path(f"/proc/{pid}/root{library}"))
        if version is None or version < OLDEST_SAFE:
            name = f"NCCL {'.'.join(map(str, version))}" if version else f"the unknown version of {library}"
            raise Unavailable(f"not asked, since a query can crash NCCL before 2.30, and the job has {name}")
    # All of a host's ranks share the port, also other jobs' ranks, and the kernel picks who answers.
    stopped = [each for each, p in own.items() if p.status and p.status.state in ("stopped", "traced")]
    for listener in own:
        rivals = [each for each in listeners if each.port == listener.port]
        if all(each in own and each not in stopped for each in rivals):
            return listener.host, listener.port
    if stopped:
        raise Unavailable("not asked, since a stopped rank might take the query")
    raise Unavailable(
        f"not asked, since other processes listen on its port {next(iter(own)).port} too;"
        f" give each job its own, as in {layout.RAS_VARIABLE}=localhost:28029"
    )


def _is_starting(recording: Recording) -> bool:
    """NCCL connects a group or a pair of ranks inside their first op, and the call returns only then."""
    connecting = any(
        wait.op.kind == "setup"
        or (wait.op.kind in COMMUNICATION and wait.op.state == "open" and wait.op.seq <= 1)
        for wait in recording.waits
    )
    has_worked = any(feed.progress for feed in recording.feeds) or any(
        op.kind in COMMUNICATION and op.state in ("done", "enqueued") for op in recording.ops
    )
    return connecting or not has_worked or any(grace.end > recording.seen_at for grace in recording.graces)


def _libraries(pid: int) -> set[str]:
    """What torch says is the version that it was built with, and an engine may load a second NCCL."""
    with debug.suppress(OSError):
        found = _LIBRARY.findall(Path(f"/proc/{pid}/maps").read_text(errors="surrogateescape"))
        return {path for path in found if not _PLUGIN.match(os.path.basename(path))}
    return set()


def _version(library: Path) -> tuple[int, ...] | None:
    if not os.path.isfile(library):  # it has been replaced since it was loaded
        return None
    with debug.suppress(OSError), open(library, "rb") as file:
        text = b""
        while block := file.read(1 << 20):
            if banner := _BANNER.search(text := text[-32:] + block):
                return tuple(map(int, banner.groups()))
    return None


def _port(pid: int, address: str) -> int | None:
    """As NCCL finds it: in the environment, or else in its configuration files."""
    with debug.suppress(OSError):
        variables = Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0")
        environment = dict(each.partition("=")[::2] for each in variables)
        own = environment.get("NCCL_CONF_FILE") or f"{environment.get('HOME', Path.home())}/.nccl.conf"
        for file in (own, "/etc/nccl.conf"):
            with debug.suppress(OSError):
                text = side_files.read(Path(f"/proc/{pid}/root{file}")).decode(errors="replace")
                address = address or next(iter(_SETTING.findall(text)), "").strip()
    port = address.rpartition(":")[2] if address else str(_DEFAULT_PORT)
    return int(port) if port.isdecimal() else None


def _listeners() -> list[_Listener]:
    """In this network namespace, which is the one that we can reach. psutil doesn't give their inodes."""
    found = []
    for table in ("tcp", "tcp6"):
        with debug.suppress(OSError), open(f"/proc/self/net/{table}") as lines:
            for fields in (line.split() for line in lines):
                if fields[3] == _LISTENING:
                    words, port = fields[1].split(":")
                    packed = b"".join(
                        int(w, 16).to_bytes(4, sys.byteorder) for w in re.findall(".{8}", words)
                    )
                    host = ipaddress.ip_address(packed)
                    loopback = "127.0.0.1" if host.version == 4 else "::1"
                    address = loopback if host.is_unspecified else str(host)
                    found.append(_Listener(address, int(port, 16), int(fields[9])))
    return found


def _ask(address: tuple[str, int]) -> str:
    deadline = time.monotonic() + DEADLINE
    try:
        with socket.create_connection(address, DEADLINE) as connection:

            def receive(until: bytes = b"") -> bytes:
                data = bytearray()
                while len(data) <= MAX_BYTES and not (until and data.endswith(until)):
                    connection.settimeout(max(deadline - time.monotonic(), 0.001))
                    if not (more := connection.recv(1 << 16)):
                        break
                    data += more
                return bytes(data)

            # One at a time, so that STATUS never comes in the text form, which is the one that has crashed.
            for command, expected in (
                (b"CLIENT PROTOCOL 2", b"SERVER PROTOCOL"),
                (b"TIMEOUT %d" % GATHER_SECONDS, b"OK"),
                (b"SET FORMAT json", b"OK"),
            ):
                connection.sendall(command + b"\n")
                if not receive(until=b"\n").startswith(expected):
                    raise Unavailable(f"port {address[1]} refused `{command.decode()}`")
            connection.sendall(b"STATUS\n")
            answer = receive()
    except TimeoutError:
        raise Unavailable(f"no answer within {DEADLINE:g} s") from None
    except OSError as error:
        raise Unavailable(f"port {address[1]}: {error.strerror or error}") from None
    if len(answer) > MAX_BYTES:
        raise Unavailable(f"its answer is longer than {MAX_BYTES >> 20} MiB")
    return answer.decode(errors="replace")
