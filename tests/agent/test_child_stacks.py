"""An alarm waits for the stacks of its culprit's children, but not for ever."""

import threading
from types import SimpleNamespace

import pytest
from harness import poll

from wedgewatch.collectors.instruments import children
from wedgewatch.evidence.process import Evidence, Process
from wedgewatch.watchdog.agent import child_stacks
from wedgewatch.watchdog.judge import Look


@pytest.mark.parametrize("stuck", ["refresh", "describe_pid", "is_gone"])
def test_a_search_for_children_that_hangs_holds_no_alarm_back(monkeypatch, stuck):
    reading, released = threading.Event(), threading.Event()

    def hang(*_):
        reading.set()
        released.wait()
        return stuck == "is_gone" or Process("child")

    owners = {"refresh": children.ProcessTable, "describe_pid": children.processes}
    monkeypatch.setattr(children.ProcessTable, "descendants", lambda *_: [] if stuck == "refresh" else [2])
    monkeypatch.setattr(children.processes, "is_local", lambda _: True)
    monkeypatch.setattr(children.processes, "describe_pid", lambda _: Process("child"))
    monkeypatch.setattr(children.run_folder, "is_essential", lambda _: True)
    monkeypatch.setattr(children.pyspy, "dump", lambda *_, **__: None)
    monkeypatch.setattr(owners.get(stuck, children.run_folder), stuck, hang)
    monkeypatch.setattr(children, "DEADLINE", 0.1)
    monkeypatch.setattr(children, "SCAN_DEADLINE", 0.05)
    monkeypatch.setattr(child_stacks.judge, "waiting_for_children", lambda *_: ["parent"])
    job = SimpleNamespace(rings=[SimpleNamespace(id="parent", status=SimpleNamespace(pid=1))])
    stacks, look = child_stacks.ChildStacks(), Look(Evidence([Process("parent")]))
    assert not stacks.keep_fresh(job, look)
    poll(lambda: stacks.collect() or stacks.keep_fresh(job, look), "the look to be judged", 10)
    assert reading.wait(30)
