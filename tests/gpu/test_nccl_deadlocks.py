"""Deadlocks on NCCL, where the calls return and the GPUs wait. Most of these jobs have no feed."""

import textwrap

import pytest
from harness import FILL_NAMES

LOOP = """
big = torch.ones(1 << 24, device=device)
{set_up}
for step in range(5):
    wrong = {faulty} and step == 3
{body}
    t[0].item()  # sync
"""
GRAPH = """
dist.all_reduce(t)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    dist.all_reduce(t)
"""
TRANSFER = "transfer = lambda x: (dist.recv if rank else dist.send)(x, 1 - rank)\n"
OPPOSITE_ORDERS = """
for call in (transfer, dist.all_reduce)[:: -1 if wrong and rank else 1]:
    call(big)  # op
"""


def job(body, cause, culprits, ranks=2, set_up="", quick=False):
    marks = [pytest.mark.gpu_quick] if quick else []
    return pytest.param(set_up, textwrap.dedent(body), ranks, cause, culprits, marks=marks)


def mismatch(odd_call, usual_call="dist.all_reduce(t)", replay="", **options):
    body = f"{replay}\nif wrong and rank == 1:\n    {odd_call}  # op\nelse:\n    {usual_call}\n{replay}"
    return job(body, "mismatch", [1], 3, **options)


def exchange(first, second, ranks=2, **options):
    """Rank 0 must make its two calls in the other order."""
    calls = {"send": "dist.send(big, (rank + 1) % world)", "recv": "dist.recv(big, (rank - 1) % world)"}
    body = f"""
        if wrong or rank:
            {calls[first]}  # op
            {calls[second]}
        else:
            {calls[second]}; {calls[first]}
        """
    return job(body, "cycle", list(range(ranks)), ranks, **options)


def graphs(wrong, right, ranks=2, warm_up="in_turn()", **options):
    """Each rank replays one of two graphs, which have these bodies. `warm_up` connects the ranks."""
    set_up = f"""
        other = torch.empty_like(big)
        send = lambda call=dist.send: call(big, (rank + 1) % world)
        recv = lambda call=dist.recv: call(other, (rank - 1) % world){"  # op" * ("batch" not in wrong)}
        both = lambda: [dist.P2POp(dist.irecv, other, 1 - rank), dist.P2POp(dist.isend, big, 1 - rank)]
        in_turn = lambda: (recv(), send()) if rank else (send(), recv())
        {warm_up}
        torch.cuda.synchronize()
        graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
        with torch.cuda.graph(graphs[1]):
            {wrong}{"  # op" * ("batch" in wrong)}
        with torch.cuda.graph(graphs[0]):
            {right}
        """
    return job(
        "graphs[wrong].replay()", "cycle", list(range(ranks)), ranks, textwrap.dedent(set_up), **options
    )


BATCH = "[work.wait() for work in dist.batch_isend_irecv({})]"
JOBS = {
    "both receive first in a graph": graphs("recv(); send()", "in_turn()", quick=True),
    "both receive first in a graph, and wait later": graphs(
        "[work.wait() for work in (recv(dist.irecv), send(dist.isend))]", "in_turn()"
    ),
    "ring of receives in a graph": graphs("recv(); send()", "in_turn()", 3),
    "two batches in a graph, or one": graphs(
        "; ".join(BATCH.format(f"[both()[{n}]]") for n in (0, 1)),
        BATCH.format("both()"),
        warm_up=BATCH.format("both()"),
    ),
    "both receive first": exchange("recv", "send", quick=True),
    "both send first": exchange("send", "recv"),
    "ring of receives": exchange("recv", "send", 3),
    "groups in opposite orders": job(
        """
        for group in groups[:: -1 if wrong and rank else 1]:
            dist.all_reduce(t, group=group)  # op
        """,
        "cycle",
        [0, 1],
        set_up="groups = [dist.new_group(), dist.new_group()]",
    ),
    "send and collective in opposite orders": job(
        OPPOSITE_ORDERS, "cycle", [0, 1], set_up=TRANSFER + "for _ in range(9): dist.all_reduce(t)"
    ),
    "other op": mismatch("dist.broadcast(t, 0)"),
    "other size": mismatch("dist.all_reduce(t[:2])", quick=True),
    "other dtype": mismatch("dist.all_reduce(t.int())"),
    "other root": mismatch("dist.broadcast(big, 2)", "dist.broadcast(big, 0)"),
    "other op between replays": mismatch("dist.broadcast(t, 0)", replay="graph.replay()", set_up=GRAPH),
}
each_job = pytest.mark.parametrize(("set_up", "body", "ranks", "cause", "culprits"), JOBS.values(), ids=JOBS)


@each_job
def test_a_deadlock_is_proven_at_the_line_that_enqueued_its_op(gpu_job, set_up, body, ranks, cause, culprits):
    text = LOOP.format(faulty=True, set_up=set_up, body=textwrap.indent(body, "    "))
    job = gpu_job(text, ranks, stall_after=600)
    verdict = job.alarm(complete=True)
    assert (verdict.verdict, verdict.cause, verdict.culprits) == ("deadlock", cause, culprits), job.log
    assert verdict.confidence == "proven" and job.site("op") in verdict.summary


@each_job
def test_its_twin_runs_to_its_end(gpu_job, set_up, body, ranks, cause, culprits):
    late = "time.sleep(5 * (step == 3 and rank == 1))\n"
    text = LOOP.format(faulty=False, set_up=set_up, body=textwrap.indent(late + body, "    "))
    job = gpu_job(text, ranks, stall_after=600, action="stop")
    assert job.wait() == 0 and "ALARM" not in job.log, job.log


def test_a_cycle_through_a_send_that_may_have_been_buffered_waits_for_the_progress_clock(gpu_job):
    """torch gives the send and an all-reduce the same number, so its count of completed ops fits both."""
    body = textwrap.indent("ww.set_pending(int(wrong))" + OPPOSITE_ORDERS, "    ")
    verdict = gpu_job(LOOP.format(faulty=True, set_up=TRANSFER + "dist.all_reduce(t)", body=body)).alarm(True)
    assert (verdict.cause, verdict.culprits, verdict.confidence) == ("cycle", [0, 1], "likely")


FAR_AHEAD = """
groups, graphs = [dist.new_group(), dist.new_group()], [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
[dist.all_reduce(t, group=group) for group in groups]
for graph, way in zip(graphs, (1, -1)):
    with torch.cuda.graph(graph):
        [dist.all_reduce(t, group=group) for group in groups[::way]]
for step in range(3000):
    graphs[step == 5 and rank].replay()
"""


def test_a_cycle_in_a_replay_is_found_behind_a_full_launch_queue(gpu_job):
    verdict = gpu_job(FAR_AHEAD, stall_after=600).alarm()
    assert (verdict.cause, verdict.culprits) == ("cycle", [0, 1])


ALL_REDUCE = "dist.all_reduce(t)"
THROUGH_GLOO = """
control, flag_ = dist.new_group(backend="gloo"), torch.zeros(1)
dist.all_reduce(t)
t[0].item()
if rank:
    {before}
    {op}  # op
    {between}
dist.barrier(control)
if not rank:
    dist.all_reduce(t)
t[0].item()
"""


@pytest.mark.parametrize(
    ("sync", "confidence", "severity"),
    [
        ("torch.cuda.current_stream().record_event().synchronize()", "proven", "critical"),
        ("torch.cuda.current_stream().synchronize()", "proven", "critical"),
        ("t[0].item()", "likely", "warning"),
    ],
)
def test_a_cycle_through_a_sync_and_gloo_is_found_without_a_feed(gpu_job, sync, confidence, severity):
    job = gpu_job(THROUGH_GLOO.format(before="pass", op=ALL_REDUCE, between=sync), stall_after=3)
    verdict = job.alarm(complete=True)
    assert (verdict.cause, verdict.culprits, verdict.confidence) == ("cycle", [0, 1], confidence), job.log
    assert verdict.severity == severity and job.site("op") in verdict.summary


def test_a_rank_whose_table_of_names_is_full_still_says_which_stream_it_waits_for(gpu_job):
    program = THROUGH_GLOO.format(
        before="pass", op=ALL_REDUCE, between="torch.cuda.current_stream().synchronize()"
    )
    verdict = gpu_job(textwrap.dedent(FILL_NAMES) + program, stall_after=3).alarm(complete=True)
    assert (verdict.cause, verdict.culprits, verdict.confidence) == ("cycle", [0, 1], "proven")


LONG_KERNEL = "gpulab.kernel(8000); "  # it spins, so samples of the GPU can't tell it from an op
EVENT = "event = torch.cuda.Event(); event.record()"
ON_A_SIDE_STREAM = "with torch.cuda.stream(torch.cuda.Stream()): " + ALL_REDUCE
NOT_FOR_THE_OP = {
    "an event before it": (LONG_KERNEL + EVENT, ALL_REDUCE, "event.synchronize()"),
    "an event before its wait": (
        "pass",
        "work = dist.all_reduce(t, async_op=True)",
        f"{LONG_KERNEL}{EVENT}; work.wait(); event.synchronize()",
    ),
    "an event before the wait for its batch": (
        "pass",
        "with dist._coalescing_manager(device=t.device, async_ops=True) as batch: dist.all_reduce(t)",
        f"{LONG_KERNEL}{EVENT}; batch.wait(); event.synchronize()",
    ),
    "another stream": ("pass", ON_A_SIDE_STREAM, LONG_KERNEL + "torch.cuda.current_stream().synchronize()"),
    "a tensor of another stream": ("pass", ON_A_SIDE_STREAM, LONG_KERNEL + "t[0].item()"),
    "a tensor on the CPU": ("pass", ALL_REDUCE, "[(flag_.item(), time.sleep(0.01)) for _ in range(700)]"),
}


@pytest.mark.parametrize(("before", "op", "between"), NOT_FOR_THE_OP.values(), ids=NOT_FOR_THE_OP)
def test_a_wait_that_is_not_for_the_op_is_no_cycle(gpu_job, before, op, between):
    job = gpu_job(THROUGH_GLOO.format(before=before, op=op, between=between), stall_after=3, action="stop")
    assert job.wait() == 0 and "wedgewatch:" not in job.log, job.log


IDLE_SERVER = """
groups, side = [dist.new_group(), dist.new_group()], torch.cuda.Stream()
answer = torch.ones(1, device=device)
for sender, group in enumerate(groups):  # connects them
    (dist.send if rank == sender else dist.recv)(t, 1 - rank, group=group)
torch.cuda.synchronize()
def submit():
    torch.cuda.set_device(device); time.sleep(6)
    with torch.cuda.stream(side):
        dist.send(t, 1, group=groups[0])
if rank == 0:
    threading.Thread(target=submit).start()
dist.recv(answer, 1 - rank, group=groups[1 - rank])
{sync}
if rank == 1:
    dist.send(t, 0, group=groups[1])
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("sync", ["torch.cuda.current_stream().synchronize()", "answer.item()"])
def test_ranks_that_wait_for_another_threads_first_send_are_no_cycle(gpu_job, sync):
    job = gpu_job(IDLE_SERVER.format(sync=sync), stall_after=3, action="stop")
    assert job.wait() == 0 and "wedgewatch:" not in job.log, job.log


def test_a_send_that_has_passed_a_receive_does_not_hide_it(gpu_job):
    job = gpu_job(
        """
        side = torch.cuda.Stream()
        for sender in range(3):  # connects them
            if rank == sender:
                dist.send(t, (rank + 1) % 3)
            elif rank == (sender + 1) % 3:
                dist.recv(t, sender)
            torch.cuda.synchronize()
        ww.set_pending(1)
        dist.recv(t, (rank - 1) % 3)
        if rank == 0:
            with torch.cuda.stream(side):
                dist.send(t, 1)
        if rank == 1:  # it skips its send
            dist.recv(t, 0)
        torch.cuda.current_stream().synchronize()
        """,
        ranks=3,
    )
    verdict = job.alarm(complete=True)
    assert (verdict.cause, verdict.culprits) == ("cycle", [0, 1, 2]), job.log
