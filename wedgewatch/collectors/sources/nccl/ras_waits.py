"""Turn RAS reports into waits. Counts differ in any running job, so only frozen ones say who waits."""

from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.base import Found
from wedgewatch.collectors.sources.nccl.ras_reports import Communicator, Report
from wedgewatch.collectors.sources.prefixes import Speaker
from wedgewatch.evidence.history import Op, Recording, Wait
from wedgewatch.evidence.process import Process, Status

_AT_LEAST_SECONDS = 2.0  # RAS doesn't say how long a wait has lasted


def add_waits(files: list[Found]) -> None:
    reports = sorted(
        ((report, found) for found in files for report in found.ras), key=lambda pair: pair[0].taken
    )
    if not reports:
        return
    report, found = reports[-1]
    earlier = [each for each, _ in reports[:-1] if not each.taken or each.taken != report.taken]
    job = _Job(report, found)
    for name, communicator in report.communicators.items():
        job.wait_for_missing(name, communicator)
        if any(len(tally) > 1 for tally in communicator.tallies.values()):
            before = earlier[-1].communicators.get(name) if earlier else None
            if before and before.tallies == communicator.tallies:
                job.wait_for_those_behind(name, communicator)
            elif earlier:
                found.note(name, f"RAS counts of communicator {name} differ between ranks, but they move.")
            else:
                found.complain("RAS counts differ, as they may in a healthy job: add a second, later report")
    for process_id, dead in report.silent.items():
        process = job.by_id[process_id]
        said = "takes it for dead, as it does one stopped for a minute" if dead else "got no answer from it"
        found.note(process_id, f"Of pid {process.pid} on {process.host}: NCCL's RAS {said}.")
        found.known_stalled = True
        if dead:
            process.status = Status("gone")


def _recording() -> Recording:
    return Recording("ras", seen_at=_AT_LEAST_SECONDS, timeless=True)


class _Job:
    def __init__(self, report: Report, found: Found) -> None:
        self.report, self.found = report, found
        self.by_id = {process.id: process for process in found.processes.values()}
        # Only a communicator of the whole job numbers its ranks globally.
        self.whole = [each for each in report.communicators.values() if 0 < each.size == report.size]
        for communicator in report.communicators.values():
            unnamed = [rank for rank in communicator.missing if rank not in communicator.processes]
            if len(unnamed) == len(report.silent) == 1:
                communicator.processes[unnamed[0]] = next(iter(report.silent))
        for communicator in self.whole:
            for rank, process_id in communicator.processes.items():
                if self.by_id[process_id].rank is None:
                    self.by_id[process_id].rank = rank

    def wait_for_missing(self, name: str, communicator: Communicator) -> None:
        if communicator.missing:
            absent = self._members(name, communicator, set(communicator.missing))
            self._wait(self._others(name, communicator, set(communicator.missing)), absent, "NCCL", name)

    def wait_for_those_behind(self, name: str, communicator: Communicator) -> None:
        for operation, tally in communicator.tallies.items():
            if len(tally) < 2:
                continue
            named, fewest = communicator.counts.get(operation, {}), min(tally)
            behind = {rank for rank, count in named.items() if count == fewest}
            ahead = named.keys() - behind
            if behind:
                late = self._members(name, communicator, behind)
                waiters = self._others(name, communicator, behind | set(communicator.missing))
            elif len(ahead) + tally[fewest] == sum(tally.values()):
                late = self._others(name, communicator, ahead)
                waiters = self._members(name, communicator, ahead)
            else:
                self.found.complain("RAS doesn't name the ranks that are behind: use `ncclras -f json`")
                continue
            self._wait(waiters, late, operation, name)
            self.found.note(
                f"{name} {operation}",
                f"In two RAS reports, {tally[fewest]} rank(s) of communicator {name} stay at {operation} "
                f"#{fewest}, while others have launched #{max(tally)}.",
            )

    def _members(self, name: str, communicator: Communicator, ranks: set[int]) -> list[Process]:
        whole = any(communicator is each for each in self.whole)
        return [
            self.by_id[communicator.processes[rank]]
            if rank in communicator.processes
            else self.found.process(Speaker(rank=rank) if whole else Speaker(name=f"rank {rank} of {name}"))
            for rank in sorted(ranks)
        ]

    def _others(self, name: str, communicator: Communicator, ranks: set[int]) -> list[Process]:
        rest = set(range(min(communicator.size, limits.PROCESSES))) - ranks
        if rest and (
            rest <= communicator.processes.keys() or any(communicator is each for each in self.whole)
        ):
            return self._members(name, communicator, rest)
        return [self.found.process(Speaker(name=f"the other ranks of {name}"))]

    def _wait(self, waiters: list[Process], on: list[Process], what: str, name: str) -> None:
        op = Op(what, "waiting", name, state="open", on=tuple(process.id for process in on))
        for process in on:
            process.recording = process.recording or _recording()
        for process in waiters:
            process.recording = process.recording or _recording()
            process.recording.waits.append(Wait(op, 0.0, thread=len(process.recording.waits), inferred=True))
        self.found.known_stalled = True
