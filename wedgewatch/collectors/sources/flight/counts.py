"""Find a group's counts in a dump. Their key is the rank's own id for it, which only an entry gives."""

from wedgewatch.collectors.sources.flight.dump import Counts, Dump


def counts_of(dump: Dump, name: str, peers: list[Dump]) -> Counts | None:
    if not dump.on_device:
        return None  # gloo's include sends and receives
    local_id = _by_order(dump, name)
    if local_id is None:
        # A peer with the same ids has created its groups in the same way.
        twins = (peer for peer in peers if peer.counts.keys() == dump.counts.keys() and name in peer.groups)
        local_id = next((peer.groups[name].local_id for peer in twins), None)
    return None if local_id is None else dump.counts.get(local_id)


def _by_order(dump: Dump, name: str) -> int | None:
    """Ids, and names that are numbers, both go up as groups are created."""
    if name == "0" and dump.groups[name].label == "default_pg":
        return 0
    if len(dump.groups) != len(dump.counts) or not all(n.isdecimal() and len(n) < 10 for n in dump.groups):
        return None
    ids = dict(zip(sorted(dump.groups, key=int), sorted(dump.counts), strict=True))
    agrees = all(group.local_id in (None, ids[each]) for each, group in dump.groups.items())
    return ids.get(name) if agrees else None
