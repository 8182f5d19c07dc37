"""Python values as a column of a declared type.

Invariant: a value is kept or refused, whatever else is in its batch. Polars alone would go by the
first value, and would round, truncate or drop whatever did not fit inside a list or a struct.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from tailrace_core.errors import DataError
from tailrace_operators.expressions import polars_reason

_EPOCH = datetime(1970, 1, 1)


def to_series(name: str, values: Sequence[Any], dtype: pl.DataType, giver: str) -> pl.Series:
    """`giver` begins the message of the DataError, as in "The function"."""
    try:
        return _series(values, dtype).alias(name)
    except (TypeError, ValueError, ArithmeticError, pl.exceptions.PolarsError) as error:
        raise DataError(
            f"{giver} gave column {name!r} a value that is not {dtype}: "
            f"{polars_reason(error).splitlines()[0]}. Change the value or the schema."
        ) from None


def named_fields(value: Any) -> dict[str, Any] | None:
    """Those of a mapping, a row, a named tuple or a dataclass."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _series(values: Sequence[Any], dtype: Any) -> pl.Series:
    if isinstance(dtype, pl.Struct):
        return _structs(values, dtype)
    if isinstance(dtype, pl.List | pl.Array):
        return _lists(values, dtype.inner).cast(dtype)
    if convert := _CONVERTERS.get(dtype.base_type()):
        values = [None if value is None else convert(value, dtype) for value in values]
    return pl.Series("", values, dtype, strict=True).cast(dtype)


def _structs(values: Sequence[Any], dtype: pl.Struct) -> pl.Series:
    types = dtype.to_schema()
    rows = []
    for value in (value for value in values if value is not None):
        fields = named_fields(value)
        if isinstance(value, tuple) and fields is None:
            fields = dict(zip(types, value, strict=True))
        if fields is None or not fields.keys() <= types.keys():
            raise _refusal(value)
        rows.append(fields)
    columns = {name: _series([row.get(name) for row in rows], types[name]) for name in types}
    present = pl.Series([value is not None for value in values], dtype=pl.Boolean)
    places = (present.cum_sum() - 1).set(~present, None)
    return pl.DataFrame(columns).to_struct().gather(places)


def _lists(values: Sequence[Any], inner: Any) -> pl.Series:
    lists = [value for value in values if value is not None]
    for kind, value in {type(value): value for value in lists}.items():
        if issubclass(kind, str | bytes | Mapping) or not issubclass(kind, Collection):
            raise _refusal(value)
    items = _series(list(chain.from_iterable(lists)), inner)
    lengths = pl.Series([None if value is None else len(value) for value in values], dtype=pl.Int64)
    owners = np.repeat(np.arange(len(values)), lengths.fill_null(0).to_numpy())
    filled = pl.DataFrame({"owner": owners, "items": items}).group_by("owner", maintain_order=True)
    # Place 0 holds the empty list, and the others follow in their order.
    choices = items.clear().implode().append(filled.agg("items")["items"])
    return choices.gather((lengths > 0).cum_sum() * (lengths > 0))


def _refusal(value: Any, cure: str = "") -> ValueError:
    return ValueError(f"found {value!r:.200}{cure}")


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _datetime(value: Any, dtype: pl.Datetime) -> datetime:
    if isinstance(value, datetime):
        moment = value
    elif isinstance(value, str | date):
        moment = datetime.fromisoformat(str(value))
    elif _is_integer(value):
        moment = _EPOCH + timedelta(milliseconds=int(value))
    else:
        raise _refusal(value)
    if moment.microsecond % 1000 and dtype.time_unit == "ms":
        raise _refusal(value, ", which has microseconds")
    return moment


def _duration(value: Any, dtype: pl.Duration) -> timedelta:
    span = timedelta(milliseconds=int(value)) if _is_integer(value) else value
    if not isinstance(span, timedelta):
        raise _refusal(value)
    if span.microseconds % 1000 and dtype.time_unit == "ms":
        raise _refusal(value, ", which has microseconds")
    return span


def _date(value: Any, dtype: pl.Date) -> date:
    if isinstance(value, datetime) or not isinstance(value, date | str):
        raise _refusal(value)
    return date.fromisoformat(value) if isinstance(value, str) else value


def _time(value: Any, dtype: pl.Time) -> time:
    clock = time.fromisoformat(value) if isinstance(value, str) else value
    if not isinstance(clock, time) or clock.tzinfo:
        raise _refusal(value)
    return clock


def _decimal(value: Any, dtype: pl.Decimal) -> Decimal:
    try:
        number = value if isinstance(value, Decimal) else Decimal(str(value))
        denominator = number.as_integer_ratio()[1]
    except ValueError, ArithmeticError:
        raise _refusal(value) from None
    if 10**dtype.scale % denominator:
        raise _refusal(value, f", which needs round(value, {dtype.scale})")
    if number.copy_abs() >= 10 ** (dtype.precision - dtype.scale):
        raise _refusal(value)
    return number


def _nothing(value: Any, dtype: pl.Null) -> None:
    raise _refusal(value)


_CONVERTERS: dict[type, Callable[[Any, Any], Any]] = {
    pl.Datetime: _datetime,
    pl.Duration: _duration,
    pl.Date: _date,
    pl.Time: _time,
    pl.Decimal: _decimal,
    pl.Null: _nothing,
}
