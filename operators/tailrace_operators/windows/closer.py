"""What every kind of window shares: rows gather in panes until the watermark closes them.

Invariant: a window is given once, whole, and a key's windows are given in order.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from tailrace_operators.aggregates.aggregation import Aggregation
from tailrace_operators.aggregates.cells import keep_greatest
from tailrace_operators.aggregates.encoding import coded_integers, integer_codes
from tailrace_operators.aggregates.partials import Partials, Store
from tailrace_operators.operator import OUTPUT_ROWS
from tailrace_operators.windows.spec import Panes
from tailrace_state.blobs import Blobs
from tailrace_state.jit import Array
from tailrace_state.keyed_state import KeyedState
from tailrace_state.keys import Keys
from tailrace_state.table import Table

_EARLIEST, _LATEST = "earliest", "latest"


@dataclass(frozen=True)
class Closed:
    """Finished windows, each of one key."""

    keys: Keys
    starts: Array
    ends: Array
    partials: Partials

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: Array) -> Closed:
        return Closed(
            self.keys.take(rows), self.starts[rows], self.ends[rows], self.partials.take(rows)
        )


class Closer[P: Panes](ABC):
    def __init__(
        self,
        panes: P,
        aggregation: Aggregation,
        state: KeyedState,
        key_schema: pl.Schema,
        spans: bool,
    ) -> None:
        """With `spans`, partials also tell the times of their earliest and latest rows."""
        self.panes = panes
        self.aggregation = aggregation
        self._span_columns = (_EARLIEST, _LATEST) if spans else ()
        self.layout = aggregation.layout | dict.fromkeys(self._span_columns, np.uint64)
        self.table = state.table("panes", self.layout, key_schema=key_schema, timed=True)
        """Each pane of each key, at the pane's last instant."""
        self.distinct_counts = {
            column: call
            for cell, call in aggregation.fed
            if call.function == "count_distinct"
            for column in cell.columns
        }
        self._timed_tables = [self.table]
        self._open(state)

    @abstractmethod
    def _open(self, state: KeyedState) -> None:
        """Declare the tables that this kind of window needs beside its panes."""

    @abstractmethod
    def late(self, keys: Keys, times: Array, watermark: int) -> Array:
        """Which rows, all at or before the watermark, belong to a result that has left."""

    @abstractmethod
    def count_distinct(self, column: str, keys: Keys, times: Array, values: Blobs) -> None:
        """Take in the values of one of `distinct_counts`."""

    @abstractmethod
    def close(self, watermark: int) -> Iterator[Closed | None]:
        """Remove the windows that are over. State may be evicted at each piece, or None."""

    def next_time(self) -> int | None:
        """No watermark before this closes anything."""
        times = (table.next_time() for table in self._timed_tables)
        return min((time for time in times if time is not None), default=None)

    def absorb(self, keys: Keys, times: Array, lifted: Partials) -> Array:
        """Merge lifted rows into their panes, and give the panes' rows."""
        rows, _ = self.table.upsert(keys.at(self.panes.last_instants(times)))
        self.aggregation.absorb(self.table, rows, lifted)
        if self._span_columns:
            codes = integer_codes(times)
            self._widen(self.table, rows, Partials({_EARLIEST: ~codes, _LATEST: codes}))
        return rows

    def merge(self, store: Store, rows: Array, partials: Partials) -> None:
        self.aggregation.merge(store, rows, partials)
        self._widen(store, rows, partials)

    def remove(self, table: Table, rows: Array) -> Partials:
        partials = Partials.read(self.layout, table, rows)
        table.delete(rows)
        return partials

    def closed_panes(self, watermark: int) -> Iterator[tuple[Keys, Array, Partials]]:
        """Remove the panes that are over: their keys, last instants and partials."""
        while len(rows := self.table.due(watermark, OUTPUT_ROWS)):
            keys, times = self.table.keys(rows), self.table.times(rows)
            yield keys, times, self.remove(self.table, rows)

    def _widen(self, store: Store, rows: Array, partials: Partials) -> None:
        for name in self._span_columns:
            keep_greatest(rows, store.column(name), partials[name])


def spans_of(store: Store, rows: Array | slice = np.s_[:]) -> tuple[Array, Array]:
    """The times of the earliest and latest rows. With no rows: the last and first of all times."""
    earliest, latest = (store.column(name)[rows] for name in (_EARLIEST, _LATEST))
    return coded_integers(~earliest), coded_integers(latest)


def expire(table: Table, watermark: int) -> Iterator[None]:
    while len(rows := table.due(watermark, OUTPUT_ROWS)):
        table.delete(rows)
        yield None
