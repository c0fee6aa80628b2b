"""Seeded properties of the pure analyzers, on recorded specimens and on simulated jobs."""

import json
import random

import pytest
from constructed import Builder, copy_of
from harness import ROOT

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.analyzers.graph import WaitGraph
from wedgewatch.collectors import specimen

SPECIMENS = sorted(path.parent for path in ROOT.glob("specimens/*/expected.json"))


def simulate(seed):
    """Random collectives and messages run in order, with one fault, until every rank is held up."""
    rng = random.Random(seed)
    job = Builder(rng.randint(2, 8))
    groups = {"0": list(job.ranks)}
    for name in "123":
        groups[name] = sorted(rng.sample(job.ranks, rng.randint(2, len(job.ranks))))
        job.group(name, groups[name])
    fault, victim = rng.choice(["stuck", "stopped", "gone", "skips", "size"]), rng.choice(job.ranks)
    held, struck = set(), False
    for step in range(200):
        group = "0" if step == 199 else rng.choice([*groups, None, None])
        ranks = groups[group] if group else rng.sample(job.ranks, 2)
        strikes = step > 20 and victim in ranks and not struck and (group or fault != "size")
        struck |= bool(strikes)
        if strikes and fault in ("stuck", "stopped", "gone"):
            held.add(victim)
            job.evidence.processes[victim].status.state = "sleeping" if fault == "stuck" else fault
        come = [
            rank
            for rank in ranks
            if rank not in held and not (strikes and fault == "skips" and rank == victim)
        ]
        blocks = len(come) < len(ranks) or bool(strikes)
        for rank in come:
            if group:
                job.collective(
                    [rank], group=group, blocks=blocks, nbytes=1 + step + 999 * (strikes and rank == victim)
                )
            else:
                job.transfer(
                    rank, *(("send", ranks[1]) if rank == ranks[0] else ("recv", ranks[0])), blocks=blocks
                )
        held.update(come if blocks else ())
    return job.finish()


def cases():
    return [*(simulate(seed) for seed in range(150)), *map(specimen.read, SPECIMENS)]


def renumber(evidence, new):
    def one(rank):
        return new[rank] if isinstance(rank, int) else rank

    evidence = copy_of(evidence)
    for process in evidence.processes:
        process.rank, process.expected_rank = one(process.rank), one(process.expected_rank)
        if (recording := process.recording) is None:
            continue
        for holder in (*recording.groups, *recording.plan, *recording.agreements):
            holder.members = tuple(sorted(map(one, holder.members)))
        for op in (*recording.ops, *(wait.op for wait in recording.waits)):
            op.peer, op.on, op.any_of = one(op.peer), tuple(map(one, op.on)), tuple(map(one, op.any_of))
        for channel in recording.channels:
            channel.peer = one(channel.peer)
    return evidence


def test_the_simulated_jobs_cover_the_verdicts():
    causes = {analyze(simulate(seed)).cause for seed in range(150)}
    assert causes >= {"stuck", "stopped", "killed", "cycle", "mismatch"}


def test_renumbering_the_ranks_renumbers_the_verdict():
    rng = random.Random(1)
    for evidence in cases():
        size = 1 + max(process.rank or 0 for process in evidence.processes)
        new = rng.sample(range(size), size)
        renumbered = renumber(evidence, new)
        rng.shuffle(renumbered.processes)
        before, after = analyze(evidence), analyze(renumbered)
        assert (after.verdict, after.confidence, set(after.culprit_ids)) == (
            before.verdict,
            before.confidence,
            set(before.culprit_ids),
        )
        assert after.culprits == sorted(new[rank] for rank in before.culprits)
        assert {line.id: line.role for line in after.processes} == {
            line.id: line.role for line in before.processes
        }


def without_some(evidence, rng):
    evidence = copy_of(evidence)
    for loss in rng.sample(["ring", "ring", "stacks", "gpus", "states", "history"], rng.randint(1, 3)):
        ranks = [process for process in evidence.processes if process.rank is not None]
        if loss == "ring" and len(ranks) > 1:
            evidence.processes.remove(rng.choice(ranks))
        if loss == "gpus":
            evidence.gpus = []
        for process in evidence.processes:
            if loss == "stacks":
                process.dumps, process.profile = [], None
            if loss == "states":
                process.status = None
            if loss == "history" and process.recording:
                del process.recording.ops[:-32]
    return evidence


def test_taking_evidence_away_never_gives_a_confident_wrong_answer():
    rng = random.Random(2)
    for number, evidence in enumerate(cases()):
        right = analyze(evidence)
        for _ in range(6):
            less = without_some(evidence, rng)
            verdict = analyze(less)
            if len(less.processes) < len(evidence.processes):
                assert verdict.missing
            if verdict.verdict != "inconclusive" and verdict.confidence != "weak":
                assert (verdict.verdict, verdict.culprits) == (right.verdict, right.culprits), (
                    number,
                    verdict,
                    right,
                )


@pytest.mark.parametrize("folder", SPECIMENS, ids=lambda folder: folder.name)
def test_each_specimen_gets_its_expected_verdict(folder):
    expected = json.loads((folder / "expected.json").read_text())
    verdict = analyze(specimen.read(folder))
    assert (verdict.verdict, verdict.culprits) == (expected["verdict"], expected["culprits"])
    assert expected["command"] and specimen.read(folder).constructed == folder.name.startswith("constructed")


def test_the_wait_graph_agrees_with_releasing_waits_one_by_one():
    for seed in range(500):
        rng = random.Random(seed)
        waits = {
            n: (rng.sample(range(9), rng.randint(1, 3)), rng.random() < 0.4)
            for n in range(9)
            if rng.random() < 0.9
        }
        graph = WaitGraph()
        for node, (targets, any_one) in waits.items():
            graph.add(node, targets, any_one)

        def stuck(free, waits=waits):
            for _ in range(9):
                free = free | {
                    n for n, (ts, one) in waits.items() if (any if one else all)(t in free for t in ts)
                }
            return set(waits) - free

        on_cycles = {node for cycle in graph.cycles() for node in cycle}
        never_wait = set(range(9)) - set(waits)
        assert on_cycles <= stuck(never_wait) and not stuck(never_wait | on_cycles)
        assert all(not on_cycles.isdisjoint(waits[node][0]) for node in on_cycles)
