"""A saved copy of the /metrics page of vLLM or SGLang."""

import re

from wedgewatch.collectors.sources.base import Found, LineSource
from wedgewatch.collectors.sources.prefixes import Line

_METRIC = re.compile(r"(vllm|sglang)[:_](\w+)(\{.*\})? ([\d.e+]{1,24})(?: \d+)?$")
_GAUGES = {
    "num_requests_running": "running",
    "num_running_reqs": "running",
    "num_requests_waiting": "waiting",
    "num_queue_reqs": "waiting",
}


class EngineMetrics(LineSource):
    cues = ("num_requests_", "num_running_reqs", "num_queue_reqs")

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.gauges: dict[str, dict[str, int]] = {"running": {}, "waiting": {}}

    def read(self, line: Line) -> bool:
        metric = _METRIC.match(line.text[:2000])
        if metric and metric[2] in _GAUGES:
            series = self.gauges[_GAUGES[metric[2]]]
            count = metric[4].partition(".")[0]
            if count.isdecimal() and len(series) < 10_000:
                series[metric[3] or ""] = int(count)
                self.found.recognise("engine metrics")
        return False

    def finish(self) -> None:
        if any(self.gauges.values()):
            # Each stage of a pipeline counts the same requests.
            running, waiting = (max(series.values(), default=0) for series in self.gauges.values())
            self.found.pending = running + waiting
            self.found.note(
                "metrics",
                f"The metrics show {running} running and {waiting} waiting; they freeze in a wedge.",
            )
