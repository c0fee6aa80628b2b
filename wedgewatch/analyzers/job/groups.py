"""A process group as all of its members saw it, in one numbering."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from wedgewatch.analyzers.job import backends, history
from wedgewatch.analyzers.job.backends import Backend
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.evidence.history import Group, Op
from wedgewatch.evidence.ranks import name_ranks

# For these the flight recorder and the hooks give the same name and size.
_SAME_IN_BOTH = ("all_reduce", "broadcast", "reduce")


@dataclass(eq=False)
class GroupView:
    name: str
    ranks: tuple[int, ...]
    members: list[ProcessView] = field(default_factory=list)  # all of them, seen or not
    parts: dict[ProcessView, Group] = field(default_factory=dict)  # of those that have created it
    _native_ops: dict[ProcessView, dict[int, Op]] = field(default_factory=dict)

    @cached_property
    def _label(self) -> str:
        return next((part.label for part in self.parts.values() if part.label), "")

    @cached_property
    def backend(self) -> Backend:
        return backends.named(next((part.backend for part in self.parts.values() if part.backend), ""))

    @property
    def is_world(self) -> bool:
        return self._label == "default_pg" or self.name.partition("#")[0] == "0"

    @property
    def short_title(self) -> str:
        return "world" if self.is_world else self._label or f"group {self.name[:12]}"

    @cached_property
    def title(self) -> str:
        members = f" ({name_ranks(self.ranks)})" if self.ranks else ""
        return "the world group" if self.is_world else f"group {self._label or self.name[:12]}{members}"

    @cached_property
    def native(self) -> bool:
        """The hooks' counts don't line up, so it is numbered with the ops from C++ counted in."""
        parts = self.parts.values()
        counts = {part.hidden for part in parts if part.hidden is not None}
        return len(counts) > 1 or any(
            op.state == "open" and not any(wait.op.group == self.name for wait in process.recording.waits)
            for process, part in self.parts.items()
            for op in part.native_ops
        )

    @cached_property
    def exact(self) -> bool:
        """Whether equal sequence numbers surely mean the same op, as a proof needs."""
        parts = self.parts.values()
        if self.native or any(process.recording.counts_lost for process in self.parts):
            return False
        return not any(part.hides for part in parts) or all(part.hidden is not None for part in parts)

    @cached_property
    def has_unseen(self) -> bool:
        return any(process.unseen for process in self.members)

    def shift(self, process: ProcessView) -> int:
        """What to add to the sequence number in one of its stamps."""
        part = self.parts.get(process)
        return (part.hidden or 0) if part and self.native else 0

    def entered(self, process: ProcessView) -> int:
        part = self.parts.get(process)
        return part.entered + self.shift(process) if part else 0

    @cached_property
    def entered_by_all(self) -> int:
        return min((self.entered(process) for process in self.members if process.recorded), default=0)

    def has_finished(self, process: ProcessView, seq: int) -> bool:
        part = self.parts.get(process)
        if part is None:
            return False
        op = self.ops(process).get(seq)
        return op.state == "done" if op else part.finished >= seq

    def ops(self, process: ProcessView) -> Mapping[int, Op]:
        """Its collectives by sequence number."""
        if not self.native:
            return process.ops_on(self.name)
        if process not in self._native_ops:
            self._native_ops[process] = self._in_native_numbering(process)
        return self._native_ops[process]

    @cached_property
    def unlike(self) -> set[int]:
        """The sequence numbers at which its members' collectives differ, if only in their lines."""
        return history.differing(map(self.ops, self.parts), history.call_of)

    @cached_property
    def mismatched(self) -> set[int]:
        """Those at which they differ in what must be the same."""
        return history.differing(map(self.ops, self.parts), history.signature) if self.unlike else set()

    def _in_native_numbering(self, process: ProcessView) -> dict[int, Op]:
        part = self.parts.get(process)
        if part is None or part.hidden is None:
            return {}
        if part.hidden == 0:
            stamped = process.ops_on(self.name).values()
            return {op.seq: replace(op, peer=None) for op in stamped if op.name in _SAME_IN_BOTH}
        sites = {w.op.seq + part.hidden: w.site for w in process.recording.waits if w.op.group == self.name}
        return {op.seq: replace(op, site=sites.get(op.seq, "")) for op in part.native_ops}
