"""JSON from Kafka through a keyed window, beside Flink and Quix Streams; and latency.

Invariant: a rate is shown only for output that equals DuckDB's. One real broker serves everyone,
and shares the machine with them.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import polars as pl
from confluent_kafka import Producer
from confluent_kafka.admin import NewTopic

from benchmarks import engines
from benchmarks.generate import STANDARD
from benchmarks.home import HOME, ROOT
from benchmarks.job import PARALLELISM
from benchmarks.kafka_jobs import latency
from benchmarks.measure import descendants_cpu_s, machine_cpu_s
from benchmarks.oracle import check
from benchmarks.servers import running
from tests.support.servers.install import from_maven
from tests.support.servers.kafka import Kafka

PARTITIONS = 4
TINY_ROWS = 1000
# As Kafka's own start script has them. The tests' collector stops a broker for 50 ms at a time.
BROKER_JVM = ("-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20")
FLINK_CONNECTOR = "org.apache.flink:flink-sql-connector-kafka:5.1.0-2.3"
_FAR_FUTURE_MS = 4_000_000_000_000
_ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "TAILRACE_JOBMANAGER"}
_ENVIRONMENT |= {"PYTHONPATH": str(ROOT)}


@dataclass(frozen=True)
class Entrant:
    title: str
    job: str
    environment: str | None = None
    mode: str = ""
    share: int = 1
    """It reads the first one in so many of the rows."""


ENTRANTS = {
    "tailrace": Entrant("Tailrace", "tailrace_window"),
    "flink_java": Entrant("Flink Java", "flink", "flink", "java"),
    "flink_sql": Entrant("Flink SQL", "flink", "flink", "sql"),
    "quix": Entrant("Quix Streams", "quix", "quix", share=20),
    "bare": Entrant("The bare consumer (the limit)", "bare"),
}


class Bench:
    def __init__(self, kafka: Kafka, folder: Path) -> None:
        self._kafka = kafka
        self._folder = folder
        self._inputs: dict[tuple[int, bool], tuple[Path, int]] = {}
        self._jars = HOME / FLINK_CONNECTOR.replace(":", "-") / "jars"

    def throughput(self, entrant: Entrant, rows: int) -> tuple[float, str]:
        """Steady rows a second, and the rest of its line in the table."""
        engine = engines.Engine(entrant.title, "", entrant.environment, entrant.job == "flink")
        python = engines.install(engine, HOME / "venvs")
        if entrant.job == "flink" and not self._jars.exists():
            self._jars.parent.mkdir(exist_ok=True)
            from_maven(self._jars.parent, [FLINK_CONNECTOR])
        tiny, _ = self._input(TINY_ROWS, entrant.job == "quix")
        full, messages = self._input(rows // entrant.share, entrant.job == "quix")
        if entrant.job == "tailrace_window":
            # Kernels compile once a machine, and some are reached only by a large input.
            self._run(python, entrant, full)
        # The first run also compiles, and warms the caches.
        startup_s = min(self._run(python, entrant, tiny)[0] for _ in range(2))
        wall_s, cpu_s, other_cpu_s = self._run(python, entrant, full)
        if entrant.job != "bare":
            verdict = check("window", full, self._folder / "out")
            if verdict.missing or verdict.unexpected:
                raise click.ClickException(f"{entrant.title} gave wrong output: {verdict}")
        times = (f"{seconds:.1f} s" for seconds in (wall_s, startup_s, cpu_s, other_cpu_s))
        rest = " | ".join([f"{messages:,}", *times])
        return messages / (wall_s - startup_s), rest

    def latencies_ms(self, seconds: float) -> np.ndarray:
        topics = [self._kafka.new_topic(latency.PARTITIONS) for _ in range(2)]
        command = [sys.executable, "-m", "benchmarks.kafka_jobs.tailrace_relay"]
        command += [self._kafka.brokers, *topics]
        with subprocess.Popen(command, cwd=self._folder, env=_ENVIRONMENT) as job:
            try:
                return latency.latencies_ms(self._kafka.brokers, *topics, seconds)
            finally:
                job.send_signal(signal.SIGINT)

    def _run(self, python: Path, entrant: Entrant, data: Path) -> tuple[float, float, float]:
        """Its wall time, its CPU time, and that of all else on the machine, the broker too."""
        out, state = self._folder / "out", self._folder / "state"
        for folder in (out, state):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        command = [python, "-m", f"benchmarks.kafka_jobs.{entrant.job}", "window", data, out, state]
        command += ["--mode", entrant.mode]
        began, cpu_before, all_before = time.monotonic(), descendants_cpu_s(), machine_cpu_s()
        done = subprocess.run(command, cwd=state, env=_ENVIRONMENT, capture_output=True, text=True)
        if done.returncode:
            raise click.ClickException(f"{entrant.title} failed:\n{done.stderr[-3000:]}")
        wall_s, cpu_s = time.monotonic() - began, descendants_cpu_s() - cpu_before
        return wall_s, cpu_s, max(machine_cpu_s() - all_before - cpu_s, 0)

    def _input(self, rows: int, for_quix: bool) -> tuple[Path, int]:
        """The log's first rows, in Kafka and for the oracle; and how many messages that makes."""
        if (rows, for_quix) in self._inputs:
            return self._inputs[rows, for_quix]
        log = pl.scan_csv(STANDARD.folder(HOME / "data") / "events_csv/*.csv")
        events = log.filter(pl.col("event_id") < rows).sort("event_id").collect()
        data = self._folder / f"input-{len(self._inputs)}"
        (data / "events_csv").mkdir(parents=True)
        events.write_csv(data / "events_csv/events.csv")
        if for_quix:
            topic = self._kafka.new_topic()
            closing = events.unique("user_id").with_columns(ts=pl.lit(_FAR_FUTURE_MS, pl.Int64))
            events, admin = pl.concat([events, closing]), self._kafka.admin()
            for share in range(PARALLELISM):
                name = f"{topic}-{share}"
                admin.create_topics([NewTopic(name, 1)])[name].result()
                self._send(name, events.filter(pl.col("user_id").hash() % PARALLELISM == share))
                self._send(name, closing.head(1).with_columns(stop=True))
        else:
            self._send(topic := self._kafka.new_topic(PARTITIONS), events)
        place = {"brokers": self._kafka.brokers, "topic": topic, "flink_jars": str(self._jars)}
        (data / "kafka.json").write_text(json.dumps(place))
        os.sync()  # Otherwise the first checkpoint pays for writing all this.
        self._inputs[rows, for_quix] = data, events.height
        return data, events.height

    def _send(self, topic: str, events: pl.DataFrame) -> None:
        settings = {"bootstrap.servers": self._kafka.brokers, "enable.idempotence": True}
        settings |= {"log_level": 3}
        producer = Producer(settings | {"linger.ms": 50, "queue.buffering.max.messages": 0})
        producer.list_topics(topic)
        for piece in events.iter_slices(200_000):
            values = piece.write_ndjson().splitlines()
            for value, key in zip(values, piece["user_id"].to_list(), strict=True):
                producer.produce(topic, value, key)
            producer.flush()


@click.command()
@click.option("--rows", default=STANDARD.rows, type=click.IntRange(100_000, STANDARD.rows))
@click.option("--only", multiple=True, type=click.Choice([*ENTRANTS, "latency"]))
@click.option("--seconds", default=15.0, help="How long latency is measured for.")
def main(rows: int, only: tuple[str, ...], seconds: float) -> None:
    HOME.mkdir(exist_ok=True)
    began = time.monotonic()
    with TemporaryDirectory(dir=HOME) as folder, running(Kafka, Path(folder), BROKER_JVM) as kafka:
        report(Bench(kafka, Path(folder)), rows, only or (*ENTRANTS, "latency"), seconds)
    print(f"\nAll this took {time.monotonic() - began:.0f} s.")


def report(bench: Bench, rows: int, chosen: tuple[str, ...], seconds: float) -> None:
    rates: dict[str, float] = {}
    for name in (name for name in ENTRANTS if name in chosen):
        if not rates:
            times = "Wall | Start-up | CPU | Other CPU"
            print(f"| Engine | Steady rows/s | Tailrace / it | Messages | {times} |")
            print("| --- |" + " ---: |" * 7)
        rates[name], rest = bench.throughput(ENTRANTS[name], rows)
        ratio = f"{rates['tailrace'] / rates[name]:.2f}" if "tailrace" in rates else ""
        print(f"| {ENTRANTS[name].title} | {rates[name]:,.0f} | {ratio} | {rest} |", flush=True)
    if "latency" in chosen:
        figures = np.percentile(bench.latencies_ms(seconds), [50, 99, 99.9, 100])
        print("\n| Rows/s | p50 | p99 | p99.9 | Longest |\n|" + " ---: |" * 5)
        print(f"| {latency.RATE:,} | " + " | ".join(f"{ms:.1f} ms" for ms in figures) + " |")


if __name__ == "__main__":
    main()
