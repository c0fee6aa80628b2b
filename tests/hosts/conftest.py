import cluster as clusters
import pytest


@pytest.fixture
def cluster(tmp_path):
    """Makes a `cluster.Cluster` of so many hosts, and ends it after the test."""
    if not clusters.is_possible():
        pytest.skip("hosts as namespaces need root, iproute2 and util-linux")
    made = []

    def make(size=2):
        made.append(clusters.Cluster(tmp_path, size))
        return made[-1]

    yield make
    for each in made:
        each.end()
