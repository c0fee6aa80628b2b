import threading

from wedgewatch.collectors.instruments import children
from wedgewatch.collectors.work import counters


def test_a_process_that_blocks_the_scan_of_proc_does_not_hold_up_the_look_at_children(monkeypatch):
    reading, released = threading.Event(), threading.Event()

    def stuck_stat(pid):
        reading.set()
        released.wait()
        raise ProcessLookupError(pid)

    monkeypatch.setattr(counters, "stat", stuck_stat)
    monkeypatch.setattr(children, "SCAN_DEADLINE", 0.05)
    try:
        assert children.of_each(["host:1"], []) == {"host:1": []}
        assert reading.wait(30)
    finally:
        released.set()
