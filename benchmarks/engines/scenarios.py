"""What is done to a watched server, and what wedgewatch must say. Each returns a line for the report."""

import contextlib
import json
import os
import signal
import time

from faults import NEVER_ADMITTED_LENGTH
from server import API_KEY, Request, poll
from wedge import STALL_AFTER, Wedge, require

PROMPTS = ("The quokka of Rottnest Island is", "def fibonacci(n):", "In the beginning,")
RANKS = ("::Worker", "::scheduler")
HELPERS = ("::EngineCore", "::detokenizer")
LONG = 900  # tokens, so that the request is still running when the fault comes


def texts(server):
    return [Request(server, prompt, 16).text() for prompt in PROMPTS]


def await_idle(server):
    poll(lambda: server.look().verdict == "idle", "the verdict `idle`", 30)


@contextlib.contextmanager
def never_admitted(server):
    """Sends the request that a fault keeps in the queue, and cancels it after the block."""
    request = Request(server, PROMPTS[0], NEVER_ADMITTED_LENGTH)
    try:
        yield
    finally:
        request.cancel()
        await_idle(server)
        time.sleep(1)  # for the abort to reach every stage


def start_up(server):
    server.await_health()
    require(not server.said("is off"), f"a part is off: {server.said('is off')}")
    lines = server.said("wedgewatch: on;")
    require(len(lines) == 1 and str(server.specimen_dir) in lines[0], f"it announced itself with {lines}")
    processes = [process for process in server.evidence().processes if process.role]
    require({p.pid for p in processes} >= set(server.pids(*RANKS, *HELPERS)), "a process is not declared")
    return ", ".join(f"{p.name} {p.position or ''}".strip() for p in processes)


def first_request(server):
    request = Request(server, PROMPTS[0], 4)
    request.text()
    return f"took {request.times[-1] - request.sent_at:.1f} s"


def idle(server):
    time.sleep(120)
    await_idle(server)
    return "120 s"


def long_prefill(server):
    with server.fault("slow", server.pids(*RANKS)[0]):
        request = Request(server, " word" * 800, 1)
        request.text()
    took = request.times[0] - request.sent_at
    require(took > STALL_AFTER + 2, f"the prefill took only {took:.0f} s")
    return f"{took:.0f} s to the first token, with each chunk slowed"


def concurrent_load(server):
    for request in [Request(server, f"{n}. {PROMPTS[n % 3]}", 6) for n in range(24)]:
        request.text()
    return "24 requests at once"


def cancelled_requests(server):
    requests = [Request(server, f"{n}. {PROMPTS[0]}", LONG) for n in range(12)]  # some stay queued
    poll(lambda: any(request.pieces for request in requests), "the first tokens", 120)
    for request in requests:
        request.cancel()
    await_idle(server)
    return "12 clients hung up, and the verdict is `idle`"


def paused(server):
    vllm = bool(server.pids("::EngineCore"))
    request = Request(server, PROMPTS[0], 40).await_tokens()
    server.post(*(("/pause?mode=keep", {}) if vllm else ("/pause_generation", {"mode": "in_place"})))
    try:
        time.sleep(STALL_AFTER + 3)
        require(not request.complete and server.look().cause == "grace", "the server was not paused")
    finally:
        server.post("/resume" if vllm else "/continue_generation", {})
    request.text()
    return "a request was held through the pause"


def shutdown(server):
    await_idle(server)
    os.kill(server.process.pid, signal.SIGTERM)
    poll(lambda: server.ended, "the server's end", 120)
    return f"{len(list(server.run_dir.glob('*.ring')))} rings left"


def privacy(server):
    secrets = (API_KEY, "quokka", "fibonacci", Request(server, PROMPTS[0], 16).text().strip())
    files = [
        path for top in (server.run_dir, server.specimen_dir) for path in top.rglob("*") if path.is_file()
    ]
    for path in files:
        content = path.read_bytes()
        found = [s for s in secrets if s.encode() in content or json.dumps(s)[1:-1].encode() in content]
        require(not found, f"{path} holds {found}")
    return f"no prompt, output or key in {len(files)} files"


def wedge_in_request(server, fault, verdict, culprits, cause=None, says=()):
    request = Request(server, PROMPTS[0], LONG).await_tokens()
    try:
        with fault:
            wedge = Wedge(server)
            wedge.expect(verdict, culprits, cause, says=says)
            seen = len(request.pieces)
        poll(lambda: len(request.pieces) > seen, "tokens after the fault", 60)
        return wedge.clears()
    finally:
        request.cancel()
        await_idle(server)


def rank_stopped_in_request(server):
    pid = server.pids(*RANKS)[-1]
    return wedge_in_request(server, server.stopped(pid), "straggler", [pid], "stopped")


def helper_stopped(server):
    """vLLM's EngineCore, or SGLang's detokenizer."""
    pid = server.pids(*HELPERS)[0]
    return wedge_in_request(server, server.stopped(pid), "straggler", [pid], "stopped")


def rank_stuck(server):
    pid = server.pids(*RANKS)[0]
    return wedge_in_request(server, server.fault("stuck", pid), "straggler", [pid])


def helper_stuck(server):
    pid = server.pids(*HELPERS)[0]
    return wedge_in_request(server, server.fault("stuck", pid), "straggler", [pid])


def rank_stopped_while_idle(server):
    pid = server.pids(*RANKS)[0]
    with server.stopped(pid):
        wedge = Wedge(server)
        time.sleep(1)
        request = Request(server, PROMPTS[0], 4)
        wedge.expect("straggler", [pid], "stopped")
    request.text()
    return wedge.clears()


def skipped_send(server):
    """The stage and the one that it fails wait for each other, so both are on the cycle."""
    ranks = server.pids(*RANKS)
    pair = [ranks[0], ranks[len(ranks) // 2]]
    with server.fault("skip-send", pair[0]):
        wedge, request = Wedge(server), Request(server, PROMPTS[1], 4)
        wedge.expect("deadlock", pair)
    request.text()
    return wedge.clears()


def no_admission(server):
    with server.fault("no-admission", *server.pids("::scheduler", "::EngineCore")):
        wedge = Wedge(server)
        with never_admitted(server):
            wedge.expect("livelock", [], says=["0 running, 1 waiting", "is not admitted"])
    return wedge.clears()


def rank_killed(server):
    pid = server.pids(*RANKS)[-1]
    Request(server, PROMPTS[0], LONG).await_tokens()
    os.kill(pid, signal.SIGKILL)
    wedge = Wedge(server)
    wedge.expect("dead_rank", [pid])
    return wedge.line


HEALTHY = (idle, long_prefill, concurrent_load, cancelled_requests, paused)
FATAL = (rank_killed,)
RECOVERABLE = (
    rank_stopped_in_request,
    rank_stopped_while_idle,
    helper_stopped,
    rank_stuck,
    helper_stuck,
    no_admission,
    skipped_send,
)
