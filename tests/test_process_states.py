"""Rules about the state of a process, on constructed evidence where the state can't be had here."""

import pytest
from constructed import Builder
from harness import mentions

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.evidence.history import Grace, Op
from wedgewatch.evidence.process import Status


def waiting_for_rank_1(status, after=25.0, pending=1):
    job = Builder(3)
    job.collective()
    job.collective([0, 2], blocks=True)
    job.evidence.processes[1].status = status
    return job.finish(after, pending)


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (Status("disk"), "disk"),
        (Status("sleeping", major_faults_per_s=900), "swapping"),
        (Status("running", run_queue_share=0.95), "throttled"),
        (Status("sleeping", major_faults_per_s=2, run_queue_share=0.3), "stuck"),
    ],
)
def test_the_kernels_figures_name_the_cause(status, cause):
    verdict = analyze(waiting_for_rank_1(status))
    assert (verdict.cause, verdict.culprits) == (cause, [1])


@pytest.mark.parametrize(
    ("state", "seconds", "alarm"),
    [("stopped", 1, False), ("stopped", 3, True), ("traced", 10, False), ("traced", 25, True)],
)
def test_a_debugger_may_hold_a_rank_for_longer_than_a_stop_may(state, seconds, alarm):
    evidence = waiting_for_rank_1(Status(state), after=seconds, pending=0)
    evidence.processes[1].recording.heartbeat = evidence.processes[1].recording.seen_at - seconds
    assert analyze(evidence).alarm == alarm


@pytest.mark.parametrize(("seconds", "alarm"), [(25, False), (65, True)])
def test_a_debugger_may_hold_a_rank_for_longer_in_an_engines_start_up(seconds, alarm):
    evidence = waiting_for_rank_1(Status("traced"), after=seconds, pending=0)
    for process in evidence.processes:
        now = process.recording.seen_at
        process.recording.graces = [Grace("loading weights", now - seconds, now + 1000, "start_up")]
    evidence.processes[1].recording.heartbeat = now - seconds
    verdict = analyze(evidence)
    assert (verdict.alarm, verdict.culprits) == (alarm, [1] * alarm)


@pytest.mark.parametrize(("state", "expected"), [("gone", "dead_rank"), ("unknown", "idle")])
def test_a_pid_that_cannot_be_resolved_is_never_dead(state, expected):
    evidence = waiting_for_rank_1(Status(state), pending=0)
    evidence.processes[1].recording.heartbeat -= 25
    assert analyze(evidence).verdict == expected


def test_an_idle_rank_may_wait_for_an_hour():
    verdict = analyze(waiting_for_rank_1(Status("sleeping"), after=3600, pending=0))
    assert (verdict.verdict, verdict.alarm) == ("idle", False)


@pytest.mark.parametrize(("read_later_by", "alarm"), [(0, True), (5, False)])
def test_waits_that_were_not_open_at_the_same_time_are_no_cycle(read_later_by, alarm):
    job = Builder(2)
    for rank in job.ranks:
        job.stamp(rank, Op("mailbox", "waiting", on=(1 - rank,)), blocks=True)
    late = job.finish(after=2, pending=0).processes[1].recording
    late.seen_at = late.heartbeat = late.seen_at + read_later_by
    late.waits[0].since += read_later_by
    assert analyze(job.evidence).alarm == alarm


def test_a_host_that_sees_no_progress_of_ranks_elsewhere_keeps_its_clock_off():
    job = Builder(4)
    job.transfer(0, "recv", 3, blocks=True)
    evidence = job.finish()
    del evidence.processes[2:]
    for process in evidence.processes:
        process.single_host = False
    evidence.processes[0].recording.feeds[0].progress = 0
    verdict = analyze(evidence)
    assert (verdict.verdict, verdict.alarm) == ("inconclusive", False) and mentions(
        verdict.missing, "ranks 2-3"
    )


@pytest.mark.parametrize(("step", "severity"), [("pass", "critical"), ("matrix @ matrix", "warning")])
def test_a_real_rank_that_gets_no_cpu_is_throttled(launch, step, severity):
    job = launch(
        f"""
        matrix = torch.ones(300, 300)
        ww.set_pending(1); dist.barrier()
        rank == 0 and dist.barrier()
        core, child = min(os.sched_getaffinity(0)), os.fork()
        os.sched_setaffinity(0, {{core}})  # after the fork, since some OpenMPs reset it in a child
        if child:
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        while True:
            {step}
        """
    )
    verdict = job.alarm(complete=True)
    assert (verdict.cause, verdict.culprits, verdict.severity) == ("throttled", [1], severity)


def pipeline_in_the_launchers_hands(first, second):
    """Rank 0 went first. The launcher has ended ranks 1 and 2, and is about to end rank 3."""
    job = Builder(4)
    job.collective()
    for rank in (1, 2, 3):
        job.transfer(rank, "recv", rank - 1, blocks=True)
    for process, status in zip(job.evidence.processes, (first, TERMINATED, second), strict=False):
        process.status = status
    return job


TERMINATED, REAPED = Status("gone", exit_signal="SIGTERM"), Status("gone")


@pytest.mark.parametrize("first", [REAPED, Status("gone", exit_signal="SIGKILL")])
def test_a_rank_that_the_launcher_ended_and_reaped_is_not_blamed(first):
    job = pipeline_in_the_launchers_hands(first, REAPED)
    receive = job.recording(1).waits.pop().op
    receive.state, receive.ended = "failed", job.now
    assert analyze(job.finish(after=0.3)).culprits == [0]


@pytest.mark.parametrize("first", [Status("gone", exit_code=1), Status("gone", exit_signal="SIGSEGV")])
def test_the_first_death_is_named_though_only_the_launchers_victims_are_waited_on(first):
    job = pipeline_in_the_launchers_hands(first, TERMINATED)
    assert analyze(job.finish(after=0.3)).culprits == [0]


def test_the_dead_are_aged_from_one_moment_however_long_their_rings_take_to_read(launch):
    job = launch("ww.set_pending(1); dist.barrier(); os._exit(1)", ranks=3, action="log")  # so its rings stay
    job.wait()
    moments = [recording.seen_at for recording in job.recordings().values()]
    assert moments == moments[:1] * 3


def test_a_death_that_a_receive_names_explains_the_failure_of_its_group():
    """Rank 2 had not come to the broadcast, but only the launcher ended it."""
    job = Builder(4)
    job.collective([0], "broadcast")
    job.transfer(1, "recv", 0, blocks=True)
    job.transfer(2, "recv", 1, blocks=True)
    job.collective([3], "broadcast", blocks=True)
    for rank in (1, 3):
        op = job.recording(rank).waits.pop().op
        op.state, op.ended = "failed", job.now
    for process in job.evidence.processes:
        process.status = REAPED
    assert analyze(job.finish(after=0.6)).culprits == [0]
