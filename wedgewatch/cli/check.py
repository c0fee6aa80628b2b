"""`wedgewatch check`."""

import os
import sys
import time
import urllib.parse
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from wedgewatch.cli import check_output, options
from wedgewatch.evidence.text import printable
from wedgewatch.recorder import layout
from wedgewatch.recorder.settings import ACTIONS, Settings, is_web_address
from wedgewatch.watchdog.monitor.results import Outcome, Request

if TYPE_CHECKING:
    from wedgewatch.watchdog.monitor.round import Round

DEADLINE = 30.0
LONGEST_DEADLINE = 3600.0
LONGEST_START = 3.0  # a shell that has run for long may have turned into this process by exec
TO_FINISH = 0.2  # seconds, for printing and exiting
UNKNOWN = check_output.EXIT_CODES["unknown"]


class Command(options.Command):
    """The usual exit code of a wrong flag, 2, means "critical" here, and would fail a liveness probe."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        probe = "--probe" in args
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if not hasattr(error, "format_message"):
                raise
            _refuse(error.format_message(), probe)


def _refuse(message: str, probe: bool) -> NoReturn:
    print(f"WEDGEWATCH UNKNOWN - {printable(message)}".replace("|", r"\x7c"))
    options.fail(message, 0 if probe else UNKNOWN)


def check(
    as_json: Annotated[bool, typer.Option("--json", help="Print the outcome as JSON.")] = False,
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Print only when the state has changed, for cron's mail.")
    ] = False,
    probe: Annotated[
        bool, typer.Option("--probe", help="For liveness probes: exit 2 where a stop would act, else 0.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Add a report on each job.")] = False,
    deadline: Annotated[
        float | None,
        typer.Option(
            "--deadline",
            "--timeout",
            metavar="S",
            help=f"Seconds to end within. Default: {DEADLINE:g}, plus --kill-after for a stop.",
        ),
    ] = None,
    action: Annotated[
        str, typer.Option(metavar="|".join(ACTIONS), help="What an alarm does. No variable sets this one.")
    ] = "capture",
    stop_after: options.StopAfter = None,
    stop_scope: options.StopScope = None,
    kill_after: options.KillAfter = None,
    dry_run: options.DryRun = None,
    metrics_url: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="The /metrics of a vLLM or SGLang server without hooks."),
    ] = None,
    pid: Annotated[
        list[int] | None,
        typer.Option(
            "--pid", metavar="PID", help="Check this process and its descendants, and search for no others."
        ),
    ] = None,
    stall_after: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            help=f"Without hooks: seconds with no token in a stall. Default: {Settings.stall_after:g}.",
        ),
    ] = None,
    notify_command: options.NotifyCommand = None,
    webhook: options.Webhook = None,
    metrics_file: options.MetricsFile = None,
    keep_specimens: options.KeepSpecimens = None,
    keep_megabytes: options.KeepMegabytes = None,
    stack_locals: options.StackLocals = None,
    run_dir: options.RunDir = None,
    specimen_dir: options.SpecimenDir = None,
) -> None:
    """Take one look at this host, for cron or a probe.

    It exits with 0 for OK, 1 for a warning, 2 for a critical alarm, and 3 if it could not see.
    """
    from wedgewatch.watchdog.monitor import round  # Linux only, unlike `triage`

    began = _process_start()
    settings = options.settings_from(locals(), lambda message: _refuse(message, probe))
    if deadline is None:
        deadline = DEADLINE + (settings.kill_after if settings.action == "stop" else 0)
    elif not 1 <= deadline <= LONGEST_DEADLINE:
        _refuse(f"--deadline must be from 1 to {LONGEST_DEADLINE:g} seconds, not {deadline:g}", probe)
    for url in metrics_url or ():
        if not is_web_address(url) or urllib.parse.urlsplit(url).username:
            _refuse("--metrics-url must look like http://127.0.0.1:8000/metrics, with no password", probe)
    request = Request(
        settings,
        deadline=max(began + deadline - TO_FINISH, time.monotonic() + TO_FINISH),
        whole_host=not (options.is_chosen("run_dir", run_dir) or pid),
        run_dir_chosen=options.is_chosen("run_dir", run_dir),
        specimen_dir_chosen=options.is_chosen("specimen_dir", specimen_dir),
        stop_after=stop_after,
        probe=probe,
        pids=tuple(pid or ()),
        metrics_urls=tuple(dict.fromkeys(metrics_url or ())),
    )
    try:
        result = round.run(request, quiet)
    except Exception as error:  # a traceback's exit code would read as a warning, and fail a probe
        result = round.Round(Outcome(problems=[f"anything, since the check failed: {error!r}"]), changed=True)
    code = check_output.EXIT_CODES[result.outcome.state]
    if probe:
        code = 2 if any(job.would_stop for job in result.outcome.jobs) else 0
    if not quiet or (code if probe else result.changed):
        try:
            _show(result, request, code, time.monotonic() - began, as_json, verbose)
            sys.stdout.flush()
        except OSError:  # a closed pipe or a full disk must not change the exit code
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    raise typer.Exit(code)


def _process_start() -> float:
    """The deadline counts from when cron started us, imports included."""
    ticks = int(layout.stat_fields(os.getpid())[layout.STAT_START_TICKS])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.monotonic() - min(age, LONGEST_START)


def _show(result: "Round", request: Request, code: int, seconds: float, as_json: bool, verbose: bool) -> None:
    outcome = result.outcome
    ends = [
        f"{check_output.name_of(change.job)} has {change.event}."
        for change in result.changes
        if change.event in ("recovered", "ended")
    ]
    text = " ".join(
        [check_output.describe(outcome) or _nothing_found(request), *ends[: check_output.MOST_JOBS]]
    )
    for line in result.troubles:
        print(f"wedgewatch: {printable(line)}", file=sys.stderr)
    if as_json:
        print(check_output.as_json(outcome, text, code, seconds))
        return
    print(check_output.status_line(outcome, text, seconds), flush=True)
    for job in outcome.jobs:
        if verbose and job.verdict:
            from wedgewatch.cli import report

            print(f"\n{printable(check_output.name_of(job))}", flush=True)
            report.show(job.verdict)
        for line in job.notes if verbose or job.state != "ok" else ():
            print(f"wedgewatch: {printable(line)}", file=sys.stderr)


def _nothing_found(request: Request) -> str:
    if request.whole_host or not request.run_dir_chosen:
        return f"No job{' of this user' * (os.geteuid() != 0)}{' with hooks' * request.probe} is running."
    return f"No job has a ring in {request.settings.run_dir}."
