"""Says when the store or a host is lost, and when it is back: once each, and only if it lasts."""

import time

from wedgewatch.evidence.hosts import Elsewhere
from wedgewatch.evidence.text import first_few
from wedgewatch.watchdog import background

LOSS_COUNTS_AFTER = 5.0  # at the end of many a job, the store goes a moment before the last ranks
MOST_NAMED = 8


class Bulletins:
    def __init__(self) -> None:
        self._lost_at: float | None = None
        self._said_lost = self._said_refused = False
        self._unreachable: set[str] = set()

    def report(self, job: str, elsewhere: Elsewhere, refused: dict[str, str]) -> None:
        if elsewhere.lost:
            self._lost_at = self._lost_at or time.monotonic()
            if not self._said_lost and time.monotonic() - self._lost_at >= LOSS_COUNTS_AFTER:
                self._said_lost = True
                background.tell(f"job {job} is watched from this host's view alone: {elsewhere.lost}.")
            return
        if self._said_lost:
            background.tell(f"job {job} is watched across its hosts again.")
        self._lost_at, self._said_lost = None, False
        unreachable = {host.host for host in elsewhere.unheard}
        if fresh := unreachable - self._unreachable:
            background.tell(f"in job {job}, {_hosts(fresh)} unreachable: no word has come through the store.")
        if back := self._unreachable - unreachable:
            background.tell(f"in job {job}, {_hosts(back)} no longer unreachable.")
        self._unreachable = unreachable
        if refused and not self._said_refused:
            background.tell(
                f"in job {job}, a summary in the store is ignored: {next(iter(refused.values()))}."
            )
        self._said_refused = bool(refused)


def _hosts(names: set[str]) -> str:
    listed = first_few(sorted(names), MOST_NAMED)
    return f"host {listed} is" if len(names) == 1 else f"hosts {listed} are"
