"""What the hooks record on NCCL, and that a program can't tell that they are there."""

import json

import pytest
import torch_methods

BACKENDS = {"nccl": {}, "nccl2": {"TORCH_DIST_USE_NCCL2": "1"}}

OBSERVABLE = """
    import copy, json, pickle, warnings
    from torch.cuda import synchronize
    from torch.overrides import TorchFunctionMode
    warnings.simplefilter("ignore")
    dist.all_reduce(t)
    seen = {}

    def compiled(function, *args):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        graphs = []
        def backend(graph, inputs):
            graphs.append([str(node.target).split(" at 0x")[0] for node in graph.graph.nodes])
            return graph.forward
        torch.compile(function, backend=backend)(*args)
        return graphs, sum(torch._dynamo.utils.counters["graph_break"].values())

    def converts(x):
        return torch.Tensor.to((x + 1).to(torch.half), torch.float).cpu().cuda() * 2

    def syncs(x):
        x = x + x[0].item()
        torch.cuda.synchronize()
        x = x * 2
        synchronize()
        torch.accelerator.synchronize()
        torch.cuda.current_stream().synchronize()
        event = torch.cuda.Event()
        event.record()
        event.synchronize()
        return x + 1

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(t)

    def communicates(x):
        dist.all_reduce(x)
        x = x + 1
        graph.replay()
        return x * 2

    for default in ("cpu", "cuda"):
        with torch.device(default):
            for function in (converts, syncs, communicates):
                seen[f"{function.__name__} on {default}"] = compiled(function, t)

    methods = [getattr(torch.Tensor, name) for name in ("item", "to", "cpu", "tolist", "__bool__", "nonzero")]
    methods += [synchronize, torch.cuda.Stream.synchronize, torch.cuda.Event.synchronize, torch.cuda.CUDAGraph.replay]
    seen["pickles"] = [pickle.loads(pickle.dumps(method)) is method is copy.deepcopy(method) for method in methods]

    calls = []
    class Logs(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append((function.__name__, type(function).__name__))
            return function(*args, **(kwargs or {}))
    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append((function.__name__, function is getattr(torch._C.TensorBase, function.__name__, None)))
            return super().__torch_function__(function, types, args, kwargs)
    with Logs():
        t[0].item(), t.cpu(), t.to("cpu"), dist.all_reduce(t), graph.replay(), synchronize()
    sub = t.as_subclass(Subclass)
    sub[0].item(), sub.tolist(), bool(sub[0])
    seen["calls"] = calls
    (folder / "seen.json").write_text(json.dumps(seen))
"""


@pytest.mark.gpu_quick
def test_compiling_pickling_modes_and_subclasses_are_as_without_the_hooks(gpu_job):
    jobs = [gpu_job(OBSERVABLE, ranks=1, watched=watched, stall_after=600) for watched in (False, True)]
    assert [job.wait() for job in jobs] == [0, 0], jobs[0].log + jobs[1].log
    without, with_hooks = (json.loads((job.folder / "seen.json").read_text()) for job in jobs)
    assert with_hooks == without and all(without["pickles"]) and without["converts on cuda"][0]
    assert "wedgewatch" not in jobs[1].log


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_thread_makes_an_illegal_call_during_a_capture(gpu_job, backend):
    job = gpu_job(
        """
        from wedgewatch.recorder import layout, state
        torch.distributed.all_reduce(t)
        graph, words = torch.cuda.CUDAGraph(), state.tables.ring.words
        with torch.cuda.graph(graph):
            dist.all_reduce(t)
            start = words[layout.HEARTBEAT]
            while words[layout.HEARTBEAT] < start + 2e9:  # the heartbeat reads all that it ever does
                time.sleep(0.05)
            dist.broadcast(t, 0)
        graph.replay()
        assert gpulab.illegal_calls() == 0
        """,
        env=BACKENDS[backend],
    )
    assert job.wait() == 0 and "wedgewatch" not in job.log, job.log


COUNTED = """
    import torch.distributed._functional_collectives as functional
    peer = 1 - rank
    def exchange():
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, t, peer), dist.P2POp(dist.irecv, t.clone(), peer)]):
            work.wait()
    dist.all_reduce(t)
    exchange()
    graph, from_cpp, unused = (torch.cuda.CUDAGraph() for _ in range(3))
    with torch.cuda.graph(graph):
        dist.all_reduce(t); dist.all_reduce(t); dist.broadcast(t, 1)  # captured
    with torch.cuda.graph(from_cpp):
        functional.wait_tensor(functional.all_reduce(t, "sum", dist.group.WORLD))
    if rank == 0:
        with torch.cuda.graph(unused):
            dist.all_reduce(t)
    if rank == 0:
        graph.replay()
    else:
        dist.all_reduce(t); dist.all_reduce(t); dist.broadcast(t, 1)
    flag(f"digest {rank}"); await_flag("go on")
    from_cpp.replay()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        dist.all_reduce(t)  # side
    work = dist.all_reduce(t, async_op=True)  # waited elsewhere
    with torch.cuda.stream(side):
        work.wait()
    dist.all_reduce(t, async_op=True).wait()  # waited here
    torch.cuda.synchronize()
    if rank == 0:
        dist.all_reduce(t); dist.batch_isend_irecv([dist.P2POp(dist.irecv, t, 1)])
    flag(rank); forever()
"""


@pytest.mark.simulator_only("real NCCL wants an op to be captured on all ranks or on none")
@pytest.mark.parametrize("stamp", ["c", "python"])
@pytest.mark.parametrize("backend", [pytest.param("nccl", marks=pytest.mark.gpu_quick), "nccl2"])
def test_ops_are_counted_in_the_order_in_which_they_run(gpu_job, backend, stamp):
    job = gpu_job(COUNTED, env=BACKENDS[backend], stamp=stamp, stall_after=600)
    job.await_flag("digest 0", "digest 1")
    replayed, eager = (job.recordings()[rank].groups[0] for rank in (0, 1))
    assert (replayed.entered, replayed.digest) == (4, eager.digest)
    job.flag("go on")
    job.await_flag(0, 1)
    completed = 8 if backend == "nccl" else None

    def counts():
        return [
            (r.groups[0].entered, r.groups[0].hidden, r.groups[0].completed)
            for r in map(job.recordings().get, (0, 1))
        ]

    job.poll(lambda: counts() == [(9, 0, completed), (8, 0, completed)], "the counts")
    recording = job.recordings()[0]
    ops = {op.seq: op for op in recording.ops if op.kind == "collective"}
    assert [(op.name, op.nbytes, op.peer, op.replayed) for op in (ops[2], ops[3], ops[4], ops[5])] == [
        ("all_reduce", 16, None, True),
        ("all_reduce", 16, None, True),
        ("broadcast", 16, 1, True),
        ("all_reduce", 16, None, True),
    ]
    assert ops[4].site.endswith(job.site("captured"))
    assert ops[1].stream == ops[7].stream != ops[6].stream
    assert [ops[seq].state for seq in (6, 7, 8)] == ["enqueued", "open", "enqueued"]
    assert [(op.batched, op.state) for op in recording.ops if op.kind in ("send", "recv")] == [
        (True, "enqueued"),
        (True, "enqueued"),
        (True, "open"),
    ]
    receives = next(channel for channel in recording.channels if channel.kind == "recv")
    assert (receives.entered, receives.completed) == (2, completed and 1)
    assert not recording.switched_off


ORDERED = """
    other, side, graph = dist.new_group(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    dist.all_reduce(t); dist.all_reduce(t, group=other)
    with torch.cuda.graph(graph):
        main = torch.cuda.current_stream()
        work = dist.all_reduce(t, async_op=True)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            dist.all_reduce(t.clone(), group=other)
        work.wait()
        main.wait_stream(side)
        dist.all_reduce(t)
    graph.replay()
    flag(rank); forever()
"""


@pytest.mark.parametrize("stamp", ["c", "python"])
def test_a_replay_has_the_order_in_which_its_ops_were_captured(gpu_job, stamp):
    job = gpu_job(ORDERED, stamp=stamp, stall_after=600)
    job.await_flag(0, 1)
    ops = [op for op in job.recordings()[0].ops if op.replayed]
    assert [(op.place, op.branch, op.joined) for op in ops] == [(1, 0, 3), (2, 1, 3), (3, 0, 4)]
    assert len({(op.number, op.posted) for op in ops}) == 1


@pytest.mark.parametrize(
    "backend, first_op", [("nccl", "dist.all_reduce(t)"), ("nccl", "dist.barrier()"), ("gloo", "t.add_(1)")]
)
def test_a_rank_is_tied_to_its_gpu_without_any_sync(gpu_job, backend, first_op):
    job = gpu_job(
        f"""
        {first_op}
        (folder / f"uuid-{{rank}}").write_text(f"GPU-{{torch.cuda.get_device_properties(device).uuid}}")
        flag(rank); forever()
        """,
        backend=backend,
    )
    job.await_flag(0, 1)
    expected = {rank: [(job.folder / f"uuid-{rank}").read_text()] for rank in (0, 1)}

    def tied():
        return {p.rank: p.gpu_uuids for p in job.evidence().processes if p.rank is not None}

    job.poll(lambda: tied() == expected, "each rank's GPU")


@pytest.mark.gpu_quick
def test_every_method_of_this_torchs_process_groups_is_stamped_or_listed(gpu_job):
    job = gpu_job(
        f"import runpy; runpy.run_path({torch_methods.__file__!r})['check']()", ranks=0, watched=False
    )
    assert job.wait() == 0, job.log


FAULTY = """
    from wedgewatch.recorder import marks, state, torch_device, torch_streams
    class Broken(dict):
        def get(self, *_): raise ZeroDivisionError
        __lt__ = get
    dist.all_reduce(t)
    event, stream, graph = torch.cuda.Event(), torch.cuda.current_stream(), torch.cuda.CUDAGraph()
    gpulab.kernel(300)
    {fault}
    {calls}
    assert ["ZeroDivisionError" in why for why in state.off.values()] == [True], state.off
"""
FAULTS = {
    "record": (
        "torch_device.MOST_EVENTS = Broken()",
        "event.record(); event.synchronize(); assert stream.query()",
    ),
    "a stream's sync": ("torch_streams._numbers = Broken()", "stream.synchronize(); assert stream.query()"),
    "an event's sync": (
        "torch_device._recorded = Broken()",
        "event.record(); event.synchronize(); assert stream.query()",
    ),
    "a captured op": (
        "marks.current_place = lambda device=None, real=marks.current_place: 1 / 0 if device is None else real(device)",
        "with torch.cuda.graph(graph): dist.all_reduce(t)\n    assert state.tables.ring.status['counts_lost']",
    ),
}


@pytest.mark.parametrize(("fault", "calls"), FAULTS.values(), ids=FAULTS)
def test_a_fault_in_a_hook_does_not_reach_the_program(gpu_job, fault, calls):
    job = gpu_job(FAULTY.format(fault=fault, calls=calls), ranks=1, stall_after=600)
    assert job.wait() == 0 and job.log.count("is off, and the job runs on") == 1, job.log


def test_an_event_is_recorded_on_the_stream_that_was_meant_and_a_wrong_call_is_torchs_to_refuse(gpu_job):
    job = gpu_job(
        """
        dist.all_reduce(t)
        side, events = torch.cuda.Stream(), [torch.cuda.Event() for _ in range(4)]
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            gpulab.kernel(gpulab.FOREVER)
            events[0].record()
        events[1].record(side); events[2].record(stream=side); events[3].record()
        events[3].synchronize()
        assert [event.query() for event in events] == [False, False, False, True]
        try:
            events[0].record(side, side)
        except TypeError:
            flag("refused")
        forever()
        """,
        ranks=1,
        stall_after=600,
    )
    job.await_flag("refused")
    assert not job.recordings()[0].switched_off
