"""The verdict on processes of which there are only stacks, logs and states."""

from wedgewatch.analyzers.finding import Finding
from wedgewatch.analyzers.gpu import gpu_state
from wedgewatch.analyzers.job import Job
from wedgewatch.analyzers.phrases import sentence
from wedgewatch.analyzers.place_words import doing_of, fold, name_places, state_of
from wedgewatch.analyzers.places import Place
from wedgewatch.analyzers.stack_rules import RULES, Ruling, Scene
from wedgewatch.evidence.ranks import name_ranks
from wedgewatch.evidence.verdict import WEDGES

MOST_PLACES = 8


def judge(job: Job) -> Finding:
    scene = Scene(job.evidence)
    ruling = next(filter(None, (rule(scene) for rule in RULES)), None) or _undecided(scene)
    members = {id(member.process): member for member in job.members}
    culprits = [members[id(place.process)] for place in ruling.culprits]
    culprits += [member for rank in ruling.unseen for member in job.find(job.members[0], rank)]
    finding = Finding(ruling.verdict, ruling.cause, ruling.confidence, sentence(ruling.summary), culprits)
    finding.may_pass = ruling.cause == "compiling"
    for place in scene.places:
        member = members[id(place.process)]
        if ruling.verdict in WEDGES and scene.waits(place):
            finding.waiters.append(member)
        if place.doing and not place.stopped and place.state != "gone":
            finding.states[member] = _state(place)
            finding.doing[member] = doing_of(place)
        if place.frame:
            finding.sites[member] = place.frame.site
    groups = fold([place for place in scene.members if place.doing])
    finding.evidence += [sentence(state_of(group) + _steadiness(group)) for group in groups[:MOST_PLACES]]
    if len(groups) > MOST_PLACES:
        finding.evidence.append(f"The other processes are at {len(groups) - MOST_PLACES} more places.")
    if ruling.verdict != "idle":
        finding.missing += _gaps(scene, ruling)
    if ruling.verdict == "inconclusive":
        finding.next_steps.append("Start the job under `wedgewatch run`, which records who waits for whom.")
    return finding


def _state(place: Place) -> str:
    if place.waits or place.parked:
        return "waiting" if place.waits else "blocked"
    return "idle" if place.doing == "idle_loop" else "running"


def _undecided(scene: Scene) -> Ruling:
    gpus = scene.evidence.gpus
    if scene.stalled:
        summary = "the logs show that work was stuck, but not where it began"
    elif any(gpu.faults for gpu in gpus):
        faulty = next(gpu for gpu in gpus if gpu.faults)
        which = faulty.bus_id or faulty.index
        summary = f"GPU {which} has a fault, {faulty.faults[0]}, but nothing here shows a rank that waits"
    elif not scene.ranks and gpus:
        states = sorted({gpu_state(gpu) for gpu in gpus} - {"unknown"})
        said = f"the GPUs are {' or '.join(states)}" if states else "the GPUs' state can't be told"
        summary = f"{said}, and GPU readings alone don't show whether a job is wedged"
    elif not scene.ranks:
        summary = "nothing here shows where the ranks are"
    elif all(place.moved for place in scene.ranks):
        summary = (
            "the stacks change between samples, so the ranks run; that doesn't show whether work advances"
        )
    else:
        summary = "a healthy job can show these stacks too"
    return Ruling("inconclusive", "no_rings", "weak", summary)


def _steadiness(group: list[Place]) -> str:
    if all(place.profiled for place in group):
        return f", for {min(place.share for place in group):.0%} of a profile"
    samples = min(place.steady_for for place in group)
    return f", in the last {samples} samples" if samples > 1 else ""


def _gaps(scene: Scene, ruling: Ruling) -> list[str]:
    gaps = []
    blind = [place for place in scene.members if place.is_rank and not place.doing and place.state != "gone"]
    if not scene.ranks:
        gaps.append("stacks of the ranks: `py-spy dump --native --pid PID` for each")
    elif scene.unseen and not ruling.unseen:
        gaps.append(f"the stack of {name_ranks(scene.unseen)}")
    elif blind:
        gaps.append(f"the stack of {name_places(blind)}; `py-spy dump --nonblocking` reads a stopped process")
    if scene.ranks and ruling.confidence == "weak" and not scene.stalled:
        if max(len(place.stacks) for place in scene.ranks) < 2 and not any(p.profiled for p in scene.ranks):
            gaps.append("more dumps, some seconds apart, which would show whether the ranks move")
        elif ruling.verdict == "inconclusive":
            gaps.append("a sign that work is pending and doesn't advance, such as a timeout in a log")
    return gaps
