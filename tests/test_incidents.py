"""Fingerprints, default names and `wedgewatch incidents`, on recorded specimens with altered copies."""

import json
import os
import shutil
import subprocess
import sys

import msgspec
import pytest
from harness import ROOT, cli, environment

import wedgewatch
from wedgewatch.analyzers.analyze import analyze
from wedgewatch.cli.incidents import grouping
from wedgewatch.cli.incidents.reading import Reader
from wedgewatch.collectors.specimens import specimen
from wedgewatch.evidence.fingerprint import fingerprint
from wedgewatch.evidence.verdict import ProcessVerdict, Verdict
from wedgewatch.recorder import program

SPECIMENS = sorted(path.parent for path in ROOT.glob("specimens/*/expected.json"))
FORMAT_1 = ROOT / "tests/formats/format-1/specimen"


def straggler(rank=1, host="a", site="serve.py:8", cause="stuck", ranks=4, pid=100):
    lines = [
        ProcessVerdict(
            id=f"{host}:{pid + each}", rank=each, name=f"Worker_PP{each}", pid=pid + each, host=host,
            role="culprit" if each == rank else "waiter", state="", waits_on=[], gpus=[f"GPU-{host}{each}"],
            site=site if each == rank else f"serve.py:{20 + each}",
        )
        for each in range(ranks)
    ]  # fmt: skip
    verdict = Verdict(
        verdict="straggler", cause=cause, confidence="likely", trigger="state", summary="[red]It\x1b is stuck.",
        culprits=[rank], culprit_ids=[lines[rank].id], processes=lines, job="serve", alarm=True, severity="critical",
    )  # fmt: skip
    verdict.fingerprint = fingerprint(verdict)
    return verdict


def store(folder, verdict, minute, host=None):
    """A constructed specimen, of which only the manifest and the verdict are read."""
    path = folder / f"{host or verdict.processes[0].host}/{minute}-{verdict.fingerprint}"
    (path / "rings").mkdir(parents=True)
    (path / "rings/none.json").touch()
    taken = f"2026-01-04T{int(minute) // 60:02}:{int(minute) % 60:02}:{int(minute % 1 * 60):02}Z"
    specimen.write_json(path / specimen.MANIFEST, specimen.Manifest(host=path.parent.name, taken_at=taken))
    specimen.write_json(path / specimen.VERDICT, verdict)


def incidents_in(*paths):
    return grouping.into_incidents(Reader(paths).sightings)


def test_a_fingerprint_ignores_ranks_hosts_and_folders_and_nothing_else():
    same = [straggler(), straggler(3, "b", "pkg/serve.py:8", ranks=8, pid=7), straggler(cause="busy")]
    others = [
        straggler(site="serve.py:9"),
        straggler(site="load.py:8"),
        straggler(cause="lock"),
        straggler(cause="stopped"),
    ]
    assert len({each.fingerprint for each in same}) == 1
    assert len({each.fingerprint for each in (same[0], *others)}) == 5
    assert straggler(2, site="serve.py:3", cause="stopped").fingerprint == others[-1].fingerprint


def test_two_wedges_under_one_line_of_a_framework_differ_by_the_librarys_line():
    def under(call):
        verdict = straggler()
        verdict.processes[1].call = call
        return fingerprint(verdict)

    assert under("fit() at lib/loop.py:5") == under("fit() at loop.py:5") != under("fit() at lib/save.py:9")


def test_recorded_wedges_differ_and_keep_their_fingerprint_under_another_install_path():
    seen = {}
    for folder in SPECIMENS:
        evidence = specimen.read(folder)
        verdict = analyze(evidence)
        assert bool(verdict.fingerprint) == (verdict.wedged or verdict.alarm)
        for field in (b'"site":"', b'"file":"'):
            moved = msgspec.json.encode(evidence).replace(field + b"/", field + b"/opt/elsewhere/")
            evidence = msgspec.json.decode(moved, type=type(evidence))
        assert analyze(evidence).fingerprint == verdict.fingerprint
        assert not verdict.fingerprint or seen.setdefault(verdict.fingerprint, folder) == folder
    assert len(seen) > 5


def test_the_specimens_of_one_wedge_on_two_hosts_are_one_incident(tmp_path):
    store(tmp_path, straggler(), 0)
    store(tmp_path, straggler(), 0.1, host="b")
    store(tmp_path, straggler(), 0.5)  # a container restarts quickly, and has the same pids again
    store(tmp_path, straggler(host="c"), 0)  # another replica
    assert sorted(map(len, incidents_in(tmp_path))) == [1, 1, 2]


def test_a_gpu_that_keeps_being_the_culprit_is_pointed_out_and_a_bug_that_wanders_is_not(tmp_path):
    for minute in range(16):
        store(tmp_path, straggler(minute % 4, "abcd"[minute // 4]), minute * 5)
    assert not grouping.suspects(incidents_in(tmp_path))
    for minute in range(3):
        store(tmp_path, straggler(2, "b", f"serve.py:{minute}", "device"), 100 + minute * 5)
    (suspect,) = grouping.suspects(incidents_in(tmp_path))
    assert (suspect.name, suspect.host, suspect.count, suspect.wedges) == ("GPU-b2", "b", 4, 4)
    shown = cli("incidents", tmp_path, env=environment(COLUMNS="80")).stdout
    assert shown.startswith("19 incidents of 4 wedges") and "GPU-b2 on b was the culprit 4 times" in shown
    assert "16 x STRAGGLER (stuck)" in shown and "[red]It\\x1b is" in shown
    paths = [line.split()[1] for line in shown.splitlines() if line.startswith("  Specimen")]
    assert paths and all(map(os.path.exists, paths))
    assert max(len(line) for line in shown.splitlines() if not line.startswith("  Specimen")) <= 80


def test_a_host_is_pointed_out_only_among_others(tmp_path):
    for minute in range(6):
        store(tmp_path, straggler(minute % 4), minute * 5)
    assert not grouping.suspects(incidents_in(tmp_path))
    store(tmp_path, straggler(host="b"), 50)
    assert [each.name for each in grouping.suspects(incidents_in(tmp_path)) if each.kind == "host"] == ["a"]


def test_a_first_release_specimen_and_its_bundle_are_one_incident_and_a_bad_one_is_named(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "old")
    assert cli("bundle", tmp_path / "old", "-o", tmp_path / "bundle.zip").returncode == 0
    (tmp_path / "bad/rings").mkdir(parents=True)
    (tmp_path / "bad/rings/0.json").write_text("{")
    found = json.loads(cli("incidents", tmp_path, "--json").stdout)
    (group,) = found["groups"]
    assert (found["specimens"], group["count"]) == (2, 1)
    assert group["fingerprint"] == wedgewatch.triage(FORMAT_1).fingerprint
    assert "bad/rings/0.json" in found["problems"][0]
    assert cli("incidents", tmp_path / "absent").returncode == 2


@pytest.mark.parametrize(
    ("command", "variables", "name"),
    [
        ("/opt/x/train.py --lr 3", {}, "train"),
        ("/bin/vllm serve meta/Llama-3-8B/ -pp 2", {"SLURM_JOB_NAME": "night"}, "vllm-Llama-3-8B"),
        ("/bin/vllm serve /models/x --served_model_name=chat", {}, "vllm-chat"),
        ("serve.py --model https://user:secret@host/m?signature=1", {}, "serve"),
        ("train.py", {"SLURM_JOB_NAME": "my run"}, "my_run"),
        ("train.py", {"SLURM_JOB_NAME": "bash"}, "train"),
        ("-c", {}, "python"),
    ],
)
def test_a_default_name_says_what_the_job_is(monkeypatch, command, variables, name):
    monkeypatch.setattr(sys, "argv", command.split())
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None, raising=False)
    monkeypatch.setattr("os.environ", variables)
    assert program.default_job_name() == name


def test_a_module_has_one_name_before_and_after_its_package_is_imported(tmp_path):
    (tmp_path / "engine").mkdir()
    for file in ("__init__.py", "launch.py"):
        (tmp_path / "engine" / file).write_text(
            "from wedgewatch.recorder.program import *; print(default_job_name())"
        )
    command = [sys.executable, "-m", "engine.launch", "--model-path", "org/tiny"]
    assert subprocess.check_output(command, cwd=tmp_path, env=environment()).split() == [b"engine-tiny"] * 2


def test_only_harmless_values_of_variables_are_kept(monkeypatch):
    given = {"NCCL_IB_HCA": "^mlx5_0:1", "NCCL_COMM_ID": "node1:80", "NCCL_ALGO": "/home/me", "HF_TOKEN": "x"}
    monkeypatch.setattr("os.environ", given)
    assert program.variables() == {"NCCL_ALGO": "(set)", "NCCL_COMM_ID": "(set)", "NCCL_IB_HCA": "^mlx5_0:1"}
    monkeypatch.setattr("os.environ", {"NCCL_CUMEM_HOST_ENABLE": "0", "NCCL_HOSTID": "17"})
    assert program.variables() == {"NCCL_CUMEM_HOST_ENABLE": "0", "NCCL_HOSTID": "(set)"}
