"""Find the one op that holds each rank.

A host enqueues far ahead of its device, and a dump doesn't say which ops were asynchronous. To take
each rank's oldest op would make up cycles, so this starts from the ranks that nothing holds, and gives
each other rank an op that leads to them. Only the ranks that are left get their oldest.
"""

from collections import defaultdict
from collections.abc import Iterable

from wedgewatch.collectors.sources.flight.lineup import ROOTED, Traces
from wedgewatch.collectors.sources.flight.trace import Lane, Pending, Trace


class Waits:
    def __init__(self, traces: Traces) -> None:
        self.traces = traces
        self.held_by: dict[Trace, Pending] = {}
        self.begun: dict[Trace, dict[Lane, int]] = {}  # on the lanes where that is less than it has entered
        self.stalled_devices: dict[Trace, Pending] = {}  # each with the op that shows it
        self.mismatched = False
        self._settled: set[Trace] = set()
        self._least_begun: dict[Lane, int] = {}  # by any settled rank
        self._awaited: dict[Lane, int] = defaultdict(int)  # the latest op that holds a settled rank
        self._holders: dict[tuple[Lane, int], dict[Trace, Pending]] = defaultdict(dict)
        self._everyone = list(traces.of.values())
        for trace in self._everyone:
            for pending in trace.pending:
                self._holders[pending.lane, pending.op.seq][trace] = pending
        self._lanes = {lane for lane, _ in self._holders}
        self._least_entered = {lane: min(t.entered[lane] for t in self._seen(lane)) for lane in self._lanes}
        self._choose()

    def _choose(self) -> None:
        differing = {key for key in self._holders if self._differs(*key)}
        self.mismatched = bool(differing)
        odd = {
            t: next((p for p in t.pending if (p.lane, p.op.seq) in differing), None) for t in self._everyone
        }
        self._settle({trace: pending for trace, pending in odd.items() if pending})
        self._find_stalled_devices()
        self._settle(
            {trace: None for trace in self._open() if not trace.pending or trace in self.stalled_devices}
        )
        self._spread()
        self._settle({trace: None for trace in self._open() if self._stuck_on_its_host(trace)})
        self._spread()
        for lane in self._lanes:
            if len(self._seen(lane)) < len(self.traces.ranks_on(lane)):
                self._least_begun[lane] = 0
        self._spread()
        self._settle({trace: _oldest(trace) for trace in self._open()}, keep_acyclic=False)
        # With nobody waiting for it, such a rank would be in no wait and go unnoticed.
        for trace, pending in self.stalled_devices.items():
            if not any(self.has_begun(trace, each) is False for each in self.held_by.values()):
                self.held_by[trace], self.begun[trace] = pending, {}

    def has_begun(self, trace: Trace, pending: Pending) -> bool | None:
        """Whether a rank has begun its part of another's op; None if it has no part in it."""
        lane = pending.lane
        if lane[0] not in trace.groups or (len(lane) > 1 and trace.rank not in lane[1:]):
            return None
        return self.begun[trace].get(lane, trace.entered[lane]) >= pending.op.seq

    def lacks_a_seen_rank(self, pending: Pending) -> bool:
        return any(self.has_begun(trace, pending) is False for trace in self._seen(pending.lane))

    def _seen(self, lane: Lane) -> list[Trace]:
        return [self.traces.of[rank] for rank in self.traces.ranks_on(lane) if rank in self.traces.of]

    def _open(self) -> list[Trace]:
        return [trace for trace in self._everyone if trace not in self._settled]

    def _settle(self, choices: dict[Trace, Pending | None], keep_acyclic: bool = True) -> None:
        self._settled.update(choices)
        for trace, choice in choices.items():
            if choice:
                self.held_by[trace] = choice
                self._awaited[choice.lane] = max(self._awaited[choice.lane], choice.op.seq)
        for trace, choice in choices.items():
            begun = self.begun[trace] = {}
            for pending in trace.pending:
                lane = pending.lane
                if trace in self.stalled_devices:
                    begun[lane] = trace.finished[lane]
                elif keep_acyclic and pending.op.seq <= self._awaited[lane]:
                    continue  # it must not seem to hold up the very ranks that it waits for
                elif choice and pending.step > choice.step and lane != choice.lane:
                    begun.setdefault(lane, pending.op.seq - 1)
            for lane in self._lanes_of(trace):
                own = begun.get(lane, trace.entered[lane])
                self._least_begun[lane] = min(self._least_begun.get(lane, own), own)

    def _lanes_of(self, trace: Trace) -> Iterable[Lane]:
        return self._lanes.intersection([*trace.entered, *((name,) for name in trace.groups)])

    def _spread(self) -> None:
        """Settles, layer by layer, the ranks with an op that a settled rank has not begun."""

        def is_held(pending: Pending) -> bool:
            return pending.op.seq > self._least_begun.get(pending.lane, pending.op.seq)

        while True:
            waiting = self._open()
            layer = {trace: oldest for trace in waiting if is_held(oldest := _oldest(trace))}
            layer = layer or {t: p for t in waiting if (p := next(filter(is_held, t.pending), None))}
            if not layer:
                return
            self._settle(dict(layer))

    def _differs(self, lane: Lane, seq: int) -> bool:
        if len(lane) > 1:
            return len({pending.op.nbytes for pending in self._holders[lane, seq].values()} - {None}) > 1
        ops = [op for trace in self._seen(lane) if (op := trace.collectives[lane[0]].get(seq))]
        sizes = {(op.nbytes, op.dtype) for op in ops if not op.uneven and op.nbytes is not None}
        return len({op.name for op in ops}) > 1 or len(sizes) > 1

    def _find_stalled_devices(self) -> None:
        for (lane, seq), holders in self._holders.items():
            seen = self._seen(lane)
            if self._least_entered[lane] < seq:
                continue
            behind = holders
            if len(holders) == len(seen):  # with timing on, a dump says who has started an op
                behind = {trace: pending for trace, pending in holders.items() if not pending.started}
            # Unless peers have finished an op that needs them all, it may just be queued behind another.
            rooted = any(pending.op.name in ROOTED for pending in holders.values())
            surely_ran = behind is holders and len(lane) == 1 and not rooted
            if 2 * len(behind) <= len(seen) and (
                surely_ran or all(_is_next(*each) for each in behind.items())
            ):
                for trace, pending in behind.items():
                    if trace not in self._settled and trace.dumps[lane[0]].on_device:
                        self.stalled_devices.setdefault(trace, pending)

    def _stuck_on_its_host(self, trace: Trace) -> bool:
        """It has only messages pending, and a peer with just the same ones went on to the next collective."""
        if any(len(pending.lane) == 1 or pending.op.peer not in self.traces.of for pending in trace.pending):
            return False
        own = [(pending.op.name, pending.op.nbytes) for pending in trace.pending]
        for name in trace.groups:
            for peer, next_op in self._holders.get(((name,), trace.entered[name,] + 1), {}).items():
                before = peer.pending[: peer.pending.index(next_op)]
                if own == [(pending.op.name, pending.op.nbytes) for pending in before]:
                    return True
        return False


def _oldest(trace: Trace) -> Pending:
    return next((pending for pending in trace.pending if not pending.overtaken), trace.pending[0])


def _is_next(trace: Trace, pending: Pending) -> bool:
    return pending.step == _oldest(trace).step
