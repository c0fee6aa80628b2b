"""nvidia-smi's CSV, from --query-gpu and --query-compute-apps, with or without units and header."""

import csv
import re

from wedgewatch.collectors.sources.base import Found, LineSource
from wedgewatch.collectors.sources.prefixes import Line
from wedgewatch.collectors.sources.smi.readings import BUS_ID, add_gpu, bus_id, number, sample, whole
from wedgewatch.evidence.gpu import Gpu

_TELLING = ("utilization.gpu", "utilization.memory", "power.draw", "memory.used", "gpu_uuid", "gpu_bus_id")
_HEADER = re.compile("|".join(map(re.escape, _TELLING)), re.IGNORECASE)
_POWER = ("power.draw", "power.draw.average", "power.draw.instant")
_CAP = ("enforced.power.limit", "power.limit")
_BY_UNIT = {"%": ("utilization.gpu", "utilization.memory"), "W": ("power.draw", "power.limit")}
_WITH_UNIT = re.compile(r"[\d.]+ (%|W|MiB)")
_BARE_ROW = re.compile(r"(?:(?:[\d./: ]+|NVIDIA [\w -]+|GPU-[\w-]+|\[[\w/ ]+\]), ){2,}[\d.]+")
_LONGEST = 100_000


class SmiCsv(LineSource):
    cues = ("utilization.", "power.draw", "gpu_uuid", " %, ")

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.headers: dict[str, tuple[str, list[str]]] = {}

    def read(self, line: Line) -> bool:
        text = line.text
        if len(text) > _LONGEST:
            return False
        if _HEADER.search(text) and "--" not in text:
            delimiter = max(",;\t|", key=text.count)
            columns = [cell.partition("[")[0].strip().lower() for cell in _cells(text, delimiter)]
            if any(column in _TELLING for column in columns):
                self.headers[line.speaker.stream] = delimiter, columns
                return True
        if header := self.headers.get(line.speaker.stream):
            delimiter, columns = header
            cells = _cells(text, delimiter)
            if len(cells) >= len(columns):
                return self._add(dict(zip(columns, cells, strict=False)), line)
            if 2 * len(cells) >= len(columns) > 2:
                self.found.complain("a row of nvidia-smi's CSV is cut short, and was left out")
        elif " %" in text and (row := _name_by_units(_cells(text, ","))):
            self.found.complain(
                "the CSV has no header, so its columns were taken in the usual order: "
                "GPU before memory utilisation, and power before its cap"
            )
            return self._add(row, line)
        elif line.number == 1 and len(text) < 300 and _BARE_ROW.fullmatch(text):
            self.found.complain(
                "a CSV with neither header nor units can't be read: if it is nvidia-smi's, "
                "put the fields of --query-gpu in its first line"
            )
        return False

    def finish(self) -> None:
        if self.headers and not self.found.gpus:
            # --query-compute-apps prints only its header for an idle GPU.
            self.found.recognise("nvidia-smi CSV")
            self.found.complain("nvidia-smi's CSV has a header and no rows")

    def _add(self, row: dict[str, str], line: Line) -> bool:
        def first(*names: str) -> str | None:
            return next((row[name] for name in names if number(row.get(name)) is not None), None)

        uuid = row.get("uuid") or row.get("gpu_uuid", "")
        gpu = Gpu(
            uuid=uuid if uuid.startswith("GPU-") else "",
            host=line.speaker.host,
            index=whole(row.get("index")),
            name=row.get("name") or row.get("gpu_name", ""),
            bus_id=bus_id(row.get("pci.bus_id") or row.get("gpu_bus_id")),
            mig=row.get("mig.mode.current") == "Enabled",
            pids=[pid] if (pid := whole(row.get("pid"))) else [],
            samples=sample(
                row.get("utilization.gpu"),
                row.get("utilization.memory"),
                first(*_POWER),
                first(*_CAP),
                row.get("memory.used"),
            ),
        )
        if not gpu.samples and not gpu.uuid and not gpu.bus_id:
            return False
        if gpu.index is None and not gpu.uuid and not gpu.bus_id:
            self.found.complain("the CSV has no index, uuid or bus id, so its rows count as one GPU's")
        add_gpu(self.found, gpu)
        self.found.recognise("nvidia-smi CSV")
        return True


def _cells(text: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def _name_by_units(cells: list[str]) -> dict[str, str]:
    row: dict[str, str] = {}
    for cell in cells:
        if unit := _WITH_UNIT.fullmatch(cell):
            if name := next((name for name in _BY_UNIT.get(unit[1], ()) if name not in row), None):
                row[name] = cell
        elif cell.startswith("GPU-"):
            row["uuid"] = cell
        elif re.match(BUS_ID, cell):
            row["pci.bus_id"] = cell
        elif cell.isdecimal() and not row.keys() - {"uuid", "pci.bus_id"}:
            row["index"] = cell
    units = sum(bool(_WITH_UNIT.fullmatch(cell)) for cell in cells)
    return row if "utilization.gpu" in row and units > 1 else {}
