"""Runs the trials, and prints each result as it comes."""

import os
import sys
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from wedgewatch.cli.doctor.result import ANYWHERE, BARE_METAL, DOCKER, KUBERNETES, Report, Result
from wedgewatch.cli.options import RunDir, SpecimenDir, fail, print_json, settings_from
from wedgewatch.evidence.text import printable
from wedgewatch.recorder.settings import Settings

_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "failed": "bold red"}
_STATUS_WIDTH, _NAME_WIDTH = 8, 13


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    run_dir: RunDir = None,
    specimen_dir: SpecimenDir = None,
) -> None:
    """Check that each instrument works on this host.

    It makes each one fire, says how to fix those that can't, and exits with 1 if one fails.
    """
    if sys.platform != "linux":
        fail("the live instruments need Linux; `triage` works here", 1)
    console, place = Console(highlight=False), _where_we_are()
    results = []
    for result in _trials(settings_from({"run_dir": run_dir, "specimen_dir": specimen_dir})):
        results.append(result)
        if not as_json:
            _show(result, place, console)
    failed = [result.name for result in results if result.status == "failed"]
    if as_json:
        print_json(Report(ok=not failed, environment=place, checks=results))
    elif failed:
        console.print(Text(f"\nNot working: {', '.join(dict.fromkeys(failed))}.", "bold red"))
    else:
        warned = any(result.status == "warning" for result in results)
        console.print(
            Text(f"\nEvery instrument that applies here works{', with warnings' * warned}.", "green")
        )
    raise typer.Exit(1 if failed else 0)


def _trials(settings: Settings) -> Iterator[Result]:
    from wedgewatch.cli.doctor import drill, folders, instruments, marks  # Linux only, unlike `triage`

    with folders.made_for_now(settings.specimen_dir), folders.made_for_now(settings.run_dir):
        run_folder = folders.try_run_folder(settings)
        yield run_folder
        yield folders.try_specimen_folder(settings)
        run_dir = settings.run_dir if folders.holds_a_drill(run_folder, settings) else None
        yield from drill.run(run_dir)
        yield (nvml := instruments.try_nvml())
        if nvml.status in ("ok", "warning"):
            yield marks.try_marks(run_dir)
        else:
            yield Result(marks.NAME, "skipped", "They need a GPU that NVML can read.")
    yield from instruments.try_engines()


def _where_we_are() -> str:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return KUBERNETES
    return DOCKER if any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))) else BARE_METAL


def _show(result: Result, place: str, console: Console) -> None:
    grid = Table.grid()
    grid.add_column(width=_STATUS_WIDTH)
    grid.add_column(width=_NAME_WIDTH + 1, style="bold")
    grid.add_column(overflow="fold")
    grid.add_row(
        Text(result.status, _STYLES[result.status]), Text(result.name), Text(printable(result.detail))
    )
    console.print(grid)
    fixes = result.fixes if result.status != "skipped" else {}
    for where in sorted(fixes, key=lambda where: where != place):
        label = "fix" if where == ANYWHERE else where + (" (here)" if where == place else "")
        # Left to the terminal to wrap, so that a command can be copied whole.
        line = Text.assemble(" " * _STATUS_WIDTH, (f"{label}: ", "cyan"), printable(fixes[where]))
        console.print(line, soft_wrap=True)
