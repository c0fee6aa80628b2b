"""The evidence that goes with any verdict: clocks, counts, histories, GPUs, notes and gaps."""

from wedgewatch.analyzers.compare import agreement, channels, histories, lateness
from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job.clock import Clock
from wedgewatch.analyzers.job.gpus import describe_gpu
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.report import probes, quotes, undecided
from wedgewatch.analyzers.report.phrases import at, count, duration, sentence, who, who_is
from wedgewatch.analyzers.report.processes import by_place
from wedgewatch.analyzers.rules import other_hosts, queues
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.verdict import WEDGES

MOST_LINES = 4
MOST_PLACES = 8


def add(waits: Waits, clocks: list[Clock], finding: Finding) -> list[str]:
    """Completes the finding, and returns the warnings."""
    job = waits.job
    well = finding.cause.kind in ("healthy", "idle")
    is_wedge = finding.cause.kind in WEDGES
    comparison = histories.compare(job)
    runs = agreement.disagreements(job)
    # The earliest, which may be where it all began, and the latest.
    differing = [run.describe() for run in runs[:1] + runs[1:][1 - MOST_LINES :]]
    if comparison.first and not finding.difference:
        finding.difference = comparison.first.as_difference()
    if well:
        warnings = [*other_hosts.gaps(job), *differing, *comparison.differences]
        warnings += lateness.warnings(job) if finding.cause is not causes.NO_WORK else []
        finding.evidence += probes.snapshot_lines(job)
    else:
        warnings = []
        finding.evidence += other_hosts.gaps(job)
        finding.evidence += [f"Before the wedge, {line}" for line in differing[:1]] + differing[1:]
        finding.evidence += [
            line for line in comparison.differences if line.partition(": ")[2] not in finding.summary
        ]
        finding.evidence += probes.races(job) if is_wedge else []
        finding.evidence += probes.snapshot_lines(job) + _wedge_lines(waits, clocks, finding)
        has_histories = job.shows.every_op or not job.evidence.logged_ops  # a log has only the last op
        # Ranks may differ in calls that no history holds.
        may_differ = finding.cause is causes.MISMATCH or (
            finding.cause is causes.CYCLE and not finding.culprits
        )
        agree = has_histories and not may_differ
        finding.ruled_out += filter(None, [comparison.identical if agree else "", _nobody_gone(waits)])
        finding.ruled_out += job.ras.ruled_out + probes.ruled_out(job)
    finding.evidence += [
        line for line in quotes.lines(job) if line[:-1].lower() not in finding.summary.lower()
    ]
    finding.evidence += _stack_lines(waits) + agreement.lone_values(job)
    finding.evidence += _gpu_lines(waits, finding) + _note_lines(job.processes) + job.evidence.findings
    finding.missing += _gaps(waits) + (
        _stacks_to_take(waits, finding) if finding.cause.kind != "idle" else []
    )
    if job.evidence.constructed:
        finding.evidence.append("This specimen was constructed, not recorded.")
    return warnings if is_wedge else warnings + probes.races(job)


def _wedge_lines(waits: Waits, clocks: list[Clock], finding: Finding) -> list[str]:
    job = waits.job
    waiting = [blocked for blocked in waits.blocked.values() if blocked.frozen]
    lines = [_clock_line(clock) for clock in clocks if (clock.stalled_for or 0) >= 1 and not clock.coarse]
    del lines[MOST_LINES:]
    lines += [line for line in map(queues.describe, clocks) if line not in finding.summary][:MOST_LINES]
    lines += filter(None, map(_backlog_line, job.processes))
    for process in finding.culprits[:MOST_LINES]:
        for raised in process.recording.raised:
            if raised.text not in finding.summary and not process.failure:
                lines.append(sentence(f"{who([process])} is handling {raised.text}, raised{at(raised.site)}"))
        for dead in process.recording.dead_threads:
            if f'"{dead.name}"' not in finding.summary:
                fate = f"died of {dead.error}{at(dead.site)}, {duration(process.age(dead.at))} ago"
                lines.append(f'The thread "{dead.name}" of {who([process])} {fate}.')
    boundary = channels.first_boundary(waits.streams, waiting)
    # Behind a straggler the counts part at innocent stages too.
    if boundary and (finding.cause.kind != "straggler" or boundary.stage in finding.culprits):
        lines.append(boundary.text)
    views = dict.fromkeys(blocked.peers.view for blocked in waiting if blocked.peers.seq)
    for view in filter(None, list(views)[:MOST_LINES]):
        if len(counts := grouped((view.entered(process), process) for process in view.parts)) > 1:
            sides = "; ".join(f"{n:,} by {who(counts[n])}" for n in sorted(counts, reverse=True)[:MOST_LINES])
            lines.append(f"Collectives entered on {view.title}: {sides}.")
    return lines + channels.count_lines(waits.streams, waiting)


def _clock_line(clock: Clock) -> str:
    pending = f"{count(clock.pending, 'request')} pending"
    pending = f"no request is counted as pending, but {clock.owed}" if clock.owed else pending
    stall = f"{pending}, and no progress" if clock.requests or clock.owed else "no step has finished"
    lead = f"replica {clock.replica}: " if clock.replica else ""
    return sentence(f"{lead}{stall} for {duration(clock.stalled_for or 0)}")


def _backlog_line(process: ProcessView) -> str:
    if (backlog := process.status.backlog) is None:
        return ""
    place = f"port {backlog.port}" if backlog.port else "the socket"
    oldest = f", the oldest for {duration(backlog.waited)}" if backlog.waited else ""
    return (
        f"The kernel holds {count(backlog.connections, 'connection')} at {place} of {who([process])}{oldest}."
    )


def _stack_lines(waits: Waits) -> list[str]:
    """Where the processes are of which there are only stacks, the largest group first."""
    alike = by_place(waits, (p for p in waits.job.processes if p.needed and not p.shows.every_wait))
    lines = []
    for doing, them in alike[:MOST_PLACES]:
        looks = min(process.series.steady_for for process in them)
        steady = f", in the last {looks} samples" if looks > 1 else ""
        if all(process.series.profiled for process in them):
            steady = f", for {min(process.series.share for process in them):.0%} of a profile"
        lines.append(sentence(f"{who_is(them)} {doing}{steady}"))
    more = len(alike) - MOST_PLACES
    return lines + [f"The other processes are at {more} more places."] * (more > 0)


def _stacks_to_take(waits: Waits, finding: Finding) -> list[str]:
    job = waits.job
    with_stacks = [process for process in job.ranks if process.series.stack]
    if any(process.recorded for process in job.processes):
        return job.lineup.gaps
    if undecided.is_over(job) or job.evidence.runs > 1:
        return []
    if not job.processes and job.evidence.tokens:
        return ["the server's processes: none that this check may look at listens on that port"]
    if not any(process.known for process in job.ranks):
        return ["stacks of the ranks: `py-spy dump --native --pid PID` for each"]
    gaps = []
    unread = (process for process in job.ranks if not (process.series.stack or process.gone))
    if blind := [p for p in unread if not (p.info.dumps and p.info.dumps[-1].error)]:
        gaps.append(f"the stack of {who(blind)}; `py-spy dump --nonblocking` reads a stopped process")
    if with_stacks and not (job.evidence.known_stalled or finding.alarm):
        if all(len(process.series.stacks) < 2 and not process.series.profiled for process in with_stacks):
            gaps.append("more dumps, some seconds apart, which would show whether the ranks move")
        elif finding.cause.kind == "inconclusive":
            gaps.append("a sign that work is pending and doesn't advance, such as a timeout in a log")
    return gaps


def _nobody_gone(waits: Waits) -> str:
    processes = waits.job.processes
    if waits.job.unseen or any(process.state not in ("running", "sleeping", "disk") for process in processes):
        return ""
    return f"A dead or stopped process: all {len(processes)} are alive." * (len(processes) > 1)


def _gpu_lines(waits: Waits, finding: Finding) -> list[str]:
    job = waits.job
    gpus = job.evidence.gpus
    infos = [process.info for process in (*finding.culprits, *job.processes)]
    own = [gpu for info in infos for gpu in (*job.gpus.helping(info), *job.gpus.of(info))]
    shown = {id(gpu): gpu for gpu in (*(gpu for gpu in gpus if gpu.faults), *(own or gpus))}
    return [line for gpu in list(shown.values())[:8] for line in (describe_gpu(gpu), *gpu.faults[:2])]


def _note_lines(processes: list[ProcessView]) -> list[str]:
    latest = {
        p: {note.name: note.value for note in p.recording.notes} for p in processes if p.recording.notes
    }
    alike = grouped((", ".join(f"{name} = {value}" for name, value in latest[p].items()), p) for p in latest)
    return [f"Notes of {who(them)}: {notes}." for notes, them in list(alike.items())[:MOST_LINES]]


def _gaps(waits: Waits) -> list[str]:
    job = waits.job
    off = grouped(
        (part, process) for process in job.processes for part in process.recording.switched_off.items()
    )
    lines = [f"{part} is off: {reason} ({who(processes)})" for (part, reason), processes in off.items()]
    elsewhere, ops = job.evidence.elsewhere, job.evidence.logged_ops
    ranked = [process for process in job.processes if process.rank is not None]
    if ops and ranked and not job.size_is_stated:
        lines.append(f"the number of ranks: one above {ranked[-1].rank} that logged nothing can't be seen")
    if job.unseen:
        why = "no log line, dump or stack"
        if job.shows.whole_host:
            why = "on another host, not hooked, or not started"
        if elsewhere and elsewhere.overall:
            why = "on other hosts, where the host that reads them all finds no wedge"
        lines.append(f"the record of {who(job.unseen)}: {why}")
    if elsewhere and elsewhere.lost:
        lines.append(f"the news of other hosts: {elsewhere.lost}")
    return lines + probes.gaps(job) + job.evidence.missing
