"""Jobs that are well, watched with a short `stall_after`."""

import signal
import time

import pytest
from harness import WEDGEWATCH

WELL = {
    "an idle job that blocks": (
        "idle",
        """
        ww.set_pending(1); dist.all_reduce(t); ww.progress(); ww.set_pending(0); flag(rank)
        forever() if rank == 0 else dist.recv(t, rank - 1)
        """,
    ),
    "an idle job that polls": (
        "idle",
        """
        flag(rank)
        while True:
            ww.set_pending(0); dist.broadcast(t, 0); time.sleep(0.005)
        """,
    ),
    "a pipeline whose last stage alone reports progress": (
        "healthy",
        """
        rank == 0 and ww.set_pending(4)
        flag(rank)
        while True:
            rank > 0 and dist.recv(t, rank - 1)
            dist.send(t, rank + 1) if rank < 2 else ww.progress()
            time.sleep(0.02)
        """,
    ),
    "a long phase under grace": (
        "healthy",
        """
        ww.set_pending(1)
        if rank == 1:
            with ww.grace("loading", seconds=600):
                flag(rank); forever()
        flag(rank); dist.barrier()
        """,
    ),
    "a count that the front end has since taken back": (
        "idle",
        """
        ww.set_pending(1); dist.barrier()
        rank == 0 and ww.set_pending(0, front_end=True)
        flag(rank); forever()
        """,
    ),
    "a replica that is named for pending work alone": (
        "healthy",
        """
        rank == 0 and ww.set_pending(1, replica="a")
        flag(rank)
        while True:
            dist.all_reduce(t); rank == 2 and ww.progress(); time.sleep(0.02)
        """,
    ),
    "a job with no feed that waits": (
        "inconclusive",
        "flag(rank); forever() if rank == 0 else dist.barrier()",
    ),
}


@pytest.mark.parametrize("name", WELL)
def test_no_alarm_on(launch, name):
    expected, program = WELL[name]
    job = launch(program, ranks=3)
    job.await_flag(0, 1, 2)
    job.stays_quiet(4)
    assert job.look().verdict == expected


def test_no_alarm_on_the_first_request_after_a_long_idle_time(launch):
    job = launch(
        """
        ww.set_pending(1); dist.all_reduce(t); ww.progress(); ww.set_pending(0); flag(rank)
        if rank == 0:
            await_flag("request"); ww.set_pending(1); time.sleep(1.2)
        dist.all_reduce(t); ww.progress(); ww.set_pending(0)
        flag("served"); forever()
        """,
        stall_after=3,
    )
    job.await_flag(0, 1)
    job.stays_quiet(4)
    job.flag("request")
    job.await_flag("served")
    job.stays_quiet(1)


def test_no_alarm_when_the_whole_job_is_paused_and_resumed(launch):
    job = launch(
        """
        ww.set_pending(1); flag(rank)
        while True:
            dist.all_reduce(t); time.sleep(0.8); ww.progress()
        """,
        stall_after=3,
    )
    job.await_flag(0, 1)
    job.signal_all(signal.SIGSTOP)
    job.look_until(lambda verdict: verdict.cause == "paused")
    job.stays_quiet(4)
    job.signal_all(signal.SIGCONT)
    job.stays_quiet(3)


def test_grace_ends_when_its_seconds_are_used_up(launch):
    job = launch('ww.set_pending(1)\nwith ww.grace("loading", seconds=2): forever()', ranks=1)
    verdict = job.alarm()
    (grace,) = job.recordings()[0].graces
    assert time.monotonic() - grace.start >= 4 and verdict.culprits == [0]


def test_a_busy_replica_and_its_grace_do_not_hide_a_wedged_one(launch):
    verdict = launch(
        """
        pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
        ww.install(replica=rank // 2)
        ww.set_pending(1)
        with ww.grace("warm-up", seconds=600 if rank == 0 else 0):
            while True:
                rank == 3 and forever()
                dist.all_reduce(t, group=pairs[rank // 2]); ww.progress(); time.sleep(0.02)
        """,
        ranks=4,
    ).alarm()
    assert (verdict.verdict, verdict.culprits) == ("straggler", [3])


def test_always_busy_counts_ops_as_progress_and_alarms_when_they_cease(launch):
    job = launch(
        """
        flag(rank)
        await_flag("train")
        while rank == 0 or not (folder / "flag-hang").exists():
            dist.all_reduce(t); time.sleep(0.02)
        forever()
        """,
        always_busy=1,
    )
    job.await_flag(0, 1)
    job.stays_quiet(3)
    job.flag("train")
    job.stays_quiet(3)
    job.flag("hang")
    assert job.alarm().culprits == [1]


def test_a_normal_end_raises_no_alarm_and_leaves_no_ring(launch):
    job = launch(
        """
        dist.all_reduce(t)
        dist.destroy_process_group()
        time.sleep(3.5 * rank)
        """,
        always_busy=1,
    )
    assert job.wait() == 0
    job.stays_quiet(0)
    assert "ALARM" not in job.log and not list(job.run_dir.iterdir())


def test_an_idle_rank_that_errors_out_after_its_peer_has_left_is_a_normal_end(launch):
    job = launch("""
        ww.set_pending(0)
        try:
            rank == 1 and dist.recv(t, 0)
        except RuntimeError:
            time.sleep(2)
    """)
    job.wait()
    assert "ALARM" not in job.log and not job.specimens()


def test_rings_outlive_a_job_that_exits_well_with_work_pending(launch):
    job = launch("ww.set_pending(1); dist.barrier(); dist.destroy_process_group()")
    assert job.wait() == 0 and len(list(job.run_dir.glob("*.ring"))) == 2 and "ALARM" not in job.log


def test_the_rings_of_an_earlier_run_do_not_trouble_a_job_of_the_same_name(launch):
    first = launch("ww.set_pending(1); flag(rank); forever()", job="serve", stall_after=600)
    first.await_flag(0, 1)
    first.signal_all(signal.SIGKILL)
    second = launch("ww.set_pending(0); flag(rank); forever()", job="serve", run_dir=first.run_dir)
    second.await_flag(0, 1)
    second.stays_quiet(4)


def test_no_alarm_when_an_idle_job_ends_under_a_watcher_that_outlives_it(launch):
    job = launch(
        """
        ww.set_pending(0); dist.barrier()
        try:
            dist.recv(t, 0) if rank else time.sleep(2)
        except RuntimeError:
            pass
        """,
        launcher=[*WEDGEWATCH, "run", "--"],
    )
    job.wait()
    assert "ALARM" not in job.log and not job.specimens()


def test_a_timeout_that_was_handled_does_not_make_a_later_exit_a_death(launch):
    job = launch("""
        ww.set_pending(1); dist.barrier()
        if rank == 1:
            await_flag(0); sys.exit()
        try:
            with ww.waiting("queue", on=[1], timeout=0.1):
                raise TimeoutError
        except TimeoutError:
            flag(0)
        while True:
            ww.progress(); time.sleep(0.05)
    """)
    job.await_flag(0)
    job.stays_quiet(3)


def test_a_count_that_had_lapsed_starts_the_clock_anew(launch):
    job = launch(
        """
        ww.set_pending(1); ww.progress(); ww.set_pending(0, replica="other")
        dist.barrier()
        rank == 0 and ww.set_pending(0, front_end=True)
        time.sleep(2.5)
        ww.set_pending(2, front_end=rank == 0); flag(rank); forever()
        """,
        stall_after=600,
    )
    job.await_flag(0, 1)
    since_request = time.time() - (job.folder / "flag-0").stat().st_mtime
    assert job.look().stalled_for < since_request + 2
