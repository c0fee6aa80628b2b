"""What every generated job must get: its verdict, and a report of one screen."""

import io

from rich.console import Console

from wedgewatch.cli import report

COLUMNS, LINES = 110, 40


def report_lines(verdict):
    console = Console(file=io.StringIO(), width=COLUMNS)
    for part in report.render(verdict):
        console.print(part)
    return console.file.getvalue().splitlines()


def faults_in(verdict, scenario):
    """Empty if all is right."""
    found = []
    gist = (verdict.verdict, verdict.cause, verdict.culprits)
    if gist != (scenario.verdict, scenario.cause, scenario.culprits):
        found.append(f"wrong verdict: {verdict.verdict} ({verdict.cause}): {verdict.summary}")
    if len(verdict.processes) != scenario.layout.size:
        found.append(f"{len(verdict.processes)} processes in the verdict")
    if scenario.drifter is not None:
        named = [line for line in verdict.warnings if f"rank {scenario.drifter} " in line]
        if len(named) < 2:
            found.append("the old difference in an op, or in an agreed value, was missed")
    if (lines := len(report_lines(verdict))) > LINES:
        found.append(f"the report has {lines} lines")
    return found
