"""`wedgewatch incidents`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from wedgewatch.analyzers.report.phrases import count
from wedgewatch.cli.incidents import grouping
from wedgewatch.cli.incidents.grouping import Suspect, Wedge
from wedgewatch.cli.incidents.reading import Reader
from wedgewatch.cli.options import argument, fail, print_json, settings_from
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.text import first_few, printable

MOST_WEDGES, MOST_NAMES, MOST_PROBLEMS = 20, 4, 5


class _Unbroken(Text):
    """A line that only the terminal wraps, so that its path can be copied whole."""


def incidents(
    folders: Annotated[list[Path] | None, argument("[DIR]...", readable=False)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every incident, as JSON.")] = False,
) -> None:
    """List past incidents, grouped by wedge.

    A DIR is a folder of specimens or a bundle, from any host. Without one, it reads this user's specimens.
    """
    if missing := [path for path in folders or () if not path.exists()]:
        fail(f"{missing[0]}: there is no such folder or file")
    paths = folders or [settings_from({}).specimen_dir]
    try:
        read = Reader([path for path in paths if path.exists()])
    except InputError as error:
        fail(error)
    if read.problems and not read.specimens:
        fail("; ".join(read.problems[:MOST_PROBLEMS]))
    found = grouping.into_incidents(read.sightings)
    wedges, suspects = grouping.into_wedges(found), grouping.suspects(found)
    if as_json:
        counts = {"schema": 1, "specimens": read.specimens, "incidents": len(found)}
        return print_json(counts | {"groups": wedges, "suspects": suspects, "problems": read.problems})
    console = Console(highlight=False)
    if found:
        lead = f"{count(len(found), 'incident')} of {count(len(wedges), 'wedge')}"
        console.print(Text(f"{lead}, in {count(read.specimens, 'specimen')}. Times are in UTC.", "bold"))
    else:
        where = printable(", ".join(map(str, paths)))
        console.print(Text(f"No incident among {count(read.specimens, 'specimen')} in {where}."))
    for part in _render(wedges, suspects):
        console.print(part, soft_wrap=isinstance(part, _Unbroken))
    for line in read.problems[:MOST_PROBLEMS]:
        print(f"wedgewatch: left out {printable(line)}", file=sys.stderr)
    if more := len(read.problems[MOST_PROBLEMS:]):
        print(f"wedgewatch: left out {more} more, which --json lists", file=sys.stderr)


def _render(wedges: list[Wedge], suspects: list[Suspect]) -> Iterator[RenderableType]:
    for suspect in suspects[:MOST_WEDGES]:
        yield ""
        yield Text(printable(_accusation(suspect)), "yellow")
    for wedge in wedges[:MOST_WEDGES]:
        yield ""
        kind = f"{wedge.verdict.upper().replace('_', ' ')} ({printable(wedge.cause)})"
        kind += ", a warning" * (wedge.severity == "warning")
        colour = "bold red" if wedge.severity == "critical" else "bold yellow"
        yield Text.assemble(
            (f"{wedge.count:,} x ", "bold"), (kind, colour), f"  {printable(wedge.fingerprint)}"
        )
        times = dict.fromkeys(f"{each:%a %Y-%m-%d %H:%M}" for each in (wedge.first, wedge.last))
        rows = {
            "Where": first_few(wedge.places, MOST_NAMES),
            "When": " to ".join(times),
            "Jobs": _tallied(wedge.jobs),
            "Hosts": _tallied(wedge.hosts),
            "GPUs": _tallied(wedge.gpus),
            "Latest": wedge.summary,
        }
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="dim", no_wrap=True, min_width=len("  Specimen"))
        grid.add_column(overflow="fold")
        for title, text in rows.items():
            if text:
                grid.add_row(f"  {title}", Text(printable(text)))
        yield grid
        yield _Unbroken.assemble(("  Specimen  ", "dim"), printable(wedge.incidents[0].specimens[0]))
    if rest := wedges[MOST_WEDGES:]:
        yield Text(f"\nand {count(len(rest), 'rarer wedge')}, which --json lists", "dim")


def _accusation(suspect: Suspect) -> str:
    who = f"Host {suspect.name}" if suspect.kind == "host" else f"{suspect.name} on {suspect.host}"
    text = f"{who} was the culprit {suspect.count:,} times, far more often than the others"
    if suspect.wedges > 1:
        return f"{text}, in {suspect.wedges} different wedges. Have it checked."
    if len(suspect.ranks) == 1:
        return f"{text}. It was always rank {suspect.ranks[0]} in one wedge, so the code may be at fault."
    return f"{text}. Have it checked."


def _tallied(counts: dict[str, int]) -> str:
    names = [f"{name} ({times:,})" if len(counts) > 1 else name for name, times in counts.items()]
    return first_few(names, MOST_NAMES)
