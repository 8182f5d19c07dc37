"""Total each country's sales by the minute, from one Kafka topic to another, exactly once.

    python examples/kafka_etl.py localhost:9092 events sales-per-minute [--until-now]

Events look like {"ts": 1704067200000, "country": "de", "kind": "buy", "cents": 1250}. Messages that
cannot be read go to the topic "<events>-rejects". Press Ctrl-C and run it again: it goes on from
its last checkpoint. It needs the kafka extra.
"""

import argparse

import polars as pl

import tailrace as tr

parser = argparse.ArgumentParser()
parser.add_argument("brokers")
parser.add_argument("events")
parser.add_argument("totals")
parser.add_argument("--until-now", action="store_true", help="end at the topic's present end")
arguments = parser.parse_args()

env = tr.StreamExecutionEnvironment(parallelism=2)
env.enable_checkpointing("1s")

source = tr.KafkaSource(
    arguments.brokers,
    arguments.events,
    schema={"ts": pl.Int64, "country": pl.String, "kind": pl.String, "cents": pl.Int64},
    end="latest" if arguments.until_now else None,
    rejects=tr.KafkaSink(arguments.brokers, f"{arguments.events}-rejects"),
)
(
    env.from_source(source, event_time="ts", max_delay="2s")
    .filter(pl.col("kind") == "buy")
    .with_columns(pl.col("country").str.to_uppercase())
    .key_by("country")
    .window(tr.Tumbling("1min"))
    .agg(orders=tr.count(), cents=tr.sum("cents"))
    .sink_to(tr.KafkaSink(arguments.brokers, arguments.totals, key="country"))
)
env.execute("kafka-etl")
