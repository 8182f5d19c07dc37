"""Check a source and its event time, and start a stream from them."""

from typing import TYPE_CHECKING

import polars as pl

from tailrace import checks
from tailrace.graph import Node, Shape
from tailrace.stream import Stream
from tailrace_core.errors import JobBuildError
from tailrace_core.units import Duration, parse_duration_ms
from tailrace_operators.event_time import EventTime, shown_time_type
from tailrace_operators.source import REJECTS_SCHEMA, Source
from tailrace_operators.source_operator import SourceOperator

if TYPE_CHECKING:
    from tailrace.environment import StreamExecutionEnvironment


def check_event_time(event_time: str | pl.Expr, schema: pl.Schema) -> tuple[pl.Expr, pl.DataType]:
    """The expression that gives it, and the type in which users see it."""
    expression, dtype = checks.row_wise(event_time, schema)
    shown = shown_time_type(dtype)
    if shown is None:
        raise JobBuildError(
            f"event_time is {dtype}, but must be a Datetime, a Date, ISO 8601 text or whole epoch "
            'milliseconds. It may be an expression, such as (pl.col("ts") * 1000).cast(pl.Int64).'
        )
    return expression, shown


def source_stream(
    env: StreamExecutionEnvironment,
    source: Source,
    event_time: str | pl.Expr | None,
    max_delay: Duration | None,
    idle_timeout: Duration,
    max_ahead: Duration | None,
) -> Stream:
    if not isinstance(source, Source):
        raise JobBuildError(
            f'from_source takes a source, such as tr.FileSource("events/"), not {source!r}.'
        )
    schema = checks.check_schema(source.resolve(env.config))
    timing = shown = None
    if event_time is None:
        if max_delay is not None or max_ahead is not None:
            raise JobBuildError("max_delay and max_ahead need event_time=, the time column.")
    elif source.updating:
        raise JobBuildError("An updating source has no event time. Leave out event_time=.")
    elif max_delay is None and not source.bounded:
        raise JobBuildError(
            "This source never ends, so say how far out of order its rows may be, as in "
            'max_delay="5s". Results wait that long, and later rows are set aside.'
        )
    else:
        expression, shown = check_event_time(event_time, schema)
        timing = EventTime(
            expression,
            None if max_delay is None else parse_duration_ms(max_delay),
            parse_duration_ms(idle_timeout),
            None if max_ahead is None else parse_duration_ms(max_ahead),
        )

    node = Node("source", SourceOperator(source, schema, timing), (), "source", source.location())
    if source.rejects is not None:
        rejects = Stream(env, node, Shape(REJECTS_SCHEMA, source.bounded), is_aside=True)
        node.dependants.append(rejects.sink_node(source.rejects, kind="rejects"))
    return Stream(env, node, Shape(schema, source.bounded, shown, source.updating))
