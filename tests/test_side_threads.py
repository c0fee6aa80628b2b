"""Which threads the heartbeat lists as able to end a peer's wait."""

import os
import threading
import time

import pytest

from wedgewatch.recorder.side_threads import SideThreads
from wedgewatch.recorder.threads import id_of

done = threading.Event()
not_set_yet = None


def end_with_the_parent():
    done.wait()
    print(os.getppid(), time.time())


def keep_a_heartbeat_file():
    done.wait()
    with open(os.devnull, "w") as file:
        file.write(str(time.time()))


def use_a_library():
    done.wait()
    pytest.approx(1)


def use_what_comes_later():
    done.wait()
    print(not_set_yet)


def import_later():
    done.wait()
    import json  # noqa: F401


def call(function):
    done.wait()
    function()


class Subclass(threading.Thread):
    def run(self):
        done.wait()


THREADS = {
    "clock and system": (lambda: threading.Thread(target=end_with_the_parent), False),
    "a heartbeat file": (lambda: threading.Thread(target=keep_a_heartbeat_file), False),
    "a timer that exits": (lambda: threading.Timer(600, os._exit, [1]), False),
    "an inert callback": (lambda: threading.Thread(target=call, args=(time.time,)), False),
    "a library": (lambda: threading.Thread(target=use_a_library), True),
    "a global with no value": (lambda: threading.Thread(target=use_what_comes_later), True),
    "an import": (lambda: threading.Thread(target=import_later), True),
    "a callback": (lambda: threading.Thread(target=call, args=(use_a_library,)), True),
    "a timer's callback": (lambda: threading.Timer(600, use_a_library), True),
    "a subclass": (Subclass, True),
}


@pytest.mark.parametrize(("make", "listed"), THREADS.values(), ids=THREADS)
def test_a_thread_is_listed_unless_it_cannot_reach_torch(make, listed):
    done.clear()
    thread, seen = make(), SideThreads()
    thread.start()
    try:
        seen.report(1.0)
        assert [each["since"] for each in seen.report(2.0) if each["tid"] == thread.native_id] == [
            1.0
        ] * listed
    finally:
        done.set()
        getattr(thread, "finished", done).set()
        thread.join()
    assert thread.native_id not in [each["tid"] for each in seen.report(3.0)]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_main_thread_of_a_forked_child_is_known_as_such():
    if (child := os.fork()) == 0:
        os._exit(bool(SideThreads().report(1.0)) or id_of(threading.current_thread()) != os.getpid())
    assert os.waitpid(child, 0)[1] == 0
