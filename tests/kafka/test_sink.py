"""KafkaSink against a real broker: each commit shows once, whoever dies or is replaced."""

import signal
import subprocess
import sys
import uuid

import polars as pl
import pytest

import tailrace as tr
from tailrace_connectors.kafka.encoding import Messages
from tailrace_core.errors import OutageError
from tests.kafka.driving import json_rows, marked, messages, read, settled, write
from tests.support.cluster import wait_until

ROWS = pl.DataFrame({"n": range(20), "name": list("abcde") * 4})

DIES_IN_A_COMMIT = """
import os, signal, sys
import polars as pl
from tailrace_connectors.kafka.brokers import Brokers
from tailrace_connectors.kafka.encoding import Messages
from tailrace_connectors.kafka.markers import MarkedTopic

def output():
    yield Messages(pl.Series(["half"] * 100_000), None)  # So many that they are sent at once.
    os.kill(os.getpid(), signal.SIGKILL)

brokers = Brokers(sys.argv[1], None)
MarkedTopic(brokers, sys.argv[2], 1).commit("run/step", 0, 1, output())
"""


def output(*values):
    return [Messages(pl.Series(values), None)]


@pytest.mark.parametrize(("delivery", "early"), [("exactly-once", 0), ("at-least-once", 20)])
def test_rows_show_at_the_checkpoint_or_at_once(kafka, delivery, early):
    topic = f"made-{uuid.uuid4().hex}"
    with tr.testing.Harness(parallelism=2) as harness:
        harness.source(ROWS.schema).sink_to(tr.KafkaSink(kafka.brokers, topic, delivery=delivery))
        harness.push(ROWS)
        wait_until(lambda: len(messages(kafka, topic, "read_uncommitted")) == early)
        harness.restart(parallelism=3)
        harness.push(ROWS.head(2))
        harness.finish()
    assert json_rows(kafka, topic).rows() == ROWS.rows() + ROWS.head(2).rows()


def test_keys_go_to_the_partitions_that_the_java_client_chooses(kafka):
    # From the murmur2 vectors in Apache Kafka's UtilsTest.
    hashes = {"21": -973932308, "foobar": -790332482, "abc": 479470107}
    topic = write(kafka, pl.DataFrame({"k": list(hashes)}), key="k", topic=kafka.new_topic(7))
    found = {m.key().decode(): m.partition() for m in settled(kafka, topic)}
    assert found == {key: (value & 0x7FFFFFFF) % 7 for key, value in hashes.items()}
    for key, expected in [("n", b"0"), (["n", "name"], b'{"n":0,"name":"a"}')]:
        assert settled(kafka, write(kafka, ROWS, key=key))[0].key() == expected


def test_a_commit_that_was_killed_half_way_is_redone_once(kafka):
    topic = kafka.new_topic()
    target = marked(kafka, topic)
    died = subprocess.run([sys.executable, "-c", DIES_IN_A_COMMIT, kafka.brokers, topic])
    assert died.returncode == -signal.SIGKILL
    assert len(messages(kafka, topic, "read_uncommitted")) == 100_000
    target.commit("run/step", 0, 1, output("whole"))
    marked(kafka, topic).commit("run/step", 0, 1, output("again"))
    assert [message.value() for message in settled(kafka, topic)] == [b"whole"]


def test_a_committer_that_was_replaced_cannot_commit(kafka):
    topic = kafka.new_topic()
    zombie, successor = marked(kafka, topic), marked(kafka, topic)
    zombie.commit("run/step", 0, 1, output("first"))
    successor.commit("run/step", 1, 2, output("second"))
    with pytest.raises(OutageError):
        zombie.commit("run/step", 1, 2, output("second"))
    zombie.commit("run/step", 1, 2, output("second"))
    assert [message.value() for message in settled(kafka, topic)] == [b"first", b"second"]
    assert successor.markers() == {"run/step": 2}


def test_another_runs_topic_is_refused_until_it_is_deleted_or_appended_to(kafka):
    topic, admin = kafka.new_topic(), kafka.admin()
    marked(kafka, topic).commit("0ther/step", 0, 1, output('{"n":-1,"name":"other"}'))
    with pytest.raises(tr.TailraceError, match=r'another run. Give the sink mode="append"'):
        write(kafka, ROWS, topic=topic)
    assert json_rows(kafka, write(kafka, ROWS, topic=topic, mode="append")).height == 21
    admin.delete_topics([topic])[topic].result()
    wait_until(lambda: topic not in admin.list_topics(timeout=30).topics)
    assert json_rows(kafka, write(kafka, ROWS, topic=topic)).height == 20


@pytest.mark.parametrize("delivery", ["exactly-once", "at-least-once"])
def test_what_the_topic_or_format_cannot_hold_is_a_final_error(kafka, delivery):
    large = pl.DataFrame({"text": ["".join(uuid.uuid4().hex for _ in range(200))]})
    topic = kafka.new_topic(max_message_bytes=1000)
    with pytest.raises(tr.TailraceError, match=r"Raise the topic's max.message.bytes"):
        write(kafka, large, topic=topic, delivery=delivery)
    with pytest.raises(tr.DataError, match="NaN or infinity"):
        write(kafka, pl.DataFrame({"x": [float("nan")]}), topic=topic, delivery=delivery)
    assert not settled(kafka, topic)


def test_mistakes_are_refused_as_the_job_is_built(kafka):
    for options, message in [
        ({"delivery": "once"}, 'must be "exactly-once"'),
        ({"mode": "overwrite"}, "cannot be taken back"),
        ({"key": "id"}, "no column 'id'"),
        ({"format": "raw"}, "writes one column"),
        ({"topic": "a b"}, "cannot name a topic"),
    ]:
        with pytest.raises(tr.JobBuildError, match=message):
            write(kafka, ROWS, **options)
    with tr.testing.Harness() as harness, pytest.raises(tr.JobBuildError, match="changelog"):
        harness.source(ROWS.schema, updating=True).sink_to(tr.KafkaSink(kafka.brokers, "out"))


def test_sasl_over_tls(kafka, monkeypatch):
    monkeypatch.setenv("KAFKA_PASSWORD", kafka.password)
    login = {
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": str(kafka.certificate),
        "sasl.mechanism": "PLAIN",
        "sasl.username": kafka.user,
        "sasl.password": tr.Secret.env("KAFKA_PASSWORD"),
    }
    topic = write(kafka.secure_brokers, ROWS, topic=kafka.new_topic(), properties=login)
    settled(kafka, topic)
    assert read(kafka.secure_brokers, topic, properties=login).equals(ROWS)
    for change, cause in [
        ({"sasl.password": "a-wrong-one"}, "Invalid username or password"),
        ({"ssl.ca.location": "probe"}, "certificate verify failed"),
    ]:
        with pytest.raises(tr.JobBuildError, match=cause) as caught:
            read(kafka.secure_brokers, topic, properties=login | change)
        assert "a-wrong-one" not in str(caught.value) and kafka.password not in str(caught.value)
    monkeypatch.setenv("KAFKA_PASSWORD", "a-wrong-one")
    for delivery in ("exactly-once", "at-least-once"):
        with pytest.raises(tr.TailraceError, match=r"Invalid username.*Correct the") as caught:
            write(kafka.secure_brokers, ROWS, topic=topic, properties=login, delivery=delivery)
        assert not isinstance(caught.value, OutageError) and "a-wrong-one" not in str(caught.value)
    with pytest.raises(tr.JobBuildError, match="credentials in properties=") as caught:
        tr.KafkaSink(f"{kafka.user}:{kafka.password}@{kafka.secure_brokers}", topic)
    assert kafka.password not in str(caught.value)
