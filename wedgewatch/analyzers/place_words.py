"""Fold processes by where they are, and say it."""

from wedgewatch.analyzers.frames import Activity
from wedgewatch.analyzers.places import Place
from wedgewatch.evidence.process import Process
from wedgewatch.evidence.ranks import name_ranks


def state_of(group: list[Place], what: str = "") -> str:
    return f"{name_places(group)} {'is' if len(group) == 1 else 'are'} {what or describe(group[0])}"


def fold(places: list[Place]) -> list[list[Place]]:
    """Groups of processes at one place, the largest first."""
    groups: dict[object, list[Place]] = {}
    for place in places:
        groups.setdefault((place.stopped, place.state == "gone", describe(place)), []).append(place)
    return sorted(groups.values(), key=len, reverse=True)


def describe(place: Place) -> str:
    """Such as "in all_reduce at train.py:40"."""
    doing, frame = doing_of(place), place.frame
    return f"{doing} at {'/'.join(frame.site.split('/')[-2:])}" if frame else doing


def doing_of(place: Place) -> str:
    doings: dict[Activity | None, str] = {
        "communication": f"in {place.call or 'communication'}",
        "sync": "waiting for the GPU",
        "launch": "in a kernel launch",
        "idle_loop": "waiting for new work",
        "lock": "waiting on a lock",
        "queue": "waiting on a queue",
        "sleep": "asleep",
        "disk": "reading or writing files",
        "compiling": "compiling",
        "compute": "asleep or blocked" if place.stack and place.stack.active is False else "computing",
        None: "without a stack",
    }
    doing = doings[place.doing]
    if place.doing == "queue" and place.stack and any("dataloader" in f.file for f in place.stack.frames):
        doing = "waiting on the data loader"
    if place.doing == "compute" and place.stack and place.stack.active is None:
        doing = "outside communication"
    if place.stopped and place.doing:
        doing = f"stopped {doing}" if place.waits else "stopped"
    return doing


def name_places(places: list[Place]) -> str:
    ranks = [place.process.rank for place in places if place.process.rank is not None]
    others = [_name(place.process) for place in places if place.process.rank is None]
    if len(places) == 1 and ranks and "::" in places[0].process.name:
        return f"{name_ranks(ranks)} ({places[0].process.name})"
    names = [name_ranks(ranks)] * bool(ranks) + others[:3]
    return ", ".join(names) + (f" and {len(others) - 3} more" if len(others) > 3 else "")


def _name(process: Process) -> str:
    if process.pid is None:
        return f"process {process.name or process.id}"
    return f"pid {process.pid}" + (f" ({process.name})" if "::" in process.name else "")
