"""What torch's debug modes say about a rank's peers: the desync report, and the check of collectives."""

import math
import re

from wedgewatch.collectors.sources.base import LineSource
from wedgewatch.collectors.sources.op_names import logged_op, op_name
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.evidence.logs import LoggedOp, PeerOp

_RANKS = r"\[(?P<ranks>\d{1,7}(?:, ?\d{1,7})*)\]"
_REPORTER = re.compile(r"\[(\d{1,7})\] Timeout at collective: (\w{1,40}), #(\d{1,15})")
_NEVER = re.compile(rf"ranks {_RANKS} are the lagging ranks")
_LAGGING = re.compile(
    rf"{_RANKS} (?P<state>joined but didn.t finish|finished) collective #(?P<seq>\d{{1,15}})"
)
_HEADING = re.compile(r"#(\d{1,15}) (?:started|finished) ranks:")
_STATE = re.compile(rf"{_RANKS} (?P<state>started|finished) (?P<op>[A-Z_]{{1,40}})")
_FINGERPRINT = re.compile(
    r"Rank (\d{1,7}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
    r"(?:SequenceNumber=(\d{1,15}),? ?)?OpType=(\w{1,40})(?:, TensorShape=\[([\d, ]{0,100})\])?"
)


class DesyncReport(LineSource):
    cues = ("Timeout at collective", "To our best knowledge", "CollectiveFingerPrint(")

    # All by the writer, since several ranks report at once.
    above: dict[str, Speaker] = {}  # the last rank that had its prefix on a line
    reports: dict[str, LoggedOp | None] = {}  # None for one whose author can't be told
    seqs: dict[str, int] = {}  # of the last heading

    def read(self, line: Line) -> bool:
        text, writer = line.text, line.speaker.writer
        if line.speaker.rank is not None:
            self.above[writer] = line.speaker
        if "CollectiveFingerPrint(" in text:
            self._add_fingerprints(line)
        if "[" not in text and "#" not in text:
            return False
        if reporter := _REPORTER.search(text):
            self.reports[writer] = self._own(line, int(reporter[1]), reporter[2], int(reporter[3]))
        if heading := _HEADING.search(text):
            self.seqs[writer] = int(heading[1])
        states = [
            *_NEVER.finditer(text),
            *_LAGGING.finditer(text),
            *(_STATE.finditer(text) if writer in self.seqs else ()),
        ]
        for state in states:
            said = state.groupdict("")
            seq = 0 if state.re is _NEVER else int(said.get("seq") or self.seqs[writer])
            finished = said.get("state", "finished") == "finished"
            ranks = map(int, said["ranks"].split(","))
            op = op_name(said["op"]) if "op" in said else ""
            self._add(line, [PeerOp(local, seq, op, finished) for local in ranks])
        return bool(reporter or heading or states)

    def _own(self, line: Line, local: int, op: str, seq: int) -> LoggedOp | None:
        """The timeout that a report goes on from. Its lines give only the author's place in a group.

        So it is that of the rank whose prefix stands above, or of the only rank that timed out at that place.
        """
        self.found.recognise("desync report")
        recent = self.found.logged_ops[-256:]
        timeouts = {each.process: each for each in recent if each.local == local and each.op}
        above = self.found.processes.get(self.above.get(line.speaker.writer, line.speaker))
        if above and above.id in timeouts:
            return timeouts[above.id]
        if timeouts and line.speaker.rank is None:
            return timeouts.popitem()[1] if len(timeouts) == 1 else None
        own = logged_op(self.found.process(line.speaker.at_place(local)).id, local, seq, op)
        self.found.add_op(own)
        return own

    def _add(self, line: Line, peers: list[PeerOp]) -> None:
        if line.speaker.writer not in self.reports:
            self.reports[line.speaker.writer] = self._headless(line, peers[0])
        if report := self.reports[line.speaker.writer]:
            report.peers += peers

    def _headless(self, line: Line, first: PeerOp) -> LoggedOp:
        """The timeout for a report whose first line is not in the paste."""
        if timeout := next((each for each in reversed(self.found.logged_ops) if each.op), None):
            return timeout
        author = Speaker(name="the rank that timed out") if line.speaker.rank is None else line.speaker
        own = logged_op(self.found.process(author).id, -1, first.seq + first.finished, "")
        self.found.add_op(own)
        self.found.recognise("desync report")
        return own

    def _add_fingerprints(self, line: Line) -> None:
        prints = _FINGERPRINT.findall(line.text[:3000])
        if len(prints) != 2 or (line.speaker.rank is None and "what():" in line.text):
            return
        sizes = [
            math.prod(map(int, re.findall(r"\d{1,9}", shape))) if shape else None for *_, shape in prints
        ]
        (local, seq, op, _), (peer, _, peer_op, _) = prints
        own = logged_op(
            self.found.process(line.speaker.at_place(int(local))).id, int(local), int(seq or 0) + 1, op
        )
        own.numel = sizes[0] if sizes[0] is None else min(sizes[0], 1 << 62)
        own.peers = [PeerOp(int(peer), own.seq, op_name(peer_op), numel=sizes[1] and min(sizes[1], 1 << 62))]
        self.found.add_op(own)
        self.found.recognise("desync report")
