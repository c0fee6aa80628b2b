"""`nvidia-smi -q -x`."""

from xml.etree import ElementTree

from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.base import Found, LineSource
from wedgewatch.collectors.sources.prefixes import Line
from wedgewatch.collectors.sources.smi.readings import add_listed, bus_id, sample, whole
from wedgewatch.evidence.gpu import Gpu


class SmiXml(LineSource):
    cues = ("nvidia_smi_log",)

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.lines: dict[str, list[str]] = {}
        self.size = 0

    def read(self, line: Line) -> bool:
        text, stream = line.text, line.speaker.stream
        if (start := text.find("<nvidia_smi_log")) >= 0:
            # Starting at the root leaves out the DOCTYPE, and with it all entities.
            self.lines[stream], self.size, text = [], 0, text[start:]
        if stream not in self.lines or self.size > limits.DOCUMENT_CHARACTERS:
            return False
        inside, end, _ = text.partition("</nvidia_smi_log>")
        self.lines[stream].append(inside + end)
        self.size += len(inside)
        if end:
            try:
                self._read_log(ElementTree.fromstring("\n".join(self.lines.pop(stream))), line.speaker.host)
            except (ElementTree.ParseError, ValueError) as error:
                self.found.complain(f"nvidia-smi's XML is damaged ({error})")
        return True

    def finish(self) -> None:
        if self.lines:
            self.found.complain("nvidia-smi's XML is cut short")

    def _read_log(self, log: ElementTree.Element, host: str) -> None:
        gpus = [
            Gpu(
                uuid=gpu.findtext("uuid", "").strip(),
                host=host,
                name=gpu.findtext("product_name", "").strip(),
                bus_id=bus_id(gpu.get("id")),
                mig=gpu.findtext("mig_mode/current_mig", "").strip() == "Enabled",
                pids=[pid for each in gpu.findall("processes/process_info/pid") if (pid := whole(each.text))],
                samples=sample(
                    gpu.findtext("utilization/gpu_util"),
                    gpu.findtext("utilization/memory_util"),
                    _xml_power(gpu, "power_draw", "average_power_draw", "instant_power_draw"),
                    _xml_power(gpu, "current_power_limit", "enforced_power_limit", "power_limit"),
                    gpu.findtext("fb_memory_usage/used"),
                ),
            )
            for gpu in log.findall("gpu")
        ]
        add_listed(self.found, gpus, whole(log.findtext("attached_gpus")), "nvidia-smi XML")


def _xml_power(gpu: ElementTree.Element, *tags: str) -> str | None:
    values = (gpu.findtext(f"{era}power_readings/{tag}") for tag in tags for era in ("gpu_", ""))
    return next((value for value in values if whole(value) is not None), None)
