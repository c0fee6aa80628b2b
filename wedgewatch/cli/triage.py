"""`wedgewatch triage`."""

import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.cli import report
from wedgewatch.cli.options import AsJson, Verbose, fail
from wedgewatch.collectors.intake import Intake, take_in
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.text import printable
from wedgewatch.evidence.verdict import Verdict

_BAR_AFTER = 0.5  # seconds; most input is read before a bar would be seen
_MOST_NAMES = 6


def triage(
    paths: Annotated[
        list[Path],
        typer.Argument(
            help="Specimens, dumps, logs, folders or archives; - is standard input.", readable=False
        ),
    ],
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Give the verdict on a specimen, dumps or logs. Exit 0 no wedge, 1 wedge, 2 error, 3 inconclusive."""
    try:
        intake = read_with_progress(paths)
    except InputError as error:
        fail(error)
    verdict = analyze(intake.evidence)
    report.show(verdict, as_json=as_json, verbose=verbose)
    console = Console(stderr=as_json, highlight=False, soft_wrap=True)
    for line in describe_files(intake, verbose):
        console.print(Text(printable(line), "dim"))
    raise typer.Exit(exit_code(verdict))


def exit_code(verdict: Verdict) -> int:
    return 1 if verdict.wedged else 3 if verdict.verdict == "inconclusive" else 0


def read_with_progress(paths: list[Path]) -> Intake:
    console = Console(stderr=True)
    if not console.is_terminal:
        return take_in(paths)
    name = TextColumn("{task.description}", markup=False)
    bar = Progress(
        name, BarColumn(), DownloadColumn(), TimeRemainingColumn(), console=console, transient=True
    )
    task = bar.add_task("", total=None)
    show_at = time.monotonic() + _BAR_AFTER

    def advance(file: str, done: int, size: int | None) -> None:
        if time.monotonic() >= show_at:
            bar.update(task, description=printable(file)[-40:], completed=done, total=size)
            bar.start()

    try:
        return take_in(paths, advance)
    finally:
        bar.stop()


def describe_files(intake: Intake, verbose: bool) -> list[str]:
    kinds = Counter(kind for found in intake.used.values() for kind in found)
    if verbose:
        lines = [f"Used {name}: {', '.join(found)}" for name, found in intake.used.items()]
        return lines + [f"Not recognised: {name}" for name in intake.unrecognised]
    lines = (
        []
        if list(intake.used.values()) == [["specimen"]]
        else [f"Used {_names(list(intake.used))}: {', '.join(kinds)}"]
    )
    return lines + ([f"Not recognised: {_names(intake.unrecognised)}"] if intake.unrecognised else [])


def _names(files: list[str]) -> str:
    more = f" and {len(files) - _MOST_NAMES} more (-v lists them)" if len(files) > _MOST_NAMES else ""
    return ", ".join(Path(file).name for file in files[:_MOST_NAMES]) + more
