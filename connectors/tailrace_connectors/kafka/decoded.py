"""What a format makes of a batch of message values."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray


@dataclass(frozen=True)
class Decoded:
    rows: pl.DataFrame
    owners: NDArray[np.int64]
    """For each row, the index of its message. They never fall."""
    faults: Mapping[int, str]
    """By index, why messages cannot be read. Their rows, if any, mean nothing."""
    changes: NDArray[np.int8] | None = None

    def among(self, indices: NDArray[np.int64]) -> Decoded:
        """Renumber the messages, given the index that each has in a larger batch."""
        faults = {int(indices[index]): reason for index, reason in self.faults.items()}
        return Decoded(self.rows, indices[self.owners], faults, self.changes)

    def with_faults(self, faults: Mapping[int, str]) -> Decoded:
        return Decoded(self.rows, self.owners, {**self.faults, **faults}, self.changes)

    def sound(self) -> Decoded:
        """Without the rows of messages that have a fault."""
        if not self.faults:
            return self
        kept = np.flatnonzero(~np.isin(self.owners, list(self.faults)))
        changes = None if self.changes is None else self.changes[kept]
        return Decoded(self.rows[kept], self.owners[kept], self.faults, changes)


def value_bounds(values: pa.LargeBinaryArray) -> NDArray[np.int64]:
    """Where each value starts in the array's data, and where the last one ends."""
    return np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, 8 * values.offset)


def as_text(values: pa.LargeBinaryArray, subject: str) -> tuple[pl.Series, dict[int, str]]:
    """Those that are not UTF-8 become null, with a fault."""
    try:
        return pl.Series(values.cast(pa.large_string())), {}
    except pa.ArrowInvalid:
        texts, faults = values.to_pylist(), {}
    for index, value in enumerate(texts):
        try:
            texts[index] = None if value is None else value.decode()
        except UnicodeDecodeError:
            texts[index], faults[index] = None, f"{subject} is not UTF-8 text. Read it as bytes."
    return pl.Series(texts, dtype=pl.String), faults
