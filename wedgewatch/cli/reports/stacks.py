"""Processes folded by the stack of the thread that matters."""

from collections import defaultdict
from typing import NamedTuple

from wedgewatch.analyzers import frames
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import Member
from wedgewatch.analyzers.phrases import short_site
from wedgewatch.evidence.stacks import Frame, Stack
from wedgewatch.evidence.verdict import ProcessVerdict, Verdict

MOST_STACKS, MOST_FRAMES, MOST_THREADS = 12, 60, 8
_LONGEST_NAME = 160
_ROLES = ("culprit", "waiter", "bystander")


class Step(NamedTuple):
    function: str
    site: str
    own: bool  # the program's, not a library's


class Folded(NamedTuple):
    lines: list[ProcessVerdict]
    steps: tuple[Step, ...]
    other_threads: dict[str, tuple[Step, ...]]  # of a culprit, one of which may hold what it waits for

    @property
    def top(self) -> Step:
        return next((step for step in self.steps if step.own), self.steps[0])


def fold(job: Job, verdict: Verdict) -> list[Folded]:
    lines = {line.id: line for line in verdict.processes}
    alike: dict[tuple[str, tuple[Step, ...]], list[Member]] = defaultdict(list)
    for member in job.members:
        stack = member.stack() or _most_sampled(member)
        if stack and stack.frames:
            alike[lines[member.id].role, _steps(stack)].append(member)
    folded = [
        Folded([lines[m.id] for m in members], steps, _others(members[0]) if role == "culprit" else {})
        for (role, steps), members in alike.items()
    ]
    return sorted(folded, key=lambda each: (_ROLES.index(each.lines[0].role), each.lines[0].rank is None))


def _most_sampled(member: Member) -> Stack | None:
    samples = member.process.profile.samples if member.process.profile else []
    return max(samples, key=lambda sample: sample.count).stack if samples else None


def _steps(stack: Stack) -> tuple[Step, ...]:
    return tuple(map(_step, stack.frames[:MOST_FRAMES]))


def _step(frame: Frame) -> Step:
    site = short_site(frame.site if frame.line else frame.file)
    return Step(frame.function[:_LONGEST_NAME], site, frames.user_frame(Stack([frame])) is not None)


def _others(member: Member) -> dict[str, tuple[Step, ...]]:
    main = member.stack()
    dump = next((dump for dump in member.process.dumps if any(each is main for each in dump.stacks)), None)
    stacks = (
        [stack for stack in dump.stacks if stack is not main and frames.user_frame(stack)] if dump else []
    )
    return {stack.thread_name or stack.thread_id: _steps(stack) for stack in stacks[:MOST_THREADS]}
