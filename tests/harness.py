"""Starts real jobs for the tests, and ends them."""

import contextlib
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import reaper
import tiers

import wedgewatch
from wedgewatch.analyzers.analyze import analyze
from wedgewatch.collectors.jobs.run_folder import RunFolder
from wedgewatch.collectors.specimens import specimen
from wedgewatch.recorder import layout
from wedgewatch.watchdog.agent import contact

ROOT = Path(__file__).parents[1]
WEDGEWATCH = [sys.executable, "-m", "wedgewatch"]
# Generous, for a busy machine; no test asserts on speed.
DEADLINE = float(os.environ.get("TEST_DEADLINE", 90))

needs_recent_gloo = pytest.mark.skipif(
    tuple(map(int, importlib.metadata.version("torch").split(".")[:2])) < (2, 10),
    reason="an old gloo has no flight recorder, reduce_scatter or FSDP",
)

# Rank 1 fills its room for sites, labels and threads' names to the last byte. Its names have no digits.
FILL_NAMES = """
    import itertools, string
    from wedgewatch.recorder import names
    words = map("".join, itertools.product(string.ascii_lowercase, repeat=3))
    for width in [1000] * 130 + [100] * 40 + [4] * 100 if rank == 1 else ():
        name = next(words).ljust(width, "x")
        code = compile("with ww.waiting(name, timeout=1): pass", name, "exec")
        thread = threading.Thread(target=exec, args=(code, {"ww": ww, "name": name}), name=name)
        thread.start(); thread.join()
    assert rank != 1 or not any(names.intern(f"one more {pool}", pool) for pool in ("site", "label", "key"))
"""


def poll(condition, what="the condition", seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(0.05)
    return result


def environment(**extra):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("WEDGEWATCH_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of many processes compiles the package again
    if "WEDGEWATCH_STAMP" in os.environ:
        inherited["WEDGEWATCH_STAMP"] = os.environ["WEDGEWATCH_STAMP"]
    inherited["TORCH_FR_BUFFER_SIZE"] = "2000"  # not every release has it on by default
    return (
        inherited
        | {"PYTHONPATH": tiers.python_path(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        | extra
    )


def cli(*arguments, **options):
    options.setdefault("env", environment(COLUMNS="100"))
    command = [*WEDGEWATCH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, **options)


def roles(verdict):
    return {line.rank: line.role for line in verdict.processes}


def process(verdict, rank):
    return next(line for line in verdict.processes if line.rank == rank)


def mentions(lines, *parts):
    return any(all(part in line for part in parts) for line in lines)


class Job:
    """A program in a folder of its own, with its own rings and specimens, in its own process group.

    With `ranks`, the program is the body of each rank, and has the names that rank_runner.py gives it.
    With `ranks=0` it is an ordinary script. `launcher` goes before its command, and keywords become
    WEDGEWATCH_* variables. An ordinary job starts from `forks`, a `ForkServer`, where one is given.
    """

    runner = ROOT / "tests/rank_runner.py"

    def __init__(
        self,
        folder,
        program,
        ranks=2,
        *,
        install=True,
        join=True,
        launcher=(),
        env=None,
        forks=None,
        plan=None,
        **settings,
    ):
        assert not tiers.in_unit_test(), f"this unit test starts a job, so {tiers.ADVICE}"
        self.folder = folder
        self.run_dir, self.specimen_dir = folder / "run", folder / "specimens"
        folder.mkdir(exist_ok=True)
        self.program = folder / "program.py"
        self.program.write_text(textwrap.dedent(program))
        plan = {"ranks": ranks, "install": install, "join": join} | (plan or {})
        (folder / "plan.json").write_text(json.dumps(plan))
        settings = {"stall_after": 2, "run_dir": self.run_dir, "specimen_dir": self.specimen_dir} | settings
        self.env = environment(
            **{f"WEDGEWATCH_{name.upper()}": str(value) for name, value in settings.items()}
        )
        self.env |= env or {}
        script = [self.runner, folder] if ranks else [self.program]
        # A fork is too late for what is read at exec, on torch's import, or from /proc/PID/environ.
        if forks and ranks and install and not (launcher or env or "action" in settings):
            self.process = psutil.Process(forks.start(script, self.env, folder, folder / "log"))
        else:
            with open(folder / "log", "ab") as log:
                self.process = subprocess.Popen(
                    [*map(str, launcher), sys.executable, *map(str, script)],
                    env=self.env,
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        reaper.add(self.process.pid)

    @property
    def log(self):
        lines = (self.folder / "log").read_text(errors="replace").splitlines(keepends=True)
        return "".join(line for line in lines if "connected peer ranks" not in line)  # some gloos chatter

    def poll(self, condition, what):
        return poll(condition, lambda: f"{what}; the job's log:\n{self.log}\n{self.stacks()}")

    def stacks(self):
        """Where the job's processes are, for a test that has waited in vain."""
        dumps = []
        with contextlib.suppress(psutil.Error):
            first = psutil.Process(self.process.pid)
            for each in (first, *first.children(recursive=True)):
                command = [
                    Path(sys.executable).with_name("py-spy"),
                    "dump",
                    "--nonblocking",
                    f"--pid={each.pid}",
                ]
                with contextlib.suppress(OSError):
                    dumps.append(subprocess.run(command, capture_output=True, text=True).stdout)
        return "\n".join(dumps)

    def await_log(self, text):
        self.poll(lambda: text in self.log, repr(text))

    def flag(self, name):
        (self.folder / f"flag-{name}").touch()

    def await_flag(self, *names):
        self.poll(lambda: all((self.folder / f"flag-{name}").exists() for name in names), f"flags {names}")

    def pid(self, rank):
        path = self.folder / f"pid-{rank}"
        return int(self.poll(lambda: path.exists() and path.read_text(), f"the pid of rank {rank}"))

    def site(self, marker):
        """The site of the program's line that ends with `# marker`."""
        lines = self.program.read_text().splitlines()
        (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# {marker}"))
        return f"program.py:{number}"

    def specimens(self):
        return sorted(path.parent for path in self.specimen_dir.glob("*/manifest.json"))

    def alarm(self, complete=False):
        """The verdict on the specimen that the alarm brings; if `complete`, with its slow evidence."""
        folder = self.poll(self.specimens, "an alarm")[0]
        if complete:
            self.poll((folder / specimen.INSTRUMENTS).exists, "the slow evidence")
        return wedgewatch.triage(folder)

    def evidence(self):
        (job,) = RunFolder(self.run_dir).jobs()
        return job.look()

    def recordings(self):
        return {process.rank: process.recording for process in self.evidence().processes}

    def look(self):
        return analyze(self.evidence())

    def look_until(self, condition):
        last = []

        def attempt():
            with contextlib.suppress(ValueError):  # the ranks have yet to become one job
                last[:] = [self.look()]
                return condition(last[0]) and last[0]

        return poll(attempt, lambda: f"a verdict other than {last}; the job's log:\n{self.log}")

    def stays_quiet(self, seconds):
        """The absence of an alarm can be shown only by letting time pass."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert "ALARM" not in self.log, self.log
            time.sleep(0.1)
        assert not self.specimens()
        assert "Traceback" not in self.log, self.log

    def wait(self):
        self.poll(lambda: layout.stat_fields(self.process.pid)[layout.STAT_STATE] == b"Z", "the job's end")
        return os.waitstatus_to_exitcode(int(layout.stat_fields(self.process.pid)[layout.STAT_EXIT_STATUS]))

    def agents(self):
        """The detached agents that were started for this job's run folder."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                request = json.loads(process.environ().get("WEDGEWATCH_AGENT", "{}"))
                if request.get("run_dir") == str(self.run_dir) and process.cmdline()[:1] != ["/bin/sh"]:
                    found += [process] * (process.cmdline()[-1:] == ["wedgewatch-agent"])
        return found

    def agent(self):
        """The one that watches the job, once those that were not needed have left."""

        def only_one():
            rings = list(self.run_dir.glob("*.ring"))
            claimed = rings and all(contact.has_agent(ring, starting=False) for ring in rings)
            return claimed and len(agents := self.agents()) == 1 and agents[0]

        return self.poll(only_one, "one agent")

    def signal_all(self, number):
        os.killpg(self.process.pid, number)

    def end(self):
        # Nothing has reaped the leader, so the group's id is still ours.
        self.signal_all(signal.SIGKILL)
        reaper.discard(self.process.pid)
        self.wait()
        if isinstance(self.process, subprocess.Popen):
            self.process.wait()
