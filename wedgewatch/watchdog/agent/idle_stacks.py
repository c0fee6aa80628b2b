"""Learns where each process waits for new work, in a program that doesn't stamp that wait.

A culprit that stays at its line holds its alarm up. At its idle line it would do so for ever, since a load
balancer sends no work to a server with an alarm.
"""

from collections import Counter

from wedgewatch import debug
from wedgewatch.watchdog.judge import Look

MOST_STACKS = 16  # of each process


class IdleStacks:
    """The idle stack is the one that has most often been seen while no work was pending, and before more."""

    def __init__(self) -> None:
        self._counts: dict[str, Counter[int]] = {}  # by process id
        self._latest: dict[str, tuple[int, float]] = {}  # with its time; no work has followed it yet

    def learn(self, look: Look, is_well: bool) -> None:
        present = {process.id for process in look.evidence.processes}
        self._counts = {name: counts for name, counts in self._counts.items() if name in present}
        for name, (stack, at) in list(self._latest.items()):
            if name not in present:
                del self._latest[name]
            elif look.progress_age_of(name) < look.at - at:
                counts = self._counts.setdefault(name, Counter())
                counts[stack] += 1
                self._counts[name] = Counter(dict(counts.most_common(MOST_STACKS)))
                del self._latest[name]
        # After work that nobody served, a process may just as well be stuck.
        if is_well and look.has_served_all:
            for name, stack in look.stacks_without_work.items():
                debug.log("process %s waits for work at the stack %x", name, stack)
                self._latest[name] = (stack, look.at)

    def resting(self, look: Look) -> set[str]:
        """The ids of the processes that are at their idle stacks now."""
        idle = {name: counts.most_common(1)[0][0] for name, counts in self._counts.items()}
        return {name for name, _ in look.stacks_without_work.items() & idle.items()}
