"""The columns of `nvidia-smi dmon`."""

from wedgewatch.collectors.sources.base import Found, LineSource
from wedgewatch.collectors.sources.prefixes import Line
from wedgewatch.collectors.sources.smi.readings import add_gpu, sample, whole
from wedgewatch.evidence.gpu import Gpu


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
