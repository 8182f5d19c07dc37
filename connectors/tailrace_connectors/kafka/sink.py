"""Write a stream to a Kafka topic.

Invariant: exactly once, no transaction is open between commits. Rows wait in the spool, and each
commit writes them and its marker in one transaction, so a job may stay down for any time.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import polars as pl

from tailrace_connectors.files.formats import check_separator
from tailrace_connectors.kafka.brokers import Brokers, check_topic
from tailrace_connectors.kafka.encoding import Encoder
from tailrace_connectors.kafka.formats import check_format
from tailrace_connectors.sink_keys import key_columns
from tailrace_core.config import Config
from tailrace_core.errors import JobBuildError, TailraceError
from tailrace_operators.batch import Batch
from tailrace_operators.sink import (
    AtomicSink,
    Commit,
    Contents,
    Sink,
    SinkContext,
    SinkMode,
    SinkWriter,
)

# Modules that load the driver are imported where they are used, after the check for it.
if TYPE_CHECKING:
    from tailrace_connectors.kafka.markers import MarkedTopic
    from tailrace_connectors.kafka.sending import Sender


class KafkaSink(Sink):
    """One message for each row. A topic that is missing is created, with the brokers' defaults.

    Args:
        brokers: Such as "host:9092,other:9092".
        topic: Its name.
        format: "json", "csv", "raw", "avro" or, also for an updating stream, "debezium-json".
        key: The column or columns of the message's key.
        delivery: "exactly-once" shows rows to read-committed consumers as each checkpoint
            completes. "at-least-once" sends them at once, and may repeat some after a failure.
        mode: Exactly once, "error" refuses a topic that another run wrote to, and "append" adds.
        properties: Settings for librdkafka, such as those of SASL and TLS.
        schema_registry: For "avro", its URL, or a dict of its settings.
        subject: The name to register the schema under. By default "<topic>-value".
        separator: Between the fields of CSV.
    """

    def __new__(cls, *_: Any, delivery: str = "exactly-once", **__: Any) -> KafkaSink:
        if cls is KafkaSink:
            cls = _AtLeastOnce if delivery == "at-least-once" else _ExactlyOnce
        return super().__new__(cls)

    def __init__(
        self,
        brokers: str | Sequence[str],
        topic: str,
        format: str = "json",
        key: str | Sequence[str] | None = None,
        *,
        delivery: str = "exactly-once",
        mode: SinkMode = "error",
        properties: Mapping[str, Any] | None = None,
        schema_registry: str | Mapping[str, Any] | None = None,
        subject: str | None = None,
        separator: str = ",",
    ) -> None:
        if delivery not in ("exactly-once", "at-least-once"):
            raise JobBuildError(f'delivery={delivery!r} must be "exactly-once" or "at-least-once".')
        if mode == "overwrite":
            raise JobBuildError(
                'Messages cannot be taken back from a topic. Use mode="append", or delete it first.'
            )
        check_separator(separator)
        self._brokers = Brokers(brokers, properties)
        self._topic = check_topic(topic)
        format, registry = check_format(format, schema_registry)
        subject = subject or f"{topic}-value"
        self._encoder = Encoder(format, key_columns(key), separator, registry, subject, pl.Schema())
        self.mode = mode
        self.retracts = format == "debezium-json" and delivery == "exactly-once"

    def location(self) -> str:
        return f"{self._brokers}/{self._topic}"

    def resolve(self, schema: pl.Schema, config: Config) -> None:
        from tailrace_connectors.kafka.admin import Admin, while_building

        if self._encoder.schema not in (pl.Schema(), schema):
            raise JobBuildError("This KafkaSink already takes other columns. Make a second one.")
        self._encoder.schema = schema
        self._encoder.check_schema()
        if not self._brokers.needs_secrets:
            with while_building():
                Admin(self._brokers).topics([self._topic])


class _ExactlyOnce(KafkaSink, AtomicSink):
    def prepare(self, context: SinkContext) -> None:
        if not context.check_only:
            self._encoder.prepare()
            self._target(context).prepare(context.run_id)

    def check(self, batch: Batch) -> None:
        self._encoder.check_rows(batch.frame)

    def markers(self, context: SinkContext) -> Mapping[str, int]:
        return self._target(context).markers()

    def marker(self, writer: str, context: SinkContext) -> int:
        if context.check_only:  # The writer may be a job that still runs, and must not be fenced.
            return super().marker(writer, context)
        return self._target(context).take_over(writer)

    def contents(self, context: SinkContext) -> Contents:
        if any(not writer.startswith(context.run_id) for writer in self.markers(context)):
            raise TailraceError(
                f"{self.location()} already holds the output of another run. Give the sink "
                'mode="append" to add to it, delete the topic, or write elsewhere.'
            )
        return Contents.NOTHING

    def apply(self, commit: Commit) -> None:
        output = self._encoder.encode_staged(commit.rows)
        target = self._target(commit.context)
        target.commit(commit.writer, commit.previous, commit.checkpoint_id, output)

    def close(self, context: SinkContext) -> None:
        if target := context.shared.pop("topic", None):
            target.close()

    def _target(self, context: SinkContext) -> MarkedTopic:
        from tailrace_connectors.kafka.markers import MarkedTopic

        if "topic" not in context.shared:
            context.shared["topic"] = MarkedTopic(self._brokers, self._topic, context.attempt)
        target: MarkedTopic = context.shared["topic"]
        return target


class _AtLeastOnce(KafkaSink):
    def prepare(self, context: SinkContext) -> None:
        from tailrace_connectors.kafka.admin import Admin

        if not context.check_only:
            self._encoder.prepare()
            Admin(self._brokers).create(self._topic)

    def open(self, context: SinkContext) -> SinkWriter:
        from tailrace_connectors.kafka.sending import Sender

        return _DirectWriter(Sender(self._brokers, self._topic), self._encoder)


class _DirectWriter(SinkWriter):
    def __init__(self, sender: Sender, encoder: Encoder) -> None:
        self._sender = sender
        self._encoder = encoder

    def write(self, batch: Batch) -> None:
        self._encoder.check_rows(batch.frame)
        self._sender.send(self._encoder.encode(batch.frame))

    def stage(self, checkpoint_id: int) -> None:
        self._sender.flush()

    def close(self) -> None:
        self._sender.close()
