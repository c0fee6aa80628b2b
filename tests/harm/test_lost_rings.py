import os
import shutil
import signal

from harm_jobs import alarms, blames_rank_1, ends_well, resume, server, serves, stall
from harness import WEDGEWATCH, cli

RUN = [*WEDGEWATCH, "run", "--"]


def test_a_removed_run_folder_costs_one_warning_in_each_rank(launch):
    job = launch(server(), launcher=RUN)
    serves(job)
    shutil.rmtree(job.run_dir)
    job.poll(lambda: job.log.count("has been removed") == 2, "the warnings")
    job.stays_quiet(3)
    serves(job)
    ends_well(job)
    assert len(job.log.splitlines()) == 2 and not job.run_dir.exists()


def test_a_truncated_ring_kills_its_writer_as_documented_and_no_reader(launch):
    job = launch(server(), launcher=RUN)
    serves(job)
    stall(job)
    resume(job)
    (ring,) = job.run_dir.glob(f"{job.pid(1)}-*.ring")
    os.truncate(ring, 0)
    assert job.wait() == signal.SIGBUS  # the ranks' parent exits with it, and `run` passes that on
    assert blames_rank_1(job.specimens()[0])
    assert not any("Rank 0 " in line.split(":")[3][:10] for line in alarms(job)), job.log
    assert "Traceback" not in cli("check", "--run-dir", job.run_dir).stderr
