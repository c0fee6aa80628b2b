"""nvidia-smi's default table."""

import re

from wedgewatch.collectors.sources.base import Found, LineSource
from wedgewatch.collectors.sources.prefixes import Line
from wedgewatch.collectors.sources.smi.readings import BUS_ID, add_gpu, bus_id, sample
from wedgewatch.evidence.gpu import Gpu

_IDENTITY = re.compile(rf"\| ?(\d{{1,3}}) ([^|]*?) (?:On|Off|N/A|ERR!) ?\| ?({BUS_ID})")
_READINGS = re.compile(r"\|[^|]*? (\S+) / ([^\s|]+) ?\| ?([^\s|]+)[^|]*\| ?(\S+)")
_PROCESS = re.compile(r"\| ?(\d{1,3}) (?:\S+ \S+ )?(\d{1,9}) (?:C|M|C\+G|M\+C) ")


class SmiTable(LineSource):
    cues = ("NVIDIA-SMI", "MiB /", "device handle for")

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.current: dict[str, Gpu] = {}
        self.awaiting_readings: set[str] = set()

    def read(self, line: Line) -> bool:
        text, host, stream = line.text, line.speaker.host, line.speaker.stream
        if "Unable to determine the device handle for" in text and (bus := bus_id(text)):
            add_gpu(self.found, Gpu(host=host, bus_id=bus, faults=["nvidia-smi can't reach it"]))
            self.found.recognise("nvidia-smi")
        if not text.startswith("|") or len(text) > 300:
            return False
        text = " ".join(text.split())
        if row := _IDENTITY.match(text):
            seen = Gpu(host=host, index=int(row[1]), name=row[2], bus_id=bus_id(row[3]))
            self.current[stream] = add_gpu(self.found, seen)
            self.awaiting_readings.add(stream)
            self.found.recognise("nvidia-smi")
        elif (gpu := self.current.get(stream)) is None:
            return "NVIDIA-SMI" in text
        elif stream in self.awaiting_readings and (row := _READINGS.match(text)):
            self.awaiting_readings.discard(stream)
            samples = sample(row[4], None, row[1], row[2], row[3])
            faults = ["nvidia-smi shows ERR! for it"] if "ERR!" in text else []
            add_gpu(self.found, Gpu(host=host, index=gpu.index, samples=samples, faults=faults))
        elif text == "| | | Enabled |":
            gpu.mig = True
        elif row := _PROCESS.match(text):
            add_gpu(self.found, Gpu(host=host, index=int(row[1]), pids=[int(row[2])]))
        return True

    def finish(self) -> None:
        if self.awaiting_readings:
            self.found.complain("nvidia-smi's table is cut short")
