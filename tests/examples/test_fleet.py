"""Two replicas behind the real HAProxy, Prometheus and Alertmanager. Run it with scripts/test-examples."""

import contextlib
import csv
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from harness import ROOT, WEDGEWATCH, cli, environment, poll

pytestmark = [pytest.mark.examples, pytest.mark.live, pytest.mark.timeout(600)]
EXAMPLES = ROOT / "examples"
HOSTS = {"a": "127.0.0.2", "b": "127.0.0.3"}
# The examples' own intervals are for production, and would make this test take ten minutes.
QUICKER = {"15s": "1s", "1m": "1s", "5m": "30s"}


def get(url, timeout=5):
    with contextlib.suppress(OSError):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, timeout=timeout) as answer:
            return answer.read().decode()
    return ""


def rotation():
    rows = csv.DictReader(get("http://127.0.0.1:8404/;csv").splitlines())
    return {row["svname"] for row in rows if row["svname"] in HOSTS and row["status"].startswith("UP")}


def ask_prometheus(path, **parameters):
    answer = get(f"http://127.0.0.1:9090/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
    return json.loads(answer)["data"] if answer else {"result": []}


def query(expression):
    return ask_prometheus("query", query=expression)["result"]


def dashboard_shows():
    """Runs each query of the dashboard as Grafana would. Gives the latest values, by the panel's title."""
    dashboard = json.loads((EXAMPLES / "grafana.json").read_text())
    (variable,) = (each["query"] for each in dashboard["templating"]["list"] if each["name"] == "job")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()
    (job,) = ask_prometheus(f"label/{label}/values", **{"match[]": metric})
    shown, last_minute = {}, {"start": time.time() - 60, "end": time.time(), "step": 1}
    for panel in dashboard["panels"]:
        (target,) = panel["targets"]
        expression = target["expr"].replace("$job", job).replace("$__range", "1h")
        if target.get("instant"):
            series = query(expression)
        else:
            series = ask_prometheus("query_range", query=expression, **last_minute)["result"]
        labels = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
        for options in (each["options"] for each in panel.get("transformations", ())):
            labels.update(options.get("include", {}).get("names", ()), options.get("indexByName", ()))
        assert all(labels <= each["metric"].keys() for each in series), panel["title"]
        shown[panel["title"]] = sorted(float((each.get("value") or each["values"][-1])[1]) for each in series)
    return shown


@pytest.fixture
def start(tmp_path):
    started = []

    def run(*command):
        with open(tmp_path / "log", "a") as log:
            options = {"cwd": tmp_path, "env": environment(), "stdout": log, "stderr": log}
            started.append(subprocess.Popen(list(map(str, command)), start_new_session=True, **options))
        return started[-1]

    for name in ("prometheus.yml", "alertmanager.yml", "alerts.yml"):
        text = (EXAMPLES / name).read_text()
        (tmp_path / name).write_text(re.sub(r"\b(15s|1m|5m)\b", lambda found: QUICKER[found[0]], text))
    yield run
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    print((tmp_path / "log").read_text())


@pytest.fixture
def pages():
    received = []

    class Pager(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 5001), Pager) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield received
        server.shutdown()


def test_a_wedged_replica_leaves_the_rotation_pages_once_and_comes_back(start, pages, tmp_path):
    def replica(name):
        folders = ["--run-dir", tmp_path / name, "--specimen-dir", tmp_path / "specimens" / name]
        limits = ["--action", "stop", "--stall-after", 3, "--stop-after", 15, "--kill-after", 2]
        program = [sys.executable, EXAMPLES / "replica.py", f"{HOSTS[name]}:8000"]
        return start(*WEDGEWATCH, "run", *folders, *limits, "--listen", f"{HOSTS[name]}:9464", "--", *program)

    def answering():
        return {get("http://127.0.0.1:8000/") for _ in range(10)}

    first, _ = map(replica, HOSTS)
    start("haproxy", "-f", EXAMPLES / "haproxy.cfg")
    start("prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=series")
    alone = ["--storage.path=alerts", "--cluster.listen-address="]
    start("prometheus-alertmanager", "--config.file=alertmanager.yml", *alone)
    poll(lambda: rotation() == {"a", "b"} and len(answering() - {""}) == 2, "both replicas", 180)
    poll(lambda: len(query("wedgewatch_severity == 0")) == 2, "both replicas' metrics")

    pids, healthy = (get(f"http://{host}:8000/") for host in HOSTS.values())
    os.kill(int(pids.split()[1]), signal.SIGSTOP)
    assert not get(f"http://{HOSTS['a']}:8000/", timeout=1) and get(f"http://{HOSTS['a']}:8000/health")
    poll(lambda: rotation() == {"b"}, "the wedged replica to leave")
    assert answering() == {healthy}

    poll(lambda: query('wedgewatch_culprit{rank="1"}'), "the culprit's series")
    poll(lambda: dashboard_shows()["Pending requests"] == [0, 1], "the request that waits")
    shown = dashboard_shows()
    well, stalled = shown.pop("Time without progress")
    assert well < 1 < stalled
    assert shown == {
        "Wedged now": [1],
        "Warnings now": [0],
        "Not fully watched": [0],
        "Stops in this period": [0],
        "Open alarms": [1],
        "Culprits": [1],
        "Pending requests": [0, 1],
    }

    assert first.wait(90) == 75
    replica("a")
    poll(lambda: rotation() == {"a", "b"} and len(answering() - {""}) == 2, "the replica's return", 180)
    poll(lambda: pages and pages[-1]["status"] == "resolved", "the alert to resolve")
    assert [(page["status"], len(page["alerts"])) for page in pages] == [("firing", 1), ("resolved", 1)]
    assert pages[0]["commonLabels"].items() >= {"job_name": "replica", "instance": "127.0.0.2:9464"}.items()
    assert [each["value"][1] for each in query("sum(wedgewatch_stops_total)")] == ["1"]
    shown = dashboard_shows()
    assert (shown["Wedged now"], shown["Open alarms"], round(*shown["Stops in this period"])) == ([0], [], 1)
    (group,) = json.loads(cli("incidents", tmp_path / "specimens", "--json").stdout)["groups"]
    assert (group["count"], group["cause"]) == (1, "stopped")


@pytest.mark.parametrize("name", ["kubernetes.yaml", "kubernetes-multi-pod.yaml"])
def test_the_manifests_fit_their_schemas(name):
    import kubernetes_validate
    import yaml
    from cloudcoil.models.prometheus_operator.v1 import PodMonitor

    for manifest in yaml.safe_load_all((EXAMPLES / name).read_text()):
        if manifest["kind"] == "PodMonitor":  # a field that the model doesn't know would be lost here
            known = PodMonitor.model_validate(manifest).model_dump(by_alias=True, exclude_unset=True)
            assert known == manifest
        else:
            kubernetes_validate.validate(manifest, "1.34", strict=True)
            with pytest.raises(kubernetes_validate.ValidationError):
                kubernetes_validate.validate(manifest | {"spec": {"typo": 1}}, "1.34", strict=True)
