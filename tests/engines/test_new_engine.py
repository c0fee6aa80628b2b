"""A constructed third engine, added as one folder to a copy of the package."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import ROOT

from wedgewatch import engines

pytestmark = pytest.mark.live  # each test starts an interpreter

FACTS = r"""
from wedgewatch.engines.facts import Engine, KnownFrame, Message, Metric

FACTS = Engine(
    name="Acme",
    titles=(r"acme::\w*",),
    frames=(KnownFrame("idle_loop", function="await_requests"),),
    rank_loops=("shard_main",),
    messages=(
        Message("stall", "step overdue", r"step overdue by (?P<late>\d+) s", "Acme was {late} s late."),
        Message("progress", "step done"),
    ),
    metrics=(Metric("running", "acme:active"), Metric("waiting", "acme:queued")),
)
"""
ADAPTER = """
from wedgewatch.recorder.engines.hooks import Hook, Part

PARTS = (Part("Acme's steps", (Hook("acme:step", after=lambda: print("hooked")),)),)
"""
STACK = """\
Process {pid}: acme::shard_TP{rank}
Python v3.11.7 (/usr/bin/python3.11)

Thread {pid} (idle): "MainThread"
    await_requests (acme/shard.py:20)
    shard_main (acme/shard.py:9)
"""
STACKS = STACK.format(pid=10, rank=1) + STACK.format(pid=11, rank=0)
NOISE = "nothing to see\n" * 500  # so that only a cue finds the line that follows
CASES = {
    "ps": "PID PPID STAT COMMAND\n9 1 S bash\n10 9 Sl acme::shard_TP1\n11 9 Sl acme::shard_TP0\n",
    "idle": STACKS,
    "stalled": f"{NOISE}step overdue by 40 s\n",
    "recovered": f"{NOISE}step overdue by 40 s\n{NOISE}step done\n",
    "metrics": f'{NOISE}acme:active{{model="m"}} 2.0\n{NOISE}acme_queued 3\n',
}
TRIAGE = """
import json, pathlib, wedgewatch
from wedgewatch.analyzers.job.logged import shows_a_stall
from wedgewatch.collectors.intake import take_in
from wedgewatch.evidence.base import InputError

def look(path):
    try:
        evidence, verdict = take_in([path]).evidence, wedgewatch.triage(path)
    except InputError:
        return None
    return {
        "verdict": verdict.verdict,
        "all": repr(verdict),
        "ranks": {process.pid: process.rank for process in evidence.processes},
        "stalled": shows_a_stall(evidence),
        "pending": evidence.pending,
    }

print(json.dumps({path.stem: look(path) for path in pathlib.Path().glob("*.txt")}))
"""


def run(program, folder, package_root, **env):
    env = os.environ | {"PYTHONPATH": str(package_root), "WEDGEWATCH": ""} | env
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def with_acme(tmp_path_factory):
    root = tmp_path_factory.mktemp("package")
    shutil.copytree(ROOT / "wedgewatch", root / "wedgewatch")
    (folder := root / "wedgewatch" / "engines" / "acme").mkdir()
    (folder / "__init__.py").write_text(FACTS)
    (folder / "adapter.py").write_text(ADAPTER)
    return root


def test_triage_knows_the_engine_with_its_folder_and_not_without(with_acme, tmp_path):
    for name, text in CASES.items():
        (tmp_path / f"{name}.txt").write_text(text)
    known, unknown = (json.loads(run(TRIAGE, tmp_path, root)) for root in (with_acme, ROOT))

    assert known["ps"]["ranks"] == {"10": 1, "11": 0}
    assert known["idle"]["verdict"] == "idle"
    assert known["stalled"]["stalled"] and "Acme was 40 s late." in known["stalled"]["all"]
    assert not known["recovered"]["stalled"]
    assert known["metrics"]["pending"] == 5

    assert unknown["idle"]["verdict"] != "idle"
    assert not unknown["ps"]["ranks"]
    assert unknown["stalled"] is unknown["metrics"] is None


def test_its_entry_point_attaches_its_adapter(with_acme, tmp_path):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme" / "__init__.py").write_text("def step(): pass\n")
    program = """
from importlib.metadata import EntryPoint
EntryPoint("wedgewatch", "wedgewatch.recorder.engines:load_acme", "acme.plugins").load()()
import acme
acme.step()
"""
    folders = {"WEDGEWATCH_RUN_DIR": str(tmp_path / "run"), "WEDGEWATCH_SPECIMEN_DIR": str(tmp_path / "kept")}
    assert run(program, tmp_path, with_acme, WEDGEWATCH="1", **folders) == "hooked\n"


def test_an_entry_point_that_is_switched_off_imports_no_engines_folder(tmp_path):
    program = f"""
import sys
from wedgewatch.recorder import engines
for name in {list(engines.ENGINES)}:
    getattr(engines, f"load_{{name}}")()
print(*sorted(name for name in sys.modules if name.startswith("wedgewatch")))
"""
    imported = run(program, tmp_path, ROOT).split()
    assert imported == ["wedgewatch", "wedgewatch.recorder", "wedgewatch.recorder.engines"]
