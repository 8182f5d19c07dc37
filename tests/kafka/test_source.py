"""KafkaSource against a real broker: positions, partitions, event time and refusals."""

from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import repeat

import polars as pl
import pytest
from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic

import tailrace as tr
from tailrace_connectors.kafka import clients, fetching
from tailrace_connectors.kafka.brokers import Brokers
from tailrace_connectors.kafka.group import Group
from tailrace_core.errors import OutageError, RestoreError
from tests.files.driving import save
from tests.files.live import Live
from tests.kafka.driving import (
    CONFIG,
    N,
    Reading,
    committed,
    done,
    filled,
    numbered,
    producer,
    read,
    send,
)
from tests.support.cluster import wait_until


def is_committed(kafka, reading, group, topic, offset):
    reading.checkpointed()
    return committed(kafka, group, topic) == [offset]


def test_a_restore_goes_on_exactly_and_keeps_the_end_that_the_run_began_with(kafka):
    topics = [kafka.new_topic(2), kafka.new_topic(1)]
    for index, (topic, partition) in enumerate([(topics[0], 0), (topics[0], 1), (topics[1], 0)]):
        send(kafka, topic, numbered(1000 * index, 1000 * index + 1000), partition)
    with Reading(kafka, topics, schema=N, end="latest") as reading:
        send(kafka, topics[0], numbered(5000, 5010), 1)
        for wanted in (300, 1500):
            reading.until(lambda _, wanted=wanted: reading.rows.height > wanted, max_rows=70)
            reading.restart()
        reading.until(lambda progress: progress.ended)
    assert reading.rows["n"].sort().to_list() == list(range(3000))


def test_start_and_end_positions(kafka):
    topic, sender = kafka.new_topic(), producer(kafka)
    for n in range(6):
        send(kafka, topic, [{"n": n}], through=sender, timestamp=1000 * (n + 1))

    def between(**bounds):
        return read(kafka, topic, schema=N, **bounds)["n"].to_list()

    def second(number):
        return datetime.fromtimestamp(number, UTC)

    assert between(start={0: 2}, end={(topic, 0): 4}) == [2, 3]
    assert between(start=second(2.5), end=second(5)) == [2, 3]
    assert between(start=second(99)) == []
    latest = Reading(kafka, topic, schema=N, start="latest", end="latest")
    send(kafka, topic, [{"n": 6}], through=sender)
    assert latest.to_the_end().rows["n"].to_list() == [6]
    with pytest.raises(RestoreError, match="offset 50, but its log ends at 7"):
        between(start={0: 50}, end={0: 60})


def test_offsets_reach_the_group_and_a_later_run_can_start_from_them(kafka):
    topic = filled(kafka, numbered(5))
    options = {"schema": N, "start": "committed", "end": "latest", "group": topic}
    with Reading(kafka, topic, **options) as reading:
        reading.until(lambda progress: progress.ended)
        wait_until(lambda: is_committed(kafka, reading, topic, topic, 5))
    send(kafka, topic, numbered(5, 8))
    assert read(kafka, topic, **options)["n"].to_list() == [5, 6, 7]


def test_a_run_starts_from_the_group_of_a_broker_that_has_just_started(kafka):
    """Such a broker has yet to name the group's coordinator, and to load its offsets."""
    topic = filled(kafka, numbered(5))
    with closing(Consumer({"bootstrap.servers": kafka.brokers, "group.id": topic})) as consumer:
        consumer.commit(offsets=[TopicPartition(topic, 0, 3)], asynchronous=False)
    reading = Reading(kafka, topic, schema=N, start="committed", end="latest", group=topic)
    kafka.restart()
    assert reading.to_the_end().rows["n"].to_list() == [3, 4]


def test_a_coordinator_that_is_moving_is_asked_again_until_the_timeout(kafka, monkeypatch):
    refusals = iter([KafkaError.NOT_COORDINATOR, KafkaError.COORDINATOR_NOT_AVAILABLE])

    class Refused(Consumer):
        def committed(self, *arguments):
            if code := next(refusals, None):
                raise KafkaException(KafkaError(code))
            return super().committed(*arguments)

    monkeypatch.setattr(clients, "Consumer", Refused)
    topic = filled(kafka, numbered(2))
    assert read(kafka, topic, schema=N, start="committed", group=topic).height == 2
    refusals = repeat(KafkaError.NOT_COORDINATOR)
    group = Group(Brokers(kafka.brokers, None), topic, timeout_s=0.3)
    with closing(group), pytest.raises(OutageError, match="Not coordinator"):
        group.committed([(topic, 0)])


def test_markers_aborted_records_and_tombstones_give_no_rows_and_hold_nothing_up(kafka):
    topic = kafka.new_topic()
    sender = producer(kafka, transactional_id=topic)
    sender.init_transactions(60)
    for values, end in [
        ([{"n": 1}, None, {"n": 2}], sender.commit_transaction),
        (numbered(10, 20), sender.abort_transaction),
        ([{"n": 3}, None], sender.commit_transaction),
        (numbered(20, 30), sender.abort_transaction),
        (numbered(30, 40), None),
    ]:
        sender.begin_transaction()
        send(kafka, topic, values, through=sender)
        end and end(60)
    found = read(kafka, topic, schema=N, metadata="offset")
    assert found.rows() == [(1, 0), (2, 2), (3, 15)]
    everything = read(kafka, topic, properties={"isolation.level": "read_uncommitted"})
    assert everything.height == 33
    with Reading(kafka, topic, schema=N) as reading:
        reading.until(lambda progress: progress.caught_up)
        sender.commit_transaction(60)
        reading.until(lambda _: reading.rows.height >= 13)
    assert reading.rows["n"].to_list() == [1, 2, 3, *range(30, 40)]


def test_added_partitions_are_read_from_their_beginning(kafka):
    topic, admin = filled(kafka, numbered(3)), kafka.admin()
    with Reading(kafka, topic, schema=N, start="latest") as reading:
        done(admin.create_partitions([NewPartitions(topic, 2)]))
        wait_until(lambda: len(reading.source.discover(CONFIG)) == 2)
        send(kafka, topic, numbered(3, 6), 1)
        reading.restart().until(lambda progress: progress.caught_up)
    assert reading.rows["n"].to_list() == [3, 4, 5]


def test_the_first_rows_of_a_new_partition_are_not_late(kafka):
    topic, admin = filled(kafka, [{"ts": 10}]), kafka.admin()
    with Live(tr.KafkaSource(kafka.brokers, topic), max_delay_ms=0) as live:
        live.until(lambda: live.watermark > 0)
        done(admin.create_partitions([NewPartitions(topic, 2)]))
        wait_until(lambda: len(admin.list_topics(topic, 30).topics[topic].partitions) == 2)
        send(kafka, topic, [{"ts": 20}, {"ts": 40}], 1)
        send(kafka, topic, [{"ts": 30}], 0)
        live.until(lambda: live.watermark == 30 * 1000 - 1)
        assert (sorted(live.rows["ts"]), live.late) == ([10, 20, 30, 40], [])


def test_files_then_a_topic_in_order_and_on_time_across_rescales(kafka, tmp_path):
    topic = kafka.new_topic(2)
    for share in range(2):
        save(tmp_path / f"{share}.csv", pl.DataFrame({"ts": range(share, 8000, 2)}).write_csv())
        send(kafka, topic, [{"ts": ts} for ts in range(7000 + share, 9000, 2)], share)
    source = tr.FileSource(tmp_path).then(tr.KafkaSource(kafka.brokers, topic, group=topic))
    with Live(source, 2, max_delay_ms=0, max_rows=200) as live:
        live.expect(1000).restart(3)
        live.expect(8500).restart(1)
        live.until(lambda: live.watermark == 8998 * 1000 - 1).expect(10_000).checkpoint()
    times = live.rows["ts"].to_list()
    assert sorted(times[:8000]) == list(range(8000))
    assert sorted(times[8000:]) == list(range(7000, 9000))
    assert not live.late
    assert not read(kafka, topic, start="committed", group=topic).height


def test_an_offset_that_aged_out_is_a_final_error(kafka):
    topic, admin = filled(kafka, numbered(100)), kafka.admin()
    with Reading(kafka, topic, schema=N) as reading:
        done(admin.delete_records([TopicPartition(topic, 0, 60)]))
        with pytest.raises(OutageError, match="no longer holds the offset"):
            reading.until(lambda _: reading.rows.height)
        with pytest.raises(RestoreError, match=r"from offset 0, but now starts at 60.*--fresh"):
            reading.restart()
    assert read(kafka, topic, schema=N)["n"].to_list() == list(range(60, 100))


def test_a_topic_that_was_made_again_is_refused(kafka):
    topic, admin = filled(kafka, numbered(3)), kafka.admin()
    reading = Reading(kafka, topic, schema=N, end="latest").to_the_end()
    done(admin.delete_topics([topic]))
    done(admin.create_topics([NewTopic(topic, 1)]))
    send(kafka, topic, numbered(10))
    with pytest.raises(RestoreError, match="another topic"):
        reading.restart()


def test_a_backfill_keeps_partitions_in_step_within_bounded_memory(kafka, monkeypatch):
    monkeypatch.setattr(fetching, "QUEUED_BYTES", 60_000)
    topic = kafka.new_topic(3)
    for partition, times in enumerate([range(6000), range(0, 6000, 10), range(6000, 12_000)]):
        send(kafka, topic, [{"n": n} for n in times], partition)
    with Reading(kafka, topic, schema=N, time="n", idle_ms=0, metadata="partition") as reading:
        watermark, most_queued = -1, 0
        while reading.rows.height < 12_600:
            seen = len(reading.batches)
            progress = reading.step(200)
            assert all(batch.times.min() > watermark for batch in reading.batches[seen:])
            watermark = progress.watermark
            most_queued = max(most_queued, reading.source._readers.fetchers[topic].size)
    last = reading.rows.with_row_index().filter(partition=2)
    assert last["n"].to_list() == list(range(6000, 12_000))
    assert last["index"][500] > 6600
    assert most_queued < 150_000


def test_a_partition_idles_only_while_it_is_known_to_be_caught_up(kafka):
    topic = kafka.new_topic(2)
    send(kafka, topic, [{"n": 1000}], 0)
    with Reading(kafka, topic, schema=N, time="n", idle_ms=5000) as reading:
        assert reading.until(lambda progress: progress.caught_up).watermark < 0
        with kafka.frozen():
            reading.until(lambda _: reading.notices)
            reading.checkpointed()
            watcher = reading.source._readers.watcher
            reading.until(lambda _: watcher.end((topic, 1)) is None)
            reading.until(lambda _: any("Cannot commit" in each for each in reading.notices))
            for _ in range(5):
                reading.now_ms += 60_000
                assert not reading.step().idle
        assert "goes on by itself" in reading.notices[0]

        def idle(progress):
            reading.now_ms += 1000
            return progress.idle

        wait_until(lambda: is_committed(kafka, reading, "tailrace-test", topic, 1))
        assert reading.until(idle).watermark == 1000 * 1000 - 1
        send(kafka, topic, numbered(2000, 2007), 1)
        wait_until(lambda: reading.source.context.counters.gauges == {"lag_rows": 7})


def test_metadata_columns(kafka):
    topic = kafka.new_topic(2)
    send(kafka, topic, [{"n": 1}], 1, key="é", timestamp=1500, headers=[("a", b"1"), ("a", None)])
    send(kafka, topic, [{"n": 2}], 1, timestamp=2500)
    kinds = ["topic", "partition", "offset", "timestamp", "key", "raw_key", "headers"]
    first, second = (datetime.fromtimestamp(s, UTC) for s in (1.5, 2.5))
    headers = [{"key": "a", "value": b"1"}, {"key": "a", "value": None}]
    assert read(kafka, topic, metadata=kinds).rows() == [
        (1, topic, 1, 0, first, "é", "é".encode(), headers),
        (2, topic, 1, 1, second, None, None, []),
    ]
    assert read(kafka, topic, metadata={"at": "offset"}).columns == ["n", "at"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "xml"}, "Unknown format 'xml'"),
        ({"format": "csv"}, "no header. Give schema="),
        ({"format": "avro"}, "go together"),
        ({"start": "first"}, "must be 'earliest'"),
        ({"end": datetime.now(UTC) + timedelta(days=1)}, "end= is .* still to come"),
        ({"start": datetime.now(UTC) + timedelta(days=1)}, "start= is .* still to come"),
        ({"start": {0: 0, 5: 0}}, "-5 does not exist"),
        ({"metadata": ["size"]}, "Unknown metadata 'size'"),
        ({"metadata": {"n": "offset"}}, "have a column 'n' too"),
        ({"schema": {"N": pl.Int64}}, "always be null"),
        ({"properties": {"auto.offset.reset": "latest"}}, "Choose with start="),
        ({"properties": {"fetch.size": 1}}, "No such configuration property"),
    ],
)
def test_mistakes_are_refused_as_the_job_is_built(kafka, options, message):
    with pytest.raises(tr.JobBuildError, match=message):
        Reading(kafka, filled(kafka, numbered(1)), **options)


def test_a_mistyped_topic_is_named_and_not_created(kafka):
    topic = kafka.new_topic()
    with pytest.raises(tr.JobBuildError, match=f"no topic {topic}s.*Did you mean {topic}"):
        Reading(kafka, topic + "s", schema=N)
    with pytest.raises(tr.JobBuildError, match=r"no json messages.*Give schema="):
        Reading(kafka, topic)
