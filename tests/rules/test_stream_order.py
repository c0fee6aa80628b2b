"""Cycles on NCCL that rest on the order inside a graph, or on the length of a sync."""

import pytest
from hand_built import NOW, answer, collective, gpu, host, rank, waits
from msgspec.structs import replace

from wedgewatch.analyzers.job.clock import Clock
from wedgewatch.analyzers.observe.observation import Basis
from wedgewatch.analyzers.rules import cycles
from wedgewatch.evidence import causes
from wedgewatch.evidence.history import Channel, Group, Op

CYCLE = (causes.CYCLE, [0, 1])
LONG = 1000.0


def sync(name):
    return Op(name, "sync", state="open", posted=NOW - 29)


def replay(number, **order):
    """A rank that has replayed a graph with a receive and then a send."""
    shared = {"state": "enqueued", "posted": NOW - 30, "ended": NOW - 29.9, "number": 1, "stream": 1}
    recv, send = (Op(kind, kind, "0", 1, 1 - number, replayed=True, **shared) for kind in ("recv", "send"))
    ops = replace(recv, **{"place": 1} | order), replace(send, place=2, batched=order.get("batched", False))
    channels = [Channel("0", op.kind, op.peer, entered=1) for op in ops]
    return rank(number, *ops, world=2, backend="nccl", channels=channels)


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ({"joined": 2, "batched": True}, CYCLE),
        ({"joined": 3}, CYCLE),  # the two share torch's stream for the pair
        ({"joined": 3, "batched": True}, None),
        ({"joined": 2, "batched": True, "branch": 1}, None),
        ({"place": 0, "batched": True}, None),
    ],
)
def test_the_ops_of_a_replay_hold_each_other_up_only_as_they_were_captured(order, expected):
    hosts = (host(n, "waiting", sync("cuda.synchronize")) for n in (0, 1))
    assert answer(cycles.find(waits([replay(n, **order) for n in (0, 1)], *hosts), False)) == expected


def through_gloo(in_sync, on_gpu="waiting", in_grace=False, op=None, earlier=()):
    """Rank 0 waits on gloo for rank 1, which is in a sync after an op on NCCL that rank 0 meets next."""
    barrier = replace(collective("barrier"), group="control")
    op = replace(op or collective(), state="enqueued", ended=NOW - 29.9, stream=1)
    channels = [Channel("0", op.kind, op.peer, entered=1)] * (op.kind != "collective")
    ranks = [
        rank(0, barrier, world=2, backend="nccl", completed=0),
        rank(1, *earlier, op, world=2, backend="nccl", completed=0, channels=channels),
    ]
    ranks[0].recording.groups[0].entered = 0
    for process in ranks:
        process.recording.groups.append(Group("control", (0, 1), backend="gloo", entered=1 - process.rank))
    found = waits(ranks, host(0, "waiting", barrier), in_sync, gpu(0, "idle"), gpu(1, on_gpu))
    finding = cycles.find(found, False, [Clock("", [], 20, False, 0, 0.0, None, "warm-up")] * in_grace)
    return finding and (answer(finding), finding.may_pass, finding.conclusive)


def in_event(stream, **fields):
    return host(1, "waiting", replace(sync("Event.synchronize"), stream=stream, **fields), lasted=LONG)


def in_method(unmoved_for=LONG, name="item()"):
    return host(1, "waiting", sync(name), Basis.STACK, LONG, activity="sync", unmoved_for=unmoved_for)


def test_a_sync_with_the_stream_of_an_op_proves_a_cycle_and_no_other_does():
    assert through_gloo(in_event(1)) == (CYCLE, False, True)
    assert through_gloo(in_event(2)) is through_gloo(in_event(None)) is None
    assert through_gloo(in_event(1, posted=NOW - 31)) is None  # another thread has posted the op since


@pytest.mark.parametrize(("nbytes", "expected"), [(64, None), (1 << 26, (CYCLE, False, True))])
def test_a_send_of_which_there_is_no_count_proves_it_only_if_it_is_too_large_to_be_buffered(nbytes, expected):
    send = Op("send", "send", "0", 1, 0, nbytes=nbytes, posted=NOW - 30, number=1)
    assert through_gloo(in_event(1), op=send) == expected


def test_a_tensors_method_that_has_lasted_makes_a_cycle_a_warning():
    assert through_gloo(in_method()) == (CYCLE, True, False)


def test_a_tensors_method_that_may_yet_return_closes_no_cycle():
    assert through_gloo(in_method(unmoved_for=0.5)) is None
    assert through_gloo(in_method(name="synchronize()")) is None  # of an event that the hooks don't know
    assert through_gloo(in_method(), "working") is None
    assert through_gloo(in_method(), in_grace=True) is None
    assert through_gloo(in_method(), earlier=[Op("graph", "replay", posted=NOW - 40, stream=2)]) is None
