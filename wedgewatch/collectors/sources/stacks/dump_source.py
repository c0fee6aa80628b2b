"""What the readers of stack dumps share: a dump under way for each speaker, and the heading above it."""

from typing import Generic, TypeVar

from wedgewatch.collectors.sources.base import LineSource
from wedgewatch.collectors.sources.prefixes import Line
from wedgewatch.collectors.sources.titles import rank_in_heading

Dump = TypeVar("Dump")


class DumpSource(LineSource, Generic[Dump]):
    dumps: dict[str, Dump] = {}  # by `Speaker.stream`, since the lines of several may be mixed
    heading: tuple[int, ...] = ()  # the rank in a line such as "rank 3:"
    heading_at: int = 0

    def keep(self, dump: Dump) -> None:
        """Adds a dump that has ended to what was found."""
        raise NotImplementedError

    def end(self, stream: str) -> None:
        if dump := self.dumps.pop(stream, None):
            self.keep(dump)

    def finish(self) -> None:
        for stream in list(self.dumps):
            self.end(stream)

    def note_heading(self, line: Line) -> None:
        if rank := rank_in_heading(line.text):
            self.heading, self.heading_at = rank, line.number

    def heading_above(self, line: Line, reach: int) -> tuple[int, ...]:
        """The rank in the last heading, if that is at most `reach` lines up."""
        return self.heading if line.number - self.heading_at <= reach else ()

    def take_heading(self, line: Line, reach: int) -> tuple[int, ...]:
        """The same, for a dump that begins here. No later dump gets that heading."""
        rank, self.heading = self.heading_above(line, reach), ()
        return rank
