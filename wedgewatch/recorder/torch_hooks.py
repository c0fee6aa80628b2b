"""Puts the wrappers onto torch.distributed's classes, where every Python caller passes through."""

import functools
import os
import sys
from types import CodeType
from typing import Any

from wedgewatch.recorder import calls, names, patches, state, torch_calls, torch_device, torch_setup
from wedgewatch.recorder.torch_groups import c10d, groups_of
from wedgewatch.recorder.torch_ops import METHODS

_STORE_WAITS = ("get", "wait", "multi_get", "queue_pop", "barrier")


def hook_when_imported() -> None:
    patches.when_imported(
        "torch", lambda _: patches.when_imported("torch.distributed.distributed_c10d", _hook)
    )


def _hook(module: Any) -> None:
    torch = sys.modules["torch"]
    names.treat_as_library(os.path.join(os.path.dirname(str(torch.__file__)), ""))
    if decorators := sys.modules.get("typing_extensions"):
        names.treat_as_library(str(decorators.__file__))
    state.tracing = torch.compiler.is_dynamo_compiling
    torch_calls.c10d_globals = vars(module)
    bindings = torch._C._distributed_c10d
    for owner in (bindings.ProcessGroup, bindings.Backend):
        for attribute, method in METHODS.items():
            patches.wrap(owner, attribute, functools.partial(torch_calls.stamped_post, method))
        patches.wrap(owner, "monitored_barrier", torch_calls.stamped_monitored_barrier)
    patches.wrap(bindings.Work, "wait", torch_calls.stamped_wait)
    patches.wrap(bindings.Work, "is_completed", torch_calls.stamped_is_completed)
    for attribute in _STORE_WAITS:
        patches.wrap(bindings.Store, attribute, functools.partial(torch_setup.stamped_store_call, attribute))
    patches.wrap(module, "rendezvous", torch_setup.stamped_rendezvous)
    if not patches.wrap(module, "_new_process_group_helper", torch_setup.stamped_group_helper):
        state.switch_off(torch_setup.PART, "this torch has no _new_process_group_helper")
    patches.when_imported("torch._dynamo.eval_frame", _hide_from_dynamo)
    _adopt_running_world()


def _adopt_running_world() -> None:
    world = c10d()._world.default_pg
    tables = world and state.open_tables()
    if tables:
        store = c10d()._get_default_store()
        torch_setup.join_world(torch_setup.world_of_store(store), world.rank(), world.size())
        groups_of(tables).adopt_existing()


def _hide_from_dynamo(_: Any) -> None:
    """After a graph break dynamo would trace our frames too, and they would then stamp nothing."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    for code in _entry_points():
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(code)


def _entry_points() -> list[CodeType]:
    """The code of every function in the modules that a program calls into, nested ones included."""
    modules = (sys.modules["wedgewatch"], calls, torch_calls, torch_device, torch_setup)
    owners = [*modules, calls.Block, calls.Grace]
    found = [getattr(value, "__code__", None) for owner in owners for value in vars(owner).values()]
    codes = [code for code in found if code and code.co_filename in {module.__file__ for module in modules}]
    for code in codes:  # grows while it is walked
        codes.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return codes
