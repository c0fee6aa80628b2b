"""Rules ask what a record shows, and never which tool wrote it."""

import ast
from pathlib import Path

import pytest
from hand_built import NOW, collective, rank

from wedgewatch import analyzers
from wedgewatch.analyzers.analyze import analyze
from wedgewatch.analyzers.job import coverage
from wedgewatch.evidence.history import Feed, Wait
from wedgewatch.evidence.process import Evidence

JUDGE = Path(analyzers.__file__).parent
# Each says what kind of input something was read from.
ORIGINS = {"source", "saved", "stamp", "inferred", "ras"}


@pytest.mark.parametrize("part", ["analyze.py", "rules/*.py", "waits/*.py", "compare/*.py"])
def test_no_rule_reads_where_its_evidence_came_from(part):
    files = list(JUDGE.glob(part))
    nodes = ((file, node) for file in files for node in ast.walk(ast.parse(file.read_text())))
    reads = [(file.name, n.lineno) for file, n in nodes if isinstance(n, ast.Attribute) and n.attr in ORIGINS]
    assert files and reads == []


def judged(source, state):
    """Ranks 0 and 2 have long waited for rank 1, with a request pending."""
    op, feeds = collective(), [Feed(pending=1, pending_since=NOW - 30)]
    ranks = [rank(n, op, source=source, waits=[Wait(op, op.posted)], feeds=feeds) for n in (0, 2)]
    late = rank(1, source=source, state=state, heartbeat=NOW if state == "sleeping" else NOW - 30)
    return analyze(Evidence([*ranks, late]))


@pytest.mark.parametrize("state", ["sleeping", "stopped", "gone"])
def test_a_new_source_is_judged_by_what_it_shows(state, monkeypatch):
    usual, unlisted = judged("ring", state), judged("tracer", state)
    assert usual.culprits == unlisted.culprits == [1] and usual != unlisted
    assert unlisted.confidence != "proven"
    monkeypatch.setitem(coverage.BY_SOURCE, "tracer", coverage.BY_SOURCE["ring"])
    assert judged("tracer", state) == usual
