"""A kernel of rank 1 takes long. Device marks must name the rank if it never ends, and let it be if it works.

Each job calls `held()` once a step, and rank 1's GPU is held up there in the third.
"""

import os
import signal
import textwrap

import pytest
from harness import mentions, process

pytestmark = pytest.mark.gpu_each

LOOP = """
def held():
    if step == 2 and rank == 1:
        gpulab.kernel({kernel})
def sync():
    event = torch.Event()
    event.record()
    event.synchronize()
big = torch.ones(1 << 24, device=device)
{set_up}
for step in range({steps}):
    ww.set_pending(int(step > 1))
{body}
    ww.progress()
    if step < 2:
        torch.cuda.synchronize()
torch.cuda.synchronize()
ww.set_pending(0)
"""
ENDLESS, COMPUTES = "gpulab.FOREVER", "7000, computes=True"
NCCL2 = {"TORCH_DIST_USE_NCCL2": "1"}
BUFFERED = {"GPULAB_BUFFER_SENDS": "1"}

BETWEEN = "dist.broadcast(t, 0)  # last\nheld()\ndist.all_reduce(t)  # next\n"
PIPELINE = """
if rank > 0:
    dist.recv({0}, rank - 1)  # last
held()
if rank < world - 1:
    dist.send({0}, rank + 1)  # next
if rank == world - 1:
    dist.send({0}, 0)
if rank == 0:
    dist.recv({0}, world - 1)
sync()
"""
SIDE_STREAM = """
dist.all_reduce(t)  # last
held()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    dist.all_reduce(big, group=other)  # next
torch.cuda.current_stream().wait_stream(side)
dist.broadcast(t, 0)
sync()
"""
POSTED_AHEAD = """
if rank == 1:
    with torch.cuda.stream(side):
        dist.recv(big, 0, group=other)
dist.all_reduce(t)
held()
dist.all_reduce(t)  # next
if rank == 0:
    dist.send(big, 1, group=other)
sync()
"""
OTHER = "side, other = torch.cuda.Stream(), dist.new_group()"
CONNECTED = OTHER + "\nif rank < 2:\n    (dist.recv if rank else dist.send)(big, 1 - rank, group=other)"
ENGINE = """
from types import SimpleNamespace
from wedgewatch.recorder.engines import collectives
group, flags = SimpleNamespace(unique_name="tp", ranks=list(range(world))), gpulab.Flags("tp")
before, calls = collectives.on_coordinator("all_reduce"), iter(range(1, 99))
def all_reduce():
    with before(group, t):  # next
        number = next(calls)
        flags.write(rank, number)
        for peer in range(world):
            flags.wait(peer, number)
dist.all_reduce(t)
"""
# name: set-up, one step, steps, environment
JOBS = {
    "between collectives": ("", BETWEEN + "sync()", 4, {}),
    "between collectives, with no count": ("", BETWEEN + "sync()", 4, NCCL2),
    "between collectives, in the Python stamp": ("", BETWEEN + "sync()", 4, {"WEDGEWATCH_STAMP": "python"}),
    "before an async op": ("", "held()\ndist.all_reduce(t, async_op=True).wait()  # next\nsync()", 4, {}),
    "in a pipeline stage": ("", PIPELINE.format("big"), 4, {}),
    "in a pipeline stage, with no count": ("", PIPELINE.format("big"), 4, NCCL2),
    "in a pipeline of small messages": ("", PIPELINE.format("t"), 4, BUFFERED),
    "before a copy to the host": ("", "dist.all_reduce(t)  # last\nheld()\nt.cpu()", 4, {}),
    "before a collective and a copy": ("", BETWEEN + "t.cpu()", 4, {}),
    "behind a queue full of ops": ("", BETWEEN, 1500, {}),
    "behind a queue full of ops, with no count": ("", BETWEEN, 1500, NCCL2),
    "behind a queue full of kernels": (
        "",
        "held()\nfor _ in range(1500): t.add_(1)\ndist.all_reduce(t)",
        4,
        {},
    ),
    "before a side stream": (OTHER, SIDE_STREAM, 4, {}),
    "with a receive posted ahead": (CONNECTED, POSTED_AHEAD, 4, {}),
    "before an engine's own collective": (ENGINE, "all_reduce()\nheld()\nall_reduce()\nsync()", 4, {}),
}
QUICK = ("between collectives", "in a pipeline stage, with no count")


def start(gpu_job, name, kernel, **settings):
    set_up, body, steps, env = JOBS[name]
    program = LOOP.format(kernel=kernel, set_up=set_up, steps=steps, body=textwrap.indent(body, "    "))
    return gpu_job(program, ranks=3, env=env, **settings)


def only_warns(job):
    return all("so this is a warning" in line for line in job.log.splitlines() if "ALARM" in line)


def answer(verdict):
    return verdict.verdict, verdict.cause, verdict.culprits, verdict.severity


def test_a_rank_is_not_placed_at_the_line_of_its_peers_transfer(gpu_job):
    body = """
if rank == 1:
    dist.recv(big, 0)  # own
    held(); sync()
    dist.send(big, 0)
else:
    dist.send(big, 1)
    dist.recv(big, 1)  # peer
sync()
"""
    job = gpu_job(LOOP.format(kernel=ENDLESS, set_up="", steps=4, body=textwrap.indent(body, "    ")))
    verdict = job.alarm(complete=True)
    assert answer(verdict) == ("straggler", "device", [1], "critical"), job.log
    assert job.site("peer") in verdict.summary and process(verdict, 1).site == job.site("own")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu_quick] * (name in QUICK)) for name in JOBS]
)
def test_an_endless_kernel_is_named_with_the_ops_around_it(gpu_job, name):
    job = start(gpu_job, name, ENDLESS)
    verdict = job.alarm(complete=True)
    assert answer(verdict) == ("straggler", "device", [1], "critical"), job.log
    told, program = [verdict.summary, *verdict.evidence], job.program.read_text()
    for marker, word in (("last", "after"), ("next", "before")):
        if f"# {marker}" in program:
            assert mentions(told, f"{word} ", job.site(marker)), told
    job.await_log("ALARM")
    assert "ank 1 " in job.log.partition("ALARM")[2].splitlines()[0], job.log


@pytest.mark.parametrize("name", JOBS)
def test_a_long_kernel_that_computes_is_a_warning_at_most(gpu_job, name):
    job = start(gpu_job, name, COMPUTES, action="stop", stop_after=3)
    assert job.wait() == 0, job.log
    assert only_warns(job) and "is off" not in job.log, job.log


ON_ANOTHER_GPU = """
dist.all_reduce(t); torch.cuda.synchronize()
with torch.cuda.device(5 if rank == 1 else 0):
    other = torch.ones(8, device="cuda")
    if rank == 1:
        gpulab.kernel({kernel})
    ww.set_pending(1)
    other.cpu()
dist.all_reduce(t); t.cpu()
ww.set_pending(0)
"""


@pytest.mark.simulator_only("it needs six GPUs")
def test_a_rank_that_computes_on_a_second_gpu_is_not_stopped(gpu_job):
    program = ON_ANOTHER_GPU.format(kernel="9000, computes=True")
    job = gpu_job(program, ranks=3, action="stop", stop_after=1)
    assert job.wait() == 0 and "(device" not in job.log and "computing" in job.log, job.log


@pytest.mark.simulator_only("it needs six GPUs")
def test_an_endless_kernel_on_a_second_gpu_is_named(gpu_job):
    verdict = gpu_job(ON_ANOTHER_GPU.format(kernel=ENDLESS), ranks=3).alarm(complete=True)
    assert answer(verdict) == ("straggler", "device", [1], "critical")


def test_gpus_that_work_through_a_long_queue_are_a_warning_at_most(gpu_job):
    program = """
        dist.all_reduce(t); torch.cuda.synchronize()
        for _ in range(70):
            gpulab.kernel(100)
            dist.all_reduce(t)
        ww.set_pending(1)
        torch.cuda.synchronize()
        ww.set_pending(0)
        """
    job = gpu_job(program, ranks=3, action="stop", stop_after=1)
    assert job.wait() == 0 and "lost_work" not in job.log and "computing" in job.log, job.log


def test_without_marks_the_verdict_names_nobody_and_says_what_it_lacks(gpu_job):
    verdict = start(gpu_job, "between collectives", ENDLESS, device_marks="off").alarm(complete=True)
    assert answer(verdict) == ("deadlock", "host_sync", [], "critical")
    assert mentions(verdict.missing, "device_marks")


GRAPH = """
gate, tp = gpulab.Gate(), [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
dist.all_reduce(t); dist.all_reduce(t, group=tp); dist.broadcast(t, 0)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
{captured}
for step in range({steps}):
    ww.set_pending(int(step > 0))
    if step == 2 and rank == 1:
        {fault}
    graph.replay()  # replay
    gate.close() if step == 2 and {once} and not torch.cuda.synchronize() else None
    {after}
    if step < 2:
        torch.cuda.synchronize()
    ww.progress()
torch.cuda.synchronize()
ww.set_pending(0)
"""
IN_THE_MIDDLE = """
for layer in range(40):
    dist.all_reduce(t, group={group})
dist.all_reduce(t, group={group})  # last
gpulab.kernel({kernel}, gate=gate)
dist.all_reduce(t, group={group})  # next
"""


def graphed(gpu_job, captured, fault="gate.open()", after="torch.cuda.synchronize()", steps=4, **settings):
    text = {"captured": textwrap.indent(captured, "    "), "fault": fault, "after": after, "steps": steps}
    return gpu_job(GRAPH.format(once=settings.get("action") == "stop", **text), ranks=4, **settings)


@pytest.mark.parametrize(
    "after, steps",
    [pytest.param("t.cpu()", 4, marks=pytest.mark.gpu_quick), ("pass", 2000)],
    ids=["in step", "far ahead"],
)
def test_marks_in_graphs_name_the_rank_and_the_op_inside(gpu_job, after, steps):
    captured = IN_THE_MIDDLE.format(group=None, kernel=ENDLESS)
    job = graphed(gpu_job, captured, after=after, steps=steps, device_marks="graphs")
    verdict = job.alarm(complete=True)
    assert answer(verdict) == ("straggler", "device", [1], "critical"), job.log
    assert all(job.site(marker) in verdict.summary for marker in ("replay", "last", "next")), verdict.summary
    assert process(verdict, 1).site == job.site("next") and not mentions(verdict.missing, "graphs")


@pytest.mark.parametrize("group, culprits", [(None, []), ("tp", [0, 1])])
def test_eager_marks_name_the_replay_and_the_ranks_inside_it(gpu_job, group, culprits):
    captured = IN_THE_MIDDLE.format(group=group, kernel=ENDLESS)
    job = graphed(gpu_job, captured, after="dist.all_reduce(t); t.cpu()")
    verdict = job.alarm(complete=True)
    assert answer(verdict) == ("deadlock", "graph_replay", culprits, "critical"), job.log
    assert job.site("replay") in verdict.summary and mentions(verdict.missing, "device_marks=graphs")


@pytest.mark.parametrize("mode", ["eager", "graphs"])
@pytest.mark.parametrize(
    "captured, fault",
    [
        ("dist.all_reduce(t)", f"gpulab.kernel({ENDLESS})"),
        (f"gpulab.kernel({ENDLESS}, gate=gate)", "gate.open()"),
        (f"dist.all_reduce(t)\ngpulab.kernel({ENDLESS}, gate=gate)", "gate.open()"),
    ],
    ids=["before the replay", "in a graph without ops", "after the last op"],
)
def test_a_rank_that_is_at_another_replay_than_its_peers_is_named(gpu_job, mode, captured, fault):
    job = graphed(gpu_job, captured, fault, "dist.all_reduce(t); t.cpu()", device_marks=mode)
    verdict = job.alarm(complete=True)
    assert answer(verdict) == ("straggler", "device", [1], "critical"), job.log
    assert job.site("replay") in verdict.summary


@pytest.mark.parametrize("mode", ["eager", "graphs"])
def test_a_long_kernel_in_a_graph_is_a_warning_at_most(gpu_job, mode):
    captured = IN_THE_MIDDLE.format(group="tp", kernel=COMPUTES)
    job = graphed(gpu_job, captured, device_marks=mode, action="stop", stop_after=3)
    assert job.wait() == 0 and only_warns(job), job.log


HANDED_OVER = """
flags = gpulab.Flags("stages")
for step in range(1, 5):
    ww.set_pending(int(step > 2))
    if rank == 0:
        if step == 3:
            {fault}
        flags.write(0, step)
    elif rank == 1:
        flags.wait(0, step)
        dist.send(t, 2)
    else:
        dist.recv(t, 1)
    torch.cuda.synchronize()
    ww.progress()
forever()
"""


@pytest.mark.parametrize("fault", ["forever()", f"gpulab.kernel({ENDLESS})"])
def test_a_gpu_that_waits_out_of_sight_is_not_blamed(gpu_job, fault):
    verdict = gpu_job(HANDED_OVER.format(fault=fault), ranks=3).alarm(complete=True)
    assert verdict.culprits in ([], [0]), verdict.summary


@pytest.mark.simulator_only("it rests on a small send being buffered")
@pytest.mark.parametrize("env", [{}, NCCL2], ids=["nccl", "nccl2"])
def test_a_job_that_needs_its_send_to_be_buffered_is_no_cycle(gpu_job, env):
    program = """
        for step in range(4):
            if rank == 0:
                dist.send(t, 1)
                gpulab.kernel(5000 * (step == 3))
            dist.all_reduce(t) if step else None
            if rank == 1:
                dist.recv(t, 0)
            torch.cuda.synchronize()
        """
    job = gpu_job(program, env=env | BUFFERED, stall_after=30)
    assert job.wait() == 0 and "wedgewatch" not in job.log, job.log


def test_the_marks_of_a_stopped_process_are_read(gpu_job):
    job = start(gpu_job, "between collectives", ENDLESS, stall_after=600)

    def last_marks():
        recordings = job.recordings()
        ops = [[op for op in recordings[rank].ops if op.name == "all_reduce"] for rank in range(3)]
        return [(len(each), each[-1].mark) for each in ops if each]

    expected = [(3, "reached"), (3, "ahead"), (3, "reached")]
    job.pid(2)
    job.look_until(lambda verdict: len(verdict.processes) > 2 and last_marks() == expected)
    os.kill(job.pid(1), signal.SIGSTOP)
    assert last_marks() == expected


def test_a_rank_that_exits_before_its_gpu_has_reached_an_op_is_a_dead_rank(gpu_job):
    program = """
        for step in range(4):
            ww.set_pending(1)
            gpulab.kernel(gpulab.FOREVER if (step, rank) == (3, 1) else 0)
            dist.all_reduce(t)
            if (step, rank) == (3, 1):
                sys.exit(0)
            torch.cuda.synchronize()
            ww.progress()
        """
    assert answer(gpu_job(program, ranks=3, stall_after=600).alarm())[:3] == ("dead_rank", "exited", [1])


def test_the_ranks_of_the_only_replica_that_stands_in_a_replay_are_named(gpu_job):
    captured = textwrap.indent(IN_THE_MIDDLE.format(group="tp", kernel=ENDLESS), "    ")
    text = GRAPH.format(captured=captured, fault="gate.open()", after="t.cpu()", steps=4, once=False)
    text = text.replace("ww.set_pending(int(step > 0))", "ww.set_pending(int(step > 0), rank // 2)")
    text = text.replace("ww.progress()", "ww.progress(1, rank // 2)")
    text = text.replace("ww.set_pending(0)", "ww.set_pending(0, rank // 2); forever()")
    verdict = gpu_job(text, ranks=4).alarm(complete=True)
    assert answer(verdict) == ("deadlock", "graph_replay", [0, 1], "critical")


def test_a_gpu_that_stalls_the_other_replicas_too_gets_the_one_alarm(gpu_job):
    body = "    if step == 2 and rank == 1:\n        flags.wait(0, at_least=1)\n    dist.all_reduce(t); t[0].item()"
    set_up = "ww.install(replica=rank); flags = gpulab.Flags()"
    job = gpu_job(LOOP.format(kernel=ENDLESS, set_up=set_up, steps=5, body=body), 3)
    verdict = job.alarm(True)
    assert (verdict.cause, verdict.culprits, len(job.specimens())) == ("device", [1], 1), job.log
