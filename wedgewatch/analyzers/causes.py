"""Why a live process isn't keeping up."""

import re
from collections import Counter
from dataclasses import dataclass, field

from wedgewatch.analyzers import frames
from wedgewatch.analyzers.gpu import gpu_state
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.member import FROZEN_AFTER, Member
from wedgewatch.analyzers.phrases import at, duration, listed, short_site
from wedgewatch.evidence.stacks import SampledStack, Stack

ONE_CALL_SHARE = 0.8
THROTTLED_SHARE = 0.8  # of the time ready to run and given no CPU
SWAPPING_FAULTS_PER_S = 50
_TORCH_COMPUTE = re.compile(r"(?:^|/)torch/(?!distributed/|utils/data/)|torchinductor")
_PARKED = {"lock": "waiting on a lock", "queue": "waiting on a queue", "disk": "waiting on a disk"}


@dataclass
class Cause:
    name: str
    doing: str  # completes "rank 1 is ..."
    site: str = ""
    may_pass: bool = False
    evidence: list[str] = field(default_factory=list)


def cause_of(job: Job, member: Member, thread: int | None = None) -> Cause:
    cause = _first_that_fits(job, member, thread)
    cause.site = cause.site or where(member, thread)
    if line := _where_time_goes(member, thread):
        cause.evidence.append(line)
    return cause


def _first_that_fits(job: Job, member: Member, thread: int | None) -> Cause:
    recording, status = member.recording, member.process.status
    samples = _samples(member, thread)
    doing = _activity(member, thread, samples)
    stamp = member.stamped_waits.get(member.working_thread if thread is None else thread)
    if member.stopped:
        return Cause("stopped", "stopped" if member.state == "stopped" else "held by a debugger")
    if member.placeholder:
        return Cause("never_arrived", "yet to arrive")
    if not recording.waits and (unstarted := _unstarted(job, member)):
        return unstarted
    if recording.source != "ring" and not member.process.dumps and not samples and not stamp:
        # Another tool's record shows only that it hasn't come, and where it was last.
        return Cause("absent", "absent, and last seen" if where(member, thread) else "absent")
    if recording.gc_since and member.age(recording.gc_since) >= FROZEN_AFTER:
        return Cause(
            "gc", f"{duration(member.age(recording.gc_since))} into a garbage collection", may_pass=True
        )
    if doing == "compiling":
        return Cause("compiling", "compiling", may_pass=True)
    if recording.raised and not member.failure:
        raised = recording.raised[0]
        return Cause(
            "exception", f"blocked in the clean-up of {raised.text}, raised{at(raised.site)}, and now"
        )
    if status and (status.major_faults_per_s or 0) >= SWAPPING_FAULTS_PER_S:
        return Cause("swapping", f"swapping, with {status.major_faults_per_s:.0f} major faults a second,")
    if status and (status.run_queue_share or 0) >= THROTTLED_SHARE:
        return Cause(
            "throttled", f"throttled, denied a CPU for {min(status.run_queue_share or 0, 1):.0%} of the time,"
        )
    if recording.exit:
        return Cause("exiting", "stuck while exiting")
    if member.silent and member.state != "disk":
        if member.state == "unknown":
            return Cause(
                "silent", f"silent for {duration(member.silence)} (stopped, gone or holding the GIL)"
            )
        return Cause("gil", "holding the GIL", _gil_holder_site(member))
    if stamp and stamp.op.kind == "idle":
        return Cause("idle", "waiting for new work", stamp.site)
    if stamp and stamp.op.kind != "span" and not stamp.inferred:
        return Cause("waiting", f"waiting in {stamp.op.name}", stamp.site)
    if is_computing(job, member):
        return Cause("computing", "computing", may_pass=True)
    if member.state == "disk" or doing in _PARKED:
        name = doing if doing in _PARKED else "disk"
        return Cause(name, _PARKED[name])
    if samples and _by_line(samples).most_common(1)[0][1] < ONE_CALL_SHARE * sum(s.count for s in samples):
        return Cause("slow", "slow all over, and last seen")
    # Only a profile tells slow from stuck in a process that runs.
    return Cause("busy", "busy") if not samples and member.state == "running" else Cause("stuck", "stuck")


def _unstarted(job: Job, member: Member) -> Cause | None:
    """It has enqueued ops that no other op holds up, and its device doesn't get through them."""
    lagging = {g.name for g in member.recording.groups if g.started is not None and g.started < g.entered}
    ops = (op for op in member.recording.ops if op.state == "enqueued" and op.group in lagging)
    op = next(ops, None) if lagging else None
    if op is None or (view := job.view(member, op.group)) is None:
        return None
    own, furthest = view.parts[member], max(part.completed or 0 for part in view.parts.values())
    counts = (
        f"Rank {member.rank} has enqueued {own.entered:,} collectives on {view.title} and completed"
        f" {own.completed or 0:,}; its peers have completed up to {furthest:,}."
    )
    return Cause("device", "stalled on the GPU", op.site, evidence=[counts])


def is_computing(job: Job, member: Member) -> bool:
    """A long prefill looks like a wedge from outside, and must never be stopped."""
    if gpus := job.gpus.of(member.process):
        return any(gpu_state(gpu) == "computing" for gpu in gpus)
    samples, status = _samples(member, None), member.process.status
    in_torch = sum(
        s.count for s in samples if s.stack.frames and _TORCH_COMPUTE.search(s.stack.frames[0].file)
    )
    busy = status is not None and (status.cpu_cores or 0) + (status.run_queue_share or 0) > 0.5
    return busy and 2 * in_torch > sum(sample.count for sample in samples)


def where(member: Member, thread: int | None = None) -> str:
    """The program's own line: of its open wait, else of its stack, else of its last stamp."""
    stamp = member.stamped_waits.get(member.working_thread if thread is None else thread)
    if stamp and stamp.op.kind != "span" and stamp.site:
        return stamp.site
    if site := _site_of(member.stack(thread)):
        return site
    return next((op.site for op in reversed(member.recording.ops) if op.site), "")


def _site_of(stack: Stack | None) -> str:
    frame = stack and (frames.user_frame(stack) or next((f for f in stack.frames if not f.native), None))
    return frame.site if frame else ""


def _gil_holder_site(member: Member) -> str:
    return _site_of(next((s for dump in member.process.dumps for s in dump.stacks if s.owns_gil), None))


def _samples(member: Member, thread: int | None) -> list[SampledStack]:
    samples = member.process.profile.samples if member.process.profile else []
    stack = member.stack(thread)
    tid, name = member.tid(thread), stack.thread_name if stack else "MainThread"
    own = [s for s in samples if (tid and s.stack.tid == tid) or (name and s.stack.thread_name == name)]
    return own if own or len({sample.stack.thread_id for sample in samples}) > 1 else samples


def _activity(member: Member, thread: int | None, samples: list[SampledStack]) -> str:
    votes: Counter[str] = Counter()
    for sample in samples:
        votes[frames.activity(sample.stack)] += sample.count
    usual, seen = votes.most_common(1)[0] if votes else ("compute", 0)
    if usual == "compiling" or (usual != "compute" and seen >= ONE_CALL_SHARE * votes.total()):
        return usual
    if samples and _by_line(samples).most_common(1)[0][1] < ONE_CALL_SHARE * votes.total():
        return "compute"
    # A dump also knows the kernel's side, which shows a lock that leaves no Python frame.
    stacks = [stack for dump in member.process.dumps if (stack := member.stack_in(dump, thread))]
    found = [frames.activity(stack) for stack in stacks]
    # With hooks in, a futex below the program's own line is not one of torch's waits.
    locked = member.recorded and any(
        "futex" in s.wchan and frames.user_frame(s) is s.frames[0] for s in stacks if s.frames
    )
    return next((doing for doing in found if doing != "compute"), "lock" if locked else "compute")


def _by_line(samples: list[SampledStack]) -> Counter[str]:
    lines: Counter[str] = Counter()
    for sample in samples:
        frame = frames.user_frame(sample.stack) or next(iter(sample.stack.frames), None)
        lines[f"{frame.function} ({short_site(frame.site)})" if frame else "no Python frame"] += sample.count
    return lines


def _where_time_goes(member: Member, thread: int | None) -> str:
    lines = _by_line(_samples(member, thread))
    if not lines or member.process.profile is None:
        return ""
    top = [f"{seen / lines.total():.0%} in {line}" for line, seen in lines.most_common(3)]
    span = f" over {duration(member.process.profile.seconds)}" if member.process.profile.seconds else ""
    name = f"rank {member.rank}" if member.rank is not None else member.process.name or member.id
    return f"A profile of {name}{span} shows {listed(top)}."
