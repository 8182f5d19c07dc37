"""Start the stream of one table of a database. The tables of one object share one source step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import polars as pl

from tailrace import checks
from tailrace.graph import Node, Shape
from tailrace.sources import source_stream
from tailrace.stream import Stream
from tailrace_connectors.cdc.source import ChangeSource, TableRequest
from tailrace_core.errors import JobBuildError
from tailrace_operators.cdc.events import STAMPS, CapturedTable
from tailrace_operators.deferred import Deferred
from tailrace_operators.expressions import Reshape
from tailrace_operators.operator import Operator
from tailrace_operators.plan import Routing
from tailrace_operators.sink import Sink
from tailrace_operators.source import REJECTS_SCHEMA

if TYPE_CHECKING:
    from tailrace.environment import StreamExecutionEnvironment


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TableStream(Stream):
    """A table straight from its database."""

    images: Stream
    """The step that keeps its rows."""
    stamped: Stream
    """The same changes with `STAMPS`."""
    declared_types: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def name(self, step_id: str) -> Stream:
        self.images.name(step_id)
        return self

    def changelog(self) -> Stream:
        """Each change with `_position`, `_transaction`, `_sequence`, `_commit_time` and `_op`."""
        return self.stamped.changelog()

    def sink_node(self, sink: Sink, kind: str = "sink") -> Node:
        if isinstance(sink, Sink):
            sink.declared_types = self.declared_types
        return super().sink_node(sink, kind)


def table_stream(env: StreamExecutionEnvironment, request: TableRequest) -> Stream:
    source = request.source
    table = replace(source.describe(request), rejecting=source.table_rejects is not None)
    checks.check_schema(table.schema)
    if taken := [name for name in table.schema if name in STAMPS]:
        raise JobBuildError(
            f"{table.name} has a column {taken[0]!r}, a name that changelog() uses. Leave it out "
            "with columns=, or rename it."
        )
    if source.tables.setdefault(table.name, table) != table:
        raise JobBuildError(
            f"{table.name} is captured twice, with different columns. Capture it once, and use "
            "select(...) on its stream."
        )
    shared = env.shared_streams
    if source not in shared:
        others = [each.location() for each in shared if isinstance(each, ChangeSource)]
        if source.exclusive and source.location() in others:
            raise JobBuildError(
                f"Two sources read {source.location()}, which can have only one reader. Take all "
                "the tables from one source object."
            )
        shared[source] = source_stream(env, source, None, None, 0, None)
    if (source, table.name) not in shared:
        shared[source, table.name] = row_images(shared[source], table)
        if source.table_rejects is not None:
            every = [shared[source, name] for name in source.tables if (source, name) in shared]
            shared[source].node.dependants = [_rejects_node(every, source.table_rejects)]
    stamped = images = shared[source, table.name]
    if table.routing_column != "key":
        spread = [images.edge(Routing.BY_KEY, table.key)]
        stamped = images.derive("spread", Operator(), images.shape, inputs=spread)
    shape = replace(images.shape, schema=table.schema)
    rows = stamped.derive("columns", Reshape(_without_stamps), shape)
    declared = {source.dialect: table.declared_types}
    return TableStream(
        env, rows.node, shape, images=images, stamped=stamped, declared_types=declared
    )


def row_images(events: Stream, table: CapturedTable) -> Stream:
    picking = Deferred("tailrace_operators.cdc.routing:TableEvents", table=table)
    picked = events.derive("events", picking, events.shape)
    return picked.derive(
        f"table {table.name}",
        Deferred("tailrace_operators.cdc.images:RowImages", table=table),
        Shape(pl.Schema({**table.schema, **STAMPS}), bounded=False, updating=True),
        inputs=[picked.edge(Routing.BY_KEY, [table.routing_column])],
        # The source checks the columns, and so the routing, since it can say how to go on.
        state_signature=f"rows of {table.name}",
    )


def _rejects_node(tables: Sequence[Stream], sink: Sink) -> Node:
    shape = Shape(REJECTS_SCHEMA, bounded=False)
    asides = [Stream(each.env, each.node, shape, is_aside=True).edge() for each in tables]
    return (
        tables[0]
        .derive("rejected rows", Operator(), shape, inputs=asides)
        .sink_node(sink, "rejects")
    )


def _without_stamps(frame: pl.DataFrame) -> pl.DataFrame:
    return frame[:, : -len(STAMPS)]
