"""Launch FlinkKafka.java with the other benchmarks' tuning. `--mode` is "sql" or "java"."""

from pathlib import Path

from benchmarks.job import Job, parse_job
from benchmarks.kafka_jobs import input_of
from benchmarks.rivals.flink_java_job import launch
from benchmarks.rivals.flink_settings import settings


def main(job: Job) -> None:
    place, source = input_of(job), Path(__file__).with_name("FlinkKafka.java")
    arguments = [job.mode, place.brokers, place.topic, str(job.out)]
    options = settings(job) | {"table.local-time-zone": "UTC"}
    options |= {"table.optimizer.agg-phase-strategy": "TWO_PHASE"}
    launch(source, job, arguments, options, place.flink_jars)


if __name__ == "__main__":
    main(parse_job())
