"""Reads the lines that torch's NCCL watchdog and its heartbeat monitor log."""

import re

from wedgewatch.collectors.sources import times
from wedgewatch.collectors.sources.base import LineSource
from wedgewatch.collectors.sources.op_names import logged_op
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.collectors.sources.runs import NEVER_TWICE, NewRun
from wedgewatch.evidence.logs import Logged, LoggedOp

_WORK = re.compile(
    r"WorkNCCL\((?:SeqNum=(?P<seq>\d{1,15}), )?OpType=(?P<op>\w{1,40}),"
    r"(?: NumelIn=(?P<numel>\d{1,18}), NumelOut=(?P<out>\d{1,18}),)?"
    r".{0,200}?Timeout\(ms\)=(?P<timeout>\d{1,15})\)"
)
_RANK = re.compile(r"\[Rank (\d{1,7})\]")
_GROUP = re.compile(
    r"\[(?:PG (?:ID )?(?P<id>\w{1,64}) ??)??(?:PG GUID (?P<guid>\w{1,64}))? ?(?:\((?P<label>[^()]{0,80})\))?"
    r" Rank (?P<rank>\d{1,7})\]"
)
_COUNTS = re.compile(
    r"[Ll]ast enqueued (?:NCCL )?work: (-?\d{1,20}),.{0,200}?last completed (?:NCCL )?work: (-?\d{1,20})"
)
_SIGNAL = re.compile(r"dump signal (?:due to a collective timeout )?from +(?:rank (\d{1,7})|this local rank)")
_ANY_WORK = re.compile(r"WorkNCCL\((?=.{0,80}?OpType=(\w{1,40})).{0,300} before timing out")
_STUCK = re.compile(
    r"watchdog got stuck for (\d{1,9}) ?s|Heartbeat monitor timed out|no heartbeat of its watchdog"
)
_FAULT = re.compile(r"watchdog thread terminated with exception: ((?:CUDA|HIP) error.{0,160})")
_GIL = "Could not acquire GIL"
_CALLER = re.compile(r"#\d+ \S+ from (\S+:\d+)$")
_REPEATS = ("terminated with exception", "what():", "Error: ")
_NO_PREFIX = "its NCCL lines have no [rankN] prefix, so a rank's number is that in its group"


class NcclWatchdog(LineSource):
    cues = (
        "WorkNCCL(",
        "ast enqueued ",
        "watchdog got stuck",
        "Heartbeat monitor timed",
        "no heartbeat of",
        _GIL,
        "entire process down",
        "watchdog thread terminated",
    )

    latest: dict[Speaker, LoggedOp] = {}
    ended: set[Speaker] = set()
    awaiting_site: dict[str, LoggedOp] = {}  # by the writer of the stack that is being read
    prefixed: bool = False  # some line has torch's prefix, so one without it is a repeat
    broken: Line | None = None  # a timeout's line that a paste has broken before the op
    unprefixed: set[Speaker] = set()

    def read(self, line: Line) -> bool:
        broken, self.broken = self.broken, line if line.text.endswith("operation timeout:") else None
        if broken and line.text.startswith("WorkNCCL("):
            line = broken._replace(text=f"{broken.text} {line.text}")
        text = line.text[:3000]
        if text.startswith("#"):
            self._read_caller(text, line.speaker.writer)
            return False
        if _GIL in text:
            self._log(line.speaker, Logged("gil_held"))
        if "Stack trace of the failed collective" in text:
            if op := self.latest.get(line.speaker) or next(reversed(self.latest.values()), None):
                self.awaiting_site[line.speaker.writer] = op
            return True
        if "Rank " not in text:
            if not self.latest and (work := _ANY_WORK.search(text)):
                self._add_unplaced(line, f"{work[1]} timed out on a rank that its line doesn't name")
            return False
        group, work = _GROUP.search(text), _WORK.search(text)
        local = group["rank"] if group else (rank[1] if (rank := _RANK.search(text)) else None)
        if local is None:
            return False
        is_repeat = any(mark in text for mark in _REPEATS)
        if not (speaker := self._identify(line.speaker, int(local), group, is_repeat)):
            if work and not self.prefixed:
                place = f"rank {local} of a group that is not the world"
                self._add_unplaced(line, f"{work['op']} #{work['seq']} timed out on {place}")
        elif work and ("timeout:" in text or "timed out" in text):
            self._add_timeout(line, speaker, int(local), work, is_repeat)
            if group:
                _name_group(self.latest[speaker], group)
        elif group and (counts := _COUNTS.search(text)):
            self._add_counts(speaker, group, counts, of_timeout="by watchdog" in text or "Timeout at" in text)
            if signal := _SIGNAL.search(text):
                origin = int(signal[1]) if signal[1] else speaker.rank
                self.found.log(speaker, Logged("dump_signal", rank=origin))
        elif fault := _FAULT.search(text):
            self._log(speaker, Logged("exception", fault[1], thread="NCCL watchdog"))
        elif stuck := _STUCK.search(text):
            self.found.span.trouble("watchdog", line.raw, speaker.rank)
            self._log(speaker, Logged("watchdog_stuck", f"{stuck[1]} s" if stuck[1] else ""))
        elif "taking the entire process down" in text:
            self.ended.add(speaker)
            # Its timeout may lie before a cut in the log, and must not seem to follow its end.
            span = self.found.span
            span.ended |= span.troubled & {int(local) if speaker.rank is None else speaker.rank}
        else:
            return False
        return True

    def finish(self) -> None:
        if self.unprefixed and not self.prefixed:
            self.found.complain(_NO_PREFIX)
        elif self.unprefixed:  # repeats that came before the first line with a prefix
            repeats = {
                process.id for each in self.unprefixed if (process := self.found.processes.pop(each, None))
            }
            self.found.logged_ops = [op for op in self.found.logged_ops if op.process not in repeats]

    def _identify(
        self, speaker: Speaker, local: int, group: re.Match[str] | None, is_repeat: bool
    ) -> Speaker | None:
        """None for a line whose number may be only that within a group, and which repeats another's."""
        if speaker.rank is not None:
            self.prefixed = True
            return speaker
        if group and (group["guid"] or group["id"]) == "0":
            return speaker._replace(rank=local)
        if self.prefixed or (group and is_repeat and not speaker.is_named):
            return None
        self.unprefixed.add(speaker.at_place(local))
        return speaker.at_place(local)

    def _add_timeout(
        self, line: Line, speaker: Speaker, local: int, work: re.Match[str], is_repeat: bool
    ) -> None:
        seq, name, at = int(work["seq"] or 1), work["op"], times.time_in(line.raw)
        last = self.latest.get(speaker)
        if last is not None and (last.seq, last.op) == (seq, name):
            # A job that is restarted often hangs at the same op again.
            apart = abs(times.between(last.at, at) or 0.0)
            lives_on = speaker not in self.ended and apart <= NEVER_TWICE
            if is_repeat or lives_on or at == last.at:
                return
        if not is_repeat:
            other_op = at is None and all(
                (op.seq, op.op) != (seq, name) for op in self.found.logged_ops[-64:]
            )
            if speaker in self.ended or (self.ended and other_op and last is None):
                raise NewRun
            self.found.span.trouble("timeout", line.raw, local if speaker.rank is None else speaker.rank)
        op = logged_op(self.found.process(speaker).id, local, seq, name)
        if work["numel"]:
            op.sizes = int(work["numel"]), int(work["out"])
            op.numel = op.sizes[name == "_ALLGATHER_BASE"]  # the hooks give an all_gather's output too
        op.waited, op.at = int(work["timeout"]) / 1000, at
        self.latest[speaker] = op
        self._keep(op)

    def _add_unplaced(self, line: Line, said: str) -> None:
        self._log(Speaker(host=line.speaker.host), Logged("timeout", said, at=times.time_in(line.raw)))

    def _log(self, speaker: Speaker, entry: Logged) -> None:
        self.found.log(speaker, entry)
        self.found.recognise("NCCL watchdog")

    def _add_counts(
        self, speaker: Speaker, group: re.Match[str], counts: re.Match[str], *, of_timeout: bool
    ) -> None:
        op = self.latest.get(speaker)
        unnamed = op is not None and not op.group_id and of_timeout
        if op is None or not (unnamed or op.group_id == group["id"]):
            op = LoggedOp(self.found.process(speaker).id, int(group["rank"]))
            self._keep(op)
        _name_group(op, group)
        # "Nothing yet" is printed as -1, or as that number without a sign.
        op.enqueued, op.completed = (max(int(n), 0) if len(n) < 19 else 0 for n in counts.groups())

    def _keep(self, op: LoggedOp) -> None:
        self.found.add_op(op)
        self.found.recognise("NCCL watchdog")

    def _read_caller(self, text: str, writer: str) -> None:
        if writer in self.awaiting_site and (caller := _CALLER.match(text)) and "/torch/" not in caller[1]:
            self.awaiting_site.pop(writer).site = caller[1]


def _name_group(op: LoggedOp, group: re.Match[str]) -> None:
    op.group_id, op.guid, op.label = (group[part] or "" for part in ("id", "guid", "label"))
