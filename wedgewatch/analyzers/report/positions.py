"""Says where a GPU stands, by its device marks."""

from typing import NamedTuple

from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe import marks
from wedgewatch.analyzers.report.phrases import at, op_name, sentence, verb, who
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence.history import Op


class Place(NamedTuple):
    """Such as "after all_reduce #4 on world at a.py:7 and before send to rank 2", with the send's `site`."""

    words: str
    site: str

    def __str__(self) -> str:
        return self.words + at(self.site)


def place_of(waits: Waits, process: ProcessView) -> Place:
    """Empty for a process that has no marks."""
    short = waits.gpu_peers.short.get(process)
    last, replay, following = marks.position(process, short.op if short else None)
    if replay and last and last.replayed:
        steps = [("inside", replay), ("after", last), ("before", following)]
    else:
        steps = [("after", last), ("inside", replay), ("before", following)]
    named = [(word, _name(waits, process, op), op.site) for word, op in steps if op]
    if named and not following and (awaited := _awaited_op(waits, process)):
        name, site, is_shared = awaited
        # The place's site is the last one, and the other side of a transfer is at another line.
        named.insert(len(named) if is_shared else 0, ("before", name, site))
    if not named:
        return Place("", "")
    *earlier, (word, name, site) = named
    lead = ", ".join(f"{word} {name}{at(site)}" for word, name, site in earlier)
    return Place(f"{lead}{' and ' * bool(lead)}{word} {name}", site)


def _name(waits: Waits, process: ProcessView, op: Op) -> str:
    return op_name(waits.job, process, op, brief=True)


def _awaited_op(waits: Waits, process: ProcessView) -> tuple[str, str, bool] | None:
    """An op that its host has yet to enqueue, as a peer has it: its name, its line, and if all call it so."""
    first = next((blocked for blocked in waits.waiting_for([process]) if blocked.stream), None)
    if first is None:
        return None
    name = _name(waits, first.process, first.op)
    is_shared = first.op.kind == "collective"
    whose = "" if is_shared else f"its side of {who([first.process])}'s "
    return whose + name, first.op.site, is_shared


def lines(waits: Waits, processes: list[ProcessView]) -> list[str]:
    """A sentence for each place at which the GPUs of some of these stand."""
    alike = grouped((str(place_of(waits, p)), p) for p in processes if marks.has_marks(p))
    return [
        sentence(f"device marks show the {verb(them, 'GPU', 'GPUs')} of {who(them)} {place}")
        for place, them in alike.items()
        if place
    ]
