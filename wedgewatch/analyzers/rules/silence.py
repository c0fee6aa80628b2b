"""When it tells against a rank that nothing was heard of it.

A rank that never reaches a collective logs no timeout, so it shows only as a gap among its peers. But many
gaps more likely mean that lines or files are missing.
"""

from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.pipeline import FROM_STAGE_BEFORE
from wedgewatch.analyzers.waits.waits import Waits

HEARD_FOR_EACH_SILENT = 2  # ranks, at the least


def silent_ranks(waits: Waits, unseen_ends: list[ProcessView]) -> list[ProcessView]:
    """The unseen ranks that the others' complaints point at."""
    job = waits.job
    if job.shows.whole_host:  # then an unseen rank is on another host, where it may have complained
        return []
    if job.logged("repeats_dropped"):  # a rank may have complained unheard
        return _only_one_missing(waits, unseen_ends)
    found = _among_timeouts(waits, unseen_ends) or _only_one_missing(waits, unseen_ends)
    found = found or _before_waiting_stages(waits, unseen_ends)
    found = [process for process in found if not waits.of.get(process)]  # others' logs show that it waits
    return found or (missing_beside_complaints(waits) if not unseen_ends else [])


def _among_timeouts(waits: Waits, unseen_ends: list[ProcessView]) -> list[ProcessView]:
    """The few silent members of a group whose others timed out. Had they waited too, they would have."""
    silent: set[ProcessView] = set()
    for view in {waits.job.view(blocked.process, blocked.call.group) for blocked in waits.timed_out()}:
        unheard = [process for process in view.members if not process.known] if view else []
        size = len(view.members) if view else 0
        if size and HEARD_FOR_EACH_SILENT * (len(unheard) + _beyond(waits, size)) <= size - len(unheard):
            silent.update(unheard)
    return [process for process in unseen_ends if process in silent]


def _beyond(waits: Waits, size: int) -> int:
    """The members that a group probably has above the highest that logged: hardly any has 5 or 7."""
    return -size % 4 if size % 2 and size > 4 and not waits.job.size_is_stated else 0


def _before_waiting_stages(waits: Waits, unseen_ends: list[ProcessView]) -> list[ProcessView]:
    """The silent stage of a pipeline, if several later stages each wait for the one before."""
    receivers = [b.process for b in waits.blocked.values() if b.op.name == FROM_STAGE_BEFORE]
    stages = {process.info.position["pp"] for process in receivers}
    silent = {b.process.info.position["pp"] for b in waits.waiting_for(unseen_ends) if b.process in receivers}
    return unseen_ends if len(silent) == 1 and len(stages) >= HEARD_FOR_EACH_SILENT else []


def _only_one_missing(waits: Waits, unseen_ends: list[ProcessView]) -> list[ProcessView]:
    """The one rank that left no history, if every wait ends there. Of several, any could be a mere waiter."""
    job = waits.job
    heard = job.lineup.processes
    all_wait = len(heard) >= HEARD_FOR_EACH_SILENT and all(map(waits.holding_up, heard))
    ends = {actor.process for actor in waits.ends(heard)} if all_wait else set()
    return unseen_ends if len(job.unseen) == 1 and ends == set(job.unseen) else []


def missing_beside_complaints(waits: Waits) -> list[ProcessView]:
    """The few unheard ranks, if every rank that was heard has failed for want of a peer."""
    job = waits.job
    heard = [waits.host(process) for process in job.ranks if process.known]
    unheard = [*job.unseen, *(p for p in job.ranks if not p.known and p.rank is not None)]
    # When a whole job is ended, the first ranks to go log nothing, and the rest lose their peers.
    cut_off = bool(job.logged("cancelled") or job.logged("repeats_dropped"))
    complained = all(seen.error and (seen.timed_out or (seen.lost_peer and not cut_off)) for seen in heard)
    return unheard if complained and HEARD_FOR_EACH_SILENT * len(unheard) <= len(heard) else []
