"""Cycles and mismatches on real ranks. The progress clock is far off, so only a proof can raise these alarms."""

import pytest
from harness import mentions, process, roles


@pytest.fixture
def prove(launch):
    def start(program, ranks=2, **options):
        job = launch(program, ranks, stall_after=600, **options)
        verdict = job.alarm()
        assert (verdict.verdict, verdict.confidence, verdict.trigger) == ("deadlock", "proven", "state"), (
            verdict
        )
        return job, verdict

    return start


def test_a_send_on_one_channel_against_receives_on_another(prove):
    job, verdict = prove(
        """
        data, control = dist.new_group(group_desc="data"), dist.new_group(group_desc="control")
        for step in range(5):
            if rank == 0:
                dist.send(t, 1, group=data)  # send
            if rank == 1 and step < 4:
                dist.recv(t, 0, group=data)
        dist.recv(t, rank - 1, group=control)  # recv
        """,
        ranks=3,
    )
    assert verdict.culprits == [0, 1] and roles(verdict)[2] == "waiter"
    assert (process(verdict, 0).site, process(verdict, 1).site) == (job.site("send"), job.site("recv"))
    assert process(verdict, 2).waits_on == [process(verdict, 1).id]
    assert mentions(verdict.evidence, "0 -> 1 on group data", "5 sends entered, 4 taken")
    assert mentions(verdict.evidence, "0 -> 1 on group control", "0 sends entered")


def test_every_stage_sends_first(prove):
    _, verdict = prove("order = [2, 0, 3, 1]; dist.send(t, order[(order.index(rank) + 1) % 4])", ranks=4)
    assert verdict.culprits == [0, 1, 2, 3] and verdict.cause == "cycle"


def test_a_reduction_against_receives_from_the_reducing_rank(prove):
    _, verdict = prove("dist.all_reduce(t) if rank == 1 else dist.recv(t, 1)", ranks=3)
    assert verdict.culprits == [0, 1, 2]


@pytest.mark.parametrize(
    ("extra", "usual", "cause"),
    [
        ("group=other", "dist.barrier()", "cycle"),
        ("group=other", "dist.broadcast_object_list([step], 0)", "cycle"),
        ("", "dist.barrier()", "mismatch"),
    ],
)
def test_the_rank_with_an_extra_all_reduce_differs_from_the_others(prove, extra, usual, cause):
    job, verdict = prove(
        f"""
        other = dist.new_group()
        for step in range(9):
            if rank == 2 and step == 3:
                dist.all_reduce(t, {extra})  # extra
            {usual}
        """,
        ranks=4,
    )
    assert (verdict.culprits, verdict.cause) == ([2], cause)
    assert "differs from the others" in verdict.summary and process(verdict, 2).site == job.site("extra")


def test_two_cycles_are_both_named_and_those_behind_them_are_not(prove):
    _, verdict = prove(
        """
        behind = dist.new_group([0, 2, 4])
        partner = {1: 4, 4: 1, 3: 5, 5: 3}
        if rank in partner:
            dist.recv(t, partner[rank])
        dist.barrier(behind) if rank == 0 else dist.recv(t)
        """,
        ranks=6,
    )
    assert verdict.culprits == [1, 3, 4, 5]


def test_a_channel_of_the_programs_own_closes_a_cycle(prove):
    job, verdict = prove("""
        if rank == 0:
            dist.recv(t, 1)
        with ww.waiting("chain-recv", on=[0]):  # chain
            forever()
    """)
    assert verdict.culprits == [0, 1] and "chain-recv" in verdict.summary
    assert process(verdict, 1).site == job.site("chain")


@pytest.mark.parametrize("tag", [1, 16])
def test_tags_that_differ_never_meet(prove, tag):
    _, verdict = prove(f"dist.send(t, 1, tag={tag}) if rank == 0 else dist.recv(t, 0)")
    assert verdict.culprits == [0, 1]


def test_a_side_thread_leaves_the_proof_standing_in_a_training_job(prove):
    _, verdict = prove("""
        def report():
            with ww.waiting("metrics"):
                forever()
        threading.Thread(target=report, daemon=True).start()
        groups = [dist.new_group(), dist.new_group()]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        for _ in range(20):
            model(torch.ones(1)).backward(); time.sleep(0.1)
            for group in groups:
                dist.all_reduce(t, group=group)
        dist.all_reduce(t, group=groups[rank])
    """)
    assert verdict.culprits == [0, 1]


@pytest.mark.parametrize("sizes", [[265, 2048, 2048], [24, 24, 25, 25]])
def test_sizes_that_differ_are_the_cause_even_when_a_rank_aborts(prove, sizes):
    _, verdict = prove(
        f"""
        dist.all_reduce(t)
        dist.all_reduce(torch.ones({sizes}[rank]))
        dist.barrier()
        """,
        ranks=len(sizes),
    )
    assert (verdict.cause, verdict.culprits) == ("mismatch", [0] if len(sizes) == 3 else [0, 1, 2, 3])
    assert verdict.first_difference.seq == 2
    assert {side.nbytes for side in verdict.first_difference.sides} == {4 * size for size in sizes}


def test_a_message_that_is_too_long_for_its_receiver_is_a_mismatch(prove):
    _, verdict = prove("dist.send(torch.ones(99), 1) if rank == 0 else dist.recv(t, 0)\nforever()")
    assert (verdict.cause, verdict.culprits) == ("mismatch", [0, 1])


def test_groups_created_in_different_orders(prove):
    _, verdict = prove(
        """
        plan = [[0, 1, 2], [1, 2]]
        for ranks in reversed(plan) if rank == 2 else plan:
            dist.new_group(ranks)
        forever()
        """,
        ranks=3,
    )
    assert (verdict.cause, verdict.culprits) == ("group_plans", [2])
    assert "ranks 0-1 asked for ranks 0-2; rank 2 asked for ranks 1-2" in verdict.summary


NO_PROOF = {
    "a timeout of the caller's": """
        import datetime
        flag(rank)
        dist.irecv(t, 1 - rank).wait(datetime.timedelta(seconds=500))
    """,
    "another thread that has used the channel": """
        def sender():
            dist.send(t, 1 - rank); flag(rank); forever()
        threading.Thread(target=sender).start()
        while True:
            dist.recv(t, 1 - rank)
    """,
    "listeners beside a main thread that has yet to send": """
        threading.Thread(target=dist.recv, args=(t, 1 - rank)).start()
        flag(rank); forever()
    """,
    "a wait for new work": """
        flag(rank)
        if rank == 0:
            dist.recv(t, 1)
        with ww.waiting("requests", idle=True):
            forever()
    """,
    "coroutines that await each other": """
        import asyncio
        async def serve():
            with ww.waiting("mailbox", on=[1 - rank]):
                flag(rank); await asyncio.Event().wait()
        asyncio.run(serve())
    """,
}


@pytest.mark.parametrize("reason", NO_PROOF)
def test_no_cycle_is_proven_with(launch, reason):
    job = launch(NO_PROOF[reason])
    job.await_flag(0, 1)
    job.stays_quiet(3)


SERVER = """
    import socket, socketserver
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            dist.send(t, 1)
    def listen():
        if rank == 0:
            server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            return server.server_address
    def serve(times, ask=lambda: dist.send(t, 1)):
        for _ in range(times):
            if rank == 0:
                ask()
            dist.recv(t, 1 - rank)
            if rank == 1:
                dist.send(t, 0)
    def request():
        socket.create_connection(address).close()
    def rest():
        flag(rank); dist.recv(t, 1 - rank)
    """
# Both main threads end in a receive. Only a thread that does not exist yet can send the next request.
IDLE_SERVERS = {
    "before its first request": "listen(); rest()",
    "after a short warm-up": "listen(); time.sleep(1.5); serve(2); rest()",
    "that began to listen after a long warm-up": "serve(30); listen(); rest()",
    "whose feed shows no work": "listen(); time.sleep(1.5); serve(30); ww.set_pending(0); rest()",
    "with a thread for each request": "address = listen(); time.sleep(1.5); serve(30, request); rest()",
    "with one after a warm-up": "address = listen(); time.sleep(1.5); serve(30); serve(3, request); rest()",
    "whose workers rest in an all_reduce": "listen(); flag(rank); dist.all_reduce(t) if rank else rest()",
}


@pytest.mark.parametrize("server", IDLE_SERVERS)
def test_no_cycle_is_proven_in_an_idle_server(launch, server):
    job = launch(SERVER + IDLE_SERVERS[server])
    job.await_flag(0, 1)
    job.stays_quiet(3)


def test_a_first_use_is_proven_beside_a_watchdog_thread(prove):
    program = "threading.Thread(target=forever, name='watchdog', daemon=True).start(); rest()"
    assert prove(SERVER + program)[1].culprits == [0, 1]


def test_a_cycle_on_a_channel_that_the_side_threads_have_long_left_alone_is_a_warning(launch):
    verdict = launch(SERVER + "listen(); time.sleep(1.5); serve(30); rest()").alarm()
    assert (verdict.cause, verdict.severity, verdict.culprits) == ("cycle", "warning", [0, 1])
    assert mentions(verdict.evidence, "another live thread") and mentions(verdict.missing, "a feed")


HANDLER = """
    import queue
    results = queue.Queue()
    def handle():
        dist.send(t, 1); ww.set_pending(1); results.get()
    if rank == 0:
        threading.Thread(target=handle, daemon=True).start()
    """


@pytest.mark.parametrize(
    ("fault", "kind", "culprits"),
    [
        ("pass", "deadlock", [0, 1]),
        ("rank or threading.Thread(target=lambda: time.sleep(999) or t).start()", "straggler", [0]),
    ],
    ids=["a skipped reply", "a third thread is stuck"],
)
def test_a_handler_waits_for_the_thread_that_receives_its_result(launch, fault, kind, culprits):
    program = HANDLER + f"{fault}; rank and dist.recv(t, 0); dist.recv(t, 1 - rank)"
    verdict = launch(program).alarm(complete=True)
    assert (verdict.verdict, verdict.culprits) == (kind, culprits)


def test_a_wait_for_a_future_is_followed_into_the_thread_that_has_it(launch):
    verdict = launch("""
        from concurrent.futures import ThreadPoolExecutor
        saving = dist.new_group()
        ww.set_pending(1)
        if rank == 0:
            ThreadPoolExecutor().submit(dist.barrier, saving).result()
        dist.all_reduce(t)
    """).alarm(complete=True)
    assert (verdict.cause, verdict.culprits) == ("cycle", [0, 1])


def test_a_cycle_that_a_side_thread_could_end_is_found_once_work_is_pending(launch):
    verdict = launch(SERVER + "listen(); ww.set_pending(1); rest()").alarm()
    assert (verdict.verdict, verdict.confidence, verdict.culprits) == ("deadlock", "likely", [0, 1])
    assert mentions(verdict.evidence, "another live thread")


def test_an_any_source_receive_is_free_while_one_peer_is(launch):
    job = launch(
        """
        flag(rank)
        if rank == 2:
            await_flag("join in")
        dist.recv(t) if rank == 0 else dist.recv(t, 0)
        """,
        ranks=3,
    )
    job.await_flag(0, 1, 2)
    job.stays_quiet(3)
    job.flag("join in")
    assert job.alarm().culprits == [0, 1, 2]


def test_a_broadcast_that_waits_for_an_idle_root_closes_no_cycle(launch):
    job = launch(
        """
        flag(rank)
        if rank == 0:
            forever()
        if rank == 2:
            dist.recv(t, 1)
        dist.broadcast(t, 0)
        """,
        ranks=3,
    )
    job.await_flag(0, 1, 2)
    job.stays_quiet(3)


def test_an_unproven_cycle_is_a_likely_deadlock_once_the_clock_runs_out(launch):
    verdict = launch("""
        import datetime
        ww.set_pending(1)
        dist.irecv(t, 1 - rank).wait(datetime.timedelta(seconds=500))
    """).alarm()
    assert (verdict.verdict, verdict.confidence, verdict.trigger) == ("deadlock", "likely", "progress_clock")
    assert verdict.culprits == [0, 1] and mentions(verdict.evidence, "timeout of its own")


def test_a_first_use_is_proven_beside_a_heartbeat_on_another_group(prove):
    _, verdict = prove("""
        side = dist.new_group()
        def heartbeat():
            while True:
                dist.all_reduce(torch.ones(1), group=side); time.sleep(0.02)
        threading.Thread(target=heartbeat).start()
        dist.recv(t, 1 - rank)
    """)
    assert verdict.culprits == [0, 1]


def test_a_first_use_is_proven_on_worker_threads_that_the_main_threads_join(prove):
    job, verdict = prove("""
        def work():
            with ww.waiting("chain", on=[1 - rank]):
                dist.recv(t, 1) if rank == 0 else forever()  # recv
        dist.barrier(dist.new_group())
        worker = threading.Thread(target=work)
        worker.start(); worker.join()
    """)
    assert verdict.culprits == [0, 1] and process(verdict, 0).site == job.site("recv")
