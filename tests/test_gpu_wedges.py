"""Wedges below Python. There is no GPU here: the evidence is constructed, and the CUDA calls are stand-ins."""

import constructed
from constructed import Builder
from harness import mentions, process, roles

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.evidence.stacks import Frame


def test_all_ranks_in_one_collective_with_spinning_gpus():
    verdict = analyze(constructed.all_in_one_collective())
    assert (verdict.verdict, verdict.cause, verdict.culprits) == ("deadlock", "below_python", [])
    assert mentions(verdict.ruled_out, "Disagreement", "identical") and mentions(
        verdict.ruled_out, "Long compute"
    )
    assert mentions(verdict.next_steps, "CUDA_ENABLE_USER_TRIGGERED_COREDUMP=1")
    assert mentions(verdict.evidence, "constructed")


def test_a_host_sync_with_spinning_gpus_is_a_deadlock_at_its_line():
    verdict = analyze(constructed.host_sync("spinning", "spinning", "spinning"))
    assert (verdict.verdict, verdict.cause, verdict.severity) == ("deadlock", "host_sync", "critical")
    assert "Tensor.item at sampler.py:88" in verdict.summary and verdict.culprits == []


def test_a_host_sync_with_computing_gpus_is_only_a_warning():
    verdict = analyze(constructed.host_sync("computing", "spinning", "spinning"))
    assert (verdict.verdict, verdict.cause, verdict.culprits, verdict.severity) == (
        "straggler",
        "computing",
        [0],
        "warning",
    )


def test_a_host_sync_without_gpu_samples_is_weak_and_says_so():
    verdict = analyze(constructed.host_sync())
    assert (verdict.confidence, verdict.severity) == ("weak", "warning") and mentions(
        verdict.missing, "GPU samples"
    )


def test_a_wedge_inside_a_graph_names_the_replay_and_the_sync():
    verdict = analyze(constructed.graph_replay())
    assert (verdict.verdict, verdict.cause, verdict.culprits) == ("deadlock", "graph_replay", [])
    assert mentions(
        verdict.evidence, "CUDAGraph.replay at runner.py:210", "Stream.synchronize at runner.py:231"
    )
    assert mentions(verdict.evidence, "leave no stamps") and mentions(
        verdict.evidence, "6 by rank 1, 5 by ranks 0, 2"
    )


def test_a_launch_behind_a_full_queue_is_a_wait_on_the_device():
    verdict = analyze(constructed.full_launch_queue())
    assert (verdict.verdict, verdict.culprits) == (
        "deadlock",
        [],
    ) and "kernel launch at layers.py:19" in verdict.summary


def test_the_rank_whose_device_completed_less_is_the_straggler():
    verdict = analyze(constructed.stalled_device())
    assert (verdict.verdict, verdict.cause, verdict.culprits) == ("straggler", "device", [2])


def test_a_host_sync_waits_for_the_rank_that_never_enqueued_the_op():
    job = Builder(3, "nccl")
    job.collective()
    job.collective([0, 2])
    job.collective([0, 2])
    job.call([0, 2], "Tensor.item", "sync", "sampler.py:88")
    job.stack(1, Frame("tokenize", "serve.py", 12), active=False)
    job.gpus("spinning", "idle", "spinning")
    verdict = analyze(job.finish())
    assert (
        roles(verdict) == {0: "waiter", 1: "culprit", 2: "waiter"}
        and process(verdict, 1).site == "serve.py:12"
    )
    assert "Tensor.item, behind all_reduce #2" in verdict.summary


def test_a_mismatch_that_was_only_enqueued_shows_at_the_next_sync():
    job = Builder(3, "nccl")
    job.collective([0, 1], nbytes=2048)
    job.collective([2], nbytes=265)
    job.collective()
    job.call(job.ranks, "Tensor.item", "sync", "sampler.py:88")
    verdict = analyze(job.finish())
    assert (verdict.cause, verdict.culprits, verdict.first_difference.seq) == ("mismatch", [2], 1)


def test_steps_that_advance_on_a_working_gpu_and_produce_nothing_are_a_livelock():
    job = Builder(2, "nccl")
    for _ in range(100):
        job.collective()
        job.call(job.ranks, "Tensor.item", "sync", "sampler.py:88", blocks=False)
        job.now += 0.25
    job.gpus("computing", "computing")
    verdict = analyze(job.finish(after=0))
    assert (verdict.verdict, verdict.alarm, verdict.severity) == ("livelock", True, "warning")


STAND_IN_CUDA = """
    import types
    class OnDevice(torch.Tensor):
        is_cuda = True
        get_device = lambda self: 3
    torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(uuid=f"uuid-of-{index}")
    torch.cuda.synchronize = lambda: None
    torch.cuda.CUDAGraph.replay = lambda graph: None
    plain_item = torch.Tensor.item
    flag("no cuda"); await_flag("initialise")
    assert torch.Tensor.item is plain_item
    torch.cuda.is_initialized = lambda: True
    while torch.cuda.CUDAGraph.replay.__code__.co_filename == __file__:
        time.sleep(0.02)
    value = torch.ones(1).as_subclass(OnDevice)
    assert value.item() == 1 and value.cpu().tolist() == [1] and value.to("cpu") is not None  # syncs
    assert t.sum().item() == 4 and value.to(torch.float64).dtype == torch.float64
    torch.cuda.CUDAGraph.replay(None)  # replay
    torch.cuda.synchronize()
    assert torch.compile(lambda x: torch.Tensor.cpu(x.to(torch.float64)) + 1, fullgraph=True, backend="eager")(t).tolist() == [2] * 4
    torch.nn.UninitializedParameter().to(torch.float64)  # allowed by a list of the methods as they were
    assert torch.Tensor.item in {plain_item} and bool(t[0]) and torch.Tensor.cpu(t) is t
    flag(rank); forever()
"""


def test_host_syncs_are_stamped_once_cuda_is_initialised_and_only_on_device_tensors(launch):
    job = launch(STAND_IN_CUDA, ranks=1)
    job.await_flag("no cuda")
    first_beat = job.recordings()[0].heartbeat
    job.poll(lambda: job.recordings()[0].heartbeat > first_beat + 0.6, "two heartbeats")
    job.flag("initialise")
    job.await_flag(0)
    (rank,) = job.evidence().processes
    stamps = list(
        dict.fromkeys(
            (op.name, op.site.rpartition("/")[2]) for op in rank.recording.ops if op.kind != "setup"
        )
    )
    syncs = [(f"Tensor.{name}", job.site("syncs")) for name in ("item", "cpu", "tolist", "to")]
    assert stamps[:5] == [*syncs, ("CUDAGraph.replay", job.site("replay"))]
    assert [name for name, _ in stamps[5:]] == ["cuda.synchronize"]
    assert rank.gpu_uuids == ["GPU-uuid-of-3"] and not rank.recording.switched_off
