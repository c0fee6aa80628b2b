"""The program's children, descriptors, signals and shared memory are as they would be without wedgewatch."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from agent_jobs import RUN, check, program, recover, start, wedge
from harness import cli, environment

import wedgewatch
from wedgewatch.recorder import settings, state


def taken(folder):
    sizes = 0
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            sizes += 512 * path.stat().st_blocks
    return sizes


@pytest.mark.parametrize("is_first", [False, True], ids=["ordinary", "first of its container"])
def test_wait_returns_only_the_programs_own_children(launch, request, is_first):
    main = """
        ww.install(); ww.set_pending(1)
        if not (child := os.fork()):
            await_flag("end"); os._exit(0)
        flag("serving")
        assert os.wait()[0] == child
        try:
            os.wait()
        except ChildProcessError:
            flag("no-more")
    """
    job = start(launch, program(main), launcher=request.getfixturevalue("container") if is_first else ())
    job.alarm(complete=True)
    first = job.agent()
    first.kill()
    job.poll(lambda: job.agent() != first, "another agent")
    job.flag("end")
    job.await_flag("no-more")


def test_a_program_that_closes_all_descriptors_keeps_those_that_it_opens_later_and_is_still_watched(launch):
    main = """
        ww.install()
        os.closerange(3, 1024)
        files = [os.open(f"data{n}", os.O_WRONLY | os.O_CREAT | os.O_APPEND) for n in range(8)]
        def write(text): [os.write(file, text) for file in files]
        if not os.fork():
            write(b"child "); os._exit(0)
        os.wait()
        serve()
        ww.uninstall()
        import gc; gc.collect()
        write(b"parent")
    """
    job = start(launch, program(main))
    wedge(job)
    job.alarm(complete=True)
    recover(job)
    job.flag("end")
    assert job.wait() == 0 and {path.read_text() for path in job.folder.glob("data*")} == {"child parent"}


def test_a_signal_reaches_the_program_once_whether_it_is_sent_to_run_or_to_the_group(launch):
    main = """
        read, write = os.pipe(); os.set_blocking(write, False); signal.set_wakeup_fd(write)  # a byte for each
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM): signal.signal(number, lambda *_: None)
        flag("serving")
        while True: print(*os.read(read, 1), flush=True)
    """
    job = start(launch, program(main), launcher=RUN)
    job.poll(lambda: len(psutil.Process(job.process.pid).children()) == 3, "run to settle")
    expected = []
    for number in (signal.SIGTERM, signal.SIGUSR1) * 3:
        job.signal_all(number)
        os.kill(
            job.process.pid, signal.SIGUSR2
        )  # `run` has dealt with the first by the time that this arrives
        expected.extend([number, signal.SIGUSR2])
        job.poll(lambda: job.log.split().count(f"{signal.SIGUSR2:d}") == len(expected) // 2, "the signals")
    assert sorted(map(int, job.log.split())) == sorted(expected)


def test_run_reaps_orphans_as_the_first_process_of_a_container(launch, container):
    main = """
        import psutil
        for _ in range(20): os.system("true &")
        while any(each.name() in ("true", "sh") and each.status() == "zombie" for each in psutil.process_iter()):
            time.sleep(0.05)
        sys.exit(9)
    """
    assert launch(program(main), 0, launcher=[*container, *RUN]).wait() == 9


def test_under_run_nothing_is_imported_until_torch_or_wedgewatch_is(tmp_path):
    modules = "import sys; print(*sorted(set(sys.modules) - {'sitecustomize'}))"
    bare = subprocess.run([sys.executable, "-c", modules], env=environment(), capture_output=True, text=True)
    assert cli("run", "--run-dir", tmp_path, "--", sys.executable, "-c", modules).stdout == bare.stdout


def test_under_run_a_program_may_ask_whether_wedgewatch_is_there_before_it_imports_it(tmp_path):
    text = (
        "import importlib.util, os, sys; assert importlib.util.find_spec('wedgewatch'); import wedgewatch;"
        "wedgewatch.progress();"
        "import glob; print(len(glob.glob(f'{sys.argv[1]}/{os.getpid()}-*.ring')))"
    )
    assert cli("run", "--run-dir", tmp_path, "--", sys.executable, "-c", text, tmp_path).stdout == "1\n"


def test_the_programs_own_bus_error_still_ends_it_and_reaches_its_own_handler(launch):
    main = """
        import faulthandler, mmap
        ww.install(); faulthandler.enable(); time.sleep(1.2)  # by when our handler is in front again
        with open("own", "w+b") as file:
            file.truncate(4096); memory = mmap.mmap(file.fileno(), 4096); file.truncate(0)
        memory[0] = 1
    """
    job = launch(program(main), 0)
    assert job.wait() == -signal.SIGBUS and job.log.count("Bus error") == 1


def test_a_truncation_is_survived_by_a_program_with_a_handler_of_its_own(launch):
    job = start(
        launch, program("import faulthandler; ww.install(); faulthandler.enable(); time.sleep(1.2); serve()")
    )
    for count in (1, 2):
        os.truncate(*job.run_dir.glob("*.ring"), 0)
        job.poll(lambda count=count: job.log.count("made again") == count, "the ring")
    wedge(job)
    recover(job)
    assert check(job).returncode == 0


def test_a_truncation_ends_no_alarm(launch):
    job = start(launch, action="log", stall_after=3)
    wedge(job)
    os.truncate(*job.run_dir.glob("*.ring"), 0)
    job.await_log("made again")
    job.look_until(lambda verdict: verdict.alarm)
    assert "cleared" not in job.log
    recover(job)
    assert job.log.count("ALARM") == 1


def test_a_count_that_a_truncation_may_have_outdated_is_off_until_it_is_given_again(launch):
    main = """
        ww.install(); ww.set_pending(1); began = time.monotonic()
        while not flagged("count"):
            ww.progress(); time.sleep(0.05)
            if time.monotonic() - began > 1.2: flag("serving")  # a heartbeat has seen the count
        serve()
    """
    job = start(launch, program(main), stall_after=30)
    os.truncate(*job.run_dir.glob("*.ring"), 0)
    job.await_log("the count of pending work is off")
    assert check(job).returncode == 3
    job.flag("count")
    job.await_log("the count of pending work is on again")
    assert check(job).returncode == 0


def test_workers_that_come_and_go_take_little_and_stay_within_the_budget(launch):
    main = """
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")  # since Python 3.12, for any thread
        ww.install()
        for turn in range(400):
            if not os.fork():
                with ww.waiting("store", timeout=5): os._exit(0)
            os.wait()
    """
    job = launch(program(main), 0)
    job.poll(job.run_dir.exists, "the run folder")
    most = [0]
    job.poll(
        lambda: most.append(taken(job.run_dir)) or psutil.Process(job.process.pid).status() == "zombie",
        "the end",
    )
    assert max(most) < state.LEFTOVERS_BUDGET + (1 << 20) and job.wait() == 0 and not job.log


def test_a_job_that_crashes_before_any_agent_starts_stays_within_the_budget_and_loses_no_evidence(launch):
    main = """
        from wedgewatch.watchdog.agent.keeper import Keeper
        Keeper.start = Keeper.check = lambda *_, **__: None
        for turn in range(40):
            if not os.fork():
                ww.install(job=f"crash{turn}"); ww.set_pending(1)
                for _ in range(5000):
                    with ww.waiting("step"): pass
                os._exit(1)
            os.wait()
            print(sum(512 * path.stat().st_blocks for path in Path("run").iterdir()), flush=True)
    """
    job = launch(program(main), 0)
    assert job.wait() == 0 and max(map(int, job.log.split())) < state.LEFTOVERS_BUDGET + (1 << 20)
    rings = list(job.run_dir.glob("*.ring"))
    assert job.specimens() and len(job.specimens()) + len(rings) == 40
    assert wedgewatch.triage(job.specimens()[0]).job.startswith("crash")


def test_a_process_that_stamps_little_takes_little(launch):
    (ring,) = start(launch).run_dir.glob("*.ring")
    assert 512 * ring.stat().st_blocks < ring.stat().st_size / 10


def test_a_ring_that_had_no_room_is_missed_by_check_and_comes_with_the_room(launch, unshare, tmp_path):
    (shm := tmp_path / "shm").mkdir()
    mount = f'mount -t tmpfs -o size=8m none {shm} && fallocate -l 8m {shm}/filler && exec "$@"'
    job = start(launch, run_dir=shm, launcher=[*unshare, "--mount", "sh", "-c", mount, "-"], action="log")
    job.run_dir = Path(f"/proc/{job.process.pid}/root{shm}")
    assert "recording is off" in job.log and check(job).returncode == 3
    (job.run_dir / "filler").unlink()
    job.await_log("recording is on again")
    wedge(job)


@pytest.mark.parametrize("home", ["~", "/proc/version/home", "relative"])
def test_without_a_home_that_can_be_written_specimens_go_to_a_private_folder(monkeypatch, tmp_path, home):
    taken_by_another, free = tmp_path / "first", tmp_path / "second"
    taken_by_another.mkdir()
    taken_by_another.chmod(0o777)
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path.replace("~", home))
    monkeypatch.setattr(settings, "fallback_specimen_dirs", lambda: [taken_by_another, free])
    assert settings.default_specimen_dir() == free
    home = str(tmp_path)
    assert settings.default_specimen_dir() == tmp_path / ".local/state/wedgewatch/specimens"
