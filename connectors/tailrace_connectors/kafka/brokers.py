"""Where a Kafka cluster is, and the settings for its clients. Needs no driver until one is made.

Invariant: only `settings` gives out the user's properties; no location or error repeats a secret.
"""

import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from tailrace_core.errors import JobBuildError
from tailrace_core.secret import HIDDEN, Secret, hide, is_reference, reveal

_ADDRESS = re.compile(r"([A-Za-z_]+://)?([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d+)?")
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_SECRET = re.compile(r"password|secret|passphrase|jaas|key\.pem|oauthbearer\.config")
_OFFSETS = "Tailrace commits offsets itself, as each checkpoint completes"
_DELIVERY = "Choose with delivery="
_RESERVED = {
    "bootstrap.servers": "Give them as the first argument",
    "auto.offset.reset": "Choose with start=",
    "enable.auto.commit": _OFFSETS,
    "enable.auto.offset.store": _OFFSETS,
    "enable.partition.eof": "Choose with end=",
    "transactional.id": "Tailrace gives each sink of each run its own",
    "enable.idempotence": _DELIVERY,
    "acks": _DELIVERY,
}
_DEFAULTS = {
    "client.id": "tailrace",
    # What matters in the library's log also reaches the error callback, and so our messages.
    "log_level": 0,
    "allow.auto.create.topics": False,
    "reconnect.backoff.max.ms": 1000,
    "socket.keepalive.enable": True,
    "socket.nagle.disable": True,
    "enable.metrics.push": False,
}


def check_topic(name: object) -> str:
    if not isinstance(name, str) or not _TOPIC.fullmatch(name):
        raise JobBuildError(
            f"{name!r} cannot name a topic. Use up to 249 letters, digits, '.', '_' and '-'."
        )
    return name


class Brokers:
    def __init__(self, brokers: str | Sequence[str], properties: Mapping[str, Any] | None) -> None:
        if find_spec("confluent_kafka") is None:
            raise JobBuildError("Kafka needs a driver. In Tailrace's clone: pip install '.[kafka]'")
        listed = brokers if isinstance(brokers, list | tuple) else str(brokers).split(",")
        addresses = sorted(str(address).strip() for address in listed)
        if not addresses or not all(map(_ADDRESS.fullmatch, addresses)):
            raise JobBuildError(
                'Give the brokers as "host:9092,other:9092", and any credentials in properties=.'
            )
        if not isinstance(properties, Mapping | None):
            raise JobBuildError('properties= takes a dict, such as {"security.protocol": "SSL"}.')
        self.address = ",".join(addresses)
        self._properties = dict(properties or {})
        for name in self._properties.keys() & _RESERVED.keys():
            raise JobBuildError(f"Leave {name!r} out of properties=. {_RESERVED[name]}.")

    def __repr__(self) -> str:
        return f"kafka://{self.address}"

    @property
    def needs_secrets(self) -> bool:
        """Whether connecting takes something that only the workers may have."""
        return any(is_reference(str(value)) for value in self._properties.values())

    def get(self, name: str, default: Any = None) -> Any:
        return self._properties.get(name, default)

    def settings(
        self, defaults: Mapping[str, Any] | None = None, fixed: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The user's properties beat `defaults`, and `fixed` beats them."""
        given = {
            name: reveal(value) if isinstance(value, str | Secret) else value
            for name, value in self._properties.items()
        }
        chosen = {**_DEFAULTS, **(defaults or {}), **given, **(fixed or {})}
        return chosen | {"bootstrap.servers": self.address}

    def redact(self, text: str) -> str:
        for name, value in self._properties.items():
            if _SECRET.search(str(name)) and value:
                text = text.replace(str(value), HIDDEN)
        return hide(text)
