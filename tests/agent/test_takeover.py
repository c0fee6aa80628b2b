"""One agent for each job, whatever becomes of it."""

import os
import signal
from pathlib import Path

import pytest
from agent_jobs import NEWS, RUN, check, metric, news, program, recover, start, wedge
from harness import DEADLINE, ROOT

from wedgewatch.collectors.specimens import specimen


def test_ranks_that_install_at_once_share_one_agent_which_leaves_with_them(launch):
    job = launch("dist.barrier(); flag(rank); await_flag('end')", ranks=4)
    job.await_flag(*range(4))
    agent = job.agent()
    assert not any("libtorch" in mapped.path for mapped in agent.memory_maps())
    job.flag("end")
    assert job.wait() == 0 and not job.log
    job.poll(lambda: not job.agents() and not list(job.run_dir.iterdir()), "the agent to tidy up and leave")


@pytest.mark.parametrize("launcher", [(), RUN], ids=["install", "run"])
def test_each_agent_that_is_killed_is_replaced_and_the_episode_is_told_once(launch, launcher):
    job = start(launch, launcher=launcher, notify_command=NEWS)
    wedge(job)
    (job.process if launcher else job.agent()).kill()  # while the news still waits for the specimen
    assert news(job, 1) == ["alarm"]
    job.agent().kill()
    recover(job)
    assert news(job, 2) == ["alarm", "recovered"] and job.log.count("ALARM") == 1
    job.poll(lambda: job.log.count("had lost its agent") == 2, "the takeovers to be logged")
    (folder,) = job.specimens()
    assert specimen.await_completion(folder, DEADLINE)


def test_the_news_of_a_run_that_is_killed_before_the_first_ring_is_still_sent(launch):
    job = launch(program(before="flag('started'); await_flag('go')"), 0, launcher=RUN, notify_command=NEWS)
    job.await_flag("started")
    job.process.kill()
    job.flag("go")
    wedge(job)
    assert news(job, 1) == ["alarm"]


def test_an_agent_that_is_stopped_is_missed_and_replaced_and_gives_way_when_it_wakes(launch):
    job = start(launch, action="log")
    first = job.agent()
    first.suspend()
    try:
        job.poll(
            lambda: "no agent that looks" in check(job, "--deadline", 3).stdout or len(job.agents()) > 1,
            "a check",
        )
        wedge(job)
    finally:
        first.resume()
    assert job.agent() != first
    recover(job)
    assert job.log.count("ALARM") == job.log.count("cleared") == 1


def test_the_agent_reports_a_job_that_holds_the_gil_from_its_first_moment(launch):
    job = launch(program("import ctypes; ww.install(); ww.set_pending(1); ctypes.PyDLL(None).sleep(600)"), 0)
    job.await_log("holding the GIL")


@pytest.mark.parametrize("python", ["/nonexistent", "/bin/false"])
def test_where_no_agent_can_be_started_a_thread_watches_and_says_so(launch, python):
    job = start(launch, program(before=f"sys.executable = {python!r}"), notify_command=NEWS)
    job.await_log("no agent could be started")
    wedge(job)
    assert news(job, 1) == ["alarm"]
    recover(job)
    assert news(job, 2) == ["alarm", "recovered"] and len(job.specimens()) == 1 and not job.agents()


@pytest.mark.parametrize("python", ["sys.executable", "'/nonexistent'"], ids=["process", "thread"])
def test_a_blocking_call_under_gevent_is_reported_and_is_no_held_gil(launch, python):
    main = """
        ww.install(on_alarm=lambda verdict: flag(verdict.cause))
        ww.set_pending(1)
        monkey.get_original("time", "sleep")(600)
    """
    before = f"from gevent import monkey; monkey.patch_all(); sys.executable = {python}"
    folder = Path(pytest.importorskip("gevent").__file__).parents[1]
    job = launch(program(main, before), 0, stall_after=3, env={"PYTHONPATH": f"{ROOT}:{folder}"})
    job.await_flag("stuck")
    job.await_log("ALARM")


def test_a_job_with_no_agent_is_unknown_to_check_and_its_metrics_and_a_watched_one_is_not(launch, tmp_path):
    never = "from wedgewatch.watchdog.agent.keeper import Keeper; Keeper.start = Keeper.check = lambda *_, **__: None"
    for before, code in ((never, 3), ("", 0)):
        job = start(launch, program(before=before))
        assert check(job, "--metrics-file", tmp_path / "m.prom").returncode == code
        assert metric(tmp_path / "m.prom", "blind") == [bool(code)]
        assert check(job, "--probe").returncode == 0


def test_a_run_folder_that_cannot_be_written_shows_in_the_log_in_check_and_in_the_metrics(
    launch, unshare, tmp_path
):
    (shm := tmp_path / "shm").mkdir()
    mount = f'mount -t tmpfs -o ro none {shm} && exec "$@"'
    launcher = [*unshare, "--mount", "sh", "-c", mount, "-"]
    job = start(launch, run_dir=shm, launcher=[*launcher, *RUN], metrics_file=tmp_path / "m.prom")
    assert "recording is off" in job.log and metric(tmp_path / "m.prom", "unseen") == [1]
    assert (
        launch(
            "import wedgewatch.__main__", 0, run_dir=shm, launcher=[*launcher, "sh", "-c", '"$@" check', "-"]
        ).wait()
        == 3
    )


def test_a_part_that_is_off_shows_in_the_log_in_check_and_in_the_metrics(launch, tmp_path):
    job = start(
        launch, program("ww.install(); ww.set_pending('many'); serve()"), metrics_file=tmp_path / "m.prom"
    )
    job.await_log("set_pending is off")
    job.poll(lambda: metric(tmp_path / "m.prom", "blind") == [1], "the metrics")
    done = check(job)
    assert done.returncode == 3 and "set_pending is off" in done.stdout


def test_a_frozen_job_whose_rings_are_removed_is_missed_until_it_brings_them_back(launch):
    job = start(launch)
    job.agent()
    job.signal_all(signal.SIGSTOP)
    for path in job.run_dir.iterdir():
        path.unlink()
    job.await_log("is not fully watched")
    assert check(job).returncode == 3
    job.signal_all(signal.SIGCONT)
    job.await_log("is fully watched again")
    assert check(job).returncode == 0
    wedge(job)


def test_the_debug_log_shows_each_decision_and_is_off_by_default(launch):
    jobs = [start(launch, action="log", debug=asked) for asked in (1, 0)]
    for job in jobs:
        wedge(job)
        os.kill(job.process.pid, signal.SIGKILL)
        job.await_log("has ended")
    assert all(
        text in jobs[0].log for text in ("starting an agent", "leading job", "calm -> Gist", "['alarm']")
    )
    assert len(jobs[1].log.splitlines()) == 2
