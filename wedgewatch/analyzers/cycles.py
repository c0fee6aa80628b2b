"""Deadlocks in which waits form a cycle."""

from wedgewatch.analyzers import alignment
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.graph import WaitGraph
from wedgewatch.analyzers.member import Member
from wedgewatch.analyzers.phrases import fold_waits, how_long, sentence, verb, who
from wedgewatch.analyzers.strands import Blocked, Strand, Strands


def find(strands: Strands, stalled: bool) -> Finding | None:
    proven = _cycles(strands.graph("proof"))
    cores = _cycles(strands.graph("sure")) if stalled else []
    on_core = {strand for cycle in (*proven, *cores) for strand in cycle}
    if not on_core:
        return None
    # The stricter graphs show that it is a deadlock, and the full one shows who is part of it.
    cycles = (
        [cycle for cycle in _cycles(strands.graph("all")) if on_core.intersection(cycle)] or proven or cores
    )
    rings = [[strands.blocked[strand] for strand in cycle] for cycle in cycles]
    waits = [blocked for ring in rings for blocked in ring]
    members = list(dict.fromkeys(blocked.member for blocked in waits))
    culprits = list(dict.fromkeys(member for ring in rings for member in _culprits(ring)))
    lasted = how_long(*waits)
    if len(members) == 1:
        lead = f"{who(members)} has waited {lasted} for itself"
    elif len(culprits) < len(members):
        lead = (
            f"{who(culprits)} {verb(culprits, 'differs', 'differ')} from the others,"
            f" in a cycle of waits {lasted} old"
        )
    else:
        lead = f"{who(members)} have waited {lasted} for each other"
    unseen = any(peer.placeholder for need in {blocked.need for blocked in waits} for peer in need.absent)
    finding = Finding(
        "deadlock",
        "cycle",
        "weak" if unseen else "proven" if proven else "likely",
        sentence(f"{lead}: {fold_waits(strands.job, waits, first=set(culprits))}"),
        culprits,
        "state" if proven else "progress_clock",
        sites={blocked.member: blocked.wait.site for blocked in waits},
    )
    if len(rings) > 1:
        finding.evidence.append(f"There are {len(rings)} separate cycles.")
    if proven:
        finding.evidence.append("No op that a peer has posted or finished matches these waits.")
    else:
        finding.evidence.append(f"The cycle is not proven: {_doubt(waits)}.")
    return finding


def _cycles(graph: WaitGraph) -> list[list[Strand]]:
    return [[node for node in cycle if isinstance(node, Strand)] for cycle in graph.cycles()]


def _culprits(ring: list[Blocked]) -> list[Member]:
    sides: dict[object, list[Member]] = {}
    for blocked in ring:
        sides.setdefault(_seat(blocked), []).append(blocked.member)
    return alignment.odd_ones_out(list(sides.values())) or [blocked.member for blocked in ring]


def _seat(blocked: Blocked) -> object:
    """The same for the ranks that sit in one collective."""
    op, view = blocked.op, blocked.need.view
    if op.kind != "collective" or view is None:
        return blocked.need if op.kind == "setup" else blocked.strand
    # Some ranks get through a broadcast before all have entered it, and stop in the group's next op.
    # They are held up by the same absence as those still inside, so they count as inside too.
    seq = min(op.seq, view.reached_by_all + 1)
    return view, seq, alignment.signature(view.ops(blocked.member).get(seq, op))


def _doubt(waits: list[Blocked]) -> str:
    if any(blocked.wait.timeout for blocked in waits):
        return "a wait on it has a timeout of its own"
    if not all(blocked.certain for blocked in waits):
        return "a wait on it is known only from stacks or from torch's own counts"
    return "another live thread could use one of its channels"
