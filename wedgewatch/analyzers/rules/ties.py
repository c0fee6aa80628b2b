"""Which processes can't be judged apart, because they take part in something that is unfinished."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.waits.waits import Waits

Tie = tuple[object, list[ProcessView]]  # what is equal for all who share it, and those processes


def tied_to(
    waits: Waits,
    processes: list[ProcessView],
    among: Callable[[ProcessView], bool],
    wholes: Iterable[list[ProcessView]] = (),
) -> list[ProcessView]:
    """These, and all that unfinished ops tie them to, directly or through each other.

    Only processes that `among` accepts have ties, since a front end would tie every replica to every other.
    Each of the `wholes` is tied together whatever its members do.
    """
    in_wholes = grouped((process, (id(whole), whole)) for whole in wholes for process in whole)
    tied, known, followed = list(processes), set(processes), set[object]()
    for process in filter(among, tied):  # it grows
        for key, members in chain(_unfinished(waits, process), in_wholes.get(process, ())):
            if key not in followed:
                followed.add(key)
                tied += (each for each in dict.fromkeys(members) if each not in known and among(each))
                known.update(members)
    return tied


def _unfinished(waits: Waits, process: ProcessView) -> Iterator[Tie]:
    """Its waits, the ops in which it died, and the ops on its GPU that are not known to have finished."""
    posted = (waits.host_peers.of(process, op) for op in process.died_in)
    for peers in chain((blocked.peers for blocked in waits.of.get(process, ())), posted):
        yield peers, peers.view.members if peers.view and peers.seq else peers.absent + peers.present
    for stream in waits.streams.of.get(process, {}).values():
        if stream.known_finished < stream.enqueued:
            yield waits.streams.meeting_of(stream), waits.streams.members(stream)
