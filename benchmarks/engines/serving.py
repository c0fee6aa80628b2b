"""Faults that a busy worker's peers don't show: the front end's, the queue's, a replica's and a trainer's.

Each stands beside its healthy twin, which passes if the campaign hears no alarm.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from faults import KV_TIMEOUT, WEIGHTS
from scenarios import LONG, PROMPTS, RANKS, await_idle, never_admitted
from server import Request, poll
from wedge import STALL_AFTER, OwnChecks, Wedge, require

PATIENCE = 3.0  # seconds, of a client that gives up
PHASE = 3 * STALL_AFTER
SURVEY = STALL_AFTER / 8  # a request is first seen up to this long after it came


@contextlib.contextmanager
def clients(server, tokens, patience, pause=1.0, **details):
    """One after another, each of which leaves once it has its answer or has run out of patience."""
    done = threading.Event()

    def keep_asking():
        while not done.is_set():
            request = Request(server, PROMPTS[1], tokens, **details)
            request.join(patience)
            request.cancel()
            done.wait(pause)

    thread = threading.Thread(target=keep_asking, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def impatient_clients(server):
    with clients(server, LONG, PATIENCE):
        time.sleep(STALL_AFTER + 5)
    await_idle(server)
    return f"each left after {PATIENCE:.0f} s"


def rank_stuck_and_client_gone(server):
    pid = server.pids(*RANKS)[-1]
    with server.fault("stuck", pid):
        wedge, request = Wedge(server, ask_later=True), Request(server, PROMPTS[0], 4)
        time.sleep(PATIENCE)
        request.cancel()
        wedge.expect("straggler", [pid], says=["faults.py"])
    return wedge.clears()


def slow_tokenizer(server):
    with server.fault("tokenizer", server.front_end):
        request = Request(server, PROMPTS[0], 4)
        time.sleep(STALL_AFTER * 0.6)
    request.text()
    return f"one request took {STALL_AFTER * 0.6:.0f} s to tokenize"


def _stuck_in_front_end(server, fault, **details):
    with server.fault(fault, server.front_end):
        wedge, request = Wedge(server, ask_later=True), Request(server, PROMPTS[0], 4, **details)
        time.sleep(PATIENCE)
        request.cancel()
        wedge.expect("straggler", [server.front_end], "stuck", says=["faults.py"])
    return wedge.clears()


def tokenizer_stuck(server):
    return _stuck_in_front_end(server, "tokenizer")


def chat_template_stuck(server):
    return _stuck_in_front_end(server, "template", chat=True)


def front_end_paused_unasked(server):
    await_idle(server)
    with server.stopped(server.front_end):
        time.sleep(STALL_AFTER + 3)
    return "it was stopped while nobody wanted it"


def _unanswered(server, fault, cause, after):
    await_idle(server)
    with fault:
        time.sleep(1)
        wedge = Wedge(server)  # its probe is the connection that queues
        wedge.expect("straggler", [server.front_end], cause, after=after)
    return wedge.clears()


def front_end_stopped(server):
    return _unanswered(server, server.stopped(server.front_end), "stopped", 3)


def event_loop_stuck(server):
    return _unanswered(server, server.fault("loop", server.front_end), "stuck", STALL_AFTER)


def honest_queue(server):
    """The first requests keep every slot for longer than a starved one would take to be reported."""
    with server.fault("slow", server.pids(*RANKS)[0]):
        requests = []
        for n in range(24):
            requests.append(Request(server, f"{n}. {PROMPTS[0]}", 25))
            time.sleep(0.3)
        time.sleep(PHASE + 2 * SURVEY)
        queued = sum(not request.pieces for request in requests)
    for request in requests:
        request.text()
    require(queued, "no request waited for that long")
    return f"{queued} of 24 requests had nothing after {PHASE + 2 * SURVEY:.0f} s"


def request_starved(server):
    with server.fault("starve", *server.pids("::scheduler", "::EngineCore")):
        wedge = Wedge(server)
        with never_admitted(server), clients(server, 2, STALL_AFTER, pause=3):
            wedge.expect("livelock", [], "starved_request", after=PHASE + 2 * SURVEY, severity="warning")
    return wedge.clears()


def _remote_request(server):
    peer = {"remote_host": "prefill-0.invalid", "remote_port": 5600}  # only a name: nothing connects to it
    return Request(server, f"{time.time()}{' word' * 300}", 2, kv_transfer_params=peer)


def slow_kv_transfer(server):
    with server.fault("transfer", *server.pids(*RANKS)):
        request = _remote_request(server)
        time.sleep(STALL_AFTER + 5)
        verdict = server.look()
    request.text()
    require((verdict.verdict, verdict.cause) == ("healthy", "remote_peer"), verdict.summary)
    return verdict.summary


def kv_transfer_lost(server):
    with server.fault("transfer", *server.pids(*RANKS)):
        wedge, request = Wedge(server), _remote_request(server)
        peer = ["prefill-0.invalid:5600"]
        wedge.expect("straggler", [], "remote_peer", after=PHASE + 2 * SURVEY, severity="warning", says=peer)
        poll(
            lambda: server.said("is now critical"),
            "the turn to critical",
            KV_TIMEOUT + STALL_AFTER - PHASE + 10,
        )
        wedge.line += f" Critical after {time.monotonic() - request.sent_at:.0f} s."
    request.text()
    return wedge.clears()


def one_replica_idle(server):
    with clients(server, 4, STALL_AFTER, replica=0):
        time.sleep(STALL_AFTER + 3)
    Request(server, PROMPTS[0], 4, replica=1).text()
    return "replica 0 served, and replica 1 had nothing to do"


def _in_one_replica(server, fault, pid):
    with clients(server, 4, STALL_AFTER, replica=0), server.fault(fault, pid):
        time.sleep(2)
        wedge, request = Wedge(server), Request(server, PROMPTS[0], 4, replica=1)
        wedge.expect("straggler", [pid], says=["faults.py"])
        require("dp1" in server.said("ALARM")[-1], f"no replica is named: {server.said('ALARM')[-1]}")
    request.text()
    return wedge.clears()


def replica_stuck(server):
    return _in_one_replica(server, "stuck", server.ranks_of("dp1")[0])


def replica_stuck_while_idle(server):
    return _in_one_replica(server, "intake", server.ranks_of("dp1", role="engine_core")[0])


@contextlib.contextmanager
def _trainer(server):
    """A process that shares a second group with the server. It broadcasts for each line on its input."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, size = listener.getsockname()[1], len(server.pids(*RANKS)) + 1
        command = [sys.executable, Path(__file__).with_name("trainer.py"), listener.fileno(), size]
        trainer = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            bufsize=0,
            stdout=subprocess.PIPE,
        )
    try:
        trainer.stdout.readline()
        if server.engine == "vllm":
            server.post("/collective_rpc", {"method": "join_trainer", "args": [str(port), str(size)]})
        else:
            place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": size}
            server.post("/init_weights_update_group", place | {"backend": "gloo"})
        yield trainer
        if server.engine == "sglang":
            server.post("/destroy_weights_update_group", {})
    finally:
        trainer.kill()
        trainer.wait()


def _update_weights(server):
    if server.engine == "vllm":
        return server.post("/collective_rpc", {"method": "receive_weights"})
    server.post("/begin_weight_update", {})
    server.post(
        "/update_weights_from_distributed",
        {"names": [WEIGHTS[0]], "dtypes": ["float32"], "shapes": [WEIGHTS[1]]},
    )
    server.post("/end_weight_update", {})


@contextlib.contextmanager
def _updating(server):
    """The server waits for its trainer, and a request waits for the server, until the block ends."""
    with _trainer(server) as trainer:
        update = threading.Thread(target=_update_weights, args=(server,), daemon=True)
        update.start()
        time.sleep(1)
        request = Request(server, PROMPTS[0], 2)
        try:
            yield
            require(update.is_alive(), "the server did not wait for the trainer")
        finally:
            trainer.stdin.write(b"\n")
            update.join(60)
        request.text()


def slow_weight_update(server):
    with _updating(server):
        checks = OwnChecks(server).ask()
        time.sleep(STALL_AFTER + 5)
        theirs = checks.result()
    return f"the trainer was {STALL_AFTER + 10:.0f} s late. {theirs}"


def trainer_silent(server):
    with _updating(server):
        wedge = Wedge(server)
        wedge.expect("straggler", [], "outside_peer", after=PHASE, says=["weight"])
    return wedge.clears()


def rank_killed_while_idle(server):
    return _ended_while_idle(server, signal.SIGKILL)


def rank_terminated_while_idle(server):
    return _ended_while_idle(server, signal.SIGTERM)


def _ended_while_idle(server, number):
    await_idle(server)
    pid = server.pids(*RANKS)[-1]
    wedge = Wedge(server, ask_later=True)
    os.kill(pid, number)
    wedge.expect("dead_rank", [pid], after=3)
    return wedge.line


def shutdown_hangs(server):
    await_idle(server)
    with server.fault("shutdown", server.front_end):
        os.kill(server.front_end, signal.SIGTERM)
        wedge = Wedge(server)
        # The clock starts again as each process goes, and SGLang looks for the signal every 5 s.
        wedge.expect(
            "straggler", [server.front_end], "exiting", after=PHASE + STALL_AFTER, says=["faults.py"]
        )
    return wedge.line


HEALTHY = (
    impatient_clients,
    slow_tokenizer,
    front_end_paused_unasked,
    honest_queue,
    slow_kv_transfer,
    one_replica_idle,
    slow_weight_update,
)
IN_FRONT_END = (tokenizer_stuck, chat_template_stuck, event_loop_stuck, front_end_stopped)
RECOVERABLE = (
    rank_stuck_and_client_gone,
    *IN_FRONT_END,
    request_starved,
    kv_transfer_lost,
    replica_stuck,
    replica_stuck_while_idle,
    trainer_silent,
)
FATAL = (rank_killed_while_idle, rank_terminated_while_idle, shutdown_hangs)
