"""The `wedgewatch` command."""

import logging
from typing import Annotated

import typer

import wedgewatch
from wedgewatch.cli import capture, run, triage
from wedgewatch.cli.demo import command as demo

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(triage.triage)
app.command()(capture.capture)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"wedgewatch {wedgewatch.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Says why a distributed PyTorch job hangs, on which rank and at which line."""


def main() -> None:
    logging.basicConfig(format="%(message)s")
    app(prog_name="wedgewatch")
