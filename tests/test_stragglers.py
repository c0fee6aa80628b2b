"""Ranks that don't keep up, and ranks that are gone."""

import os
import signal
import textwrap

import pytest
from harness import mentions, process, roles

SERVE = """
ww.set_pending(1)
for step in range(10**9):
    if rank in {culprits} and step == 3:
{fault}
    dist.all_reduce(t)  # all_reduce
    ww.progress()
    time.sleep(0.01)
"""


def serve(fault, culprits=(1,), before=""):
    return textwrap.dedent(before) + SERVE.format(
        culprits=set(culprits), fault=textwrap.indent(textwrap.dedent(fault).strip("\n"), " " * 8)
    )


CAUSES = {
    "stuck": "time.sleep(999)  # here",
    "lock": "lock = threading.Lock(); lock.acquire(); lock.acquire()  # here",
    "queue": "import queue; queue.Queue().get()  # here",
    "gil": "import ctypes; ctypes.PyDLL(None).sleep(999)  # here",
    "stopped": "os.kill(os.getpid(), signal.SIGSTOP)  # here",
    "exception": """
        try:
            raise ValueError("bad shape")
        finally:
            time.sleep(999)  # here
    """,
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_and_the_line_of_a_straggler(launch, cause):
    job = launch(serve(CAUSES[cause]), ranks=3, stall_after=3)
    verdict = job.alarm(complete=True)
    assert (verdict.verdict, verdict.cause, verdict.culprits) == ("straggler", cause, [1]), verdict
    assert process(verdict, 1).site == job.site("here") and verdict.severity == "critical"
    assert roles(verdict) == {0: "waiter", 1: "culprit", 2: "waiter"}
    assert process(verdict, 0).site == job.site("all_reduce")
    assert ("ValueError: bad shape" in verdict.summary) == (cause == "exception")


def test_a_profile_tells_slow_all_over_from_stuck(launch):
    job = launch(
        serve("""
            while True:
                time.sleep(0.05)  # first
                time.sleep(0.05)
                time.sleep(0.05)
        """)
    )
    verdict = job.alarm(complete=True)
    assert (verdict.cause, verdict.culprits) == ("slow", [1])
    assert mentions(verdict.evidence, "A profile of rank 1", job.site("first"))


def test_a_long_computation_is_only_a_warning(launch):
    job = launch(serve("layer = torch.nn.Linear(400, 400)\nwhile True: layer(torch.ones(2000, 400))"))
    verdict = job.alarm(complete=True)
    assert (verdict.culprits, verdict.severity) == ([1], "warning")


def test_a_long_garbage_collection_is_a_warning_that_clears(launch):
    job = launch(
        serve(
            "knot = Knot(); knot.itself = knot; del knot; gc.collect()",
            before="""
                import gc
                class Knot:
                    def __del__(self):
                        await_flag("collected")
            """,
        )
    )
    verdict = job.alarm()
    assert (verdict.cause, verdict.culprits, verdict.severity) == ("gc", [1], "warning")
    job.flag("collected")
    job.await_log("cleared")


def test_compiling_in_mid_service_is_a_warning_that_clears(launch):
    job = launch(
        serve(
            "torch.compile(lambda x: x + 1, backend=slow_backend)(t)",
            before="""
                def slow_backend(graph, inputs):
                    await_flag("compiled")
                    return graph.forward
                if rank == 1:
                    torch.compile(lambda x: x * 2, backend="eager")(t)
                dist.barrier()
            """,
        )
    )
    verdict = job.alarm()
    assert (verdict.cause, verdict.culprits, verdict.severity) == ("compiling", [1], "warning")
    job.flag("compiled")
    job.await_log("cleared")


def test_the_only_rank_that_is_not_communicating_with_peers_in_four_collectives(launch):
    job = launch(
        """
        class Stuck(torch.utils.data.Dataset):
            __len__ = lambda self: 1
            __getitem__ = lambda self, index: forever()
        chain = [3, 0, 4, 1, 2]
        groups = [dist.new_group(pair) for pair in zip(chain, chain[1:])]
        place = chain.index(rank)
        ww.set_pending(1)
        if place == 0:
            next(iter(torch.utils.data.DataLoader(Stuck())))
        [dist.all_reduce, lambda t, group: dist.barrier(group), lambda t, group: dist.all_gather([t, t], t, group),
         lambda t, group: dist.broadcast(t, 1, group)][place - 1](t, group=groups[place - 1])
        """,
        ranks=5,
    )
    verdict = job.alarm()
    assert (verdict.verdict, verdict.culprits) == ("straggler", [3])
    assert set(roles(verdict).values()) == {"culprit", "waiter"}


def test_several_stragglers_at_once(launch):
    fault = "os.kill(os.getpid(), signal.SIGSTOP) if rank == 3 else forever()"
    assert launch(serve(fault, culprits=(0, 3)), ranks=4, stall_after=600).alarm().culprits == [0, 3]


def test_the_pending_count_of_any_process_starts_the_clock(launch):
    verdict = launch(
        """
        if rank == 2:
            ww.set_pending(1, front_end=True); forever()
        ww.set_pending(0)
        dist.recv(t, 1) if rank == 0 else forever()
        """,
        ranks=3,
    ).alarm()
    assert (verdict.verdict, verdict.culprits, verdict.trigger) == ("straggler", [1], "progress_clock")


def test_a_rank_that_polls_for_a_message_is_a_waiter(launch):
    verdict = launch("""
        ww.set_pending(1)
        work = dist.irecv(t, 1) if rank == 0 else forever()
        while not work.is_completed():
            time.sleep(0.01)
    """).alarm()
    assert roles(verdict) == {0: "waiter", 1: "culprit"}


def test_a_rank_that_dies_of_a_timeout_is_a_waiter(launch):
    job = launch("""
        import datetime
        dist.irecv(t, 1).wait(datetime.timedelta(seconds=1.5)) if rank == 0 else forever()
    """)
    verdict = job.alarm()
    assert (verdict.verdict, verdict.culprits) == ("straggler", [1])


def test_a_stopped_rank_needs_no_feed_and_the_alarm_clears_when_it_resumes(launch):
    job = launch("flag(rank)\nwhile True: dist.all_reduce(t); time.sleep(0.01)", stall_after=600)
    job.await_flag(0, 1)
    os.kill(job.pid(0), signal.SIGSTOP)
    verdict = job.alarm()
    assert (verdict.cause, verdict.culprits, verdict.trigger) == ("stopped", [0], "state")
    assert verdict.confidence == "proven" and process(verdict, 0).state == "stopped"
    os.kill(job.pid(0), signal.SIGCONT)
    job.await_log("cleared")
    assert job.log.count("ALARM") == job.log.count("cleared") == len(job.specimens()) == 1


DEATHS = {
    "os.kill(os.getpid(), signal.SIGKILL)": "killed",
    "os._exit(0)": "killed",
    "sys.exit(0)": "exited",
    "raise ValueError('bad shape')": "exception",
}


@pytest.mark.parametrize("death", DEATHS)
def test_the_rank_that_went_first_is_the_dead_one_though_all_follow(launch, death):
    job = launch(serve(death, culprits=(2,)), ranks=4, stall_after=600)
    verdict = job.alarm()
    assert (verdict.verdict, verdict.cause, verdict.culprits) == ("dead_rank", DEATHS[death], [2]), verdict
    job.wait()
    assert job.log.count("ALARM") == len(job.specimens()) == 1


def test_two_ranks_killed_at_once(launch):
    job = launch(serve("os.kill(os.getpid(), signal.SIGKILL)", culprits=(0, 2)), ranks=4, stall_after=600)
    assert job.alarm().culprits == [0, 2]


def test_a_rank_killed_before_it_joins(launch):
    job = launch(
        """
        import multiprocessing, os, signal, torch.distributed as dist, wedgewatch
        def main(rank):
            wedgewatch.install()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
        for rank in range(3):
            multiprocessing.get_context("fork").Process(target=main, args=(rank,)).start()
        """,
        ranks=0,
        job="start-up",
    )
    verdict = job.alarm()
    assert (verdict.verdict, verdict.culprits) == ("dead_rank", [1])


@pytest.mark.parametrize("call", ["join()", "join(); rank == 1 and forever(); dist.new_group()"])
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_rank_that_never_arrives(launch, call, ranks):
    early = "rank == 1 and forever()" if call == "join()" else ""
    verdict = launch(f"{early}\nww.set_pending(1)\n{call}  # joining", ranks, join=False).alarm()
    assert (verdict.verdict, verdict.culprits) == ("straggler", [1])
    assert ("init_process_group" if early else "new_group") in verdict.summary


def test_a_store_wait_leads_to_the_rank_that_sets_no_key(launch):
    job = launch(
        """
        ww.set_pending(1)
        store = dist.distributed_c10d._get_default_store()
        store.get("weights/7") if rank == 0 else forever()  # get
        """
    )
    verdict = job.alarm()
    assert verdict.culprits == [1] and "store.get weights/#" in verdict.summary
