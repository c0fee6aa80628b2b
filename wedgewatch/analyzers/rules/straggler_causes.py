"""Why a live process isn't keeping up."""

from collections import Counter
from dataclasses import dataclass, field

from wedgewatch.analyzers.job.process import RECENT_OPS, ProcessView
from wedgewatch.analyzers.job.timeline import FROZEN_AFTER
from wedgewatch.analyzers.observe.observation import Actor
from wedgewatch.analyzers.observe.work import awaited_lock
from wedgewatch.analyzers.report import positions, training_advice
from wedgewatch.analyzers.report.phrases import at, duration, listed, short_site
from wedgewatch.analyzers.rules import work
from wedgewatch.analyzers.rules.computing import (
    busy_threads,
    is_computing,
    profile_of,
    recent_backward,
    trail_of,
    uses_a_cpu,
)
from wedgewatch.analyzers.stacks import children, frames, loops
from wedgewatch.analyzers.stacks.own_line import site_of
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.causes import Cause
from wedgewatch.evidence.process import Process
from wedgewatch.evidence.stacks import SampledStack, Stack
from wedgewatch.evidence.table import column

ONE_CALL_SHARE = 0.8  # of a profile's samples
THROTTLED_SHARE = 0.8  # of the time ready to run and given no CPU
SWAPPING_FAULTS_PER_S = 50
MOST_CHILDREN = 3  # that are named
READ_TRACEBACK = "Read that thread's traceback in the log of {who}."
_FOR_A_THREAD = "waiting for another thread"
_PARKED = {"lock": causes.LOCK, "queue": causes.QUEUE, "disk": causes.DISK}
# What a process at work looks like to a stack or a profile.
_WORK_EXPLAINS = (
    *(causes.STUCK, causes.SLOW, causes.BUSY, causes.GIL, causes.LOCK, causes.QUEUE, causes.DISK),
    *(causes.THROTTLED, causes.SWAPPING, causes.WAITING),
)


@dataclass
class Reason:
    cause: Cause
    doing: str  # completes "rank 1 is ..."
    site: str = ""
    evidence: list[str] = field(default_factory=list)
    advice: tuple[str, ...] = ()  # in place of its cause's
    children: list[Process] = field(default_factory=list)  # that hold it up
    then: str = ""  # follows the site in its sentence


def why_late(waits: Waits, actor: Actor, work_counts: bool = False) -> Reason:
    """The first reason that fits: from the state of the process, to its GPU, to what its thread does."""
    process, actor = actor.process, _in_place_of_an_idle_worker(actor)
    if process.stopped:
        reason = Reason(causes.STOPPED, "stopped" if process.state == "stopped" else "held by a debugger")
    else:
        reason = (
            _unknown(waits, actor)
            or _at_a_prompt(actor)
            or _behind_a_lock(waits, actor)
            # What the host does explains nothing where the waits end at its GPU.
            or (_on_its_gpu(waits, actor) if actor.queue else None)
            or _whole_process(waits, actor)
            or _on_its_gpu(waits, actor)
            or _in_another_thread(waits, actor)
            or _in_its_thread(waits, actor)
        )
    if work_counts and reason.cause in _WORK_EXPLAINS and work.works(waits, process):
        doing = _in_loop(loop) if (loop := endless_loop(waits, actor)) else "at work"
        reason = Reason(
            causes.WORKING, f"{doing} ({work.at_what(waits, process)})", reason.site, reason.evidence
        )
    if reason.cause in _WORK_EXPLAINS:
        _note_missed_meeting(waits, process, reason)
    if reason.cause in (*_WORK_EXPLAINS, causes.WORKING, causes.NEVER_ARRIVED):
        _follow_into_children(waits, actor, reason)
    if reason.cause in (causes.STUCK, causes.LOCK, causes.QUEUE) and not reason.children:
        _note_dead_thread(actor, reason)
    reason.site = reason.site or where(actor)
    if waits.job.trains and reason.cause in (causes.STUCK, causes.LOCK) and not reason.advice:
        reason.advice = (*training_advice.on_library_wait(reason.site), *reason.cause.advice)
    reason.evidence += filter(
        None, [work.evidence_on(waits, process), _where_time_goes(process, actor.thread)]
    )
    return reason


def _in_place_of_an_idle_worker(actor: Actor) -> Actor:
    """A pool's threads take turns, so the one that has a task counts, or else the one that hands them out."""
    process, stack = actor.process, actor.process.stack(actor.thread)
    if actor.queue or stack is None or not frames.awaits_a_task(stack):
        return actor
    ids = {thread.tid: thread.id for thread in process.recording.threads}
    at_work = (ids.get(each.tid, -each.tid) for each in _pool_tasks(process) if each.tid)
    return Actor(process, next(at_work, process.main_thread))


def _pool_tasks(process: ProcessView) -> list[Stack]:
    return list(filter(frames.runs_a_task, process.own_stacks))


def _at_a_prompt(actor: Actor) -> Reason | None:
    stack = actor.process.stack(actor.thread)
    doing = frames.activity(stack) if stack else None
    if doing == "breakpoint":
        return Reason(causes.BREAKPOINT, "paused at a breakpoint")
    return Reason(causes.TERMINAL, "waiting for input from its terminal") if doing == "terminal" else None


def _note_missed_meeting(waits: Waits, process: ProcessView, reason: Reason) -> None:
    """Says so if its peers wait in a group that it has not come to create."""
    views = (peers.view for peers in waits.waited_on.get(process, ()))
    view = next((each for each in views if each and process not in each.parts), None)
    if view and process.shows.every_op:
        call = "init_process_group" if view.is_world else "new_group"
        reason.cause, reason.doing = causes.NEVER_ARRIVED, f"yet to reach {call}, and is {reason.doing}"
        reason.advice = (f"Find what holds {{who}} up at that line: every rank must call {call}.",)


def _note_dead_thread(actor: Actor, reason: Reason) -> None:
    """Names a thread that has died since the last op, if it made that op, or this one waits for a thread."""
    process, recording = actor.process, actor.process.recording
    died = [each for each in recording.dead_threads if each.at >= process.quiet_since - FROZEN_AFTER]
    if not died:
        return
    advice, stack = READ_TRACEBACK, process.stack(actor.thread)
    live = {thread.id for thread in recording.threads}
    worker = next((each for each in died if each.had_stamped), None)
    if worker and any(op.thread not in live for op in recording.ops[-1:]):
        reason.cause, reason.site, reason.advice = causes.EXCEPTION, worker.site, (advice,)
        reason.doing = f'without its thread "{worker.name}", which died of {worker.error}'
    elif reason.cause is causes.QUEUE or (stack and frames.awaits_a_thread(stack, or_an_event=True)):
        reason.then = f', after its thread "{died[-1].name}" died of {died[-1].error}{at(died[-1].site)}'
        reason.advice = (advice, *reason.cause.advice)


def _follow_into_children(waits: Waits, actor: Actor, reason: Reason) -> None:
    known = actor.process.info.children
    kind = children.awaited_kind(actor.process.stack(actor.thread)) if known else None
    if kind is None or not (found := children.holding_up(kind, known)[:MOST_CHILDREN]):
        return
    busy = [child for child in found if uses_a_cpu(waits, actor.process, child)]
    if kind == "child":  # the rest of a pipe only waits for these
        found = busy or found
    # A child has no hooks, and its stack can't tell a kernel from a loop. So it is taken to compute.
    if reason.cause in _WORK_EXPLAINS and any(map(children.stack_of, busy)):
        reason.cause, reason.doing, reason.advice = causes.COMPUTING, "waiting", ()
    elif reason.doing == _FOR_A_THREAD:
        reason.doing = "waiting"
    reason.children = found
    reason.then = f", held up by {listed([_name_child(kind, child) for child in found])}"
    if not reason.cause.may_pass:
        reason.advice = (f"Find what its {kind} waits for: `py-spy dump --native --pid {found[0].pid}`.",)
        reason.advice += (training_advice.STUCK_WORKER,) * (kind == "data loader worker")


def _name_child(kind: children.Kind, child: Process) -> str:
    name = f"child {child.name}" if kind == "child" else kind
    stopped = ", which is stopped" * children.is_stopped(child)
    return f"its {name} (pid {child.pid}){stopped}{at(site_of(children.stack_of(child)))}"


def _behind_a_lock(waits: Waits, actor: Actor) -> Reason | None:
    """A wait for a lock whose holder is no part of the job. The wait graph leads on to one that is."""
    process = actor.process
    if (lock := awaited_lock(process)) is None:
        return None
    is_in_use, waiting = work.works(waits, process), f"waiting for the lock {lock.file}"
    if not (lock.held or is_in_use):
        return Reason(causes.STALE_LOCK, f"waiting for the stale lock {lock.file}, which nobody holds,")
    holder = work.name_of(lock.holder) if lock.holder else "a process that can't be seen from here"
    builds = is_in_use and _activity(process, actor.thread) == "compiling"
    cause = causes.COMPILING if builds else causes.FILE_LOCK
    state = " while it is stopped" if lock.holder and lock.holder.state == "stopped" else ""
    return Reason(cause, f"{waiting}, which {holder} holds{state},")


def endless_loop(waits: Waits, actor: Actor) -> loops.Loop | None:
    """The one small loop in which its thread spins, if it does. A long loop looks the same."""
    process = actor.process
    if process.info.work:
        tid = process.tid(actor.thread) or process.info.pid
        own = [sign for sign in work.signs(waits, process) if sign.kind == "cpu" and sign.tid == tid]
        spins = bool(own) and process.info.work.until - own[0].at < work.SAME_MOMENT
    else:
        spins = process.wants_a_core
    if not spins or is_computing(waits, process) or _activity(process, actor.thread) == "compiling":
        return None
    # A profile has many more looks, but it doesn't say whether a line is in a call.
    profiled = loops.small_loop(samples) if (samples := profile_of(process, actor.thread)) else None
    if samples and (profiled is None or len(profiled.sites) > 1):
        return profiled
    return loops.small_loop(trail_of(process, actor.thread))


def _in_loop(loop: loops.Loop) -> str:
    first, last = loop.lines[0], loop.lines[-1]
    lines = f"lines {first}-{last}" if last > first else f"line {first}"
    return f"in a loop over {lines} of {loop.function}"


def _unknown(waits: Waits, actor: Actor) -> Reason | None:
    process = actor.process
    if process.unseen and waits.job.shows.whole_host:
        return Reason(causes.NEVER_ARRIVED, "yet to arrive")
    if not process.known:
        return Reason(causes.ABSENT, "absent, and has left no record")
    if waits.seen[actor].blank:
        return Reason(causes.ABSENT, "absent, and last seen" if where(actor) else "absent")
    return None


def _on_its_gpu(waits: Waits, actor: Actor) -> Reason | None:
    process = actor.process
    if waits.gpu(process).state == "working":
        # The line at which its host waits for new work says nothing about the kernel.
        place = positions.place_of(waits, process)
        if place.words and waits.host(process).state == "idle":
            return Reason(causes.COMPUTING, f"computing on the GPU {place.words}", place.site)
        return Reason(causes.COMPUTING, "computing", evidence=positions.lines(waits, [process]))
    if actor.queue is None:
        return None
    if process in waits.gpu_peers.short:
        place = positions.place_of(waits, process)
        return Reason(causes.DEVICE, f"stalled on the GPU {place.words}".rstrip(), place.site)
    stream = waits.gpu_peers.behind[process]
    furthest = max(side.completed or 0 for side in waits.streams.sides(stream))
    counts = (
        f"Rank {process.rank} has enqueued {stream.enqueued:,} {stream.queue.kind}s on {stream.view.title}"
        f" and completed {stream.next - 1:,}; its peers have completed up to {furthest:,}."
    )
    return Reason(causes.DEVICE, "stalled on the GPU", stream.op.site, [counts])


def _whole_process(waits: Waits, actor: Actor) -> Reason | None:
    process, error = actor.process, waits.seen[actor].error
    recording, status = process.recording, process.status
    if recording.gc_since and (collecting := process.age(recording.gc_since)) >= FROZEN_AFTER:
        return Reason(causes.GC, f"{duration(collecting)} into a garbage collection")
    if _activity(process, actor.thread) == "compiling" or work.runs_compiler(waits, process):
        return Reason(causes.COMPILING, "compiling")
    if recording.raised and not process.failure:
        raised = recording.raised[0]
        return Reason(
            causes.EXCEPTION, f"blocked in the clean-up of {raised.text}, raised{at(raised.site)}, and now"
        )
    if error:
        return Reason(causes.EXCEPTION, f"absent, having raised {error[:120].rstrip('.')}")
    if (faults := status.major_faults_per_s or 0) >= SWAPPING_FAULTS_PER_S:
        return Reason(causes.SWAPPING, f"swapping, with {faults:.0f} major faults a second,")
    if (share := status.run_queue_share or 0) >= THROTTLED_SHARE:
        return Reason(causes.THROTTLED, f"throttled, denied a CPU for {min(share, 1):.0%} of the time,")
    if recording.exit:
        return Reason(causes.EXITING, "stuck while exiting")
    if process.silent and process.state == "unknown":
        return Reason(
            causes.SILENT, f"silent for {duration(process.silence)} (stopped, gone or holding the GIL)"
        )
    if process.silent and process.state != "disk":
        return Reason(causes.GIL, "holding the GIL", _gil_holder_site(process))
    return None


def _in_another_thread(waits: Waits, actor: Actor) -> Reason | None:
    """It may have handed its step to a pool. Both lines are named, since nothing proves that it has."""
    process, busy = actor.process, busy_threads(waits, actor.process)
    if not busy or any(each.stack.tid == (process.tid(actor.thread) or process.info.pid) for each in busy):
        return None
    cause, stack = busy[0]
    thread = f'its thread "{stack.thread_name}"' if stack.thread_name else "another of its threads"
    return Reason(cause, "waiting", then=f", while {thread} is {cause.name}{at(site_of(stack))}")


def _in_its_thread(waits: Waits, actor: Actor) -> Reason:
    process, seen = actor.process, waits.seen[actor]
    samples, doing = profile_of(process, actor.thread), _activity(process, actor.thread)
    if seen.state == "idle":
        return Reason(causes.IDLE, "waiting for new work", seen.site)
    if seen.state == "waiting" and seen.call and not (seen.may_end_unmet and seen.call.group):
        return Reason(causes.WAITING, f"waiting in {seen.call.name}", seen.site)
    stack = process.stack(actor.thread)
    if is_computing(waits, process):
        backward = None if stack else recent_backward(process)
        return Reason(causes.COMPUTING, "computing", backward.site if backward else "")
    if doing == "queue" and children.waits_for_data(stack):
        return Reason(causes.QUEUE, "waiting on the data loader")
    if doing == "lock" and stack and frames.awaits_a_thread(stack, or_an_event=False):
        advice = ("Find what that thread waits for: `py-spy dump --pid {pid}`.",)
        tasks = [each for each in _pool_tasks(process) if each.tid != stack.tid][:MOST_CHILDREN]
        places = listed([f'its thread "{each.thread_name}" is{at(site_of(each))}' for each in tasks])
        return Reason(causes.LOCK, _FOR_A_THREAD, advice=advice, then=places and f", while {places}")
    if process.state == "disk" or doing in _PARKED:
        cause = _PARKED.get(doing, causes.DISK)
        return Reason(cause, f"waiting on a {cause.name}")
    if loop := endless_loop(waits, actor):
        seen_at = f"It was seen only at {listed(list(map(short_site, loop.sites)))}."
        # Its first line, and not the one that a stack happened to catch, so that its fingerprint repeats.
        return Reason(causes.STUCK, f"stuck {_in_loop(loop)},", loop.sites[0], [seen_at])
    if (_is_all_over(samples) and not _has_come_to_rest(waits, actor, samples)) if samples else seen.moved:
        return Reason(causes.SLOW, "slow all over, and last seen")
    # Only a profile tells slow from stuck in a process that runs. One look may catch a parked one awake.
    runs = process.runs and (process.info.work is None or work.works(waits, process))
    return Reason(causes.BUSY, "busy") if runs and not samples else Reason(causes.STUCK, "stuck")


def _has_come_to_rest(waits: Waits, actor: Actor, samples: list[SampledStack]) -> bool:
    """Whether it has been parked since its profile was taken, at a line that the profile never saw."""
    process, stack = actor.process, actor.process.stack(actor.thread)
    if stack is None or process.info.work is None or work.works(waits, process):
        return False
    return _by_line([SampledStack(stack, 1)]).keys().isdisjoint(_by_line(samples))


def where(actor: Actor) -> str:
    """The program's own line: of its open wait, else of its stack, else of its last stamp."""
    process, actor = actor.process, _in_place_of_an_idle_worker(actor)
    thread = process.working_thread if actor.thread is None else actor.thread
    stamp = process.stamped_waits.get(thread)
    if stamp and stamp.op.kind != "span" and stamp.site:
        return stamp.site
    if site := site_of(process.stack(actor.thread) or process.series.stack):
        return site
    ops = process.recording.ops
    own = (op.site for op in reversed(ops[-RECENT_OPS:]) if op.thread == thread and op.site)
    return next(own, "") or next(filter(None, reversed(column(ops, "site"))), "")


def _gil_holder_site(process: ProcessView) -> str:
    return site_of(next((s for dump in process.info.dumps for s in dump.stacks if s.owns_gil), None))


def _is_all_over(samples: list[SampledStack]) -> bool:
    lines = _by_line(samples)
    return bool(lines) and lines.most_common(1)[0][1] < ONE_CALL_SHARE * lines.total()


def _activity(process: ProcessView, thread: int | None) -> str:
    samples = profile_of(process, thread)
    votes: Counter[str] = Counter()
    for sample in samples:
        votes[frames.activity(sample.stack)] += sample.count
    usual, seen = votes.most_common(1)[0] if votes else ("compute", 0)
    if usual == "compiling" or (usual != "compute" and seen >= ONE_CALL_SHARE * votes.total()):
        return usual
    if _is_all_over(samples):
        return "compute"
    # A dump also knows the kernel's side, which shows a lock that leaves no Python frame.
    stacks = [stack for dump in process.info.dumps if (stack := process.stack_in(dump, thread))]
    found = [frames.activity(stack) for stack in stacks]
    # If it were one of torch's waits, a futex below the program's own line would have a record.
    locked = process.shows.every_wait and any(
        "futex" in s.wchan and frames.user_frame(s) is s.frames[0] for s in stacks if s.frames
    )
    return next((doing for doing in found if doing != "compute"), "lock" if locked else "compute")


def _by_line(samples: list[SampledStack]) -> Counter[str]:
    lines: Counter[str] = Counter()
    for sample in samples:
        frame = frames.user_frame(sample.stack) or next(iter(sample.stack.frames), None)
        lines[f"{frame.function} ({short_site(frame.site)})" if frame else "no Python frame"] += sample.count
    return lines


def _where_time_goes(process: ProcessView, thread: int | None) -> str:
    lines = _by_line(profile_of(process, thread))
    if not lines or process.info.profile is None:
        return ""
    top = [f"{seen / lines.total():.0%} in {line}" for line, seen in lines.most_common(3)]
    span = f" over {duration(process.info.profile.seconds)}" if process.info.profile.seconds else ""
    name = f"rank {process.rank}" if process.rank is not None else process.info.name or process.id
    return f"A profile of {name}{span} shows {listed(top)}."
