"""Ask a cluster about its topics and offsets, and create topics.

Invariant: every call returns or raises within its timeout, whatever state the brokers are in.
"""

import difflib
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from confluent_kafka import (
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ConfigResource,
    NewTopic,
    OffsetSpec,
)

from tailrace_connectors.kafka.brokers import Brokers
from tailrace_connectors.kafka.clients import REQUEST_TIMEOUT_S, Client
from tailrace_connectors.kafka.positions import Partition
from tailrace_core.errors import JobBuildError, OutageError, TailraceError

_POLL_S = 0.05
_GRACE_S = 1.0
_BROKER_DEFAULT = -1
_LEADER_UNSETTLED = (
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
)
_FIRST, _LAST = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]


@contextmanager
def while_building() -> Iterator[None]:
    """A server that is out of reach before the job has ever run is more likely a mistake."""
    try:
        yield
    except JobBuildError:
        raise
    except OutageError as error:
        raise JobBuildError(f"{error}. Check the address and the credentials.") from None
    except TailraceError as error:
        raise JobBuildError(str(error)) from None


@dataclass(frozen=True)
class Topic:
    name: str
    id: str
    """Differs once a topic has been deleted and made again."""
    partition_count: int
    replicas: int

    @property
    def partitions(self) -> list[Partition]:
        return [Partition(self.name, number) for number in range(self.partition_count)]


class Admin:
    def __init__(self, brokers: Brokers, timeout_s: float = REQUEST_TIMEOUT_S) -> None:
        self.brokers = brokers
        self._client = Client(AdminClient, brokers)
        self._admin = self._client.handle
        self._timeout_s = timeout_s
        self._uncommitted = brokers.get("isolation.level") == "read_uncommitted"

    def topics(self, names: Collection[str]) -> dict[str, Topic]:
        """Those that exist."""
        wanted = TopicCollection(list(names))
        asked = self._admin.describe_topics(wanted, request_timeout=self._timeout_s)
        found = {}
        for name, future in asked.items():
            topic = self._result(future, f"look up {name}", KafkaError.UNKNOWN_TOPIC_OR_PART)
            if topic is not None:
                # A partition that is being moved lists both its old and its new replicas.
                replicas = min(len(partition.replicas) for partition in topic.partitions)
                found[name] = Topic(name, str(topic.topic_id), len(topic.partitions), replicas)
        return found

    def similar_topics(self, name: str) -> list[str]:
        with self._client.translated("list topics"):
            names = self._admin.list_topics(timeout=self._timeout_s).topics
        return difflib.get_close_matches(name, list(names), n=1)

    def create(
        self, name: str, partitions: int = _BROKER_DEFAULT, like: Topic | None = None, **config: str
    ) -> Topic:
        """The topic, which is created unless it exists, and then replicated as `like` is."""
        if topic := self.topics([name]).get(name):
            return topic
        if like:
            config |= self._settings(like.name, "min.insync.replicas")
        new = NewTopic(name, partitions, like.replicas if like else _BROKER_DEFAULT, config=config)
        asked = self._admin.create_topics([new], request_timeout=self._timeout_s)
        self._result(asked[name], f"create {name}", KafkaError.TOPIC_ALREADY_EXISTS)
        deadline = time.monotonic() + self._timeout_s
        while not (topic := self.topics([name]).get(name)):
            if time.monotonic() > deadline:
                raise self._client.outage(f"create {name}", "it has not appeared")
            time.sleep(_POLL_S)
        return topic

    def first_offsets(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        return self._offsets(partitions, _FIRST, True)

    def end_offsets(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        """How far a reader can get now: up to the first transaction that is still open."""
        return self._offsets(partitions, _LAST, self._uncommitted)

    def high_offsets(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        """The ends, open transactions included."""
        return self._offsets(partitions, _LAST, True)

    def offsets_at(self, partitions: Collection[Partition], time_ms: int) -> dict[Partition, int]:
        """Of each partition's first message at or after that time, or else its end."""
        ends = self.end_offsets(partitions)
        found = self._offsets(partitions, OffsetSpec.for_timestamp(time_ms), self._uncommitted)
        return {each: ends[each] if offset < 0 else offset for each, offset in found.items()}

    def reachable_ends(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        """`end_offsets` of those partitions whose leaders answer."""
        ends = {}
        for partition, future in self._ask(partitions, _LAST, self._uncommitted):
            with suppress(KafkaException):
                ends[partition] = future.result().offset
        return ends

    def _settings(self, topic: str, *names: str) -> dict[str, str]:
        resource = ConfigResource("topic", topic)
        asked = self._admin.describe_configs([resource], request_timeout=self._timeout_s)
        found = self._result(asked[resource], f"read the settings of {topic}")
        return {name: found[name].value for name in names if name in found}

    def _ask(
        self, partitions: Iterable[Partition], spec: Any, uncommitted: bool
    ) -> list[tuple[Partition, Future[Any]]]:
        specs = {TopicPartition(*partition): spec for partition in partitions}
        if not specs:
            return []
        level = IsolationLevel.READ_UNCOMMITTED if uncommitted else IsolationLevel.READ_COMMITTED
        asked = self._admin.list_offsets(
            specs, isolation_level=level, request_timeout=self._timeout_s
        )
        return [(Partition(p.topic, p.partition), future) for p, future in asked.items()]

    def _offsets(
        self, partitions: Iterable[Partition], spec: Any, uncommitted: bool
    ) -> dict[Partition, int]:
        """A partition has no leader for a moment after it is made, and while that changes."""
        deadline = time.monotonic() + self._timeout_s
        missing, offsets = list(partitions), dict[Partition, int]()
        while True:
            passing = _LEADER_UNSETTLED if time.monotonic() < deadline else ()
            for partition, future in self._ask(missing, spec, uncommitted):
                found = self._result(future, f"read the offsets of {partition}", *passing)
                if found is not None:
                    offsets[partition] = found.offset
            if not (missing := [each for each in missing if each not in offsets]):
                return offsets
            time.sleep(_POLL_S)

    def _result(self, future: Future[Any], doing: str, *expected: int) -> Any:
        """None for an error whose code is `expected`."""
        troubles, deadline = self._client.troubles, time.monotonic() + self._timeout_s + _GRACE_S
        while not wait([future], _POLL_S).done:
            self._admin.poll(0)
            for code in troubles.keys() & (KafkaError._AUTHENTICATION, KafkaError._SSL):
                raise self._client.login_failure(troubles.pop(code, "the login failed"), doing)
            if time.monotonic() > deadline:
                raise self._client.outage(doing)
        try:
            return future.result()
        except KafkaException as error:
            if error.args[0].code() in expected:
                return None
            raise self._client.failure(error.args[0], doing) from None
