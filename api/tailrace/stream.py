"""The streams that users chain steps on. Each method checks its step and adds it to the graph."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import polars as pl

from tailrace import aggregates, checks, functions, joins, ranking, windows
from tailrace.graph import Edge, Node, Shape
from tailrace_connectors.printing import Print
from tailrace_core.errors import JobBuildError
from tailrace_core.units import Duration
from tailrace_operators import expressions
from tailrace_operators.operator import Operator
from tailrace_operators.plan import Routing
from tailrace_operators.sink import Sink
from tailrace_operators.sink_operator import SinkOperator

if TYPE_CHECKING:
    from tailrace.environment import StreamExecutionEnvironment

Columns = str | Sequence[str] | None
SchemaLike = Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Stream:
    """Rows with named, typed columns. Any number of steps and sinks may follow one stream."""

    env: StreamExecutionEnvironment
    node: Node
    shape: Shape
    aside_shape: Shape | None = None
    is_aside: bool = False

    @property
    def schema(self) -> pl.Schema:
        """The names and types of its columns."""
        return pl.Schema(self.shape.schema)

    def __repr__(self) -> str:
        columns = ", ".join(f"{name}: {dtype}" for name, dtype in self.schema.items())
        return f"<{'Updating stream' if self.shape.updating else 'Stream'} of {columns}>"

    def name(self, step_id: str) -> Stream:
        """Pin the id under which checkpoints keep this step's state."""
        _pin(self.node, step_id)
        return self

    def filter(self, *predicates: pl.Expr | str, **equal: Any) -> Stream:
        """Keep the rows for which all are true. Null is not true."""
        conditions = _flattened(predicates) + [pl.col(name) == equal[name] for name in equal]
        if not conditions or any(callable(condition) for condition in conditions):
            raise JobBuildError(
                'filter takes Polars expressions, such as pl.col("amount") > 0. To decide in '
                "Python, use flat_map."
            )
        checked = [checks.row_wise(condition, self.schema) for condition in conditions]
        for condition, dtype in checked:
            if dtype != pl.Boolean:
                raise JobBuildError(f"filter needs a Boolean, but {condition} is {dtype}.")
        predicate = pl.all_horizontal(condition for condition, _ in checked)
        return self.derive("filter", expressions.Filter(predicate), self.shape)

    def select(self, *columns: Any, **named: Any) -> Stream:
        """Only these columns or expressions, as in Polars."""
        selected = self._row_wise(columns, named)
        schema = self._schema_after(methodcaller("select", selected))
        return self._reshaped("select", expressions.Select(selected), schema)

    def with_columns(self, *columns: Any, **named: Any) -> Stream:
        """Add or replace columns, as in Polars."""
        return self._frame_method("with_columns", self._row_wise(columns, named))

    def drop(self, *columns: Any, **options: Any) -> Stream:
        """Leave columns out, as in Polars."""
        return self._frame_method("drop", *columns, **options)

    def rename(self, mapping: Mapping[str, str] | Callable[[str], str], **options: Any) -> Stream:
        """Give columns other names, as in Polars."""
        return self._frame_method("rename", mapping, **options)

    def unnest(self, *columns: Any, **options: Any) -> Stream:
        """A column for each field of these structs, as in Polars."""
        return self._frame_method("unnest", *columns, **options)

    def explode(self, *columns: Any, **options: Any) -> Stream:
        """A row for each element of these lists, as in Polars."""
        # Named now, or pl.all() would take in the row numbers that the step adds.
        names = self._schema_after(methodcaller("select", *columns)).names()
        method = methodcaller("explode", pl.selectors.by_name(names), **options)
        return self._reshaped("explode", expressions.Explode(method), self._schema_after(method))

    def map(self, fn: Callable[[Any], Any], schema: SchemaLike | None = None) -> Stream:
        """One row for each row. With no `schema`, the columns stay as they are."""
        return functions.map_rows(self, fn, schema)

    def flat_map(
        self, fn: Callable[[Any], Iterable[Any]], schema: SchemaLike | None = None
    ) -> Stream:
        """Any number of rows for each row."""
        return functions.flat_map_rows(self, fn, schema)

    def map_batches(
        self, fn: Callable[[pl.DataFrame], pl.DataFrame], schema: SchemaLike | None = None
    ) -> Stream:
        """A frame for each frame. Batches end anywhere, so treat each row by itself."""
        return functions.map_batches(self, fn, schema)

    def map_async(
        self,
        fn: Callable[[Any], Awaitable[Any]],
        schema: SchemaLike | None = None,
        concurrency: int = 100,
        timeout: Duration = "30s",
        retries: int = 0,
    ) -> Stream:
        """Like `map`, with up to `concurrency` calls under way in each subtask."""
        return functions.map_async(self, fn, schema, concurrency, timeout, retries)

    def union(self, *others: Stream) -> Stream:
        """The rows of all, whose columns must match by name and type."""
        streams = (self, *others)
        for other in others:
            if dict(other.schema) != dict(self.schema):
                raise JobBuildError(
                    f"union needs the same columns on every side, but got {self} and {other}. "
                    "Use select(...) and cast to make them match."
                )
        timed = all(stream.shape.time is not None for stream in streams)
        updating = any(stream.shape.updating for stream in streams)
        bounded = all(stream.shape.bounded for stream in streams)
        return self.derive(
            "union",
            expressions.Union(self.schema.names(), timed, updating),
            Shape(self.schema, bounded, self.shape.time if timed else None, updating),
            inputs=[stream.edge() for stream in streams],
        )

    def changelog(self) -> Stream:
        """Each change as a plain row, with `_op`: +I, -U, +U or -D."""
        if expressions.CHANGE_COLUMN in self.schema:
            raise JobBuildError("changelog adds a column _op, which exists. Rename that first.")
        return self.labelled()

    def key_by(self, *columns: str | Sequence[str]) -> KeyedStream:
        """Bring the rows of each key together. With no columns, all rows have one key."""
        key = tuple(_flattened(columns))
        checks.check_key(self.schema, key)
        return KeyedStream(self, key)

    def window(self, window: windows.Window) -> windows.WindowedStream:
        """Windows over all rows, with no key."""
        return self.key_by().window(window)

    def late_rows(self) -> Stream:
        """The rows that this window or time join set aside, as their result had already left."""
        if self.aside_shape is None:
            raise JobBuildError("Call late_rows() straight on the result of a window or time join.")
        self.node.operator.aside_wanted = True
        return Stream(self.env, self.node, self.aside_shape, is_aside=True)

    join = joins.join
    interval_join = joins.interval_join
    window_join = joins.window_join
    join_asof = joins.join_asof
    join_broadcast = joins.join_broadcast

    def sink_to(self, sink: Sink) -> SinkStep:
        """Write the rows when the job runs. They become visible as checkpoints complete."""
        return self.end_in(self.sink_node(sink))

    def print(self) -> SinkStep:
        """Write each row to standard output as a line of JSON. A recovery may repeat rows."""
        return self.end_in(Node("print", Print(), (self.edge(),)))

    def collect(self) -> pl.DataFrame:
        """Run this bounded stream afresh and give its rows; if it is updating, its final table."""
        return self.env.collect(self)

    # What follows is for the modules that build steps.

    def edge(
        self,
        routing: Routing = Routing.FORWARD,
        key: Sequence[str] = (),
        holds_watermark: bool = True,
    ) -> Edge:
        return Edge(self.node, routing, tuple(key), self.is_aside, holds_watermark)

    def derive(
        self,
        kind: str,
        operator: Operator,
        shape: Shape,
        *,
        inputs: Sequence[Edge] | None = None,
        state_signature: str = "",
        aside_shape: Shape | None = None,
    ) -> Stream:
        node = Node(kind, operator, tuple(inputs or [self.edge()]), state_signature)
        return Stream(self.env, node, shape, aside_shape)

    def labelled(self) -> Stream:
        schema = pl.Schema({**self.schema, expressions.change_column(self.schema): pl.String()})
        shape = replace(self.shape, schema=schema, updating=False)
        return self.derive("changelog", expressions.Changelog(), shape)

    def sink_node(self, sink: Sink, kind: str = "sink") -> Node:
        if not isinstance(sink, Sink):
            raise JobBuildError(f'sink_to takes a sink, such as tr.FileSink("out/"), not {sink!r}.')
        if not sink.retracts:
            checks.require_append_only(self, type(sink).__name__)
        if sink.mode not in ("error", "append", "overwrite"):
            raise JobBuildError(
                f'mode must be "error", "append" or "overwrite", not {sink.mode!r}.'
            )
        sink.updating = self.shape.updating
        sink.resolve(self.schema, self.env.config)
        operator = SinkOperator([(sink, self.schema)])
        edge = self.edge(Routing.SINGLE if operator.atomic else Routing.FORWARD)
        return Node(kind, operator, (edge,), "sink", sink.location())

    def end_in(self, node: Node) -> SinkStep:
        self.env.sinks.append(node)
        return SinkStep(node)

    def _row_wise(self, columns: Sequence[Any], named: Mapping[str, Any]) -> list[pl.Expr]:
        checked = []
        for name, value in (*((None, each) for each in _flattened(columns)), *named.items()):
            if isinstance(value, str):
                value = pl.col(value)
            with checks.polars_refusals():
                expression = value if isinstance(value, pl.Expr) else pl.lit(value)
            checks.row_wise_schema(expression, self.schema)
            checked.append(expression if name is None else expression.alias(name))
        return checked

    def _frame_method(self, name: str, *arguments: Any, **options: Any) -> Stream:
        method = methodcaller(name, *arguments, **options)
        return self._reshaped(name, expressions.Reshape(method), self._schema_after(method))

    def _schema_after(self, method: Callable[[pl.DataFrame], pl.DataFrame]) -> pl.Schema:
        with checks.polars_refusals():
            return checks.check_schema(method(self.schema.to_frame()).schema)

    def _reshaped(self, kind: str, operator: Operator, schema: pl.Schema) -> Stream:
        if not schema:
            raise JobBuildError(f"This {kind} leaves no columns. Keep at least one.")
        return self.derive(kind, operator, replace(self.shape, schema=schema))


@dataclass(frozen=True)
class SinkStep:
    node: Node

    def name(self, step_id: str) -> SinkStep:
        """Pin the id under which checkpoints keep this sink's staged output."""
        _pin(self.node, step_id)
        return self


@dataclass(frozen=True)
class KeyedStream:
    """What `key_by` returns. Each of its steps keeps state by key."""

    stream: Stream
    key: tuple[str, ...]

    @property
    def schema(self) -> pl.Schema:
        """The names and types of its columns."""
        return self.stream.schema

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(
                f"key_by leads to window, agg, drop_duplicates, top_n or process, not to {name}. "
                "Put other steps before key_by; a join takes its key as on=."
            )

    def window(self, window: windows.Window) -> windows.WindowedStream:
        """Group each key's rows by time."""
        return windows.WindowedStream(self.stream, self.key, window)

    def agg(self, ttl: Duration | None = None, **named: aggregates.Aggregate) -> Stream:
        """Running aggregates for each key, as an updating stream."""
        return aggregates.running_aggregate(self.stream, self.key, named, ttl)

    def drop_duplicates(self, keep: str = "first", ttl: Duration | None = None) -> Stream:
        """One row for each key, by arrival. Keeping the last gives an updating stream."""
        return ranking.drop_duplicates(self.stream, self.key, keep, ttl)

    def top_n(
        self,
        n: int,
        by: Any,
        descending: bool | Sequence[bool] = True,
        ties: bool = False,
        rank: str | None = None,
    ) -> Stream:
        """The first `n` rows of each key, as an updating stream."""
        return ranking.top_n(self.stream, self.key, n, by, descending, ties, rank)

    def process(
        self,
        function: functions.KeyedProcessFunction,
        schema: SchemaLike | None = None,
        ordered: bool = False,
        broadcast: Stream | None = None,
    ) -> Stream:
        """Call `function` for each row and timer, with the state of the row's key."""
        return functions.process(self.stream, self.key, function, schema, ordered, broadcast)


def _flattened(values: Iterable[Any]) -> list[Any]:
    nested = (
        value if isinstance(value, Iterable) and not isinstance(value, str | pl.Series) else [value]
        for value in values
    )
    return [each for value in nested for each in value]


def _pin(node: Node, step_id: str) -> None:
    if not isinstance(step_id, str) or not re.fullmatch(r"[^\0-\x1f]{1,100}", step_id):
        raise JobBuildError(f"A step's name must be 1 to 100 characters of text, not {step_id!r}.")
    node.pinned_id = step_id
