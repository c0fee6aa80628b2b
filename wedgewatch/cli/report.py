"""A verdict on one screen. Everything goes through `Text`, so nothing from a job is read as markup."""

from collections.abc import Iterator

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from wedgewatch.cli.options import print_json
from wedgewatch.evidence.ranks import fold_ranks, name_ranks
from wedgewatch.evidence.text import printable
from wedgewatch.evidence.verdict import ROLES, Difference, ProcessVerdict, Verdict
from wedgewatch.watchdog.wording import warning_note

_COLOURS = {"healthy": "green", "idle": "green", "inconclusive": "yellow"}
_STYLES = {"culprit": "bold red", "waiter": "yellow", "bystander": "dim"}
_MOST_ROWS = 6
_MOST_LINES = {"Warning": 3, "Evidence": 4, "Ruled out": 2, "Missing": 2, "Next": 2}


def show(verdict: Verdict, *, as_json: bool = False, verbose: bool = False) -> None:
    if as_json:
        return print_json(verdict)
    console = Console(highlight=False)
    for part in render(verdict, verbose):
        console.print(part)
    if verdict.specimen:
        # The terminal wraps this line, so that the path can be copied whole.
        console.print(Text.assemble(("Specimen   ", "bold"), printable(verdict.specimen)), soft_wrap=True)


def render(verdict: Verdict, verbose: bool = False) -> Iterator[RenderableType]:
    colour = _COLOURS.get(verdict.verdict, "yellow" if verdict.severity == "warning" else "red")
    yield Text.assemble(
        (verdict.verdict.upper().replace("_", " "), f"bold {colour}"),
        (f" ({printable(verdict.cause)}, {verdict.confidence}) ", colour),
        (printable(verdict.summary), "bold"),
        (warning_note(verdict), colour),
    )
    yield ""
    rows = fold_processes(verdict.processes)
    shown = rows if verbose or len(rows) <= _MOST_ROWS else rows[: _MOST_ROWS - 1]
    if shown:
        yield _process_table(verdict, shown)
    if hidden := sum(map(len, rows[len(shown) :])):
        yield Text(f"and {hidden} more processes", "dim")
    if verdict.first_difference:
        yield ""
        yield _difference_table(verdict.first_difference, verbose)
    yield ""
    sections = (verdict.warnings, verdict.evidence, verdict.ruled_out, verdict.missing, verdict.next_steps)
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for (title, most), lines in zip(_MOST_LINES.items(), sections, strict=True):
        kept = lines if verbose else lines[:most]
        for index, line in enumerate(kept):
            more = f" (+{len(lines) - most} with -v)" if index == most - 1 and len(kept) < len(lines) else ""
            grid.add_row("" if index else title, Text.assemble(printable(line), (more, "dim")))
    yield grid


def fold_processes(processes: list[ProcessVerdict]) -> list[list[ProcessVerdict]]:
    """Ranks that do the same thing share a row. Culprits come first, then waiters."""
    rows: dict[tuple[object, ...], list[ProcessVerdict]] = {}
    for line in processes:
        rows.setdefault(
            (line.role, line.state, line.doing, line.place, line.rank is None and line.name), []
        ).append(line)
    return sorted(rows.values(), key=lambda row: ROLES.index(row[0].role))


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


class _Rows:
    """A table, or two lines for each row where the table's columns would break a path in pieces."""

    def __init__(self, *columns: str, heading: str = "") -> None:
        self._heading = heading
        self._wide = Table(box=None, pad_edge=False, header_style="dim")
        for column in columns:
            self._wide.add_column(_text(column))
        self._narrow = Table.grid(padding=(0, 2))
        self._narrow.add_column(overflow="fold", max_width=24)
        self._narrow.add_column(overflow="fold")

    def add(self, cells: list[Text], in_words: list[Text], place: str) -> None:
        """The first cell says who. `in_words` are the others, but for the place, without their headers."""
        self._wide.add_row(*cells)
        lines = [Text(", ").join(filter(None, in_words)), _text(place and f"at {place}")]
        self._narrow.add_row(cells[0], Text("\n").join(filter(None, lines)))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        unlimited = options.update_width(options.max_width + 1000)
        if console.measure(self._wide, options=unlimited).maximum <= options.max_width:
            yield self._wide
        else:
            yield from [_text(self._heading, "dim")] if self._heading else []
            yield self._narrow


def _process_table(verdict: Verdict, rows: list[list[ProcessVerdict]]) -> _Rows:
    by_id = {line.id: line for line in verdict.processes}
    table = _Rows("who", "role", "state", "at", "waits on")
    for row in rows:
        first = row[0]
        lists = {id(line.waits_on): line.waits_on for line in row}.values()
        awaited = [
            by_id[peer] for peer in dict.fromkeys(peer for peers in lists for peer in peers) if peer in by_id
        ]
        others = [line.name or line.id for line in awaited if line.rank is None][:2]
        state = first.doing if first.state in ("waiting", "failed") and first.doing else first.state
        ranks = fold_ranks((line.rank for line in awaited if line.rank is not None), 4)
        peers, role = ", ".join(filter(None, [ranks, *others])), _text(first.role, _STYLES[first.role])
        cells = [_text(_who(row)), role, _text(state), _text(first.place), _text(peers)]
        noun = ("rank " if ranks.isdigit() else "ranks ") if ranks else ""
        table.add(cells, [role, _text(state), _text(peers and f"waits on {noun}{peers}")], first.place)
    return table


def _who(row: list[ProcessVerdict]) -> str:
    ranks = [line.rank for line in row if line.rank is not None]
    if ranks:
        return name_ranks(ranks)
    return (row[0].name or row[0].id) + (f" ({len(row)})" if len(row) > 1 else "")


def _difference_table(difference: Difference, verbose: bool) -> _Rows:
    heading = f"first difference: #{difference.seq}"
    table = _Rows(heading, "op", "root", "bytes", "dtype", "at", heading=heading)
    for side in difference.sides if verbose else difference.sides[:3]:
        root, size = (
            "" if side.root is None else str(side.root),
            "" if side.nbytes is None else f"{side.nbytes:,}",
        )
        cells = (name_ranks(side.ranks), side.op, root, size, side.dtype, side.place)
        in_words = (side.op, root and f"root {root}", size and f"{size} bytes", side.dtype)
        table.add(list(map(_text, cells)), list(map(_text, in_words)), side.place)
    return table
