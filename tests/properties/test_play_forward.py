"""The quick play of ops in their order takes no stream further than the play of one op at a time does."""

import operator
import random

import pytest

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.observe import play_forward
from wedgewatch.analyzers.observe.streams import Streams
from wedgewatch.collectors.specimens import compact

from . import rings, wedges
from .checks import seeds


def without_counts(evidence, rng):
    """Some ranks also lose the start of their history, and a few keep their counts."""
    for process in evidence.processes:
        recording = process.recording
        recording.ops = [op for op in recording.ops if op.kind != "sync"][rng.choice([0, 0, 3]) :]
        for counter in (*recording.groups, *recording.channels) if rng.random() < 0.9 else ():
            counter.completed = None
    return evidence


def positions(streams):
    return [stream.next for stream in streams]


@pytest.mark.parametrize("short", [0, 10**6], ids=["tables", "lists"])
def test_the_quick_play_changes_no_position(short, monkeypatch):
    monkeypatch.setattr(compact, "SHORT", short)
    passed = 0
    for seed in seeds(2):
        jobs = [wedges.wedge("nccl", fault, seed).job for fault in wedges.FAULTS]
        for job in (*jobs, wedges.healthy("nccl", seed)):
            evidence = without_counts(rings.evidence(job), random.Random(seed))
            evidence.processes = list(map(compact.compact, evidence.processes))
            quick, slow = Streams(Job(evidence)), Streams(Job(evidence))
            play_forward._PlayInOrder(quick).run()
            passed += sum(positions(quick)) - sum(positions(slow))
            play_forward._Play(slow).run()
            assert all(map(operator.le, positions(quick), positions(slow))), seed
            # Who gets through a broadcast on which the ranks differ depends on who comes first.
            if not any(view.mismatched for view in quick.views):
                play_forward._Play(quick).run()
                assert positions(quick) == positions(slow), seed
    assert passed > 300
