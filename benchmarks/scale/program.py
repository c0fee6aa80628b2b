"""One step of a TP x PP x DP job, and how far each rank gets through it."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

WORLD = "0"


class Call(NamedTuple):
    name: str
    kind: str
    group: str
    peer: int | None
    nbytes: int
    site: str


class Layout:
    def __init__(self, tp, pp, dp):
        self.tp, self.pp, self.dp = tp, pp, dp
        self.size = tp * pp * dp

    def __str__(self):
        return f"TP{self.tp} x PP{self.pp} x DP{self.dp}"

    def position(self, rank):
        return {"dp": rank // (self.tp * self.pp), "pp": rank // self.tp % self.pp, "tp": rank % self.tp}

    def groups_of(self, rank):
        """Names by label."""
        dp, pp, tp = self.position(rank).values()
        return {"default_pg": WORLD, "tp": f"tp-{dp}-{pp}", "pp": f"pp-{dp}-{tp}", "dp": f"dp-{pp}-{tp}"}

    @cached_property
    def members(self):
        ranks = defaultdict(list)
        for rank in range(self.size):
            for name in self.groups_of(rank).values():
                ranks[name].append(rank)
        return {name: tuple(members) for name, members in ranks.items()}

    def step(self, rank):
        groups, stage = self.groups_of(rank), self.position(rank)["pp"]

        def site(file, line):
            return f"/opt/venv/lib/python3.11/site-packages/engine/{file}.py:{line}"

        def reduce(label, nbytes, file, line):
            return Call("all_reduce", "collective", groups[label], None, nbytes, site(file, line))

        receive = Call("recv", "recv", groups["pp"], rank - self.tp, 65536, site("pipeline", 31))
        send = Call("send", "send", groups["pp"], rank + self.tp, 65536, site("pipeline", 44))
        return [
            *[receive] * (stage > 0),
            *[reduce("tp", 65536, "attention", 120), reduce("tp", 65536, "mlp", 57)] * 2,
            *[send] * (stage < self.pp - 1),
            reduce("dp", 1024, "experts", 88),
            reduce("default_pg", 8, "scheduler", 212),
        ]


def play(layout, programs):
    """For each rank, how many of its calls finish. A call finishes once all its parties have made it."""
    finished = [0] * layout.size
    arrived = defaultdict(list)
    runnable = list(range(layout.size))
    for rank in runnable:  # grows while it is walked
        if finished[rank] == len(programs[rank]):
            continue
        call = programs[rank][finished[rank]]
        if call.kind == "recv" and call.peer is None:
            continue  # no scenario sends to one
        if call.kind == "collective":
            meeting, parties = call, len(layout.members[call.group])
        else:
            meeting, parties = (
                (call.group, *((rank, call.peer) if call.kind == "send" else (call.peer, rank))),
                2,
            )
        arrived[meeting].append(rank)
        if len(arrived[meeting]) == parties:
            for party in arrived.pop(meeting):
                finished[party] += 1
                runnable.append(party)
    return finished
