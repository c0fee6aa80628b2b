"""Turns each rank's dumps into a recording. The judge lines those up with each other."""

from collections import defaultdict

from wedgewatch.collectors.sources import limits
from wedgewatch.collectors.sources.base import Found
from wedgewatch.collectors.sources.flight import ranks, unpickle
from wedgewatch.collectors.sources.flight.dump import Counts, Dump, GroupInfo, Row
from wedgewatch.collectors.sources.prefixes import Speaker
from wedgewatch.collectors.specimens.compact import compact
from wedgewatch.evidence.history import Channel, Group, Op, Recording, Saved

GLOO_SUFFIX = "#gloo"  # one group can have a backend of each kind, and each counts its own ops


def add_recordings(files: list[Found]) -> None:
    unpickle.CHILD.close()
    holders = {found.file: found for found in files if found.flight}
    complaints: dict[str, list[Dump]] = defaultdict(list)
    dumps = [dump for found in holders.values() for dump in found.flight]
    by_rank = ranks.assign(dumps, lambda dump, problem: complaints[problem].append(dump)) if dumps else {}
    for problem, (dump, *more) in list(complaints.items())[: limits.FINDINGS_KEPT]:
        also = f" (and {len(more)} more like it)" if more else ""
        holders[dump.file].complain(f"its flight-recorder dump {problem}{also}")
    if not by_rank:
        return
    both_backends = len({dump.on_device for dump in dumps}) > 1
    local_ids = _local_ids(dumps)
    for rank, own in by_rank.items():
        process = holders[own[0].file].process(Speaker(rank=rank))
        process.recording = _recording(own, both_backends, local_ids)
        compact(process)
    first, stated_size = next(iter(holders.values())), max(dump.world_size for dump in dumps)
    first.world_size = max(first.world_size, stated_size, max(by_rank) + 1)
    if not all(dump.on_device for dump in dumps):
        first.problems.append(
            "gloo's sends and receives, which the flight recorder leaves out: a rank in one seems free"
        )
    if not stated_size:
        first.problems.append(
            f"the number of ranks: one above {max(by_rank)} that left no dump can't be seen"
        )


LocalIds = dict[tuple[frozenset[int], str], int]


def _local_ids(dumps: list[Dump]) -> LocalIds:
    """A group's counts are filed under the rank's own id for it, which only an entry gives.

    A peer with the same set of ids has created its groups in the same way, so its entries serve too.
    """
    return {
        (frozenset(dump.counts), name): group.local_id
        for dump in dumps
        for name, group in dump.groups.items()
        if group.local_id is not None
    }


def _counts_of(dump: Dump, name: str, local_ids: LocalIds) -> Counts | None:
    if not dump.on_device:
        return None  # gloo's include sends and receives
    local_id = 0 if name == "0" and dump.groups[name].label == "default_pg" else None
    if (
        local_id is None
        and len(dump.groups) == len(dump.counts)
        and all(n.isdecimal() and len(n) < 10 for n in dump.groups)
    ):
        # Ids, and names that are numbers, both go up as groups are created.
        ids = dict(zip(sorted(dump.groups, key=int), sorted(dump.counts), strict=True))
        if all(group.local_id in (None, ids[each]) for each, group in dump.groups.items()):
            local_id = ids[name]
    return dump.counts.get(
        local_ids.get((frozenset(dump.counts), name), -1) if local_id is None else local_id
    )


def _recording(dumps: list[Dump], both_backends: bool, local_ids: LocalIds) -> Recording:
    groups: dict[str, Group] = {}
    rows: list[tuple[Dump, str, Row]] = []
    for dump in dumps:
        suffix = GLOO_SUFFIX if both_backends and not dump.on_device else ""
        groups |= {
            name + suffix: _group(dump, name, info, suffix, local_ids) for name, info in dump.groups.items()
        }
        rows += [(dump, suffix, row) for row in dump.rows]
        dump.rows = []
    if len(dumps) > 1:
        rows.sort(key=lambda each: each[2].posted)
    channels: dict[tuple[str, str, int], Channel] = {}
    ops, numbers, waiting = [], dict[tuple[str, int], int](), set[str]()
    for dump, suffix, row in rows:
        call = dump.calls[row.call]
        op = Op(
            call.name,
            call.kind,
            call.group + suffix,
            row.seq,
            call.peer,
            0,
            call.nbytes,
            call.dtype,
            call.site,
        )
        op.uneven, op.posted = call.uneven, row.posted
        op.number = numbers.setdefault((suffix, row.step), len(numbers) + 1)  # the ops of a batch share one
        op.overdue = row.progress == "expired"
        if unfinished := row.progress in ("scheduled", "started"):
            op.state = "enqueued" if dump.on_device else "open"
            op.started, op.overtaken = row.progress == "started", row.overtaken
        if call.peer is not None:
            key = (op.group, op.kind, call.peer)
            channel = channels.get(key) or channels.setdefault(key, Channel(*key))  # type: ignore[arg-type]
            op.seq = channel.entered = channel.entered + 1
            channel.completed = channel.finished = channel.finished + (not unfinished)
        elif op.group not in waiting:
            groups[op.group].finished = op.seq - unfinished
            waiting.update([op.group] * unfinished)
        if call.peer is None:
            groups[op.group].entered = op.seq
        ops.append(op)
    for channel in channels.values():
        if (finished := groups[channel.group].transfers_finished) is not None:
            groups[channel.group].transfers_finished = finished - (channel.entered - channel.finished)
    for group in groups.values():
        group.completed = None if group.backend == "gloo" else group.finished
    written = [dump.written_at for dump in dumps if dump.written_at]
    saved = Saved(
        max(written) if len(written) == len(dumps) else None,
        all(dump.whole for dump in dumps),
        any(dump.just_finished for dump in dumps),
    )
    return Recording(
        "flight recorder",
        seen_at=max(dump.latest for dump in dumps),
        wall_offset=0.0,
        groups=list(groups.values()),
        channels=list(channels.values()),
        ops=ops,
        timeless=True,
        saved=saved,
    )


def _group(dump: Dump, name: str, info: GroupInfo, suffix: str, local_ids: LocalIds) -> Group:
    group = Group(name + suffix, info.members, info.label, dump.backend or "nccl", timeout=info.timeout)
    if info.entered is not None:
        group.entered = group.finished = info.entered
        group.transfers_finished = info.launches
    elif not dump.whole:
        counts = _counts_of(dump, name, local_ids)
        group.counts = "loose" if counts else "unknown"
        group.entered, group.finished = (counts.enqueued, counts.completed) if counts else (0, 0)
    return group
