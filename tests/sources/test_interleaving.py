"""The order in which different ranks' lines reach a log changes nothing. All lines are constructed."""

import random

import pytest
from log_lines import (
    IB_ERROR,
    IN_A_BARRIER,
    IN_OWN_CODE,
    PROGRESS,
    desync,
    prefixed,
    store_wait,
    timeouts,
    traceback,
    unique_id,
)
from saved import answer, judge, nccl_timeout, read
from test_log_verdicts import dump_signal
from test_partial_logs import ended_by_torchrun

from wedgewatch.analyzers.job.logged import shows_a_stall

DIED = "Worker proc VllmWorker-{} died unexpectedly, shutting down executor.\n"
LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.1]:4411"
STALL = "[2026-05-06 07:20:00 DP0 TP0] Watchdog timeout (self.watchdog_timeout=300)\n"


def labelled(*texts):
    """As `srun --label` marks each task's lines."""
    return [prefixed(f"{task}: ", text) for task, text in enumerate(texts)]


def raised(rank, frames, error):
    return prefixed(f"[rank{rank}]: ", traceback(frames, error))


def in_tp(rank, when="918 19:29", seq=7):
    return timeouts([rank], seq, when, group=f"ID 2 PG GUID {5 + rank // 4}(tp)", local=rank % 4)


def report_of(rank, started, late):
    return f"[rank{rank}]:[E918 19:29:25.1 ProcessGroupNCCL.cpp:700] \n{desync(rank % 4, started, late)}"


def called_at(rank, line):
    return (
        f"{nccl_timeout(rank, 7)}[rank{rank}]:[E918 19:29:25.1 ProcessGroupNCCL.cpp:700] Stack trace of the"
        f" failed collective: \n#0 all_reduce from /x/torch/c10d.py:9\n#1 step from /app/train.py:{line}\n"
    )


def replica(number, text):
    return text.replace(" TP0]", f" DP{number} TP0]")


# What each writer logs, and the answer.
LOGS = {
    "a silent rank": ([timeouts([rank]) for rank in (0, 1, 3)], ("straggler", [2])),
    "an odd size": ([timeouts([rank], numel=9 + (rank == 2)) for rank in range(4)], ("deadlock", [2])),
    "a dump signal": ([timeouts([0]), timeouts([1]), dump_signal(2, 6, 6)], ("straggler", [2])),
    "minutes apart": ([in_tp(rank, f"918 19:{2 * rank + 10}") for rank in (4, 5, 7)], ("straggler", [6])),
    "time zones": (
        [timeouts([rank], when=f"918 {hour}:00") for rank, hour in ((0, 10), (1, 10), (3, 18))],
        ("straggler", [2]),
    ),
    "an exception": (
        [raised(2, IN_OWN_CODE, "KeyError: 3"), *(timeouts([rank]) for rank in (0, 1, 3))],
        ("straggler", [2]),
    ),
    "a lost peer": ([raised(rank, IN_A_BARRIER, LOST) for rank in (0, 1, 3)], ("dead_rank", [2])),
    "the unique id": ([raised(4 + n, IN_A_BARRIER, unique_id(n)) for n in (1, 2, 3)], ("straggler", [4])),
    "a waiter's death": ([DIED.format(1), *(timeouts([rank]) for rank in (0, 1, 3))], ("straggler", [2])),
    "an earlier death": (
        [f"ERROR 09-18 19:19:00 [executor.py:9] {DIED.format(1)}", timeouts([0])],
        ("dead_rank", [1]),
    ),
    "a later death": (
        [f"ERROR 09-18 19:30:00 [executor.py:9] {DIED.format(1)}", timeouts([0])],
        ("inconclusive", []),
    ),
    "the launcher's count": (
        [ended_by_torchrun(4), *(timeouts([rank]) for rank in range(3))],
        ("straggler", [3]),
    ),
    "two groups' reports": (
        labelled(in_tp(0) + report_of(0, [0, 1, 2], [3]), in_tp(4) + report_of(4, [0, 2, 3], [1]), in_tp(6)),
        ("straggler", [3, 5]),
    ),
}


def interleavings(texts, count=12):
    """Logs with each writer's lines in order: whole and forwards, whole and backwards, and then mixed."""
    yield from ("".join(texts), "".join(reversed(texts)))
    for seed in range(count):
        lines = [iter(text.splitlines(keepends=True)) for text in texts]
        turns = [own for own, text in zip(lines, texts, strict=True) for _ in text.splitlines()]
        random.Random(seed).shuffle(turns)
        yield "".join(map(next, turns))


@pytest.mark.parametrize("name", LOGS)
def test_the_kind_and_the_culprits_stay(tmp_path, name):
    texts, right = LOGS[name]
    for log in interleavings(texts):
        assert answer(tmp_path, log) == right, log


def test_a_death_is_explained_by_a_timeout_in_another_file(tmp_path):
    assert answer(tmp_path, {"engine": DIED.format(1), "ranks": timeouts((0, 1, 3))}) == ("straggler", [2])


def test_a_killed_worker_is_the_rank_of_that_number_in_lines_without_a_prefix(tmp_path):
    old = "[E x.cpp:1] [Rank {}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE, Timeout(ms)=9000)\n"
    killed = DIED.format(1).replace(",", " (exit code: -9),")
    assert answer(tmp_path, "".join(map(old.format, range(3))) + killed) == ("dead_rank", [1])


def test_a_desync_report_belongs_to_the_rank_whose_line_heads_it(tmp_path):
    first, second = report_of(0, [0, 1, 2], [3]), report_of(4, [0, 2, 3], [1])
    assert answer(tmp_path, in_tp(0) + in_tp(4) + in_tp(6) + first + second) == ("straggler", [3, 5])


def test_a_desync_report_that_several_groups_could_have_made_blames_nobody(tmp_path):
    log = in_tp(0) + in_tp(4) + in_tp(5) + in_tp(1) + desync(0, [0, 1, 2], [3])
    assert not any(op.peers for op in read(tmp_path, log).logged_ops)


def test_each_rank_keeps_the_line_of_its_own_op(tmp_path):
    for log in interleavings(labelled(called_at(0, 10), called_at(1, 11))):
        sites = {op.local: op.site for op in read(tmp_path, log).logged_ops}
        assert sites == {0: "/app/train.py:10", 1: "/app/train.py:11"}, log


def test_a_flushed_request_counts_for_its_rank_and_the_real_error_is_quoted(tmp_path):
    flushed = IB_ERROR.replace("status=12", "status=5").replace(":410:", ":411:")
    for log in interleavings([f"[rank0]: {IB_ERROR}", f"[rank1]: {flushed}"], count=0):
        summary = judge(tmp_path, log).summary
        assert "Ranks 0-1" in summary and "status 12" in summary


def test_a_rank_that_passes_a_barrier_ends_only_its_own_wait(tmp_path):
    passed = "Rank 0: Completed store-based barrier for key:0 with 4 nodes.\n"
    for log in interleavings([store_wait(0) + passed, store_wait(3)], count=4):
        assert "as rank 3 did" in judge(tmp_path, log).next_steps[0]


@pytest.mark.parametrize(("serving", "stands"), [(1, True), (0, False)], ids=["another", "its own"])
def test_only_its_own_replicas_progress_ends_a_stall_or_outlives_an_exception(tmp_path, serving, stands):
    error = prefixed("(Worker_DP0_TP0 pid=61) ", traceback(IN_OWN_CODE, "KeyError: 3"))
    evidence = read(tmp_path, error + STALL + replica(serving, PROGRESS) * 5)
    assert shows_a_stall(evidence) == stands
    assert any(entry.kind == "exception" for entry in evidence.logged) == stands
