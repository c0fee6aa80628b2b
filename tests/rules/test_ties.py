import pytest
from hand_built import collective, host, rank, receive, waits

from wedgewatch.analyzers.rules import ties


def tied_to_first(found, among=lambda _: True, wholes=()):
    processes = found.job.processes
    wholes = [[processes[n] for n in whole] for whole in wholes]
    return sorted(process.rank for process in ties.tied_to(found, processes[:1], among, wholes))


def chain_of_receives():
    seen = [host(n, "waiting", receive(n + 1)) for n in (0, 1, 3)]
    return waits([rank(n, world=5) for n in range(5)], *seen)


def test_waits_tie_ranks_together_through_each_other():
    assert tied_to_first(chain_of_receives()) == [0, 1, 2]


def test_a_process_that_is_left_out_passes_no_tie_on():
    assert tied_to_first(chain_of_receives(), among=lambda process: process.rank != 1) == [0]


def test_one_member_of_a_whole_brings_in_the_rest_and_their_waits():
    assert tied_to_first(chain_of_receives(), wholes=[(2, 3)]) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("completed", "tied"), [(0, [0, 1, 2]), (1, [0])])
def test_an_op_on_a_gpu_ties_its_group_until_it_has_finished(completed, tied):
    ranks = [rank(n, collective(state="enqueued"), backend="nccl", completed=completed) for n in range(3)]
    assert tied_to_first(waits(ranks)) == tied
