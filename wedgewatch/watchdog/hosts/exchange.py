"""One host's part in the exchange. Each host writes its summary, and one, the leader, reads them all.

The leader publishes the whole `view`, and a `call` of fixed size. In a large job the others read only the
call. It carries the leader's verdict, and names a few culprits' hosts that are to read the view and judge for
themselves. That keeps the traffic linear in the hosts, also when an alarm starts.
"""

import math
import random
import re
import zlib
from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec.structs import replace

from wedgewatch.collectors.jobs import summaries
from wedgewatch.collectors.jobs.host_news import News
from wedgewatch.collectors.jobs.summaries import Life, Name, Summary
from wedgewatch.evidence import causes
from wedgewatch.evidence.base import Data, InputError
from wedgewatch.evidence.hosts import Conclusion, Elsewhere, Overall, Reports, UnheardHost
from wedgewatch.evidence.process import Evidence
from wedgewatch.watchdog.hosts import roll
from wedgewatch.watchdog.hosts.boards import Board
from wedgewatch.watchdog.hosts.roll import Roll
from wedgewatch.watchdog.judge import Look, is_gone

MAX_HOSTS = 1024
FEW_HOSTS = 4  # up to so many, every host reads the view in every round
MANY_HOSTS = 8  # up to so many, every host reads the view once something is wrong
MOST_JUDGES = 4
MOST_NAMED = 256  # culprits in a call
SHORTEST_PERIOD = 0.5
SUMMARIES_PER_SECOND = 64
SILENT_AFTER = 5.0  # seconds, and at least so many periods
SPARE_FETCHES = 4
ROSTER, CALL, VIEW = "roster", "call", "view"
_TOKEN = re.compile(rb"[0-9a-f]{16}")
NOT_HEARD = "no host has answered through the store yet"


class Call(Data):
    leader: Name  # empty once it has resigned
    serial: int
    life: Life
    hosts: Annotated[int, msgspec.Meta(ge=1, le=MAX_HOSTS + 1)]
    mood: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
    overall: Overall | None
    reports: Reports
    stopping: Name = ""
    holdouts: int = 0
    conclusion: Conclusion | None = None  # among many hosts, once something is wrong
    judges: Annotated[tuple[Name, ...], msgspec.Meta(max_length=MOST_JUDGES)] = ()
    unheard: Annotated[tuple[UnheardHost, ...], msgspec.Meta(max_length=MOST_JUDGES)] = ()


class Seen(Data, array_like=True):
    token: Name
    summary: bytes
    age: float
    silent: bool


@dataclass
class Picture:
    """The whole job as this host sees it after a round."""

    news: News
    mood: int = 0
    awaits_news: bool = False


def period_of(hosts: int) -> float:
    return max(SHORTEST_PERIOD, hosts / SUMMARIES_PER_SECOND)


class Exchange:
    """It keeps no clock: `now` is this host's, and is never compared with another's."""

    def __init__(self, token: str) -> None:
        self.token = token
        self.roll = Roll()
        self.leads = False
        self.hosts = 1
        self._call: Call | None = None
        self._called_at = self._listening_since = -math.inf
        self._enrolled = self._acknowledged = False
        self._last_read: dict[str, bytes] = {}
        self._greeted: set[str] = set()
        self._fetched_mood: int | None = None  # None while the roll is older than the call
        self._fetches = float(SPARE_FETCHES)
        self._serial = 0
        self._stopping = ""
        self._reluctance = 1 + random.random() / 4  # so that not all take over at once

    @property
    def period(self) -> float:
        return period_of(self.hosts)

    @property
    def _patience(self) -> float:
        return SILENT_AFTER * max(self.period, 1.0)

    def reconnected(self, now: float) -> None:
        """Nobody could be heard meanwhile, so no silence has been seen. The store may also be a new one."""
        self._enrolled, self._greeted = False, set()
        self._called_at = self._listening_since = now

    def round(self, board: Board, own: Summary, now: float, wants_all: bool = False) -> Picture:
        self._fetches = min(self._fetches + FEW_HOSTS / self.hosts, SPARE_FETCHES)
        data = summaries.pack(own)
        board.put(f"host.{self.token}", data)
        called, greeting = board.get([CALL, f"heard.{self.token}"])
        self._acknowledged |= bool(greeting)
        if not (self._enrolled and (self._acknowledged or self.leads)):
            self._enrol(board)
        if self._takes_the_lead(board, called, own, now):
            return self._lead(board, own, data, now)
        call = self._call
        if call is None or not self._acknowledged or not roll.is_same_job(call.life, own.life):
            return self.cut_off(own, now, NOT_HEARD)
        return self._follow(board, call, own, now, wants_all)

    def _enrol(self, board: Board) -> None:
        self._enrolled = self.token in self._roster(board)
        if not self._enrolled:
            board.append(ROSTER, f"{self.token}\n".encode())

    @staticmethod
    def _roster(board: Board) -> list[str]:
        lines = board.get([ROSTER])[0][-34 * MAX_HOSTS :].split()
        return list(dict.fromkeys(line.decode() for line in lines if _TOKEN.fullmatch(line)))

    def _takes_the_lead(self, board: Board, called: bytes, own: Summary, now: float) -> bool:
        """If several do at once, the last to write stays."""
        try:
            call = summaries.inflate(called, Call)
        except InputError:
            call = None
        if call and call.leader == self.token:
            return True
        if call and call != self._call:
            self._call, self._called_at = call, now
        vacant = call is None or not call.leader or roll.is_restart(own.life, call.life)
        outdated = call is not None and roll.is_restart(call.life, own.life)
        takes = not outdated and (vacant or now - self._called_at > self._patience * self._reluctance)
        if takes and not self.leads and self._acknowledged:
            self._fetch(board, own, now, now - self._called_at)  # or a leader that is lost would be unknown
        self.leads = takes
        return takes

    def _lead(self, board: Board, own: Summary, data: bytes, now: float) -> Picture:
        self.leads = self._acknowledged = True
        # A host enrols only until it is heard, and its line may be lost after that.
        known = dict.fromkeys([*self._roster(board), *self.roll.entries])
        tokens = [token for token in known if token != self.token]
        read = dict(zip(tokens, board.get([f"host.{token}" for token in tokens]), strict=True))
        for token, value in read.items():
            # Only a change shows that a summary isn't left over from an earlier job.
            if value and value != self._last_read.get(token, b"" if token in self.roll.entries else value):
                self.roll.hear(token, value, now, own)
        self._last_read = read
        for entry in self.roll.entries.values():
            quiet_since = entry.arrived_at if entry.silent else max(entry.arrived_at, self._listening_since)
            entry.silent = now - quiet_since > self._patience
        self.roll.settle(own)
        self.hosts = min(len(self.roll.entries), MAX_HOSTS) + 1
        picture, look = self._judge(own, now)
        seen = [Seen(token, e.data, now - e.arrived_at, e.silent) for token, e in self.roll.entries.items()]
        board.put(VIEW, msgspec.msgpack.encode([Seen(self.token, data, 0.0, False), *seen]))
        self._serial += 1
        holdouts = (picture.news.holdouts or 0) + _holds_out(own)
        stopping = self._stopping or (own.host if own.stopping else "")
        reports = roll.reports_of(look.evidence.processes)
        overall = look.overall(self.hosts) if not picture.mood or self.hosts > MANY_HOSTS else None
        self._call = Call(
            self.token, self._serial, own.life, self.hosts, picture.mood, overall, reports, stopping, holdouts
        )
        if picture.mood and overall:
            self._call = self._with_conclusion(self._call, look)
        self._called_at = now
        board.put(CALL, summaries.deflate(self._call))
        for token in self.roll.entries.keys() - self._greeted:
            board.put(f"heard.{token}", b"1")
            self._greeted.add(token)
        return picture

    def _with_conclusion(self, call: Call, look: Look) -> Call:
        verdict, elsewhere = look.verdict, look.evidence.elsewhere or Elsewhere()
        told = msgspec.convert(verdict, Conclusion, from_attributes=True)
        told = replace(told, culprits=told.culprits[:MOST_NAMED], culprit_ids=told.culprit_ids[:MOST_NAMED])
        hosts = {line.host for line in verdict.processes if line.role == "culprit"}
        judges = [t for t, e in self.roll.entries.items() if hosts & {e.summary.host, roll.alias_of(e, t)}]
        return replace(
            call,
            conclusion=told,
            judges=tuple(judges[:MOST_JUDGES]),
            unheard=tuple(elsewhere.unheard[:MOST_JUDGES]),
        )

    def _follow(self, board: Board, call: Call, own: Summary, now: float, wants_all: bool) -> Picture:
        self.hosts = call.hosts
        self._stopping = self._stopping or ("" if own.stopping else call.stopping)
        few = call.hosts <= FEW_HOSTS
        wants_all |= self.token in call.judges
        if call.overall is None or few or wants_all:
            pressing = (call.mood != self._fetched_mood and self._fetches >= 1) or wants_all
            if few or pressing or self._fetches >= SPARE_FETCHES:
                self._fetches = max(self._fetches - 1, 0.0)
                self._fetch(board, own, now, now - self._called_at)
                self._fetched_mood = call.mood
        else:
            self._fetched_mood = None
        if self._fetched_mood is None:
            picture = self.cut_off(own, now, "")
            picture.news.elsewhere = replace(
                picture.news.elsewhere,
                overall=call.overall or Overall(call.hosts),
                conclusion=call.conclusion,
                unheard=list(call.unheard),
            )
            if call.conclusion:
                picture.mood = call.mood
                picture.awaits_news = call.conclusion.cause == causes.AWAITING_NEWS.name
        else:
            picture = self._judge(own, now)[0]
        picture.news.holdouts = call.holdouts
        return picture

    def _fetch(self, board: Board, own: Summary, now: float, delay: float) -> None:
        try:
            view = msgspec.msgpack.decode(board.get([VIEW])[0], type=list[Seen])[: MAX_HOSTS + 1]
        except (msgspec.MsgspecError, UnicodeError):
            return
        for seen in view:
            if seen.token != self.token and 0 <= seen.age < math.inf:
                self.roll.hear(seen.token, seen.summary, now - seen.age - delay, own, seen.age + delay)
                if entry := self.roll.entries.get(seen.token):
                    entry.silent = seen.silent
        listed = {seen.token for seen in view}
        for token, entry in self.roll.entries.items():
            entry.silent |= token not in listed and now - entry.arrived_at > self._patience
        self.roll.settle(own)

    def cut_off(self, own: Summary, now: float, lost: str) -> Picture:
        """With no summary of a live process; `lost` says why, unless the leader's call stands in for them."""
        news = self.roll.news(own.host, now, lost or "this host's reporter has fallen silent")[0]
        if self._call and self._acknowledged and not self.leads and self.hosts > FEW_HOSTS:
            left = max(self._call.reports.grace_left - (now - self._called_at), 0.0)
            news.if_cut_off.unheard_reports = replace(self._call.reports, grace_left=left)
        if not lost:
            news = replace(news, elsewhere=Elsewhere(), heard=[])
        news.elsewhere.stopping = news.if_cut_off.stopping = self._stopping
        return Picture(news, mood=int(bool(lost)))

    def _judge(self, own: Summary, now: float) -> tuple[Picture, Look]:
        news, theirs = self.roll.news(own.host, now, "")
        others = [entry.summary for entry in self.roll.entries.values() if not (entry.silent or entry.ended)]
        stoppers = (entry.summary.host for entry in self.roll.entries.values() if entry.summary.stopping)
        self._stopping = self._stopping or next(stoppers, "")
        news.elsewhere.stopping = news.if_cut_off.stopping = self._stopping
        news.holdouts = sum(map(_holds_out, others))
        evidence = Evidence([*own.processes, *theirs], elsewhere=news.elsewhere)
        look = Look(evidence)  # if a summary can make the analysis fail, it must be here and not in the watch
        verdict = look.verdict
        awaits_news = verdict.cause == causes.AWAITING_NEWS.name
        if not (verdict.alarm or awaits_news or news.elsewhere.unheard or self._stopping):
            return Picture(news), look
        culprits = sorted(verdict.culprit_ids)
        conclusion = (verdict.alarm and verdict.verdict, awaits_news, culprits, len(news.elsewhere.unheard))
        return Picture(news, zlib.crc32(ascii(conclusion).encode()) | 1, awaits_news), look

    def leave(self, board: Board) -> None:
        """The last host out takes the keys with it, since the store may outlive the job."""
        keys = [f"heard.{self.token}", f"host.{self.token}"]
        if self.leads and self._call:
            board.put(CALL, summaries.deflate(replace(self._call, leader="")))
        others = [token for token in self._roster(board) if token != self.token]
        board.drop(keys)
        if not any(board.get([f"host.{token}" for token in others])):
            board.drop([ROSTER, CALL, VIEW, *(f"heard.{token}" for token in others)])


def _holds_out(summary: Summary) -> bool:
    """Whether a host would join a stop, and has yet to."""
    asked = [p.recording.thresholds for p in summary.processes if p.recording and p.status and not is_gone(p)]
    return not summary.stopping and any(limits and limits.action == "stop" for limits in asked)
