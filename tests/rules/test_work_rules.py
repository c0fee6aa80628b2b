"""The rules that weigh signs of work: how severe a stall is, and whether a start-up hangs."""

from dataclasses import replace

import pytest
from hand_built import NOW, answer, clock, collective, host, rank, waits

from wedgewatch.analyzers.job.clock import Phase
from wedgewatch.analyzers.rules import severity, start_up, work
from wedgewatch.evidence import causes
from wedgewatch.evidence.work import Child, FileLock, Sign, Work

OP = collective(posted=NOW - 90)
PARKED = {}
READS = {"signs": [Sign("data", NOW, 2e6)]}
COMPILES = {"signs": [Sign("cpu", NOW, 1.0, pid=7)], "children": [Child(7, "nvcc")]}
STALE_LOCK = {"lock": FileLock("/cache/lock", NOW - 90)}


def behind(sampled, of_waiters=PARKED):
    """Ranks 0 and 2 have waited 90 s for rank 1, whose signs of work are given."""
    ranks = [rank(0, OP), rank(1), rank(2, OP)]
    for process, signs in zip(ranks, (of_waiters, sampled, of_waiters), strict=True):
        process.work = Work(NOW - 80, NOW, **signs)
    return waits(ranks, *(host(n, "waiting", OP, lasted=90.0) for n in (0, 2)), host(1, "parked"))


def graded(finding):
    return finding and (*answer(finding), "warning" if finding.may_pass else "critical")


def test_only_a_process_that_waits_for_no_peer_works():
    found = behind(READS, of_waiters=READS)
    assert [work.works(found, process) for process in found.job.processes] == [False, True, False]
    assert work.evidence_on(found, found.job.processes[1]) == "Rank 1 works: it reads or writes 2.0 MB/s."


@pytest.mark.parametrize("sign", [Sign("data", NOW - 30, 2e6), Sign("memory", NOW, 2e6)])
def test_an_old_sign_or_growing_memory_is_no_work(sign):
    found = behind({"signs": [sign]})
    assert not work.works(found, found.job.processes[1])


@pytest.mark.parametrize(
    ("sampled", "requests", "cause", "level"),
    [
        (PARKED, True, causes.STUCK, "critical"),
        (PARKED, False, causes.STUCK, "critical"),
        (STALE_LOCK, False, causes.STALE_LOCK, "critical"),
        (COMPILES, True, causes.COMPILING, "warning"),
        (COMPILES, False, causes.COMPILING, "warning"),
        (READS, True, causes.STUCK, "critical"),
        (READS, False, causes.WORKING, "warning"),
    ],
)
def test_a_stall_is_graded_by_what_its_culprit_does(sampled, requests, cause, level):
    found = behind(sampled)
    stalled = replace(clock(found, stalled_for=90.0), requests=requests, max_busy=1800.0)
    assert graded(severity.of_stall(found, stalled)) == (cause, [1], level)


@pytest.mark.parametrize("sampled", [READS, COMPILES])
def test_any_work_turns_critical_after_max_busy(sampled):
    found = behind(sampled)
    stalled = replace(clock(found, stalled_for=90.0), requests=False, max_busy=60.0)
    assert graded(severity.of_stall(found, stalled))[1:] == ([1], "critical")


def test_a_trainer_in_which_all_work_and_nobody_waits_raises_nothing():
    ranks = [rank(n) for n in range(3)]
    for process in ranks:
        process.work = Work(NOW - 80, NOW, **READS)
    found = waits(ranks, *(host(n, "working") for n in range(3)))
    assert severity.of_stall(found, replace(clock(found), requests=False, max_busy=1800.0)) is None


@pytest.mark.parametrize(
    ("sampled", "lasted", "max_busy", "expected"),
    [
        (PARKED, 90.0, 1800.0, (causes.START_UP, [1], "critical")),
        (STALE_LOCK, 90.0, 1800.0, (causes.STALE_LOCK, [1], "critical")),
        (PARKED, 30.0, 1800.0, None),
        (READS, 90.0, 1800.0, None),
        (COMPILES, 90.0, 1800.0, None),
        (READS, 90.0, 80.0, (causes.START_UP, [1], "critical")),
    ],
)
def test_a_start_up_hangs_once_nothing_has_worked_for_long(sampled, lasted, max_busy, expected):
    found = behind(sampled)
    starting = replace(clock(found, pending=0), phase=Phase("loading", True, lasted), max_busy=max_busy)
    assert graded(start_up.find(found, starting)) == expected
