"""What the commands share: flags, settings and the way to fail."""

import os
import stat
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec
import typer
from typer.core import TyperCommand

from wedgewatch.evidence.text import printable
from wedgewatch.recorder.settings import Settings, describe, report_misspelt_variables, variable

ERROR = 2


def _flag(name: str, metavar: str | None = None) -> Any:
    """The flag of a setting. One without a `metavar` is a switch."""
    meaning, default = describe(name)
    text = meaning + f" Default: {default}." * bool(default)
    return typer.Option(f"--{name.replace('_', '-')}", help=text, metavar=metavar, show_default=False)


StallAfter = Annotated[float | None, _flag("stall_after", "S")]
AlwaysBusy = Annotated[bool | None, _flag("always_busy")]
MaxBusy = Annotated[float | None, _flag("max_busy", "S")]
Action = Annotated[str | None, _flag("action", "ACTION")]
StopAfter = Annotated[float | None, _flag("stop_after", "S")]
StopScope = Annotated[str | None, _flag("stop_scope", "job|ranks")]
KillAfter = Annotated[float | None, _flag("kill_after", "S")]
DryRun = Annotated[bool | None, _flag("dry_run")]
JobName = Annotated[str | None, _flag("job", "NAME")]
NotifyCommand = Annotated[str | None, _flag("notify_command", "CMD")]
Webhook = Annotated[str | None, _flag("webhook", "URL|FILE")]
MetricsFile = Annotated[Path | None, _flag("metrics_file", "FILE")]
Listen = Annotated[str | None, _flag("listen", "[HOST:]PORT")]
RunDir = Annotated[Path | None, _flag("run_dir", "DIR")]
SpecimenDir = Annotated[Path | None, _flag("specimen_dir", "DIR")]
KeepSpecimens = Annotated[int | None, _flag("keep_specimens", "N")]
KeepMegabytes = Annotated[int | None, _flag("keep_megabytes", "N")]
StackLocals = Annotated[bool | None, _flag("stack_locals")]
DeviceMarks = Annotated[str | None, _flag("device_marks", "MODE")]
GpuCoreDump = Annotated[bool | None, _flag("gpu_core_dump")]
Store = Annotated[str | None, _flag("store", "URL")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show every process and all the evidence.")]


class Command(TyperCommand):
    """Shows the arguments in the usage line as their metavars are written. The help text explains them."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(p.metavar or "" for p in self.params if p.param_type_name == "argument")]


def argument(metavar: str, **more: Any) -> Any:
    """Typer would list an argument with its Python type, so it is hidden there."""
    return typer.Argument(metavar=metavar, hidden=True, **more)


def open_private(path: str, flags: int) -> int:
    """An `opener` for what holds evidence: only this user may read the file, even one that existed."""
    descriptor = os.open(path, flags, 0o600)
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.chmod(path, 0o600)
    return descriptor


def fail(message: object, code: int = ERROR) -> NoReturn:
    print(f"wedgewatch: {printable(str(message))}", file=sys.stderr)
    raise typer.Exit(code)


def print_json(content: object) -> None:
    typer.echo(msgspec.json.format(msgspec.json.encode(content), indent=2))


def settings_from(arguments: Mapping[str, Any], refuse: Callable[[str], NoReturn] = fail) -> Settings:
    """Takes the settings among a command's arguments. A switch that is off was not given."""
    report_misspelt_variables()
    names = Settings.__dataclass_fields__.keys() & arguments.keys()
    try:
        return Settings.resolve(**{name: arguments[name] for name in names if arguments[name] is not False})
    except ValueError as error:
        name, _, rest = str(error).partition(" ")
        refuse(f"--{name.replace('_', '-')} {rest}")


def is_chosen(setting: str, flag: object) -> bool:
    """Whether a flag or a variable gives it."""
    return flag is not None or bool(os.environ.get(variable(setting)))
