import itertools

import pytest
from harness import ROOT, Job


@pytest.fixture
def launch(tmp_path):
    """Starts a `harness.Job`, and ends it after the test."""
    jobs, numbers = [], itertools.count()

    def start(program, ranks=2, **options):
        jobs.append(Job(tmp_path / f"job{next(numbers)}", program, ranks, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.end()


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test files in ../shared/data are absent")
    return folder
