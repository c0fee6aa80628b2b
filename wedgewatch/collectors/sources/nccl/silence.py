"""A rank that never reaches a collective logs no timeout, so it shows only as a gap among its peers."""

from collections import defaultdict

from wedgewatch.evidence.history import Group, Op, Recording
from wedgewatch.evidence.process import Process


def add_silent_ranks(processes: list[Process]) -> None:
    """Many gaps are more likely to mean that lines are missing, and those ranks stay unseen."""
    logged = [p.recording for p in processes if p.recording and p.recording.source == "log"]
    groups: dict[str, list[Group]] = defaultdict(list)
    ops: dict[str, list[Op]] = defaultdict(list)
    for recording in logged:
        for group in recording.groups:
            groups[group.name].append(group)
        for wait in recording.waits:
            ops[wait.op.group].append(wait.op)
    by_rank = {process.rank: process for process in processes}
    heard = {rank for rank, process in by_rank.items() if process.recording}
    all_silent: set[int] = set()
    for name, parts in groups.items():
        members = parts[0].members
        silent = [rank for rank in members if rank not in heard]
        if not ops[name] or 2 * len(silent) > len(parts) or _disagree(ops[name]):
            continue
        all_silent.update(silent)
        reached = max(min(op.seq for op in ops[name]) - 1, 0)
        for rank in silent:
            if rank not in by_rank:
                by_rank[rank] = Process(f"rank{rank}", rank, f"rank {rank}")
                processes.append(by_rank[rank])
            recording = by_rank[rank].recording = by_rank[rank].recording or Recording(source="silence")
            recording.groups.append(Group(name, members, entered=reached, finished=reached))
    # One that timed out in a group of unknown members is a waiter too, most likely for a silent rank.
    for name, parts in groups.items():
        if all_silent and not parts[0].members:
            for op in ops[name]:
                op.kind, op.any_of = "waiting", tuple(sorted(all_silent))


def _disagree(ops: list[Op]) -> bool:
    """That explains the hang, whoever else is absent."""
    collectives = [op for op in ops if op.kind == "collective"]
    signatures = {(op.seq, op.name, None if op.uneven else op.numel) for op in collectives}
    return len(signatures) > len({op.seq for op in collectives})
