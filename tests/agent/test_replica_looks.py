"""Which replica a wedge belongs to, on constructed evidence."""

import pytest
from constructed import Builder
from msgspec.structs import replace

from wedgewatch.evidence.history import Feed
from wedgewatch.evidence.process import Status
from wedgewatch.watchdog.judge import Look


def replicas(job, stalled):
    """Ranks 0 and 1 are replica a, 2 and 3 are b, and 4 and 5 are c."""
    evidence = job.finish()
    for process in evidence.processes:
        name, now = "abc"[process.rank // 2], process.recording.seen_at
        feed = Feed(
            name, 1, now - 99, now - 99, progress=5, progress_at=now - (99 if name in stalled else 0.1)
        )
        process.replica, process.recording = name, replace(process.recording, feeds=[feed])
    return {
        name: look and (look.verdict.verdict, look.verdict.culprits)
        if not look or look.verdict.alarm
        else "well"
        for name, look in Look(evidence).by_replica().items()
    }


def wedged(*waits):
    job = Builder(6)
    job.collective()
    for rank, peer in waits:
        job.transfer(rank, "recv", peer, blocks=True)
    return job


@pytest.mark.parametrize(
    ("waits", "stalled", "expected"),
    [
        ([(0, 1)], "a", {"a": ("straggler", [1]), "b": "well", "c": "well"}),
        ([(0, 1), (2, 3)], "ab", {"a": ("straggler", [1]), "b": ("straggler", [3]), "c": "well"}),
        ([(0, 1), (1, 0), (2, 3)], "ab", {"a": ("deadlock", [0, 1]), "b": ("straggler", [3]), "c": "well"}),
        ([(0, 1), (2, 1), (3, 2)], "ab", {"a": ("straggler", [1]), "b": None, "c": "well"}),
        ([(0, 2), (2, 0), (1, 0), (3, 2)], "ab", {"a": ("deadlock", [0, 2]), "b": None, "c": "well"}),
    ],
    ids=["one", "two", "a cycle hides no stall", "one holds another up", "a cycle through two"],
)
def test_each_wedge_is_one_replicas_alarm(waits, stalled, expected):
    assert replicas(wedged(*waits), stalled) == {"": None, **expected}


def test_replicas_that_a_launcher_ends_after_a_death_raise_no_alarms_of_their_own():
    job = wedged()
    job.collective([0, 1, 2, 3, 5], blocks=True)
    job.recording(3).ops[-1].state, job.recording(3).ops[-1].ended = "failed", job.now
    job.recording(3).waits.clear()
    for rank, process in enumerate(job.evidence.processes):
        process.status = Status("gone", exit_signal="SIGKILL" if rank == 4 else "SIGTERM")
    assert replicas(job, "abc") == {"": None, "a": None, "b": None, "c": ("dead_rank", [4])}


def test_a_mismatch_on_the_gpus_of_several_replicas_is_one_alarm():
    job = Builder(6, "nccl")
    job.collective()
    job.collective([0, 1, 2, 3, 5])
    job.collective([4], name="all_gather")
    job.call(job.ranks, "cuda.synchronize", "sync", "serve.py:9")
    assert replicas(job, "abc") == {"": None, "a": None, "b": None, "c": ("deadlock", [4])}


@pytest.mark.parametrize("had_begun_to_wait", [True, False])
def test_a_rank_that_another_replicas_mismatch_aborts_is_not_blamed(had_begun_to_wait):
    job = wedged()
    job.collective([0, 1, 2, 3, 5], blocks=True)
    job.collective([4], nbytes=8, blocks=True)
    job.evidence.processes[0].status = Status("gone", exit_signal="SIGABRT")
    if not had_begun_to_wait:
        job.recording(0).waits.clear()
        job.recording(1).waits.clear()
    assert replicas(job, "abc") == {"": None, "a": None, "b": None, "c": ("deadlock", [4])}


def test_a_mismatch_is_found_in_the_moment_at_which_it_aborts_a_rank_that_has_yet_to_wait():
    job = Builder(3)
    job.collective([0, 2], blocks=True)
    job.collective([1], nbytes=8, blocks=True)
    job.recording(1).waits.clear()
    job.evidence.processes[1].status = Status("gone", exit_signal="SIGABRT")
    verdict = Look(job.finish(after=0.1)).verdict
    assert (verdict.cause, verdict.confidence, verdict.culprits) == ("mismatch", "proven", [1])
