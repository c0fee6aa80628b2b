"""A test's job ends with the process that started it."""

import signal
import subprocess
import sys

import psutil
import pytest
from harness import ROOT, environment, poll

STARTS_A_JOB = """
import pathlib, sys, harness
job = harness.Job(pathlib.Path(sys.argv[1]), "import os, time; os.fork(); print(os.getpid()); time.sleep(99)", 0,
    env={"PYTHONUNBUFFERED": "1"})
print(*job.poll(lambda: job.log.count("\\n") == 2 and job.log.split(), "both pids"), flush=True)
input()
"""


@pytest.mark.live
def test_a_killed_pytest_leaves_no_job_behind(tmp_path):
    command, env = (
        [sys.executable, "-c", STARTS_A_JOB, tmp_path],
        environment(PYTHONPATH=f"{ROOT}:{ROOT}/tests"),
    )
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as starter:
        first, second = (psutil.Process(int(pid)) for pid in starter.stdout.readline().split())
        starter.send_signal(signal.SIGKILL)

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    poll(lambda: has_ended(first) and has_ended(second), "the job's end", 20)
