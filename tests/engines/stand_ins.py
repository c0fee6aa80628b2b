"""Starts a stand-in engine, laid out as a package with the real one's name."""

import runpy
import textwrap
import time
from pathlib import Path

from harness import ROOT, Job

PROGRAM = """\
import asyncio, importlib, multiprocessing, os, pathlib, signal, sys, time
import stand_in
from wedgewatch.recorder import engines

def flag(name):
    pathlib.Path(f"flag-{{name}}").touch()

async def until(name):
    while not os.path.exists(f"flag-{{name}}"):
        await asyncio.sleep(0.02)

async def main():
{body}
    flag("done")
    await asyncio.Future()

engines.load_{engine}()
for module in stand_in.MODULES:
    importlib.import_module(module)
asyncio.run(main())
"""
STALL_AFTER = 1.0
QUIET_FOR = 2.0  # a clock that ran would have run out by then


def start(folder, engine, body, changes=(), env=None, **settings):
    """`changes` are replacements in the stand-in's source, such as a later release might make."""
    source = Path(__file__).with_name(f"stand_in_{engine}.py").read_text()
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    (folder / "stand_in.py").write_text(source)
    for module, names in runpy.run_path(str(folder / "stand_in.py"))["MODULES"].items():
        path = folder.joinpath(*module.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"from stand_in import {', '.join(names.split())}\n")
        # Without this file, an installed package of that name would come first.
        (folder / module.partition(".")[0] / "__init__.py").write_text('"""A stand-in."""\n')
    program = PROGRAM.format(engine=engine, body=textwrap.indent(textwrap.dedent(body), "    "))
    env = {"WEDGEWATCH": "1", "PYTHONPATH": f"{ROOT}:{folder}"} | (env or {})
    settings = {"stall_after": STALL_AFTER, "action": "log"} | settings
    return Job(folder / "job", program, ranks=0, env=env, **settings)


def start_all(tmp_path_factory, engine, servers):
    """For a fixture. The servers mostly wait for clocks to run out, so they run side by side."""
    jobs = {}
    try:
        for name, options in servers.items():
            jobs[name] = start(tmp_path_factory.mktemp(engine), engine, **options)
            jobs[name].await_flag("ready")
        yield jobs
    finally:
        for job in jobs.values():
            job.end()


def stays_quiet(job):
    """The cause in its verdict, once a clock would have run out."""
    job.await_flag("sent")
    job.stays_quiet((job.folder / "flag-sent").stat().st_mtime + QUIET_FOR - time.time())
    assert not news(job)
    return job.look().cause


def news(job):
    """The log's lines after the first, which says that wedgewatch is on."""
    first, *rest = job.log.splitlines()
    assert first.startswith("wedgewatch: on;")
    return rest


def site(job, marker):
    """The stand-in's line that ends with `# marker`."""
    lines = (job.folder.parent / "stand_in.py").read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# {marker}"))
    return f"stand_in.py:{number}"


def alarm(job):
    """The verdict while the alarm is up, and its culprits' roles."""
    job.await_log("ALARM")
    verdict = job.look_until(lambda verdict: verdict.alarm)
    roles = {process.id: process.role for process in job.evidence().processes}
    return verdict, [roles[culprit] for culprit in verdict.culprit_ids]


def pid_of(job, role):
    (pid,) = (process.pid for process in job.evidence().processes if process.role == role)
    return pid
