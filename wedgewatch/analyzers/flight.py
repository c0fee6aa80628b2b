"""The verdict on flight-recorder dumps that show no stuck work."""

from wedgewatch.analyzers import stacks_only
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import Member
from wedgewatch.analyzers.phrases import count, fold_waits
from wedgewatch.analyzers.strands import Strands
from wedgewatch.evidence.history import FLIGHT_RECORDER

_AGAIN = "If the job hangs, dump every rank again while it does, and add `py-spy dump` of each."


def applies(job: Job) -> bool:
    sources = {member.recording.source for member in job.members if member.recorded}
    return sources == {FLIGHT_RECORDER} and not job.evidence.known_stalled


def may_be_passing(culprits: list[Member]) -> bool:
    """gloo dumps are taken by hand at any moment. With no time, a rank that was briefly late looks stuck."""
    return any(
        member.recording.timeless
        and not member.process.dumps
        and all(group.backend == "gloo" for group in member.recording.groups)
        for member in culprits
        if member.recording.source == FLIGHT_RECORDER
    )


def judge(strands: Strands) -> Finding:
    job = strands.job
    if any(member.process.dumps or member.process.profile for member in job.members):
        return stacks_only.judge(job)  # a rank can hang where the flight recorder sees nothing
    level = all(len({view.entered(member) for member in view.parts}) == 1 for view in job.groups)
    if strands.blocked:
        waits = fold_waits(job, strands.blocked.values(), most=2)
        summary = f"Ops were in flight, as in any running job, and the dumps don't show them stuck: {waits}."
        finding = Finding("inconclusive", "in_flight", "weak", summary)
        finding.missing.append("a sign that these ops don't finish, such as a timeout in a log")
    elif not level:
        summary = "No op was pending, but the ranks had got unequally far when their dumps were taken."
        finding = Finding("inconclusive", "in_flight", "weak", summary)
    elif job.unseen or not any(member.recording.ops for member in job.members):
        finding = Finding("inconclusive", "nothing_pending", "weak", "These dumps hold no pending op.")
    else:
        ranks = count(sum(member.recorded for member in job.members), "rank")
        summary = f"Every op in the dumps of {ranks} has finished, and no rank is behind."
        finding = Finding("healthy", "nothing_pending", "weak", summary)
    finding.next_steps.append(_AGAIN)
    return finding
