"""Gathers the observations of every kind of evidence, and merges those about one actor."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.observe import gpus, logs, stacks, stamps, states, work
from wedgewatch.analyzers.observe.observation import Actor, Basis, Observation

OBSERVERS: tuple[Callable[[Job], Iterable[Observation]], ...] = (
    states.observe,
    stamps.observe,
    logs.observe,
    stacks.observe,
    gpus.observe,
    work.observe,
)
_CANNOT_ACT = ("gone", "stopped", "frozen")


class Observations(dict[Actor, Observation]):
    """One for each actor of which anything is known."""

    def __missing__(self, actor: Actor) -> Observation:
        return Observation(actor, "unknown", Basis.SILENCE)


def observe(job: Job) -> Observations:
    return merge(observation for observer in OBSERVERS for observation in observer(job))


def merge(observations: Iterable[Observation]) -> Observations:
    by_actor = grouped((observation.actor, observation) for observation in observations)
    ordered = sorted(by_actor, key=lambda actor: actor.process.sort_key)
    return Observations({actor: _merged(by_actor[actor]) for actor in ordered})


def _merged(observations: list[Observation]) -> Observation:
    """The best basis says what the actor is in, and the others add what that leaves out.

    An actor that can't act keeps the call that it was in, since its peers may be in it too.
    """
    if len(observations) == 1:
        return observations[0]
    best, *others = sorted(observations, key=lambda each: (each.state in _CANNOT_ACT, -each.basis))
    merged = replace(best)
    for other in others:
        merged.site, merged.error = merged.site or other.site, merged.error or other.error
        merged.activity = merged.activity or other.activity
        merged.looks = max(merged.looks, other.looks)
        merged.timed_out |= other.timed_out
        merged.lost_peer |= other.lost_peer
        if other.state in _CANNOT_ACT:
            merged.state = other.state
    return merged
