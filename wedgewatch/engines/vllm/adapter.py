"""The adapter for vLLM: its processes and its long phases. Its work and its waits are beside it."""

import multiprocessing.connection
import os
import sys
from typing import Any

from wedgewatch.engines.vllm import waits, work
from wedgewatch.recorder import state
from wedgewatch.recorder.engines import common
from wedgewatch.recorder.engines.common import grace, start_up
from wedgewatch.recorder.engines.hooks import Around, Hook, Part

# Independent replicas are configured as servers of their own, so the engine core tells its workers.
_IN_DATA_PARALLEL = "WEDGEWATCH_IN_DATA_PARALLEL"
_GROUPS = "vllm.distributed.parallel_state"
_CORE = "vllm.v1.engine.core:EngineCore"
_WORKER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
_PARALLEL = "vllm.config.parallel:ParallelConfig"

_serves_http = False
_paused = common.HeldGrace()


def _declare_in_replica(role: str, name: str, parallel: Any) -> None:
    # Replicas that share experts step together, so a long phase of one holds up all.
    together = parallel.data_parallel_size > 1
    common.declare(role, name, "" if together else work.replica_at(parallel.data_parallel_index))
    common.place(dp=_data_parallel(parallel))


def _data_parallel(parallel: Any) -> tuple[int, int]:
    return parallel.data_parallel_index, 2 if _IN_DATA_PARALLEL in os.environ else parallel.data_parallel_size


def _starting_front_end(*_: Any, **__: Any) -> Around:
    common.declare("api_server", "APIServer")
    return start_up("starting")()


def _starting_core(executor: Any, vllm_config: Any, *_: Any, **__: Any) -> Around:
    """The plugin loads inside EngineCore's constructor, and this is the first call after that."""
    if "_DP" in multiprocessing.current_process().name:
        os.environ[_IN_DATA_PARALLEL] = "1"
    _declare_in_replica(waits.CORE, "EngineCore", vllm_config.parallel_config)
    return start_up("loading weights")()


def _starting_worker(worker: Any, *_: Any, **__: Any) -> Around:
    _declare_in_replica("worker", "Worker", worker.vllm_config.parallel_config)
    return start_up("making communicators")()


def _place_worker(worker: Any, *_: Any, **__: Any) -> None:
    pp, tp = sys.modules[_GROUPS].get_pp_group(), sys.modules[_GROUPS].get_tp_group()
    common.place(
        dp=_data_parallel(worker.vllm_config.parallel_config),
        pp=(pp.rank_in_group, pp.world_size),
        tp=(tp.rank_in_group, tp.world_size),
    )


def _shutting_down(front_end: Any, *_: Any, **__: Any) -> None:
    """It also runs after the engine has died, and on a front end that failed to start."""
    if hasattr(front_end, "output_handler") and not front_end.errored:
        (common.ending if _serves_http else common.closing)()


def _serving_http(*_: Any, **__: Any) -> None:
    """vLLM's own server shuts its engine down only to end. Another program may go on without it."""
    global _serves_http
    _serves_http = True


def _core_leaving(core: Any, *_: Any, **__: Any) -> None:
    if not isinstance(sys.exc_info()[1], Exception):
        common.closing()


def _executor_leaving(executor: Any, *_: Any, **__: Any) -> None:
    """A worker that is sent SIGTERM exits cleanly, so only its parent knows that it was not meant to."""
    if getattr(executor, "is_failed", False) and not getattr(executor, "shutting_down", False):
        pids = {worker.proc.sentinel: worker.proc.pid for worker in executor.workers}
        state.publish(lost=[pids[each] for each in multiprocessing.connection.wait(pids, 0)])


def _pausing(scheduler: Any, pause_state: Any, *_: Any, **__: Any) -> None:
    _paused.hold(None if pause_state.name == "UNPAUSED" else "paused or asleep")


PARTS = (
    Part(
        "naming vLLM's processes",
        (
            Hook("vllm.v1.engine.async_llm:AsyncLLM.__init__", _starting_front_end),
            Hook("vllm.v1.executor.abstract:Executor.__init__", _starting_core),
            Hook(f"{_WORKER}.init_device", _starting_worker, _place_worker),
        ),
        reads=(
            f"{_WORKER}.vllm_config",
            f"{_PARALLEL}.data_parallel_index",
            f"{_PARALLEL}.data_parallel_size",
            f"{_GROUPS}:get_pp_group",
            f"{_GROUPS}:get_tp_group",
            f"{_GROUPS}:GroupCoordinator.rank_in_group",
        ),
    ),
    Part(
        "noticing vLLM's shutdown",
        (
            Hook("vllm.v1.engine.async_llm:AsyncLLM.shutdown", _shutting_down),
            Hook("vllm.entrypoints.launchers.launcher:NoSignalServer.startup", _serving_http, optional=True),
            Hook(f"{_CORE}.shutdown", _core_leaving, optional=True),
            Hook(
                "vllm.v1.executor.multiproc_executor:MultiprocExecutor.shutdown",
                _executor_leaving,
                optional=True,
            ),
        ),
        reads=(
            "vllm.v1.engine.async_llm:AsyncLLM.errored",
            "vllm.v1.engine.async_llm:AsyncLLM.output_handler",
        ),
    ),
    Part(
        "grace for vLLM's warm-up",
        (
            Hook(f"{_CORE}._initialize_kv_caches", start_up("warming up and capturing graphs")),
            # The workers' own phases show which of them is behind.
            *(
                Hook(f"vllm.v1.worker.{worker}.{method}", start_up(phase), optional=True)
                for worker in ("gpu_worker:Worker", "cpu_worker:CPUWorker")
                for method, phase in (
                    ("load_model", "loading weights"),
                    ("determine_available_memory", "warming up"),
                    ("compile_or_warm_up_model", "warming up and capturing graphs"),
                )
            ),
        ),
    ),
    Part(
        "grace for vLLM's sleep and weight updates",
        (
            Hook("vllm.v1.core.sched.scheduler:Scheduler.set_pause_state", after=_pausing),
            # Weight updates and reloads all come through this.
            Hook(f"{_CORE}.collective_rpc", grace("a call to every worker, such as a weight update")),
            Hook(f"{_CORE}.add_lora", grace("loading weights"), optional=True),
            Hook(f"{_CORE}.save_sharded_state", grace("saving weights"), optional=True),
            Hook(f"{_CORE}.profile", grace("writing a profile"), optional=True),
        ),
        reads=("vllm.v1.core.sched.interface:PauseState.UNPAUSED",),
        stops_clock=True,
    ),
    *work.PARTS,
    *waits.PARTS,
)
