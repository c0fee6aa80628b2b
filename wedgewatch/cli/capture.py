"""`wedgewatch capture`."""

from typing import Annotated

import typer

from wedgewatch.cli import report
from wedgewatch.cli.options import AsJson, RunDir, SpecimenDir, StackLocals, Verbose, fail, settings_from
from wedgewatch.evidence.base import InputError
from wedgewatch.watchdog.specimens import on_demand


def capture(
    pid: Annotated[
        list[int] | None,
        typer.Option(
            "--pid",
            metavar="PID",
            help="A process of the job, with or without hooks; repeat it for more.",
            show_default="every job",
        ),
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
    run_dir: RunDir = None,
    specimen_dir: SpecimenDir = None,
    stack_locals: StackLocals = None,
) -> None:
    """Take a specimen of a live job now."""
    settings = settings_from(locals())
    try:
        for verdict in on_demand.capture_now(settings.run_dir, settings.specimen_dir, pid or [], settings):
            report.show(verdict, as_json=as_json, verbose=verbose)
    except InputError as error:
        fail(error)
    except OSError as error:
        fail(f"{error.filename or settings.specimen_dir}: {error.strerror}")
