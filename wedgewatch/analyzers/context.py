"""The evidence that goes with any verdict: clocks, counts, histories, GPUs, notes and gaps."""

from wedgewatch.analyzers import agreement, channel_counts, histories, lateness, other_hosts
from wedgewatch.analyzers.clock import Clock
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.gpu import describe_gpu
from wedgewatch.analyzers.member import Member
from wedgewatch.analyzers.phrases import at, count, duration, sentence, who
from wedgewatch.analyzers.strands import Strands

MOST_LINES = 4


def add(strands: Strands, clocks: list[Clock], finding: Finding) -> list[str]:
    """Completes the finding, and returns the warnings."""
    job = strands.job
    calm = finding.verdict in ("healthy", "idle")
    comparison = histories.compare(job)
    runs = agreement.disagreements(job)
    # The earliest, which may be where it all began, and the latest.
    differing = [run.describe() for run in runs[:1] + runs[1:][1 - MOST_LINES :]]
    if comparison.first and not finding.difference:
        finding.difference = comparison.first.as_difference()
    if calm:
        warnings = [*other_hosts.gaps(job), *differing, *comparison.differences]
        warnings += lateness.warnings(job) if finding.verdict == "healthy" else []
    else:
        warnings = []
        finding.evidence += other_hosts.gaps(job)
        finding.evidence += [f"Before the wedge, {line}" for line in differing[:1]] + differing[1:]
        finding.evidence += [
            line for line in comparison.differences if line.partition(": ")[2] not in finding.summary
        ]
        finding.evidence += _wedge_lines(strands, clocks, finding)
        finding.ruled_out += filter(None, [comparison.identical, _nobody_gone(strands)])
    finding.evidence += agreement.lone_values(job)
    finding.evidence += _gpu_lines(strands, finding) + _note_lines(job.members) + job.evidence.findings
    finding.missing += _gaps(strands)
    if job.evidence.constructed:
        finding.evidence.append("This specimen was constructed, not recorded.")
    return warnings


def _wedge_lines(strands: Strands, clocks: list[Clock], finding: Finding) -> list[str]:
    job = strands.job
    waits = [blocked for blocked in strands.blocked.values() if blocked.frozen]
    lines = [
        f"{f'Replica {clock.replica}: ' if clock.replica else ''}{count(clock.pending, 'request')} pending,"
        f" and no progress for {duration(clock.stalled_for)}."
        for clock in clocks
        if clock.stalled_for is not None and clock.stalled_for >= 1
    ][:MOST_LINES]
    for member in finding.culprits[:MOST_LINES]:
        for raised in member.recording.raised:
            if raised.text not in finding.summary and not member.failure:
                lines.append(sentence(f"{who([member])} is handling {raised.text}, raised{at(raised.site)}"))
    boundary = channel_counts.first_boundary(job, waits)
    # Behind a straggler the counts part at innocent stages too.
    if boundary and (finding.verdict != "straggler" or boundary.stage in finding.culprits):
        lines.append(boundary.text)
    for view in list(dict.fromkeys(blocked.need.view for blocked in waits if blocked.need.seq))[:MOST_LINES]:
        if view is not None:
            counts: dict[int, list[Member]] = {}
            for member in view.parts:
                counts.setdefault(view.entered(member), []).append(member)
            if len(counts) > 1:
                sides = ", ".join(
                    f"{n:,} by {who(counts[n])}" for n in sorted(counts, reverse=True)[:MOST_LINES]
                )
                lines.append(f"Collectives entered on {view.title}: {sides}.")
    return lines + channel_counts.count_lines(job, waits)


def _nobody_gone(strands: Strands) -> str:
    members = strands.job.members
    fine = (
        all(member.state in ("running", "sleeping", "disk") for member in members) and not strands.job.unseen
    )
    return f"A dead or stopped process: all {len(members)} are alive." if fine and len(members) > 1 else ""


def _gpu_lines(strands: Strands, finding: Finding) -> list[str]:
    job = strands.job
    gpus = job.evidence.gpus
    own = [gpu for member in (*finding.culprits, *job.members) for gpu in job.gpus.of(member.process)]
    shown = {id(gpu): gpu for gpu in (*(gpu for gpu in gpus if gpu.faults), *(own or gpus))}
    return [line for gpu in list(shown.values())[:8] for line in (describe_gpu(gpu), *gpu.faults[:2])]


def _note_lines(members: list[Member]) -> list[str]:
    alike: dict[str, list[Member]] = {}
    for member in members:
        latest = {note.name: note.value for note in member.recording.notes}
        if latest:
            alike.setdefault(", ".join(f"{name} = {value}" for name, value in latest.items()), []).append(
                member
            )
    return [f"Notes of {who(them)}: {notes}." for notes, them in list(alike.items())[:MOST_LINES]]


def _gaps(strands: Strands) -> list[str]:
    job = strands.job
    off: dict[str, list[Member]] = {}
    for member in job.members:
        for part, reason in member.recording.switched_off.items():
            off.setdefault(f"{part} is off: {reason}", []).append(member)
    lines = [f"{text} ({who(members)})" for text, members in off.items()]
    elsewhere = job.evidence.elsewhere
    if job.unseen:
        why = "on another host, not hooked, or not started"
        if elsewhere and elsewhere.overall:
            why = "on other hosts, where the host that reads them all finds no wedge"
        lines.append(f"the record of {who(job.unseen)}: {why}")
    if elsewhere and elsewhere.lost:
        lines.append(f"the news of other hosts: {elsewhere.lost}")
    return lines + job.evidence.missing
