"""The vLLM adapter, on a stand-in engine of three real processes."""

import functools
import os
import signal
import textwrap

import pytest
import stand_ins
from harness import mentions
from stand_ins import QUIET_FOR, alarm, lower, pid_of

READY = """
server = stand_in.AsyncLLM()
assert await server.generate() == "tokens"
flag("ready")
"""


@pytest.fixture
def serve(launch, tmp_path):
    return functools.partial(stand_ins.start, launch, tmp_path, "vllm")


def then(body):
    return READY + textwrap.dedent(body)


def test_the_adapter_does_nothing_unless_it_is_switched_on(serve):
    body = """
        import sys
        assert "wedgewatch.recorder.state" not in sys.modules
    """
    job = serve(then(body), env={"WEDGEWATCH": ""})
    job.await_flag("done")
    assert not job.run_dir.exists()
    assert not job.log


def test_a_healthy_server_declares_its_processes_and_raises_no_alarm(serve):
    body = """
        await server.generate(length=60, fate="preempted")  # each prefill outlasts stall_after
        wanted = asyncio.create_task(server.generate(fate="refused"))
        await asyncio.sleep(0.3)
        wanted.cancel()
    """
    job = serve(then(body))
    job.await_flag("done")
    job.look_until(lambda v: v.verdict == "idle" and [line.state for line in v.processes].count("idle") == 2)
    found = {p.role: (p.name, p.replica, p.position) for p in job.evidence().processes}
    assert found == {
        "api_server": ("APIServer", "", {}),
        "engine_core": ("EngineCore", "dp0", {}),
        "worker": ("Worker", "dp0", {"pp": 1}),
    }
    assert not job.log


def test_a_stuck_worker_is_named_and_the_alarm_clears(serve):
    job = serve(then("flag('stuck-worker-0'); await server.generate()"))
    verdict, culprits = alarm(job)
    assert (verdict.verdict, culprits) == ("straggler", ["worker"])
    assert "MessageQueue.dequeue" in verdict.summary
    lower(job, "stuck-worker-0")
    job.await_log("cleared")


def test_a_core_that_is_stopped_while_idle_is_named_once_a_request_comes(serve):
    job = serve(then("await until('go'); await server.generate()"))
    job.await_flag("ready")
    os.kill(pid_of(job, "engine_core"), signal.SIGSTOP)
    job.flag("go")
    verdict, culprits = alarm(job)
    assert (verdict.verdict, culprits) == ("straggler", ["engine_core"])


def test_a_front_end_whose_loop_is_stuck_does_not_blame_the_idle_core(serve):
    body = """
        asyncio.create_task(server.generate(tokens=20))
        await asyncio.sleep(0.3)
        time.sleep(600)
    """
    verdict, culprits = alarm(serve(then(body)))
    assert (verdict.verdict, culprits) == ("straggler", ["api_server"])


def test_a_request_that_is_recomputed_for_ever_is_a_livelock(serve):
    verdict, culprits = alarm(serve(then("await server.generate(length=4, fate='thrashed')")))
    assert (verdict.verdict, culprits) == ("livelock", [])


def test_a_busy_replica_does_not_hide_a_wedged_one(serve):
    body = """
        server = stand_in.AsyncLLM(replicas=2)
        flag("stuck-worker-1")
        await asyncio.gather(server.generate(replica=0, tokens=9999), server.generate(replica=1))
    """
    job = serve(body)
    verdict, _ = alarm(job)
    (culprit,) = (p for p in job.evidence().processes if p.id in verdict.culprit_ids)
    assert (culprit.role, culprit.position) == ("worker", {"dp": 1, "pp": 1})


def test_work_that_waits_for_something_else_raises_no_alarm(launch, tmp_path):
    bodies = {
        "remote": "request = server.generate(fate='WAITING_FOR_REMOTE_KVS')",
        "grammar": "request = server.generate(fate='WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR')",
        "streamed": "request = server.generate(resumable=True)",
        "paused": "server.call('pause', stand_in.PauseState.PAUSED_ALL); request = server.generate()",
        "update": "flag('update'); server.call('collective_rpc', 'update'); request = server.generate()",
    }
    jobs = []
    for name, body in bodies.items():
        (tmp_path / name).mkdir()
        jobs.append(
            stand_ins.start(launch, tmp_path / name, "vllm", then(f"{body}; flag('sent'); await request"))
        )
    for job in jobs:
        job.await_flag("sent")
    jobs[0].stays_quiet(QUIET_FOR)
    assert [job.log for job in jobs] == [""] * len(jobs)
    assert [job.look().cause for job in jobs] == ["no_work", "grace", "no_work", "grace", "grace"]


def test_a_stopped_worker_is_reported_during_a_pause(serve):
    body = """
        request = asyncio.create_task(server.generate(tokens=9999))
        await asyncio.sleep(0.3)
        server.call("pause", stand_in.PauseState.PAUSED_ALL)
    """
    job = serve(then(body))
    job.look_until(lambda verdict: "paused" in verdict.summary)
    os.kill(pid_of(job, "worker"), signal.SIGSTOP)
    verdict, culprits = alarm(job)
    assert (verdict.cause, culprits) == ("stopped", ["worker"])


def test_the_progress_of_a_scheduler_of_the_users_own_is_read(serve):
    job = serve(then("await server.generate(length=20, tokens=1)"), env={"OWN_SCHEDULER": "1"})
    job.await_flag("done")
    (core,) = (p for p in job.evidence().processes if p.role == "engine_core")
    assert core.recording.feeds[0].progress >= 20


@pytest.mark.parametrize(
    "change",
    [
        ("update_from_output", "apply_output"),
        ("vllm.v1.core.sched.scheduler", "vllm.v2.scheduler"),
        ("num_preemptions", "times_preempted"),
    ],
    ids=["renamed", "moved", "changed inside"],
)
def test_without_progress_the_clock_is_off_and_a_stop_is_still_reported(serve, change):
    job = serve(then("await server.generate(length=9999)"), [change])
    verdict = job.look_until(lambda verdict: verdict.cause == "clock_off")
    assert verdict.stalled_for is None
    assert mentions(verdict.missing, "reading vLLM's progress is off")
    assert "ALARM" not in job.log
    assert job.log.count("reading vLLM's progress is off") == 1
    if change[0] == "update_from_output":
        assert "Scheduler.update_from_output is gone" in job.log
        os.kill(pid_of(job, "worker"), signal.SIGSTOP)
        verdict, culprits = alarm(job)
        assert (verdict.cause, culprits) == ("stopped", ["worker"])


def test_without_the_front_ends_hooks_the_core_still_keeps_the_clock(serve):
    job = serve(then("flag('stuck-worker-0'); await server.generate()"), [("_add_request", "_submit")])
    verdict, culprits = alarm(job)
    assert (verdict.verdict, culprits) == ("straggler", ["worker"])
    assert mentions(verdict.missing, "API server", "AsyncLLM._add_request is gone")


def test_no_prompt_reaches_a_ring_or_a_specimen(serve):
    changes = [
        ('hold("stuck-core")', "self.fail()"),
        (
            "    def has_work(self):",
            "    def fail(self):\n"
            "        for request in self.scheduler.requests.values():\n"
            "            try:\n"
            "                raise ValueError(request.prompt)\n"
            "            except ValueError:\n"
            "                hold('stuck-core')\n\n"
            "    def has_work(self):",
        ),
    ]
    body = "flag('stuck-core'); await server.generate(prompt='top ' + 'secret')"
    job = serve(then(body), changes, action="capture")
    assert "ValueError" in job.alarm().summary
    files = [path for top in (job.run_dir, job.specimen_dir) for path in top.rglob("[!.]*") if path.is_file()]
    assert len(files) > 6
    assert not [path for path in files if b"top secret" in path.read_bytes()]
