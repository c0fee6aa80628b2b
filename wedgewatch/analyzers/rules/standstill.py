"""Whether histories with no running clock show a job that stands still. Any running job has ops in flight."""

from typing import NamedTuple

from wedgewatch.analyzers.job.groups import GroupView
from wedgewatch.analyzers.job.history import fields
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.report.phrases import who
from wedgewatch.analyzers.rules import silence
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes

LATE_BY = 0.02  # seconds; anything less is the scheduler's noise, or the difference between two hosts' clocks
LATE_TIMES = 3
LATE_SHARE = 0.05  # of the time, and so the chance that dumps of the healthy job would look like these


class Standstill(NamedTuple):
    shown: bool = False
    moving: str = ""  # why the job seems to have been running


def find(waits: Waits) -> Standstill:
    lineup = waits.job.lineup
    if not lineup.processes:
        return Standstill()
    moving = lineup.moving or (_usual_lateness(waits) if _taken_at_any_moment(waits) else "")
    waiting = {
        b.peers
        for process in lineup.processes
        for b in waits.holding_up(process)
        if b.stream or not b.op.overtaken
    }
    lacks_a_rank = any(peer.known for peers in waiting for peer in peers.absent)
    far_behind = any(stream.enqueued > stream.next for stream in waits.gpu_peers.behind.values())
    shown = (
        lineup.dated
        or lacks_a_rank
        or far_behind
        or waits.stopped_short
        or silence.silent_ranks(waits, waits.job.unseen)
    )
    return Standstill(bool(shown) and not moving, moving)


def add_doubts(finding: Finding, waits: Waits, found: Standstill) -> None:
    """Says what the finding has assumed, where nothing else shows that work was stuck."""
    finding.evidence += filter(None, [found.moving])
    if found.shown and not waits.job.lineup.dated and finding.cause is not causes.MISMATCH:
        finding.missing.append("the time of the dumps: the verdict takes it that the job was hanging by then")
        # A rank that was briefly late looks stuck.
        finding.unconfirmed |= finding.cause.kind == "straggler" and _taken_at_any_moment(waits)


def _taken_at_any_moment(waits: Waits) -> bool:
    job = waits.job
    undated = not job.lineup.dated and not any(process.info.dumps for process in job.processes)
    return undated and not any(view.backend.dumps_at_timeout for view in job.groups)


def _usual_lateness(waits: Waits) -> str:
    """Says so if every rank at which the waits end has often kept that group waiting, and always came."""
    free = {actor.process for actor in waits.ends(waits.job.processes) if actor not in waits.blocked}
    late = [
        (process, peers.view)
        for peers in dict.fromkeys(blocked.peers for blocked in waits.blocked.values())
        for process in peers.absent
        if peers.view and process in free and process.recorded
    ]
    firsts = {view: _first_arrivals(view) for view in {view for _, view in late}}
    share = min((_late_share(process, view, firsts[view]) for process, view in late), default=0.0)
    if share < LATE_SHARE:
        return ""
    return (
        f"The waits end at {who(process for process, _ in late)}, for which the others also waited"
        f" {share:.0%} of the time while the job ran. Look there first if it hangs."
    )


def _first_arrivals(view: GroupView) -> dict[int, float]:
    """When each collective was first entered. The group's first is left out: ranks start unevenly."""
    firsts: dict[int, float] = {}
    for process in view.parts:
        for seq, posted in fields(view.ops(process), "seq", "posted"):
            if seq > 1 and posted:
                firsts[seq] = min(firsts.get(seq, posted), posted)
    return firsts


def _late_share(process: ProcessView, view: GroupView, firsts: dict[int, float]) -> float:
    arrivals = [
        (firsts[seq], posted) for seq, posted in fields(view.ops(process), "seq", "posted") if seq in firsts
    ]
    delays = [posted - first for first, posted in arrivals if posted - first >= LATE_BY]
    if len(delays) < LATE_TIMES:
        return 0.0
    return min(sum(delays) / (max(posted for _, posted in arrivals) - min(arrivals)[0]), 1.0)
