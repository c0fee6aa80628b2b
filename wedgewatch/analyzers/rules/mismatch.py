"""Deadlocks in which ranks are in different ops at the same place of a group or a channel."""

from wedgewatch.analyzers.compare import alignment
from wedgewatch.analyzers.compare.alignment import Split
from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job.groups import GroupView
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.observation import Basis
from wedgewatch.analyzers.report import training_advice
from wedgewatch.analyzers.report.phrases import sentence, verb, who
from wedgewatch.analyzers.rules import devices
from wedgewatch.analyzers.rules.finding import Finding, weakest
from wedgewatch.analyzers.waits.blocked import Blocked, Certainty
from wedgewatch.analyzers.waits.peers import counterpart
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes
from wedgewatch.evidence.ranks import name_ranks

MOST_IN_FLIGHT = 16  # ops of one group that are looked at before the one that a thread waits for


def find(waits: Waits, stalled: bool) -> Finding | None:
    """Names the ranks that differ in an op that has not finished. In one that has, that is only a warning."""
    # gloo can abort a rank before it has begun to wait, and before the others' waits are old.
    fatal = {waits.job.view(process, op.group) for process in waits.job.processes for op in process.died_in}
    in_groups = (blocked for blocked in waits.blocked.values() if blocked.peers.view)
    stuck = [b for b in in_groups if b.frozen or b.failed or b.process.gone or b.peers.view in fatal]
    findings = [_in_plans(waits, stuck, stalled)]
    for in_op in grouped((blocked.peers, blocked) for blocked in stuck).values():
        if split := _split(waits, in_op[0]):
            findings.append(_judge(waits, split, in_op, stalled))
    found = [finding for finding in findings if finding]
    if not found:
        return None
    first = max(found, key=lambda finding: finding.alarm == "state")
    first.culprits = list(dict.fromkeys(process for finding in found for process in finding.culprits))
    first.evidence += dict.fromkeys(f.summary for f in found if f.summary != first.summary)
    return first


def _split(waits: Waits, blocked: Blocked) -> Split | None:
    op, view, process = blocked.op, blocked.peers.view, blocked.process
    if view is None or op.kind == "setup":
        return None
    if op.kind == "collective":
        return _first_unfinished_split(view, op.seq)
    if op.peer is None:
        return None
    (peer,) = waits.job.find(process, op.peer)
    other = counterpart(process, op, peer)
    if other is None or op.nbytes is None or other.nbytes is None or op.nbytes == other.nbytes:
        return None
    send, receive = (op, other) if op.kind == "send" else (other, op)
    if view.backend.takes_short_messages and (send.nbytes or 0) < (receive.nbytes or 0):
        return None
    return Split(
        view, op.seq, [{process: op}, {peer: other}] if op is send else [{peer: other}, {process: op}]
    )


def _first_unfinished_split(view: GroupView, seq: int) -> Split | None:
    """The earliest unfinished op at which the ranks differ. A thread shows only the last that it waits for.

    An earlier one, such as a bucket of DDP's, counts if they still differ at the last, or a rank died in it.
    """
    latest = alignment.split_at(view, seq)
    if not view.exact or not (latest or any(process.gone for process in view.parts)):
        return latest
    oldest = max(min(part.finished for part in view.parts.values()) + 1, seq - MOST_IN_FLIGHT)
    for earlier in filter(None, (alignment.split_at(view, number) for number in range(oldest, seq))):
        for process, op in (pair for side in earlier.sides for pair in side.items()):
            if op.stream is None and op.state in ("open", "failed") and (latest or process.gone):
                return earlier
    return latest


def _judge(waits: Waits, split: Split, in_op: list[Blocked], stalled: bool) -> Finding | None:
    processes, view = split.processes, split.view
    entered = set(processes)
    absent = [p for p in view.members if p not in entered] if split.ops[0].kind == "collective" else []
    late = [process for process in absent if not process.unseen and view.entered(process) < split.seq]
    crashed = [process for process in processes if process.gone or process.failure]
    only_sizes = len({(op.name, op.peer) for op in split.ops}) == 1
    if only_sizes and late and not crashed:
        return None  # it may yet finish, once they come
    # Until the others are here, or can't come, it is too early to say who the odd one is.
    settled = all(any(blocked.frozen for blocked in waits.of[process]) for process in late)
    proven = view.exact and (
        (bool(crashed) and weakest(in_op) == Basis.STAMP)
        or any(blocked.certainty == Certainty.SURE for blocked in in_op)
    )
    by_state = proven and (settled or bool(crashed))
    can_look_again = all(process.shows.timeline for process in processes)
    if can_look_again and not (by_state or stalled):
        return None
    # NCCL lets some differences pass, and then only a long kernel ahead of the op keeps it from finishing.
    on_gpu = any(blocked.stream for blocked in in_op)
    if on_gpu and devices.computing(waits, processes):
        return None
    culprits = alignment.odd_ones_out([list(side) for side in split.sides])
    lead = "the ranks differ"
    if len(culprits) < len(processes):
        lead = f"{who(culprits)} {verb(culprits, 'differs', 'differ')} from the others"
    finding = Finding(
        causes.MISMATCH,
        sentence(f"{lead} at op #{split.seq} on {view.title}: {split.describe()}"),
        culprits,
        "state" if by_state else "progress_clock",
        basis=Basis.STAMP if proven else weakest(in_op),
        conclusive=proven and (not on_gpu or devices.are_sampled(waits, processes)),
        unconfirmed=any(process.unseen for process in absent),
        advice=(*training_advice.on_mismatch(split, culprits), *causes.MISMATCH.advice),
        difference=split.as_difference(),
        sites={process: op.site for side in split.sides for process, op in side.items() if op.site},
    )
    if gone := [process for process in processes if process.gone]:
        finding.evidence.append(sentence(f"{who(gone)} ended in or after this op: the mismatch is why"))
    return finding


def _in_plans(waits: Waits, stuck: list[Blocked], stalled: bool) -> Finding | None:
    """Finds ranks that create groups in different orders, and so give one name to different groups."""
    plans: dict[ProcessView, dict[str, tuple[int, ...]]] = {}
    sure_ones_last = sorted(stuck, key=lambda blocked: blocked.certainty)
    one_for_each_op = {b.peers: b for b in sure_ones_last if b.certainty == Certainty.SURE or stalled}
    for blocked in one_for_each_op.values():
        view, absent = blocked.peers.view, blocked.peers.absent
        if view is None or not any(p.recorded and p not in view.parts for p in absent):
            continue
        plans = plans or {
            p: {step.name: step.members for step in p.recording.plan} for p in waits.job.processes
        }
        name, ranks = view.name.partition("#")[0], tuple(sorted(view.ranks))
        if all(plans.get(process, {}).get(name, view.ranks) == ranks for process in absent):
            continue
        own = [process for process in plans if process.world == blocked.process.world]
        for step in plans[blocked.process]:
            sides = grouped((plans[process][step], process) for process in own if step in plans[process])
            if len(sides) > 1:
                return _differing_plans(step, sides, blocked, bool(waits.job.unseen))
    return None


def _differing_plans(
    step: str, sides: dict[tuple[int, ...], list[ProcessView]], blocked: Blocked, partial: bool
) -> Finding:
    ordered = sorted(sides.items(), key=lambda side: -len(side[1]))
    plans = "; ".join(f"{who(processes)} asked for {name_ranks(ranks)}" for ranks, processes in ordered[:3])
    sure = blocked.certainty == Certainty.SURE
    return Finding(
        causes.GROUP_PLANS,
        f"The ranks create different groups in call #{step} of new_group: {plans}.",
        alignment.odd_ones_out(list(sides.values())),
        "state" if sure else "progress_clock",
        conclusive=sure,
        unconfirmed=partial,
    )
