"""The verdict's line for each process."""

from wedgewatch.analyzers import causes
from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.member import FROZEN_AFTER, Member
from wedgewatch.analyzers.needs import Need
from wedgewatch.analyzers.phrases import op_name, short_site, wait_name
from wedgewatch.analyzers.strands import Blocked, Strands
from wedgewatch.evidence.verdict import ProcessVerdict, Role


def describe_processes(strands: Strands, finding: Finding) -> list[ProcessVerdict]:
    job = strands.job
    culprits, waiters = set(finding.culprits), set(finding.waiters)
    wedged = finding.verdict not in ("healthy", "idle")
    ids: dict[Need, list[str]] = {}  # one list for all the members of a collective
    needs = {blocked.need for blocked in strands.blocked.values()}
    named = {peer for need in needs for peer in need.absent}
    on_culprit = {need for need in needs if not culprits.isdisjoint(need.absent)}

    def held_up(blocked: Blocked) -> bool:
        return blocked.frozen or blocked.failed or blocked.need in on_culprit

    lines = []
    for member in (*job.members, *(m for m in job.unseen if m in culprits or m in named)):
        blocked = strands.principal(member)
        if finding.states.get(member) == "turning" or (
            finding.verdict == "healthy" and blocked and not blocked.frozen
        ):
            blocked = None  # it is only passing through
        waits = blocked is not None and not member.stopped and (blocked.failed or not member.gone)
        if blocked and blocked.need not in ids:
            ids[blocked.need] = [peer.id for peer in blocked.need.absent]
        role: Role = "bystander"
        if member in culprits:
            role = "culprit"
        elif member in waiters or (wedged and waits and blocked and held_up(blocked)):
            role = "waiter"
        site = finding.sites.get(member) or (blocked.wait.site if blocked else causes.where(member))
        lines.append(
            ProcessVerdict(
                id=member.id,
                rank=member.rank,
                name=member.process.name,
                pid=member.process.pid,
                host=member.process.host,
                role=role,
                state=finding.states.get(member) or _state(member, blocked, member in waiters),
                site=short_site(site) or None,
                waits_on=ids[blocked.need] if blocked and waits else [],
                doing=finding.doing.get(member) or _doing(strands, member, blocked),
            )
        )
    return sorted(lines, key=lambda line: (line.rank is None, line.rank or 0, line.id))


def _state(member: Member, blocked: Blocked | None, waiter: bool) -> str:
    stamp = member.stamped_waits.get(member.working_thread)
    if member.gone:
        return "exited" if member.recording.exit == "clean" else "dead"
    if member.stopped or member.state == "stopped":
        return "stopped"
    if blocked or waiter:
        return "failed" if blocked and blocked.failed else "waiting"
    if stamp and stamp.op.kind == "idle":
        return "idle"
    if not member.recorded and not member.process.dumps:
        return "unknown"
    return "silent" if member.silent else "running"


def _doing(strands: Strands, member: Member, blocked: Blocked | None) -> str:
    stamp = member.stamped_waits.get(member.working_thread)
    if blocked:
        return f"{'failed ' if blocked.failed else ''}in {wait_name(strands.job, blocked, brief=True)}"
    if stamp and stamp.op.kind in ("idle", "span"):
        return f"in {stamp.op.name}"
    last = member.recording.ops[-1] if member.recording.ops else None
    if last is None:
        return ""
    recent = member.age(last.ended or last.posted) < FROZEN_AFTER and not member.gone
    return "between ops" if recent else f"after {op_name(strands.job, member, last, brief=True)}"
