"""Asks the kernel which connections wait at a process's listening sockets. Nothing is sent to the process."""

import socket
import struct

from wedgewatch import debug
from wedgewatch.collectors.jobs import processes
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.collectors.work import connections, counters
from wedgewatch.evidence.serving import Backlog
from wedgewatch.recorder import layout

# See sock_diag(7), and `struct tcp_info` in linux/tcp.h.
_LISTENING = 1 << 10
_CONNECTED = 1 << 1 | 1 << 8  # established, or closed by a client that has given up
_SOCKET = struct.Struct("=xB2x2s50xI8xI")  # state, port, bytes or connections that wait, inode
_IDLE_TIMES = struct.Struct("=44xI4xI")  # milliseconds since data was last sent, and received
_UNIX_REQUEST = struct.Struct("=B3xI4xI8x")
_UNIX_SOCKET = struct.Struct("=4xI8x")
_UNIX_SHOW_QUEUE, _UNIX_QUEUE = 0x10, 4


def of_front_end(ring: RingFile) -> Backlog | None:
    """None for any other process, and for a front end whose event loop is known to turn."""
    words, status = ring.words, ring.status
    rows = range(layout.FEEDS_AT, layout.LANES_AT, layout.FEED_WORDS)[: words[layout.FEEDS_USED]]
    is_front_end = status.loop_watched or any(words[at + layout.FEED_FLAGS] & layout.FRONT_END for at in rows)
    if not is_front_end or ring.has_writer is False or not processes.is_local(status):
        return None
    is_silent = ring.read_at - ring.time_of(layout.HEARTBEAT) > 2 * layout.TICK
    is_blocked = is_silent or bool(status.holdup and status.holdup.whole_loop)
    return of(status.pid, unread=is_blocked) if is_blocked or not status.loop_watched else None


def of(pid: int, unread: bool) -> Backlog | None:
    """With `unread`, it also counts accepted connections on which a request lies, as a router's would.

    None if nothing waits, or if the process is in another network namespace.
    """
    with debug.suppress(OSError, struct.error):
        return _on_tcp(pid, unread) or _on_unix(pid)
    return None


def _on_tcp(pid: int, unread: bool) -> Backlog | None:
    listeners = [_SOCKET.unpack_from(message) for message, _ in connections.tcp_sockets(_LISTENING)]
    listeners = [each for each in listeners if unread or each[2]]
    own = counters.sockets_among(counters.links(pid)) if listeners else set()
    queued = {port: waiting for _, port, waiting, inode in listeners if inode in own}
    if not queued:
        return None
    counts = dict(queued)
    ages: dict[int, float] = {}
    for message, info in connections.tcp_sockets(_CONNECTED):
        _, port, waiting, inode = _SOCKET.unpack_from(message)
        is_unread = unread and inode in own and waiting > 1  # the end of a stream counts as one byte
        if port in queued and (is_unread or (queued[port] and not inode)):
            counts[port] += is_unread
            sent, received = _IDLE_TIMES.unpack_from(info)
            ages[port] = max(ages.get(port, 0.0), (received if is_unread else sent) / 1e3)
    port = max(counts, key=counts.__getitem__)
    return Backlog(counts[port], int.from_bytes(port, "big"), ages.get(port)) if counts[port] else None


def _on_unix(pid: int) -> Backlog | None:
    queued = {}
    for message in connections.dump(_UNIX_REQUEST.pack(socket.AF_UNIX, _LISTENING, _UNIX_SHOW_QUEUE)):
        lengths = connections.attribute(message[_UNIX_SOCKET.size :], _UNIX_QUEUE)
        if waiting := lengths and struct.unpack_from("=I", lengths)[0]:
            queued[_UNIX_SOCKET.unpack_from(message)[0]] = waiting
    own = queued.keys() & counters.sockets_among(counters.links(pid)) if queued else ()
    return Backlog(sum(queued[inode] for inode in own)) if own else None
