"""`wedgewatch top`: the flags, the keys and the refresh."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from wedgewatch.cli.options import RunDir, fail, is_chosen, settings_from

FIRST_ANSWERS = 7.0  # seconds, a little over NVML's own deadline


def top(
    interval: Annotated[float, typer.Option(metavar="S", help="Seconds between looks.")] = 1.0,
    once: Annotated[
        bool, typer.Option("--once", help="Print one look, as happens without a terminal.")
    ] = False,
    run_dir: RunDir = None,
) -> None:
    """Show this host's jobs, ranks, waits and GPUs, live."""
    from rich.console import Console
    from rich.live import Live

    from wedgewatch.cli.top.screen import draw
    from wedgewatch.cli.top.sight import Observer

    if not 0.1 <= interval <= 3600:
        fail(f"--interval must be from 0.1 to 3600 seconds, not {interval:g}")
    folder = settings_from({"run_dir": run_dir}).run_dir
    whole_host = not is_chosen("run_dir", run_dir)
    where = "on this host" if whole_host else f"in {folder}"
    observer, console = Observer(folder, whole_host), Console(highlight=False)
    if once or not sys.stdout.isatty() or console.is_dumb_terminal:
        observer.await_first_answers(FIRST_ANSWERS)
        console.print(draw(observer.look(), where, console))
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is put back
    with (
        contextlib.suppress(KeyboardInterrupt),
        _single_keys() as keyboards,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            live.update(draw(observer.look(), where, console, console.height), refresh=True)
            if select.select(keyboards, [], [], interval)[0] and os.read(keyboards[0], 1) in b"qQ\x04":
                return


@contextlib.contextmanager
def _single_keys() -> Iterator[list[int]]:
    import termios
    import tty

    if not os.isatty(0):
        yield []
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield [0]
    finally:
        with contextlib.suppress(termios.error):  # the terminal has gone
            termios.tcsetattr(0, termios.TCSAFLUSH, before)
