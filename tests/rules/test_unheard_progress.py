"""The progress clock of a host that no longer hears the one on which progress is reported."""

import pytest
from constructed import START, Builder

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.evidence.history import Feed
from wedgewatch.evidence.hosts import Elsewhere, Reports, UnheardHost


@pytest.mark.parametrize("had_heard_progress", [True, False])
@pytest.mark.parametrize("ops_go_on", [True, False])
def test_there_is_an_alarm_only_once_ops_have_stopped(had_heard_progress, ops_go_on):
    job = Builder(2)
    for _ in range(60):
        job.now += 0.5
        job.collective()
    job.collective([0], blocks=not ops_go_on)
    evidence = job.finish(after=0.1 if ops_go_on else 25.0)
    job.recording(0).feeds = [Feed("", 1, START, START)]
    del evidence.processes[1]
    evidence.processes[0].single_host = False
    unheard = [UnheardHost("other", [1], 55.0)]
    evidence.elsewhere = Elsewhere("the store is gone", unheard, Reports(progress=had_heard_progress))
    assert analyze(evidence).alarm != ops_go_on
