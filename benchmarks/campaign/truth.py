"""The right answer for a plan, from the plan and the ranks' own notes. It uses nothing of wedgewatch."""

from collections import Counter
from typing import Any

from benchmarks.campaign import plan as plans
from benchmarks.campaign.plan import Plan, Step
from tests.properties.model import SYNC, Call, Group, Job, message

# What a rank last wrote: the op that it is in, if any, and how many it has entered on each group.
Position = dict[str, Any]


def answer(plan: Plan, positions: dict[int, Position]) -> tuple[str, list[int]]:
    victim, behaviour = plan.victim, plan.behaviour
    if behaviour in plans.NCCL_STRAGGLERS:
        return "straggler", [victim]
    if behaviour in plans.DEATHS:
        return "dead_rank", [victim]
    if behaviour in plans.NCCL_MISMATCHES:
        return _mismatch(plan)
    if behaviour in (*plans.CYCLES, *plans.NCCL_CYCLES):
        return "deadlock", _culprits_of_cycles(positions) if plan.backend == "gloo" else _modelled_culprits(
            plan
        )
    if behaviour in plans.LIVELOCKS:
        return "livelock", [victim] if behaviour == "drops the batch" else []
    return "no alarm", []


def second_answer(plan: Plan) -> tuple[str, list[int]] | None:
    """A host on NCCL goes on past an op that it made in place of another, and may so make a mismatch too."""
    if (plan.backend, plan.behaviour) != ("nccl", "makes an extra all_reduce"):
        return None
    left_out, *later = plan.loop(plan.victim)[plan.at_op :]
    if left_out.op == "broadcast" or not left_out.ranks:
        return None
    on_group = [step for step in later if step.ranks == left_out.ranks]
    return _mismatch(plan) if on_group and on_group[0] != left_out else None


def _mismatch(plan: Plan) -> tuple[str, list[int]]:
    group = plan.loop(plan.victim)[plan.at_op].ranks
    return "deadlock", [plan.victim] if len(group) > 2 else list(group)


def _modelled_culprits(plan: Plan) -> list[int]:
    """A host can't note where its GPU is, so a model of NCCL runs the faulty turn and the next two."""
    groups = {}

    def call(step: Step) -> Call:
        name = f"{step.op if step.op in ('broadcast', 'extra') else 'nccl'} {step.ranks}"
        groups[name] = Group(name, step.ranks, "gloo" if step.op == "broadcast" else "nccl")
        return Call(name, step.op, step.size) if step.ranks else message(name, step.op, step.peer)

    def turn(rank: int, number: int) -> list[Call]:
        return [*(call(step) for steps in plan.loop_at(rank, number) for step in steps), SYNC]

    programs = {
        rank: [each for n in range(3) for each in turn(rank, plan.at_step + n)] for rank in plan.order
    }
    return Job(groups, programs).run().culprits_of_cycles()


def _culprits_of_cycles(positions: dict[int, Position]) -> list[int]:
    def entered(rank: int, group: str) -> int:
        return positions[rank]["entered"].get(group, 0)

    def awaited(at: Position) -> set[int]:
        if at["group"] is None:
            return set() if at["peer"] is None else {at["peer"]}
        return {other for other in at["ranks"] if entered(other, at["group"]) < at["entered"][at["group"]]}

    def seat(rank: int) -> object:
        """A rank that a broadcast has let through early sits with those that it has not."""
        at = positions[rank]
        return rank if at["group"] is None else at["group"]

    reach = {rank: awaited(at) if at["settled"] else set() for rank, at in positions.items()}
    for _ in positions:
        reach = {
            rank: targets.union(*(reach[target] for target in targets)) for rank, targets in reach.items()
        }
    culprits = set()
    for cycle in {frozenset(other for other in reach[rank] if rank in reach[other]) for rank in reach} - {
        frozenset()
    }:
        commonest, sitting = Counter(map(seat, cycle)).most_common(1)[0]
        culprits |= {rank for rank in cycle if 2 * sitting <= len(cycle) or seat(rank) != commonest}
    return sorted(culprits)
