"""Waits that every peer has met and that still don't finish: the fault is in a device or a transport."""

from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.gpu import GpuState, gpu_state
from wedgewatch.analyzers.member import Member
from wedgewatch.analyzers.phrases import at, fold_waits, how_long, sentence, verb, who
from wedgewatch.analyzers.strands import Blocked, Strands


def describe(strands: Strands, inside: list[Blocked]) -> Finding:
    job = strands.job
    members = list(dict.fromkeys(blocked.member for blocked in inside))
    gpus = {member: job.gpus.of(member.process) for member in job.members}
    states: dict[Member, set[GpuState]] = {
        member: set(map(gpu_state, gpus[member])) for member in job.members
    }
    lasted = how_long(*inside)
    waits = fold_waits(job, inside)

    faulty = [member for member in members if any(gpu.faults for gpu in gpus[member])]
    behind = [b.member for b in inside if b.need.view and all(peer is b.member for peer in b.need.present)]
    spinning = [member for member in job.members if "spinning" in states[member]]
    quiet = [member for member in members if states[member] == {"idle"}] if spinning else []
    computing = [member for member in members if "computing" in states[member]]
    if stalled := dict.fromkeys(faulty or behind or quiet):
        why = (
            "reports a fault"
            if faulty
            else "has not finished what its peers have"
            if behind
            else "is idle while others spin"
        )
        theirs = fold_waits(job, [blocked for blocked in inside if blocked.member in stalled], most=2)
        summary = f"The device or transport of {who(stalled)} {why}: {theirs}."
        finding = Finding("straggler", "device", "likely", summary, list(stalled))
        finding.may_pass = set(stalled) <= set(computing)
    elif computing:
        summary = (
            f"{who(computing)} {verb(computing, 'is', 'are')} computing on the GPU, after {lasted}: {waits}"
        )
        finding = Finding("straggler", "computing", "likely", sentence(summary), computing, may_pass=True)
    else:
        finding = _nobody(inside, waits, lasted, spinning)
    finding.alarm = "progress_clock"
    _add_replays(inside, finding)
    return finding


def _nobody(inside: list[Blocked], waits: str, lasted: str, spinning: list[Member]) -> Finding:
    at_sync = any(blocked.wait.op.kind in ("sync", "replay") for blocked in inside)
    stamped = at_sync and not all(blocked.wait.inferred for blocked in inside)
    spin = ", while the GPUs spin" if spinning else ""
    finding = Finding(
        "deadlock",
        "host_sync" if stamped else "below_python",
        "likely",
        f"Nothing has finished below Python for {lasted}{spin}: {waits}.",
    )
    if spinning:
        finding.ruled_out.append(
            "Long compute: the GPUs show no memory activity and draw far less than their cap."
        )
    elif at_sync or any(
        op.state == "enqueued" for blocked in inside for op in blocked.member.recording.ops[-8:]
    ):
        finding.confidence, finding.may_pass = "weak", True
        finding.missing.append("GPU samples that show spinning, without which this may be one long kernel")
    return finding


def _add_replays(inside: list[Blocked], finding: Finding) -> None:
    replays: dict[str, list[Member]] = {}
    for blocked in inside:
        for op in reversed(blocked.member.recording.ops):
            if op.kind == "sync" and op.state == "done":
                break  # the device had finished all before it
            if op.kind == "replay":
                after = (
                    ""
                    if blocked.wait.op.kind == "replay"
                    else f", before {blocked.wait.op.name}{at(blocked.wait.site)}"
                )
                replays.setdefault(f"{op.name}{at(op.site)}{after}", []).append(blocked.member)
                break
    for place, members in list(replays.items())[:3]:
        finding.evidence.append(f"The last unfinished graph launch of {who(members)} is {place}.")
    if replays:
        finding.evidence.append("Ops inside a CUDA graph run no Python, so they leave no stamps.")
        if finding.verdict == "deadlock":
            finding.cause = "graph_replay"
