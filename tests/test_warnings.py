"""What is wrong in a job that still makes progress: shifts, late ranks and values that differ."""

import pytest
from harness import mentions

LOOP = """
    ww.set_pending(1)
    for step in range(10**9):
        BODY
        ww.progress(); time.sleep(0.01)
        step == 60 and flag(rank)
"""


def running(launch, body, ranks=3, **options):
    job = launch(LOOP.replace("BODY", body.strip()), ranks, stall_after=600, **options)
    job.await_flag(*range(ranks))
    return job


@pytest.mark.parametrize("second", ["", "dist.broadcast(t, 0)"])
def test_one_extra_broadcast_shifts_every_later_pairing(launch, second):
    job = running(
        launch,
        f"""
        if rank == 2 and step == 20: dist.broadcast(t, 0)  # extra
        dist.broadcast(t, 0)
        {second}
        """,
    )
    verdict = job.look()
    assert (verdict.verdict, verdict.severity, verdict.alarm) == ("healthy", "warning", False)
    first = f"#{41 if second else 21} "
    assert mentions(verdict.warnings, "Rank 2 is 1 op ahead", first, job.site("extra"))


def test_lines_and_sizes_that_differ_legally_are_no_warning(launch):
    job = running(
        launch,
        """
        if rank == 0 and step % 7: dist.broadcast(t, 0)
        elif rank == 0: dist.broadcast(t, 0)
        else: dist.broadcast(t, 0)
        dist.all_to_all_single(torch.ones(6), torch.ones(3 * rank + 3), [1, 2, 3], [rank + 1] * 3)
        """,
    )
    verdict = job.look()
    assert (verdict.verdict, verdict.warnings, verdict.severity) == ("healthy", [], "ok")


def test_a_divergence_older_than_the_ring_shows_in_the_digests(launch):
    body = "dist.broadcast(t.int() if (rank, step) == (1, 0) else t, 0); [dist.barrier() for _ in range(9)]"
    verdict = running(launch, body, history=64).look()
    assert verdict.verdict == "healthy" and mentions(
        verdict.warnings, "digests", "rank 1", "before the history"
    )


def test_a_rank_that_is_steadily_late_is_a_warning_with_its_cost(launch):
    verdict = running(launch, "time.sleep(0.06 * (rank == 1)); dist.all_reduce(t)").look()
    assert verdict.verdict == "healthy"
    assert mentions(verdict.warnings, "Rank 1 is steadily late", "costs the others")


def test_ranks_that_take_turns_being_late_are_no_warning(launch):
    assert running(launch, "time.sleep(0.03 * (rank == step % 3)); dist.all_reduce(t)").look().warnings == []


def test_a_disagreement_is_reported_when_it_starts_and_when_it_ends(launch):
    job = running(
        launch,
        """
        over = torch.tensor(float((folder / "flag-agree").exists())); dist.broadcast(over, 0)
        ww.agree("queue-head", {"ids": {1, 2}, "odd": rank == 1 and step >= 10 and not over}, step=step)
        """,
    )
    job.await_log("still differs")
    assert mentions(job.look().warnings, '"queue-head" first differed on rank 1 at step 10', "still differs")
    job.flag("agree")
    job.await_log("agreed again")
    assert job.log.count("queue-head") == 2 and "ALARM" not in job.log


def test_a_strict_value_raises_an_alarm_for_a_single_step(launch):
    job = running(launch, 'ww.agree("seed", (rank, step) == (0, 30), step=step, strict=True); dist.barrier()')
    verdict = job.alarm()
    assert (verdict.cause, verdict.trigger) == ("disagreement", "state") and "step 30" in verdict.summary


def test_a_value_that_covers_one_rank_is_noted_and_raises_no_alarm(launch):
    job = running(
        launch,
        """
        if step in (0, 20, 40):
            step and dist.destroy_process_group(group)
            group = [dist.new_group([n]) for n in range(2)][rank] if step == 20 else dist.new_group([0, 1])
        ww.agree("tokens", rank * (20 <= step < 40), step=step, group=group); dist.all_reduce(t, group=group)
        """,
        ranks=2,
    )
    verdict = job.look()
    assert (verdict.verdict, verdict.warnings) == ("healthy", [])
    assert mentions(verdict.evidence, "ranks 0-1", "covered one rank only from step 20 until step 40")
    job.stays_quiet(0.5)


def test_a_wedge_points_back_to_the_first_disagreement(launch):
    job = launch(
        """
        for step in range(6000):
            ww.agree("queue-head", rank == 0 and step >= 700, step=step)
        dist.all_reduce(t)
        if rank == 0:
            dist.all_reduce(torch.ones(265))  # early
        dist.all_reduce(torch.ones(2048))
        """,
        ranks=3,
    )
    verdict = job.alarm()
    assert (verdict.verdict, verdict.cause, verdict.culprits) == ("deadlock", "mismatch", [0])
    assert verdict.first_difference.sides[1].site == job.site("early")
    assert mentions(
        verdict.evidence, "Before the wedge", "rank 0 at step 704 or earlier", "agreed at step 640"
    )
