"""/metrics, /ready and /live, asked over loopback of the agents of real jobs."""

import contextlib
import json
import os
import signal
import socket
import urllib.error
import urllib.request

import pytest
from agent_jobs import NEWS, RUN, news, program, recover, start, wedge
from harness import cli
from prometheus_client.parser import text_string_to_metric_families

from wedgewatch.collectors.specimens import specimen
from wedgewatch.recorder.settings import Settings

TWO_REPLICAS = program("""
    ww.install()
    for name in "ab":
        threading.Thread(target=serve, args=(name,), daemon=True).start()
    await_flag("servinga"); await_flag("servingb"); flag("serving"); await_flag("end")
""")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def get(port, path, method="GET"):
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", method=method)
    try:
        answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20)
    except urllib.error.HTTPError as error:
        answer = error
    except OSError:
        return 0, ""
    with answer:
        return answer.status, answer.read().decode()


def await_status(job, port, path, status):
    job.poll(lambda: get(port, path)[0] == status, f"{status} from {path}")


def series(port, name, **labels):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    samples = [each for family in families for each in family.samples if each.name == f"wedgewatch_{name}"]
    return [each.value for each in samples if labels.items() <= each.labels.items()]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (9464, "127.0.0.1:9464"),
        (":80", "127.0.0.1:80"),
        ("0.0.0.0:1", "0.0.0.0:1"),
        ("[::]:9", "[::]:9"),
        ("off", ""),
    ],
)
def test_a_bare_port_is_loopback(given, meant):
    assert Settings.resolve(listen=given).listen == meant
    assert Settings.resolve(listen=meant).listen == meant and not Settings().listen


@pytest.mark.parametrize(
    "given", ["host", "0", "70000", "http://host:80", "a@b:1", "host:80/x", "-1", "::1:80"]
)
def test_what_is_no_address_is_refused(given):
    with pytest.raises(ValueError, match="listen must be PORT or HOST:PORT"):
        Settings.resolve(listen=given)


@pytest.mark.parametrize("launcher", [(), RUN], ids=["install", "run"])
def test_ready_follows_the_alarm_and_live_waits_for_the_rules_of_stop(launch, port, launcher):
    job = start(launch, launcher=launcher, listen=port, stop_after=600)
    job.poll(lambda: series(port, "alarm", job_name="program") == [0], "the job's metrics")
    assert get(port, "/ready") == (200, "ready\n")
    wedge(job)
    await_status(job, port, "/ready", 503)
    assert series(port, "severity") == [2] and series(port, "alarms_total", severity="critical") == [1]
    assert specimen.await_completion(job.specimens()[0], 90)
    assert get(port, "/live") == (200, "live\n")
    recover(job)
    await_status(job, port, "/ready", 200)
    assert series(port, "alarms_total", severity="critical") == [1] and series(port, "blind") == [0]
    assert [get(port, "/ready", "POST")[0], get(port, "/specimens")[0], get(port, "/live", "HEAD")] == [
        405,
        404,
        (200, ""),
    ]


def test_live_fails_once_the_evidence_is_complete_and_passes_after_a_recovery(launch, port):
    job = start(launch, listen=port, stop_after=1)
    wedge(job)
    await_status(job, port, "/live", 503)
    (folder,) = job.specimens()
    assert (folder / specimen.INSTRUMENTS).exists() and (folder / "at-stop" / specimen.INSTRUMENTS).exists()
    assert job.log.count("/live now fails") == 1 and "STOPPING" not in job.log
    recover(job)
    await_status(job, port, "/live", 200)


def test_it_answers_while_the_job_is_frozen_and_clients_hang_on(launch, port):
    job = start(launch, listen=port)
    await_status(job, port, "/ready", 200)
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(b"GET /metrics HT")
        wedge(job)
        os.kill(job.process.pid, signal.SIGSTOP)
        await_status(job, port, "/ready", 503)


def test_one_replica_leaves_the_rotation_and_the_other_stays(launch, port):
    job = start(launch, TWO_REPLICAS, listen=port)
    wedge(job, "a")
    await_status(job, port, "/ready?replica=a", 503)
    assert get(port, "/ready?replica=b")[0] == 200 and get(port, "/ready")[0] == 503
    status, text = get(port, "/ready?replica=<typo>")
    assert status == 503 and "no replica of that name" in text and "typo" not in text


def test_a_port_in_use_is_said_once_and_is_taken_when_it_is_free(launch, port, tmp_path):
    with socket.create_server(("127.0.0.1", port)):
        job = start(launch, launcher=RUN, listen=port, metrics_file=tmp_path / "m.prom")
        job.await_log(f"can't listen on 127.0.0.1:{port}: Address already in use")
        job.poll(
            lambda: (
                (tmp_path / "m.prom").exists()
                and '"} 1.0'
                in "".join(
                    line for line in (tmp_path / "m.prom").read_text().splitlines() if "_blind{" in line
                )
            ),
            "blind",
        )
        wedge(job)
    await_status(job, port, "/ready", 503)
    assert job.log.count("can't listen") == 1 and "now listening" in job.log


def test_a_restart_keeps_the_name_and_the_counters_and_its_wedge_has_the_same_fingerprint(
    launch, port, tmp_path
):
    shared = {"run_dir": tmp_path / "run", "specimen_dir": tmp_path / "specimens", "listen": port}
    options = {"launcher": RUN, "action": "stop", "stop_after": 0.5, "notify_command": NEWS, **shared}
    told = []
    for stops in (0, 1):
        job = start(launch, **options)
        job.poll(lambda: series(port, "stops_total", job_name="program") == [stops], "the count of stops")  # noqa: B023
        wedge(job)
        assert job.wait() == 75
        told.append(news(job, 2, "event", "job", "fingerprint", "episode"))
    (first, end), (second, _) = ([line.split() for line in each] for each in told)
    assert first[1:] == end[1:] and first[:3] == second[:3] and first[3] != second[3]
    (group,) = json.loads(cli("incidents", shared["specimen_dir"], "--json").stdout)["groups"]
    assert (group["count"], group["fingerprint"], group["jobs"]) == (2, first[2], {"program": 2})
    assert group["incidents"][0]["specimens"][0].endswith(second[3])


LOSES_A_REQUEST = program("""
    import queue
    requests, replies = queue.Queue(), queue.Queue()
    def take(source):
        return source.get()
    def front_end():
        await_flag("first"); ww.set_pending(1); requests.put("fine")
        await_flag("second"); ww.set_pending(1)
        if flagged("stuck"): requests.put("needs a reply")
        await_flag("client-gone"); ww.set_pending(0)
    ww.install(); ww.set_pending(0); flag("serving")
    threading.Thread(target=front_end, daemon=True).start()
    while True:
        if take(requests) != "fine":
            take(replies)
        ww.progress(); ww.set_pending(0); flag("served")
""")


def test_an_alarm_clears_with_its_work_only_if_the_culprit_is_at_its_idle_line(launch):
    """Both culprits stay at the same line, in `take`. Only its caller differs."""
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = [one.getsockname()[1], other.getsockname()[1]]
    options = {"action": "log", "stall_after": 1, "env": {"WEDGEWATCH_DEBUG": "1"}}
    idle, stuck = jobs = [start(launch, LOSES_A_REQUEST, listen=port, **options) for port in ports]
    stuck.flag("stuck")
    for job in jobs:
        job.await_log("waits for work")
        job.flag("first")
        job.await_flag("served")
        job.flag("second")
    for job, port in zip(jobs, ports, strict=True):
        await_status(job, port, "/ready", 503)
        job.flag("client-gone")
    await_status(idle, ports[0], "/ready", 200)
    looks = stuck.log.count(": idle (")
    stuck.poll(lambda: stuck.log.count(": idle (") > looks + 5, "several looks with no work pending")
    assert "cleared" in idle.log and "cleared" not in stuck.log
    assert get(ports[1], "/ready")[0] == 503
