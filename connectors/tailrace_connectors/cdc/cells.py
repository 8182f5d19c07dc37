"""Hold a batch of values where they lie in a database's messages, and read parts of them.

Invariant: a column made from cells shares their buffer, so it is used up before that is refilled.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa
from polars.exceptions import ComputeError, InvalidOperationError, OutOfBoundsError

from tailrace_core.errors import DataError
from tailrace_state.jit import Array, kernel

NULL = -1
DAY_US = 86_400_000_000
_ZERO, _DOT = b"0."


@contextmanager
def refusing_malformed_values() -> Iterator[None]:
    """For conversions that fail only on what no sound server sends."""
    try:
        yield
    except (ComputeError, InvalidOperationError, OutOfBoundsError) as error:
        raise DataError(
            "The server sent a malformed value. Run the job again; if this repeats, check the "
            "server's data and any proxy before it."
        ) from error


@dataclass
class Cells:
    """Where each value lies in `data`, by column and then row. A negative size is no value."""

    data: Array
    starts: Array
    sizes: Array

    @staticmethod
    def nulls(data: Array, columns: int, rows: int) -> Cells:
        shape = (columns, rows)
        return Cells(data, np.empty(shape, np.int32), np.full(shape, NULL, np.int32))

    def take(self, rows: Array) -> Cells:
        return Cells(self.data, self.starts.take(rows, axis=1), self.sizes.take(rows, axis=1))

    def text(self, column: int) -> pl.Series:
        with refusing_malformed_values():
            return self.binary(column).cast(str)

    def binary(self, column: int) -> pl.Series:
        sizes = self.sizes[column]
        views = np.zeros((len(sizes), 4), np.int32)
        validity = None
        if _fill_views(self.data, self.starts[column], sizes, views, views.view(np.uint8)):
            validity = pa.py_buffer(np.packbits(sizes >= 0, bitorder="little"))
        buffers = [validity, pa.py_buffer(views), pa.py_buffer(self.data)]
        return pl.Series(pa.Array.from_buffers(pa.binary_view(), len(sizes), buffers))

    def put(self, column: int, rows: Array, texts: list[str | None]) -> None:
        """Set values that did not come in a message."""
        encoded = [(text or "").encode() for text in texts]
        sizes = np.array([len(each) for each in encoded], np.int64)
        self.starts[column, rows] = len(self.data) + np.cumsum(sizes) - sizes
        self.sizes[column, rows] = np.where([text is None for text in texts], NULL, sizes)
        self.data = np.concatenate([self.data, np.frombuffer(b"".join(encoded), np.uint8)])


@kernel
def _fill_views(data: Array, starts: Array, sizes: Array, views: Array, view_bytes: Array) -> bool:
    """Arrow's view is a size, then up to 12 bytes, or else 4 bytes, a buffer and an offset."""
    has_nulls = False
    for i in range(len(sizes)):
        size, start = sizes[i], starts[i]
        if size < 0:
            has_nulls = True
            continue
        views[i, 0] = size
        if size > 12:
            views[i, 3], size = start, 4
        for j in range(size):
            view_bytes[i, 4 + j] = data[start + j]
    return has_nulls


@kernel
def parse_number(data: Array, at: int, end: int) -> tuple[int, int]:
    value = 0
    while at < end and _ZERO <= data[at] < _ZERO + 10:
        value = value * 10 + data[at] - _ZERO
        at += 1
    return value, at


@kernel
def parse_clock(data: Array, at: int, end: int) -> int:
    """Any offset that follows is +00: every session is on UTC."""
    hours, at = parse_number(data, at, end)
    minutes, at = parse_number(data, at + 1, end)
    seconds, at = parse_number(data, at + 1, end)
    fraction = 0
    if at < end and data[at] == _DOT:
        fraction, after = parse_number(data, at + 1, end)
        for _ in range(7 - (after - at)):
            fraction *= 10
    return ((hours * 60 + minutes) * 60 + seconds) * 1_000_000 + fraction


@kernel
def days_since_1970(year: int, month: int, day: int) -> int:
    """Since 1970, counting years from March so that a leap day comes last."""
    year -= month <= 2
    leap_days = year // 4 - year // 100 + year // 400
    return year * 365 + leap_days + (153 * ((month + 9) % 12) + 2) // 5 + day - 719_469
