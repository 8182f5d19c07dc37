"""Build the steps that keep some rows of each key: `drop_duplicates` and `top_n`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import polars as pl

from tailrace.checks import require_append_only, row_wise
from tailrace_core.errors import JobBuildError
from tailrace_core.units import Duration, parse_duration_ms
from tailrace_operators.deferred import Deferred
from tailrace_operators.plan import Routing
from tailrace_operators.ranking.top_n_spec import TopN

if TYPE_CHECKING:
    from tailrace.stream import Stream

_MOST_ROWS = 1_000_000_000
SortKeys = str | pl.Expr | Sequence[str | pl.Expr]


def ttl_millis(ttl: Duration | None) -> int | None:
    if ttl is None:
        return None
    if (millis := parse_duration_ms(ttl)) <= 0:
        raise JobBuildError(f"ttl={ttl!r} would keep nothing. Give a positive duration, or None.")
    return millis


def drop_duplicates(
    stream: Stream, key: Sequence[str], keep: str = "first", ttl: Duration | None = None
) -> Stream:
    if keep not in ("first", "last"):
        raise JobBuildError(f'drop_duplicates has no keep={keep!r}. Use "first" or "last".')
    require_append_only(stream, "drop_duplicates")
    shape = stream.shape
    key_schema = pl.Schema({name: shape.schema[name] for name in key})
    signature = f"{keep} row by {list(key_schema.values())}"
    if keep == "last":
        shape = replace(shape, time=None, updating=True)
        signature += f" of {dict(shape.schema)}"
    operator = Deferred(
        f"tailrace_operators.ranking.duplicates:Keep{keep.title()}",
        key_schema=key_schema,
        ttl_ms=ttl_millis(ttl),
    )
    inputs = (stream.edge(Routing.BY_KEY, tuple(key)),)
    return stream.derive(
        "drop_duplicates", operator, shape, inputs=inputs, state_signature=signature
    )


def top_n_spec(
    schema: pl.Schema,
    n: int,
    by: SortKeys,
    descending: bool | Sequence[bool] = True,
    ties: bool = False,
    rank: str | None = None,
) -> TopN:
    """Check the arguments of a keyed or windowed `top_n` over rows of this schema."""
    if isinstance(n, bool) or not isinstance(n, int) or not 1 <= n <= _MOST_ROWS:
        raise JobBuildError(
            f"top_n cannot keep {n!r} rows. Give a whole number from 1 to {_MOST_ROWS:,}."
        )
    columns = [by] if isinstance(by, str | pl.Expr) else list(by)
    if not columns:
        raise JobBuildError('top_n needs something to rank by, such as by="amount".')
    checked = [row_wise(column, schema) for column in columns]
    for expr, dtype in checked:
        if dtype.is_nested() or dtype.is_object():
            raise JobBuildError(
                f"top_n cannot rank by {expr}, which is {dtype}. "
                "Rank by a number, text or time taken from it."
            )
    directions = [descending] * len(columns) if isinstance(descending, bool) else list(descending)
    if len(directions) != len(columns):
        raise JobBuildError(
            f"top_n ranks by {len(columns)} columns but descending has {len(directions)} values. "
            "Give one for each, or a single True or False."
        )
    if not isinstance(ties, bool):
        raise JobBuildError(
            f"top_n has no ties={ties!r}. Use True to keep all rows equal to the last, or False."
        )
    if rank is not None and (not isinstance(rank, str) or rank in schema):
        raise JobBuildError(
            f'top_n cannot put the rank in {rank!r}. Name a new column, such as rank="place".'
        )
    exprs = tuple(expr for expr, _ in checked)
    signature = (
        f"top {n} by {[str(expr) for expr in exprs]}, descending {directions}, ties {ties}, "
        f"ranked {rank is not None}, of {dict(schema)}"
    )
    return TopN(n, exprs, tuple(directions), ties, rank, signature)


def top_n(
    stream: Stream,
    key: Sequence[str],
    n: int,
    by: SortKeys,
    descending: bool | Sequence[bool] = True,
    ties: bool = False,
    rank: str | None = None,
) -> Stream:
    shape = stream.shape
    spec = top_n_spec(shape.schema, n, by, descending, ties, rank)
    variant = "UpdatingTopN" if shape.updating else "AppendOnlyTopN"
    operator = Deferred(
        f"tailrace_operators.ranking.top_n:{variant}",
        spec=spec,
        key=tuple(key),
        schema=shape.schema,
    )
    return stream.derive(
        "top_n",
        operator,
        replace(shape, schema=spec.output_schema(shape.schema), time=None, updating=True),
        inputs=(stream.edge(Routing.BY_KEY, tuple(key)),),
        state_signature=f"{spec.signature}, key {list(key)}, updating {shape.updating}",
    )
