"""The SGLang adapter, on a stand-in engine of three real processes."""

import functools
import os
import signal
import textwrap

import pytest
import stand_ins
from harness import mentions
from stand_ins import QUIET_FOR, alarm, pid_of

READY = """
server = stand_in.TokenizerManager()
assert await server.generate() == "tokens"
flag("ready")
"""


@pytest.fixture
def serve(launch, tmp_path):
    return functools.partial(stand_ins.start, launch, tmp_path, "sglang")


def then(body):
    return READY + textwrap.dedent(body)


def test_a_scheduler_that_is_stuck_is_named_and_not_the_idle_detokenizer(serve):
    verdict, culprits = alarm(serve(then("flag('stuck-scheduler'); await server.generate()")))
    assert (verdict.verdict, verdict.culprits, culprits) == ("straggler", [0], ["scheduler"])


@pytest.mark.parametrize("fate", ["refused", "thrashed"])
def test_a_scheduler_that_turns_and_gains_no_ground_is_a_livelock(serve, fate):
    verdict, culprits = alarm(serve(then(f"await server.generate(length=4, fate={fate!r})")))
    assert (verdict.verdict, culprits) == ("livelock", [])


def test_the_schedulers_progress_does_not_hide_a_stuck_detokenizer(serve):
    verdict, culprits = alarm(serve(then("flag('stuck-detokenizer'); await server.generate(tokens=9999)")))
    assert (verdict.verdict, culprits) == ("straggler", ["detokenizer"])


def test_the_schedulers_progress_does_not_hide_a_stopped_detokenizer(serve):
    job = serve(then("await server.generate(tokens=9999)"), stall_after=600)
    job.await_flag("ready")
    os.kill(pid_of(job, "detokenizer"), signal.SIGSTOP)
    verdict, culprits = alarm(job)
    assert (verdict.cause, culprits) == ("stopped", ["detokenizer"])


def test_long_phases_and_work_that_is_not_ours_raise_no_alarm(launch, tmp_path):
    cases = {
        "request = server.generate(length=9999)": "progress",
        "request = server.generate(bootstrap_room=5)": "no_work",
        "request = server.generate(fate='grammar')": "grace",
        "server.call('pause_generation'); request = server.generate()": "grace",
        "flag('loading'); server.call('update_weights_from_disk'); request = server.generate()": "grace",
        "request = asyncio.wait_for(server.generate(fate='refused'), 0.3)": "no_work",
    }
    jobs = []
    for number, body in enumerate(cases):
        (folder := tmp_path / str(number)).mkdir()
        program = then(f"{body}; flag('sent'); await asyncio.gather(request, return_exceptions=True)")
        jobs.append(stand_ins.start(launch, folder, "sglang", program))
    for job in jobs:
        job.await_flag("sent")
    jobs[0].stays_quiet(QUIET_FOR)
    assert [job.log for job in jobs] == [""] * len(jobs)
    assert [job.look().cause for job in jobs] == list(cases.values())


def test_a_lost_grace_switches_the_clock_off(serve):
    body = "server.call('freeze'); await server.generate()"
    job = serve(then(body), [("pause_generation", "freeze")])
    verdict = job.look_until(lambda verdict: verdict.cause == "clock_off")
    assert mentions(verdict.missing, "Scheduler.pause_generation is gone", "the progress clock is off")
    assert len(job.log.splitlines()) == 1


def test_a_logging_file_that_disables_other_loggers_does_not_silence_the_alarm(serve):
    body = """
        import logging.config
        logging.config.dictConfig({"version": 1, "root": {"level": "CRITICAL"}})
        server = stand_in.TokenizerManager()
        await server.generate(fate="refused")
    """
    serve(body).await_log("ALARM")
