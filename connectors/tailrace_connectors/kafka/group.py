"""Read and commit a consumer group's offsets, without joining it.

It uses a consumer: the admin client's calls for groups crash the process when the coordinator
answers late, moves or drops the link.

Invariant: no call waits longer than its timeout for an answer, and commits land in order.
"""

import threading
import time
from collections.abc import Iterable, Mapping

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from tailrace_connectors.kafka.brokers import Brokers
from tailrace_connectors.kafka.clients import REQUEST_TIMEOUT_S, make_consumer
from tailrace_connectors.kafka.positions import Partition

_POLL_S = 0.002
_ASK_AGAIN_S = 0.1
_COORDINATOR_MOVING = (KafkaError.NOT_COORDINATOR, KafkaError.COORDINATOR_NOT_AVAILABLE)


class Group:
    def __init__(self, brokers: Brokers, name: str, timeout_s: float = REQUEST_TIMEOUT_S) -> None:
        answers: list[KafkaError | None] = []

        def note(error: KafkaError | None, places: list[TopicPartition]) -> None:
            answers.append(error or _first_error(places))

        self._client = make_consumer(brokers, name, {"on_commit": note})
        self._answers = answers
        self._is_answer_due = False
        self._name = name
        self._timeout_s = timeout_s

    def committed(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        """The library asks again by itself for a commit, but not here, if the coordinator moves."""
        places = [TopicPartition(*partition) for partition in partitions]
        deadline, left_s = time.monotonic() + self._timeout_s, self._timeout_s
        while True:
            try:
                found = self._client.handle.committed(places, left_s)
                error = _first_error(found)
            except KafkaException as raised:
                error = raised.args[0]
            if error is None:
                return {Partition(p.topic, p.partition): p.offset for p in found if p.offset >= 0}
            left_s = deadline - time.monotonic() - _ASK_AGAIN_S
            if error.code() not in _COORDINATOR_MOVING or left_s <= 0:
                raise self._client.failure(error, f"read the offsets of group {self._name}")
            time.sleep(_ASK_AGAIN_S)

    def commit(self, offsets: Mapping[Partition, int]) -> None:
        doing = f"commit offsets to group {self._name}"
        if self._is_answer_due:
            self._answer(doing)  # One that was given up on must not land after this one.
        with self._client.translated(doing):
            places = [TopicPartition(*partition, offset) for partition, offset in offsets.items()]
            self._client.handle.commit(offsets=places, asynchronous=True)
        self._is_answer_due = True
        if error := self._answer(doing):
            raise self._client.failure(error, doing)

    def close(self) -> None:
        """In the background, as the library waits for the answer to a commit."""
        threading.Thread(target=self._client.handle.close, name="kafka-close", daemon=True).start()

    def _answer(self, doing: str) -> KafkaError | None:
        deadline = time.monotonic() + self._timeout_s
        while not self._answers:
            if time.monotonic() > deadline:
                raise self._client.outage(doing)
            self._client.handle.poll(_POLL_S)
        self._is_answer_due = False
        return self._answers.pop()


def _first_error(places: Iterable[TopicPartition]) -> KafkaError | None:
    return next((place.error for place in places if place.error is not None), None)
