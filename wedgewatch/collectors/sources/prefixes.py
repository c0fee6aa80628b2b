"""Takes off what launchers, loggers and pastes put before a line, and learns from it who spoke."""

import re
from functools import lru_cache
from typing import NamedTuple

from wedgewatch import engines
from wedgewatch.collectors.sources.positions import Position, position_in
from wedgewatch.engines.facts import DATE_TIME, TIME


class Speaker(NamedTuple):
    rank: int | None = None  # global
    pid: int | None = None
    host: str = ""
    name: str = ""
    position: Position = ()
    stream: str = ""  # the labels that every line of this process carries
    guesses: tuple[int, ...] = ()  # ranks that it may be, best first

    @property
    def is_named(self) -> bool:
        return bool(self.rank is not None or self.pid or self.name or self.position or self.guesses)

    @property
    def writer(self) -> str:
        """The labels that all lines of one message share. torch puts `[rankN]` only on the first."""
        return self.stream.partition("[rank")[0].rstrip()

    @property
    def replica(self) -> int | None:
        return dict(self.position).get("dp")

    def at_place(self, local: int) -> "Speaker":
        """For a line that gives a rank within a group. That is the global rank only in the default group."""
        if self.rank is not None:
            return self
        return self._replace(name=self.name or f"Rank {local}", guesses=(*self.guesses, local))


class Line(NamedTuple):
    text: str  # with no prefix, and no space at either end
    speaker: Speaker
    number: int  # grows with each line that is not blank
    raw: str = ""


COLOUR = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_PREFIX = re.compile(
    r"\s*(?:"
    + "|".join(
        (
            r"\[rank(?P<rank>\d{1,7})\]:?",
            r"rank(?P<bare>\d{1,7}):(?= +\S|\[)",  # the same, as Markdown shows it
            r"\[(?P<local>[a-z_]{1,30}\d{1,5})\]:",  # torchrun's role and local rank
            r"\((?P<name>[^()=]{1,80}?(?:\([^= ]{1,80}\))?) ?"
            r"pid=(?P<pid>\d{1,9})(?:, ip=(?P<ip>[\w.:]{1,45}))?\)",  # as Ray's
            r"\[pod/(?P<pod>[\w.-]{1,253})/[\w.-]{1,63}\]",
            r"\[\d{1,9},(?P<mpi>\d{1,7})\]<std(?:out|err)>:",
            rf"(?:[A-Z][a-z]{{2}} [ \d]\d {TIME}|{DATE_TIME}) (?P<host>[\w.-]{{1,253}}) "
            r"(?P<unit>kernel|[\w.@:-]{1,80}\[\d{1,9}\]):",  # journald, syslog
            f"(?P<logger>{engines.any_of(lambda engine: engine.log_prefixes)})",
            rf"{DATE_TIME}(?: std(?:out|err) [FP])?(?=\s|$)(?! ?[,;])",  # containers
            rf"{TIME}(?= +[^\d\s,;])",  # Jenkins; a row of a table goes on with a number
            r"(?P<task>\d{1,7}):(?=\s|$)",  # srun --label
            r"(?P<service>[A-Za-z][\w.-]{0,80}) +\|(?= |$)",  # compose
            r"(?P<pdsh>(?!rank)[a-z][a-z.-]{0,40}\d[\w.-]{0,60}|\d{1,3}(?:\.\d{1,3}){3}):(?= )",  # pdsh
            r"Stack dump for(?= )",  # `ray stack`, before a row of ps
            r">|`(?!`)|\ufeff",  # a quote, a span of code, or the mark of a file that was joined on
            r"\[\d{1,2}(?:;\d{1,3}){0,4}m",  # a colour that has lost its escape
        )
    )
    + ")"
)
_PREFIXES = re.compile(f"(?:{re.sub(r'[(][?]P<[a-z]+>', '(?:', _PREFIX.pattern)}){{1,12}}")
_RANK_AFTER_NOISE = re.compile(r"\[rank\d{1,7}\]:")
_BAR = re.compile(r"(?:it/s|s/it)[^\[\]]{0,300}\] *(?=[\[(])")
_REPEATED = re.compile(r"\[repeated \d+x across cluster\].*")
NOBODY = Speaker()


def split_prefixes(raw: str) -> tuple[str, Speaker]:
    text, speaker = raw, NOBODY
    if prefixes := _PREFIXES.match(raw):
        text, speaker = raw[prefixes.end() :], _speaker_of(prefixes[0])
    # A progress bar has no line end, so the next message lands behind it.
    if (
        "%|" in text
        and (bar := _BAR.search(text, 0, 2000))
        and (prefixes := _PREFIXES.match(text, bar.end()))
    ):
        text, speaker = text[prefixes.end() :], _speaker_of(prefixes[0], speaker)
    if "[r" in text:
        late = _RANK_AFTER_NOISE.search(text, 0, 2000) if speaker.rank is None else None
        if late and (prefixes := _PREFIXES.match(text, late.start())):
            text, speaker = text[prefixes.end() :], _speaker_of(prefixes[0], speaker)
        text = _REPEATED.sub("", text)
    return text.replace("\xa0", " ").strip(), speaker


def first_prefix(raw: str) -> str:
    """The kind of a line's first prefix, or "" if it has none."""
    return (found.lastgroup or "other") if (found := _PREFIX.match(raw)) else ""


@lru_cache(maxsize=4096)
def _speaker_of(prefixes: str, speaker: Speaker = NOBODY) -> Speaker:
    start = 0
    while found := _PREFIX.match(prefixes, start):
        start = found.end()
        if found.lastgroup:
            speaker = _learn(speaker, found)
    return speaker


def _learn(speaker: Speaker, found: re.Match[str]) -> Speaker:
    if found["logger"]:
        # Only the first line of a message has this, so it doesn't mark its stream.
        pid = re.search(r"\bPID(\d{1,9})", found["logger"])
        position = position_in(found["logger"]) or speaker.position
        return speaker._replace(position=position, pid=int(pid[1]) if pid else speaker.pid)
    label = found["unit"] and f"{found['host']} {found['unit']}"
    speaker = speaker._replace(stream=f"{speaker.stream} {label or found[0].strip()}".lstrip())
    if rank := found["rank"] or found["bare"]:
        return speaker._replace(rank=int(rank))
    if found["local"]:
        # Where torchrun runs under srun, a task is a node.
        return speaker._replace(name=found["local"], guesses=())
    if found["pid"]:
        name = found["name"]
        host = found["ip"] or speaker.host
        return speaker._replace(pid=int(found["pid"]), name=name, host=host, position=position_in(name))
    if task := found["task"] or found["mpi"]:
        return speaker._replace(guesses=(int(task),))
    return speaker._replace(host=found["pod"] or found["host"] or found["service"] or found["pdsh"])
