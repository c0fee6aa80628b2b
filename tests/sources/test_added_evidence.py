"""Constructed files that show a wait in part. Together they must not name a rank that only waits."""

import pytest
from log_lines import IN_A_BARRIER, IN_OWN_CODE, traceback
from saved import ALL_REDUCE, BARRIER, RECV, SYNC, answer, judge, nccl_timeout, py_spy
from test_log_verdicts import dump_signal
from test_stack_verdicts import UNDECIDED, job

ON_A_LINE = ["step (train.py:44)"]
IN_ITEM = ["cudaStreamSynchronize (libcudart.so.12)", "at::native::item (libtorch_cpu.so)", *ON_A_LINE]
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:561] Connection closed by peer [127.0.0.1]:29826."
FAILED_BARRIER = traceback(IN_A_BARRIER, LOST_PEER)


@pytest.mark.parametrize(
    ("stacks", "culprits"),
    [
        ([SYNC, RECV], [0, 1]),
        ([SYNC, RECV, BARRIER], []),
        ([RECV, RECV, BARRIER], []),
        ([ALL_REDUCE, ALL_REDUCE, BARRIER, BARRIER], []),
        ([RECV, RECV, BARRIER, BARRIER, BARRIER], [0, 1]),
        ([SYNC, RECV, BARRIER, BARRIER, BARRIER], []),
    ],
)
def test_of_ranks_that_all_wait_only_those_that_stand_out_are_named(tmp_path, stacks, culprits):
    assert answer(tmp_path, job(*stacks, times=3)) == ("deadlock", culprits)


@pytest.mark.parametrize(
    ("later", "expected"), [(ON_A_LINE, ("deadlock", [])), (["step (train.py:45)"], ("straggler", [0]))]
)
def test_a_native_dump_holds_for_later_plain_ones_at_the_same_line(tmp_path, later, expected):
    files = job(later, RECV, BARRIER, times=3)
    files["rank0.txt"] = py_spy(10, IN_ITEM) + files["rank0.txt"]
    assert answer(tmp_path, files) == expected


@pytest.mark.parametrize(("size", "expected"), [(2, ("straggler", [1])), (3, UNDECIDED)])
@pytest.mark.parametrize("op", ["RECV", "SEND"])
@pytest.mark.parametrize("tracebacks", [0, 2])
def test_a_transfer_that_timed_out_names_its_peer_only_if_one_rank_can_be_it(
    tmp_path, size, expected, op, tracebacks
):
    log = nccl_timeout(0, 5, op) + "".join(dump_signal(rank, 4, 4) for rank in range(1, size))
    assert answer(tmp_path, log + FAILED_BARRIER * tracebacks) == expected


@pytest.mark.parametrize("errors", [LOST_PEER, ""])
def test_tracebacks_that_name_no_rank_add_no_ranks_to_a_whole_job(tmp_path, errors):
    log = nccl_timeout(0, 7) + traceback(IN_A_BARRIER, errors) + FAILED_BARRIER
    verdict = judge(tmp_path, job(ALL_REDUCE, ALL_REDUCE, ALL_REDUCE, BARRIER, times=3) | {"job.log": log})
    assert (verdict.verdict, verdict.culprit_ids) == ("deadlock", ["13"])
    assert "job.log" not in verdict.summary


def test_an_exception_of_its_own_still_counts_without_a_rank(tmp_path):
    log = nccl_timeout(0, 7) + nccl_timeout(1, 7) + traceback(IN_OWN_CODE, "KeyError: 'row'")
    verdict = judge(tmp_path, log)
    assert "KeyError" in " ".join([verdict.summary, *verdict.evidence])
