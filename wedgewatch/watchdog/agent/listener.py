"""Serves /metrics, /ready and /live. The server's threads read only what the agent has last published."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from msgspec.structs import replace

from wedgewatch.recorder.settings import split_address
from wedgewatch.watchdog import metrics
from wedgewatch.watchdog.metrics import JobSample

MOST_CONNECTIONS = 256  # a quarter of the usual limit on descriptors, so that the agent keeps enough
SILENT_CLIENT_FOR = 5  # seconds, after which its connection is closed
STALE_AFTER = 15.0  # seconds; five of an idle agent's ticks
MOST_REQUEST_BYTES = 16 << 10
_TEXT = "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"


class JobHealth(NamedTuple):
    """What the endpoints say of one job."""

    sample: JobSample
    unready: frozenset[str]  # replicas that serve nothing during a critical alarm; "" is the whole job
    stop_is_due: bool


class Listener:
    """A server on one address. Raises OSError if it can't listen there."""

    def __init__(self, address: str, jobs: Sequence[JobHealth]) -> None:
        from waitress.server import create_server  # only a job that listens pays for it

        self.jobs = jobs
        self.unseen, self.looked_at = 0, time.time()
        host, port = split_address(address)
        own = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        logging.getLogger("waitress").setLevel(logging.ERROR)  # or a client could fill the job's log
        self._channels: dict[int, Any] = {}
        self._server: Any = create_server(
            self._respond,
            self._channels,
            sockets=[own],
            threads=2,
            ident="wedgewatch",
            connection_limit=MOST_CONNECTIONS,
            channel_timeout=SILENT_CLIENT_FOR,
            cleanup_interval=1,
            max_request_header_size=MOST_REQUEST_BYTES,
            max_request_body_size=MOST_REQUEST_BYTES,
            asyncore_use_poll=True,
            asyncore_loop_timeout=SILENT_CLIENT_FOR,
            log_socket_errors=False,
        )
        threading.Thread(target=self._server.run, name="wedgewatch-listener", daemon=True).start()

    def close(self) -> None:
        from waitress.wasyncore import close_all

        self._server.trigger.pull_trigger(lambda: close_all(self._channels))
        self._server.task_dispatcher.set_thread_count(0)

    def _respond(self, request: dict[str, Any], start: Callable[..., object]) -> Iterable[bytes]:
        path, kind = request["PATH_INFO"].rstrip("/"), _TEXT
        replica = parse_qs(request.get("QUERY_STRING", "")).get("replica", [""])[0]
        if request["REQUEST_METHOD"] not in ("GET", "HEAD"):
            status, body = "405 Method Not Allowed", b"Only GET and HEAD are served.\n"
        elif path == "/metrics":
            status, kind, body = "200 OK", _METRICS, self._metrics()
        elif path in ("/ready", "/live"):
            passes, text = ready(self.jobs, replica) if path == "/ready" else live(self.jobs)
            status, body = "200 OK" if passes else "503 Service Unavailable", f"{text}\n".encode()
        else:
            status, body = "404 Not Found", b"Ask for /metrics, /ready or /live.\n"
        headers = {"Content-Type": kind, "Content-Length": str(len(body)), "Cache-Control": "no-store"}
        start(status, [*headers.items(), ("Allow", "GET, HEAD")])
        return [body] if request["REQUEST_METHOD"] != "HEAD" else []

    def _metrics(self) -> bytes:
        """These threads answer even if the agent's loop is stuck or failing, and must then say so."""
        is_stale = time.time() - self.looked_at > STALE_AFTER
        samples = [replace(job.sample, blind=job.sample.blind or is_stale) for job in self.jobs]
        return metrics.render(samples, self.unseen, self.looked_at)


def ready(jobs: Sequence[JobHealth], replica: str = "") -> tuple[bool, str]:
    """Returns whether to send requests there, and why not. An unknown replica stands for the whole job."""
    hosting = [job for job in jobs if replica in job.sample.replicas]
    if hosting:
        unready, note = [job for job in hosting if job.unready & {replica, ""}], ""
    else:
        unready = [job for job in jobs if job.unready]
        note = " (no replica of that name has been seen, so this is for the whole job)" if replica else ""
    return not unready, (f"not ready: {_wedge(unready[0])}" if unready else "ready") + note


def live(jobs: Sequence[JobHealth]) -> tuple[bool, str]:
    """Returns whether the job should be left running, and why not."""
    due = [job for job in jobs if job.stop_is_due]
    return not due, f"due to be stopped: {_wedge(due[0])}" if due else "live"


def _wedge(job: JobHealth) -> str:
    """In our own words alone, since anybody who can reach the port reads it."""
    return f"{job.sample.verdict.verdict} ({job.sample.verdict.cause})"
