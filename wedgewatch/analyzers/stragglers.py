"""Follows the waits to the live processes at which they end."""

from wedgewatch.analyzers import causes
from wedgewatch.analyzers.clock import Clock
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.job import STOPPED_AFTER
from wedgewatch.analyzers.member import Member
from wedgewatch.analyzers.phrases import at, duration, sentence, verb, wait_name, who
from wedgewatch.analyzers.strands import Blocked, Strand, Strands
from wedgewatch.evidence.process import Trigger


def chain_ends(strands: Strands, members: list[Member]) -> list[Strand]:
    """The threads that the waits of `members` lead to, and that wait for nobody themselves."""
    graph = strands.graph("all")
    starts = [
        blocked.strand
        for member in members
        for blocked in strands.of[member]
        if blocked.strand in graph.targets
    ]
    return [
        node for node in graph.reachable(starts) if isinstance(node, Strand) and node not in graph.targets
    ]


def find_stopped(strands: Strands, clocks: list[Clock]) -> Finding | None:
    job = strands.job
    if job.paused or not any(member.stopped for member in job.members):
        return None
    starved = [clock for clock in clocks if clock.pending and clock.progress_age >= STOPPED_AFTER]
    hungry = {member for clock in starved for member in clock.members}
    stopped = [
        member
        for member in job.members
        if member.stopped
        and (
            member in strands.waited_on
            or (member in hungry and member in strands.working)
            or not member.recorded
        )
    ]
    if not stopped:
        return None
    ends = [Strand(member, member.working_thread) for member in stopped]
    # Others may be stuck at the same time, but one that is merely at work must not be named with them.
    for clock in starved:
        for strand in chain_ends(strands, clock.members):
            member = strand.member
            parked = (
                member.state == "sleeping"
                and not member.recording.graces
                and _quiet_for(member) >= STOPPED_AFTER
            )
            if (parked or clock.expired) and not clock.grace and _is_stuck_elsewhere(strands, strand):
                ends.append(strand)
    finding = describe(strands, ends, "state")
    finding.confidence = "proven" if len(finding.culprits) == len(stopped) else "likely"
    return finding


def _quiet_for(member: Member) -> float:
    last = max(
        (op.ended or op.posted for op in member.recording.ops[-1:]), default=member.recording.started_at
    )
    return member.age(max(last, member.recording.native_at))


def _is_stuck_elsewhere(strands: Strands, strand: Strand) -> bool:
    member = strand.member
    stamp = member.stamped_waits.get(strand.thread)
    waits = strand in strands.blocked or (stamp is not None and stamp.op.kind == "idle")
    return member.recorded and not (waits or member.gone) and _quiet_for(member) >= STOPPED_AFTER


def describe(strands: Strands, ends: list[Strand], alarm: Trigger | None) -> Finding:
    job = strands.job
    found = {strand.member: causes.cause_of(job, strand.member, strand.thread) for strand in reversed(ends)}
    culprits = list(reversed(found))
    alike: dict[str, list[Member]] = {}
    for member in culprits:
        cause = found[member]
        alike.setdefault(cause.doing + at(cause.site), []).append(member)
    clauses = [f"{who(them)} {verb(them, 'is', 'are')} {doing}" for doing, them in alike.items()]
    lasting = [cause for cause in map(found.__getitem__, culprits) if not cause.may_pass]
    finding = Finding(
        "straggler",
        (lasting or [found[culprits[0]]])[0].name,
        "weak" if any(member.recording.source == "silence" for member in culprits) else "likely",
        sentence("; ".join([*clauses[:2], *filter(None, [_waiting_for(strands, culprits)])])),
        culprits,
        alarm,
        may_pass=not lasting,
        states={member: cause.name for member, cause in found.items()},
        sites={member: cause.site for member, cause in found.items()},
    )
    finding.evidence += map(sentence, clauses[2:6])
    finding.evidence += [line for member in culprits[:4] for line in found[member].evidence]
    if any(cause.name == "busy" for cause in found.values()):
        finding.missing.append("a profile, which would tell slow all over from stuck in one call")
    return finding


def direct_waiters(strands: Strands, culprits: list[Member]) -> list[Blocked]:
    wanted = set(culprits)
    waits = [blocked for blocked in strands.waiting_for(wanted) if blocked.member not in wanted]
    return sorted(
        waits,
        key=lambda blocked: (blocked.member.rank is None, -round(blocked.lasted), blocked.member.rank or 0),
    )


def _waiting_for(strands: Strands, culprits: list[Member]) -> str:
    waits = direct_waiters(strands, culprits)
    if not waits:
        return ""
    first = waits[0]
    them = [blocked.member for blocked in waits if blocked.need is first.need]
    waited = "waited" if first.failed else verb(them, "has waited", "have waited")
    place = f"in {wait_name(strands.job, first)}{at(first.wait.site)}"
    ending = ", which then failed" if first.failed else ""
    if not first.member.recording.timeless:
        waited += f" {duration(first.lasted)}"
    return f"{who(them)} {waited} for {verb(culprits, 'it', 'them')} {place}{ending}"
