"""What guards against the loss of a broker's data, as far as one broker can show it."""

import os

import pytest
from confluent_kafka.admin import ConfigResource, NewTopic

from tailrace_connectors.kafka import admin as admin_module
from tailrace_core.errors import RestoreError
from tests.kafka.driving import N, Reading, done, filled, marked, numbered, producer, send, settled


def test_markers_are_replicated_as_their_topic_is(kafka, monkeypatch):
    topic, admin, factors = kafka.new_topic(min_insync_replicas=2), kafka.admin(), []

    def new_topic(name, partitions, factor, config):
        factors.append(factor)
        return NewTopic(name, partitions, factor, config=config)

    monkeypatch.setattr(admin_module, "NewTopic", new_topic)
    marked(kafka, topic)
    ledger = ConfigResource("topic", f"_tailrace.commits.{topic}")
    (settings,) = done(admin.describe_configs([ledger]))
    assert settings["min.insync.replicas"].value == "2"
    assert settings["cleanup.policy"].value == "compact"
    assert factors == [1]  # The brokers' default is asked for with -1.


def test_a_log_that_was_cut_and_grew_again_is_refused_and_a_new_leader_is_not(kafka):
    """A broker that comes back with a shorter log leads in a new epoch, as a stale replica does."""
    cut, whole = filled(kafka, numbered(5)), kafka.new_topic()
    (segment,) = (kafka.folder / "data" / f"{cut}-0").glob("*.log")
    size = segment.stat().st_size
    before_the_cut = Reading(kafka, cut, schema=N)
    with before_the_cut:
        before_the_cut.until(lambda _: before_the_cut.rows.height == 5)
    send(kafka, cut, numbered(5, 10))
    sender = producer(kafka, transactional_id=whole, transaction_timeout_ms=600_000)
    sender.init_transactions(60)
    sender.begin_transaction()
    send(kafka, whole, numbered(10), through=sender)
    past_the_cut = Reading(kafka, cut, schema=N)
    with past_the_cut:
        past_the_cut.until(lambda _: past_the_cut.rows.height == 10)

    with kafka.stopped():
        os.truncate(segment, size)

    send(kafka, cut, numbered(100, 110))
    refused = pytest.raises(RestoreError, match=r"lost messages before offset 10.*--fresh")
    with past_the_cut, refused:
        past_the_cut.until(lambda _: past_the_cut.rows.height > 10)
    with before_the_cut:
        before_the_cut.until(lambda _: before_the_cut.rows.height == 15)
    assert before_the_cut.rows["n"].to_list() == [*range(5), *range(100, 110)]

    # A stop at each message of a run that spans two epochs.
    with Reading(kafka, cut, schema=N, start={0: 3}) as reading:
        for count in range(1, 5):
            reading.until(lambda _, count=count: reading.rows.height == count, max_rows=1)
            reading.restart()
    assert reading.rows["n"].to_list() == [3, 4, 100, 101]

    # These messages have the old epoch, and the marker after them has the new one.
    sender.commit_transaction(60)
    settled(kafka, whole)
    with Reading(kafka, whole, schema=N) as reading:
        reading.until(lambda progress: progress.caught_up)
        send(kafka, whole, numbered(10, 12))
        reading.restart().until(lambda _: reading.rows.height == 12)
    assert reading.rows["n"].to_list() == list(range(12))
