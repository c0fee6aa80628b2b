"""What the commands share: flags, settings and the way to fail."""

import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from wedgewatch.evidence.text import printable
from wedgewatch.recorder.settings import Settings

ERROR = 2

RunDir = Annotated[
    Path | None,
    typer.Option(help="Where the rings are.", show_default="/dev/shm/wedgewatch-UID", metavar="DIR"),
]
SpecimenDir = Annotated[
    Path | None,
    typer.Option(
        help="Where specimens go.", show_default="$XDG_STATE_HOME/wedgewatch/specimens", metavar="DIR"
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show every process and all the evidence.")]


def fail(message: object, code: int = ERROR) -> NoReturn:
    print(f"wedgewatch: {printable(str(message))}", file=sys.stderr)
    raise typer.Exit(code)


def settings_from(**flags: Any) -> Settings:
    try:
        return Settings.resolve(**flags)
    except ValueError as error:
        name, _, rest = str(error).partition(" ")
        fail(f"--{name.replace('_', '-')} {rest}")
