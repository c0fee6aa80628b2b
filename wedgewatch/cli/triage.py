"""`wedgewatch triage`."""

from pathlib import Path
from typing import Annotated

import typer

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.cli import report
from wedgewatch.cli.options import AsJson, Verbose, fail
from wedgewatch.collectors.intake import read_paths
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.verdict import Verdict


def triage(
    paths: Annotated[list[Path], typer.Argument(help="A specimen, or folders and files.", readable=False)],
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Give the verdict on a specimen. Exit 0 no wedge, 1 wedge, 2 error, 3 inconclusive."""
    try:
        verdict = analyze(read_paths(paths))
    except InputError as error:
        fail(error)
    report.show(verdict, as_json=as_json, verbose=verbose)
    raise typer.Exit(exit_code(verdict))


def exit_code(verdict: Verdict) -> int:
    return 1 if verdict.wedged else 3 if verdict.verdict == "inconclusive" else 0
