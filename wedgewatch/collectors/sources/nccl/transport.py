"""NCCL's warnings about a connection that has failed, as it logs them and as torch quotes them."""

import re

from wedgewatch.collectors.sources.base import LineSource, shorten
from wedgewatch.collectors.sources.prefixes import Line, Speaker
from wedgewatch.evidence.logs import FLUSHED, Logged

_PEER = r"(?P<peer>[^\s<>]{1,253})(?:<\d{1,5}>)?"
_IB, _TCP = "InfiniBand or RoCE", "TCP"
_SOCKET = r"(?:[Ss]ocket\w*|Net) ?:"
_ERRORS = (
    (_IB, rf"NET/IBP? ?: ?Got completion (?:from peer {_PEER} )?with (?:error |status=)(?P<status>\w+)"),
    (_IB, r"NET/IB ?: .{0,40}(?:async fatal event|Got async (?:error )?event ?: port error)"),
    (_IB, r"Call to ibv_modify_qp failed with .{0,200}?(?:remote GID (?P<peer>[\w:.]{3,45})|$)"),
    ("EFA", r"NET/OFI .{0,80}completed with error"),
    (_TCP, rf"Connection closed by remote peer {_PEER}"),
    (_TCP, rf"{_SOCKET} [Cc]onnect to {_PEER} (?:failed|returned .{{0,80}}exceeded).{{0,80}}"),
    (_TCP, rf"{_SOCKET} Call to (?:recv from|send to) {_PEER} failed"),
    (_TCP, r"socket\w+: (?:connect returned .{0,80}exceeded|exceeded (?:timeouts|retries))"),
)
_ORIGIN = re.compile(r"(?<![\w.-])([\w.-]{1,253}):(\d{1,9}):\d{1,9} \[\d{1,3}\] ")
_DEVICE = re.compile(r"\bhca (\w{1,30})|\b(mlx\d_\w{1,20})")
# ibv_wc_status
_STATUSES = {
    "4": "a local protection error",
    "5": FLUSHED,
    "10": "a remote access error",
    "12": "the peer did not answer, after all retries",
    "13": "the peer was not ready, after all retries",
}
_REMOTE_ERROR = "remote process exited or there was a network error"
_LINES_TO_LAST_ERROR = 5


class TransportErrors(LineSource):
    cues = (
        "Got completion ",
        "async fatal event",
        "port error",
        "ibv_modify_qp failed",
        "completed with error",
        "closed by remote peer",
        re.compile(rf"{_SOCKET} (?:[Cc]onnect|Call to|exceeded)"),
        _REMOTE_ERROR,
    )

    # torch's error has the rank's prefix on its first line only, and NCCL's words on a later one.
    quoting: dict[str, Line] = {}  # that first line, by its writer

    def read(self, line: Line) -> bool:
        text, speaker = line.text[:2000], line.speaker
        if "NCCL error" in text or "DistBackendError" in text:
            if speaker.rank is not None:
                self.quoting[speaker.writer] = line
            if _REMOTE_ERROR in text:
                self._add(speaker, Logged("transport", _REMOTE_ERROR))
        if not any(word in text for word in ("NET/", "ocket", "Net ", "Net:", "ibv_", "remote peer")):
            return False
        for link, pattern in _ERRORS:
            if error := re.search(pattern, text):
                self._add_error(line, link, error)
                break
        return False

    def _add_error(self, line: Line, link: str, error: re.Match[str]) -> None:
        text, speaker, said = error.string, line.speaker, error.groupdict("")
        entry = Logged("transport", shorten(text[error.start() :], 160), link=link, peer=said.get("peer", ""))
        if said.get("status") in _STATUSES:
            entry.text = f"status {said['status']}, {_STATUSES[said['status']]}"
        if device := _DEVICE.search(text):
            entry.link += f" on {device[1] or device[2]}"
        above = self.quoting.get(speaker.writer)
        if origin := _ORIGIN.search(text, 0, error.start()):
            entry.host, speaker = origin[1], speaker._replace(pid=speaker.pid or int(origin[2]))
        elif speaker.rank is None and above and line.number - above.number <= _LINES_TO_LAST_ERROR:
            speaker = above.speaker
        self._add(speaker, entry)

    def _add(self, speaker: Speaker, entry: Logged) -> None:
        # The work that an error has flushed says nothing of that error, so it doesn't replace it.
        self.found.log(speaker, entry, replaces=not entry.text.endswith(FLUSHED))
        self.found.recognise("NCCL transport errors")
