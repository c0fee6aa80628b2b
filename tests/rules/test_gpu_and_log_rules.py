"""The rules on GPUs that stand still, on what logs say outright, and on guesses before a stall."""

from dataclasses import replace

import pytest
from hand_built import NOW, answer, clock, collective, gpu, host, pasted, rank, waits

from wedgewatch.analyzers.observe.observation import Basis
from wedgewatch.analyzers.rules import held_gpus, logged, stall, suspicion
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.evidence import causes
from wedgewatch.evidence.history import Op
from wedgewatch.evidence.logs import Logged

IN_A_CALL = Op("all_reduce", "waiting", state="open")


def in_replays(marks, *gpus, moved_ago=30.0):
    """Each rank has launched one graph, and its mark says how far its GPU has got."""
    ops = [Op("graph 1", "replay", state="enqueued", posted=NOW - 30, number=1, mark=mark) for mark in marks]
    state = {"backend": "nccl", "device_marks": "eager", "device_moved_at": NOW - moved_ago}
    found = waits([rank(n, op, **state) for n, op in enumerate(ops)], *gpus)
    return held_gpus.find(found, found.job.processes)


@pytest.mark.parametrize(
    ("samples", "cause", "may_pass"),
    [
        ([gpu(1, "waiting")], causes.DEVICE, False),
        ([gpu(1, "working")], causes.COMPUTING, True),
        ([], causes.DEVICE, True),  # it may be one long kernel
    ],
)
def test_the_one_gpu_that_stands_inside_a_replay_is_named(samples, cause, may_pass):
    finding = in_replays(["passed", "inside", "passed"], *samples)
    assert (answer(finding), finding.may_pass) == ((cause, [1]), may_pass)


def test_gpus_that_all_stand_inside_a_replay_are_not_told_apart():
    finding = in_replays(["inside"] * 3, *(gpu(n, "waiting") for n in range(3)))
    assert answer(finding) == (causes.GRAPH_REPLAY, [])


def test_a_gpu_that_has_just_moved_or_has_finished_is_not_held():
    assert in_replays(["passed", "inside", "passed"], gpu(1, "waiting"), moved_ago=0.1) is None
    assert in_replays(["passed"] * 3) is None


def refined(*messages, ranks=pasted, stalled=True):
    """What the logs make of a finding that names nobody. Ranks 0 and 2 wait."""
    seen = (host(n, "waiting", IN_A_CALL, Basis.STACK, None) for n in (0, 2))
    found = waits(map(ranks, range(3)), *seen, logged=list(messages))
    return answer(logged.refine(Finding(causes.BELOW_PYTHON, "All wait."), found, stalled))


RAISED = Logged("exception", "ValueError: no such key", "r1")


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([RAISED], (causes.EXCEPTION, [1])),
        ([RAISED, Logged("exit", "exit code 1", "r1")], (causes.DIED_OF_EXCEPTION, [1])),
        ([Logged("transport", "the peer did not answer", "r0")], (causes.TRANSPORT, [])),
        ([Logged("no_answer", "the request timed out", "r1")], (causes.ABSENT, [1])),
    ],
)
def test_a_log_names_what_the_waits_do_not(messages, expected):
    assert refined(*messages) == expected


def test_an_exception_blames_nobody_if_it_may_be_an_effect_or_be_over():
    unchanged = (causes.BELOW_PYTHON, [])
    assert refined(Logged("exception", "DistBackendError: NCCL error", "r1")) == unchanged
    assert refined(*(Logged("exception", RAISED.text, f"r{n}") for n in range(3))) == unchanged
    assert refined(RAISED, stalled=False) == unchanged
    assert refined(RAISED, ranks=rank) == unchanged


@pytest.mark.parametrize(
    ("trigger", "op_took", "expected"),
    [("manual", 0.1, (causes.STUCK, [1])), ("manual", 5.0, None), (None, 0.1, None)],
)
def test_whoever_asks_early_gets_a_guess_once_the_wait_is_unusual(trigger, op_took, expected):
    done, op = collective(state="done", ended=NOW - 30 + op_took), collective(seq=2, posted=NOW - 10)
    seen = [*(host(n, "waiting", op, lasted=10.0) for n in (0, 2)), host(1, "parked")]
    found = waits([rank(0, done, op), rank(1, done), rank(2, done, op)], *seen, trigger=trigger)
    finding = suspicion.find(found, [clock(found, stalled_for=10.0)])
    assert answer(finding) == expected and not (finding and finding.alarm)


@pytest.mark.parametrize(("lasted", "is_alarm"), [(30.0, True), (5.0, False)])
def test_flat_token_counts_raise_an_alarm_only_if_every_rank_has_stood_still(lasted, is_alarm):
    seen = [host(n, "waiting", IN_A_CALL, Basis.STACK) for n in (0, 2)]
    found = waits(map(pasted, range(3)), *seen, host(1, "parked", None, Basis.STACK, lasted))
    finding = stall.explain(found, replace(clock(found), coarse=True))
    assert answer(finding) == (causes.STUCK, [1]) and bool(finding.alarm) == is_alarm
