"""Jobs of real processes that need no torch, and so start at once, and a real receiver for webhooks."""

import contextlib
import http.server
import json
import textwrap
import threading

import psutil
from harness import WEDGEWATCH

_PROGRAM = """\
import logging, multiprocessing, os, signal, subprocess, sys, threading, time
from pathlib import Path
import wedgewatch as ww

def flag(name): Path(f"flag-{{name}}").touch()
def await_flag(name):
    while not Path(f"flag-{{name}}").exists(): time.sleep(0.02)
def forever(): threading.Event().wait()

def body(rank):
{body}

def run_rank(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR=f"job{{os.getppid()}}.invalid", MASTER_PORT="1")
    ww.install({keywords})
    Path(f"pid-{{rank}}").write_text(str(os.getpid()))
    flag(f"up{{rank}}")
    await_flag(f"up{{1 - rank}}")
    body(rank)

def run_ranks():
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(n,)) for n in (0, 1)]
    for process in ranks: process.start()
    for process in ranks: process.join()

{parent}
"""
CYCLE = """
    with ww.waiting("pipe", on=[1 - rank]):
        forever()
"""


def plain(body, parent="run_ranks()", keywords=""):
    """For `launch(..., ranks=0)`. The ranks' waits are `waiting` blocks, and nothing uses the network."""
    body = textwrap.indent(textwrap.dedent(body), "    ")
    return _PROGRAM.format(body=body, parent=textwrap.dedent(parent), keywords=keywords)


def under_run(*flags):
    return [*WEDGEWATCH, "run", *flags, "--"]


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def news(job):
    """What `cat >> news`, as the notify command, has been given."""
    path = job.folder / "news"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@contextlib.contextmanager
def receiver(*statuses):
    """Answers with these statuses and then with 200. For None, it drips an answer that never ends."""
    answers, closing = list(statuses), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.headers = self.headers
            status = answers.pop(0) if answers else 200
            if status is None:
                with contextlib.suppress(OSError):
                    while not closing.wait(0.05):
                        self.wfile.write(b"H")
            else:
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}/hooks/HUSH"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        closing.set()
        server.shutdown()
