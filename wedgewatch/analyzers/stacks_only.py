"""The verdict on processes of which there are only stacks and states."""

from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.phrases import sentence, verb, who


def judge(job: Job) -> Finding:
    stopped = [member for member in job.members if member.stopped]
    if stopped and len(stopped) < len(job.members):
        summary = sentence(f"{who(stopped)} {verb(stopped, 'is', 'are')} stopped")
        return Finding("straggler", "stopped", "weak", summary, stopped)
    finding = Finding("inconclusive", "no_rings", "weak", "Stacks alone don't show a wedge here.")
    finding.missing.append("rings: start the job under `wedgewatch run`")
    return finding
