"""Adapters for inference engines. Each engine loads its own through its plugin entry point.

An adapter is a module of this package, named as the engine's package is, with a tuple `PARTS`.
"""

from __future__ import annotations

import importlib
import os

TYPE_CHECKING = False  # every server that has wedgewatch installed imports this, switched on or not
if TYPE_CHECKING:
    from pathlib import Path

    from wedgewatch.recorder.engines.hooks import Part
    from wedgewatch.recorder.engines.source import HookPoint

# The entry point's group, and the variable that limits which plugins load.
_PLUGINS = {
    "vllm": ("vllm.general_plugins", "VLLM_PLUGINS"),
    "sglang": ("sglang.srt.plugins", "SGLANG_PLUGINS"),
}
ENGINES = tuple(_PLUGINS)


def load_vllm() -> None:
    _load("vllm")


def load_sglang() -> None:
    _load("sglang")


def _load(engine: str) -> None:
    if os.environ.get("WEDGEWATCH", "").lower() not in ("1", "true", "yes", "on"):
        return
    import logging

    try:
        importlib.import_module("wedgewatch")._inherit()
        from wedgewatch.recorder.engines import common

        common.start(engine, lambda: _parts(engine))
    except Exception as error:  # vLLM would die of it
        logging.getLogger("wedgewatch").warning(
            "wedgewatch: watching %s is off, and the job runs on: %r", engine, error
        )


def _parts(engine: str) -> tuple[Part, ...]:
    parts: tuple[Part, ...] = importlib.import_module(f"{__name__}.{engine}").PARTS
    return parts


def hook_points(engine: str, root: Path | None = None) -> list[HookPoint] | None:
    """Looks for each hook point in the source under `root`, by default the installed engine's.

    It imports nothing of the engine. None if the engine isn't installed.
    """
    from wedgewatch.recorder.engines import source

    root = root or source.package_folder(engine)
    return None if root is None else source.check(engine, root, _parts(engine))


def why_not_loaded(engine: str) -> str | None:
    """What would keep an engine in this environment from loading its adapter."""
    from importlib.metadata import entry_points

    group, variable = _PLUGINS[engine]
    if "wedgewatch" not in entry_points(group=group).names:
        return f"The plugin is not registered: install wedgewatch with pip in the environment of {engine}."
    allowed = os.environ.get(variable)
    # To vLLM an empty list allows none, and to SGLang all.
    if allowed is None or (not allowed and engine == "sglang"):
        return None
    listed = "wedgewatch" in map(str.strip, allowed.split(","))
    return None if listed else f"{variable} leaves the plugin out: add wedgewatch to it."
