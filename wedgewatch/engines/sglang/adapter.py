"""The adapter for SGLang: its processes and its long phases. Its work and its waits are beside it."""

from typing import Any

from wedgewatch.engines.sglang import waits, work
from wedgewatch.engines.sglang.waits import MANAGERS, SCHEDULER
from wedgewatch.recorder import lifecycle
from wedgewatch.recorder.engines import common
from wedgewatch.recorder.engines.common import grace, start_up
from wedgewatch.recorder.engines.hooks import Around, Hook, Part

_WEIGHTS = f"{MANAGERS}.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_SIGNALS = f"{MANAGERS}.tokenizer_manager:SignalHandler"

_paused = common.HeldGrace()
_asleep = common.HeldGrace()


def _declaring(role: str, name: str) -> Any:
    return lambda *_, **__: common.declare(role, name)


def _starting_scheduler(*_: Any, **__: Any) -> Around:
    parallel = work.parallel()
    # With data-parallel attention the replicas step together, so a long phase of one holds up all.
    together = parallel.attn_dp_size > 1
    common.declare("scheduler", "sglang::scheduler", "" if together else work.replica())
    common.place(
        dp=(parallel.dp_rank or 0, 1 if parallel.dp_rank is None else 2),
        pp=(parallel.pp_rank, parallel.pp_size),
        tp=(parallel.tp_rank, parallel.tp_size),
    )
    return start_up("starting")()


def _look_before_the_kill(*_: Any, **__: Any) -> None:
    """SGLang answers the death of one process by killing all, and with them their watchdogs."""
    for callback in lifecycle.on_exit:
        callback(False)


def _holding(held: common.HeldGrace, name: str | None) -> Any:
    return lambda *_, **__: held.hold(name)


PARTS = (
    Part(
        "naming SGLang's processes",
        (
            Hook(
                f"{MANAGERS}.tokenizer_manager:TokenizerManager.__init__",
                _declaring("api_server", "HTTPServer"),
            ),
            Hook(f"{SCHEDULER}.__init__", _starting_scheduler),
            Hook(
                f"{MANAGERS}.detokenizer_manager:DetokenizerManager.__init__",
                _declaring(waits.DETOKENIZER, "sglang::detokenizer"),
            ),
            Hook(
                f"{MANAGERS}.data_parallel_controller:DataParallelController.__init__",
                _declaring("dp_controller", "sglang::data_parallel_controller"),
                optional=True,
            ),
        ),
        reads=("sglang.srt.runtime_context:get_parallel",),
    ),
    Part(
        "noticing SGLang's shutdown",
        (
            Hook(f"{_SIGNALS}.sigterm_handler", common.ending),
            # Draining may take longer than the first mark lasts.
            Hook(f"{SCHEDULER}.handle_shutdown", common.closing, optional=True),
            Hook("sglang.srt.entrypoints.engine:Engine.shutdown", common.closing, optional=True),
            Hook(f"{_SIGNALS}.running_phase_sigquit_handler", _look_before_the_kill, optional=True),
        ),
    ),
    Part(
        "noticing SGLang's own stack dumps",
        (
            Hook(
                "sglang.srt.utils.watchdog:pyspy_dump_schedulers",
                common.dumping_stacks,
                common.dumped_stacks,
                optional=True,
            ),
        ),
    ),
    Part(
        "grace for SGLang's warm-up",
        (
            Hook("sglang.srt.entrypoints.http_server:_wait_and_warmup", start_up("warming up")),
            Hook(
                "sglang.srt.distributed.bootstrap:init_parallel_runtime",
                start_up("making communicators"),
                optional=True,
            ),
            Hook(f"{_RUNNER}.load_model", start_up("loading weights"), optional=True),
            Hook("sglang.kernels.jit.utils.compile.ninja:build", grace("compiling"), optional=True),
            Hook(
                "sglang.srt.layers.deep_gemm_wrapper.compile_utils:_compile_deep_gemm_one_type_all",
                grace("compiling"),
                optional=True,
            ),
            Hook(
                f"{_RUNNER}.init_*cuda_graph",
                grace("capturing graphs"),
                optional=True,
            ),
        ),
        stops_clock=True,
    ),
    Part(
        "grace for SGLang's sleep and weight updates",
        (
            Hook(f"{SCHEDULER}.pause_generation", _holding(_paused, "paused")),
            Hook(f"{SCHEDULER}.continue_generation", after=_holding(_paused, None)),
            Hook(f"{_WEIGHTS}.release_memory_occupation", after=_holding(_asleep, "asleep")),
            Hook(f"{_WEIGHTS}.resume_memory_occupation", after=_holding(_asleep, None)),
            Hook(f"{_WEIGHTS}.update_weights_*", grace("updating weights")),
            Hook(f"{_WEIGHTS}.*_weight_update", grace("updating weights"), optional=True),
            Hook(f"{_WEIGHTS}.init_weights_update_group", grace("updating weights"), optional=True),
            Hook(f"{_WEIGHTS}.save_*_model", grace("saving weights"), optional=True),
            Hook(f"{SCHEDULER}.load_lora_adapter*", grace("loading weights"), optional=True),
            Hook(
                f"{MANAGERS}.scheduler_components.profiler_manager:SchedulerProfilerManager._stop_profile",
                grace("writing a profile"),
                optional=True,
            ),
        ),
        stops_clock=True,
    ),
    *work.PARTS,
    *waits.PARTS,
)
