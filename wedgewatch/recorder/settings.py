"""The settings that `install` keywords, `run` flags and WEDGEWATCH_* variables share."""

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wedgewatch.recorder import layout

ACTIONS = ("log", "capture")


def default_run_dir() -> Path:
    return Path(f"/dev/shm/wedgewatch-{os.getuid()}")


def default_specimen_dir() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "wedgewatch", "specimens")


def _seconds(value: Any) -> float:
    seconds = float(value)
    if not 0 < seconds < math.inf:
        raise ValueError
    return seconds


def _action(value: Any) -> str:
    return ACTIONS[ACTIONS.index(value)]


def _switch(value: Any) -> bool:
    return bool(("0", "1", "false", "true", "no", "yes", "off", "on").index(str(value).lower()) % 2)


def _history(value: Any) -> int:
    if not layout.MIN_HISTORY <= int(value) <= layout.MAX_HISTORY:
        raise ValueError
    return int(value)


def _folder(value: Any) -> Path:
    return Path(os.path.abspath(os.path.expanduser(value)))


def _takes(parse: Callable[[Any], Any], expected: str) -> dict[str, Any]:
    return {"parse": parse, "expected": expected}


_SECONDS = _takes(_seconds, "a positive number of seconds")
_SWITCH = _takes(_switch, "1 or 0")
_FOLDER = _takes(_folder, "a folder")
_NAME = _takes(str, "a name")


@dataclass(frozen=True)
class Settings:
    stall_after: float = field(default=20.0, metadata=_SECONDS)
    stop_after: float = field(default=120.0, metadata=_SECONDS)
    action: str = field(default="capture", metadata=_takes(_action, " or ".join(ACTIONS)))
    always_busy: bool = field(default=False, metadata=_SWITCH)
    run_dir: Path = field(default_factory=default_run_dir, metadata=_FOLDER)
    specimen_dir: Path = field(default_factory=default_specimen_dir, metadata=_FOLDER)
    job: str = field(default="", metadata=_NAME)
    replica: str = field(default="", metadata=_NAME)
    history: int = field(
        default=4096, metadata=_takes(_history, f"from {layout.MIN_HISTORY} to {layout.MAX_HISTORY}")
    )
    device_hooks: bool = field(default=True, metadata=_SWITCH)

    @classmethod
    def resolve(cls, **chosen: Any) -> "Settings":
        """A keyword that isn't None wins over its variable, which wins over the default.

        A bad keyword raises ValueError. A bad variable is only logged: it must not take a server down.
        """
        fields = {setting.name: setting for setting in dataclasses.fields(cls)}
        if unknown := chosen.keys() - fields.keys():
            raise TypeError(f"unknown setting: {', '.join(sorted(unknown))}")
        values = {}
        for name, setting in fields.items():
            if chosen.get(name) is not None:
                values[name] = _parse(setting.metadata, name, chosen[name])
            elif text := os.environ.get(variable(name)):
                try:
                    values[name] = _parse(setting.metadata, variable(name), text)
                except ValueError as error:
                    logging.getLogger("wedgewatch").error("wedgewatch: %s; using the default", error)
        return cls(**values)

    def as_variables(self) -> dict[str, str]:
        return {variable(name): str(value) for name, value in vars(self).items() if value != ""}


def variable(name: str) -> str:
    return f"WEDGEWATCH_{name.upper()}"


def _parse(rule: Mapping[str, Any], name: str, value: Any) -> Any:
    try:
        return rule["parse"](value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be {rule['expected']}, not {value!r}") from None
