"""The paths that the engines take only on a GPU, on stand-ins that have the engines' names and shapes.

benchmarks/engines/on_simulator.py runs the real classes.
"""

import sys
from types import ModuleType
from types import SimpleNamespace as Plain

import pytest

import wedgewatch
from wedgewatch.collectors.jobs.run_folder import RunFolder
from wedgewatch.engines.sglang import waits as sglang
from wedgewatch.engines.vllm import waits as vllm
from wedgewatch.recorder import captures, state, torch_device, torch_streams
from wedgewatch.recorder.engines import common, hooks


class Tensor:
    dtype, is_cuda = "torch.bfloat16", True

    def __init__(self, nbytes=16):
        self.nbytes = nbytes

    def get_device(self):
        return 0


class Engine:
    """Puts classes where an engine has them, attaches an adapter's hooks, and reads the ring."""

    def __init__(self, run_dir, monkeypatch):
        self._run_dir, self._monkeypatch = run_dir, monkeypatch

    def has(self, module, parts, **members):
        self._monkeypatch.setitem(sys.modules, module, made := ModuleType(module))
        vars(made).update(members)
        for part in parts:
            present = tuple(
                hooks.Hook(**vars(hook) | {"optional": True}) for hook in part.hooks if hook.module == module
            )
            hooks.attach(hooks.Part(part.name, present), lambda _: True)
        return made

    @property
    def recording(self):
        (job,) = RunFolder(self._run_dir).jobs()
        return job.look(tail=64).processes[0].recording

    @property
    def ops(self):
        return [(op.name, op.group, op.seq) for op in self.recording.ops]


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.setenv(hooks.WARNED, "")
    monkeypatch.setattr(torch_device, "_devices_with_ops", {0})
    monkeypatch.setattr(torch_streams, "current_stream", lambda _: 0)
    wedgewatch.install(run_dir=tmp_path)
    state.publish(rank=1, world_size=4)
    yield Engine(tmp_path, monkeypatch)
    off = dict(state.off)
    wedgewatch.uninstall()
    assert not off


class Coordinator:
    rank, ranks, rank_in_group, device = 1, (1, 3), 0, Plain(type="cuda", index=0)

    def __init__(self, name):
        self.unique_name = name


def sglang_group(engine):
    class GroupCoordinator(Coordinator):
        def all_reduce(self, input_, branch=None):
            return branch and getattr(self, branch)(input_)

        def _flashinfer_allreduce(self, input_): ...
        def _all_reduce_in_place(self, input_): ...

        def _all_reduce_out_place(self, input_):
            self._all_reduce_in_place(input_)

    engine.has("sglang.srt.distributed.parallel_state", sglang.PARTS, GroupCoordinator=GroupCoordinator)
    return GroupCoordinator("tp:0")


BRANCHES = ("_flashinfer_allreduce", "_all_reduce_in_place", "_all_reduce_out_place")


def test_each_branch_of_sglangs_all_reduce_counts_once_whether_it_is_compiled_or_not(engine):
    group = sglang_group(engine)
    group.all_reduce(Tensor())  # symmetric memory, which calls no other method
    for branch in BRANCHES:
        group.all_reduce(Tensor(), branch)
        getattr(group, branch)(input_=Tensor())  # as a compiled model's custom op does
    assert engine.ops == [("all_reduce", "tp:0", seq) for seq in range(1, 8)]
    assert {op.state for op in engine.recording.ops} == {"enqueued"}


def test_each_branch_counts_once_in_a_capture_too(engine, monkeypatch):
    group, capture = sglang_group(engine), captures.Capture(has_marks=False)
    monkeypatch.setattr(torch_streams, "current_stream", lambda _: torch_streams.CAPTURED)
    monkeypatch.setattr(captures, "current", capture)
    monkeypatch.setattr(capture, "_branch", lambda: 0)
    for nbytes, branch in enumerate(BRANCHES):
        group.all_reduce(Tensor(nbytes), branch)
    (ops,), (places,) = capture.ops.values(), capture.places.values()
    assert ([op.nbytes for op in ops], engine.ops) == ([0, 1, 2], [])
    assert [place.joined for place in places] == [2, 3, 4]


def vllm_groups(engine):
    class GroupCoordinator(Coordinator):
        def _all_reduce_out_place(self, input_): ...
        def all_gatherv(self, input_, dim=0, sizes=None): ...
        def reduce_scatterv_into_output(self, input_, output): ...

        def dispatch(self, hidden_states, topk_weights=None):
            groups.dp.all_gatherv([hidden_states, topk_weights], dim=0)

        def combine_into_output(self, hidden_states, output):
            groups.dp.reduce_scatterv_into_output(hidden_states, output)

    groups = Plain(**{name: GroupCoordinator(f"{name}:0") for name in ("ep", "dp", "tp")})
    members = {"GroupCoordinator": GroupCoordinator, "get_ep_group": lambda: groups.ep, "_TP": groups.tp}
    engine.has("vllm.distributed.parallel_state", vllm.PARTS, **members)
    return groups


def test_expert_parallel_ops_are_collectives_whose_sizes_may_differ(engine):
    ep = vllm_groups(engine).ep
    ep.dispatch(Tensor(), Tensor())
    ep.combine_into_output(hidden_states=Tensor(), output=Tensor())
    assert engine.ops == [
        ("dispatch", "ep:0", 1),
        ("all_gatherv", "dp:0", 1),
        ("combine", "ep:0", 2),
        ("reduce_scatterv", "dp:0", 2),
    ]
    assert {(op.uneven, op.state) for op in engine.recording.ops} == {(True, "enqueued")}


def test_a_backend_for_experts_that_bypasses_the_coordinator_counts_as_one_that_uses_it(engine):
    class FusedMoEKernelModularImpl:
        def __init__(self, is_dp_ep, backend=lambda _: None):
            self.is_dp_ep, self._backend = is_dp_ep, backend

        def _prepare(self, hidden_states):
            self._backend(hidden_states)

    ep, kernel = vllm_groups(engine).ep, FusedMoEKernelModularImpl
    engine.has(vllm._EXPERTS.partition(":")[0], vllm.PARTS, FusedMoEKernelModularImpl=kernel)
    for each in (kernel(False), kernel(True), kernel(True, ep.dispatch)):
        each._prepare(Tensor())
    assert [op for op in engine.ops if op[1] == "ep:0"] == [("dispatch", "ep:0", 1), ("dispatch", "ep:0", 2)]


def test_an_all_reduce_that_the_compiler_has_fused_keeps_its_place_in_the_count(engine):
    tp = vllm_groups(engine).tp
    comm = engine.has("flashinfer.comm", vllm.PARTS, allreduce_fusion=lambda input, workspace: "fused")
    tp._all_reduce_out_place(Tensor())
    assert comm.allreduce_fusion(input=Tensor(), workspace=None) == "fused"
    assert engine.ops == [("all_reduce", "tp:0", 1), ("all_reduce", "tp:0", 2)]


def test_the_copy_engines_receive_is_enqueued_only_once_the_senders_host_has_come(engine):
    class CopyEngineTransport:
        src = dst = 1

        def send(self, tensors, pp_group): ...

        def recv(self, pp_group):
            return engine.ops

    engine.has(vllm._COPY_ENGINE.partition(":")[0], vllm.PARTS, CopyEngineTransport=CopyEngineTransport)
    transport, pp = CopyEngineTransport(), Coordinator("pp:0")
    assert transport.recv(pp) == []
    transport.send({}, pp)
    found = [(op.kind, op.group, op.peer, op.state) for op in engine.recording.ops]
    assert found == [(kind, "pp:0/CopyEngineTransport", 3, "enqueued") for kind in ("recv", "send")]


def test_the_wait_for_a_pooling_models_output_is_a_sync(engine):
    class AsyncPoolingOutput:
        def get_output(self):
            return engine.recording.waits

    engine.has(vllm._OUTPUTS, vllm.PARTS, AsyncPoolingOutput=AsyncPoolingOutput)
    assert [wait.op.kind for wait in AsyncPoolingOutput().get_output()] == ["sync"]


def test_the_core_waits_for_its_workers_whichever_executor_has_started_them(engine):
    class MessageQueue:
        def dequeue(self, timeout=None):
            return [wait.op.on for wait in engine.recording.waits]

    class Executor:
        def __init__(self):
            self.parallel_config = Plain(data_parallel_rank=0, world_size=2)
            self._init_executor()

    class RayExecutorV2(Executor):
        def _init_executor(self):
            self.rpc_broadcast_mq, self.response_mqs = MessageQueue(), [MessageQueue(), MessageQueue()]

    class UniProcExecutor(Executor):
        def _init_executor(self): ...

    engine.has("vllm.v1.executor.abstract", vllm.PARTS, Executor=Executor)
    engine.has(vllm._QUEUE.partition(":")[0], vllm.PARTS, MessageQueue=MessageQueue)
    UniProcExecutor()
    assert [queue.dequeue(timeout=1) for queue in RayExecutorV2().response_mqs] == [[(0,)], [(1,)]]


def test_a_compiler_holds_a_grace_while_it_runs(engine):
    class CompileCallable:
        def _compile(self, kernel):
            recording = engine.recording
            return [grace.name for grace in recording.graces if grace.end > recording.seen_at]

    engine.has("cutlass.base_dsl.compiler", common._PARTS, CompileCallable=CompileCallable)
    assert CompileCallable()._compile(None) == ["compiling"]
    assert all(grace.end <= engine.recording.seen_at for grace in engine.recording.graces)
