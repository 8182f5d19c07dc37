"""Make Kafka clients, and turn their errors into ours.

Invariant: an error ends the job only if waiting cannot cure it. Every other one is an outage.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException

from tailrace_connectors.kafka.brokers import Brokers
from tailrace_core.errors import ConfigError, OutageError, TailraceError

REQUEST_TIMEOUT_S = 10.0

_RIGHTS = "Grant the user the rights that docs/kafka.md lists."
_SIZE = "Raise the topic's max.message.bytes, and run the job again: it goes on where it was."
_CURES = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED: _RIGHTS,
    KafkaError.GROUP_AUTHORIZATION_FAILED: _RIGHTS,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: _RIGHTS,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: _RIGHTS,
    KafkaError.MSG_SIZE_TOO_LARGE: _SIZE,
    KafkaError.RECORD_LIST_TOO_LARGE: _SIZE,
    KafkaError.INVALID_RECORD: "If the topic is compacted, give the sink key=.",
    KafkaError.INVALID_TRANSACTION_TIMEOUT: "Lower transaction.timeout.ms in properties=.",
    KafkaError.POLICY_VIOLATION: "Create the topic yourself.",
    KafkaError.INVALID_REPLICATION_FACTOR: "Create the topic yourself.",
    KafkaError.TOPIC_EXCEPTION: "Choose another name for the topic.",
    KafkaError._UNSUPPORTED_FEATURE: "Use brokers of version 2.8 or later.",
    KafkaError._BAD_COMPRESSION: "The partition is damaged there. Start past it, with start=.",
    KafkaError._BAD_MSG: "The partition is damaged there. Start past it, with start=.",
}
_READING = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
}

# The library has one code for a broker's refusal and for a link that broke during the login.
_REFUSAL = re.compile(
    "SASL authentication error: (?!.*Local: )|Unsupported SASL mechanism|certificate verify failed"
)


class LoginError(TailraceError):
    """The brokers do not accept the client's credentials, or the client does not accept theirs."""


class Client[Handle]:
    """One of the library's clients, and the last trouble that it reported in passing."""

    def __init__(
        self,
        make: Callable[[dict[str, Any]], Handle],
        brokers: Brokers,
        defaults: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
    ) -> None:
        self.brokers = brokers
        # The callback must not refer to this object: in a cycle, the client's threads would linger.
        troubles: dict[int, str] = {}
        self.troubles = troubles

        def note(error: KafkaError) -> None:
            if error.code() != KafkaError._ALL_BROKERS_DOWN:
                troubles.pop(error.code(), None)
                troubles[error.code()] = error.str()

        try:
            self.handle = make(brokers.settings(defaults, fixed) | {"error_cb": note})
        except (KafkaException, TypeError, ValueError) as error:
            reason = error.args[0].str() if isinstance(error, KafkaException) else str(error)
            raise ConfigError(
                f"properties= of {brokers}: {brokers.redact(reason)}. It takes librdkafka's names."
            ) from None

    def failure(self, error: KafkaError, doing: str) -> TailraceError:
        if cure := _CURES.get(error.code()):
            reason = self.brokers.redact(error.str()).rstrip(".")
            return TailraceError(f"{self.brokers} refused to {doing}: {reason}. {cure}")
        return self.outage(doing, error.str())

    def login_failure(self, reason: str, doing: str) -> TailraceError:
        if not _REFUSAL.search(reason):
            return self.outage(doing, reason)
        return LoginError(
            f"Cannot log in to {self.brokers}: {self.brokers.redact(reason).rstrip('.')}. Correct "
            "the credentials or certificates in properties=, and run the job again."
        )

    def outage(self, doing: str, reason: str = "no answer") -> OutageError:
        last = "".join(f" ({trouble})" for trouble in list(self.troubles.values())[-1:])
        return OutageError(
            f"Cannot {doing} at {self.brokers}: {self.brokers.redact(reason + last)}"
        )

    @contextmanager
    def translated(self, doing: str) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            raise self.failure(error.args[0], doing) from None


def make_consumer(
    brokers: Brokers, group: str, fixed: Mapping[str, Any] | None = None
) -> Client[Consumer]:
    """It is given partitions and offsets, and never joins `group`, which the library demands."""
    defaults = {
        "isolation.level": "read_committed",
        "check.crcs": True,
        # A partition that is assigned, or has reached its end, is heard from at the next fetch.
        "fetch.wait.max.ms": 200,
        # By default a full queue stops fetching for a second, in which it runs dry many times.
        "fetch.queue.backoff.ms": 5,
        "fetch.error.backoff.ms": 100,
    }
    return Client(Consumer, brokers, defaults, {**_READING, "group.id": group, **(fixed or {})})
