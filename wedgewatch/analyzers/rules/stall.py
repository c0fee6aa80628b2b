"""Explains a replica that produces nothing, when no mismatch, death, stop or cycle does."""

from dataclasses import replace
from functools import cached_property

from wedgewatch.analyzers.job.clock import Clock
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.observation import Actor, Basis
from wedgewatch.analyzers.report.phrases import (
    at,
    count,
    duration,
    fold_waits,
    how_long,
    sentence,
    wait_name,
    who,
    who_has,
)
from wedgewatch.analyzers.rules import all_waiting, devices, held_gpus, livelock, silence, stragglers, ties
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.waits.blocked import Blocked, Certainty
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.history import COMMUNICATION


def explain(waits: Waits, clock: Clock) -> Finding:
    """Explains a replica's stall. If none of its ranks is to blame, one that shares their ops may be."""
    finding = _explain(waits, clock)
    if finding.cause.kind == "deadlock" and not finding.culprits:
        tied = ties.tied_to(waits, clock.processes, among=lambda process: process.rank is not None)
        if len(tied) > len(clock.processes):
            wider = _explain(waits, replace(clock, processes=tied))
            return wider if wider.culprits else finding
    return finding


def _explain(waits: Waits, clock: Clock) -> Finding:
    """Follows the replica's waits to their ends, and explains the first kind of end that fits."""
    stall = _Stall(waits, clock)
    finding = (
        stall.unnamed_peers()
        or stall.outside_peers()
        or stall.stuck_ends()
        or stall.exited_ends()
        or stall.unseen_ends()
        or stall.turning_ranks()
        or stall.held_gpus()
        or stall.left_behind()
        or stall.launched_less()
        or stall.below_python()
        or stall.moving_gpus()
        or stall.last_resort()
    )
    # Only a clock that has been seen to run can raise an alarm with no wedge to show for it.
    is_alarm = waits.job.shows.timeline or finding.cause.kind != "inconclusive"
    finding.alarm = "progress_clock" if is_alarm else None
    # With nobody waiting on a rank and no stack of it, nothing shows that it isn't waiting itself.
    guessed = finding.cause in (causes.STUCK, causes.BUSY) and not any(p.info.dumps for p in finding.culprits)
    finding.unconfirmed |= bool(stall.unseen) or (guessed and not stall.ends)
    return _on_a_coarse_clock(finding, waits, clock) if clock.coarse else finding


class _Stall:
    """Where the waits of one replica end. Each method gives the finding for one kind of end, if any."""

    def __init__(self, waits: Waits, clock: Clock) -> None:
        self.waits, self.clock = waits, clock
        self.window = min(clock.stalled_for or clock.stall_after, clock.stall_after)
        self.ends = waits.ends(clock.processes)
        self.unseen = [actor for actor in self.ends if not actor.process.known]
        hosts = [
            Actor.host(p) for p in clock.processes if p.shows.timeline and not p.gone and p in waits.working
        ]
        threads = dict.fromkeys(actor for actor in (*hosts, *self.ends) if actor.queue is None)
        self.turning = {actor: None for actor in threads if livelock.is_turning(actor, self.window)}
        self._waiting = waits.graph(Certainty.POSSIBLE).targets
        self.unblocked = [actor for actor in hosts if actor not in self._waiting]

    def _is_inside(self, actor: Actor) -> bool:
        """It is in a call that has all its peers, or that waits for its own GPU."""
        blocked = self.waits.blocked.get(actor)
        if blocked is None or blocked.failed or not blocked.frozen:
            return False
        if not blocked.peers.known:
            return blocked.peers is self.waits.unnamed
        return blocked.on_gpu or not actor.process.silent

    def _stuck(self, actors: list[Actor]) -> list[Actor]:
        """The threads that neither get on, nor wait, nor are idle."""

        def is_stuck(actor: Actor) -> bool:
            process, seen = actor.process, self.waits.seen[actor]
            gets_on = actor in self.turning or (seen.moved and not process.series.never_waited)
            return process.known and not (
                process.gone or gets_on or seen.state == "idle" or self._is_inside(actor)
            )

        return [actor for actor in actors if actor.queue is None and is_stuck(actor)]

    @cached_property
    def _workers(self) -> list[Actor]:
        """The needed threads that wait for nobody. A front end has nothing to stamp, so it is left out."""
        needed = (actor for actor in self.unblocked if actor.process.needed)
        return [a for a in needed if not any(feed.front_end for feed in a.process.recording.feeds)]

    @cached_property
    def _inside(self) -> list[Blocked]:
        own = (b.actor for process in self.clock.processes for b in self.waits.holding_up(process))
        # A record of every wait also has those of threads that only listen.
        streams = [a for a in own if a not in self._waiting and (a.queue or not a.process.shows.every_wait)]
        actors = dict.fromkeys([*self.ends, *self.unblocked, *streams])
        return [
            self.waits.blocked[actor] for actor in actors if self._is_inside(actor) and not actor.process.gone
        ]

    def unnamed_peers(self) -> Finding | None:
        """Transfers that timed out and name no peer: it may be another of them, or any one free rank."""
        free = [actor.process for actor in self.ends if self.waits.seen[actor].state == "unknown"]
        waiting = self.waits.waiting_for(free)
        if len(free) < len(self.ends) or not all(process.known for process in free):
            return None
        if not waiting or not all(b.seen.timed_out and b.peers.any_one for b in waiting):
            return None
        them = [blocked.process for blocked in waiting]
        receivers = [blocked for blocked in waiting if blocked.op.name == "recv"]
        mutual = sum(not set(them).isdisjoint(blocked.peers.absent) for blocked in receivers) > 1
        if len(receivers) < len(waiting) or not mutual:
            return self._one_of_several(free, waiting)
        if len(free) == 1 and _ends_a_chain(free[0], waiting):
            finding = stragglers.describe(self.waits, self.ends, "progress_clock")
            finding.unconfirmed = True
            return finding
        summary = f"{who(them)} timed out in receives, which may be from each other or from {who(free)}"
        return Finding(causes.UNNAMED_PEERS, sentence(summary))

    def _one_of_several(self, free: list[ProcessView], waiting: list[Blocked]) -> Finding | None:
        """Each transfer has one peer, so it is no charge against all the ranks that could be that peer."""
        suspects = set(free)
        if any(len(suspects.intersection(blocked.peers.absent)) < 2 for blocked in waiting):
            return None
        summary = f"{fold_waits(self.waits.job, waiting)}; the log doesn't say for which of {who(free)}"
        return Finding(causes.UNNAMED_PEERS, f"A wait has timed out: {summary}.")

    def _waits_outside(self, actor: Actor) -> bool:
        """It is in an op of a group that reaches beyond the job's world, such as to a trainer."""
        process, seen = actor.process, self.waits.seen[actor]
        call = seen.call
        strange = {group.name for group in process.recording.groups if not group.members}
        is_waiting = seen.basis == Basis.STAMP and seen.state == "waiting" and not process.silent
        return is_waiting and call is not None and call.kind in COMMUNICATION and call.group in strange

    def outside_peers(self) -> Finding | None:
        """Waits for a member that can't be seen, such as a trainer. The waiters are no culprits."""
        stuck = self._stuck(self.ends) or self._stuck(self._workers)
        if not any(map(self._waits_outside, stuck)):
            return None
        everyone = list(dict.fromkeys([*stuck, *self._stuck(self._workers)]))
        if late := [actor for actor in everyone if not self._waits_outside(actor)]:
            return stragglers.describe(self.waits, late, "progress_clock")
        them, first = [actor.process for actor in everyone], self.waits.seen[everyone[0]]
        assert first.call is not None
        summary = (
            f"{who_has(them)} waited {duration(first.lasted or 0.0)} for a process"
            f" outside this job, such as a trainer, in {first.call.name}{at(first.site)}"
        )
        return Finding(causes.OUTSIDE_PEER, sentence(summary))

    def stuck_ends(self) -> Finding | None:
        waits, here = self.waits, set(self.clock.processes)
        behind = [
            s.actor for p, s in waits.gpu_peers.behind.items() if p in here and waits.blocked[s.actor].frozen
        ]
        short = [Actor.host(process) for process in self.clock.processes if process in waits.stopped_short]
        stuck = list(dict.fromkeys([*self._stuck(self.ends), *short, *behind]))
        if not stuck:
            return None
        # A host may poll for a GPU that in turn waits for a peer's long kernel.
        all_spin = len(devices.spinning(waits, (actor.process for actor in stuck))) == len(stuck)
        if all_spin and (busy := devices.computing(waits, self.clock.processes)):
            return devices.describe_computing(
                waits, busy, waits.waiting_for(actor.process for actor in stuck)
            )
        finding = stragglers.describe(waits, stuck + self._never_arrived(), "progress_clock")
        finding.unconfirmed |= bool(short)
        if behind_op := next(filter(None, map(self._may_be_in_a_sync, stuck)), None):
            finding.unconfirmed = True
            finding.missing.append(
                f"a `py-spy dump --native` of {who([behind_op.process])}, which may only be waiting for its"
                f" GPU, behind {wait_name(waits.job, behind_op, with_sites=True)}"
            )
        held_gpus.complete(waits, finding, stuck)
        return finding

    def _may_be_in_a_sync(self, actor: Actor) -> Blocked | None:
        """The unmet op on its GPU, if its stack shows only a line: `.item()` leaves no Python frame."""
        process, stack = actor.process, actor.process.series.stack
        if actor.queue or process.shows.every_wait or stack is None or process.series.doing != "compute":
            return None
        if any(frame.native for frame in stack.frames):
            return None
        return next((b for b in self.waits.holding_up(process) if b.actor.queue and b.peers.absent), None)

    def exited_ends(self) -> Finding | None:
        if gone := [actor.process for actor in self.ends if actor.process.gone]:
            summary = sentence(f"{who_has(gone)} exited, and others still wait")
            return Finding(causes.EXITED, summary, list(dict.fromkeys(gone)))
        return None

    def _never_arrived(self) -> list[Actor]:
        """The unseen ranks that are awaited in `init_process_group`. A rank has no ring until it joins."""
        job = self.waits.job
        waiting = self.waits.waiting_for(actor.process for actor in self.unseen)
        joining = bool(waiting) and all(blocked.op.name == "init_process_group" for blocked in waiting)
        on_file = any(process.info.world.startswith("file:") for process in job.processes)
        return self.unseen if joining and (on_file or not job.on_other_hosts) else []

    def unseen_ends(self) -> Finding | None:
        unseen = [actor.process for actor in self.unseen]
        if absent := self._never_arrived() or list(map(Actor.host, silence.silent_ranks(self.waits, unseen))):
            return stragglers.describe(self.waits, absent, "progress_clock")
        first = next((blocked for blocked in self.waits.waiting_for(unseen) if blocked.frozen), None)
        if first is None:
            return None
        return Finding(
            causes.OUT_OF_SIGHT,
            f"The waits lead to {who(unseen)}, of which there is no record; {who([first.process])} has waited"
            f" {how_long(first)} in {first.op.name}{at(first.site)}.",
        )

    def turning_ranks(self) -> Finding | None:
        return livelock.describe(self.waits, self.clock, list(self.turning)) if self.turning else None

    def held_gpus(self) -> Finding | None:
        """GPUs that stand still. A stuck host comes first: a GPU may wait for it with no mark to show."""
        waits = self.waits
        stuck = [a for a in self._stuck(self._workers) if not held_gpus.has_work_left(a.process)]
        if not stuck:
            return held_gpus.find(waits, self.clock.processes)
        # A GPU that runs no kernel before an op waits for a word or an event.
        short = (process for process in self.clock.processes if process in waits.gpu_peers.short)
        is_owed = any(waits.gpu(process).state == "idle" for process in short)
        parked = [actor for actor in stuck if waits.seen[actor].state == "parked"]
        is_theirs = is_owed and parked and not devices.computing(waits, self.clock.processes)
        return stragglers.describe(waits, parked, "progress_clock") if is_theirs else None

    def left_behind(self) -> Finding | None:
        """Stuck ranks that nobody waits for. They are suspects only if no other is stuck inside an op."""
        holding = (b for process in self.waits.job.processes for b in self.waits.holding_up(process))
        if self.ends or any(blocked.frozen and blocked.peers.known for blocked in holding):
            return None
        stuck = self._stuck(self._workers)
        return stragglers.describe(self.waits, stuck, "progress_clock") if stuck else None

    def launched_less(self) -> Finding | None:
        """An idle or parked rank holds up the peers that have launched more collectives than it has.

        One that is in a sync or a launch may only have been held up earlier than they were.
        """
        behind = [actor for actor in self.unblocked if actor.process.launched_less]
        late = [actor for actor in behind if self.waits.seen[actor].state in ("idle", "parked")]
        if not (late and self._inside):
            return None
        finding = stragglers.describe(self.waits, late, "progress_clock")
        finding.basis = min(finding.basis, Basis.COUNTER)
        return finding

    def below_python(self) -> Finding | None:
        if any(blocked.peers is self.waits.unnamed for blocked in self._inside):
            return all_waiting.find(self.waits, stalled=True)
        return devices.describe(self.waits, self._inside) if self._inside else None

    def moving_gpus(self) -> Finding | None:
        """Hosts that wait for GPUs which are working through their queues."""
        if self._stuck(self._workers):
            return None
        hosts = (self.waits.blocked.get(Actor.host(process)) for process in self.clock.processes)
        behind = [blocked for blocked in hosts if blocked and blocked.on_gpu and not blocked.failed]
        moving = [blocked.process for blocked in behind if blocked.process.gpu_has_just_moved]
        return devices.describe_computing(self.waits, moving, behind) if moving else None

    def last_resort(self) -> Finding:
        awaited = [
            a
            for a in self.ends
            if a.process.shows.timeline and a.queue is None and a.process in self.waits.lacked
        ]
        if last := awaited or self._stuck(self._workers) or self._stuck(self.unblocked):
            return stragglers.describe(self.waits, last, "progress_clock")
        if not self.waits.job.shows.every_wait:
            return Finding(causes.NO_RINGS, "The logs show that work was stuck, but not where it began.")
        summary = f"Work has been pending for {duration(self.window)}, but every process waits for new work."
        return Finding(causes.LOST_WORK, summary)


def _ends_a_chain(free: ProcessView, receives: list[Blocked]) -> bool:
    """Whether it is the first stage of the pipeline that the receivers form, and has had its share of ops."""
    ops = max((group.entered for group in free.recording.groups), default=0)
    is_first = all((blocked.process.rank or 0) > (free.rank or 0) for blocked in receives)
    return is_first and 2 * ops + 2 >= min(blocked.op.seq for blocked in receives)


def _on_a_coarse_clock(finding: Finding, waits: Waits, clock: Clock) -> Finding:
    """Takes the alarm away unless every rank has stood still, since a long prefill stops this clock too."""
    flat = duration(clock.stalled_for or 0.0)
    if finding.cause.kind == "inconclusive":
        pending = count(clock.pending, "request")
        return Finding(
            causes.FLAT_TOKENS, f"{pending} pending and no token for {flat}; a long prefill looks the same."
        )
    finding.evidence.append(f"Requests are pending, and no token has been counted for {flat}.")
    hosts = [waits.host(process) for process in waits.job.ranks if process.known]
    still = all((seen.lasted or 0.0) >= clock.stall_after for seen in hosts)
    running = any(p.series.stack and p.series.stack.active and not waits.of[p] for p in waits.job.ranks)
    is_sure = still and not (running or finding.may_pass or finding.unconfirmed)
    if not is_sure or devices.computing(waits, waits.job.ranks):
        finding.alarm, finding.excused = None, True
    return finding
