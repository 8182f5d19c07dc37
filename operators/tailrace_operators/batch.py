"""The unit of data that flows between operators.

Event times and change kinds travel beside the frame, not in it, so that no user expression
(`pl.all()`, a regex column) can see or drop them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray


class Change(IntEnum):
    """What a row of an updating stream does. Its sign is the row's weight."""

    INSERT = 1
    UPDATE_AFTER = 2
    DELETE = -1
    UPDATE_BEFORE = -2


CHANGE_LABELS = {
    Change.INSERT: "+I",
    Change.UPDATE_BEFORE: "-U",
    Change.UPDATE_AFTER: "+U",
    Change.DELETE: "-D",
}


@dataclass(frozen=True, slots=True)
class Batch:
    """Rows in arrival order. Never changed in place: several steps may hold the same one."""

    frame: pl.DataFrame
    times: NDArray[np.int64] | None = None
    """Epoch microseconds, if the stream has event time."""
    changes: NDArray[np.int8] | None = None
    """`Change` values, if the stream is updating."""

    def __len__(self) -> int:
        return self.frame.height

    def with_frame(self, frame: pl.DataFrame) -> Batch:
        """The same rows with other columns."""
        return Batch(frame, self.times, self.changes)

    def derive(self, frame: pl.DataFrame, origins: NDArray[Any] | slice) -> Batch:
        """`frame`, each row with the time and change of the row of ours that `origins` picks."""
        return Batch(
            frame,
            None if self.times is None else self.times[origins],
            None if self.changes is None else self.changes[origins],
        )

    def take(self, rows: NDArray[np.integer[Any]]) -> Batch:
        return self.derive(self.frame[rows], rows)

    def filter(self, keep: NDArray[np.bool_]) -> Batch:
        if keep.all():
            return self
        frame = self.frame.filter(pl.Series(keep))
        if self.times is None and self.changes is None:
            return Batch(frame)
        # NumPy gathers by index several times faster than by a mask it cannot predict.
        return self.derive(frame, np.flatnonzero(keep))

    def slice(self, start: int, length: int) -> Batch:
        return self.derive(self.frame.slice(start, length), np.s_[start : start + length])

    def pieces(self, max_rows: int) -> Iterator[Batch]:
        """Consecutive slices of about equal length, none longer than `max_rows`."""
        if len(self) <= max_rows:
            yield self
            return
        length = -(-len(self) // -(-len(self) // max_rows))
        for start in range(0, len(self), length):
            yield self.slice(start, length)

    def signs(self) -> NDArray[np.int8]:
        """+1 for each row that is added, -1 for each that is taken back."""
        return np.ones(len(self), np.int8) if self.changes is None else np.sign(self.changes)

    def kinds(self) -> NDArray[np.int8]:
        """Each row's `Change`. In a stream that only adds, all are INSERT."""
        return self.signs() if self.changes is None else self.changes

    @staticmethod
    def concat(batches: Sequence[Batch]) -> Batch:
        """Join batches of one stream."""
        if len(batches) == 1:
            return batches[0]
        times = [batch.times for batch in batches if batch.times is not None]
        changes = [batch.changes for batch in batches if batch.changes is not None]
        return Batch(
            pl.concat([batch.frame for batch in batches], rechunk=True),
            np.concatenate(times) if times else None,
            np.concatenate(changes) if changes else None,
        )
