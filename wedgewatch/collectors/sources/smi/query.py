"""`nvidia-smi -q`."""

import re
from dataclasses import dataclass, field

from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.base import Found, LineSource
from wedgewatch.collectors.sources.prefixes import Line
from wedgewatch.collectors.sources.smi.readings import BUS_ID, add_listed, bus_id, sample, whole
from wedgewatch.evidence.gpu import Gpu

_GPU = re.compile(rf"GPU {BUS_ID}\.\d$")
_POWER = ("gpu power readings", "power readings")
_SECTIONS = {"mig mode", "utilization", "fb memory usage", *_POWER}


@dataclass
class _Report:
    """One run of nvidia-smi."""

    host: str
    attached: int | None = None
    gpus: list[Gpu] = field(default_factory=list)
    section: str = ""
    values: dict[tuple[str, str], str] = field(default_factory=dict)

    def end_gpu(self) -> None:
        if not self.values:
            return
        gpu, get = self.gpus[-1], self.values.get
        gpu.mig = get(("mig mode", "current")) == "Enabled"
        gpu.samples = sample(
            get(("utilization", "gpu")),
            get(("utilization", "memory")),
            self._power("power draw", "average power draw", "instantaneous power draw"),
            self._power("current power limit", "enforced power limit", "power limit"),
            get(("fb memory usage", "used")),
        )
        self.values = {}

    def _power(self, *keys: str) -> str | None:
        values = (self.values.get((section, key)) for key in keys for section in _POWER)
        return next((value for value in values if whole(value) is not None), None)


class SmiQuery(LineSource):
    cues = ("Attached GPUs", "GPU 0000")

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.reports: dict[str, _Report] = {}

    def read(self, line: Line) -> bool:
        text, stream = line.text, line.speaker.stream
        if text.startswith("Attached GPUs"):
            self._end(stream)
            self.reports[stream] = _Report(line.speaker.host, whole(text.rpartition(":")[2]))
            return True
        if text.startswith("GPU 0") and _GPU.match(text):
            if stream in self.reports and len(self.reports[stream].gpus) >= limits.GPUS:
                self._end(stream)
            started = self.reports.setdefault(stream, _Report(line.speaker.host))
            started.end_gpu()
            started.gpus.append(Gpu(host=started.host, bus_id=bus_id(text)))
            return True
        report = self.reports.get(stream)
        if report is None or not report.gpus:
            return False
        key, colon, value = (part.strip() for part in text.partition(" : "))
        key, gpu = key.lower(), report.gpus[-1]
        # Pastes lose their indentation, so a section lasts until the next heading.
        if not colon:
            report.section = key
        elif key == "gpu uuid":
            gpu.uuid = value
        elif key == "product name":
            gpu.name = value
        elif key == "process id" and (pid := whole(value)):
            gpu.pids.append(pid)
        elif report.section in _SECTIONS and len(report.values) < 100:
            report.values[report.section, key] = value
        return bool(colon)

    def finish(self) -> None:
        for stream in list(self.reports):
            self._end(stream)

    def _end(self, stream: str) -> None:
        if report := self.reports.pop(stream, None):
            report.end_gpu()
            add_listed(self.found, report.gpus, report.attached, "nvidia-smi -q")
