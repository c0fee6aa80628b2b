"""nvidia-smi's default table, and the columns of `nvidia-smi dmon`."""

import re

from wedgewatch.collectors.sources.base import Found, LineSource
from wedgewatch.collectors.sources.gpu_readings import BUS_ID, add_gpu, bus_id, sample, whole
from wedgewatch.collectors.sources.prefixes import Line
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


class SmiDmon(LineSource):
    cues = ("gtemp", "# gpu", "# Idx")

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.columns: dict[str, list[str]] = {}

    def read(self, line: Line) -> bool:
        if not self.columns and "gpu" not in line.text:
            return False
        cells = line.text.lstrip("#").replace(",", " ").split()
        if "gpu" in cells[:3] and ("sm" in cells or "pwr" in cells) and "pid" not in cells:
            self.columns[line.speaker.stream] = cells
            return True
        columns = self.columns.get(line.speaker.stream, [])
        row = dict(zip(columns, cells, strict=False))
        if len(cells) != len(columns) or (index := whole(row.get("gpu"))) is None:
            return False
        samples = sample(row.get("sm"), row.get("mem"), row.get("pwr"), None, row.get("fb"))
        add_gpu(self.found, Gpu(host=line.speaker.host, index=index, samples=samples))
        self.found.recognise("nvidia-smi dmon")
        return True

    def finish(self) -> None:
        if self.columns and not self.found.gpus:
            self.found.complain("no row fits the header of `nvidia-smi dmon`")
