"""Turn a user's time column into epoch microseconds, and back."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailrace_core.errors import DataError
from tailrace_operators.batch import Batch
from tailrace_operators.expressions import evaluate, json_lines
from tailrace_operators.operator import MAX_TIME, Aside, Context
from tailrace_operators.source import REJECTS_SCHEMA, Chunk, Origin

# The years 1 to 9999. The margin to the ends of Int64 lets operators add durations freely.
EARLIEST_MS = -62_135_596_800_000
LATEST_MS = 253_402_300_799_999
_ISO_FORMATS = [
    f"%Y-%m-%d{separator}{clock}{zone}"
    for clock in ("%H:%M:%S%.f", "%H:%M")
    for zone in ("", "%#z")
    for separator in "T "
] + ["%Y-%m-%d"]
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LATE_NOTICE_INTERVAL_S = 10


def shown_time_type(dtype: pl.DataType) -> pl.DataType | None:
    """The type of window bounds for event times of `dtype`; None if it cannot hold a time."""
    if dtype.is_integer():
        return pl.Int64()
    if isinstance(dtype, pl.Datetime):
        return dtype
    return pl.Datetime("us") if dtype in (pl.Date, pl.String) else None


def show_times(times: NDArray[np.int64], shown: pl.DataType, name: str) -> pl.Series:
    if not isinstance(shown, pl.Datetime):
        return pl.Series(name, times // 1000)
    return pl.Series(name, times).cast(pl.Datetime("us", shown.time_zone)).cast(shown)


def epoch_ms(moment: int | float | datetime) -> int:
    """A datetime with no zone is UTC, as it is in a time column."""
    if not isinstance(moment, datetime):
        return int(moment)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(milliseconds=1)


def _parse_iso(text: pl.Series) -> pl.Series:
    """Each value is read by itself, so that the result never depends on its batch."""
    times = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    # %Y alone would also take the 03 of 03-04-24 for a year.
    unread = text.str.contains(r"^\d{4}-").arg_true()
    for iso_format in _ISO_FORMATS:
        if unread.is_empty():
            break
        parsed = text[unread].str.to_datetime(iso_format, time_unit="us", strict=False, cache=False)
        times.scatter(unread, parsed.to_physical())
        unread = unread.filter(parsed.is_null())
    return times


def read_times(values: pl.Series) -> pl.Series:
    """As epoch microseconds; null where a value is not a time."""
    # Series methods would read some names as patterns.
    values = values.alias("time")
    if values.dtype == pl.String:
        return _parse_iso(values)
    if values.dtype == pl.Datetime and values.dtype != pl.Datetime("ms"):
        milliseconds, times = values.dt.epoch("ms"), values.dt.epoch("us")
    else:
        milliseconds = (
            values.cast(pl.Int64, strict=False)
            if values.dtype.is_integer()
            else values.dt.epoch("ms")
        )
        times = milliseconds * 1000
    unbounded = (milliseconds < EARLIEST_MS) | (milliseconds > LATEST_MS)
    return times.set(unbounded, None) if unbounded.any() else times


@dataclass(frozen=True)
class EventTime:
    expression: pl.Expr
    max_delay_ms: int | None
    """None: no watermark until the input ends."""
    idle_timeout_ms: int
    max_ahead_ms: int | None

    def stamp(self, chunk: Chunk, now_ms: int, rejecting: bool) -> tuple[Chunk, NDArray[np.int64]]:
        """The chunk's times. Rows with none move to its rejects, or else are an error."""
        values = evaluate(chunk.rows, [self.expression]).to_series()
        times = read_times(values)
        limit = MAX_TIME if self.max_ahead_ms is None else (now_ms + self.max_ahead_ms) * 1000
        too_far_ahead = times > limit
        if not (times.has_nulls() or too_far_ahead.any()):
            return chunk, times.to_numpy()

        unusable = too_far_ahead.fill_null(True)
        rows: list[int] = unusable.arg_true().to_list()[: None if rejecting else 1]
        rejects = [
            (origin.source, origin.line, origin.raw, _reason(values, row, times[row] is not None))
            for row, origin in zip(rows, _origins(chunk, rows), strict=True)
        ]
        if not rejecting:
            source, line, raw, reason = rejects[0]
            place = source if line is None else f"{source}, line {line}"
            raise DataError(
                f"{place}: {reason}. The row is: {raw[:500]}\n"
                "Correct it, or give the source rejects=<sink> to set such rows aside."
            )
        found = pl.DataFrame(rejects, schema=REJECTS_SCHEMA, orient="row")
        chunk = replace(
            chunk,
            rows=chunk.rows.filter(~unusable),
            rejects=found if chunk.rejects is None else pl.concat([chunk.rejects, found]),
        )
        return chunk, times.filter(~unusable).to_numpy()


def _origins(chunk: Chunk, rows: list[int]) -> Sequence[Origin]:
    if chunk.origins is not None:
        return chunk.origins(rows)
    return [
        Origin("the source", None, raw) for raw in json_lines(chunk.rows[rows]).split("\n")[:-1]
    ]


def _reason(values: pl.Series, row: int, too_far_ahead: bool) -> str:
    value = values.slice(row, 1)
    if value.has_nulls():
        return f"the event time in column {values.name!r} is null"
    text = (value if value.dtype == pl.String or too_far_ahead else value.to_physical())[0]
    if too_far_ahead:
        problem = "is further ahead of the clock than max_ahead allows"
    elif value.dtype == pl.String:
        problem = "is not ISO 8601, such as 2024-03-04T10:15:00"
    else:
        problem = "is outside the years 1 to 9999 (integers must be epoch milliseconds)"
    return f"the event time '{text}' in column {values.name!r} {problem}"


def set_aside_late(context: Context, batch: Batch, rows: int | None = None) -> Aside:
    """Count rows whose result has already left. `rows`: how many a combined batch stands for."""
    counters = context.counters
    counters.late_rows += len(batch) if rows is None else rows
    now = time.monotonic()
    if len(batch) and now >= context.next_late_notice:
        context.next_late_notice = now + _LATE_NOTICE_INTERVAL_S
        context.run.notify(
            f"{context.step_name} has set aside {counters.late_rows:,} late rows so far in subtask "
            f"{context.run.subtask}. Raise the source's max_delay, or take them from .late_rows()."
        )
    return Aside(batch)
