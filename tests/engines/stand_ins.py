"""Starts a stand-in engine, laid out as a package with the real one's name."""

import runpy
import textwrap
from pathlib import Path

from harness import ROOT

PROGRAM = """\
import asyncio, importlib, os, pathlib, time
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


def start(launch, folder, engine, body, changes=(), env=None, **settings):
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
    (folder / engine / "__init__.py").write_text('"""A stand-in."""\n')
    program = PROGRAM.format(engine=engine, body=textwrap.indent(textwrap.dedent(body), "    "))
    env = {"WEDGEWATCH": "1", "PYTHONPATH": f"{ROOT}:{folder}"} | (env or {})
    return launch(program, ranks=0, env=env, **({"stall_after": STALL_AFTER, "action": "log"} | settings))


def alarm(job):
    """The verdict while the alarm is up, and its culprits' roles."""
    job.await_log("ALARM")
    verdict = job.look_until(lambda verdict: verdict.alarm)
    roles = {process.id: process.role for process in job.evidence().processes}
    return verdict, [roles[culprit] for culprit in verdict.culprit_ids]


def pid_of(job, role):
    (pid,) = (process.pid for process in job.evidence().processes if process.role == role)
    return pid


def lower(job, name):
    (job.folder / f"flag-{name}").unlink()
