"""Check a join's two sides, give their keys one type, and lay out its columns as Polars does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import polars as pl

from tailrace.checks import check_key
from tailrace.graph import Edge
from tailrace_core.errors import JobBuildError
from tailrace_operators.joins.layout import LEFT, RIGHT, How, Layout
from tailrace_operators.plan import Routing

if TYPE_CHECKING:
    from tailrace.stream import Stream

Columns = str | Sequence[str] | None

_SIGNED = (pl.Int8(), pl.Int16(), pl.Int32(), pl.Int64(), pl.Int128())
_UNSIGNED = (pl.UInt8(), pl.UInt16(), pl.UInt32(), pl.UInt64(), pl.UInt128())
_EXACT_IN_FLOAT64 = (*_SIGNED[:3], *_UNSIGNED[:3])
_TEXT = (pl.String, pl.Categorical, pl.Enum)
_DECIMAL_DIGITS = 38


@dataclass(frozen=True)
class JoinInputs:
    left: Stream
    right: Stream
    layout: Layout

    @property
    def bounded(self) -> bool:
        return self.left.shape.bounded and self.right.shape.bounded

    @property
    def signature(self) -> str:
        layout = self.layout
        left, right = (
            f"{dict(layout.schemas[s])} on {list(layout.keys[s])}" for s in (LEFT, RIGHT)
        )
        return f"{layout.how} join of {left} with {right}"

    def edges_by_key(self) -> tuple[Edge, Edge]:
        return (
            self.left.edge(Routing.BY_KEY, self.layout.keys[LEFT]),
            self.right.edge(Routing.BY_KEY, self.layout.keys[RIGHT]),
        )


def join_inputs(
    what: str,
    left: Stream,
    right: Stream,
    keys: tuple[Columns, Columns, Columns],
    how: str,
    hows: Sequence[How],
    suffix: str,
) -> JoinInputs:
    """`keys` are the user's `on`, `left_on` and `right_on`."""
    if not isinstance(right, type(left)):
        raise JobBuildError(
            f"{what} takes another stream, not a {type(right).__name__}. Give the key as on=..., "
            "with no key_by, and turn a frame into a stream with env.from_frame(frame)."
        )
    if right.env is not left.env:
        raise JobBuildError(f"{what} needs two streams of one environment. Build both from it.")
    if how not in hows:
        raise JobBuildError(f"{what} has no how={how!r}. Use one of: {', '.join(hows)}.")
    left_key, right_key = _key_columns(what, *keys)
    check_key(left.schema, left_key)
    check_key(right.schema, right_key)
    types = [
        _key_type(ours, left.schema[ours], theirs, right.schema[theirs])
        for ours, theirs in zip(left_key, right_key, strict=True)
    ]
    left, right = _cast(left, left_key, types), _cast(right, right_key, types)
    merged = (
        {} if how == "full" and keys[0] is None else dict(zip(left_key, right_key, strict=True))
    )
    sources = _sources(left.schema, right.schema, merged, how, suffix)
    layout = Layout(cast(How, how), (left_key, right_key), (left.schema, right.schema), sources)
    return JoinInputs(left, right, layout)


def _key_columns(
    what: str, on: Columns, left_on: Columns, right_on: Columns
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if (on is None) == (left_on is None) or (left_on is None) != (right_on is None):
        raise JobBuildError(f'{what} needs either on="column", or both left_on= and right_on=.')
    left, right = (
        tuple(names) if isinstance(names, list | tuple) else (cast(str, names),)
        for names in ((left_on, right_on) if on is None else (on, on))
    )
    if not left or len(left) != len(right):
        raise JobBuildError(
            f"{what} cannot compare {list(left)} with {list(right)}. "
            "Name one column or more, and as many on each side."
        )
    return left, right


def _key_type(
    left_name: str, left: pl.DataType, right_name: str, right: pl.DataType
) -> pl.DataType:
    common = left if left == right else _holding(left, right) or _holding(right, left)
    if common is None:
        raise JobBuildError(
            f"The key {left_name!r} is {left} but {right_name!r} on the other side is {right}, and "
            "no type holds both exactly. Cast one side first, as in "
            f"other.with_columns(pl.col({right_name!r}).cast(pl.{left!r}))."
        )
    return common


def _holding(one: pl.DataType, other: pl.DataType) -> pl.DataType | None:
    """A type that holds every value of both. Asked in both orders."""
    if other == pl.Null:
        return one
    for widths in (_SIGNED, _UNSIGNED):
        if one in widths and other in widths:
            return widths[max(widths.index(one), widths.index(other))]
    if one in _SIGNED and other in _UNSIGNED[:-1]:
        return _SIGNED[max(_SIGNED.index(one), _UNSIGNED.index(other) + 1)]
    if one.is_float() and (other.is_float() or other in _EXACT_IN_FLOAT64):
        return pl.Float64()
    if one.base_type() in _TEXT and other.base_type() in _TEXT:
        return pl.String()
    if isinstance(one, pl.Decimal) and isinstance(other, pl.Decimal):
        whole = max((d.precision or _DECIMAL_DIGITS) - d.scale for d in (one, other))
        scale = max(one.scale, other.scale)
        return pl.Decimal(whole + scale, scale) if whole + scale <= _DECIMAL_DIGITS else None
    if isinstance(one, pl.Datetime) and isinstance(other, pl.Datetime):
        # Nanoseconds reach only the years 1677 to 2262, so nothing is widened to them.
        units = {one.time_unit, other.time_unit}
        if (one.time_zone is None) == (other.time_zone is None):
            if len(units) == 1:
                return one
            return None if "ns" in units else pl.Datetime("us", one.time_zone)
    return None


def _cast(stream: Stream, key: Sequence[str], types: Sequence[pl.DataType]) -> Stream:
    casts = [
        pl.selectors.by_name(name).as_expr().cast(dtype)
        for name, dtype in zip(key, types, strict=True)
        if stream.schema[name] != dtype
    ]
    return stream.with_columns(*casts) if casts else stream


def _sources(
    left: pl.Schema, right: pl.Schema, merged: dict[str, str], how: str, suffix: str
) -> dict[str, tuple[str | None, str | None]]:
    """A merged key stands among the left columns, or in a right join among the right."""
    left_key_of = {theirs: ours for ours, theirs in merged.items()}
    sources: dict[str, tuple[str | None, str | None]] = {
        name: (name, merged.get(name)) for name in left if how != "right" or name not in merged
    }
    left_names = set(sources)
    for name in right:
        if name in left_key_of and how != "right":
            continue
        shown = f"{name}{suffix}" if name in left_names else name
        if shown in sources:
            raise JobBuildError(
                f"The join would have two columns named {shown!r}. Give another suffix=, or rename "
                "or drop one of them first."
            )
        sources[shown] = (left_key_of.get(name), name)
    return sources
