"""The settings that `install` keywords, `run` flags and WEDGEWATCH_* variables share."""

import dataclasses
import logging
import math
import os
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from wedgewatch.recorder import layout

STOP_SCOPES = ("job", "ranks")
ACTIONS = ("log", "capture", "stop")
DEVICE_MARKS = ("off", "eager", "graphs")
PREFIX = "WEDGEWATCH_"
MAX_TEXT = 4096


def default_run_dir() -> Path:
    return Path(f"/dev/shm/wedgewatch-{os.getuid()}")


def default_specimen_dir() -> Path:
    """In the user's state folder. Without one that can be written, it is a private temporary folder."""
    homes = (os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state"))
    usual = [Path(home, "wedgewatch", "specimens") for home in homes if os.path.isabs(home)][:1]
    fallbacks = fallback_specimen_dirs()
    safe = [folder for folder in fallbacks if not os.path.lexists(folder) or is_private(folder)]
    return next(filter(_can_be_written, [*usual, *safe]), fallbacks[0])


def fallback_specimen_dirs() -> list[Path]:
    places = filter(os.path.isabs, ("/var/tmp", os.environ.get("TMPDIR", ""), "/tmp"))
    return [Path(place, f"wedgewatch-specimens-{os.geteuid()}") for place in places]


def is_private(folder: Path) -> bool:
    """Whether it is no link, and is open to this user alone."""
    info = folder.lstat()
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.geteuid() and not info.st_mode & 0o077


def _can_be_written(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def _seconds(value: Any) -> float:
    seconds = float(value)
    if not 0 < seconds < math.inf:
        raise ValueError
    return seconds


def _switch(value: Any) -> bool:
    return bool(("0", "1", "false", "true", "no", "yes", "off", "on").index(str(value).lower()) % 2)


def _history(value: Any) -> int:
    if not layout.MIN_HISTORY <= int(value) <= layout.MAX_HISTORY:
        raise ValueError
    return int(value)


def _count(value: Any) -> int:
    if not 0 < int(value) < 1 << 31:
        raise ValueError
    return int(value)


def _text(value: Any) -> str:
    """It must fit into an environment variable, and into the ring."""
    text = str(value)
    if len(text) > MAX_TEXT or "\0" in text:
        raise ValueError
    return text


def _file(value: Any) -> str:
    path = value and os.path.expanduser(value)
    if path == "~" or path.startswith("~/"):  # this user has no home
        raise ValueError
    return _text(path and os.path.abspath(path))


def _folder(value: Any) -> Path:
    return Path(_file(value or "."))


def is_web_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        plain = text.isascii() and text.isprintable() and " " not in text
        return plain and url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def _webhook(value: Any) -> str:
    text = _text(value).strip()
    if is_web_address(text):
        return text
    if text and not os.path.isfile(_file(text)):
        raise ValueError
    return _file(text)


def _store(value: Any) -> str:
    text = _text(value)
    url = urlsplit(text)
    on_file = url.scheme == "file" and url.path.startswith("/") and not url.netloc
    if not (
        text in ("auto", "off") or on_file or (url.scheme in ("tcp", "ray") and url.hostname and url.port)
    ):
        raise ValueError
    return text


def split_address(text: str) -> tuple[str, int]:
    """Returns the host and the port of HOST:PORT, [IPV6]:PORT or PORT. With no host, it is loopback."""
    url = urlsplit(f"//:{text}" if text.isdecimal() else f"//{text}")
    if not url.port or url.path or url.query or url.fragment or "@" in text:
        raise ValueError
    return url.hostname or "127.0.0.1", url.port


def _listen(value: Any) -> str:
    if (text := _text(value).strip()) in ("", "off"):
        return ""
    host, port = split_address(text)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _takes(parse: Callable[[Any], Any], expected: str, **more: Any) -> dict[str, Any]:
    """`secret` keeps a value out of messages, and `if_bad` is safer than the default."""
    return {"parse": parse, "expected": expected, **more}


def _one_of(words: tuple[str, ...], **more: Any) -> dict[str, Any]:
    return _takes(lambda value: words[words.index(value)], f"{', '.join(words[:-1])} or {words[-1]}", **more)


def _setting(default: Any, takes: dict[str, Any], meaning: str, shown: str = "") -> Any:
    """`--help` and docs/watching.md quote `meaning`. `shown` describes a default that is worked out."""
    start: dict[str, Any] = {"default_factory" if callable(default) else "default": default}
    metadata = takes | {"meaning": meaning, "shown": shown}
    return field(**start, repr=not takes.get("secret"), metadata=metadata)


_SECONDS = _takes(_seconds, "a positive number of seconds")
_SWITCH = _takes(_switch, "1 or 0")
_FOLDER = _takes(_folder, "a folder")
_COUNT = _takes(_count, "a positive whole number")
_NAME = _takes(_text, f"a name of at most {MAX_TEXT} characters")


@dataclass(frozen=True)
class Settings:
    stall_after: float = _setting(
        20.0, _SECONDS, "Seconds of pending work with no progress that raise an alarm."
    )
    always_busy: bool = _setting(
        False, _SWITCH, "For training: work is always pending, and any op is progress."
    )
    max_busy: float = _setting(1800.0, _SECONDS, "Seconds for which signs of work excuse a lack of progress.")
    action: str = _setting("capture", _one_of(ACTIONS), "What an alarm does: log, capture or stop.")
    stop_after: float = _setting(
        120.0, _SECONDS, "Seconds of unbroken alarm before an unproven wedge is stopped."
    )
    stop_scope: str = _setting(
        "job",
        _one_of(STOP_SCOPES),
        "Stop the whole job, or only the ranks, for their launcher to restart.",
    )
    kill_after: float = _setting(10.0, _SECONDS, "Seconds between SIGTERM and SIGKILL.")
    dry_run: bool = _setting(False, _SWITCH | {"if_bad": True}, "Say what stop would do, and signal nothing.")
    job: str = _setting("", _NAME, "The job's name.", "its program and model")
    replica: str = _setting(
        "", _NAME, "The data-parallel replica of this process. Without one it belongs to all."
    )
    notify_command: str = _setting(
        "",
        _takes(_text, "a command", secret=True),
        "A shell command to run when an alarm starts, changes or ends.",
    )
    webhook: str = _setting(
        "",
        _takes(_webhook, "an http or https URL, or a file that holds one", secret=True),
        "Where to post the same news as JSON. A file keeps the URL out of ps.",
    )
    metrics_file: str = _setting(
        "", _takes(_file, "a file's path"), "A Prometheus textfile to keep up to date."
    )
    listen: str = _setting(
        "",
        _takes(_listen, "PORT or HOST:PORT"),
        "Where to serve /metrics, /ready and /live. A bare port is loopback.",
    )
    run_dir: Path = _setting(  # noqa: RUF009
        default_run_dir, _FOLDER, "Where the rings are. Use a tmpfs.", "/dev/shm/wedgewatch-UID"
    )
    specimen_dir: Path = _setting(  # noqa: RUF009
        default_specimen_dir, _FOLDER, "Where specimens go.", "$XDG_STATE_HOME/wedgewatch/specimens"
    )
    keep_specimens: int = _setting(50, _COUNT, "How many specimens to keep. The oldest go first.")
    keep_megabytes: int = _setting(1024, _COUNT, "How many MiB the specimens may take.")
    stack_locals: bool = _setting(False, _SWITCH, "Keep local variables in specimens. They may hold prompts.")
    history: int = _setting(
        4096,
        _takes(_history, f"from {layout.MIN_HISTORY} to {layout.MAX_HISTORY}"),
        "How many ops a ring keeps.",
    )
    device_hooks: bool = _setting(
        True, _SWITCH, "Stamp graph replays and host syncs. Device marks need this."
    )
    device_marks: str = _setting(
        "eager",
        # Whoever gives another word, such as 0 or "none", most likely wants them off.
        _one_of(DEVICE_MARKS, if_bad="off"),
        "Where GPUs report their position: off, eager (outside CUDA graphs) or graphs (inside too).",
    )
    gpu_core_dump: bool = _setting(False, _SWITCH, "Take a core dump of a stuck GPU, before any stop.")
    store: str = _setting(
        "auto",
        _takes(_store, "auto, off, tcp://HOST:PORT, ray://HOST:PORT or file:///PATH"),
        "Where the job's hosts meet: auto, off, tcp://HOST:PORT, ray://HOST:PORT or file:///PATH.",
    )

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
                    if "if_bad" in setting.metadata:
                        values[name] = setting.metadata["if_bad"]
                    _complain(f"{error}; using {values.get(name, 'the default')}")
        return cls(**values)

    def as_variables(self) -> dict[str, str]:
        return {variable(name): str(value) for name, value in vars(self).items() if value != ""}


def variable(name: str) -> str:
    return PREFIX + name.upper()


def describe(name: str) -> tuple[str, str]:
    """What a setting means, and its default as text, which is empty for one that is off."""
    setting = Settings.__dataclass_fields__[name]
    default = "on" if setting.default is True else setting.default or ""
    return setting.metadata["meaning"], setting.metadata["shown"] or str(default).removesuffix(".0")


def report_misspelt_variables() -> None:
    """A variable that is nearly a setting's would otherwise do nothing, in silence."""
    known = [setting.name.upper() for setting in dataclasses.fields(Settings)]
    for name in sorted(os.environ):
        stem = name[len(PREFIX) :].upper()
        if name.upper().startswith(PREFIX) and name.removeprefix(PREFIX) not in known:
            import difflib

            if near := difflib.get_close_matches(stem, known, n=1, cutoff=0.7):
                _complain(f"{name!a} is no setting, and is ignored; did you mean {PREFIX}{near[0]}?")


def _complain(text: str) -> None:
    logging.getLogger("wedgewatch").error("wedgewatch: %s", text)


def _parse(rule: Mapping[str, Any], name: str, value: Any) -> Any:
    try:
        return rule["parse"](value)
    except (TypeError, ValueError, OverflowError):
        found = "" if rule.get("secret") else f", not {value!r:.80}"
        raise ValueError(f"{name} must be {rule['expected']}{found}") from None
