"""The SGLang adapter, on a stand-in engine of three real processes."""

import pytest
import stand_ins
from harness import mentions
from stand_ins import alarm, news, site, stays_quiet

pytestmark = pytest.mark.live


def then(*lines, first="", **options):
    """A server that has answered one request, and goes on with these lines."""
    ready = ("server = stand_in.TokenizerManager()", "await server.generate()", "flag('ready')")
    return {"body": "\n".join((first, *ready, *lines)), **options}


def sending(details):
    return f"request = asyncio.create_task(server.generate({details})); flag('sent')"


QUIET = {
    "a long prefill": (then(sending("length=99999")), "progress"),
    "a client that has gone": (
        then(sending("fate='refused'"), "await asyncio.sleep(0.3)", "request.cancel()"),
        "no_work",
    ),
    "a grammar": (then(sending("fate='grammar'")), "grace"),
    "a pause": (then("server.call('pause_generation')", sending("")), "grace"),
    "a weight update": (
        then("flag('loading'); server.call('update_weights_from_disk')", sending("")),
        "grace",
    ),
}
LOGGING_FILE = (
    "import logging.config; logging.config.dictConfig({'version': 1, 'root': {'level': 'CRITICAL'}})"
)
SERVERS = {
    "stuck scheduler": then("flag('stuck-scheduler')", sending("")),
    "refused": then(sending("fate='refused'")),
    "stuck tokenizer": then(sending("fate='untokenized'")),
    "idle replica": then(
        "await server.generate(replica=1)",
        "flag('stuck-idle-1'); await asyncio.sleep(0.3)",
        sending("tokens=99999"),
        "await until('route')",
        sending("replica=1"),
        "await asyncio.sleep(0.1); request.cancel()",
        env={"REPLICAS": "2"},
    ),
    "remote prefill": then(sending("bootstrap_room=5")),
    "thrashed": then(sending("length=4, fate='thrashed'")),
    "stuck detokenizer": then("flag('stuck-detokenizer')", sending("tokens=99999")),
    "detokenizer of two replicas": then(
        "flag('stuck-detokenizer')", sending("tokens=99999"), env={"REPLICAS": "2"}
    ),
    "stopped detokenizer": then(
        "os.kill(server.detokenizer.pid, signal.SIGSTOP)", sending("tokens=99999"), stall_after=600
    ),
    "lost grace": then("server.call('freeze')", sending(""), changes=[("pause_generation", "freeze")]),
    "logging file": then("flag('stuck-scheduler')", sending(""), first=LOGGING_FILE),
    **{name: server for name, (server, _) in QUIET.items()},
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    yield from stand_ins.start_all(tmp_path_factory, "sglang", SERVERS)


def test_a_scheduler_that_is_stuck_is_named_and_not_the_idle_detokenizer(servers):
    verdict, culprits = alarm(servers["stuck scheduler"])
    assert (verdict.verdict, verdict.culprits, culprits) == ("straggler", [0], ["scheduler"])


@pytest.mark.parametrize("fate", ["refused", "thrashed"])
def test_a_scheduler_that_turns_and_gains_no_ground_is_a_livelock(servers, fate):
    verdict, culprits = alarm(servers[fate])
    assert (verdict.verdict, culprits) == ("livelock", [])


def test_a_livelock_is_reported_with_what_the_scheduler_knows(servers):
    summary = alarm(servers["refused"])[0].summary
    assert "0 running, 1 waiting, 40 of 64 KV tokens free and 0 preemptions" in summary
    assert "The head of the queue is not admitted: the scheduler passes over it" in summary


def test_a_remote_prefill_is_no_more_than_a_warning_within_the_engines_timeout(servers):
    verdict, _ = alarm(servers["remote prefill"])
    assert (verdict.cause, verdict.severity) == ("remote_peer", "warning")
    assert "a remote prefill on prefill-3:8998" in verdict.summary


def test_a_request_that_is_never_tokenized_is_found_at_the_line_where_it_waits(servers):
    verdict, culprits = alarm(servers["stuck tokenizer"])
    assert (verdict.cause, culprits) == ("stuck", ["api_server"])
    assert site(servers["stuck tokenizer"], "in the tokenizer") in verdict.summary


def test_a_replica_that_wedged_while_idle_is_found_once_a_request_is_routed_to_it(servers):
    job = servers["idle replica"]
    assert stays_quiet(job) == "progress"
    job.flag("route")
    verdict, _ = alarm(job)
    (culprit,) = (p for p in job.evidence().processes if p.id in verdict.culprit_ids)
    assert (culprit.role, culprit.replica) == ("scheduler", "dp1")
    assert "HTTPServer" not in job.log  # the agent judges each replica by itself


@pytest.mark.parametrize("name", ["stuck detokenizer", "stopped detokenizer"])
def test_the_schedulers_progress_does_not_hide_the_detokenizer(servers, name):
    verdict, culprits = alarm(servers[name])
    assert (verdict.verdict, culprits) == ("straggler", ["detokenizer"])


@pytest.mark.parametrize("name", ["stuck scheduler", "stuck detokenizer", "detokenizer of two replicas"])
def test_the_detokenizers_clock_is_no_replica(servers, name):
    servers[name].await_log("ALARM")
    assert "(replica" not in servers[name].log


@pytest.mark.parametrize("name", QUIET)
def test_a_long_phase_or_work_that_waits_elsewhere_raises_no_alarm(servers, name):
    assert stays_quiet(servers[name]) == QUIET[name][1]


def test_a_lost_grace_switches_the_clock_off(servers):
    job = servers["lost grace"]
    verdict = job.look_until(lambda verdict: verdict.cause == "clock_off")
    assert mentions(verdict.missing, "Scheduler.pause_generation is gone", "the progress clock is off")
    assert len(news(job)) == 1


def test_a_logging_file_that_disables_other_loggers_does_not_silence_the_alarm(servers):
    servers["logging file"].await_log("ALARM")
