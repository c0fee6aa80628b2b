"""The demo's scenarios, each with the verdict that it must get."""

from typing import NamedTuple


class Scenario(NamedTuple):
    story: str
    verdict: str
    culprits: list[int]


SCENARIOS = {
    "deadlock": Scenario("rank 2 makes an all_reduce that the other ranks skip", "deadlock", [2]),
    "livelock": Scenario(
        "the scheduler leaks its cache, and turns without admitting anything", "livelock", []
    ),
    "straggler": Scenario("rank 1 waits on a queue that nobody fills", "straggler", [1]),
    "dead_rank": Scenario("rank 3 is killed in mid-request", "dead_rank", [3]),
    "healthy": Scenario("requests keep coming, and nothing goes wrong", "healthy", []),
    "idle": Scenario("the requests run out, and every rank blocks", "idle", []),
}
READY = "serving"  # the server prints this once it has produced tokens
