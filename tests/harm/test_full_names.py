"""A rank that has made up so many names that its table is full is judged as one that has not."""

import textwrap

import pytest
from harm_jobs import alarms, blames_rank_1, ends_well, server, serves, stall
from harness import FILL_NAMES


def full(program):
    return textwrap.dedent(FILL_NAMES) + textwrap.dedent(program)


def test_a_healthy_job_gets_no_alarm_and_no_warning_and_its_straggler_is_named(launch):
    job = launch(server(FILL_NAMES), 3)
    serves(job)
    verdict = job.look()
    assert (verdict.verdict, verdict.warnings, alarms(job)) == ("healthy", [], [])
    assert not any(recording.switched_off for recording in job.recordings().values())
    stall(job)
    assert blames_rank_1(job.poll(job.specimens, "the specimen")[0])
    (job.folder / "flag-stall").unlink()
    ends_well(job)


WEDGES = {
    "behind a late rank": ("forever() if rank == 2 else dist.all_reduce(torch.ones(3))", "straggler", [2]),
    "another op": (
        "dist.broadcast(torch.ones(3), 0) if rank == 2 else dist.all_reduce(torch.ones(3))",
        "deadlock",
        [2],
    ),
    "a wait of its own": (
        """
        if rank == 1:
            with ww.waiting("a queue", on=2): forever()
        forever() if rank == 2 else dist.recv(torch.ones(1), 1)
        """,
        "straggler",
        [2],
    ),
    "a bounded wait": (
        """
        if rank == 1:
            ww.bounded_wait(dist.irecv(torch.ones(1), 2), "tokens", stall_after=600)
        forever() if rank == 2 else dist.recv(torch.ones(1), 1)
        """,
        "straggler",
        [2],
    ),
}


@pytest.mark.parametrize(("program", "kind", "culprits"), WEDGES.values(), ids=WEDGES)
def test_the_rank_with_a_full_table_is_not_blamed(launch, program, kind, culprits):
    job = launch(full("dist.barrier(); ww.set_pending(1)\n") + textwrap.dedent(program), 3)
    verdict = job.alarm()
    assert (verdict.verdict, verdict.culprits) == (kind, culprits), verdict.summary


def test_replicas_and_scopes_stay_apart_and_what_finds_no_room_is_said_to_be_off(launch):
    before = "ww.agree('batch', 0, step=0)\n"
    program = """
        ww.agree("batch", rank, step=1, group=[rank, 7])
        ww.agree("batch", 5, step=1)
        ww.set_pending(0, "left"); ww.progress(1, "right")
        flag(f"agreed {rank}"); await_flag("go")
        ww.agree("first", 1); ww.agree("second", 2)
        for turn in range(1000):
            with ww.waiting("a worker", on=f"worker {turn}", timeout=1): pass
        flag(rank); forever()
    """
    job = launch(before + full(program), stall_after=600)
    job.await_flag("agreed 0", "agreed 1")
    first, second = (job.recordings()[rank] for rank in (0, 1))
    assert [(each.step, each.members) for each in second.agreements] == [(0, ()), (1, (1, 7)), (1, ())]
    assert [feed.replica for feed in second.feeds] == [feed.replica for feed in first.feeds]
    assert not second.switched_off
    job.flag("go")
    job.await_flag(0, 1)
    assert list(job.recordings()[1].switched_off) == ["comparing new values", "noting new peers of waits"]
    assert not any("differ" in warning for warning in job.look().warnings)
