"""Read Kafka topics, one split for each partition.

Invariant: checkpoints alone say where a job goes on. The group's offsets follow the sinks'
commits, for others.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from tailrace_connectors.arguments import check_rejects, null_spellings, to_schema
from tailrace_connectors.files.formats import check_separator
from tailrace_connectors.files.layout import TextOptions
from tailrace_connectors.kafka.brokers import Brokers, check_topic
from tailrace_connectors.kafka.formats import Layout, check_format, check_metadata, settle_columns
from tailrace_connectors.kafka.positions import Partition, Position, check_bound
from tailrace_connectors.sink_keys import check_key, key_columns
from tailrace_core.config import Config
from tailrace_core.errors import JobBuildError
from tailrace_operators.cdc.events import EVENTS, CapturedTable
from tailrace_operators.sink import Sink
from tailrace_operators.source import Source, Split, SplitReader

# Modules that load the driver or Numba are imported where they are used, after the check for it.
if TYPE_CHECKING:
    from tailrace_connectors.kafka.admin import Admin
    from tailrace_connectors.kafka.reader import Readers

Offsets = Mapping[int, int] | Mapping[tuple[str, int], int]
_DISCOVER_EVERY_MS = 100
_LONGEST_WAIT_MS = 1000
_SAMPLED_PARTITIONS = 16


class KafkaSource(Source):
    """The messages of one or more topics, a row each. Only committed ones, by default.

    Args:
        brokers: Such as "host:9092,other:9092".
        topic: A name, or a list of names.
        format: "json", "csv", "raw", "debezium-json" or "avro".
        schema: The columns to read and their types. By default all, with the types of the first
            messages, or of the registry's latest schema.
        start: "earliest", "latest", "committed" (the group's offsets), a datetime, or offsets by
            partition. A job that resumes goes on from its checkpoint instead.
        end: "latest", a datetime or offsets, before which the stream ends. By default none.
        properties: Settings for librdkafka, such as those of SASL and TLS.
        rejects: A sink for messages that cannot be read. Without it such a message ends the job.
        metadata: Columns to add, of "topic", "partition", "offset", "timestamp", "key", "raw_key"
            and "headers"; or a dict from column names to these.
        group: The consumer group that offsets are committed to. By default "tailrace-<job name>".
        key: For "debezium-json", the table's key. With it, changes need no row before, and may
            come twice.
        schema_registry: For "avro", its URL, or a dict of its settings.
        subject: The registry's name for the schema. By default "<topic>-value".
        separator: Between the fields of CSV.
        null_values: CSV cells that stand for null, besides empty ones.
        date_format: How dates that are not ISO 8601 are written, such as "%d/%m/%Y".
    """

    def __init__(
        self,
        brokers: str | Sequence[str],
        topic: str | Sequence[str],
        format: str = "json",
        schema: Mapping[str, Any] | None = None,
        *,
        start: str | datetime | Offsets = "earliest",
        end: str | datetime | Offsets | None = None,
        properties: Mapping[str, Any] | None = None,
        rejects: Sink | None = None,
        metadata: str | Sequence[str] | Mapping[str, str] = (),
        group: str | None = None,
        key: str | Sequence[str] | None = None,
        schema_registry: str | Mapping[str, Any] | None = None,
        subject: str | None = None,
        separator: str = ",",
        null_values: str | Sequence[str] | None = None,
        date_format: str | None = None,
    ) -> None:
        self._brokers = Brokers(brokers, properties)
        topics = topic if isinstance(topic, list | tuple) and topic else [topic]
        self._topics = sorted(set(map(check_topic, topics)))
        self._start = check_bound("start", start, ("earliest", "latest", "committed"), self._topics)
        self._end = None if end is None else check_bound("end", end, ("latest",), self._topics)
        check_rejects(rejects, 'tr.KafkaSink(brokers, "rejects")')
        format, registry = check_format(format, schema_registry)
        check_separator(separator)
        options = TextOptions(
            separator,
            null_values=null_spellings(null_values),
            date_format=date_format,
            keep_empty_rows=True,
            rejecting=rejects is not None,
        )
        self._layout = Layout(format, options, registry, check_metadata(metadata))
        self._key = key_columns(key)
        if format == "debezium-json" and metadata:
            raise JobBuildError(
                "A row that is taken back would differ in its metadata from the row that was "
                'added. Leave out metadata=, or read the changes as format="json".'
            )
        if format != "debezium-json" and key:
            raise JobBuildError('key= is for "debezium-json". For the key, give metadata="key".')
        self._schema = None if schema is None else to_schema(schema)
        self._subject = subject or f"{self._topics[0]}-value"
        self._group = group or self._brokers.get("group.id")
        self.rejects = rejects
        self.bounded = end is not None
        self.updating = format == "debezium-json" and not key
        self.discover_every_ms = None if self.bounded else _DISCOVER_EVERY_MS
        if len(self._topics) == 1 and not self.bounded:
            self.longest_rest_ms = _LONGEST_WAIT_MS

    def location(self) -> str:
        return f"{self._brokers}/{','.join(self._topics)}"

    def resolve(self, config: Config) -> pl.Schema:
        from tailrace_connectors.kafka.admin import Admin, while_building
        from tailrace_connectors.kafka.planning import check_reachable, require_topics

        with while_building():
            admin = Admin(self._brokers)
            partitions = [p for t in require_topics(admin, self._topics) for p in t.partitions]
            if self._start == "latest":
                # Fixed now, or a crash before the first checkpoint would move it past some rows.
                self._start = admin.end_offsets(partitions)
            check_reachable("start", self._start, partitions)
            check_reachable("end", self._end, partitions)
            self._layout = settle_columns(
                self._layout, self._schema, self._subject, lambda: self._sample(admin, partitions)
            )
        schema = self._layout.schema
        if not self._key:
            return schema
        check_key(self._key, schema)
        self.events_of = CapturedTable(",".join(self._topics), schema, self._key)
        self._layout = replace(self._layout, table=self.events_of)
        return EVENTS

    def splits(self, known: Sequence[Split], parallelism: int, config: Config) -> Sequence[Split]:
        from tailrace_connectors.kafka.admin import Admin
        from tailrace_connectors.kafka.planning import plan_splits, require_topics

        admin = Admin(self._brokers)
        topics = require_topics(admin, self._topics)
        return plan_splits(admin, topics, known, self._start, self._end, self._group_name())

    def discover(self, config: Config) -> Sequence[Split]:
        return [
            Position(topic.id, 0, 0, None).split(partition)
            for topic in self._readers.watcher.topics.values()
            for partition in topic.partitions
        ]

    def discovered_at(self, wanted: float) -> float:
        return self._readers.watcher.topics_at(wanted)

    def open(self, split: Split, config: Config) -> SplitReader:
        return self._readers.open(Partition.of(split.id), Position.of(split.position))

    def rest(self, seconds: float, woken: threading.Event) -> bool:
        # Each topic has a consumer of its own, and only one can be waited on.
        if len(self._topics) == 1 and (fetcher := self._readers.fetchers.get(self._topics[0])):
            return fetcher.wait(seconds, woken)
        return super().rest(seconds, woken)

    def checkpointed(self, positions: Mapping[str, Any]) -> Future[None] | None:
        offsets = {Partition.of(name): Position.of(at).offset for name, at in positions.items()}
        return self._readers.watcher.commit(offsets) if offsets else None

    def close(self) -> None:
        if readers := vars(self).pop("_readers", None):
            readers.close()

    @cached_property
    def _readers(self) -> Readers:
        from tailrace_connectors.kafka.reader import Readers

        rejecting = self.rejects is not None
        return Readers(
            self._brokers, self._topics, self._group_name(), self._layout, rejecting, self.context
        )

    def _group_name(self) -> str:
        return self._group or f"tailrace-{self.context.run.job_name}"

    def _sample(self, admin: Admin, partitions: Sequence[Partition]) -> Iterator[bytes]:
        from tailrace_connectors.kafka.ranges import read_from_start

        firsts, ends = admin.first_offsets(partitions), admin.end_offsets(partitions)
        filled = [each for each in partitions if firsts[each] < ends[each]][:_SAMPLED_PARTITIONS]
        group = self._group or "tailrace-sample"
        for message in read_from_start(self._brokers, group, {p: ends[p] for p in filled}, {}):
            if value := message.value():
                yield value
