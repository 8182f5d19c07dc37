"""Elect one JobManager, and keep what its successor needs, on ZooKeeper or Kubernetes."""

from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.errors import ConfigError
from tailrace_core.ha.election import Deposed, Election, Term

__all__ = ["Deposed", "Election", "Term", "open_election"]


def open_election(config: Config) -> Election:
    """For a config that is highly available. It does not wait for a connection."""
    kind = config[options.HIGH_AVAILABILITY]
    try:
        if kind == "zookeeper":
            from tailrace_core.ha.zookeeper import ZooKeeperElection

            return ZooKeeperElection(config)
        from tailrace_core.ha.kubernetes import KubernetesElection

        return KubernetesElection(config)
    except ModuleNotFoundError:
        raise ConfigError(
            f"high-availability: {kind} needs a driver. "
            f"In Tailrace's clone: pip install '.[{kind}]'"
        ) from None
