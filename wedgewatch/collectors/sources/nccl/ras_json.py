"""Saved output of NCCL's RAS, from `ncclras -f json`."""

import re

import msgspec

from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.base import Found, JsonSource
from wedgewatch.collectors.sources.nccl.ras_reports import Communicator, Report
from wedgewatch.collectors.sources.prefixes import Speaker

# NCCL 2.28.9 leaves out a comma in each entry of missing_ranks.
_MISSING_COMMA = re.compile(r'(?<=[\d"e])\n(?=")')


class _Status(msgspec.Struct):
    unresponsive: bool = False
    considered_dead: bool = False


class _Rank(msgspec.Struct):
    rank: int
    host: str = ""
    pid: int | None = None
    status: _Status = msgspec.field(default_factory=_Status)
    collective_counts: dict[str, int] = {}


class _Communicator(msgspec.Struct):
    hash: str
    size: int = 0
    ranks: list[_Rank] = []
    missing_ranks: list[_Rank] = []


class _Report(msgspec.Struct):
    communicators: list[_Communicator]
    timestamp: str = ""


def _read_json(document: str, speaker: Speaker, found: Found) -> None:
    saved = msgspec.json.decode(_MISSING_COMMA.sub(",\n", document), type=_Report)
    report = Report(taken=saved.timestamp)
    for each in saved.communicators:
        communicator = Communicator(min(each.size, limits.PROCESSES))
        report.communicators[each.hash.removeprefix("0x").zfill(16)] = communicator
        for rank in each.ranks + each.missing_ranks:
            communicator.processes[rank.rank] = found.process(Speaker(pid=rank.pid, host=rank.host)).id
            if rank.status.unresponsive or rank.status.considered_dead:
                communicator.missing.append(rank.rank)
                report.silent[communicator.processes[rank.rank]] = rank.status.considered_dead
            for operation, count in rank.collective_counts.items():
                communicator.counts.setdefault(operation, {})[rank.rank] = count
                tally = communicator.tallies.setdefault(operation, {})
                tally[count] = tally.get(count, 0) + 1
    report.size = len({id_ for each in report.communicators.values() for id_ in each.processes.values()})
    found.add_ras(report)


RAS_JSON = JsonSource("NCCL RAS", "communicators", _read_json)
