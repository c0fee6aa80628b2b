"""How the report names processes, ops, places and amounts."""

import re
from collections.abc import Collection, Container, Iterable, Sequence

from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.waits.blocked import Blocked
from wedgewatch.evidence.history import Op
from wedgewatch.evidence.ranks import name_ranks
from wedgewatch.evidence.sites import Site

_PACKAGES = re.compile(r".*/(?:site|dist)-packages/")
_MOST_NAMES = 4


def short_site(site: str) -> str:
    """A site's own line, with a path within its package, or else the file's name."""
    line = Site.of(site).line
    within, found = _PACKAGES.subn("", line)
    return within if found else line.rpartition("/")[2]


def library_call(site: str) -> str:
    """Such as "fit() at lightning/pytorch/strategies/ddp.py:303". Empty if the site has called no library."""
    _, call, library_line = Site.of(site)
    return " at ".join(filter(None, (call and f"{call}()", short_site(library_line))))


def at(site: str | None) -> str:
    call = site and library_call(site)
    return f" at {short_site(site)}" + (f" (in {call})" if call else "") if site else ""


def who(processes: Iterable[ProcessView]) -> str:
    distinct = list(dict.fromkeys(processes))
    ranks = [process.rank for process in distinct if process.rank is not None]
    if len(distinct) == 1 and ranks and distinct[0].info.position:
        position = " ".join(f"{axis.upper()}{index}" for axis, index in distinct[0].info.position.items())
        return f"rank {ranks[0]} ({position})"
    names = [_unranked(process) for process in distinct if process.rank is None]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES} more"]
    return listed([name_ranks(ranks), *names] if ranks else names) or "nobody"


def _unranked(process: ProcessView) -> str:
    name, pid = process.info.name, process.info.pid
    return (
        f"process {name} (pid {pid})"
        if name and pid and name != str(pid)
        else f"process {name or process.id}"
    )


def listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def verb(processes: Iterable[ProcessView], singular: str, plural: str) -> str:
    return singular if len(set(processes)) == 1 else plural


def who_is(processes: Collection[ProcessView]) -> str:
    """Such as "rank 1 is" or "ranks 0-2 are"."""
    return f"{who(processes)} {verb(processes, 'is', 'are')}"


def who_has(processes: Collection[ProcessView]) -> str:
    return f"{who(processes)} {verb(processes, 'has', 'have')}"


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
    known = [blocked.lasted for blocked in waits if blocked.seen.lasted is not None]
    return duration(min(known)) if known else "some time"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def op_name(job: Job, process: ProcessView, op: Op, brief: bool = False) -> str:
    """Such as "all_reduce #12 on group tp (ranks 0-1)" or "recv from rank 2"."""
    view = job.view(process, op.group)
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


def wait_name(job: Job, blocked: Blocked, brief: bool = False, with_sites: bool = False) -> str:
    """Such as "all_reduce #4 on world", or "item() at a.py:9, behind all_reduce #4 on world at a.py:7"."""
    op, call = blocked.op, blocked.call
    awaited, site = op_name(job, blocked.process, op, brief), at(blocked.site) if with_sites else ""
    if (op.kind, op.group, op.name) == (call.kind, call.group, call.name) and (
        op.seq == call.seq or not blocked.stream
    ):
        return awaited + site
    elsewhere = Site.of(op.site).line != Site.of(blocked.site).line
    return f"{call.name}{site}, behind {awaited}{at(op.site) if elsewhere else ''}"


def fold_waits(job: Job, waits: Iterable[Blocked], most: int = 3, first: Container[ProcessView] = ()) -> str:
    """Such as "rank 0 is in send to rank 1 at a.py:3; ranks 1-2 are in barrier #4 on ... at a.py:9"."""
    ordered = sorted(
        waits, key=lambda b: (b.process not in first, b.process.rank is None, b.process.rank or 0)
    )
    alike = grouped((wait_name(job, blocked, with_sites=True), blocked) for blocked in ordered)
    places = list(alike) if len(alike) <= most else _most_telling_first(alike, first)
    parts = [f"{who_is([b.process for b in alike[place]])} in {place}" for place in places[:most]]
    if rest := [blocked.process for place in places[most:] for blocked in alike[place]]:
        parts.append(f"{who(rest)} {verb(rest, 'waits', 'wait')} too")
    return "; ".join(parts)


def _most_telling_first(alike: dict[str, list[Blocked]], first: Container[ProcessView]) -> list[str]:
    """One wait for each call and line before a second for any, and the rarest call before the usual."""
    calls = grouped(((them[0].call.name, them[0].site), place) for place, them in alike.items())
    order: dict[str, tuple[bool, int, int]] = {}
    for places in calls.values():
        size = sum(len(alike[place]) for place in places)
        order |= {place: (alike[place][0].process not in first, n, size) for n, place in enumerate(places)}
    return sorted(alike, key=order.__getitem__)
