"""Both sides of a wedge in a few lines: what the culprit is doing, and who waits for whom."""

from wedgewatch.analyzers.phrases import at, listed
from wedgewatch.evidence.ranks import name_ranks
from wedgewatch.evidence.verdict import ProcessVerdict, Verdict

MOST_LINES = 4  # for each side
MOST_NAMES = 3


def headline(verdict: Verdict) -> str:
    return f"{verdict.verdict} ({verdict.cause}, {verdict.confidence}): {verdict.summary}"


def both_sides(verdict: Verdict) -> list[str]:
    by_id = {process.id: process for process in verdict.processes}
    lines = []
    for role in ("culprit", "waiter"):
        alike: dict[str, list[ProcessVerdict]] = {}
        for process in verdict.processes:
            # A wait that has only just begun is a bystander's to the verdict.
            if role == ("waiter" if process.role == "bystander" and process.waits_on else process.role):
                awaited = [by_id[whom] for whom in process.waits_on if whom in by_id]
                doing = " ".join(filter(None, (process.state, process.doing))) + at(process.site)
                alike.setdefault(doing + (f", for {_who(awaited)}" if awaited else ""), []).append(process)
        groups = list(alike.items())
        lines += [f"{role} {_who(them)}: {doing}" for doing, them in groups[:MOST_LINES]]
        if rest := [process for _, them in groups[MOST_LINES:] for process in them]:
            lines.append(f"{role} {_who(rest)}: see the specimen")
    return lines


def _who(processes: list[ProcessVerdict]) -> str:
    ranks = [process.rank for process in processes if process.rank is not None]
    names = [f"{process.name} ({process.id})" for process in processes if process.rank is None]
    if len(names) > MOST_NAMES:
        names[MOST_NAMES:] = [f"{len(names) - MOST_NAMES} more"]
    return listed([name_ranks(ranks), *names] if ranks else names)
