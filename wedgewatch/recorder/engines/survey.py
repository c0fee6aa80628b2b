"""Goes through a scheduler's requests now and then, on its own thread, to find those that get nothing."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from wedgewatch.recorder import state

SURVEYS = 8  # in each `stall_after`
LONGEST_NAME = 100


class Elsewhere(NamedTuple):
    """What a request waits for from another server."""

    what: str
    timeout: float
    host: object = None
    port: object = None


class Entry(NamedTuple):
    key: object  # it stays in this process
    request: Any
    mark: tuple[int, ...]  # grows when the request gets anything
    preemptions: int = 0
    running: bool = False
    elsewhere: Elsewhere | None = None


@dataclass
class _Followed:
    arrived: float
    mark: tuple[int, ...]
    since: float  # it has got nothing, and has waited for the same thing
    awaits: str = ""
    overtaken_at: float | None = None
    running: bool = False
    seen_at: float = 0.0


class Survey:
    def __init__(self) -> None:
        self.due_at = 0.0
        self.waits_elsewhere = False  # some request did at the last survey
        self._followed: dict[object, _Followed] = {}
        self._taken_at = self._served_at = 0.0
        # Arrivals, among the requests that were served or admitted since the last survey.
        self._latest_served, self._earliest_admitted = 0.0, math.inf
        self._told = False

    @property
    def is_empty(self) -> bool:
        return not (self._followed or self._told)

    def served(self, keys: Iterable[object]) -> None:
        """These have just been admitted or prefilled. A short request may come and go between two surveys."""
        now = time.monotonic()
        for key in keys:
            self._serve(self._followed.get(key) or _Followed(now, (), now), now)

    def clear(self) -> None:
        """The scheduler has no request, or rests by design."""
        self._followed, self.waits_elsewhere = {}, False
        self._tell("", None)

    def take(
        self,
        replica: str,
        requests: Iterable[Entry],
        cache: Callable[[], Mapping[str, object]],
        reason: Callable[[Any], str],
    ) -> None:
        """`requests` has the head of the queue before the others that wait."""
        now, limit = time.monotonic(), state.settings.stall_after if state.settings else 0.0
        if now - self._taken_at > limit:  # the scheduler stood still, which starves nobody in particular
            self._followed = {}
        self._taken_at, self.due_at = now, now + limit / SURVEYS
        entries = list(requests)
        # A request may be in no list for a moment, and must not come back as a later one.
        lately = {key: each for key, each in self._followed.items() if now - each.seen_at < limit / 2}
        self._followed = lately | {entry.key: self._follow(entry, now) for entry in entries}
        here = [entry for entry in entries if not entry.elsewhere]
        self.waits_elsewhere = len(here) < len(entries)
        starved = self._starved(here, now, limit, reason)
        remote = self._remote([entry for entry in entries if entry.elsewhere], now, limit)
        oldest = min((self._followed[entry.key].since for entry in here), default=now)
        if not (starved or remote or now - max(oldest, self._served_at) >= limit / SURVEYS):
            return self._tell(replica, None)
        waiting = [entry for entry in here if not entry.running]
        report = {
            "at": now,
            "running": len(here) - len(waiting),
            "waiting": len(waiting),
            "preemptions": sum(entry.preemptions for entry in entries),
            "reason": reason(waiting[0].request) if waiting else "",
            "starved": starved,
            "remote": remote,
        }
        self._tell(replica, report | dict(cache()))

    def _follow(self, entry: Entry, now: float) -> _Followed:
        awaits = entry.elsewhere.what if entry.elsewhere else ""
        followed = self._followed.get(entry.key) or _Followed(now, entry.mark, now, awaits)
        if entry.mark > followed.mark and not awaits:
            self._serve(followed, now)
        if awaits != followed.awaits:
            followed.since, followed.awaits, followed.overtaken_at = now, awaits, None
        followed.mark, followed.running, followed.seen_at = max(entry.mark, followed.mark), entry.running, now
        return followed

    def _serve(self, followed: _Followed, now: float) -> None:
        self._served_at, self._latest_served = now, max(self._latest_served, followed.arrived)
        if not followed.running:
            self._earliest_admitted = min(self._earliest_admitted, followed.arrived)
        followed.since, followed.running, followed.overtaken_at = now, True, None

    def _starved(
        self, entries: list[Entry], now: float, limit: float, reason: Callable[[Any], str]
    ) -> dict[str, object] | None:
        """A request is not starved while the queue ahead of it advances, though others may jump it."""
        starved = []
        for entry in entries:
            followed = self._followed[entry.key]
            if followed.arrived >= self._earliest_admitted or followed.since == now:
                followed.overtaken_at = None
            elif followed.overtaken_at is None and followed.arrived < self._latest_served:
                followed.overtaken_at = now
            if followed.overtaken_at is not None and now - followed.overtaken_at >= limit:
                starved.append((followed.since, entry))
        self._latest_served, self._earliest_admitted = 0.0, math.inf
        if not starved:
            return None
        since, oldest = min(starved, key=lambda each: each[0])
        return {"count": len(starved), "since": since, "reason": reason(oldest.request)}

    def _remote(self, entries: list[Entry], now: float, limit: float) -> dict[str, object] | None:
        waits = [(self._followed[entry.key].since, entry.elsewhere) for entry in entries if entry.elsewhere]
        lasting = [(since, awaited) for since, awaited in waits if now - since >= limit / SURVEYS]
        if not lasting:
            return None
        since, (what, timeout, host, port) = min(lasting, key=lambda each: each[0] + each[1].timeout)
        report = {"count": len(waits), "since": since, "what": what, "timeout": float(timeout)}
        # A client can put anything into these two.
        report["host"] = host if isinstance(host, str) and _is_host(host) else ""
        report["port"] = port if type(port) is int and 0 < port < 1 << 16 else None
        return report

    def _tell(self, replica: str, report: Mapping[str, object] | None) -> None:
        if report or self._told:
            self._told = report is not None
            state.publish(queues={replica: report} if report else {})


def _is_host(text: str) -> bool:
    return len(text) <= LONGEST_NAME and text.isascii() and all(c.isalnum() or c in ".-:[]_" for c in text)
