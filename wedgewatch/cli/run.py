"""`wedgewatch run`."""

import logging
from typing import Annotated

import typer

from wedgewatch.cli import options
from wedgewatch.cli.options import RunDir, SpecimenDir, fail, settings_from


def run(
    command: Annotated[list[str], options.argument("-- PROGRAM...")],
    stall_after: options.StallAfter = None,
    action: options.Action = None,
    always_busy: options.AlwaysBusy = None,
    max_busy: options.MaxBusy = None,
    job: options.JobName = None,
    store: options.Store = None,
    device_marks: options.DeviceMarks = None,
    run_dir: RunDir = None,
    specimen_dir: SpecimenDir = None,
    stop_after: options.StopAfter = None,
    stop_scope: options.StopScope = None,
    kill_after: options.KillAfter = None,
    dry_run: options.DryRun = None,
    notify_command: options.NotifyCommand = None,
    webhook: options.Webhook = None,
    metrics_file: options.MetricsFile = None,
    listen: options.Listen = None,
    keep_specimens: options.KeepSpecimens = None,
    keep_megabytes: options.KeepMegabytes = None,
    stack_locals: options.StackLocals = None,
    gpu_core_dump: options.GpuCoreDump = None,
) -> None:
    """Run a program, unchanged, and watch it.

    Every Python process of the program gets the hooks.
    It exits with the program's own code, or with 75 if --action stop ended the job.
    """
    from wedgewatch.watchdog import run as launcher  # Linux only, unlike `triage`

    settings = settings_from(locals())
    for_a_stop = {
        "--stop-scope": stop_scope,
        "--dry-run": dry_run,
        "--kill-after": kill_after,
        "--stop-after": stop_after and not settings.listen,  # /live follows it too
    }
    if settings.action != "stop" and (flag := next(filter(for_a_stop.get, for_a_stop), None)):
        logging.getLogger("wedgewatch").warning("wedgewatch: %s does nothing without --action stop", flag)
    try:
        code = launcher.run(command, settings)
    except OSError as error:
        fail(
            f"can't run {command[0]}: {error.strerror}", 127 if isinstance(error, FileNotFoundError) else 126
        )
    raise typer.Exit(code)
