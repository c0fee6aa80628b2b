"""What a look at a job can't see, and so must not conclude."""

from collections.abc import Collection, Mapping

from wedgewatch.collectors.jobs import run_folder
from wedgewatch.collectors.jobs.run_folder import LiveJob
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.evidence import causes
from wedgewatch.recorder import layout
from wedgewatch.watchdog import judge
from wedgewatch.watchdog.episodes import State
from wedgewatch.watchdog.judge import Look

OPS_FINISH_WITHIN = 2.0  # seconds, in a job that works


def looks_by_replica(
    job: LiveJob, look: Look | None, known: Mapping[str, State], resting: Collection[str] = ()
) -> dict[str, Look | None]:
    """What to step each replica's episodes with, the `known` ones included. None can't be judged."""
    if look is None or not is_whole(job, look):
        return dict.fromkeys(known)
    looks = dict.fromkeys(known, None if look.verdict.alarm else look) | look.by_replica()
    may_hide = _may_hide_a_wedge(job, look)
    for name, each in looks.items():
        if each and not each.verdict.alarm and (may_hide or _has_yet_to_move(each, known.get(name), resting)):
            looks[name] = None
    return looks


def _has_yet_to_move(look: Look, state: State | None, resting: Collection[str]) -> bool:
    """It is no recovery that the clients have left, or that a pause has set the progress clock back."""
    if state is None or state.episode is None:
        return False
    lasted = look.at - state.episode.started
    if look.culprits_stand_still(state.episode.verdict, lasted, resting):
        return True
    if state.episode.verdict.trigger != "progress_clock":
        return False
    clocks = [clock for clock in look.clocks if state.replica in ("", clock.replica)]
    return any(c.stalled_for > 0 and c.overdue is None and c.progress_age > lasted for c in clocks)


def is_whole(job: LiveJob, look: Look) -> bool:
    """Whether every ring was read. The one that wasn't may be the one that shows the progress."""
    return sum(process.news_age is None for process in look.evidence.processes) == len(job.rings)


def has_left(ring: RingFile) -> bool:
    """Whether its process is gone, or has marked its exit."""
    return run_folder.is_gone(ring) or ring.words[layout.EXIT_AT] > 0


def lost_rings(job: LiveJob, look: Look) -> list[str]:
    removed = [f"the ring {ring.path} has been removed" for ring in job.rings if ring.removed]
    return [
        line.removeprefix("ring: ") for line in look.evidence.missing if line.startswith("ring: ")
    ] + removed


def parts_off(look: Look) -> list[str]:
    """What the job's live processes have switched off, and the hosts that can't be heard."""
    here = [p for p in look.evidence.processes if p.news_age is None and not judge.is_gone(p)]
    off = [
        f"{part} is off: {why}" for p in here if p.recording for part, why in p.recording.switched_off.items()
    ]
    if here and (elsewhere := look.evidence.elsewhere):
        off += [f"only this host is seen: {elsewhere.lost}"] if elsewhere.lost else []
        off += [f"host {each.host} is unreachable" for each in elsewhere.unheard]
    return list(dict.fromkeys(off))


def _may_hide_a_wedge(job: LiveJob, look: Look) -> bool:
    """A job that is paused, is shutting down or has gone out of sight has not recovered."""
    ranks = [ring for ring in job.rings if run_folder.is_essential(ring)] or job.rings
    if all(map(has_left, ranks)) or look.is_shutting_down:
        return True
    elsewhere = look.evidence.elsewhere
    is_stopping = elsewhere and elsewhere.stopping
    if is_stopping or look.cause in (causes.PAUSED, causes.ENDED, causes.AWAITING_NEWS):
        return True
    recordings = [process.recording for process in look.evidence.processes if process.recording]
    return bool(elsewhere and elsewhere.unheard) and not any(
        op.group and op.state == "done" and each.seen_at - (op.ended or 0.0) < OPS_FINISH_WITHIN
        for each in recordings
        for op in each.ops
    )
