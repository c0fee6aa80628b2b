"""Saved output of NCCL's RAS (`ncclras`), as text."""

import re

from wedgewatch.collectors.sources.base import Found, LineSource
from wedgewatch.collectors.sources.nccl.ras_reports import Communicator, Report
from wedgewatch.collectors.sources.prefixes import Line, Speaker

_COMMUNICATOR = re.compile(r"#(\d{1,6})-\d+ \(([0-9a-f]{1,16})\) (MISMATCH|INCOMPLETE|ERROR)")
_SUMMARY_ROW = re.compile(r"(\d{1,6}) +\d+ +\d+ +[\d-]+ +(\d{1,6}) +\d+ +[A-Z,]+ +[A-Z,]+$")
_TOTALS = re.compile(r"(?:\d+ +){2}(?:\d+ +\d+ +)?(\d{1,6})$")
_OPERATION = re.compile(r"Communicator ranks have different (?:(\w+) operation counts|status)")
_LAUNCHED = re.compile(r"ha(?:s|ve) (?:launched up to operation (\d{1,18})|not launched any)")
_HOW_MANY = re.compile(r"(\d{1,6}) ranks ")
_MEMBER = re.compile(r"Rank (\d{1,6}) .{0,200}?managed by process (\d{1,9}) on node (\S+)")
_PROCESS = re.compile(r"Process (\d{1,9}) on node (\S+) managing GPU")
_MISSING_RANKS = re.compile(r"The missing ranks?: ([\d, ]+)")


class RasText(LineSource):
    cues = ("Job summary", "Communicators...", ") MISMATCH", ") INCOMPLETE", "managing GPU")

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.report: Report | None = None
        self.sizes: dict[str, int] = {}
        self.communicator: Communicator | None = None
        self.section = ""
        self.operation = ""
        self.count: int | None = None

    def read(self, line: Line) -> bool:
        text = line.text[:500]
        if text == "Job summary" or (text.startswith("Communicators...") and self.section != "summary"):
            self._start("summary" if text == "Job summary" else "table")
        elif text.startswith("Communicators..."):
            self.section = "table"
        elif text.startswith("#") and (heading := _COMMUNICATOR.match(text)):
            communicators = (self.report or self._start("")).communicators
            size = self.sizes.get(heading[1], 0)
            self.communicator = communicators.setdefault(heading[2].zfill(16), Communicator(size))
            self.section, self.operation, self.count = heading[3], "", None
        elif text in ("DEAD", "INCOMPLETE"):
            self.section, self.communicator = text, None
            return False
        elif "managing GPU" in text and (process := _PROCESS.search(text)):
            dead = self.section == "DEAD" or "PEER_DEAD" in text
            if dead or self.section == "INCOMPLETE":
                silent = self._id_of(process[1], process[2])
                (self.report or self._start(self.section)).silent[silent] = dead
        elif self.report is None:
            return False
        elif self.section == "summary" and (totals := _TOTALS.match(text)):
            self.report.size = int(totals[1])
        elif self.section == "table" and (row := _SUMMARY_ROW.match(text)):
            self.sizes[row[1]] = int(row[2])
        else:
            return self.communicator is not None and self._read_detail(text, self.report, self.communicator)
        return True

    def _start(self, section: str) -> Report:
        self.report, self.section, self.sizes, self.communicator = Report(), section, {}, None
        self.found.add_ras(self.report)
        self.found.recognise("NCCL RAS")
        return self.report

    def _id_of(self, pid: str, host: str) -> str:
        return self.found.process(Speaker(pid=int(pid), host=host)).id

    def _read_detail(self, text: str, report: Report, communicator: Communicator) -> bool:
        if operation := _OPERATION.match(text):
            self.operation, self.count = operation[1] or "", None
            return True
        if missing := _MISSING_RANKS.match(text):
            communicator.missing += [int(rank) for rank in re.findall(r"\d{1,6}", missing[1])]
            return True
        if launched := _LAUNCHED.search(text):
            self.count = int(launched[1] or 0)
            how_many = int(many[1]) if (many := _HOW_MANY.match(text)) else 1
            communicator.tallies.setdefault(self.operation or "collective", {})[self.count] = how_many
        if member := _MEMBER.match(text):
            rank = int(member[1])
            communicator.processes[rank] = self._id_of(member[2], member[3])
            if self.section == "INCOMPLETE":
                communicator.missing.append(rank)
                report.silent.setdefault(communicator.processes[rank], False)
            elif self.count is not None:
                communicator.counts.setdefault(self.operation or "collective", {})[rank] = self.count
        return bool(launched or member)
