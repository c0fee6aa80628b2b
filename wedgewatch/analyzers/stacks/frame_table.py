"""The frames that wedgewatch knows. Everything else is compute.

Those of the inference engines come from their facts, in `wedgewatch.engines`.

A rule matches the end of a file's path and the last part of a function's name, so that it holds
for short and full paths, and for bare and qualified names.
"""

import re
from typing import Literal, NamedTuple

from wedgewatch import engines

Activity = Literal[
    "communication", "sync", "launch", "idle_loop", "lock", "queue", "sleep", "disk", "compiling", "compute",
    "breakpoint", "terminal",
]  # fmt: skip


class Rule(NamedTuple):
    activity: Activity
    file: re.Pattern[str]
    function: re.Pattern[str]


def _rule(activity: Activity, file: str, function: str) -> Rule:
    return Rule(activity, re.compile(rf"(?:^|/)(?:{file})\.py$" if file else ""), re.compile(function))


_OF_ENGINES = [_rule(*frame) for frame in engines.all_of(lambda engine: engine.frames)]
_COLLECTIVES = (
    "all_?reduce|all_?gather|reduce_scatter|all_?to_?all|barrier|broadcast_(?:object|tensor|coalesced)"
)

# These hold wherever they are in a stack: all that they call is part of the same activity.
ENCLOSING = (
    _rule("breakpoint", r"pdb|\w*debugger", "interaction"),
    _rule("breakpoint", "pydevd", "_?do_wait_suspend"),
    _rule("compiling", "convert_frame", "_?compile(_inner|_frame)?"),
    _rule("compiling", "compile_fx", r"_?compile_fx\w*|\w*codegen_and_compile"),
    _rule("compiling", "async_compile|cpp_builder|select_algorithm|file_baton", ".*"),
    _rule("compiling", "graph_compile|jit_compile_runtime_wrappers", r"aot_(dispatch|stage)\w*"),
    _rule("compiling", "triton_heuristics", r"_?precompile\w*|autotune_to_one_config"),
    _rule("compiling", r"(?:triton/)?compiler/compiler|runtime/build", r"compile\w*|_build"),
    _rule("compiling", "autotuner", "_bench"),
    _rule("compiling", "cpp_extension", r"_jit_compile|_run_ninja_build|load(_inline)?"),
    _rule("compiling", r"jit/\w+|cpp/extension", r"_?build\w*|run_ninja|_?compile\w*"),
    _rule("compiling", r"base_dsl/\w+", r"_?compile(_and_\w+)?"),  # CuTe DSL
    _rule("compiling", r"(?:flydsl|helion|numba|tilelang)/[\w/]+", r"_?compile\w*|autotune|lower"),
    *(rule for rule in _OF_ENGINES if rule.activity == "idle_loop"),
)

# These hold only between the innermost frame and the first frame of the program's own.
INNERMOST = (
    *(rule for rule in _OF_ENGINES if rule.activity != "idle_loop"),
    _rule("communication", "distributed_c10d|c10d_logger|_functional_collectives|rendezvous", ".*"),
    _rule("communication", r"\w*all_?reduce\w*|\w*communicator", ".*"),
    _rule("communication", r"\w*p2p_communications?|pipe/p2p", ".*"),
    _rule("communication", "parallel/distributed", r"_pre_forward|_sync_\w+"),
    _rule("communication", "distributed/utils", r"_verify_param_shape\w+|_sync_params\w+"),
    _rule("communication", "", rf"(\w+_)?({_COLLECTIVES})(_\w+)?|_?i?(send|recv)_(object|tensor)\w*"),
    _rule("communication", "", "_wait_batch_p2p|wait_tensor|bounded_wait"),
    _rule("sync", "", r"\w*synchronize"),
    _rule("launch", "graphs", "replay"),
    _rule("launch", r"(?:nvidia|amd)/driver|static_\w+_launcher", "__call__|run"),
    _rule("idle_loop", "runners|base_events|socketserver", "run|run_forever|_run_once|serve_forever"),
    _rule("idle_loop", "_private/worker|ray/worker", "main_loop"),
    _rule("queue", "dataloader", "_try_get_data|_get_data"),
    _rule("queue", "queues?", "get|put|join"),
    _rule("queue", "connection", "_?recv(_bytes)?|_?poll|wait"),
    _rule("queue", "sugar/poll|sugar/socket", r"poll|recv\w*"),
    _rule("disk", r"serialization|shutil|filesystem|safetensors/\w+|_?npyio\w*", ".*"),
    _rule("lock", "threading|synchronize", "wait|wait_for|acquire|join|_wait_for_tstate_lock|__enter__"),
    _rule("lock", r"filelock/\w+|popen_fork", "acquire|poll|wait"),
    _rule("sleep", "", "_?sleep"),
)

# The standard library's waits for another thread: (the file, the function).
HANDOVERS = {("queue.py", "get"), ("_base.py", "result"), ("_base.py", "wait"), ("threading.py", "join")}

# A wait is for new work when the engine's top loop makes it directly: (the wait, its caller).
IDLE_CALLS = set(engines.all_of(lambda engine: engine.idle_calls))

NATIVE: tuple[tuple[Activity, re.Pattern[str]], ...] = (
    ("communication", re.compile(r"c10d::|gloo::|p?nccl[A-Z]|P?MPI_")),
    (
        "sync",
        re.compile(r"(cuda|cu|hip)(\w*Synchronize|Memcpy(DtoH\w*)?|Free|MemFree)|.*_local_scalar_dense_cuda"),
    ),
    ("compiling", re.compile(r"nvrtcCompileProgram|nvJitLinkComplete|deep_gemm::\w*Compiler::")),
    ("launch", re.compile(r"(cuda|cu|hip)\w*Launch")),
    ("disk", re.compile(r"_*(f(data)?sync|p(read|write)(64)?|_io_FileIO_\w+)$")),
    ("sleep", re.compile(r"_*(time_sleep|pysleep|(clock_)?nanosleep)")),
    ("lock", re.compile(r"PyThread_acquire_lock|lock_PyThread|_*pthread_mutex_lock|semlock_acquire|flock$")),
)

# The programs that a compiler runs as children. DeepGEMM starts nvcc from C++, and shows in no other way.
COMPILER_PROGRAMS = re.compile(
    r"nvcc|cicc|ptxas|cudafe\+\+|nvlink|fatbinary|hipcc|cc1(plus)?|clang[-+\d]*|ninja"
)

# The function in C that the innermost frame calls, where a process has reported that itself.
CALLS: dict[str, Activity] = {
    **dict.fromkeys(("item", "cpu", "tolist", "synchronize"), "sync"),
    "sleep": "sleep",
    "acquire": "lock",
    "input": "terminal",
}
# These wait for the GPU only with some arguments, and a loop that never does is often caught in them.
MAYBE_SYNCS = (
    "to", "cuda", "copy_", "tensor", "as_tensor", "nonzero", "float", "int", "bool", "__bool__",
    "__getitem__",
)  # fmt: skip

# The text of the innermost line, where a traceback shows it.
CODE: tuple[tuple[Activity, re.Pattern[str]], ...] = (
    ("communication", re.compile(r"(work|handle|req|request)\w*(\[\w*\])?\.wait\(")),
    ("sync", re.compile(r"\.(item|cpu|tolist|synchronize)\(")),
    ("terminal", re.compile(r"(?<![\w.])input\(")),
    ("sleep", re.compile(r"\bsleep\(")),
    ("lock", re.compile(r"\.acquire\(|^with \S*lock:")),
)

KERNEL: tuple[tuple[Activity, re.Pattern[str]], ...] = (
    ("sleep", re.compile("nanosleep")),
    ("disk", re.compile("io_schedule|folio_wait|wait_on_page|nfs|rpc_wait|jbd2|balance_dirty|fuse|ptlrpc")),
    ("lock", re.compile("flock|fcntl_setlk|locks_lock")),
)

FILE_LOCK = re.compile(r"(?:^|/)(?:file_baton|_?filelock(?:/\w+)?)\.py$")
BUILDER = re.compile(
    r"jit|triton|inductor|codecache|cpp_extension|op_builder|compil|cubin|deep_gemm|tilelang"
)
# Native frames of a thread that runs Python, a backward pass or the program's own calls of NCCL.
RUNS_THE_PROGRAM = re.compile(
    r"PyEval_Eval|autograd::.*(?:evaluate_function|apply)"
    r"|^p?nccl(?:GroupEnd|All[A-Z]\w+|Reduce\w*|Broadcast|Send|Recv|Comm(?:InitRank\w*|Abort|Destroy))$"
)

HELPER_THREAD = re.compile(
    r"(?i)^wedgewatch|watch_?dog|monitor|heartbeat|signal|tqdm|QueueFeeder|pin_memory|"
    + engines.any_of(lambda engine: engine.helper_threads)
)
# The modules whose threads never call the user's code.
HELPER_MODULE = re.compile(r"(?:wedgewatch|torch|tqdm|wandb|tensorboardX?|logging|multiprocessing\.queues)\.")
_ENGINE_HELPERS = engines.any_of(lambda engine: engine.helper_files)
HELPER_FILE = re.compile(rf"(?:^|/)(?:watchdog(?:/\w+)?|_monitor|pin_memory|{_ENGINE_HELPERS})\.py$")
