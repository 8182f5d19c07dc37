"""Partial aggregates, column by column, outside a table.

Invariant: zero, an empty string and None stand for no rows, as in a table's new row.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, Protocol

import numpy as np

from tailrace_state.blobs import Blobs
from tailrace_state.jit import Array
from tailrace_state.table import BYTES, OBJECT

Layout = Mapping[str, Any]
"""Each column's NumPy type, BYTES or OBJECT."""


class Store(Protocol):
    """What accumulators are merged into: a table, or `Partials`."""

    def column(self, name: str) -> Array: ...

    def objects(self, name: str) -> list[Any]: ...

    def get_bytes(self, name: str, rows: Array) -> Blobs: ...

    def set_bytes(self, name: str, rows: Array, blobs: Blobs) -> None: ...


class Partials(dict[str, Any]):
    """Columns of equal length: arrays, `Blobs`, or lists of a user's accumulators."""

    @staticmethod
    def empty(layout: Layout, length: int) -> Partials:
        partials = Partials()
        for name, kind in layout.items():
            if kind is BYTES:
                partials[name] = Blobs(np.empty(0, np.uint8), np.zeros(length + 1, np.int64))
            else:
                partials[name] = [None] * length if kind is OBJECT else np.zeros(length, kind)
        return partials

    @staticmethod
    def read(layout: Layout, store: Store, rows: Array) -> Partials:
        partials = Partials()
        for name, kind in layout.items():
            if kind is BYTES:
                partials[name] = store.get_bytes(name, rows)
            elif kind is OBJECT:
                partials[name] = _pick(store.objects(name), rows)
            else:
                partials[name] = store.column(name)[rows]
        return partials

    def take(self, rows: Array) -> Partials:
        """Shares a user's accumulators with this one; see `cloned`."""
        return Partials(
            (name, _pick(values, rows) if isinstance(values, list) else values.take(rows))
            for name, values in self.items()
        )

    def cloned(self) -> Partials:
        """For partials that are merged more than once. A user's `merge` may change them."""
        return Partials(
            (name, list(map(deepcopy, values)) if isinstance(values, list) else values)
            for name, values in self.items()
        )

    def column(self, name: str) -> Array:
        values: Array = self[name]
        return values

    def objects(self, name: str) -> list[Any]:
        values: list[Any] = self[name]
        return values

    def get_bytes(self, name: str, rows: Array) -> Blobs:
        values: Blobs = self[name]
        return values.take(rows)

    def set_bytes(self, name: str, rows: Array, blobs: Blobs) -> None:
        sources = np.arange(len(self[name]))
        sources[rows] = np.arange(len(sources), len(sources) + len(rows))
        self[name] = Blobs.concat([self[name], blobs]).take(sources)


def _pick(values: Sequence[Any], rows: Array) -> list[Any]:
    return [values[row] for row in rows.tolist()]


def sizes_of(blobs: Blobs) -> Array:
    return np.diff(blobs.offsets)


def distinct_rows(rows: Array) -> tuple[Array, Array]:
    """Number the different row numbers densely, and give each number's first position."""
    places = np.arange(len(rows))
    # Only the entries that are written are read, so the rest of a large table costs nothing.
    first_of = np.empty(int(rows.max(initial=0)) + 1, np.int64)
    first_of[rows] = len(rows)
    np.minimum.at(first_of, rows, places)
    earliest = first_of[rows]
    is_first = earliest == places
    return (np.cumsum(is_first) - 1)[earliest], np.flatnonzero(is_first)
