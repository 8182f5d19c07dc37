"""The election on Kubernetes: a Lease says who leads, and one ConfigMap holds the entries.

Invariant: a term begins by writing its epoch into the ConfigMap, and every write replaces the very
version of it in which that epoch was seen. With one object, that fences new entries too.
"""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import httpx2
import lightkube
import yaml
from lightkube.models.coordination_v1 import LeaseSpec
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.coordination_v1 import Lease
from lightkube.resources.core_v1 import ConfigMap

from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.errors import ConfigError, OutageError
from tailrace_core.ha.election import CALL_TIMEOUT_S, Deposed, Term

_EPOCH = "epoch"
_NOT_FOUND, _CONFLICT = 404, 409
_DENIED = (401, 403)
_INVALID = (413, 422)


class _Objects:
    """The cluster's Lease and ConfigMap."""

    def __init__(self, config: Config) -> None:
        # It would log every request.
        logging.getLogger("httpx2").setLevel(logging.WARNING)
        file = config[options.KUBERNETES_CONFIG_FILE]
        try:
            self.client = lightkube.Client(
                lightkube.KubeConfig.from_file(file) if file else None,
                namespace=config[options.KUBERNETES_NAMESPACE],
                timeout=httpx2.Timeout(CALL_TIMEOUT_S),
                lazy=False,
            )
        except lightkube.ConfigError, OSError, KeyError, TypeError, yaml.YAMLError:
            raise ConfigError(
                f"Cannot load Kubernetes credentials from {file or 'the usual places'}. Run in a "
                f"pod with a service account, or set {options.KUBERNETES_CONFIG_FILE.key} to a "
                "kubeconfig file."
            ) from None
        self._allowed: set[tuple[Any, type]] = set()
        cluster_id = config[options.CLUSTER_ID]
        self._names: dict[type, str] = {
            Lease: f"{cluster_id}-leader",
            ConfigMap: f"{cluster_id}-jobs",
        }

    def get(self, kind: Any) -> Any:
        """An object that does not exist comes back empty, with no resource version."""
        with self._explained(self.client.get, kind, harmless=_NOT_FOUND):
            return self.client.get(kind, self._names[kind])
        return kind(metadata=ObjectMeta(name=self._names[kind]))

    def put(self, changed: Any) -> bool:
        """False if the object has changed since it was got."""
        store = self.client.replace if changed.metadata.resourceVersion else self.client.create
        with self._explained(store, type(changed), harmless=_CONFLICT):
            store(changed)
            return True
        return False

    @contextmanager
    def _explained(self, verb: Any, kind: type, harmless: int) -> Iterator[None]:
        try:
            yield
        except lightkube.ApiError as error:
            code, message = error.response.status_code, error.status.message
            if code in _DENIED:
                # An API server that has just started refuses everyone until it has read the roles.
                raise (OutageError if (verb, kind) in self._allowed else ConfigError)(
                    f"Kubernetes refused: {message}. A JobManager needs create, get and update on "
                    f"the Lease {self._names[Lease]} and the ConfigMap {self._names[ConfigMap]}; "
                    "TaskManagers and commands need get on the Lease."
                ) from None
            if code in _INVALID:
                raise ConfigError(
                    f"Kubernetes refused: {message}. {options.CLUSTER_ID.key} must be a name in "
                    "lower case, and one cluster holds about 1,000 running or resumable jobs."
                ) from None
            if code != harmless:
                raise OutageError(f"The Kubernetes API server failed: {message}") from None
        except httpx2.HTTPError as error:
            raise OutageError(f"The Kubernetes API server does not answer ({error}).") from None
        self._allowed.add((verb, kind))


def _epoch_of(entries: ConfigMap) -> int:
    return int((entries.data or {}).get(_EPOCH, 0))


class KubernetesElection:
    def __init__(self, config: Config) -> None:
        self.lease_s = config[options.KUBERNETES_LEASE] / 1000
        self._objects = _Objects(config)
        self._seen_spec: LeaseSpec | None = None
        self._seen_at = 0.0

    def leader(self) -> str | None:
        spec = self._objects.get(Lease).spec
        return (spec and spec.holderIdentity) or None

    def try_lead(self, claim: str) -> Term | None:
        objects = self._objects
        lease = objects.get(Lease)
        spec = lease.spec or LeaseSpec()
        if spec.holderIdentity not in (None, "", claim) and not self._has_run_out(spec):
            return None
        # The Lease may have been deleted, and with it its count.
        epoch = max(spec.leaseTransitions or 0, _epoch_of(objects.get(ConfigMap))) + 1
        now = datetime.now(UTC)
        lease.spec = LeaseSpec(
            holderIdentity=claim,
            leaseDurationSeconds=math.ceil(self.lease_s),
            leaseTransitions=epoch,
            acquireTime=now,
            renewTime=now,
        )
        if not objects.put(lease):
            return None
        while _epoch_of(entries := objects.get(ConfigMap)) < epoch:
            entries.data = (entries.data or {}) | {_EPOCH: str(epoch)}
            if objects.put(entries):
                return _Term(objects, claim, epoch)
        return None

    def close(self) -> None:
        self._objects.client.close()

    def _has_run_out(self, spec: LeaseSpec) -> bool:
        """By how long this process has seen it unchanged, since machines' clocks differ."""
        if spec != self._seen_spec:
            self._seen_spec, self._seen_at = spec, time.monotonic()
        return time.monotonic() - self._seen_at > (spec.leaseDurationSeconds or 0)


class _Term:
    def __init__(self, objects: _Objects, claim: str, epoch: int) -> None:
        self._objects = objects
        self._claim = claim
        self._writing = threading.Lock()
        self.epoch = epoch

    def names(self) -> list[str]:
        return [name for name in self._entries().data if name != _EPOCH]

    def read(self, name: str) -> str | None:
        text: str | None = self._entries().data.get(name)
        return text

    def write(self, name: str, text: str | None) -> None:
        with self._writing:
            while True:
                entries = self._entries()
                entries.data.pop(name, None)
                if text is not None:
                    entries.data[name] = text
                if self._objects.put(entries):
                    return

    def confirm(self) -> None:
        self._entries()

    def renew(self) -> None:
        self.confirm()
        self._hand_lease_to(self._claim)

    def resign(self) -> None:
        self._hand_lease_to(None)

    def _hand_lease_to(self, claim: str | None) -> None:
        while True:
            lease = self._objects.get(Lease)
            spec = lease.spec or LeaseSpec()
            if (spec.holderIdentity, spec.leaseTransitions) != (self._claim, self.epoch):
                raise Deposed
            spec.holderIdentity, spec.renewTime = claim, datetime.now(UTC)
            if self._objects.put(lease):
                return

    def _entries(self) -> Any:
        entries = self._objects.get(ConfigMap)
        if _epoch_of(entries) != self.epoch:
            raise Deposed
        return entries
