"""What a job costs while nothing arrives: from a topic, or from a folder of many files.

Invariant: the job has default settings and has counted all its input rightly before it is measured.
Its CPU time is that of all its processes, the embedded JobManager too.
"""

import json
import os
import signal
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import polars as pl
import psutil
from confluent_kafka import Producer

from benchmarks.job import PARALLELISM
from benchmarks.measure import core_shares
from benchmarks.report import table
from benchmarks.servers import running
from tests.support.cluster import Shell, wait_until
from tests.support.servers.kafka import Kafka

JOB = f"""
import sys
import polars as pl
import tailrace as tr

schema = {{"n": pl.Int64}}
if sys.argv[1] == "watch":
    source = tr.FileSource(sys.argv[2], "jsonl", schema, watch="1s")
else:
    source = tr.KafkaSource(*sys.argv[2:], schema=schema)
env = tr.StreamExecutionEnvironment(parallelism={PARALLELISM})
env.from_source(source).sink_to(tr.FileSink("out"))
env.execute("idle")
"""
_PARTITIONS = 4
_PATIENCE_S = 3600


def report(shell: Shell, arguments: list[str], rows: int, settle_s: float, seconds: float) -> None:
    began = time.monotonic()
    job = shell.start("run", shell.write("job.py", JOB), *arguments)

    def written() -> pl.Series:
        parts = list(shell.cwd.glob("out/part-*"))
        return pl.read_parquet(parts)["n"] if parts else pl.Series()

    def has_read_all() -> bool:
        assert job.poll() is None, job.output
        time.sleep(1)
        return len(written()) >= rows

    wait_until(has_read_all, timeout=_PATIENCE_S)
    read_s = time.monotonic() - began
    read_cpu_s = sum(sum(process.cpu_times()[:2]) for process in shell.processes())
    time.sleep(settle_s)
    [idle] = core_shares([shell], seconds)
    checkpoint = shell.status("idle")["last_checkpoint"]["full_bytes"]
    resident = max(psutil.Process(pid).memory_info().rss for pid in shell.slot_pids("idle"))
    job.send_signal(signal.SIGINT)
    job.wait()
    if written().sort().to_list() != list(range(rows)):
        raise click.ClickException("Rows were lost or repeated.")
    figures = {
        "Rows": f"{rows:,}",
        "All written after": f"{read_s:.0f} s",
        "CPU until then": f"{read_cpu_s:.0f} s",
        "Checkpoint": f"{checkpoint:,} B",
        "Largest slot": f"{resident >> 20} MiB",
        "Idle CPU": f"{idle:.2%}",
    }
    print(table(list(figures), [list(figures.values())]))


@click.command()
@click.argument("source", type=click.Choice(["watch", "kafka"]))
@click.option("--files", default=100, help="How many the watched folder has, of one row each.")
@click.option("--settle", default=5.0, help="Seconds between the last row and the measurement.")
@click.option("--seconds", default=20.0, help="How long it is measured for.")
def main(source: str, files: int, settle: float, seconds: float) -> None:
    with TemporaryDirectory() as scratch, Shell(Path(scratch, "shell")) as shell:
        (folder := Path(scratch, source)).mkdir()
        if source == "watch":
            for number in range(files):
                (folder / f"{number}.jsonl").write_text(json.dumps({"n": number}))
            os.sync()
            report(shell, [source, str(folder)], files, settle, seconds)
            return
        with running(Kafka, folder) as kafka:
            topic = kafka.new_topic(_PARTITIONS)
            settings = {"bootstrap.servers": kafka.brokers, "enable.idempotence": True}
            producer = Producer(settings | {"log_level": 3})
            for number in range(_PARTITIONS):
                producer.produce(topic, json.dumps({"n": number}), partition=number)
            producer.flush()
            report(shell, [source, kafka.brokers, topic], _PARTITIONS, settle, seconds)


if __name__ == "__main__":
    main()
