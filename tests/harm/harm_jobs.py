"""A small server on real ranks that stalls on request, and what must hold after every fault."""

import textwrap

import psutil

import wedgewatch

# The first rank knows of the work, and the last one produces. Rank 1 stalls while `flag-stall` exists.
SERVER = """
    for step in range(1, 1 << 30):
        while rank == 1 and (folder / "flag-stall").exists():
            time.sleep(0.05)
        batch = torch.tensor([step, rank == 0 and (folder / "flag-end").exists()])
        dist.all_reduce(batch)
        assert batch[0] == step * world
        if rank == 0:
            ww.set_pending(0 if batch[1] else 1)
        if batch[1]:
            break
        if rank == world - 1:
            ww.progress()
            flag("served")
        time.sleep(0.05)
"""


def server(before=""):
    return textwrap.dedent(before) + textwrap.dedent(SERVER)


def serves(job):
    """Two more steps, each of which takes every rank."""
    for _ in range(2):
        (job.folder / "flag-served").unlink(missing_ok=True)
        job.await_flag("served")


def stall(job):
    """Gives the line of the alarm that follows."""
    earlier = len(alarms(job))
    job.flag("stall")
    return job.poll(lambda: alarms(job)[earlier:], "another alarm")[0]


def resume(job):
    (job.folder / "flag-stall").unlink()
    job.poll(lambda: job.log.count("cleared:") == len(alarms(job)), "the alarm to clear")
    serves(job)


def alarms(job):
    return [line for line in job.log.splitlines() if "ALARM" in line]


def ends_well(job):
    job.flag("end")
    assert job.wait() == 0 and "Traceback" not in job.log, job.log


def blames_rank_1(specimen):
    verdict = wedgewatch.triage(specimen)
    return (verdict.verdict, verdict.culprits) == ("straggler", [1])


def is_paused(pid):
    return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
