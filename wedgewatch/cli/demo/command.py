"""Starts the demo server, waits for the alarm, and shows the verdict on the specimen."""

import contextlib
import importlib.util
import logging
import os
import queue
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.cli import report
from wedgewatch.cli.demo.scenarios import READY, SCENARIOS
from wedgewatch.cli.options import AsJson, RunDir, SpecimenDir, Verbose, argument, fail, settings_from
from wedgewatch.collectors.jobs.run_folder import RunFolder
from wedgewatch.collectors.specimens import specimen
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.watchdog.specimens import on_demand
from wedgewatch.watchdog.wording import alarm_line

if TYPE_CHECKING:
    from wedgewatch.watchdog.run import Launcher

STALL_AFTER = 3.0
START_DEADLINE = 180.0
ALARM_DEADLINE = 30.0


def demo(
    scenario: Annotated[str, argument(f"[{'|'.join(SCENARIOS)}]")] = "deadlock",
    as_json: AsJson = False,
    verbose: Verbose = False,
    run_dir: RunDir = None,
    specimen_dir: SpecimenDir = None,
) -> None:
    """Wedge real ranks, and show the alarm and the verdict.

    The default is a deadlock. It exits with 0 if the verdict is the expected one.
    """
    from wedgewatch.watchdog.run import Launcher  # Linux only, unlike `triage`

    name = scenario.lower().replace("-", "_").replace(" ", "_")
    if name not in SCENARIOS:
        fail(f"there is no scenario {scenario!r}; choose one of {', '.join(SCENARIOS)}")
    if importlib.util.find_spec("torch") is None:
        fail("the demo needs torch: pip install torch")
    expected = SCENARIOS[name]
    wedges = expected.verdict not in ("healthy", "idle")
    own = {"stall_after": STALL_AFTER, "action": "capture", "job": f"demo-{name}-{os.getpid()}"}
    settings = settings_from(own | {"run_dir": run_dir, "specimen_dir": specimen_dir})
    logging.getLogger("wedgewatch").disabled = True  # the demo prints the alarm itself, in its place
    alarms: queue.Queue[Verdict] = queue.Queue()
    _tell("Starting 4 gloo ranks: 2 pipeline stages of 2 tensor shards.")
    with Launcher(settings, alarms.put) as watch, _server(name, watch) as pid:
        _tell(f"Serving, with --stall-after {STALL_AFTER:g}. Now {expected.story}.\n")
        alarm = None
        with contextlib.suppress(queue.Empty):
            alarm = alarms.get(timeout=ALARM_DEADLINE if wedges else 2 * STALL_AFTER)
        if alarm is None:
            _tell("No alarm. Taking a specimen by hand.\n")
            (verdict,) = on_demand.capture_now(settings.run_dir, settings.specimen_dir, [pid])
        else:
            _tell(f"wedgewatch: {alarm_line(alarm)}")
            _tell("\nAdding stacks, a profile and GPU samples to the specimen.\n")
            verdict = _when_complete(alarm)
    for job in RunFolder(settings.run_dir).jobs():
        if settings.job in job.names:
            job.remove()
    report.show(verdict, as_json=as_json, verbose=verbose)
    if (verdict.verdict, verdict.culprits, alarm is not None) != (
        expected.verdict,
        expected.culprits,
        wedges,
    ):
        fail(
            f"expected {expected.verdict} with culprits {expected.culprits},"
            f" and {'an' if wedges else 'no'} alarm",
            1,
        )


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _when_complete(alarm: Verdict) -> Verdict:
    if alarm.specimen is None:
        return alarm
    folder = Path(alarm.specimen)
    specimen.await_completion(folder)
    verdict = analyze(specimen.read(folder))
    verdict.specimen = alarm.specimen
    return verdict


@contextlib.contextmanager
def _server(scenario: str, watch: "Launcher") -> Iterator[int]:
    root = str(Path(__file__).parents[3])
    program = (
        f"import sys; sys.path.append({root!r}); from {__package__} import server; server.main(*sys.argv[1:])"
    )
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as errors:
        server = subprocess.Popen(
            [sys.executable, "-c", program, scenario, str(Path(folder, "store"))],
            env=watch.environment | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        )
        assert server.stdout is not None
        try:
            started = select.select([server.stdout], [], [], START_DEADLINE)[0]
            if not started or server.stdout.readline().decode().strip() != READY:
                errors.seek(0)
                fail(
                    "the demo server did not start:"
                    f" {(errors.read().strip().splitlines() or ['no output'])[-1]}"
                )
            yield server.pid
        finally:
            watch.mark_closing()
            # The leader is not reaped until after this, so the group's id can't have been reused.
            os.killpg(server.pid, signal.SIGKILL)
            server.communicate()
