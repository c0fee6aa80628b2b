"""Collectives that torch issues from C++, and compiled programs."""

import pytest
from harness import needs_recent_gloo, process, roles

DDP = """
    import torch._dynamo  # or an older DDP would, for seconds, after its first op
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for step in range(10**9):
        if rank == 1 and step == 5:
            FAULT  # fault
        model(t).sum().backward()  # backward
        time.sleep(0.02)
"""


@pytest.mark.parametrize("recorder", ["2000", "0"])
def test_ranks_in_ddps_reducer_wait_for_the_one_that_is_stuck(launch, recorder):
    job = launch(
        DDP.replace("FAULT", "forever()"),
        3,
        always_busy=1,
        stall_after=3,
        env={"TORCH_FR_BUFFER_SIZE": recorder},
    )
    verdict = job.alarm()
    assert (verdict.verdict, roles(verdict)) == ("straggler", {0: "waiter", 1: "culprit", 2: "waiter"})
    assert process(verdict, 0).site == job.site("backward")
    assert process(verdict, 0).waits_on == [process(verdict, 1).id]


@pytest.mark.parametrize(
    "fault", [pytest.param("dist.barrier()", marks=needs_recent_gloo), "dist.recv(t, 0)"]
)
def test_a_rank_that_leaves_ddps_step_for_another_op(launch, fault):
    job = launch(DDP.replace("FAULT", fault), 3, always_busy=1, stall_after=3)
    verdict = job.alarm()
    assert (verdict.verdict, verdict.culprits) == ("deadlock", [1] if "barrier" in fault else [0, 1])
    assert process(verdict, 1).site == job.site("fault")


def test_ddp_alone_is_progress_and_its_join_is_no_mismatch(launch):
    job = launch(
        """
        import torch._dynamo
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        with model.join():
            for step in range(2 + 5 * rank):
                model(t).sum().backward()
        flag(rank)
        time.sleep(2.5 if rank == 2 else 0)
        dist.barrier()
        while True:
            model(t).sum().backward(); time.sleep(0.02); flag("trains")
        """,
        ranks=3,
        always_busy=1,
        stall_after=4,
    )
    job.await_flag("trains")
    job.stays_quiet(5)
    verdict = job.look()
    assert (verdict.verdict, verdict.warnings) == ("healthy", [])


STEPS = {
    "functional collectives": """
import torch.distributed._functional_collectives as functional
def step(x):
    return functional.all_reduce(x, "sum", dist.group.WORLD) + 1
""",
    "a compiled graph": """
@torch.compile(fullgraph=True, backend="aot_eager")
def step(x):
    x = x * 2
    with ww.waiting("inside"), ww.grace("inside"):
        dist.all_reduce(x)
    ww.progress(); ww.set_pending(1); ww.note("a", 1); ww.agree("a", 1, step=1)
    return x + 1
assert step(torch.ones(4)).tolist() == [5.0] * 4
""",
    "FSDP": """
from torch.distributed.fsdp import fully_shard
model = fully_shard(torch.nn.Linear(4, 4), mesh=dist.device_mesh.init_device_mesh("cpu", (world,)))
def step(x):
    model(x).sum().backward()
""",
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_recent_gloo] * (name == "FSDP")) for name in STEPS]
)
def test_a_straggler_behind(launch, name):
    job = launch(
        STEPS[name]
        + """
for turn in range(9):
    if turn == 3:
        ww.set_pending(1)
        rank == 1 and forever()
    step(t)
"""
    )
    verdict = job.alarm()
    assert (verdict.verdict, roles(verdict)) == ("straggler", {0: "waiter", 1: "culprit"}), verdict
    assert process(verdict, 0).site.startswith("program.py:")


def test_an_op_after_a_graph_break_is_still_stamped(launch):
    job = launch("""
        @torch.compile(backend="eager")
        def step(x):
            x = x + 1
            (dist.send if rank else dist.recv)(x, 1 - rank)
            dist.barrier()
            return x * 2
        assert step(t).tolist() == [4.0] * 4
        flag(rank); forever()
    """)
    job.await_flag(0, 1)
    ops = [(op.name, op.state) for op in job.recordings()[0].ops if op.kind != "setup"]
    assert ops == [("recv", "done"), ("barrier", "done")]
