import pytest
from hand_built import NOW, answer, clock, collective, gpu, host, pasted, rank, receive, waits

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.analyzers.observe.observation import Basis
from wedgewatch.analyzers.rules import deaths, no_wedge, other_hosts, stall, standstill, stragglers, suspicion
from wedgewatch.evidence import causes
from wedgewatch.evidence.history import Feed, Op, Recording, Saved
from wedgewatch.evidence.hosts import Elsewhere, UnheardHost
from wedgewatch.evidence.process import Evidence, Process, Status

OP = collective()
WAITERS = (host(0, "waiting", OP), host(2, "waiting", OP))


def behind(middle, *observations, **evidence):
    """Ranks 0 and 2 wait in a collective that rank 1 has not entered."""
    return waits(filter(None, [rank(0, OP), middle, rank(2, OP)]), *WAITERS, *observations, **evidence)


def explain(found):
    return stall.explain(found, clock(found))


@pytest.mark.parametrize(
    ("middle", "observations", "cause"),
    [
        (rank(1), [host(1, "parked")], causes.STUCK),
        (rank(1), [host(1, "parked"), gpu(1, "working")], causes.COMPUTING),
        (rank(1), [host(1, "idle")], causes.IDLE),
        (rank(1), [host(1, "parked", error="ValueError")], causes.EXCEPTION),
        (rank(1, heartbeat=NOW - 30), [host(1, "frozen")], causes.GIL),
        (rank(1, gc_since=NOW - 30), [host(1, "working")], causes.GC),
        (rank(1, state="disk"), [host(1, "parked")], causes.DISK),
    ],
)
def test_the_end_of_the_waits_is_named_with_its_cause(middle, observations, cause):
    assert answer(explain(behind(middle, *observations))) == (cause, [1])


def test_a_rank_that_waits_itself_is_passed_over():
    found = waits([rank(0), rank(1), rank(2)], host(0, "waiting", receive(1)), host(1, "waiting", receive(2)))
    assert answer(explain(found)) == (causes.STUCK, [2])


def test_nobody_is_absent_from_an_op_that_it_has_enqueued():
    ops = [collective(seq=seq, state="enqueued") for seq in (1, 2, 3)]
    ranks = [rank(n, *ops[: 3 * (n != 1)], backend="nccl", completed=0) for n in range(3)]
    found = waits(ranks, host(0, "waiting", ops[2]), host(1, "parked"), host(2, "waiting", ops[1]))
    assert answer(explain(found)) == (causes.STUCK, [1])


def test_a_gpu_that_has_completed_less_than_its_peers_is_named():
    ops = [collective(seq=seq, state="enqueued") for seq in (1, 2)]
    ranks = [rank(n, *ops, backend="nccl", completed=int(n != 1)) for n in range(3)]
    assert answer(explain(waits(ranks))) == (causes.DEVICE, [1])


def test_waits_that_lead_to_a_rank_without_a_record_name_nobody():
    assert answer(explain(behind(None))) == (causes.OUT_OF_SIGHT, [])


def test_a_stopped_rank_is_named_at_once_but_not_in_a_job_that_is_paused():
    stopped = [rank(n, state="stopped", heartbeat=NOW - 30) for n in range(3)]
    assert answer(stragglers.find_stopped(behind(stopped[1], host(1, "stopped")), [])) == (
        causes.STOPPED,
        [1],
    )
    paused = waits(stopped, *(host(n, "stopped") for n in range(3)))
    assert stragglers.find_stopped(paused, [clock(paused)]) is None
    assert no_wedge.describe(paused, [clock(paused)]).cause is causes.PAUSED


def test_a_rank_that_is_gone_counts_if_it_is_missed():
    gone = rank(1, state="gone", heartbeat=NOW - 30)
    found = behind(gone, host(1, "gone"))
    assert answer(deaths.find(found, [clock(found, pending=0)])) == (causes.KILLED, [1])
    found = waits([rank(0), gone, rank(2)], host(1, "gone"))
    assert deaths.find(found, [clock(found, pending=0)]) is None


def test_a_rank_that_ended_after_failing_against_a_dead_one_is_not_blamed():
    failed = collective(state="failed", ended=NOW - 29)
    ranks = [
        rank(0, failed, state="gone", heartbeat=NOW - 29),
        rank(1, state="gone", heartbeat=NOW - 30),
        rank(2),
    ]
    found = waits(ranks, host(0, "gone"), host(1, "gone"))
    assert answer(deaths.find(found, [clock(found)])) == (causes.KILLED, [1])


@pytest.mark.parametrize(
    ("signal", "gone_for", "expected"),
    [
        ("SIGKILL", 1.1, (causes.KILLED, [1])),
        ("SIGKILL", 1.0, (causes.KILLED, [1])),
        ("SIGABRT", 1.0, None),
        ("SIGKILL", 0.5, None),
        ("SIGTERM", 1.1, None),
        ("", 1.1, None),
    ],
)
def test_where_no_op_fails_the_rank_whose_death_made_the_launcher_act_is_named(signal, gone_for, expected):
    ranks = [rank(n, state="gone", heartbeat=NOW - 1.2) for n in range(3)]
    for each in ranks:
        each.status.exit_signal, each.status.gone_for = (
            (signal, gone_for) if each.rank == 1 else ("SIGTERM", 1.0)
        )
    found = waits(ranks, *(host(n, "gone") for n in range(3)))
    assert answer(deaths.find(found, [clock(found)])) == expected


@pytest.mark.parametrize(
    ("signals", "parent", "expected"),
    [
        (("SIGTERM", "SIGKILL", "SIGKILL"), None, (causes.KILLED, [1, 2])),
        (("SIGTERM", "SIGKILL", "SIGABRT"), None, (causes.KILLED, [1])),
        (("SIGTERM", "SIGKILL", "SIGKILL"), 0, None),
        (("SIGKILL", "SIGKILL", "SIGKILL"), None, None),
    ],
)
def test_of_deaths_seen_together_those_are_named_that_no_sigterm_explains(signals, parent, expected):
    ranks = [rank(n, state="gone", heartbeat=NOW - 1.2) for n in range(3)]
    for each, signal in zip(ranks, signals, strict=True):
        each.pid, each.status.exit_signal, each.status.gone_for = 100 + each.rank, signal, 1.0
        each.parent_pid = 99 if parent in (None, each.rank) else 100 + parent
    found = waits(ranks, *(host(n, "gone") for n in range(3)))
    assert answer(deaths.find(found, [clock(found)])) == expected


@pytest.mark.parametrize("read_last", range(3))
def test_the_order_of_deaths_does_not_depend_on_the_order_in_which_rings_were_read(read_last):
    ranks = [
        rank(n, state="gone", heartbeat=NOW - 1.2, seen_at=NOW + 0.2 * (n == read_last)) for n in range(3)
    ]
    for each in ranks:
        signal, went_at = ("SIGSEGV", NOW - 1.1) if each.rank == 1 else ("SIGTERM", NOW - 1.0)
        each.status.exit_signal, each.status.gone_for = signal, each.recording.seen_at - went_at
    found = waits(ranks, *(host(n, "gone") for n in range(3)))
    assert answer(deaths.find(found, [clock(found)]))[1] == [1]


def test_ranks_whose_ops_keep_finishing_are_in_a_livelock():
    ops = [collective(seq=n, state="done", posted=NOW - 40 + n, ended=NOW - 40 + n) for n in range(1, 41)]
    found = waits([rank(n, *ops) for n in range(3)], *(host(n, "working") for n in range(3)))
    assert answer(explain(found)) == (causes.NO_PROGRESS, [])


def test_a_host_that_has_fallen_silent_is_named_if_it_is_awaited():
    elsewhere = Elsewhere(unheard=[UnheardHost("b", [1], 30.0)])
    found = behind(None, elsewhere=elsewhere)
    assert answer(other_hosts.behind(found, explain(found))) == (causes.UNREACHABLE, [1])
    found = waits([rank(0), rank(2)], elsewhere=elsewhere)
    assert other_hosts.find(found, [clock(found)]) is None


@pytest.mark.parametrize(("world", "expected"), [(3, (causes.ABSENT, [2])), (8, (causes.NO_RINGS, []))])
def test_silence_beside_timeouts_tells_only_against_a_few(world, expected):
    call = Op("communication", "waiting", state="open")
    seen = [host(n, "waiting", call, Basis.LOG_LINE, None, error="timed out", timed_out=True) for n in (0, 1)]
    assert answer(explain(waits([pasted(0, world), pasted(1, world)], *seen))) == expected


@pytest.mark.parametrize(("state", "expected"), [("parked", (causes.STUCK, [1])), ("working", None)])
def test_one_look_at_stacks_suspects_only_a_rank_that_is_parked(state, expected):
    call = Op("all_reduce", "waiting", state="open")
    seen = [host(n, "waiting", call, Basis.STACK, None, looks=1) for n in (0, 2)]
    found = waits(map(pasted, range(3)), *seen, host(1, state, None, Basis.STACK, None, looks=1))
    finding = suspicion.find(found, [clock(found, pending=0, fed=False)])
    assert answer(finding) == expected and not (finding and finding.alarm)


@pytest.mark.parametrize(("middle_ops", "shown"), [([], True), ([OP], False)])
def test_dumps_show_a_standstill_if_a_rank_is_lacking(middle_ops, shown):
    saved = {"source": "flight recorder", "heartbeat": None, "seen_at": OP.posted, "saved": Saved(whole=True)}
    found = waits(rank(n, *([OP] if n != 1 else middle_ops), **saved) for n in range(3))
    assert standstill.find(found).shown == shown


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"pending": 0}, causes.NO_WORK),
        ({"pending": 0, "fed": False}, causes.NO_FEED),
        ({"stalled_for": 15.0}, causes.TOO_EARLY),
        ({"stalled_for": 1.0}, causes.NEW_WORK),
    ],
)
def test_a_long_wait_is_no_wedge_until_the_clock_says_so(state, cause):
    found = behind(rank(1), host(1, "parked"))
    finding = no_wedge.describe(found, [clock(found, **state)])
    assert (finding.cause, finding.alarm) == (cause, None)


def test_a_job_that_has_ended_is_not_judged_at_the_time_of_a_launcher_that_lives_on():
    worker = rank(
        0, world=1, state="gone", heartbeat=NOW - 30, feeds=[Feed(pending=1, pending_since=NOW - 31)]
    )
    launcher = Process("launcher", status=Status("sleeping"), recording=Recording(seen_at=NOW, heartbeat=NOW))
    assert analyze(Evidence([worker, launcher], trigger="manual")).cause == causes.ENDED_WITH_WORK.name


@pytest.mark.parametrize(
    ("state", "expected"), [("unknown", (causes.UNNAMED_PEERS, [])), ("parked", (causes.STUCK, [2]))]
)
def test_receives_that_timed_out_without_naming_a_peer_blame_only_a_rank_seen_to_be_stuck(state, expected):
    calls = [Op("recv", "waiting", any_of=(1 - n, 2), state="open") for n in (0, 1)]
    seen = [host(n, "waiting", call, Basis.LOG_LINE, timed_out=True) for n, call in enumerate(calls)]
    assert answer(explain(waits(map(pasted, range(3)), *seen, host(2, state, None, Basis.STACK)))) == expected
