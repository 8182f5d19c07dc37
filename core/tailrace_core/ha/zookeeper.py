"""The election on ZooKeeper: an ephemeral `leader` node, an `epoch` node, and entries under `jobs`.

Invariant: the transaction that creates `leader` raises the version of `epoch`, and every write is
a transaction that checks that version.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kazoo.client import KazooClient, KazooState
from kazoo.exceptions import (
    AuthFailedError,
    BadVersionError,
    KazooException,
    NoAuthError,
    NodeExistsError,
    NoNodeError,
    RolledBackError,
    RuntimeInconsistency,
)
from kazoo.handlers.threading import KazooTimeoutError

from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.errors import ConfigError, OutageError
from tailrace_core.ha.election import CALL_TIMEOUT_S, Deposed, Term

_RECONNECT = {"max_tries": -1, "max_delay": 0.5}


class _Nodes:
    """The cluster's nodes, by paths below its own."""

    def __init__(self, quorum: str, root: str, session_s: float) -> None:
        self._quorum = quorum
        self._root = root
        # Outages are reported by the callers, once, and not at every try.
        logging.getLogger("kazoo").setLevel(logging.ERROR)
        try:
            self.client = KazooClient(quorum, timeout=session_s, connection_retry=_RECONNECT)
        except ValueError:
            raise ConfigError(
                f"{options.ZOOKEEPER_QUORUM.key} must be HOST:PORT,HOST:PORT,... not {quorum!r}."
            ) from None
        self._connected = threading.Event()
        self.client.add_listener(self._follow)
        self.client.start_async()

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def call(self, start: Callable[[], Any]) -> Any:
        """Raises NoNodeError, NodeExistsError and BadVersionError as they are."""
        try:
            # Without a connection, kazoo would queue every request until there is one.
            if not self._connected.wait(CALL_TIMEOUT_S):
                raise KazooTimeoutError
            result = start().get(timeout=CALL_TIMEOUT_S)
            for part in result if isinstance(result, list) else ():
                echo = isinstance(part, RolledBackError | RuntimeInconsistency)
                if isinstance(part, Exception) and not echo:
                    raise part
            return result
        except NoNodeError, NodeExistsError, BadVersionError:
            raise
        except NoAuthError, AuthFailedError:
            raise ConfigError(
                f"ZooKeeper at {self._quorum} denies access to {self._root}. Change its ACL, or "
                f"set {options.ZOOKEEPER_ROOT.key} to a path that is open to this client."
            ) from None
        except KazooException, KazooTimeoutError:
            raise OutageError(f"ZooKeeper at {self._quorum} does not answer.") from None

    def read(self, name: str) -> str | None:
        try:
            content, _ = self.call(lambda: self.client.get_async(self.path(name)))
        except NoNodeError:
            return None
        return bytes(content).decode(errors="replace")

    def _follow(self, state: str) -> None:
        if state == KazooState.CONNECTED:
            self._connected.set()
        else:
            self._connected.clear()


class ZooKeeperElection:
    def __init__(self, config: Config) -> None:
        quorum = config[options.ZOOKEEPER_QUORUM]
        if quorum is None:
            raise ConfigError(
                f"high-availability: zookeeper needs {options.ZOOKEEPER_QUORUM.key}, such as "
                "zk1:2181,zk2:2181,zk3:2181."
            )
        self.lease_s = config[options.ZOOKEEPER_SESSION_TIMEOUT] / 1000
        parts = (*config[options.ZOOKEEPER_ROOT].split("/"), config[options.CLUSTER_ID])
        self._nodes = _Nodes(quorum, "".join(f"/{part}" for part in parts if part), self.lease_s)

    def leader(self) -> str | None:
        return self._nodes.read("leader")

    def try_lead(self, claim: str) -> Term | None:
        nodes, client = self._nodes, self._nodes.client
        holder = self.leader()
        if holder not in (None, claim):
            return None
        for name in ("epoch", "jobs"):
            with suppress(NodeExistsError):
                nodes.call(lambda name=name: client.create_async(nodes.path(name), makepath=True))  # type: ignore[misc]
        takeover = client.transaction()
        if holder is not None:
            # Left by a term of this process that could not resign.
            takeover.delete(nodes.path("leader"))
        takeover.create(nodes.path("leader"), claim.encode(), ephemeral=True)
        takeover.set_data(nodes.path("epoch"), b"")
        try:
            return _Term(nodes, claim, nodes.call(takeover.commit_async)[-1].version)
        except NodeExistsError, NoNodeError:
            return None

    def close(self) -> None:
        self._nodes.client.stop()
        self._nodes.client.close()


class _Term:
    def __init__(self, nodes: _Nodes, claim: str, epoch: int) -> None:
        self._nodes = nodes
        self._claim = claim
        self.epoch = epoch

    def names(self) -> list[str]:
        nodes = self._nodes
        return list(nodes.call(lambda: nodes.client.get_children_async(nodes.path("jobs"))))

    def read(self, name: str) -> str | None:
        return self._nodes.read(f"jobs/{name}")

    def write(self, name: str, text: str | None) -> None:
        change, path = self._fenced(), self._nodes.path(f"jobs/{name}")
        exists = self.read(name) is not None
        if text is not None:
            (change.set_data if exists else change.create)(path, text.encode())
        elif exists:
            change.delete(path)
        self._commit(change)

    def confirm(self) -> None:
        self._commit(self._fenced())

    def renew(self) -> None:
        # The session is the lease, and kazoo keeps it alive. Unlike a read, a transaction shows
        # that the server is still part of a quorum.
        self.confirm()
        if self._nodes.read("leader") != self._claim:
            raise Deposed

    def resign(self) -> None:
        change = self._fenced()
        change.delete(self._nodes.path("leader"))
        self._commit(change)

    def _fenced(self) -> Any:
        change = self._nodes.client.transaction()
        change.check(self._nodes.path("epoch"), self.epoch)
        return change

    def _commit(self, change: Any) -> None:
        try:
            self._nodes.call(change.commit_async)
        except BadVersionError, NoNodeError, NodeExistsError:
            raise Deposed from None
