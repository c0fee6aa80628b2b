"""Verdicts from logs. The NCCL and RAS lines are constructed from those tools' message formats."""

import json
import signal

import pytest
from saved import ALL_REDUCE, COMPUTE, answer, judge, nccl_timeout, py_spy, read

import wedgewatch
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.logged import shows_a_stall

WEDGES = ("deadlock", "livelock", "straggler", "dead_rank")


def dump_signal(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E1 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] "
        "Received a dump signal due to a collective timeout from rank 0 and we will try our best. "
        f"Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.This is most likely\n"
    )


@pytest.mark.parametrize(("first", "odd_size", "ahead"), [(3, 2, 0), (1, 0, 3), (0, 3, 1)])
def test_the_odd_size_is_to_blame_and_not_the_first_to_log_nor_the_one_ahead(
    tmp_path, first, odd_size, ahead
):
    lines = {rank: nccl_timeout(rank, 70, "BROADCAST", 64) for rank in (first, 0, 1, 2, 3)}
    lines[odd_size] = nccl_timeout(odd_size, 70, "BROADCAST", 24_000)
    lines[ahead] = nccl_timeout(ahead, 72, "ALLREDUCE", 5_000)
    verdict = judge(tmp_path, "".join(lines.values()))
    assert (verdict.verdict, verdict.culprits) == ("deadlock", [odd_size])
    assert {process.role for process in verdict.processes if process.rank == first} == {"waiter"}


def test_a_timeout_line_that_names_its_group_by_guid_alone_is_read(tmp_path):
    line = (
        "[rank{0}]:[E1229 21:45:23.6 ProcessGroupNCCL.cpp:741] [PG GUID 0(default_pg) Rank {0}] Watchdog caught"
        " collective operation timeout: WorkNCCL(SeqNum=12, OpType=ALLREDUCE, NumelIn={1}, NumelOut={1},"
        " Timeout(ms)=14000) ran for 14024 milliseconds before timing out.\n"
    )
    (tmp_path / "train.log").write_text("".join(map(line.format, range(3), (64, 64, 7))))
    verdict = wedgewatch.triage(tmp_path)
    assert (verdict.cause, verdict.culprits) == ("mismatch", [2])


def test_ranks_that_time_out_in_one_op_blame_nobody(tmp_path):
    verdict = judge(tmp_path, "".join(nccl_timeout(rank, 7) for rank in range(4)))
    assert (verdict.verdict, verdict.culprits) == ("deadlock", [])
    assert verdict.confidence != "proven"


def test_a_rank_that_never_enqueued_the_op_is_the_straggler(tmp_path):
    text = nccl_timeout(0, 7) + nccl_timeout(1, 7) + dump_signal(0, 8, 6) + dump_signal(2, 6, 6)
    assert answer(tmp_path, text) == ("straggler", [2])


def test_a_silent_last_rank_is_found_where_the_log_gives_the_world_size(tmp_path):
    size = "h:1:2 [0] NCCL INFO comm 0x7f rank 0 nranks 3 cudaDev 0 busId 1 - Init COMPLETE\n"
    assert answer(tmp_path, size + nccl_timeout(0, 7) + nccl_timeout(1, 7)) == ("straggler", [2])


def test_a_rank_that_waits_in_another_group_is_not_blamed(tmp_path):
    text = "".join(nccl_timeout(rank, 7) for rank in (0, 1, 2, 3))
    text += "".join(nccl_timeout(4 + n, 90, group="ID 2 PG GUID 5(tp)", local=n) for n in (0, 2, 3))
    assert answer(tmp_path, text) == ("straggler", [5])


def test_sibling_groups_with_one_number_are_kept_apart(tmp_path):
    text = "".join(nccl_timeout(r, 9 + r // 2, numel=8 + r // 2, group="3", local=r % 2) for r in range(4))
    members = [process.recording.groups[0].members for process in Job(read(tmp_path, text)).processes]
    assert members == [(0, 1), (0, 1), (2, 3), (2, 3)]


def test_old_lines_without_sizes_or_a_prefix_are_read(tmp_path):
    line = (
        "[E ProcessGroupNCCL.cpp:828] [Rank {}] Watchdog caught collective operation timeout: "
        "WorkNCCL(SeqNum=5, OpType=ALLREDUCE, Timeout(ms)=1800000) ran for 1800721 milliseconds\n"
    )
    assert answer(tmp_path, "".join(map(line.format, (3, 0, 1)))) == ("straggler", [2])


def test_only_the_last_timeout_of_a_restarted_job_is_judged(tmp_path):
    text = "".join(
        nccl_timeout(rank, seq) for seq, ranks in ((7, (0, 1, 3)), (90, (0, 2, 3))) for rank in ranks
    )
    assert answer(tmp_path, text) == ("straggler", [1])


def test_a_stack_dump_gives_the_line_of_a_rank_that_logged_nothing(tmp_path):
    files = {"log": nccl_timeout(0, 7) + nccl_timeout(2, 7), "rank1.txt": py_spy(11, COMPUTE, state="active")}
    (culprit,) = [process for process in judge(tmp_path, files).processes if process.role == "culprit"]
    assert (culprit.rank, culprit.pid, culprit.site) == (1, 11, "train.py:33")


@pytest.mark.parametrize(("code", "expected"), [(-9, ("dead_rank", [1])), (-6, ("deadlock", []))])
def test_torchrun_names_a_killed_rank_but_not_one_that_its_watchdog_aborted(tmp_path, code, expected):
    text = "".join(nccl_timeout(rank, 7) for rank in ((0, 2) if code == -9 else (0, 1, 2)))
    text += (
        "Root Cause (first observed failure):\n[0]:\n  host      : gpu7\n  rank      : 1 (local_rank: 1)\n"
    )
    assert answer(tmp_path, f"{text}  exitcode  : {code} (pid: 4711)\n") == expected


DEATHS = {
    "vllm": "Worker proc VllmWorker-1 died unexpectedly (exit code: {}), shutting down executor.\n",
    "sglang": "Subprocess scheduler_1 (pid=4711) crashed with exit code {}. Triggering SIGQUIT for cleanup...\n",
}


@pytest.mark.parametrize("code", [-9, -4])
@pytest.mark.parametrize("engine", DEATHS)
def test_an_engine_names_a_killed_worker(tmp_path, engine, code):
    verdict = judge(tmp_path, DEATHS[engine].format(code))
    assert verdict.verdict == "dead_rank" and signal.Signals(-code).name in verdict.summary


@pytest.mark.parametrize("code", [-6, -15, 0, 1])
@pytest.mark.parametrize("engine", DEATHS)
def test_a_worker_that_ended_after_its_own_timeout_is_a_waiter(tmp_path, engine, code):
    text = "".join(nccl_timeout(rank, 7) for rank in (0, 1, 3)) + DEATHS[engine].format(code)
    assert answer(tmp_path, text) == ("straggler", [2])


@pytest.mark.parametrize(
    ("line", "culprits"),
    [
        ("Worker proc VllmWorker-1 died unexpectedly, shutting down executor.", [1]),
        ("Worker proc VllmWorker-1 died unexpectedly (exit code: None), shutting down executor.", [1]),
        ("RayWorkerProc rank=[3] died unexpectedly, shutting down executor.", [3]),
    ],
)
def test_a_death_with_no_exit_code_counts_unless_a_timeout_explains_it(tmp_path, line, culprits):
    assert answer(tmp_path, line) == ("dead_rank", culprits)
    assert answer(tmp_path, "".join(nccl_timeout(rank, 7) for rank in (0, 1, 3)) + line) == ("straggler", [2])


@pytest.mark.parametrize(
    "error", ["Exception: no batch", "StopIteration", "zmq.error.Again: try again", "KeyError: 3"]
)
def test_a_traceback_ends_at_any_kind_of_exception(tmp_path, error):
    lines = [
        "Traceback (most recent call last):",
        '  File "a.py", line 3, in step',
        "    queue.Item",
        "INFO: a log",
    ]
    evidence = read(tmp_path, "".join(f"[rank1]: {line}\n" for line in (*lines, error)))
    assert (evidence.processes[0].dumps[0].error, evidence.missing) == (error, [])


def test_a_monitored_barrier_names_the_ranks_that_did_not_come(tmp_path):
    text = "[rank0]: RuntimeError: [Rank 0]: Ranks 2, 3 failed to pass monitoredBarrier in 5000 ms\n"
    assert answer(tmp_path, text) == ("straggler", [2, 3])


def test_a_stall_from_which_the_engine_went_on_does_not_count(tmp_path):
    stall = (
        "[2026-01-02 03:04:05 TP0] Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=True)\n"
    )
    progress = "[2026-01-02 03:09:05 TP0] Decode batch, #running-req: 1, #token: 22\n"
    assert shows_a_stall(read(tmp_path, progress + stall))
    assert not shows_a_stall(read(tmp_path, stall + progress))


def test_a_stopped_process_outside_the_job_is_not_blamed(tmp_path):
    ps = "  PID TTY      STAT   TIME COMMAND\n   10 pts/0    Sl     0:01 python train.py\n"
    ps += "   11 pts/0    {}     0:01 python train.py\n   12 pts/1    T      0:00 vim notes\n"
    dumps = {"rank0": py_spy(10, ALL_REDUCE), "rank1": py_spy(11, ALL_REDUCE)}
    assert answer(tmp_path, {**dumps, "ps": ps.format("Sl")})[0] not in WEDGES
    assert answer(tmp_path, {**dumps, "ps": ps.format("Tl")}) == ("straggler", [1])


def ras_text(details):
    return (
        "Job summary\n===========\n\n  Nodes  Processes         GPUs  Processes     GPUs\n"
        "(total)   per node  per process    (total)  (total)\n"
        "      1          4            1          4        4\n\n"
        "Communicators... (0.00s)\n=============\n\n"
        "Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors\n"
        f"    0         1         1         4         4         4   RUNNING  MISMATCH\n\n{details}\n"
    )


def ras_mismatch(most, outlier):
    return ras_text(
        "#0-0 (27a079b828ff1a75) MISMATCH\n  Communicator ranks have different AllReduce operation counts\n"
        f"  3 ranks have launched up to operation {most}\n"
        f"  Rank 2 has launched up to operation {outlier} -- GPU 2 managed by process 72 on node 10.0.0.1\n"
    )


def ras_json(counts, second):
    ranks = [
        {"rank": rank, "host": "10.0.0.1", "pid": 70 + rank, "collective_counts": {"AllReduce": count}}
        for rank, count in enumerate(counts)
    ]
    communicator = {"hash": "0xae", "size": len(ranks), "ranks": ranks, "missing_ranks": []}
    report = {
        "nccl_version": "2.29.1",
        "timestamp": f"2026-01-02 03:04:{second}",
        "communicators": [communicator],
    }
    return json.dumps(report, indent=2) + "\n"


@pytest.mark.parametrize(
    ("text", "culprits"),
    [
        (ras_mismatch(50, 49) * 2, [2]),
        (ras_mismatch(50, 51) * 2, [0, 1, 3]),
        (ras_json([9, 8, 9], 10) + ras_json([9, 8, 9], 40), [1]),
    ],
    ids=["behind", "ahead", "json"],
)
def test_frozen_ras_counts_blame_the_ranks_behind(tmp_path, text, culprits):
    assert answer(tmp_path, text) == ("straggler", culprits)


@pytest.mark.parametrize(
    "text",
    [ras_mismatch(50, 49), ras_mismatch(50, 49) + ras_mismatch(90, 89), ras_json([9, 8, 9], 10) * 2],
    ids=["one report", "moving", "one report twice"],
)
def test_ras_counts_that_are_not_known_to_be_frozen_are_no_wedge(tmp_path, text):
    assert answer(tmp_path, text) == ("inconclusive", [])


@pytest.mark.parametrize(("section", "expected"), [("INCOMPLETE", "straggler"), ("DEAD", "dead_rank")])
def test_a_process_that_ras_cannot_reach_is_the_culprit(tmp_path, section, expected):
    details = f"{section}\n  1 job process\n  Process 73 on node 10.0.0.1 managing GPU 3\n\n"
    details += (
        "#0-0 (cf264af53edbe986) INCOMPLETE\n  Missing communicator data from 1 rank\n  The missing rank: 3\n"
    )
    assert answer(tmp_path, ras_text(details)) == (expected, [3])


@pytest.mark.parametrize("ranks", [[0], [5], [0, 6]])
def test_a_few_pasted_lines_do_not_put_the_blame_on_all_the_other_ranks(tmp_path, ranks):
    assert answer(tmp_path, "".join(nccl_timeout(rank, 7) for rank in ranks)) == ("inconclusive", [])


def test_the_sizes_of_an_all_gather_show_a_silent_last_rank(tmp_path):
    text = "".join(nccl_timeout(rank, 7, "_ALLGATHER_BASE", 10) for rank in range(3))
    assert answer(tmp_path, text.replace("NumelOut=10", "NumelOut=40")) == ("straggler", [3])


def test_ps_aux_is_read_without_its_header(tmp_path):
    row = "app  {}  2.3  0.1 185494444 940548 pts/4 {} 11:49   0:20 VLLM::Worker_TP{}\n"
    assert answer(tmp_path, row.format(10, "Sl+", 0) + row.format(11, "Tl+", 1)) == ("straggler", [1])


def test_an_old_sglang_dump_takes_its_rank_from_the_line_above(tmp_path):
    text = "[2026-01-02 03:04:05 TP3] Pyspy dump for PID 7:\n" + py_spy(7, COMPUTE, "sglang::scheduler_None")
    assert [process.rank for process in read(tmp_path, text).processes] == [3]


def test_a_log_line_that_mentions_a_rank_is_no_heading(tmp_path):
    (process,) = read(tmp_path, "rank 3 loaded its weights\n" + py_spy(7, COMPUTE)).processes
    assert process.rank is None


def test_a_rank_that_times_out_alone_in_another_group_is_a_waiter(tmp_path):
    text = "".join(nccl_timeout(rank, 7) for rank in (0, 1, 4, 5))
    text += nccl_timeout(2, 40, group="ID 2 PG GUID 5(tp)", local=0)
    assert answer(tmp_path, text) == ("straggler", [3])


def test_a_group_has_the_size_of_its_siblings(tmp_path):
    groups = [f"ID 2 PG GUID {5 + rank // 4}(tp)" for rank in range(7)]
    text = "".join(nccl_timeout(rank, 7, group=group, local=rank % 4) for rank, group in enumerate(groups))
    assert answer(tmp_path, text) == ("straggler", [7])


def test_a_mismatch_stands_even_if_a_rank_logged_nothing(tmp_path):
    text = "".join(nccl_timeout(rank, 7, "ALLGATHER", 32 if rank == 3 else 64) for rank in (0, 2, 3))
    assert answer(tmp_path, text) == ("deadlock", [3])


def test_sends_and_receives_that_time_out_lead_to_the_silent_rank(tmp_path):
    assert answer(tmp_path, "".join(nccl_timeout(rank, 7, "COALESCED") for rank in (0, 1, 3))) == (
        "straggler",
        [2],
    )


def test_ray_workers_without_a_rank_prefix_take_their_rank_in_the_group(tmp_path):
    text = "".join(nccl_timeout(r, 7).replace(f"[rank{r}]:", f"(Worker pid={50 + r}) ") for r in (0, 1, 3))
    assert answer(tmp_path, text) == ("straggler", [2])
