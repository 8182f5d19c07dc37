"""The aggregates that `agg` takes, and the steps that compute running ones.

Each takes a column or an expression, skips nulls, and with `where=` only the rows where it is true.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import polars as pl

from tailrace.aggregate_plan import key_signature, make_plan
from tailrace.ranking import ttl_millis
from tailrace_core.units import Duration
from tailrace_operators.aggregates.function import Aggregate as Aggregate
from tailrace_operators.aggregates.function import AggregateFunction as AggregateFunction
from tailrace_operators.aggregates.function import Value
from tailrace_operators.aggregates.spec import key_columns
from tailrace_operators.deferred import Deferred
from tailrace_operators.plan import Routing

if TYPE_CHECKING:
    from tailrace.stream import Stream


def count(value: Value | None = None, *, where: Value | None = None) -> Aggregate:
    """The number of rows, or of values that are not null."""
    return Aggregate("count", () if value is None else (value,), where)


def count_distinct(value: Value, *, where: Value | None = None) -> Aggregate:
    """The exact number of different values."""
    return Aggregate("count_distinct", (value,), where)


def sum(value: Value, *, where: Value | None = None) -> Aggregate:
    """Exact for integers, decimals and durations. A sum that does not fit its type is an error."""
    return Aggregate("sum", (value,), where)


def mean(value: Value, *, where: Value | None = None) -> Aggregate:
    """The average of the values that are not null."""
    return Aggregate("mean", (value,), where)


def std(value: Value, *, where: Value | None = None) -> Aggregate:
    """The sample standard deviation; null for fewer than two values."""
    return Aggregate("std", (value,), where)


def min(value: Value, *, where: Value | None = None) -> Aggregate:
    """The least value that is not null."""
    return Aggregate("min", (value,), where)


def max(value: Value, *, where: Value | None = None) -> Aggregate:
    """NaN is greater than any number."""
    return Aggregate("max", (value,), where)


def first(value: Value, *, where: Value | None = None) -> Aggregate:
    """The earliest value, by event time where there is one, and then by arrival."""
    return Aggregate("first", (value,), where)


def last(value: Value, *, where: Value | None = None) -> Aggregate:
    """The latest value, by event time where there is one, and then by arrival."""
    return Aggregate("last", (value,), where)


def running_aggregate(
    stream: Stream,
    key: Sequence[str],
    aggregates: Mapping[str, Aggregate | AggregateFunction],
    ttl: Duration | None = None,
) -> Stream:
    plan, ttl_ms = make_plan(stream.shape, aggregates, reserved=key), ttl_millis(ttl)
    key_schema = pl.Schema({name: stream.schema[name] for name in key})
    combiner = Deferred("tailrace_operators.aggregates.combiner:Combiner", plan=plan, key=key)
    lifted = stream.derive("combine", combiner, stream.shape)
    operator = Deferred(
        "tailrace_operators.aggregates.running:RunningAggregates",
        plan=plan,
        key_schema=key_schema,
        ttl_ms=ttl_ms,
    )
    schema = pl.Schema({**key_schema, **plan.schema()})
    expiring = "" if ttl_ms is None else ", with a ttl"
    return stream.derive(
        "agg",
        operator,
        replace(stream.shape, schema=schema, time=None, updating=True),
        inputs=[lifted.edge(Routing.BY_KEY, key_columns(len(key)))],
        state_signature=f"{plan.signature} {key_signature(key_schema)}{expiring}",
    )
