"""CUDA's user-triggered core dump, as "GPU core dump support" in the manual of cuda-gdb describes it.

By default a dump holds all of the GPU's memory, and the process is aborted after it. The flags here leave the
kernels' code, and each thread's place and registers. The driver reads its variables once, when it starts.
"""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path

from wedgewatch.vendors.interface import CoreDumps, DriverError

_ENABLE, _ON_EXCEPTION = "CUDA_ENABLE_USER_TRIGGERED_COREDUMP", "CUDA_ENABLE_COREDUMP_ON_EXCEPTION"
_PIPE, _FILE, _FLAGS = "CUDA_COREDUMP_PIPE", "CUDA_COREDUMP_FILE", "CUDA_COREDUMP_GENERATION_FLAGS"
_ABORT = "CUDA_ENABLE_CPU_COREDUMP_ON_EXCEPTION"  # "0" is how a driver before CUDA 12.5 spells skip_abort
_SAFE_FLAGS = (
    "skip_abort,skip_nonrelocated_elf_images,skip_global_memory,skip_shared_memory,skip_local_memory,"
    "skip_constbank_memory"
)
_DEFAULT_PIPE, _DEFAULT_FILE = "corepipe.cuda.%h.%p", "core_%t_%h_%p.nvcudmp"
_MPS_FOLDER = "/tmp/nvidia-mps"


def arm(environment: Mapping[str, str], pipe: Path, file: Path) -> dict[str, str]:
    """The variables that the environment lacks. What the user has set stays as it is."""
    if os.path.exists(os.path.join(environment.get("CUDA_MPS_PIPE_DIRECTORY", _MPS_FOLDER), "control")):
        raise DriverError("MPS is running, and one client's dump would make all its other clients fault")
    if "%" in f"{pipe}{file}":
        raise DriverError("CUDA takes the % in the path of the run folder or of the specimens for a pattern")
    wanted = {_ENABLE: "1", _PIPE: f"{pipe}.%h.%p"}
    # The rest also governs the dumps at a GPU's exception, which must stay what the user asked for.
    if environment.get(_ON_EXCEPTION, "0") == "0":
        wanted[_FILE] = f"{file}.%h.%p.nvcudmp"
        wanted |= {} if environment.get(_FLAGS) else {_FLAGS: _SAFE_FLAGS, _ABORT: "0"}
    return {name: value for name, value in wanted.items() if not environment.get(name)}


def find(environment: Mapping[str, str]) -> CoreDumps | None:
    file = environment.get(_FILE) or _DEFAULT_FILE
    if environment.get(_ENABLE) != "1" or file.startswith("|"):  # we can't follow a dump into a command
        return None
    goes_on = "skip_abort" in environment.get(_FLAGS, "").split(",") or environment.get(_ABORT) == "0"
    return CoreDumps(_as_glob(environment.get(_PIPE) or _DEFAULT_PIPE), _as_glob(file), aborts=not goes_on)


def _as_glob(template: str) -> str:
    known = {"%h": glob.escape(os.uname().nodename), "%p": str(os.getpid()), "%t": "[0-9]*"}
    return re.sub("%[hpt]", lambda specifier: known[specifier[0]], glob.escape(os.path.abspath(template)))
