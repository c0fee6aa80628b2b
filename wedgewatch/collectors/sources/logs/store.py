"""Waits at torch's store that have failed: for the other ranks, for a key, or for NCCL's unique id."""

import re
from collections.abc import Hashable

from wedgewatch.collectors.sources.base import LineSource, shorten
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.evidence.logs import UNIQUE_ID, Logged, LoggedOp
from wedgewatch.evidence.stacks import StackDump

_UNIQUE_ID = re.compile(
    r"\[(?P<local>\d{1,7})\] is setting up NCCL communicator and retr(?:ie|ei)ving ncclUniqueId from \[0\]"
    r"(?:.{0,60}? by key '(?:(?P<low>\d{1,7}):(?P<high>\d{1,7})|[^']{0,200})')?"
    r"(?:.{0,300}? got error: (?P<error>.{0,300}))?"
)
_AFTER_MS = re.compile(r"timeout after (\d{1,12})ms")
_LOST = re.compile(r"by peer|got 0 bytes|Broken pipe")
_GROUP_IN_KEY = re.compile(r"/(\w{1,64})//cuda//")
_JOINED = re.compile(
    r"Timed out after \d+ seconds waiting for clients\. (?P<came>\d{1,6})/(?P<world>\d{1,6}) clients"
)
_BARRIER = re.compile(
    r"(?:Timed out initializing process group in store based barrier on"
    r"|(?P<waiting>Waiting) in store based barrier to initialize process group for(?: [\d.]+ seconds)?)"
    r" ?rank: (?P<rank>\d{1,7}),.{0,100}?world_size=(?P<world>\d{1,6}),"
    r" (?:worker_count|num_workers_joined)=(?P<came>\d{1,6})"
)
_CONNECT = re.compile(
    r"client socket has (?:timed out after \w+ while trying to connect to|failed to connect to any network"
    r" address of) \((?P<host>[^\s,()]{1,253}), (?P<port>\d{1,5})\)"
)
_KEY = re.compile(r"wait timeout after \d+ms, keys.{0,120}|(?:DistStoreError|RuntimeError): Socket Timeout")
_PASSED = re.compile(r"Rank (\d{1,7}): Completed store-based barrier")
_RENDEZVOUS = re.compile(r"RendezvousTimeoutError")


def place_in(error: str) -> int | None:
    """The rank within its group that an error gives for the process that raised it."""
    if "ncclUniqueId" in error and (said := _UNIQUE_ID.search(error)):
        return int(said["high"] or said["local"])
    return int(said["rank"]) if "store based" in error and (said := _BARRIER.search(error)) else None


class StoreErrors(LineSource):
    cues = (
        "is setting up NCCL communicator",
        "waiting for clients",
        "store based barrier",
        "Completed store-based barrier",
        "client socket has",
        "wait timeout after",
        "Socket Timeout",
        "RendezvousTimeoutError",
    )

    waiting: dict[tuple[str, int], Hashable] = {}  # each wait's topic, by its writer and its rank

    def read(self, line: Line) -> bool:
        text, speaker = line.text[:2000], line.speaker
        if not any(cue in text for cue in self.cues if isinstance(cue, str)):
            return False
        if passed := _PASSED.search(text):
            self.found.logged.pop(self.waiting.pop((speaker.writer, int(passed[1])), None), None)
        elif unique_id := _UNIQUE_ID.search(text):
            self._add_unique_id(line, unique_id)
        elif count := _JOINED.search(text) or _BARRIER.search(text):
            said = count.groupdict()
            if said.get("rank"):
                speaker = speaker.at_place(int(said["rank"]))
            what = f"only {count['came']} of {count['world']} had joined"
            if said.get("waiting"):  # it goes on waiting, and the others may yet come
                entry = Logged("starting", f"start-up was waiting at the store, where {what}")
                self.waiting[speaker.writer, int(said["rank"])] = self.found.log(speaker, entry)
                self.found.recognise("store errors")
            else:
                self._add(line, speaker, count[0], Logged("store", what))
            self.found.world_size = max(self.found.world_size, int(count["world"]))
        elif connect := _CONNECT.search(text):
            self._add(line, speaker, connect[0], Logged("store", peer=f"{connect['host']}:{connect['port']}"))
        elif key := _KEY.search(text):
            self._add(line, speaker, key[0], Logged("store"))
        elif _RENDEZVOUS.search(text):
            self.found.span.trouble("store", line.raw, None)
            self.found.log(Speaker(host=speaker.host), Logged("store", "not all hosts had joined torchrun"))
            self.found.recognise("store errors")
        return False

    def _add(self, line: Line, speaker: Speaker, error: str, entry: Logged) -> None:
        self.found.span.trouble("store", line.raw, speaker.rank)
        self.found.add_dump(speaker, StackDump("log", error=shorten(error)), maybe=not speaker.is_named)
        self.found.note(error[:12], f"A rank's log says: {shorten(error)}")
        self.found.log(speaker, entry)
        self.found.recognise("store errors")

    def _add_unique_id(self, line: Line, said: re.Match[str]) -> None:
        local, error = int(said["high"] or said["local"]), said["error"] or ""
        if line.speaker.rank is None and "what():" in line.text:
            return
        speaker = line.speaker.at_place(local)
        self.found.span.trouble("store", line.raw, speaker.rank)
        op = LoggedOp(self.found.process(speaker).id, local, op=UNIQUE_ID)
        op.pair = (int(said["low"]), int(said["high"])) if said["low"] else ()
        op.waited = int(after[1]) / 1000 if (after := _AFTER_MS.search(error)) else 0.0
        op.guid = group[1] if (group := _GROUP_IN_KEY.search(error)) else ""
        op.lost_store = bool(_LOST.search(error))
        self.found.add_op(op)
        self.found.add_dump(speaker, StackDump("log", error=shorten(said[0], 400)))
        self.found.recognise("store errors")
