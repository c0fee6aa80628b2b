"""`stop` on real processes. Jobs that mostly wait run side by side within one test, to save time."""

import copy
import signal
import time

import pytest
from harness import mentions
from msgspec.structs import replace as changed
from plain_ranks import CYCLE, is_alive, news, plain, receiver, under_run

import wedgewatch
from wedgewatch.collectors.jobs.run_folder import RunFolder
from wedgewatch.evidence.gpu import Gpu, GpuSample
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import episodes
from wedgewatch.watchdog.judge import Look
from wedgewatch.watchdog.stopping import rules, stop
from wedgewatch.watchdog.stopping.process_tree import ProcessTree

LEAVES_AN_ORPHAN = """
    import subprocess
    subprocess.run(f"setsid sleep 60 & echo $! > pid-orphan{rank}", shell=True)
"""


# Every rank takes the GIL for good at the alarm, and its standard error is a full pipe.
FREEZES = plain(
    """
            import ctypes
            ww.install(on_alarm=lambda _: ctypes.PyDLL(None).sleep(600))  # no watcher runs after this
            ww.set_pending(1)
            with ww.waiting("pipe", on=[1 - rank]):
                forever()
            """,
    """
            _, full = os.pipe()
            os.set_blocking(full, False)
            os.write(full, bytes(1 << 20))
            os.set_blocking(full, True)
            os.dup2(full, 2)
            logging.basicConfig(stream=sys.stdout)
            run_ranks()
            """,
)


def test_run_stops_a_proven_cycle_at_once_and_exits_75(launch):
    with receiver() as hook:
        job = launch(
            LEAVES_AN_ORPHAN
            + """
    assert "WEDGEWATCH_WEBHOOK" not in os.environ
    if rank == 1:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        dist.recv(t, 1 - rank)  # both
    except RuntimeError:
        forever()
""",
            install=False,
            launcher=under_run("--action", "stop", "--kill-after", "0.5", "--notify-command", "cat >> news"),
            webhook=hook.url,
            stall_after=600,
            env={"no_proxy": "*"},
        )
        assert job.wait() == 75, job.log
    assert not any(is_alive(job.pid(name)) for name in (0, 1, "orphan0", "orphan1"))
    (specimen,) = job.specimens()
    assert len(list(specimen.glob("stacks/*.json"))) == 2, "the stacks are taken while the job stands"
    assert wedgewatch.triage(specimen).verdict == "deadlock"
    for text in (job.log, (specimen / "stop.log").read_text()):
        lines = text.splitlines()
        assert mentions(lines, "STOPPING", "the deadlock is proven")
        assert mentions(lines, "culprit rank 0", "recv from rank 1", job.site("both"), "for rank 1")
        assert mentions(lines, f"pid {job.pid(1)} needed SIGKILL")
    assert job.log.count("ALARM") == 1 and "dead_rank" not in job.log
    assert [post["event"] for post in hook.posts] == [n["event"] for n in news(job)] == ["alarm", "stopped"]
    assert not any(b"HUSH" in path.read_bytes() for path in job.folder.rglob("*") if path.is_file())
    assert not list(job.run_dir.iterdir())


def test_install_ends_stopped_and_gil_holding_ranks_and_spares_their_parents(launch):
    runner = """
        ww.install(action="capture")
        other = subprocess.Popen(["sleep", "60"])
        Path("pid-other").write_text(str(other.pid))
        run_ranks()
        flag("runner-lives")
        forever()
    """
    start = """
    if rank == 0:
        def kill_tree(*_):  # as SGLang does
            import psutil
            for child in psutil.Process().children(recursive=True): child.kill()
        signal.signal(signal.SIGTERM, kill_tree)
        ww.set_pending(1)
        with ww.waiting("pipe", on=[1]):
            forever()
    signal.signal(signal.SIGTERM, lambda *_: None)
    """
    faults = {
        "stopped": "os.kill(os.getpid(), signal.SIGSTOP); forever()",
        "gil": "__import__('ctypes').PyDLL(None).sleep(60); forever()",
    }
    jobs = {
        cause: launch(
            plain(LEAVES_AN_ORPHAN + start + fault, runner, "action='stop', stop_after=2.5, kill_after=0.5"),
            ranks=0,
            launcher=["sh", "-c", '"$@"; true', "shell"],
            stall_after=1,
        )
        for cause, fault in faults.items()
    }
    frozen = launch(FREEZES, ranks=0, action="stop", stall_after=1, stop_after=2)
    for cause, job in jobs.items():
        job.await_log("stopped job")
        job.await_flag("runner-lives")
        assert not any(is_alive(job.pid(name)) for name in (0, 1, "orphan0", "orphan1")), job.log
        assert is_alive(job.pid("other")) and is_alive(job.process.pid)
        lines = job.log.splitlines()
        assert mentions(lines, "STOPPING", "the alarm has lasted", f"straggler ({cause}")
        assert mentions(lines, "culprit rank 1", "holding the GIL" if cause == "gil" else cause)
        assert mentions(lines, "waiter rank 0", "for rank 1")
        (specimen,) = job.specimens()
        assert wedgewatch.triage(specimen / "at-stop").culprits == [1]
        job.poll(lambda job=job: len(list(job.run_dir.glob("*.ring"))) == 1, "the ranks' rings to go")
        assert "cleared" not in job.log
    assert frozen.wait() == 0 and not is_alive(frozen.pid(0)) and not is_alive(frozen.pid(1))
    assert "STOPPING" in (frozen.specimens()[0] / "stop.log").read_text()


def test_run_exits_75_however_the_wedged_job_comes_to_its_end(launch):
    body = """
        ww.set_pending(1)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with ww.waiting("pipe", on=[1]):
            await_flag("give-up")
    """
    lingers, ends = (launch(plain(body), ranks=0, launcher=under_run("--action", "stop")) for _ in range(2))
    unwedged = launch("raise SystemExit(3)", ranks=0, launcher=under_run("--action", "stop"))
    hidden = launch(  # its command has no ring and no variables, and there is no room for a specimen
        plain(CYCLE),
        ranks=0,
        launcher=[*under_run("--action", "stop"), "sh", "-c", '"$@" & exec env -i sleep 600', "shell"],
        specimen_dir="/proc/none",
        kill_after=0.1,
    )
    ends.await_log("ALARM")
    ends.flag("give-up")
    assert (lingers.wait(), ends.wait(), unwedged.wait()) == (75, 75, 3), lingers.log + ends.log
    assert "the death is proven" in lingers.log
    assert hidden.wait() == 75 and "no specimen could be written" in hidden.log, hidden.log
    assert len(list(hidden.run_dir.glob("*.ring"))) == 2


def test_jobs_that_may_still_do_their_work_are_never_stopped(launch):
    behind = """
        ww.set_pending(1)
        if rank == 0:
            with ww.waiting("pipe", on=[1]):
                await_flag("go")
        else:
            {}
        while True:
            ww.progress()
            time.sleep(0.1)
    """
    bodies = {
        "idle": "ww.set_pending(0)\nwith ww.waiting('pipe', on=[1], idle=rank == 1): forever()",
        "slow": "ww.set_pending(1)\nwhile True: ww.progress(); time.sleep(2)",
        "recovers": behind.format("await_flag('go')"),
        "collects": behind.format("import gc; gc.callbacks.append(lambda *_: forever()); gc.collect()"),
    }
    settings = {"action": "stop", "stall_after": 1, "stop_after": 1.5, "notify_command": "cat >> news"}
    jobs = {name: launch(plain(body), ranks=0, **settings) for name, body in bodies.items()}
    jobs["dry"] = launch(plain(CYCLE), ranks=0, launcher=under_run("--action", "stop", "--dry-run"))

    # It recovers at the last moment: a stop is due, and the evidence for it is being taken.
    recovers = jobs["recovers"]
    recovers.alarm(complete=True)
    recovers.flag("go")
    recovers.poll(lambda: len(news(recovers)) == 2, "the news")
    assert [notice["event"] for notice in news(recovers)] == ["alarm", "recovered"]
    jobs["collects"].await_log("it may pass by itself (gc)")
    assert [notice["severity"] for notice in news(jobs["collects"])] == ["warning"]
    jobs["dry"].await_log("would send SIGTERM")
    assert "ALARM" in jobs["slow"].log and "ALARM" not in jobs["idle"].log
    time.sleep(1)  # only time can show that no signal follows
    for job in jobs.values():
        assert is_alive(job.pid(0)) and is_alive(job.pid(1)) and "STOPPING" not in job.log, job.log
    assert jobs["dry"].log.count("dry run: would stop") == 1


def test_one_look_decides_with_no_watcher_and_only_the_owners_own_processes_are_signalled(launch, tmp_path):
    job = launch(
        plain(
            "ww.set_pending(1)\nwith ww.waiting('pipe', on=[1], idle=False) if rank == 0 else ww.grace('x', 0): forever()"
        ),
        ranks=0,
        action="log",
        stall_after=0.5,
    )
    job.await_log("ALARM")
    (live,) = RunFolder(job.run_dir).jobs()
    early = rules.judge(live, rules.Case(episodes.State(), 120))
    assert not early.stop and "of 120 s" in early.reason
    with pytest.raises(ValueError, match="is not to be stopped"):
        stop.carry_out(live, early, Settings())

    assert {each.pid for each in ProcessTree(live).living()} == {job.pid(0), job.pid(1)}
    (foreign,), (stale,), (elsewhere,) = (RunFolder(job.run_dir).jobs() for _ in range(3))
    for ring in stale.rings:  # as if the pid had been used again
        ring.status.start_ticks -= 1
    for ring in elsewhere.rings:
        ring.status.pid_namespace += 1
    assert stop.end_job(stale, 0.1) == stop.end_job(elsewhere, 0.1) == ([], [])
    tree = ProcessTree(foreign)
    tree.owner += 1  # as if another user had written the rings
    assert tree.living() == []
    for identity in ProcessTree(live).living():
        tree.send(identity, signal.SIGKILL)
    assert is_alive(job.pid(0)) and is_alive(job.pid(1))

    due = rules.Case(episodes.State(), 0.1)
    decision = rules.judge(live, due)
    assert decision.stop and decision.evidence.processes[0].dumps, decision.reason
    # There is no GPU, so its samples are constructed: real compute, under a rank that holds the GIL.
    working = copy.deepcopy(decision.evidence)
    culprit = next(each for each in working.processes if each.id in decision.verdict.culprit_ids)
    culprit.gpu_uuids, culprit.recording.heartbeat = ["GPU-1"], culprit.recording.seen_at - 9
    working.gpus = [Gpu("GPU-1", culprit.host, samples=[GpuSample(100, 40, 631, 700)] * 3)]
    spared = rules.confirm(live, due, Look(live.look()), working)
    assert (spared.stop, spared.verdict.cause, spared.reason) == (
        False,
        "gil",
        "it may pass by itself (gil)",
    )

    said = []
    assert stop.carry_out(live, decision, Settings(specimen_dir=tmp_path / "kept"), say=said.append)
    assert not is_alive(job.pid(0)) and said[-1].startswith("stopped job")
    assert wedgewatch.triage(tmp_path / "kept").culprits == [1]


@pytest.mark.parametrize(
    "change",
    [
        {"alarm": False},
        {"severity": "warning"},
        {"confidence": "weak"},
        {"verdict": "inconclusive"},
        {"verdict": "healthy"},
    ],
)
def test_only_a_critical_well_founded_wedge_is_without_excuse(change):
    wedge = Verdict(
        verdict="livelock",
        cause="",
        confidence="likely",
        trigger="state",
        summary="",
        alarm=True,
        severity="critical",
    )
    assert not rules.excuse(wedge) and rules.excuse(changed(wedge, **change))
