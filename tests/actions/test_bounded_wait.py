import threading

import pytest

import wedgewatch


def test_a_drain_cuts_a_real_cycle_and_the_same_receive_then_delivers(launch):
    job = launch(
        """
        side = dist.new_group([0, 1])
        message = torch.arange(100_000.0)
        for round in range(2):  # first the wait is a receive, and then a collective
            if rank == 0:
                dist.send(t * 7, 1, group=side)
                dist.all_reduce(message.clone()) if round else dist.send(message, 1)
            else:
                inbox, drained, turns = torch.zeros(100_000), torch.zeros(4), []

                def drain():
                    turns.append(threading.current_thread())
                    dist.recv(drained, 0, group=side)

                work = dist.all_reduce(inbox, async_op=True) if round else dist.irecv(inbox, 0)
                assert ww.bounded_wait(work, site="chain-recv", on_stall=drain) is True
                assert torch.equal(inbox, message) and torch.equal(drained, t * 7)
                assert turns == [threading.main_thread()]
        dist.barrier()
        dist.destroy_process_group()
        """,
        stall_after=600,
        action="stop",
    )
    assert job.wait() == 0, job.log
    assert job.log.count("chain-recv is stalled, as it is part of a cycle") == 2
    assert job.log.count("chain-recv has ended") == 2 and "ALARM" not in job.log


def test_a_stall_that_cannot_be_cleared_raises_an_error_that_names_both_sides(launch):
    job = launch(
        """
        if rank == 1:
            while not (folder / "flag-send").exists(): time.sleep(0.2)  # stuck
            dist.send(t * 3, 0)
            forever()
        ww.set_pending(1)
        work, turns = dist.irecv(t, 1), []
        try:
            ww.bounded_wait(work, site="chain-recv", on_stall=lambda: turns.append(1), max_turns=1)  # waits
        except ww.StalledWaitError as error:
            assert (error.site, error.turns, error.verdict.culprits, turns) == ("chain-recv", 1, [1], [1])
            (folder / "error").write_text(str(error))
        flag("send")
        ww.bounded_wait(work, max_turns=100)
        assert t.tolist() == [3] * 4
        try:
            ww.bounded_wait(dist.irecv(t, 1), stall_after=0.2, on_stall=lambda: 1 / 0)
        except ZeroDivisionError:
            flag("done")
        """,
        stall_after=1,
        action="log",
    )
    job.await_flag("done")
    error = (job.folder / "error").read_text()
    assert "chain-recv is still stalled" in error and "culprit rank 1" in error and job.site("stuck") in error
    assert f"waiter rank 0: waiting in recv from rank 1 at {job.site('waits')}, for rank 1" in error


def test_an_idle_wait_is_never_touched_and_a_failure_is_the_ops_own(launch):
    job = launch(
        """
        def touched():
            raise AssertionError("an idle wait was touched")

        def listen():  # each rank has a listener for the other, which looks like a cycle but is none
            ww.bounded_wait(dist.irecv(torch.zeros(4), 1 - rank, tag=1), on_stall=touched, max_turns=0)

        listener = threading.Thread(target=listen)
        listener.start()
        ww.set_pending(0)
        flag(f"idle{rank}")
        if rank == 0:
            with ww.waiting("requests", idle=True):
                await_flag("request")
            for n in range(200):
                ww.bounded_wait(dist.isend(t * n, 1))
        else:
            for n in range(200):
                work = dist.irecv(t)
                ww.bounded_wait(work, on_stall=touched, max_turns=0)
                assert t[0] == n and work._source_rank() == 0
            assert sum(thread.name.startswith("wedgewatch-wait") for thread in threading.enumerate()) <= 2
        dist.send(t, 1 - rank, tag=1)
        listener.join()
        dist.barrier()
        if rank == 1:
            try:
                ww.bounded_wait(dist.irecv(t, 0))
            except RuntimeError as error:
                assert type(error) is RuntimeError
                flag("failed")
        """,
        stall_after=0.5,
    )
    job.await_flag("idle0", "idle1")
    job.stays_quiet(3)
    job.flag("request")
    job.await_flag("failed")
    assert "stalled" not in job.log and "Traceback" not in job.log, job.log


class DeviceWork:
    """Stands in for NCCL's work, as there is no GPU: it completes by itself, and `wait()` doesn't block."""

    completed = False
    waited_on = None

    def is_completed(self):
        return self.completed

    def wait(self):
        assert self.completed
        self.waited_on = threading.current_thread()
        return True


def test_a_device_op_is_polled_and_then_waited_for_on_the_callers_thread():
    work = DeviceWork()
    with pytest.raises(wedgewatch.StalledWaitError, match=r"(?s)at sync is still .* 2 turns.*no ring"):
        wedgewatch.bounded_wait(work, "sync", stall_after=0.01, max_turns=2)
    assert wedgewatch.bounded_wait(work, stall_after=0.01, on_stall=lambda: setattr(work, "completed", True))
    assert work.waited_on is threading.current_thread()


@pytest.mark.parametrize(
    "bad", [{"stall_after": 0}, {"stall_after": "1"}, {"max_turns": -1}, {"on_stall": 1}]
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        wedgewatch.bounded_wait(DeviceWork(), **bad)


def test_a_process_that_gives_up_exits_with_its_own_code(launch):
    job = launch(
        """
        import os, sys, time, torch, torch.distributed as dist, wedgewatch
        rank = int(os.fork() == 0)
        wedgewatch.install()
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        while rank:
            if os.path.exists("finalising"):
                os._exit(0)  # would wake the parked thread at the worst moment
            time.sleep(0.02)

        class Slow:
            def __del__(self, open=open, sleep=time.sleep):
                open("finalising", "w").close()
                sleep(0.5)

        sys.slow = Slow()
        try:
            wedgewatch.bounded_wait(dist.irecv(torch.ones(1), 1), stall_after=0.2, max_turns=0)
        except wedgewatch.StalledWaitError:
            sys.exit(7)
        """,
        ranks=0,
    )
    assert job.wait() == 7 and "ALARM" not in job.log, job.log
