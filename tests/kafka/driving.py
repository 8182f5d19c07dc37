"""Write and read topics with the bare client, and drive a source as one subtask does."""

import io
import json
import pickle
from contextlib import closing
from types import SimpleNamespace

import msgspec
import polars as pl
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

import tailrace as tr
from tailrace_connectors.kafka.admin import Admin
from tailrace_connectors.kafka.brokers import Brokers
from tailrace_connectors.kafka.markers import MarkedTopic
from tailrace_core.config import Config
from tailrace_operators.batch import Batch
from tailrace_operators.event_time import EventTime
from tailrace_operators.expressions import label_changes
from tailrace_operators.operator import Counters
from tailrace_operators.source import REJECTS_SCHEMA
from tailrace_operators.split_reading import SplitReading, SplitState
from tests.support.cluster import wait_until

_COORDINATOR_MOVING = (KafkaError.NOT_COORDINATOR, KafkaError.COORDINATOR_NOT_AVAILABLE)
CONFIG = Config()
N = {"n": pl.Int64}


def numbered(*bounds):
    return [{"n": n} for n in range(*bounds)]


def done(asked):
    return [future.result() for future in asked.values()]


def marked(kafka, topic):
    target = MarkedTopic(Brokers(kafka.brokers, None), topic, 1)
    target.prepare("run")
    return target


def producer(kafka, **settings):
    settings = {name.replace("_", "."): value for name, value in settings.items()}
    common = {"bootstrap.servers": kafka.brokers, "enable.idempotence": True, "log_level": 0}
    return Producer(common | settings)


def send(kafka, topic, values, partition=0, through=None, **details):
    """Dicts are sent as JSON."""
    sender = producer(kafka, message_max_bytes=40 << 20) if through is None else through
    sender.list_topics(topic, 30)
    failures = []
    for value in values:
        text = json.dumps(value) if isinstance(value, dict) else value
        report = lambda error, _: error and failures.append(error)  # noqa: E731
        sender.produce(topic, text, partition=partition, on_delivery=report, **details)
    assert not sender.flush(60) and not failures


def filled(kafka, values, **config):
    topic = kafka.new_topic(**config)
    send(kafka, topic, values)
    return topic


def messages(kafka, topic, isolation="read_committed"):
    """All that a consumer can see now."""
    settings = {"bootstrap.servers": kafka.brokers, "group.id": "checker", "log_level": 0}
    settings |= {"isolation.level": isolation, "enable.partition.eof": True}
    consumer = Consumer(settings | {"enable.auto.commit": False, "fetch.wait.max.ms": 5})
    left = set(consumer.list_topics(topic, 30).topics[topic].partitions)
    consumer.assign([TopicPartition(topic, number, 0) for number in left])
    found = []
    while left:
        message = consumer.poll(60)
        if message.error() is None:
            found.append(message)
        else:
            assert message.error().code() == KafkaError._PARTITION_EOF, message.error()
            left.discard(message.partition())
    consumer.close()
    return found


def settled(kafka, topic):
    """The committed messages, once the broker has marked the end of every transaction."""
    admin = Admin(Brokers(kafka.brokers, None))
    partitions = admin.topics([topic])[topic].partitions
    wait_until(lambda: admin.end_offsets(partitions) == admin.high_offsets(partitions))
    return messages(kafka, topic)


def committed(kafka, group, topic, partitions=1):
    """The group's offset in each partition. It is negative where there is none."""
    places = [TopicPartition(topic, n) for n in range(partitions)]

    def ask():
        try:
            return [place.offset for place in consumer.committed(places, 60)]
        except KafkaException as raised:
            # A broker that is still taking up the group tells its clients to ask again.
            if raised.args[0].code() not in _COORDINATOR_MOVING:
                raise

    with closing(Consumer({"bootstrap.servers": kafka.brokers, "group.id": group})) as consumer:
        return wait_until(ask)


def json_rows(kafka, topic):
    return pl.read_ndjson(io.BytesIO(b"\n".join(m.value() for m in settled(kafka, topic))))


class Reading:
    """One subtask's reading of a source. It can stop and go on as after a restore."""

    def __init__(self, kafka, topic, *arguments, time=None, idle_ms=60_000, **options):
        source = tr.KafkaSource(getattr(kafka, "brokers", kafka), topic, *arguments, **options)
        self.schema = source.resolve(CONFIG)
        self.now_ms = 0
        self.states, self.batches, self.notices = {}, [], []
        self._pickled, self._rejects = pickle.dumps(source), []
        self._time = time and EventTime(pl.col(time), 0, idle_ms, None)
        self._splits = None

    def __enter__(self):
        return self.restart()

    def __exit__(self, *_):
        if self._splits:
            self._splits.close()
        self._splits = None

    def restart(self):
        self.__exit__()
        run = SimpleNamespace(
            config=CONFIG, job_name="test", now_ms=lambda: self.now_ms, notify=self.notices.append
        )
        self.source = pickle.loads(self._pickled)
        self.source.context = SimpleNamespace(run=run, step_name="source", counters=Counters())
        stored = msgspec.msgpack.encode([state.split for state in self.states.values()])
        known = msgspec.msgpack.decode(stored, type=list[tr.Split])
        self.states = {s.id: SplitState(s) for s in self.source.splits(known, 1, CONFIG)}
        states = list(self.states.values())
        self._splits = SplitReading(self.source, self.schema, self._time, states, run)
        return self

    def step(self, max_rows=65_536):
        reading = self._splits.read(max_rows)
        self.states |= reading.states
        self.batches += reading.batches
        self._rejects += reading.rejects
        return reading.progress

    def until(self, condition, max_rows=65_536):
        """Read until `condition(progress)` holds."""
        while not condition(progress := self.step(max_rows)):
            pass
        return progress

    def to_the_end(self, max_rows=65_536):
        with self:
            self.until(lambda progress: progress.ended, max_rows)
        return self

    def checkpointed(self):
        self._splits.checkpointed({i: s.split.position for i, s in self.states.items()}, {})

    @property
    def rows(self):
        return pl.concat([self.schema.to_frame(), *(batch.frame for batch in self.batches)])

    @property
    def changes(self):
        return label_changes(Batch.concat(self.batches))

    @property
    def rejects(self):
        return pl.concat([REJECTS_SCHEMA.to_frame(), *self._rejects])


def read(kafka, topic, *arguments, **options):
    return Reading(kafka, topic, *arguments, **{"end": "latest"} | options).to_the_end().rows


def read_rejecting(kafka, topic, *arguments, max_rows=65_536, **options):
    rejects = tr.FileSink("unused")
    reading = Reading(kafka, topic, *arguments, end="latest", rejects=rejects, **options)
    return reading.to_the_end(max_rows)


def write(kafka, frame, *arguments, topic=None, **options):
    topic = topic or kafka.new_topic()
    with tr.testing.Harness() as harness:
        sink = tr.KafkaSink(getattr(kafka, "brokers", kafka), topic, *arguments, **options)
        harness.source(frame.schema).sink_to(sink)
        harness.push(frame)
        harness.finish()
    return topic
