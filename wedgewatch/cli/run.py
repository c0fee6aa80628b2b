"""`wedgewatch run`."""

from typing import Annotated

import typer

from wedgewatch.cli.options import RunDir, SpecimenDir, fail, settings_from
from wedgewatch.recorder.settings import ACTIONS, Settings


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="The program, unchanged.")],
    stall_after: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            help="Seconds of pending work with no progress that raise an alarm.",
            show_default=f"{Settings.stall_after:g}",
        ),
    ] = None,
    action: Annotated[
        str | None,
        typer.Option(metavar="|".join(ACTIONS), help="What an alarm does.", show_default=Settings.action),
    ] = None,
    always_busy: Annotated[
        bool | None, typer.Option("--always-busy", help="For training: work is always pending.")
    ] = None,
    job: Annotated[str | None, typer.Option(metavar="NAME", help="The job's name in reports.")] = None,
    run_dir: RunDir = None,
    specimen_dir: SpecimenDir = None,
) -> None:
    """Run a program with hooks in every Python process, and watch it from outside too."""
    from wedgewatch.watchdog import outside  # Linux only, unlike `triage`

    settings = settings_from(
        stall_after=stall_after,
        action=action,
        always_busy=always_busy or None,
        job=job,
        run_dir=run_dir,
        specimen_dir=specimen_dir,
    )
    try:
        code = outside.run(command, settings)
    except OSError as error:
        fail(
            f"can't run {command[0]}: {error.strerror}", 127 if isinstance(error, FileNotFoundError) else 126
        )
    raise typer.Exit(code)
