"""One timeline for all processes, however they were read.

Each process has its own clock and was read at its own moment. `ProcessView.moment` converts a time on that
clock, once, to seconds before the latest reading.
"""

from typing import NamedTuple

HEARTBEAT_PERIOD = 0.5  # seconds, as in the ring's layout
FROZEN_AFTER = 1.0  # seconds; a wait this old would be the same in two reads a second apart
SILENT_AFTER = 2.0  # seconds without a heartbeat
NEWS_ERROR = 1.0  # seconds; another host's summary is older than its arrival shows, by a round at each end
PHASE_FACTOR = 3  # times `stall_after`, for which everything may stand still in an adapter's phase


class Moment(NamedTuple):
    """Between `ago` and `ago + error` seconds before the latest reading. A host's moments share an error."""

    ago: float
    error: float = 0.0
    host: str = ""

    def later_by(self, seconds: float) -> "Moment":
        return self._replace(ago=self.ago - seconds)


def surely_before(first: Moment, second: Moment, by: float = 0.0) -> bool:
    """Whether `first` came more than `by` seconds before `second`, whatever the errors are."""
    return first.ago > second.ago + by + (0.0 if first.host == second.host else second.error)
