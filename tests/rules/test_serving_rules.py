"""The rules on a server's front end, its queue and its shutdown."""

import math
from dataclasses import replace

import pytest
from hand_built import NOW, answer, clock, host, rank, waits

from wedgewatch.analyzers.rules import front_ends, queues, shutdown
from wedgewatch.evidence import causes
from wedgewatch.evidence.history import Feed, Grace
from wedgewatch.evidence.serving import Holdup, Queue, Remote, Starved


def front_end(held_for=30.0, graces=(), in_hand=1, **holdup):
    held = Holdup("in a chat template", NOW - held_for, **holdup)
    return waits([rank(0, world=1, holdup=held, in_hand=in_hand, graces=list(graces))])


def test_a_front_end_that_has_long_held_a_request_up_is_stuck():
    found = front_end()
    finding = front_ends.find(found, [clock(found, pending=0)])
    assert answer(finding) == (causes.STUCK, [0]) and finding.alarm and not finding.may_pass
    assert finding.summary == "Rank 0 has been stuck in a chat template for 30 s."


@pytest.mark.parametrize(
    "why_not",
    [
        {"held_for": 5.0},
        {"may_pass": True},
        {"whole_loop": True, "in_hand": 0},  # nobody wants the loop
        {"graces": [Grace("reload", NOW - 40, NOW + 40)]},
    ],
)
def test_a_front_end_is_not_stuck_if_something_excuses_it(why_not):
    found = front_end(**why_not)
    assert front_ends.find(found, [clock(found, pending=0)]) is None


def test_a_front_end_is_not_blamed_for_an_engine_that_was_stuck_first():
    found = front_end()
    assert front_ends.find(found, [replace(clock(found), engine_owes_for=60.0)]) is None


def test_one_slow_request_among_others_that_pass_is_a_warning():
    assert front_ends.find_slow(front_end(30.0, may_pass=True)) is None
    finding = front_ends.find_slow(front_end(90.0, may_pass=True))
    assert answer(finding) == (causes.STUCK, [0]) and finding.may_pass


def of_queue(progress_age=math.inf, reported_ago=0.0, **state):
    found = waits([rank(0, world=1, feeds=[Feed(pending=1, queue=Queue(NOW - reported_ago, **state))])])
    finding = queues.find([replace(clock(found), progress_age=progress_age)])
    return finding and (finding.cause, bool(finding.alarm), finding.may_pass)


def test_a_request_is_starved_only_after_long_and_by_a_current_report():
    long, short = (Starved(1, NOW - age, "it needs more blocks than are free") for age in (90, 30))
    assert of_queue(0.1, starved=long) == (causes.STARVED_REQUEST, True, True)
    assert of_queue(0.1, starved=short) is None
    assert of_queue(0.1, reported_ago=30.0, starved=long) is None


@pytest.mark.parametrize(
    ("waited", "progress_age", "expected"),
    [
        (10, 0.1, None),
        (10, 30, (causes.AWAITING_PEER, False, False)),
        (100, 100, (causes.REMOTE_PEER, True, True)),
        (400, 0.1, (causes.REMOTE_PEER, True, True)),
        (400, 400, (causes.REMOTE_PEER, True, False)),
    ],
)
def test_a_wait_for_another_server_is_critical_only_past_the_engines_timeout(waited, progress_age, expected):
    remote = Remote(1, NOW - waited, "a KV transfer from", timeout=300.0)
    assert of_queue(progress_age, remote=remote) == expected


def told_to_end(ago, progress_age=math.inf, worker="sleeping"):
    front = rank(0, world=2, ending_at=NOW - ago, loop_watched=True)
    engine = rank(1, world=2, state=worker, heartbeat=NOW - 1)
    front.role, front.pid, engine.role, engine.pid, engine.parent_pid = "api server", 10, "worker", 11, 10
    found = waits([front, engine], host(0, "parked"), host(1, "gone" if worker == "gone" else "parked"))
    return shutdown.find(found, [replace(clock(found, pending=0), progress_age=progress_age)])


def test_a_shutdown_that_stands_still_names_the_worker_that_the_front_end_waits_for():
    assert answer(told_to_end(90)) == (causes.EXITING, [1])


@pytest.mark.parametrize("why_not", [{"ago": 30}, {"progress_age": 1.0}, {"worker": "gone"}])
def test_a_shutdown_is_given_time_while_it_drains_or_its_processes_go(why_not):
    assert told_to_end(**{"ago": 90} | why_not) is None
