"""One watched cluster for these tests, whose jobs are canceled after each."""

import pytest

from tests.monitoring.watched import WatchedCluster


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory):
    with WatchedCluster(tmp_path_factory.mktemp("watched")) as made:
        yield made


@pytest.fixture
def watched(shared_cluster):
    yield shared_cluster
    shared_cluster.cancel_all()
