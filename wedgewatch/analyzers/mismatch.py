"""Deadlocks in which ranks are in different ops at the same place of a group or a channel."""

from wedgewatch.analyzers import alignment
from wedgewatch.analyzers.alignment import Split
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.groups import GroupView
from wedgewatch.analyzers.member import Member
from wedgewatch.analyzers.needs import counterpart
from wedgewatch.analyzers.phrases import sentence, verb, who
from wedgewatch.analyzers.strands import Blocked, Strands
from wedgewatch.evidence.ranks import name_ranks


def find(strands: Strands, stalled: bool) -> Finding | None:
    """A difference in an op that finished is only a warning, so this starts from those that didn't."""
    if stalled and (enqueued := _among_enqueued(strands)):
        return enqueued
    stuck = [b for b in strands.blocked.values() if b.need.view and (b.frozen or b.failed or b.member.gone)]
    findings = [_in_plans(strands, stuck, stalled)]
    by_op: dict[object, list[Blocked]] = {}
    for blocked in stuck:
        by_op.setdefault(blocked.need, []).append(blocked)
    for waits in by_op.values():
        if split := _split(strands, waits[0]):
            findings.append(_judge(strands, split, waits, stalled))
    found = [finding for finding in findings if finding]
    if not found:
        return None
    first = max(found, key=lambda finding: finding.alarm is not None)
    first.culprits = list(dict.fromkeys(member for finding in found for member in finding.culprits))
    first.evidence += dict.fromkeys(f.summary for f in found if f.summary != first.summary)
    return first


def _among_enqueued(strands: Strands) -> Finding | None:
    """Behind a host sync, the device may be stuck in any op that it isn't known to have completed."""
    syncing = {
        b.member for b in strands.blocked.values() if b.frozen and b.wait.op.kind in ("sync", "replay")
    }
    for view in strands.job.groups:
        if not view.native and not syncing.isdisjoint(view.parts):
            split = alignment.first_split(view, after=min(_completed(view, member) for member in view.parts))
            if split and any(op.state == "enqueued" for op in split.ops):
                return _judge(strands, split, [], stalled=True)
    return None


def _completed(view: GroupView, member: Member) -> int:
    if (completed := view.parts[member].completed) is not None:
        return completed
    syncs = (op.number for op in reversed(member.recording.ops) if op.kind == "sync" and op.state == "done")
    synced = next(syncs, 0)
    return max((seq for seq, op in view.ops(member).items() if op.number < synced), default=0)


def _split(strands: Strands, blocked: Blocked) -> Split | None:
    op, view, member = blocked.op, blocked.need.view, blocked.member
    if view is None or op.kind == "setup":
        return None
    if op.kind == "collective":
        return alignment.split_at(view, op.seq)
    if op.peer is None:
        return None
    (peer,) = strands.job.find(member, op.peer)
    other = counterpart(member, op, peer)
    if other is None or op.nbytes is None or other.nbytes is None or op.nbytes == other.nbytes:
        return None
    send, receive = (op, other) if op.kind == "send" else (other, op)
    if view.parts[member].backend == "gloo" and (send.nbytes or 0) < (receive.nbytes or 0):
        return None  # gloo takes a short message into a longer buffer
    return Split(view, op.seq, [{member: op}, {peer: other}] if op is send else [{peer: other}, {member: op}])


def _judge(strands: Strands, split: Split, waits: list[Blocked], stalled: bool) -> Finding | None:
    members, view = split.members, split.view
    entered = set(members)
    absent = [m for m in view.members if m not in entered] if split.ops[0].kind == "collective" else []
    late = [member for member in absent if not member.placeholder and view.entered(member) < split.seq]
    crashed = [member for member in members if member.gone or member.failure]
    only_sizes = len({(op.name, op.peer) for op in split.ops}) == 1
    if only_sizes and late and not crashed:
        return None  # it may yet finish, once they come
    # Until the others are here, or can't come, it is too early to say who the odd one is.
    settled = all(any(blocked.frozen for blocked in strands.of[member]) for member in late)
    proven = view.exact and (bool(crashed) or any(blocked.certain for blocked in waits))
    by_state = proven and (settled or bool(crashed))
    if not (by_state or stalled):
        return None
    culprits = alignment.odd_ones_out([list(side) for side in split.sides])
    lead = "the ranks differ"
    if len(culprits) < len(members):
        lead = f"{who(culprits)} {verb(culprits, 'differs', 'differ')} from the others"
    finding = Finding(
        "deadlock",
        "mismatch",
        "weak" if any(member.placeholder for member in absent) else "proven" if proven else "likely",
        sentence(f"{lead} at op #{split.seq} on {view.title}: {split.describe()}"),
        culprits,
        "state" if by_state else "progress_clock",
        difference=split.as_difference(),
        sites={member: op.site for side in split.sides for member, op in side.items() if op.site},
    )
    if gone := [member for member in members if member.gone]:
        finding.evidence.append(sentence(f"{who(gone)} ended in or after this op: the mismatch is why"))
    return finding


def _in_plans(strands: Strands, stuck: list[Blocked], stalled: bool) -> Finding | None:
    """Ranks that create groups in different orders give one name to different groups."""
    plans: dict[Member, dict[str, tuple[int, ...]]] = {}
    one_for_each_op = {b.need: b for b in sorted(stuck, key=lambda b: b.certain) if b.certain or stalled}
    for blocked in one_for_each_op.values():
        view, absent = blocked.need.view, blocked.need.absent
        if view is None or not any(m.recorded and m not in view.parts for m in absent):
            continue
        plans = plans or {
            m: {step.name: step.members for step in m.recording.plan} for m in strands.job.members
        }
        name, ranks = view.name.partition("#")[0], tuple(sorted(view.ranks))
        if all(plans.get(member, {}).get(name, view.ranks) == ranks for member in absent):
            continue
        for step in plans[blocked.member]:
            sides: dict[tuple[int, ...], list[Member]] = {}
            for member, plan in plans.items():
                if step in plan and member.world == blocked.member.world:
                    sides.setdefault(plan[step], []).append(member)
            if len(sides) > 1:
                return _differing_plans(step, sides, blocked, bool(strands.job.unseen))
    return None


def _differing_plans(
    step: str, sides: dict[tuple[int, ...], list[Member]], blocked: Blocked, partial: bool
) -> Finding:
    ordered = sorted(sides.items(), key=lambda side: -len(side[1]))
    plans = "; ".join(f"{who(members)} asked for {name_ranks(ranks)}" for ranks, members in ordered[:3])
    return Finding(
        "deadlock",
        "group_plans",
        "weak" if partial else "proven" if blocked.certain else "likely",
        f"The ranks create different groups in call #{step} of new_group: {plans}.",
        alignment.odd_ones_out(list(sides.values())),
        "state" if blocked.certain else "progress_clock",
    )
