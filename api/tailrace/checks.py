"""What is refused while a job is built, before any row is read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

import polars as pl

from tailrace_core.errors import JobBuildError
from tailrace_operators.expressions import polars_reason
from tailrace_state.key_types import key_type_error

if TYPE_CHECKING:
    from tailrace.stream import Stream


@contextmanager
def polars_refusals() -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, TypeError) as error:
        raise JobBuildError(polars_reason(error)) from None


def check_columns(schema: pl.Schema, columns: Sequence[str]) -> None:
    for column in columns:
        if not isinstance(column, str):
            raise JobBuildError(
                f"Expected the name of a column, not {column!r}. To use an expression here, add "
                "it as a column first, with with_columns(...)."
            )
        if column not in schema:
            close = get_close_matches(column, schema.names(), n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise JobBuildError(
                f"There is no column {column!r}.{hint} The columns are: {', '.join(schema)}."
            )


def check_key(schema: pl.Schema, columns: Sequence[str]) -> None:
    check_columns(schema, columns)
    if "" in schema:
        raise JobBuildError('A column has no name. Drop it, or name it with rename({"": "n"}).')
    if len(set(columns)) < len(columns):
        raise JobBuildError(f"The key {list(columns)} names a column twice. Name each once.")
    for column in columns:
        if reason := key_type_error(schema[column]):
            raise JobBuildError(f"Column {column!r} cannot be a key: {reason}")


def describe_columns(schema: pl.Schema, columns: Sequence[str] | None = None) -> str:
    """For a state signature. Only types count, so that a column may be renamed."""
    return f"({', '.join(str(schema[name]) for name in (schema if columns is None else columns))})"


def row_wise_schema(expression: pl.Expr, schema: pl.Schema) -> pl.Schema:
    """The columns that it gives. Refuses one whose result would depend on where batches end."""
    meta = expression.meta
    with polars_refusals():
        try:
            # Running on no rows finds wrong types that planning alone lets through.
            result = schema.to_frame().select(expression).schema
        except pl.exceptions.ColumnNotFoundError:
            check_columns(schema, meta.root_names())
            raise
        row_wise = meta.is_row_separable(schema=schema) and (
            meta.is_length_preserving(schema=schema) or meta.is_scalar(schema=schema)
        )
    if result and not row_wise:
        raise JobBuildError(
            f"{expression} looks at more than one row, or changes how many there are, so its "
            "result would depend on where a batch happens to end. Aggregate with key_by(...) and "
            "window(...) or agg(...); use the stream's own filter and explode; give a format when "
            "parsing dates, and a plain list to is_in."
        )
    return result


def row_wise(value: pl.Expr | str, schema: pl.Schema) -> tuple[pl.Expr, pl.DataType]:
    """One column, named or computed, and its type."""
    if not isinstance(value, pl.Expr):
        check_columns(schema, [value])
        # pl.col would read a name such as "*" or "^a$" as a pattern.
        return pl.selectors.by_name(value).as_expr(), schema[value]
    result = row_wise_schema(value, schema)
    if len(result) != 1:
        raise JobBuildError(f"{value} gives {len(result)} columns, where one is needed.")
    return value, result.dtypes()[0]


def to_schema(columns: Mapping[str, Any]) -> pl.Schema:
    example = 'schema={"user_id": pl.String, "n": pl.Int64}'
    if not columns:
        raise JobBuildError(f"Give the columns and their types, as in {example}.")
    try:
        # A frame fills in what a bare type leaves open, such as the unit of pl.Datetime.
        return check_schema(pl.DataFrame(schema=columns).schema)
    except (TypeError, ValueError) as error:
        raise JobBuildError(f"The schema cannot be used: {error}. Write it as {example}.") from None


def check_schema(schema: pl.Schema) -> pl.Schema:
    for name, dtype in schema.items():
        if dtype == pl.Object:
            raise JobBuildError(
                f"Column {name!r} holds Python objects, which cannot pass between processes. "
                "Use a Struct, a List or Binary."
            )
    return schema


def require_time(stream: Stream, what: str) -> None:
    if stream.shape.time is None:
        raise JobBuildError(
            f"{what} needs event time, and this stream has none. Name the time column at the "
            'source, as in env.from_source(source, event_time="ts"). An updating stream has no '
            "event time, nor has a union with a stream that lacks it."
        )


def require_append_only(stream: Stream, what: str) -> None:
    if stream.shape.updating:
        raise JobBuildError(
            f"{what} cannot take back rows, and this stream updates its earlier rows. Call "
            ".changelog() first, to get each change as a plain row with an _op column."
        )
