"""The state backends of one step, closed after each test."""

import pytest

from tests.state.cluster import Cluster


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()
