"""The ranks' ops side by side, lined up where they first differ, or else where they stand."""

from collections import Counter, defaultdict
from typing import NamedTuple

from wedgewatch.analyzers.job.groups import GroupView
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.observation import Queue
from wedgewatch.analyzers.report.phrases import short_site
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.cli.reports import text
from wedgewatch.evidence.history import Op
from wedgewatch.evidence.verdict import ROLES, ProcessVerdict, Verdict

BEFORE, AFTER = 3, 2
MOST_ROWS = 10


class Cell(NamedTuple):
    name: str
    state: str  # an op's, or "gap" where there should be one
    place: str = ""
    size: str = ""
    site: str = ""


class Row(NamedTuple):
    lines: list[ProcessVerdict]
    cells: tuple[Cell | None, ...]


class Timeline(NamedTuple):
    heading: str
    explanation: str
    before: int  # the columns ahead of the aligned one
    rows: list[Row]
    left_out: int


def build(job: Job, verdict: Verdict) -> Timeline | None:
    waits = Waits(job)
    lines = {line.id: line for line in verdict.processes}
    view, seq = _anchor(waits, verdict)
    windows = {
        process: _window(waits, process, view, seq)
        for process in job.processes
        if process.recording.ops or process.recording.waits or (view and process in view.parts)
    }
    if not windows:
        return None
    for exact in (True, False):
        alike: dict[tuple[str, tuple[Cell | None, ...]], list[ProcessVerdict]] = defaultdict(list)
        for process, window in windows.items():
            line = lines[process.id]
            cells = [_cell(job, process, op, exact) if op else None for op in window]
            if verdict.wedged and not cells[BEFORE]:
                awaited = view is not None and process in view.parts
                cells[BEFORE] = Cell("never entered" if awaited else "no next op", "gap")
            alike[line.role, tuple(cells)].append(line)
        if len(alike) <= MOST_ROWS - 4:
            break
    rows = [Row(them, cells) for (_, cells), them in alike.items()]
    processes = {process.id for process in view.parts} if view else set()
    rows.sort(
        key=lambda row: (ROLES.index(row.lines[0].role), row.lines[0].id not in processes, -len(row.lines))
    )
    shown, left_out = rows[:MOST_ROWS], sum(len(row.lines) for row in rows[MOST_ROWS:])
    used = [index for index in range(BEFORE + AFTER + 1) if any(row.cells[index] for row in shown)]
    if not used:
        return None
    shown = [Row(row.lines, row.cells[used[0] : used[-1] + 1]) for row in shown]
    if view is None:
        return Timeline(
            "now", "Each rank's last ops, lined up at its open one.", BEFORE - used[0], shown, left_out
        )
    why = "first differ" if verdict.first_difference else "part"
    explanation = f"Lined up at op #{seq} on {view.title}, where the ranks {why}."
    if any(process not in view.parts for process in windows):
        explanation += " Other ranks are lined up at their open op."
    return Timeline("first difference", explanation, BEFORE - used[0], shown, left_out)


def _anchor(waits: Waits, verdict: Verdict) -> tuple[GroupView | None, int]:
    if difference := verdict.first_difference:
        return next((v for v in waits.job.groups if v.title == difference.group), None), difference.seq
    culprits = set(verdict.culprit_ids)
    awaited = Counter(blocked.peers for blocked in waits.blocked.values() if blocked.peers.seq)
    for peers, _ in awaited.most_common():
        if (view := peers.view) and (late := [process for process in peers.absent if process.id in culprits]):
            streams = (waits.streams.of.get(process, {}).get(Queue(view.name)) for process in late)
            reached = [stream.next for stream in streams if stream]
            reached += [view.entered(process) for process in late if process in view.parts]
            first = min(min(reached, default=peers.seq) + 1, peers.seq)
            # A dump of pending ops no longer has what the others have finished.
            shown = any(first in view.ops(process) for process in view.parts if process not in late)
            return view, first if shown else peers.seq
    return None, 0


def _window(waits: Waits, process: ProcessView, view: GroupView | None, seq: int) -> list[Op | None]:
    ops = [op for op in process.recording.ops if op.kind != "span"]
    blocked = waits.principal(process)
    stamp = process.stamped_waits.get(process.working_thread)
    anchor = view.ops(process).get(seq) if view and process in view.parts else None
    if anchor and view and view.native:
        ops = sorted(view.ops(process).values(), key=lambda op: op.seq)
    anchor = anchor or (
        (blocked.op if blocked.stream else blocked.call) if blocked else stamp.op if stamp else None
    )
    index = len(ops)
    if anchor:
        index = next((n for n in reversed(range(len(ops))) if _same(ops[n], anchor)), index)
        ops[index : index + 1] = [anchor]
    padded: list[Op | None] = [*[None] * BEFORE, *ops, *[None] * (AFTER + 1)]
    return padded[index : index + BEFORE + AFTER + 1]


def _same(one: Op, other: Op) -> bool:
    return (one.number, one.name, one.group, one.seq) == (other.number, other.name, other.group, other.seq)


def _cell(job: Job, process: ProcessView, op: Op, exact: bool) -> Cell:
    view = job.view(process, op.group)
    group = view.short_title if view else ""
    if not exact and group.startswith("group "):
        group = ""
    if op.kind in ("send", "recv"):
        peer = "any rank" if op.peer is None else f"rank {op.peer}" if exact else "a peer"
        place = f"{'to' if op.kind == 'send' else 'from'} {peer}"
    else:
        place = f"#{op.seq} {group}" if op.kind == "collective" else ""
    amount = f"{text.size(op.nbytes)} {op.dtype}".strip() or (f"{op.numel:,} elements" if op.numel else "")
    return Cell(op.name, op.state, place.strip(), "" if op.uneven else amount, short_site(op.site))
