"""A job that loses its rings or a process, or replaces its program, leaves nothing open."""

import contextlib
import ctypes
import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
from agent_jobs import NEWS, RUN, check, metric, news, program, recover, start, wedge

import wedgewatch
from wedgewatch.analyzers.job.clock import SHUTDOWN_GRACE
from wedgewatch.analyzers.job.job import Job

PTRACE_SEIZE, WAIT_FOR_THREADS = 0x4206, 0x40000000
IN_THE_BACKGROUND = "ww.install(); threading.Thread(target=serve, daemon=True).start(); await_flag('go'); "


@pytest.mark.parametrize(
    ("launcher", "before", "act"),
    [
        ((), "", "ww.uninstall(); await_flag('end')"),
        ((), "sys.executable = '/nonexistent'", "ww.uninstall(); await_flag('end')"),
        ((), "", "import shutil; shutil.rmtree('run', ignore_errors=True); os._exit(1)"),
        (RUN, "", "import shutil; shutil.rmtree('run', ignore_errors=True); os._exit(1)"),
    ],
    ids=["uninstall", "uninstall on a thread", "removed", "removed under run"],
)
def test_an_episode_is_told_to_its_end_when_the_rings_vanish(launch, tmp_path, launcher, before, act):
    text, path = program(IN_THE_BACKGROUND + act, before), tmp_path / "m.prom"
    job = start(launch, text, launcher=launcher, notify_command=NEWS, metrics_file=path)
    wedge(job)
    job.poll(lambda: metric(path, "alarm") == [1], "the metrics")
    job.flag("go")
    assert news(job, 2) == ["alarm", "ended"]
    job.await_log("has ended")
    job.poll(lambda: not any(metric(path, "alarm")) and not job.agents(), "the agent to tidy up and leave")


def test_an_episode_goes_on_when_only_the_oldest_ring_vanishes(launch):
    main = """
        ww.install()
        if not os.fork():
            ww.install(); serve(); os._exit(0)
        await_flag("go"); ww.uninstall(); flag("gone"); os.wait()
    """
    job = start(launch, program(main), notify_command=NEWS, action="log")
    wedge(job)
    job.flag("go")
    job.await_flag("gone")
    recover(job)
    assert news(job, 2) == ["alarm", "recovered"] and job.log.count("ALARM") == 1


def test_the_agent_lets_go_of_the_pipe_of_a_process_that_has_gone_and_can_still_print(launch):
    main = """
        if sys.argv[1:]:
            ww.install(job="j"); flag("first"); await_flag("go"); sys.exit()
        import subprocess
        first = subprocess.Popen([sys.executable, __file__, "first"], stderr=subprocess.PIPE)
        await_flag("second"); ww.install(job="j"); flag("joined")
        first.communicate(); flag("read")
        import ctypes; ww.set_pending(1); ctypes.PyDLL(None).sleep(600)
    """
    job = launch(program(main), 0, action="log")
    job.await_flag("first")
    agent = job.agent()
    job.flag("second")
    job.await_flag("joined")
    assert job.agent() == agent
    job.flag("go")
    job.await_flag("read")
    job.await_log("holding the GIL")


@pytest.mark.parametrize("launcher", [(), RUN], ids=["install", "run"])
def test_the_ring_from_before_an_exec_counts_for_nothing(launch, launcher):
    main = """
        if not sys.argv[1:]:
            ww.install(stall_after=600); ww.set_pending(1); ww.progress(); flag("serving"); await_flag("go")
            os.execv(sys.executable, [sys.executable, __file__, "again"])
        ww.install(stall_after=0.5); flag("again"); serve()
    """
    job = start(launch, program(main), launcher=launcher)
    job.poll(lambda: check(job).returncode == 0, "an agent")
    job.flag("go")
    job.await_flag("again")
    wedge(job)
    (folder,) = job.specimens()
    assert wedgewatch.triage(folder).verdict == "straggler" and len(list(job.run_dir.glob("*.ring"))) == 1
    recover(job)
    job.flag("end")
    assert job.wait() == 0 and job.log.count("ALARM") == 1 and "lost its agent" not in job.log
    job.poll(lambda: not list(job.run_dir.iterdir()), "the rings to go")


def test_a_rank_that_turns_into_a_program_with_no_ring_is_not_dead(launch):
    main = "ww.install(); ww.set_pending(1); await_flag('go'); os.execvp('sleep', ['sleep', '600'])"
    job = launch(program(main), 0, stall_after=600, env={"RANK": "0", "WORLD_SIZE": "1"})
    job.agent()
    job.flag("go")
    job.poll(lambda: not job.agents(), "the agent to leave")
    assert not job.log and not list(job.run_dir.iterdir())


def test_progress_after_a_reload_ends_the_grace_of_a_shutdown(launch):
    main = """
        signal.signal(signal.SIGHUP, lambda *_: flag("reload"))
        ww.install()
        if not os.fork():
            ww.progress(); flag("serving"); await_flag("reload"); os._exit(0)
        os.wait(); ww.set_pending(1); flag("reloading"); await_flag("go"); serve()
    """
    job = start(launch, program(main), launcher=RUN, action="log")
    signalled_at = time.monotonic()
    job.process.send_signal(signal.SIGHUP)
    job.await_flag("reloading")
    job.stays_quiet(4)
    (job.folder / "flag-serving").unlink()
    job.flag("go")
    job.await_flag("serving")
    wedge(job)
    recover(job)
    assert time.monotonic() - signalled_at < SHUTDOWN_GRACE


needs_exit_status = pytest.mark.skipif(
    tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 15),
    reason="the kernel forgets how a process ended once it is reaped",
)


def three_followed_ranks(launch):
    job = launch("ww.set_pending(1); flag(rank); forever()", 3, stall_after=600)
    job.await_flag(0, 1, 2)
    folder = Path(f"/proc/{job.agent().pid}/fd")

    def handles():
        return sum("pidfd" in os.path.realpath(each) for each in folder.iterdir())

    job.poll(lambda: handles() >= 3, "the agent to follow each rank")
    return job, [psutil.Process(job.pid(n)) for n in range(3)]


@contextlib.contextmanager
def slow_to_end(process):
    """Holds back its end, as freeing a GPU does: a traced thread stays until its tracer has collected it."""
    thread = max(each.id for each in process.threads() if each.id != process.pid)
    if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, thread, None, None):
        pytest.skip("ptrace is denied")
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        while os.WIFSTOPPED(os.waitpid(thread, WAIT_FOR_THREADS)[1]):
            pass


@needs_exit_status
def test_a_killed_rank_is_named_though_the_agent_sees_all_the_deaths_at_once(launch):
    job, ranks = three_followed_ranks(launch)
    agent = job.agent()
    agent.suspend()
    for each, number in zip(ranks, (signal.SIGTERM, signal.SIGKILL, signal.SIGTERM), strict=True):
        each.send_signal(number)
    job.poll(lambda: all(p.gone for p in Job(job.evidence()).ranks), "their end")
    agent.resume()
    verdict = job.alarm()
    assert (verdict.verdict, verdict.culprits) == ("dead_rank", [1])


@needs_exit_status
@pytest.mark.parametrize("first", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "all terminated"])
def test_the_first_death_is_judged_while_the_other_ranks_are_still_ending(launch, first):
    job, ranks = three_followed_ranks(launch)
    agent = job.agent()
    with slow_to_end(ranks[0]), slow_to_end(ranks[2]):
        agent.suspend()
        for number, sent in ((1, first), (0, signal.SIGTERM), (2, signal.SIGTERM)):
            ranks[number].send_signal(sent)
        job.poll(lambda: all(p.gone for p in Job(job.evidence()).ranks), "their end")
        agent.resume()
        job.poll(lambda: not job.agents(), "the agent to finish")
    named = [(each.verdict, each.culprits) for each in map(wedgewatch.triage, job.specimens())]
    assert named == ([("dead_rank", [1])] if first == signal.SIGKILL else [])
