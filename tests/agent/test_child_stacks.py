"""An alarm waits for the stacks of its culprit's children, but not for ever."""

import threading
from types import SimpleNamespace

from harness import poll

from wedgewatch.evidence.process import Evidence, Process
from wedgewatch.watchdog.agent import child_stacks
from wedgewatch.watchdog.judge import Look


def test_a_search_for_children_that_hangs_holds_no_alarm_back(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(child_stacks.judge, "waiting_for_children", lambda *_: ["parent"])
    monkeypatch.setattr(child_stacks.children, "of_each", lambda *_: released.wait() and {})
    stacks, job = child_stacks.ChildStacks(), SimpleNamespace(rings=[])
    look = Look(Evidence([Process("parent")]))
    assert not stacks.keep_fresh(job, look)
    monkeypatch.setattr(child_stacks, "AWAITED_FOR", 0.1)
    poll(lambda: stacks.keep_fresh(job, look), "the look to be judged", 10)
    released.set()
