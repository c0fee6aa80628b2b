"""Folds the processes of a job into rows: those that do the same thing share one."""

import re
from dataclasses import dataclass

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER
from wedgewatch.evidence.ranks import fold_ranks
from wedgewatch.evidence.verdict import ROLES, ProcessVerdict, Role, Verdict

_LONGEST_SITE = 28
_PEER = re.compile(r" (?:to|from) rank \d+")


@dataclass
class Row:
    who: str
    role: Role
    state: str
    doing: str
    lasted: float | None
    waits_on: str
    site: str


def fold(job: Job, verdict: Verdict) -> list[Row]:
    processes = {process.id: process for process in job.processes}
    by_id = {line.id: line for line in verdict.processes}
    working = {process.id for process in job.working}
    alike: dict[tuple[Role, str, str, str, str], list[tuple[ProcessVerdict, float | None]]] = {}
    for line in verdict.processes:
        if working and line.id in processes and line.id not in working and line.role == "bystander":
            continue  # a launcher or a helper
        lasted = _open_for(processes.get(line.id))
        state, doing, site = line.state, _PEER.sub("", line.doing).removeprefix("in "), line.site or ""
        # Ranks that move are caught at another op in each look, and would never fold.
        moves = state in ("running", "waiting") and (lasted or 0.0) < FROZEN_AFTER and not verdict.wedged
        if moves and not doing.startswith("after "):
            state, doing, site, lasted = "running", "", "", None
        name = "" if line.rank is not None else line.name or line.id
        alike.setdefault((line.role, name, state, doing, site), []).append((line, lasted))
    rows = []
    for (role, name, state, doing, site), group in alike.items():
        lines = [line for line, _ in group]
        lists = {id(line.waits_on): line.waits_on for line in lines if doing}.values()
        awaited = [by_id[peer] for peer in {peer for peers in lists for peer in peers} if peer in by_id]
        longest = max((lasted for _, lasted in group if lasted is not None), default=None)
        who = f"{name} ({len(lines)})" if name and len(lines) > 1 else _names(lines)
        rows.append(Row(who, role, state, doing, longest, _names(awaited), _short(site)))
    return sorted(rows, key=lambda row: ROLES.index(row.role))


def _open_for(process: ProcessView | None) -> float | None:
    if process is None or process.gone or not process.stamped_waits:
        return None
    wait = process.stamped_waits.get(process.working_thread)
    return process.age(wait.since) if wait else None


def _names(lines: list[ProcessVerdict]) -> str:
    ranks = fold_ranks((line.rank for line in lines if line.rank is not None), 4)
    others = sorted({line.name or line.id for line in lines if line.rank is None})
    return ", ".join(filter(None, [ranks, *others[:2]]))


def _short(site: str) -> str:
    """The file and the line matter most."""
    return site if len(site) <= _LONGEST_SITE else site.rpartition("/")[2]
