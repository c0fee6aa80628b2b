"""A history kept as a table answers as the list of its ops does."""

import random
import sys

import pytest

from wedgewatch.analyzers.job.history import by_channel, derive, fields, signature, unbroken
from wedgewatch.evidence import columns
from wedgewatch.evidence.history import Op, Recording, Wait
from wedgewatch.evidence.table import Table, select


def built():
    return pytest.importorskip("wedgewatch.evidence._columns", reason="no compiler has built it")


def is_send(op):
    return op.kind == "send"


def random_ops(seed):
    """With gaps, repeats and disorder in the numbers, absent values, and integers of every width."""
    rng = random.Random(seed)
    sizes = rng.choice([[8], [None, 8, 16], range(10**6)])
    digests = rng.choice([[None], [None, 0, 2**64 - 1], [2**32 - 1], [7, 2**32], [-1, 5], [None, 2**70]])
    return [
        Op(
            "op",
            rng.choice(["collective", "collective", "send", "sync"][: 1 + seed % 4]),
            seq=number + (rng.randrange(-3, 3) if seed % 3 else 0),
            nbytes=rng.choice(sizes),
            state=rng.choice(["done", "rejected"][: 1 + seed % 2]),
            posted=rng.random(),
            ended=rng.choice([None, 0.0, rng.random()]),
            digest=rng.choice(digests),
            number=number,
        )
        for number in range(5, 5 + rng.choice([1, 2, 50, 600]))
    ]


@pytest.mark.parametrize("in_c", [True, False])
@pytest.mark.parametrize("seed", range(36))
def test_a_table_loses_nothing(seed, in_c, monkeypatch):
    monkeypatch.setattr(columns, "_columns", built() if in_c else None)
    ops = random_ops(seed)
    table = Table.of(ops, Op.VARYING)
    assert [table[index] for index in range(len(ops))] == ops
    for part in (slice(None), slice(-8, None), slice(3, 1), slice(None, None, -1), slice(-2, 4, -3)):
        assert list(table[part]) == ops[part]
        assert list(reversed(table[part])) == ops[part][::-1]
        assert list(table[part].derive(signature)) == list(map(signature, ops[part]))
        assert list(select(table[part], is_send)) == list(filter(is_send, ops[part]))


@pytest.mark.parametrize("seed", range(36))
def test_a_table_is_indexed_as_its_list_is(seed):
    ops = random_ops(seed)
    waits = [Wait(Op("op", "collective", seq=seq, state="open"), 0.0) for seq in (1, 6)]
    listed = by_channel(Recording(ops=ops, waits=waits))
    tabled = by_channel(Recording(ops=Table.of(ops, Op.VARYING), waits=waits))
    assert {key: dict(own) for key, own in tabled.items()} == listed
    for key, own in tabled.items():
        assert own.get(10**6) is None
        assert derive(own, signature) == tuple(signature(listed[key][seq]) for seq in own)
        late = {seq: op.posted for seq, op in listed[key].items() if seq >= 30}
        assert late.items() <= dict(fields(own, "seq", "posted", since=30)).items()
        for seqs in (range(1, 7), range(20, 45), range(3, 700), range(590, 604), range(9, 9)):
            assert list(unbroken(own, seqs)) == unbroken(listed[key], seqs)


@pytest.mark.parametrize("seed", range(12))
def test_c_and_python_find_the_same_patterns(seed, monkeypatch):
    rows, pattern = tuple(random_ops(seed)), ("kind", "nbytes", "state")
    in_c = built().patterns(rows, pattern)
    monkeypatch.setattr(columns, "_columns", None)
    assert in_c == columns.patterns(rows, pattern)


@pytest.mark.parametrize(
    "rows, field",
    [
        ((), "seq"),
        ((Op("op", "send"), "text"), "seq"),
        ((Op("op", "send"),), "VARYING"),
        (("text",), "upper"),
    ],
)
def test_c_refuses_what_it_cannot_read(rows, field):
    with pytest.raises(TypeError):
        built().numbers(rows, field)
    with pytest.raises(TypeError):
        built().patterns(rows, (field,))


def test_c_keeps_no_reference():
    site = "".join(["train.py", ":7"])
    rows = tuple(Op("op", "send", site=site, tag=tag % 3, on=[] if tag == 9 else ()) for tag in range(10))
    before = sys.getrefcount(site)
    assert built().patterns(rows, ("site", "tag"))[1] == [0, 1, 2]
    with pytest.raises(TypeError, match="unhashable"):
        built().patterns(rows, ("site", "on"))
    assert sys.getrefcount(site) == before


def test_unbroken_ops_start_after_the_last_one_that_is_lost():
    ops = {seq: Op("op", "collective", seq=seq) for seq in (1, 2, 4, 5, 6)}
    assert [op.seq for op in unbroken(ops, range(1, 6))] == [4, 5]
    assert unbroken(ops, range(1, 8)) == []
