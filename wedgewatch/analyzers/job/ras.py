"""Lines NCCL's RAS up with the job: who is who, who is silent, and who has launched less than its peers.

Counts differ in any running job. So they say who waits only if they are the same in two reports, or if the
rings show that the job stands still. This changes copies, and never the evidence itself.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from wedgewatch.analyzers.job import coverage
from wedgewatch.evidence.history import Op, Recording, Wait
from wedgewatch.evidence.process import Evidence, Process, Status
from wedgewatch.evidence.ranks import name_ranks
from wedgewatch.evidence.ras import Communicator, RasReport

MOST_LINES = 6
_AT_LEAST_SECONDS = 2.0  # RAS doesn't say how long a wait has lasted
# Not a remote error, which is a peer's, nor a wrong argument, which is the program's.
_OWN_FAULTS = ("Unhandled CUDA error", "System error", "Internal error")


class Ras:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence  # with what the reports show
        self.behind: set[str] = set()  # the ids of the processes that have launched less than a peer
        self.faults: dict[str, str] = {}  # by id
        self.ruled_out: list[str] = []
        if not evidence.ras:
            return
        *earlier, self._report = evidence.ras
        self._shows = coverage.of_any(process.recording for process in evidence.processes)
        self._who = _Members(self._report, list(map(replace, evidence.processes)), self._shows.whole_host)
        self._lines: list[str] = []
        self._missing: list[str] = []
        self._with_waits: dict[str, Recording] = {}
        self._note_silent()
        before = {each.name: each.tallies for report in earlier[-1:] for each in report.communicators}
        for communicator in self._report.communicators:
            self._note_errors(communicator)
            self._wait_for_silent(communicator)
            if any(len(tally) > 1 for tally in communicator.tallies.values()):
                self._compare(communicator, before.get(communicator.name), bool(earlier))
        self._rule_out_a_skip(sum(process.rank is not None for process in evidence.processes))
        self.evidence = replace(
            evidence,
            processes=evidence.processes if self._shows.whole_host else self._who.processes,
            findings=[*self._lines[:MOST_LINES], *evidence.findings],
            missing=[*evidence.missing, *dict.fromkeys(self._missing)],
            known_stalled=evidence.known_stalled or (bool(self._with_waits) and not self._shows.timeline),
        )

    def _note_silent(self) -> None:
        for silent in self._report.silent:
            process = self._who.at(silent.host, silent.pid)
            rank = "" if process.rank is None else f" (rank {process.rank})"
            said = "takes it for dead, as it does one stopped for a minute"
            said = said if silent.dead else "got no answer from it"
            self._lines.append(f"Of pid {silent.pid} on {silent.host}{rank}: NCCL's RAS {said}.")
            self._recording_of(process)
            if silent.dead and (process.status is None or process.status.state == "unknown"):
                process.status = Status("gone")

    def _note_errors(self, communicator: Communicator) -> None:
        alike: dict[str, list[Process]] = defaultdict(list)
        for member in communicator.ranks.values():
            if member.error:
                alike[member.error] += self._who.members(communicator, [member.rank])
        for error, them in alike.items():
            self._lines.append(
                f'NCCL reports "{error}" for {_named(them)} on communicator {communicator.name}.'
            )
            self.faults |= {process.id: f"NCCL: {error}" for process in them if error in _OWN_FAULTS}

    def _wait_for_silent(self, communicator: Communicator) -> None:
        if silent := {member.rank for member in communicator.ranks.values() if member.silent}:
            absent = self._who.members(communicator, silent)
            self._wait(self._who.others(communicator, silent), absent, "NCCL", communicator)

    def _compare(self, communicator: Communicator, before: object, has_earlier: bool) -> None:
        if before == communicator.tallies or (self._shows.timeline and not has_earlier):
            for operation, tally in communicator.tallies.items():
                if len(tally) > 1:
                    self._find_behind(communicator, operation, "two RAS reports" if before else "NCCL's RAS")
        elif has_earlier:
            self._lines.append(
                f"RAS counts of communicator {communicator.name} differ between ranks, but they move."
            )
        else:
            self._missing.append(
                "a second, later RAS report: its counts differ, as they may in a healthy job"
            )

    def _find_behind(self, communicator: Communicator, operation: str, source: str) -> None:
        tally, members = communicator.tallies[operation], communicator.ranks.values()
        named = {m.rank: m.launched[operation] for m in members if operation in m.launched}
        fewest = min(tally)
        behind = {rank for rank, count in named.items() if count == fewest}
        ahead = named.keys() - behind
        if behind:
            late = self._who.members(communicator, behind)
            waiters = self._who.others(communicator, behind | {m.rank for m in members if m.silent})
        elif len(ahead) + tally[fewest] == sum(tally.values()):
            late, waiters = self._who.others(communicator, ahead), self._who.members(communicator, ahead)
        else:
            self._missing.append(
                "the ranks that are behind, which RAS's text leaves out: use `ncclras -f json`"
            )
            return
        self.behind.update(process.id for process in late)
        self._wait(waiters, late, operation, communicator)
        self._lines.append(
            f"In {source}, the last {operation} that {_named(late)} launched on communicator"
            f" {communicator.name} is #{fewest:,}, while others have launched #{max(tally):,}."
        )

    def _rule_out_a_skip(self, ranks: int) -> None:
        """A report of fewer processes than the job has ranks may be of another replica."""
        every = self._report.communicators
        counted = all(each.tallies and len(each.ranks) == each.size for each in every)
        level = all(list(tally.values()) == [each.size] for each in every for tally in each.tallies.values())
        if every and counted and level and self._report.size >= ranks:
            self.ruled_out.append(
                "A skipped NCCL collective outside a graph: by RAS's count, all ranks have launched the same."
            )

    def _recording_of(self, process: Process) -> Recording | None:
        """None for a process with a record of its own, which tells more."""
        if process.recording is None:
            process.recording = Recording("ras", seen_at=_AT_LEAST_SECONDS, timeless=True)
            self._with_waits[process.id] = process.recording
        return self._with_waits.get(process.id)

    def _wait(self, waiters: list[Process], on: list[Process], what: str, communicator: Communicator) -> None:
        op = Op(what, "waiting", communicator.name, state="open", on=tuple(process.id for process in on))
        for process in on:
            self._recording_of(process)
        for recording in filter(None, map(self._recording_of, waiters)):
            recording.waits.append(Wait(op, 0.0, thread=len(recording.waits), inferred=True))


class _Members:
    """Finds the job's process for a communicator's rank. It adds one where the evidence has none."""

    def __init__(self, report: RasReport, processes: list[Process], sizes_known: bool) -> None:
        self.processes, self._report = processes, report
        self._ranks = report.global_ranks()
        # RAS knows only the processes that share communicators, which may be one replica of the job.
        self._numbers_fit = not sizes_known or {p.world_size for p in processes} - {None} == {report.size}
        self._by_key: dict[object, list[Process]] = defaultdict(list)
        for process in processes:
            for key in ((process.host, process.pid), process.pid, f"rank{process.rank}", process.id):
                self._by_key[key] += [process] * (process not in self._by_key[key][-1:])
        named = {(m.host, m.pid) for each in report.communicators for m in each.ranks.values()}
        self._hosts_with = Counter(pid for _, pid in named)

    def _only(self, key: object) -> Process | None:
        found = self._by_key.get(key, [])
        return found[0] if len(found) == 1 else None

    def _add(self, key: object, process: Process) -> Process:
        self.processes.append(process)
        self._by_key[key] = [process]
        return process

    def at(self, host: str, pid: int | None) -> Process:
        """RAS gives a host's address and not its name, and containers hand out the same pids."""
        rank = self._ranks.get((host, pid)) if self._numbers_fit else None
        return (
            self._only((host, pid))
            or (self._only(pid) if self._hosts_with[pid] <= 1 else None)
            or (None if rank is None else self._only(f"rank{rank}"))
            or self._add((host, pid), Process(f"{host}:{pid}", rank, pid=pid, host=host))
        )

    def members(self, communicator: Communicator, ranks: Iterable[int]) -> list[Process]:
        found = []
        for rank in sorted(ranks):
            if (member := communicator.ranks.get(rank)) and member.pid:
                found.append(self.at(member.host, member.pid))
            elif self._report.is_whole(communicator) and self._numbers_fit:
                found.append(self._called(f"rank{rank}", rank))
            else:
                found.append(self._called(f"rank {rank} of {communicator.name}"))
        return found

    def others(self, communicator: Communicator, ranks: set[int]) -> list[Process]:
        rest = set(range(communicator.size)) - ranks
        if rest and (rest <= communicator.ranks.keys() or self._report.is_whole(communicator)):
            return self.members(communicator, rest)
        return [self._called(f"the other ranks of {communicator.name}")]

    def _called(self, name: str, rank: int | None = None) -> Process:
        known = self._by_key.get(name)
        return known[0] if known else self._add(name, Process(name, rank, name=name))


def _named(processes: list[Process]) -> str:
    ranks = [process.rank for process in processes if process.rank is not None]
    others = [f"pid {p.pid} on {p.host}" if p.pid else p.name for p in processes if p.rank is None]
    more = [f"{len(others) - 2} more"] * (len(others) > 2)
    return ", ".join([*([name_ranks(ranks)] if ranks else []), *others[:2], *more])
