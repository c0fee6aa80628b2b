"""Whether the waits in the dumps are of a kind that the job has been through before, and come out of."""

from wedgewatch.collectors.sources.flight.lineup import Traces
from wedgewatch.collectors.sources.flight.trace import Trace
from wedgewatch.collectors.sources.flight.waits import Waits
from wedgewatch.evidence.ranks import name_ranks

LATE_SECONDS = 0.02  # anything less is the scheduler's noise, or the difference between two hosts' clocks
LEAST_TIMES = 3
LEAST_SHARE = 0.05  # of the time, and so the chance that dumps of the healthy job would look like these


def usual_lateness(traces: Traces, waits: Waits) -> str:
    """Says so if every rank at which the waits end has often kept that group waiting. Otherwise empty."""
    held = {each.lane: each for each in waits.held_by.values()}.values()
    free = [trace for trace in traces.of.values() if trace not in waits.held_by]
    ends = [
        (trace, each.op.group) for each in held for trace in free if waits.has_begun(trace, each) is False
    ]
    firsts = {name: _first_arrivals(traces, name) for name in {name for _, name in ends}}
    shares = [_late_share(trace, name, firsts[name]) for trace, name in ends]
    if not shares or min(shares) < LEAST_SHARE:
        return ""
    return (
        f"The waits end at {name_ranks(trace.rank for trace, _ in ends)}, for which the others also waited"
        f" {min(shares):.0%} of the time while the job ran. Look there first if it hangs."
    )


def _first_arrivals(traces: Traces, group: str) -> dict[int, float]:
    """When each collective was first entered. The group's first is left out: ranks start unevenly."""
    firsts: dict[int, float] = {}
    for trace in traces.of.values():
        for seq, op in trace.collectives.get(group, {}).items():
            if seq > 1 and op.posted:
                firsts[seq] = min(firsts.get(seq, op.posted), op.posted)
    return firsts


def _late_share(trace: Trace, group: str, firsts: dict[int, float]) -> float:
    ops = [op for op in trace.collectives.get(group, {}).values() if op.seq in firsts]
    delays = [delay for op in ops if (delay := op.posted - firsts[op.seq]) >= LATE_SECONDS]
    if len(delays) < LEAST_TIMES:
        return 0.0
    span = max(op.posted for op in ops) - min(firsts[op.seq] for op in ops)
    return min(sum(delays) / span, 1.0)
