"""Build the steps that call a user's function."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tailrace import checks
from tailrace.graph import Shape
from tailrace_core.errors import JobBuildError
from tailrace_core.units import Duration, parse_duration_ms
from tailrace_operators.deferred import Deferred
from tailrace_operators.functions.contract import KeyedProcessFunction as KeyedProcessFunction
from tailrace_operators.functions.mapping import FlatMap, Map, MapBatches
from tailrace_operators.plan import Routing

if TYPE_CHECKING:
    from tailrace.stream import Stream

Function = Callable[[Any], Any]
Columns = Mapping[str, Any] | None


def map_rows(stream: Stream, fn: Function, schema: Columns) -> Stream:
    shape = _shape_after(stream, _plain("map", fn), schema)
    return stream.derive("map", Map(fn, shape.schema), shape)


def flat_map_rows(stream: Stream, fn: Function, schema: Columns) -> Stream:
    shape = _shape_after(stream, _plain("flat_map", fn), schema)
    return stream.derive("flat_map", FlatMap(fn, shape.schema), shape)


def map_batches(stream: Stream, fn: Function, schema: Columns) -> Stream:
    shape = _shape_after(stream, _plain("map_batches", fn), schema)
    return stream.derive("map_batches", MapBatches(fn, shape.schema), shape)


def map_async(
    stream: Stream,
    fn: Function,
    schema: Columns,
    concurrency: int,
    timeout: Duration,
    retries: int,
) -> Stream:
    # A second call may answer differently, and so take back a row that was never emitted.
    checks.require_append_only(stream, "map_async")
    if concurrency < 1 or retries < 0:
        raise JobBuildError("map_async needs concurrency of 1 or more, and retries of 0 or more.")
    shape = _shape_after(stream, fn, schema)
    operator = Deferred(
        "tailrace_operators.functions.asynchronous:MapAsync",
        fn=fn,
        schema=shape.schema,
        concurrency=concurrency,
        timeout_ms=parse_duration_ms(timeout),
        retries=retries,
    )
    return stream.derive("map_async", operator, shape)


def process(
    stream: Stream,
    key: tuple[str, ...],
    function: KeyedProcessFunction,
    schema: Columns,
    ordered: bool,
    broadcast: Stream | None,
) -> Stream:
    if (
        not isinstance(function, KeyedProcessFunction)
        or type(function).process is KeyedProcessFunction.process
    ):
        raise JobBuildError(
            "process takes an instance of a subclass of tr.KeyedProcessFunction that defines "
            f"process(self, row, ctx), not {function!r}."
        )
    checks.require_append_only(stream, "process")
    if ordered:
        checks.require_time(stream, "process(ordered=True)")
    shape = _shape_after(stream, _plain("process", function.process), schema)
    inputs = [stream.edge(Routing.BY_KEY, key)]
    signature = f"process by {checks.describe_columns(stream.schema, key)}"
    if ordered or broadcast is not None:
        signature += f", holding rows of {checks.describe_columns(stream.schema)}"
    target, extra = "process:Process", {}
    if broadcast is not None:
        target, extra = "broadcast_process:BroadcastProcess", {"broadcast_schema": broadcast.schema}
        inputs.append(broadcast.edge(Routing.BROADCAST, holds_watermark=False))
        signature += f", with a broadcast of {checks.describe_columns(broadcast.schema)}"
        shape = replace(shape, bounded=shape.bounded and broadcast.shape.bounded)
    operator = Deferred(
        f"tailrace_operators.functions.{target}",
        function=function,
        key=key,
        input_schema=stream.schema,
        schema=shape.schema,
        timed=shape.time is not None,
        ordered=ordered,
        **extra,
    )
    return stream.derive(
        "process",
        operator,
        shape,
        inputs=inputs,
        state_signature=signature,
        aside_shape=stream.shape if ordered else None,
    )


def _plain(step: str, fn: Function | Callable[[Any, Any], Any]) -> Any:
    if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise JobBuildError(f"{step} cannot wait for an async function. Use map_async.")
    return fn


def _shape_after(stream: Stream, fn: object, schema: Columns) -> Shape:
    if not callable(fn):
        raise JobBuildError(f"Expected a function, not {fn!r}.")
    return (
        stream.shape if schema is None else replace(stream.shape, schema=checks.to_schema(schema))
    )
