"""What a training job's user is told: children, debuggers, ranks that never join, restarts and last words."""

import os
import pty
import re

import pytest
from harness import WEDGEWATCH, process, roles

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.analyzers.stacks import children, frames
from wedgewatch.collectors.instruments import children as child_instrument
from wedgewatch.collectors.instruments import pyspy
from wedgewatch.collectors.jobs.run_folder import RunFolder
from wedgewatch.collectors.specimens import specimen
from wedgewatch.evidence.stacks import Frame, Profile, SampledStack, Stack

LOADER = """
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 12
        def __getitem__(self, index):
            if rank == 1 and index == 6:
                os.read(os.pipe()[0], 1)  # fault
            return t
    for batch in torch.utils.data.DataLoader(Data(), batch_size=2, num_workers=2 * rank):  # loop
        dist.all_reduce(batch)
"""


def test_a_wait_is_followed_into_a_data_loaders_worker(launch, monkeypatch):
    job = launch(LOADER, always_busy=1)
    verdict = job.alarm()
    (worker,) = (line for line in verdict.processes if line.rank is None)
    assert (verdict.culprits, worker.role, worker.site) == ([1], "culprit", job.site("fault")), verdict
    assert (process(verdict, 1).site, process(verdict, 1).waits_on) == (job.site("loop"), [worker.id])
    job.await_log(f"its data loader worker (pid {worker.pid}) at {job.site('fault')}")
    assert "request" not in " ".join([verdict.summary, *verdict.evidence, *verdict.next_steps])

    def denied(*_, **__):
        raise pyspy.PtraceDenied

    job.alarm(complete=True)
    monkeypatch.setattr(pyspy, "dump", denied)
    (live,) = RunFolder(job.run_dir).jobs()
    parent = next(ring for ring in live.rings if ring.status.rank == 1)
    found = job.poll(
        lambda: children.holding_up(
            "data loader worker", child_instrument.of_each([parent.id], live.rings)[parent.id]
        ),
        "its own dump",
    )
    assert [child.pid for child in found] == [worker.pid]
    assert frames.own_frame(children.stack_of(found[0])).site.endswith(job.site("fault"))


def test_a_wait_is_followed_into_a_program(launch):
    job = launch(
        "import subprocess\nrank and subprocess.run('sleep 999; true', shell=True)\ndist.barrier()",
        always_busy=1,
    )
    assert "held up by its child sleep (pid " in job.alarm().summary


@pytest.mark.parametrize(
    ("prompt", "cause"), [("breakpoint()", "breakpoint"), ("sys.stdin.readline()", "terminal")]
)
def test_a_rank_that_waits_for_a_person_is_never_stopped(launch, prompt, cause):
    master, terminal = pty.openpty()
    job = launch(
        f"""
        dist.barrier()
        if rank == 1:
            sys.stdin = open({os.ttyname(terminal)!r}, opener=lambda name, flags: os.open(name, flags | os.O_NOCTTY))
            {prompt}; pass  # fault
            pass  # next
        dist.barrier()
        flag(rank); forever()
        """,
        always_busy=1,
        action="stop",
        stop_after=0.5,
        max_busy=3,
    )
    verdict = job.alarm(complete=True)
    assert (verdict.cause, verdict.culprits, verdict.severity) == (cause, [1], "warning"), verdict
    assert process(verdict, 1).site in (job.site("fault"), job.site("next"))
    assert job.look_until(lambda later: (later.stalled_for or 0) > 7).severity == "warning"
    os.write(master, b"continue\n")
    job.await_flag(0, 1)
    os.close(master), os.close(terminal)


@pytest.mark.parametrize(
    ("stack", "doing"),
    [
        (
            [
                Frame("cmdloop", "/usr/lib/python3.11/cmd.py"),
                Frame("interaction", "/usr/lib/python3.11/pdb.py"),
            ],
            "breakpoint",
        ),
        ([Frame("_do_wait_suspend", "/site-packages/debugpy/pydevd.py")], "breakpoint"),
        ([Frame("login", "train.py", call="input")], "terminal"),
        ([Frame("interaction", "dlrm/model.py")], "compute"),
    ],
)
def test_prompts_in_a_stack(stack, doing):
    assert frames.activity(Stack(stack)) == doing


@pytest.mark.parametrize("call", ["init_process_group", "new_group"])
def test_a_rank_that_never_comes_to_create_a_group(launch, call):
    before, meeting = ("", "join()") if call == "init_process_group" else ("join()", "dist.new_group([0, 1])")
    job = launch(
        f"{before}\nrank and time.sleep(999)  # fault\n{meeting}", join=False, always_busy=1, job="a"
    )
    verdict = job.alarm()
    assert (verdict.cause, verdict.culprits, verdict.severity) == ("never_arrived", [1], "critical"), verdict
    assert process(verdict, 1).site == job.site("fault") and f"yet to reach {call}" in verdict.summary


def test_a_server_whose_rank_never_joins_is_not_idle(launch):
    job = launch("ww.set_pending(0); rank and time.sleep(999); join()", join=False, job="a")
    verdict = job.look_until(lambda verdict: verdict.wedged)
    assert (verdict.cause, roles(verdict)[1], verdict.alarm) == ("never_arrived", "culprit", False)


RESTARTED = """
    import os, signal, socket, threading, time, torch, torch.distributed as dist
    from torch.distributed.launcher import LaunchConfig, elastic_launch
    def train():
        attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store{attempt}", rank=rank, world_size=2)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that a stop lasts for several probes
        if attempt < 2 and rank == attempt:
            dist.barrier()
        # torch 2.6 deadlocks in destroy_process_group if gloo's thread is left to free the tensor.
        dist.all_reduce(kept := torch.ones(1))
        print(f"finished attempt {attempt}", flush=True)
        dist.destroy_process_group()
    def probe():
        while not time.sleep(0.05):
            for path in (b"/live", b"/ready"):
                with socket.socket() as client:
                    refused = client.connect_ex(("127.0.0.1", 9464))
                    refused or client.sendall(b"GET %s HTTP/1.0\\r\\n\\r\\n" % path)
                    answers.add(path.decode() + (" refused" if refused else client.recv(12)[8:].decode()))
    answers = set()
    threading.Thread(target=probe, daemon=True).start()
    where = dict(rdzv_backend="c10d", rdzv_endpoint="localhost:0", local_addr="localhost", run_id="job")
    elastic_launch(LaunchConfig(1, 1, 2, max_restarts=2, start_method="fork", **where), train)()
    print(sorted(answers))
"""


def test_stopping_only_the_ranks_lets_their_launcher_restart_them(launch, own_network):
    command = [*own_network, *WEDGEWATCH, "run", "--action", "stop", "--stop-scope", "ranks", "--"]
    job = launch(RESTARTED, 0, launcher=command, kill_after=1, listen=9464)
    assert job.wait() == 0, job.log
    assert job.log.count("ALARM") == job.log.count("left its launcher") == 2, job.log
    assert "finished attempt 2" in job.log
    assert "['/live 200', '/ready 200', '/ready 503']" in job.log


@pytest.mark.parametrize("lingers", [0, 1.2])
def test_a_rank_that_ran_out_of_batches_is_not_blamed_for_its_launchers_signal(train, lingers):
    job = train(
        f"""
        import signal
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        try:
            for step in range(3 if rank == 1 else 6):
                model(t).sum().backward()  # step
        except RuntimeError:
            flag("failed")
            raise
        del model
        dist.destroy_process_group()
        await_flag("failed")
        time.sleep({lingers})  # for less than a heartbeat, or until it has reported its stack
        os.kill(os.getpid(), signal.SIGTERM)
        """,
        always_busy=1,
    )
    verdict = job.look_until(lambda verdict: verdict.verdict == "dead_rank" and verdict.culprits == [1])
    assert (verdict.cause, process(verdict, 1).site) == ("exited", job.site("step")), verdict
    assert "Join" in verdict.next_steps[0]


def test_run_says_once_at_the_end_that_a_rank_was_late_for_ddps_ops(train):
    job = train(
        """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        for step in range(24):
            time.sleep(0.15 * (rank == 1))
            model(t).sum().backward()
        dist.destroy_process_group()
        """,
        launcher=[*WEDGEWATCH, "run", "--always-busy", "--"],
        install=False,
        stall_after=60,
    )
    assert job.wait() == 0
    assert len(re.findall("(ends with a warning|still stood): Rank 1 is steadily late", job.log)) == 1, (
        job.log
    )


def test_a_profile_from_before_a_rank_parked_does_not_make_it_slow(launch):
    job = launch("rank and time.sleep(999)  # fault\ndist.barrier()", always_busy=1)
    job.alarm(complete=True)
    evidence = specimen.read(job.specimens()[0])
    importing = [SampledStack(Stack([Frame("load", "program.py", line)]), 10) for line in range(100, 110)]
    next(each for each in evidence.processes if each.rank == 1).profile = Profile(importing)
    verdict = analyze(evidence)
    assert (verdict.cause, process(verdict, 1).site) == ("stuck", job.site("fault")), verdict


def test_a_collective_that_one_trainer_makes_on_another_group_gets_its_advice(launch):
    program = "data = dist.new_group()\nrank or dist.barrier()\ndist.all_reduce(t, group=data)"
    verdict = launch(program, 3, always_busy=1).alarm()
    assert (verdict.cause, verdict.culprits) == ("cycle", [0]), verdict
    assert verdict.next_steps[0].startswith("`barrier()` communicates, so every rank must call it")
