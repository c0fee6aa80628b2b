"""A cycle with one wait on NCCL and one on gloo, of which most sources show only half."""

import itertools
import random
import re

import pytest

import wedgewatch

from . import sources
from .checks import is_right, require, seeds
from .model import SYNC, Call, message
from .programs import WORLD, Layout
from .wedges import Wedge

PARTIAL = ("dumps", "stacks", "log")


def mixed_cycle(size, seed):
    """One rank syncs behind a receive whose sender awaits it on gloo. The rest wait in a later barrier."""
    layout = Layout(size, "nccl")
    control = layout.group("control", layout.ranks, "gloo")
    syncer, sender = random.Random(f"mixed {size} {seed}").sample(layout.ranks, 2)
    layout.collective(WORLD)
    layout.transfer(WORLD, sender, syncer)
    layout.sync()
    layout.collective(control, "barrier")
    cycle = [
        {
            syncer: message(WORLD, "recv", sender, line=901),
            sender: message(control, "recv", syncer, line=904),
        },
        {syncer: SYNC},
        {syncer: message(control, "send", sender), sender: message(WORLD, "send", syncer)},
        dict.fromkeys(layout.ranks, Call(control, "barrier", line=906)),
    ]
    job = layout.job([*layout.events(2), *cycle]).run()
    return Wedge(job, f"mixed_cycle({size}, {seed})", "both receive", "deadlock", sorted((syncer, sender)))


@pytest.mark.parametrize("size", [2, 3, 4, 6])
def test_no_mix_of_sources_names_a_rank_that_only_waits_behind_the_cycle(size):
    for seed in seeds(2):
        wedge = mixed_cycle(size, seed)
        for mix in itertools.chain(*(itertools.combinations(PARTIAL, n) for n in (1, 2, 3))):
            seen = {source: sources.ranks_in(source, wedge.job) for source in mix}
            verdict = sources.judge(wedge.job, seen)
            require(set(verdict.culprits) <= set(wedge.culprits), wedge, seen, verdict)
            if "stacks" in mix:
                require(verdict.verdict == "deadlock", wedge, seen, verdict)
        verdict = sources.judge(wedge.job, sources.whole("rings", wedge.job))
        require(is_right(verdict, wedge), wedge, "rings", verdict)


def test_a_verdict_on_the_stacks_places_does_not_rule_out_that_ranks_differ():
    job = mixed_cycle(6, 0).job
    verdict = sources.judge(job, dict.fromkeys(("dumps", "stacks"), job.ranks))
    assert "at places that differ" in verdict.summary
    assert not any("Disagreement" in line for line in verdict.ruled_out)


def test_a_sync_that_leaves_no_frame_is_not_surely_a_stuck_rank(tmp_path):
    job = mixed_cycle(3, 0).job
    for path in sources.write(tmp_path, job, dict.fromkeys(("dumps", "stacks"), job.ranks)).glob("rank*.txt"):
        path.write_text(re.sub(r" +synchronize .*\n", "", path.read_text()))
    verdict = wedgewatch.triage(tmp_path)
    assert (verdict.verdict, verdict.confidence) == ("straggler", "weak")
    assert any("may only be waiting for its GPU" in line for line in verdict.missing)
