"""The built-in aggregates: which cells each needs, and how its result follows from them.

Invariant: as in SQL, nulls are skipped, and with no value left a count is 0 and all else is null.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import polars as pl

from tailrace_core.errors import DataError
from tailrace_operators.aggregates import encoding, exact
from tailrace_operators.aggregates.cells import (
    BestCode,
    BestInTime,
    BestValue,
    Cell,
    Count,
    FloatSum,
    IntegerSum,
    Moments,
    Tally,
    Values,
)
from tailrace_operators.aggregates.custom import Custom
from tailrace_operators.aggregates.encoding import from_physical, null_unless
from tailrace_operators.aggregates.partials import Partials, Store
from tailrace_operators.aggregates.spec import Call
from tailrace_operators.batch import Batch
from tailrace_state.jit import Array
from tailrace_state.table import BYTES

Result = Callable[[Partials], pl.Series]
_WORD = pl.lit(1 << 64, pl.Int128)
_WHOLE = pl.col("high").cast(pl.Int128) * _WORD + pl.col("low")


class Chosen(Cell):
    """The best member of a set that the running aggregate keeps beside its groups."""

    parts: ClassVar = {"ranked": BYTES}

    def merge(self, store: Store, rows: Array, partials: Partials) -> None:
        raise AssertionError("only windows merge groups, and windows never retract")


@dataclass
class Cells:
    """Collects cells, so that aggregates of the same input share them."""

    retracts: bool
    by_name: dict[str, Cell] = field(default_factory=dict)
    fed: dict[str, tuple[Cell, Call]] = field(default_factory=dict)
    """The cells that an operator fills from the input's own values."""

    def add[C: Cell](self, cell: C) -> C:
        self.by_name.setdefault(cell.name, cell)
        return cell

    def feed[C: Cell](self, cell: C, call: Call) -> C:
        self.fed.setdefault(cell.name, (cell, call))
        return self.add(cell)

    def count(self, call: Call | None = None) -> Callable[[Partials], Array]:
        """Of the call's values that are not null, or of all rows."""
        rows = self.add(Count("rows", _every_row))
        if call is None or call.input is None:
            return lambda partials: rows.of(partials)[0]
        # Nulls are rare, so counting them instead spares most rows a write to the table.
        nulls = self.add(Count(f"{call.input}.nulls", _values(call, pl.Series.is_null)))
        return lambda partials: rows.of(partials)[0] - nulls.of(partials)[0]


def _every_row(batch: Batch) -> pl.Series:
    return pl.Series(np.ones(len(batch), np.bool_))


def _values(call: Call, change: Callable[[pl.Series], pl.Series] | None = None) -> Values:
    name = str(call.input)
    if change is None:
        return lambda batch: batch.frame.get_column(name)
    return lambda batch: change(batch.frame.get_column(name))


class ResultOverflowError(DataError):
    """A result does not fit its type. The stored partials are still exact."""


def _overflow(call: Call, cure: str = "Scale the values down first.") -> DataError:
    return ResultOverflowError(
        f"The {call.function} in column {call.name!r} overflows {call.result_type}. {cure}"
    )


def _count(call: Call, cells: Cells) -> Result:
    count = cells.count(call)
    return lambda partials: pl.Series(np.maximum(count(partials), 0))


def _count_distinct(call: Call, cells: Cells) -> Result:
    cell = cells.feed(Tally(f"{call.input}.distinct"), call)
    return lambda partials: pl.Series(cell.of(partials)[0])


def _words(call: Call, cells: Cells) -> Callable[[Partials], pl.DataFrame]:
    """The exact sum of integers, as `low + high * 2**64`."""
    if not encoding.is_wide(call.input_type):
        narrow = cells.add(IntegerSum(f"{call.input}.sum", _values(call, pl.Series.to_physical)))
        return lambda partials: pl.DataFrame(narrow.of(partials), ["low", "high"], orient="col")
    upper, lower = (
        cells.add(IntegerSum(f"{call.input}.{name}", _values(call, word)))
        for name, word in [("high", encoding.high_word), ("low", encoding.low_word)]
    )
    high = pl.col("a").cast(pl.Int128) + pl.col("b") + pl.col("c").cast(pl.Int128) * _WORD

    def words(partials: Partials) -> pl.DataFrame:
        columns = [*lower.of(partials), *upper.of(partials)]
        return pl.DataFrame(columns, ["low", "a", "b", "c"], orient="col").select("low", high=high)

    return words


def _integer_sum(call: Call, cells: Cells) -> Result:
    words, count, dtype = _words(call, cells), cells.count(call), call.result_type
    wide, unsigned = encoding.is_wide(dtype), dtype == pl.UInt64

    def result(partials: Partials) -> pl.Series:
        sums, valid = words(partials), count(partials) > 0
        if wide:
            totals = sums.select(_WHOLE).to_series()
            # With a negative low word, the high one is one more than the sum's own.
            fits = (sums["high"] - (sums["low"] < 0)).is_between(-(2**63), 2**63 - 1)
            if dtype.is_decimal():
                fits &= totals.is_between(1 - 10**38, 10**38 - 1)
            overflows = ~fits.to_numpy()
        else:
            low, high = sums["low"].to_numpy(), sums["high"].to_numpy()
            if unsigned:
                low, high = low.view(np.uint64), high - (low < 0)
                # Below zero only while a retraction is ahead of its insertion.
                valid &= high >= 0
            totals, overflows = pl.Series(low), high != 0
        if (overflows & valid).any():
            wider = "pl.Float64" if wide else "pl.Decimal(38, 0) or pl.Float64"
            raise _overflow(call, f"Cast the values to {wider} first.")
        return from_physical(null_unless(totals, valid), dtype)

    return result


def _integer_mean(call: Call, cells: Cells) -> Result:
    words, count, dtype = _words(call, cells), cells.count(call), call.input_type
    if dtype.is_temporal():
        scale = 86_400_000_000 if dtype == pl.Date else 1
        mean = (_WHOLE * scale // pl.col("n")).cast(pl.Int64)
    else:
        scale = 10**dtype.scale if isinstance(dtype, pl.Decimal) else 1
        mean = (pl.col("high").cast(pl.Float64) * 2.0**64 + pl.col("low")) / pl.col("n")
        mean /= float(scale)

    def result(partials: Partials) -> pl.Series:
        counts = null_unless(pl.Series("n", count(partials)), count(partials) > 0)
        return words(partials).hstack([counts]).select(mean).to_series().cast(call.result_type)

    return result


def _unbounded(call: Call, cells: Cells) -> Callable[[Partials], Array]:
    """The sum of the NaNs and infinities that have not been taken back."""

    def counter(value: float) -> Count:
        def matching(values: pl.Series) -> pl.Series:
            return values.eq_missing(value)

        return cells.add(Count(f"{call.input}.{value}", _values(call, matching)))

    values = (np.nan, np.inf, -np.inf) if call.input_type.is_float() else ()
    counters, count = [(value, counter(value)) for value in values], cells.count(call)

    def total(partials: Partials) -> Array:
        sums = np.zeros(len(count(partials)))
        with np.errstate(invalid="ignore"):
            for value, cell in counters:
                sums[cell.of(partials)[0] > 0] += value
        return sums

    return total


def _float_sum(call: Call, cells: Cells) -> Result:
    """Also the mean."""
    count = cells.count(call)
    if cells.retracts:
        digits = cells.add(exact.ExactSum(f"{call.input}.sum", _values(call), squared=False))
        unbounded = _unbounded(call, cells)

        def parts(partials: Partials, divisors: Array) -> tuple[Array, Array]:
            return exact.quotients(digits.of(partials)[0], divisors), unbounded(partials)
    else:
        cell = cells.add(FloatSum(f"{call.input}.sum", _values(call)))

        def parts(partials: Partials, divisors: Array) -> tuple[Array, Array]:
            high, error = cell.of(partials)
            rounding = np.isfinite(error)
            finite = (high + np.where(rounding, error, 0.0)) / divisors
            return finite, np.where(rounding, 0.0, error)

    def result(partials: Partials) -> pl.Series:
        counts = count(partials)
        divisors = np.maximum(counts, 1) if call.function == "mean" else np.ones_like(counts)
        finite, rest = parts(partials, divisors)
        if (~np.isfinite(finite) & (counts > 0)).any():
            raise _overflow(call)
        return null_unless(pl.Series(np.where(rest == 0, finite, rest)), counts > 0)

    return result


def _std(call: Call, cells: Cells) -> Result:
    values = _values(call)
    if cells.retracts:
        count, unbounded = cells.count(call), _unbounded(call, cells)
        name = "sum" if call.input_type.is_float() else "floats"
        sums = cells.add(exact.ExactSum(f"{call.input}.{name}", values, squared=False))
        squares = cells.add(exact.ExactSum(f"{call.input}.squares", values, squared=True))

        def parts(partials: Partials) -> tuple[Array, Array]:
            counts = count(partials)
            finite = exact.deviations(counts, sums.of(partials)[0], squares.of(partials)[0])
            return counts, np.where(unbounded(partials) == 0, finite, np.nan)
    else:
        moments = cells.add(Moments(f"{call.input}.moments", values))

        def parts(partials: Partials) -> tuple[Array, Array]:
            counts, _, squares = moments.of(partials)
            return counts, np.sqrt(squares / np.maximum(counts - 1, 1))

    def result(partials: Partials) -> pl.Series:
        counts, deviations = parts(partials)
        if np.isinf(deviations).any():
            raise _overflow(call)
        return null_unless(pl.Series(deviations), counts > 1)

    return result


def _extreme(call: Call, cells: Cells) -> Result:
    name, dtype = f"{call.input}.{call.function}", call.input_type
    greatest = call.function == "max"
    cell: Cell
    if cells.retracts:
        cell = cells.feed(Chosen(name), call)
    elif not encoding.has_code(dtype):
        cell = cells.add(BestValue(name, _values(call), greatest))
    else:
        best, count = cells.add(BestCode(name, _values(call), greatest)), cells.count(call)
        return lambda partials: encoding.from_codes(
            best.oriented(best.of(partials)[0]), count(partials) > 0, dtype
        )
    return lambda partials: encoding.from_ranked(cell.of(partials)[0], dtype)


def _first_or_last(call: Call, cells: Cells) -> Result:
    name = f"{call.input}.{call.function}"
    cell: Cell
    if cells.retracts:
        cell = cells.feed(Chosen(name), call)
    else:
        cell = cells.add(BestInTime(name, _values(call), call.function == "last"))
    return lambda partials: encoding.from_ranked(cell.of(partials)[0], call.input_type)


def build(call: Call, position: int, cells: Cells) -> Result:
    """Add the cells that `call` needs."""
    if not isinstance(call.function, str):
        return cells.feed(Custom(f"custom{position}", call.function, call), call).result
    floats = call.input_type.is_float()
    builders: dict[str, Callable[[Call, Cells], Result]] = {
        "count": _count,
        "count_distinct": _count_distinct,
        "sum": _float_sum if floats else _integer_sum,
        "mean": _float_sum if floats else _integer_mean,
        "std": _std,
        "min": _extreme,
        "max": _extreme,
        "first": _first_or_last,
        "last": _first_or_last,
    }
    return builders[call.function](call, cells)
