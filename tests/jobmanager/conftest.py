"""The scripted cluster on which these tests drive the JobManager's state machines."""

import pytest

from tests.jobmanager.scripted import ScriptedCluster


@pytest.fixture
def sim():
    """A cluster with one TaskManager, "a", of two slots."""
    simulation = ScriptedCluster()
    simulation.join("a")
    return simulation
