"""However a job's ranks are split into replicas, one wedge is one alarm, with the same culprits."""

import random

import pytest
from msgspec.structs import replace

from wedgewatch.watchdog.judge import Look

from . import rings, wedges
from .checks import BACKENDS, is_right, require, seeds


def in_replicas(wedge, seed, age):
    evidence = rings.evidence(wedge.job, age=age)
    count = random.Random(seed).choice([2, 3, 4])
    for process in evidence.processes:
        name = f"dp{process.rank * count // len(evidence.processes)}"
        process.recording.feeds = [replace(feed, replica=name) for feed in process.recording.feeds]
    return evidence


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fault", wedges.FAULTS)
def test_one_wedge_is_one_alarm(backend, fault):
    for seed in seeds(3):
        wedge = wedges.wedge(backend, fault, seed)
        for age in (4.0, 605.0):  # before and after the clocks have run out
            whole = Look(in_replicas(wedge, seed, age))
            if whole.verdict.alarm and is_right(whole.verdict, wedge):
                alarms = [look.verdict for look in whole.by_replica().values() if look and look.verdict.alarm]
                holds = len(alarms) == 1 and is_right(alarms[0], wedge)
                require(holds, wedge, f"replicas, age={age}", *alarms)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fault", wedges.FAULTS)
def test_one_replicas_wedge_hides_no_other(backend, fault):
    for seed in seeds(2):
        other = random.Random(f"{fault}{seed}").choice([each for each in wedges.FAULTS if each != "dead"])
        both = {"a": wedges.wedge(backend, fault, seed), "b": wedges.wedge(backend, other, seed + 1)}
        parts = {name: rings.evidence(wedge.job) for name, wedge in both.items()}
        for name, part in parts.items():
            for process in part.processes:
                process.id, process.world, process.replica = name + process.id, name, name
                process.recording.feeds = [replace(feed, replica=name) for feed in process.recording.feeds]
        looks = Look(replace(parts["a"], processes=parts["a"].processes + parts["b"].processes)).by_replica()
        for name, wedge in both.items():
            if is_right(Look(parts[name]).verdict, wedge):
                verdict = looks[name] and looks[name].verdict
                require(is_right(verdict, wedge), wedge, f"replica {name}", verdict)
