"""Cycles on NCCL that rest on the order inside a graph, or on the length of a sync."""

import pytest
from hand_built import NOW, answer, collective, gpu, host, rank, waits
from msgspec.structs import replace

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


def through_gloo(in_sync, on_gpu="waiting", in_grace=False, **recording):
    """Rank 0 waits on gloo for rank 1, which is in a sync after an op on NCCL that rank 0 makes next."""
    barrier = replace(collective("barrier"), group="control")
    ranks = [
        rank(0, barrier, world=2, backend="nccl", completed=0),
        rank(1, collective(state="enqueued"), world=2, backend="nccl", completed=0, **recording),
    ]
    ranks[0].recording.groups[0].entered = 0
    for process in ranks:
        process.recording.groups.append(Group("control", (0, 1), backend="gloo", entered=1 - process.rank))
    found = waits(ranks, host(0, "waiting", barrier), in_sync, gpu(0, "idle"), gpu(1, on_gpu))
    finding = cycles.find(found, False, in_grace)
    return finding and (answer(finding), finding.may_pass, finding.conclusive)


def in_event(lasted=LONG):
    return host(1, "waiting", sync("Event.synchronize"), lasted=lasted)


def in_item(unmoved_for):
    return host(1, "waiting", sync("item()"), Basis.STACK, LONG, activity="sync", unmoved_for=unmoved_for)


def test_a_sync_that_has_lasted_closes_a_cycle_that_is_not_proven():
    assert through_gloo(in_event()) == (CYCLE, False, False)


def test_it_is_a_warning_if_only_stacks_show_the_sync_or_nothing_shows_the_gpu():
    assert through_gloo(in_item(LONG)) == through_gloo(in_event(), "unknown") == (CYCLE, True, False)


def test_a_sync_that_may_yet_end_closes_none():
    assert through_gloo(in_event(lasted=5.0)) is None
    assert through_gloo(in_item(unmoved_for=0.5)) is None
    assert through_gloo(in_event(), "working") is None
    assert through_gloo(in_event(), in_grace=True) is None
    assert through_gloo(in_event(), thawed_at=NOW - 1) is None
