import pytest
from hand_built import answer, collective, gpu, host, pasted, rank, receive, waits

from wedgewatch.analyzers.observe.observation import Basis
from wedgewatch.analyzers.report.confidence import confidence
from wedgewatch.analyzers.rules import all_waiting, cycles, devices, mismatch
from wedgewatch.analyzers.waits.blocked import Certainty
from wedgewatch.evidence import causes
from wedgewatch.evidence.history import Op, Thresholds

SYNC = Op("item()", "sync", state="open")


def receiving_from_each_other(**how):
    seen = [host(n, "waiting", receive(1 - n), **how) for n in (0, 1)]
    return waits([rank(0), rank(1), rank(2)], *seen, host(2, "waiting", receive(0)))


def test_a_cycle_of_stamps_is_proven_and_leaves_out_who_waits_behind_it():
    found = receiving_from_each_other()
    finding = cycles.find(found, stalled=False)
    assert answer(finding) == (causes.CYCLE, [0, 1]) and confidence(finding, found, False) == "proven"


@pytest.mark.parametrize("how", [{"basis": Basis.LOG_LINE}, {"basis": Basis.STACK}, {"may_end_unmet": True}])
def test_a_less_certain_cycle_needs_a_stall_and_is_only_likely(how):
    found = receiving_from_each_other(**how)
    assert cycles.find(found, stalled=False) is None
    finding = cycles.find(found, stalled=True)
    assert answer(finding) == (causes.CYCLE, [0, 1]) and confidence(finding, found, True) == "likely"


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize(
    ("certainty", "advice"), [(Certainty.LASTING, "If the job still"), (Certainty.SURE, "Restart the job")]
)
def test_a_cycle_that_is_only_a_warning_does_not_call_for_a_restart_at_once(trains, certainty, advice):
    ops = [collective(), collective(), receive(None)]
    ranks = [rank(n, op, thresholds=Thresholds(always_busy=trains)) for n, op in enumerate(ops)]
    found = waits(ranks, *(host(n, "waiting", op) for n, op in enumerate(ops)))
    found.of[found.job.processes[2]][0].certainty = certainty
    finding = cycles.find(found, stalled=False)
    assert (answer(finding), finding.may_pass) == ((causes.CYCLE, [2]), certainty == Certainty.LASTING)
    assert finding.advice[0].startswith(advice)


def test_waits_that_have_just_begun_are_no_cycle():
    assert cycles.find(receiving_from_each_other(lasted=0.1), stalled=False) is None


def test_a_chain_is_no_cycle():
    found = waits([rank(0), rank(1), rank(2)], host(0, "waiting", receive(1)), host(1, "waiting", receive(2)))
    assert cycles.find(found, stalled=True) is None


def inside(*ops):
    ranks = [rank(n, *filter(None, [op])) for n, op in enumerate(ops)]
    return waits(ranks, *(host(n, "waiting", op) for n, op in enumerate(ops) if op))


@pytest.mark.parametrize("odd", [{"name": "broadcast"}, {"nbytes": 4}, {"dtype": "int32"}])
def test_the_minority_of_a_mismatch_is_named(odd):
    usual = {"nbytes": 8, "dtype": "float32"}
    found = inside(collective(**usual), collective(**usual | odd), collective(**usual))
    assert answer(mismatch.find(found, stalled=False)) == (causes.MISMATCH, [1])


def test_ranks_in_one_op_do_not_mismatch_and_nor_do_sizes_that_may_differ():
    assert mismatch.find(inside(collective(), collective(), collective()), stalled=True) is None
    uneven = [collective("all_to_all", nbytes=size, uneven=True) for size in (1, 2, 3)]
    assert mismatch.find(inside(*uneven), stalled=True) is None


def test_a_mismatch_is_not_judged_before_the_last_rank_has_come():
    assert mismatch.find(inside(collective(), collective("barrier"), None), stalled=False) is None


def in_a_sync(*gpus):
    ranks = [rank(n, collective(state="enqueued"), backend="nccl", completed=0) for n in range(3)]
    found = waits(ranks, *(host(n, "waiting", SYNC) for n in range(3)), *gpus)
    return devices.describe(
        found, [blocked for blocked in found.blocked.values() if blocked.actor.queue is None]
    )


@pytest.mark.parametrize(
    ("middle", "expected", "may_pass"),
    [
        (gpu(1, "waiting"), (causes.HOST_SYNC, []), False),
        (gpu(1, "working"), (causes.COMPUTING, [1]), True),
        (gpu(1, "idle"), (causes.DEVICE, [1]), False),
        (gpu(1, "unknown", error="Xid 79"), (causes.DEVICE, [1]), False),
    ],
)
def test_where_every_op_is_enqueued_the_gpus_decide(middle, expected, may_pass):
    finding = in_a_sync(gpu(0, "waiting"), middle, gpu(2, "waiting"))
    assert (answer(finding), finding.may_pass) == (expected, may_pass)


def test_without_gpu_samples_it_may_be_one_long_kernel():
    assert in_a_sync().may_pass


def at_places(*lines, **how):
    call = Op("all_reduce", "waiting", state="open")
    seen = [host(n, "waiting", call, Basis.STACK, None, **how) for n in range(len(lines))]
    return waits([pasted(n, len(lines), line) for n, line in enumerate(lines)], *seen)


def test_of_ranks_that_all_wait_for_nobody_known_the_one_elsewhere_is_named():
    assert answer(all_waiting.find(at_places(5, 9, 5), stalled=True)) == (causes.MISMATCH, [1])
    assert answer(all_waiting.find(at_places(5, 5, 5), stalled=True)) == (causes.BELOW_PYTHON, [])


def test_among_three_places_nobody_is_named_since_some_only_wait_behind_others():
    assert answer(all_waiting.find(at_places(*[5] * 6, 9, 7), stalled=True)) == (causes.CYCLE, [])


def test_a_rank_in_a_sync_may_only_be_behind_the_op_that_the_others_wait_in():
    calls = [SYNC, *[Op("barrier", "waiting", state="open")] * 3]
    seen = [host(n, "waiting", call, Basis.STACK, None) for n, call in enumerate(calls)]
    found = waits([pasted(n, 4, 5 if n else 9) for n in range(4)], *seen)
    assert answer(all_waiting.find(found, stalled=True)) == (causes.CYCLE, [])


def test_ranks_that_all_wait_may_be_well():
    assert all_waiting.find(at_places(5, 9, 5), stalled=False) is None
    assert all_waiting.find(at_places(5, 9, 5, moved=True), stalled=True) is None


@pytest.mark.parametrize("odd", range(5))
def test_the_summary_of_a_long_cycle_shows_the_rank_that_is_at_another_line(odd):
    seen = [host(n, "waiting", receive((n + 1) % 5), site=f"a.py:{7 if n == odd else 3}") for n in range(5)]
    finding = cycles.find(waits([rank(n, world=5) for n in range(5)], *seen), stalled=False)
    assert f"each other: rank {odd} is in recv from rank {(odd + 1) % 5} at a.py:7; " in finding.summary
