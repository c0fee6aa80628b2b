"""How the report names processes, ops, places and amounts."""

import re
from collections.abc import Container, Iterable, Sequence

from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import Member
from wedgewatch.analyzers.strands import Blocked
from wedgewatch.evidence.history import Op
from wedgewatch.evidence.ranks import name_ranks

_PACKAGES = re.compile(r".*/(?:site|dist)-packages/")
_MOST_NAMES = 4


def short_site(site: str) -> str:
    """A path within its package, or else the file's name."""
    within, found = _PACKAGES.subn("", site)
    return within if found else site.rpartition("/")[2]


def at(site: str | None) -> str:
    return f" at {short_site(site)}" if site else ""


def who(members: Iterable[Member]) -> str:
    distinct = list(dict.fromkeys(members))
    ranks = [member.rank for member in distinct if member.rank is not None]
    if len(distinct) == 1 and ranks and distinct[0].process.position:
        position = " ".join(f"{axis.upper()}{index}" for axis, index in distinct[0].process.position.items())
        return f"rank {ranks[0]} ({position})"
    names = [_unranked(member) for member in distinct if member.rank is None]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES} more"]
    return listed([name_ranks(ranks), *names] if ranks else names) or "nobody"


def _unranked(member: Member) -> str:
    process = member.process
    return (
        f"process {process.name} (pid {process.pid})"
        if process.name and process.pid
        else f"process {process.name or process.id}"
    )


def listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def verb(members: Iterable[Member], singular: str, plural: str) -> str:
    return singular if len(set(members)) == 1 else plural


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def duration(seconds: float) -> str:
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} µs"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 600:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min"


def how_long(*waits: Blocked) -> str:
    """How long the youngest of them has lasted."""
    known = [blocked.lasted for blocked in waits if not blocked.member.recording.timeless]
    return duration(min(known)) if known else "some time"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def op_name(job: Job, member: Member, op: Op, brief: bool = False) -> str:
    """Such as "all_reduce #12 on group tp (ranks 0-1)" or "recv from rank 2"."""
    view = job.view(member, op.group)
    title = "" if view is None else view.short_title if brief else view.title
    if op.kind in ("send", "recv"):
        peer = "any rank" if op.peer is None else f"rank {op.peer}"
        details = [f"tag {op.tag}"] if op.tag else []
        details += [title] if title and view and not view.is_world else []
        text = f"{op.name} {'to' if op.kind == 'send' else 'from'} {peer}"
        return f"{text} on {', '.join(reversed(details))}" if details else text
    if op.kind == "collective":
        return f"{op.name} #{op.seq}" + (f" on {title}" if title else "")
    if op.name == "new_group" and view:
        return f"new_group of {name_ranks(view.ranks)}"
    return op.name or "a wait"


def wait_name(job: Job, blocked: Blocked, brief: bool = False) -> str:
    awaited = op_name(job, blocked.member, blocked.op, brief)
    return awaited if blocked.op.kind == blocked.wait.op.kind else f"{blocked.wait.op.name}, behind {awaited}"


def fold_waits(job: Job, waits: Iterable[Blocked], most: int = 3, first: Container[Member] = ()) -> str:
    """Such as "rank 0 is in send to rank 1 at a.py:3; ranks 1-2 are in barrier #4 on ... at a.py:9"."""
    alike: dict[str, list[Member]] = {}
    for blocked in sorted(
        waits, key=lambda b: (b.member not in first, b.member.rank is None, b.member.rank or 0)
    ):
        alike.setdefault(wait_name(job, blocked) + at(blocked.wait.site), []).append(blocked.member)
    parts = [
        f"{who(them)} {verb(them, 'is', 'are')} in {place}" for place, them in list(alike.items())[:most]
    ]
    if rest := [member for them in list(alike.values())[most:] for member in them]:
        parts.append(f"{who(rest)} {verb(rest, 'waits', 'wait')} too")
    return "; ".join(parts)
