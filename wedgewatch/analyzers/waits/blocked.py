"""One actor's wait: the op that it waits for, whom that needs, and how sure all this is."""

import math
from dataclasses import dataclass
from enum import IntEnum

from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.observation import Actor, Observation
from wedgewatch.analyzers.observe.streams import Stream
from wedgewatch.analyzers.waits.peers import Peers
from wedgewatch.evidence.history import Op


class Certainty(IntEnum):
    POSSIBLE = 0  # the actor may not be held up by this at all
    LIKELY = 1  # it is held up, though the wait may end unmet or be for something else
    LASTING = 2  # it has lasted too long to be for much else, or for a side thread to be likely to end it
    SURE = 3  # only its peers can end the wait


@dataclass(eq=False)
class Blocked:
    seen: Observation
    op: Op  # what must finish: for a sync, the op at which its GPU stands
    peers: Peers
    certainty: Certainty = Certainty.LIKELY
    stream: Stream | None = None  # on which `op` stands, if it runs on a GPU
    other_streams: tuple[Stream, ...] = ()  # of other CUDA streams, which a sync may be for instead

    @property
    def actor(self) -> Actor:
        return self.seen.actor

    @property
    def process(self) -> ProcessView:
        return self.seen.actor.process

    @property
    def call(self) -> Op:
        """The call in which it sits, where that is known."""
        return self.seen.call or self.op

    @property
    def site(self) -> str:
        return (self.seen.site if self.seen.call else "") or self.op.site

    @property
    def lasted(self) -> float:
        """Seconds. A wait of unknown length counts as long, and its length is never printed."""
        return math.inf if self.seen.lasted is None else self.seen.lasted

    @property
    def frozen(self) -> bool:
        return self.seen.old

    @property
    def failed(self) -> bool:
        """The wait has ended in an error, and nothing has succeeded since."""
        return self.seen.failed

    @property
    def on_gpu(self) -> bool:
        return self.stream is not None or self.call.kind in ("sync", "replay")
