"""Whole jobs as real processes. What a read-committed consumer sees must equal DuckDB's answer.

TAILRACE_KAFKA_FAULTS=40 makes the random test a soak, and TAILRACE_KAFKA_SEED varies it.
"""

import json
import os
import random
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
import polars as pl
import psutil
import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions

from tests.kafka.driving import committed, json_rows, messages, producer, send, settled
from tests.support.cluster import Cluster, wait_until
from tests.support.scenario import assert_same_rows

EXAMPLE = Path(__file__).parents[2] / "examples" / "kafka_etl.py"
FAULTS = int(os.environ.get("TAILRACE_KAFKA_FAULTS", "0"))
SEED = int(os.environ.get("TAILRACE_KAFKA_SEED", "0"))
PARTITIONS = 3

WINDOWS = """
import json, sys
import polars as pl
import tailrace as tr

brokers, events, totals, login = *sys.argv[1:4], json.loads(sys.argv[4])
env = tr.StreamExecutionEnvironment()
env.enable_checkpointing("200ms")
source = tr.KafkaSource(
    brokers,
    events,
    schema={"ts": pl.Int64, "user": pl.Int64, "cents": pl.Int64},
    properties=login,
    rejects=tr.KafkaSink(brokers, f"{events}-rejects", properties=login),
)
(
    env.from_source(source, event_time="ts", max_delay="100ms", idle_timeout="1h")
    .key_by("user")
    .window(tr.Tumbling("1s"))
    .agg(n=tr.count(), cents=tr.sum("cents"))
    .sink_to(tr.KafkaSink(brokers, totals, key="user", properties=login))
)
env.execute("windows")
"""

COPY = """
import sys
import polars as pl
import tailrace as tr

brokers, source, target = sys.argv[1:]
env = tr.StreamExecutionEnvironment(parallelism=2)
env.enable_checkpointing("200ms")
rows = env.from_source(tr.KafkaSource(brokers, source, schema={"n": pl.Int64, "text": pl.String}))
rows.sink_to(tr.KafkaSink(brokers, target))
env.execute("copy")
"""

TWO_SINKS = """
import pathlib, sys, threading
import polars as pl
import tailrace as tr
from tailrace_connectors.kafka.sending import Sender

brokers, source, target, timeout_ms = sys.argv[1:]
first = tr.KafkaSink(brokers, target)

class Hanging(type(first)):
    def apply(self, commit):
        if pathlib.Path("hang").exists():
            sender, _ = self._target(commit.context)._writers[commit.writer]
            sender.flush = lambda: hang(sender)
        super().apply(commit)

def hang(sender):
    Sender.flush(sender)
    pathlib.Path("hang").rename("hung")
    threading.Event().wait()

env = tr.StreamExecutionEnvironment(parallelism=1)
env.enable_checkpointing("200ms")
rows = env.from_source(tr.KafkaSource(brokers, source, schema={"n": pl.Int64}, group=source))
rows.sink_to(first)
second = Hanging(brokers, target, properties={"transaction.timeout.ms": int(timeout_ms)})
rows.select(n=-pl.col("n")).sink_to(second)
env.execute("two")
"""


@contextmanager
def fed(kafka, topic, events, broken):
    """Keeps sending, through outages too, and at the end a time that closes every window."""
    sender, stop, failures = producer(kafka, linger_ms=20), threading.Event(), []

    def emit(value, partition):
        sender.produce(
            topic, value, partition=partition, on_delivery=lambda e, _: e and failures.append(e)
        )

    def feed():
        chance = random.Random(SEED)
        while not stop.wait(0.05):
            for _ in range(50):
                ts = 10 * len(events) + chance.randrange(100)
                events.append({"ts": ts, "user": chance.randrange(40), "cents": len(events)})
                emit(json.dumps(events[-1]), chance.randrange(PARTITIONS))
            broken.append(f"broken {len(broken)}")
            emit(broken[-1], chance.randrange(PARTITIONS))
            sender.poll(0)

    feeding = threading.Thread(target=feed)
    feeding.start()
    try:
        yield
    finally:
        stop.set()
        feeding.join()
    for partition in range(PARTITIONS):
        emit(json.dumps({"ts": 10**12, "user": -1, "cents": 0}), partition)
    assert not sender.flush(120) and not failures


@pytest.mark.timeout(600 + 60 * FAULTS)
def test_each_result_comes_once_through_kills_of_workers_and_broker_and_rescales(kafka, tmp_path):
    chance, events, broken = random.Random(SEED), [], []
    faults = ["slot", "rescale", "broker", "taskmanager", "rescale", "slot"]
    faults += chance.choices(faults, k=FAULTS)
    source, target = kafka.new_topic(PARTITIONS), kafka.new_topic(2)
    login = {
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": str(kafka.certificate),
        "sasl.mechanism": "PLAIN",
        "sasl.username": kafka.user,
        "sasl.password": kafka.password,
    }
    with Cluster(tmp_path / "cluster") as cluster:
        cluster.write("job.py", WINDOWS)
        job = cluster.submit("job.py", kafka.secure_brokers, source, target, json.dumps(login))
        with fed(kafka, source, events, broken):
            for fault in faults:
                status = cluster.wait_for_checkpoints(job, chance.choice([1, 3]))
                time.sleep(chance.uniform(0, 0.2))
                if fault == "broker":
                    kafka.restart()
                elif fault == "rescale":
                    others = sorted({1, 2, 3, 4} - {len(status["slots"])})
                    cluster.run("rescale", job, "-p", chance.choice(others))
                elif fault == "taskmanager":
                    cluster.kill_taskmanager(chance.randrange(2))
                    cluster.start_taskmanagers()
                else:
                    cluster.kill_slot(job)
                    cluster.wait_for(job, lambda now, was=status: now["restarts"] > was["restarts"])
        sent = pl.DataFrame(events)  # noqa: F841
        expected = duckdb.sql(
            """select "user", ts - ts % 1000 as window_start, window_start + 1000 as window_end,
            count(*) as n, sum(cents)::bigint as cents from sent group by all"""
        ).pl()
        wait_until(lambda: len(messages(kafka, target)) >= expected.height, timeout=180)
        cluster.run("stop", job)
    assert_same_rows(json_rows(kafka, target), expected)
    assert sorted(json_rows(kafka, f"{source}-rejects")["raw"]) == sorted(broken)
    stored = (path for path in cluster.root.rglob("*") if path.is_file())
    assert not [path for path in stored if kafka.password.encode() in path.read_bytes()]


def test_a_job_that_died_before_its_commit_finishes_it_and_finds_new_partitions(kafka, shell):
    source, target, admin = kafka.new_topic(), kafka.new_topic(), kafka.admin()
    shell.write("job.py", COPY)
    arguments = ["run", "job.py", kafka.brokers, source, target]
    run = shell.start(*arguments)
    send(kafka, source, [{"n": 0}])
    wait_until(lambda: messages(kafka, target))

    # The topic refuses this row, so the job dies with it checkpointed but not committed.
    set_limit(admin, target, 1000)
    send(kafka, source, [{"n": 3, "text": random.Random(0).randbytes(2000).hex()}])
    assert run.wait(120) == 1 and "max.message.bytes" in run.output
    assert len(settled(kafka, target)) == 1

    set_limit(admin, target, 1 << 20)
    run = shell.start(*arguments)
    shell.wait_for_checkpoints("copy")
    admin.create_partitions([NewPartitions(source, 3)])[source].result()
    send(kafka, source, [{"n": 1}], 1)
    send(kafka, source, [{"n": 2}], 2)
    wait_until(lambda: len(messages(kafka, target)) >= 4)
    shell.run("stop", "copy")
    assert sorted(json_rows(kafka, target)["n"]) == [0, 1, 2, 3]
    assert committed(kafka, "tailrace-copy", source, 3) == [2, 1, 1]


def test_a_job_killed_within_a_commit_resumes_before_or_after_the_transaction_times_out(
    kafka, shell
):
    """Two sinks share the topic, so the open transaction also covers the first one's markers."""
    source, target = kafka.new_topic(), kafka.new_topic()
    shell.write("job.py", TWO_SINKS)
    sent = []

    def start(timeout_ms):
        shell.start("run", "job.py", kafka.brokers, source, target, timeout_ms)
        send_next()
        wait_until(lambda: len(messages(kafka, target)) >= 2 * len(sent))

    def send_next():
        sent.append(len(sent) + 1)
        send(kafka, source, [{"n": sent[-1]}])

    for timeout_ms in (600_000, 4000):
        start(timeout_ms)
        wait_until(lambda: committed(kafka, source, source) == [len(sent)])
        shell.write("hang", "")
        send_next()
        wait_until((shell.cwd / "hung").exists)
        for process in shell.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        shell.wait_until_no_process_is_left()
        (shell.cwd / "hung").unlink()
        assert committed(kafka, source, source) == [len(sent) - 1]
    assert -sent[-1] not in json_rows(kafka, target)["n"]
    start(600_000)
    shell.run("stop", "two")
    assert sorted(json_rows(kafka, target)["n"]) == sorted([*sent, *(-n for n in sent)])


def set_limit(admin, topic, size):
    entry = ConfigEntry("max.message.bytes", str(size), incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", topic, incremental_configs=[entry])
    admin.incremental_alter_configs([resource])[resource].result()
    wait_until(
        lambda: admin.describe_configs([resource])[resource].result()[entry.name].value == str(size)
    )


def test_the_example(kafka, shell):
    chance, source = random.Random(1), kafka.new_topic(2)
    events = [
        {"ts": 100 * n, "country": chance.choice(["de", "jp"]), "kind": kind, "cents": n}
        for n, kind in enumerate(chance.choices(["view", "buy"], k=4000))
    ]
    send(kafka, source, [*events[::2], "oops"], 0)
    send(kafka, source, events[1::2], 1)
    shell.python(EXAMPLE, kafka.brokers, source, f"{source}-totals", "--until-now")
    sent = pl.DataFrame(events)  # noqa: F841
    expected = duckdb.sql(
        """select upper(country) as country, ts - ts % 60000 as window_start,
        window_start + 60000 as window_end, count(*) as orders, sum(cents)::bigint as cents
        from sent where kind = 'buy' group by all"""
    ).pl()
    assert_same_rows(json_rows(kafka, f"{source}-totals"), expected)
    assert json_rows(kafka, f"{source}-rejects").select("line", "raw").rows() == [(2000, "oops")]
