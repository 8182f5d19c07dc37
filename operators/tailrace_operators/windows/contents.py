"""Keep byte strings for each key and pane until the pane's last window has closed.

What one batch brings to a pane is one table entry, so adding never rewrites what is there.

Invariant: a pane's chunks are numbered from 0 without holes, in order of arrival.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tailrace_operators.aggregates.aggregation import Aggregation
from tailrace_operators.aggregates.partials import sizes_of
from tailrace_operators.operator import OUTPUT_ROWS
from tailrace_operators.runs import runs, stable_order
from tailrace_operators.windows.closer import Closed, spans_of
from tailrace_operators.windows.spec import Panes
from tailrace_state.blobs import Blobs, offsets_of
from tailrace_state.jit import Array
from tailrace_state.keyed_state import KeyedState
from tailrace_state.keys import Keys, distinct
from tailrace_state.table import BYTES

_INDEX = np.dtype([("time", "<i8"), ("size", "<i4")])
_FEWEST_TO_PRUNE = 16


@dataclass(frozen=True)
class Held:
    """Items in order of their owners, which are positions among the panes or windows asked for."""

    owners: Array
    times: Array
    items: Blobs

    def take(self, rows: Array) -> Held:
        return Held(self.owners[rows], self.times[rows], self.items.take(rows))


Prune = Callable[[Held], Array]
"""Picks the items that a result could still depend on, keeping owners in order."""


class Contents:
    def __init__(self, state: KeyedState, name: str, panes: Panes, prune: Prune | None) -> None:
        self._panes = panes
        self._prune = prune
        counts = dict.fromkeys(("chunks", "items", "left_by_pruning"), np.int64)
        self._counts = state.table(f"{name}.panes", counts)
        self._chunks = state.table(f"{name}.chunks", {"items": BYTES, "index": BYTES})

    def add(self, keys: Keys, times: Array, items: Blobs) -> None:
        timed = keys.at(self._panes.numbers(times))
        ids, firsts = distinct(timed)
        panes = keys.take(firsts).extend(timed.times[firsts])
        rows, _ = self._counts.upsert(panes)
        self._append(panes, rows, Held(ids, times, items).take(stable_order(ids)))
        if self._prune is None:
            return
        # Waiting until a pane has doubled makes the cost constant for each item.
        held, left = (self._counts.column(name)[rows] for name in ("items", "left_by_pruning"))
        grown = np.flatnonzero(held > 2 * left + _FEWEST_TO_PRUNE)
        for piece in _pieces(held[grown]):
            self._prune_panes(panes.take(grown[piece]), rows[grown[piece]], self._prune)

    def take(self, windows: Closed) -> Held:
        """The items of these windows. Those that no later window holds are removed."""
        earliest, latest = spans_of(windows.partials)
        first = self._panes.numbers(earliest)
        owners, steps = runs(self._panes.numbers(latest) - first + 1)
        numbers = first[owners] + steps
        panes = windows.keys.take(owners).extend(numbers)
        rows = self._counts.find(panes)
        found = np.flatnonzero(rows >= 0)
        owners, numbers, panes, rows = owners[found], numbers[found], panes.take(found), rows[found]
        last_spent = self._panes.numbers(self._panes.next_starts(windows.starts, windows.ends) - 1)
        spent = numbers <= last_spent[owners]
        held = self._read(panes, rows, spent)
        self._counts.delete(rows[spent])
        return Held(owners[held.owners], held.times, held.items)

    def _prune_panes(self, panes: Keys, rows: Array, prune: Prune) -> None:
        held = self._read(panes, rows, np.ones(len(rows), np.bool_))
        self._counts.column("chunks")[rows] = self._counts.column("items")[rows] = 0
        self._append(panes, rows, held.take(prune(held)))
        self._counts.column("left_by_pruning")[rows] = self._counts.column("items")[rows]

    def _append(self, panes: Keys, rows: Array, held: Held) -> None:
        counts = np.bincount(held.owners, minlength=len(rows))
        bounds = offsets_of(counts)
        index = np.empty(len(held.times), _INDEX)
        index["time"], index["size"] = held.times, sizes_of(held.items)
        chunks, _ = self._chunks.upsert(panes.extend(self._counts.column("chunks")[rows]))
        self._chunks.set_bytes("items", chunks, Blobs(held.items.data, held.items.offsets[bounds]))
        self._chunks.set_bytes(
            "index", chunks, Blobs(index.view(np.uint8), bounds * index.itemsize)
        )
        self._counts.column("chunks")[rows] += 1
        self._counts.column("items")[rows] += counts

    def _read(self, panes: Keys, rows: Array, remove: Array) -> Held:
        owners, ordinals = runs(self._counts.column("chunks")[rows])
        chunks = self._chunks.find(panes.take(owners).extend(ordinals))
        items, indexes = (self._chunks.get_bytes(name, chunks) for name in ("items", "index"))
        self._chunks.delete(chunks[remove[owners]])
        index = indexes.data[indexes.offsets[0] : indexes.offsets[-1]].view(_INDEX)
        return Held(
            np.repeat(owners, sizes_of(indexes) // index.itemsize),
            index["time"].copy(),
            Blobs(items.data, items.offsets[0] + offsets_of(index["size"])),
        )


def in_pieces(windows: Closed, panes: Panes, aggregation: Aggregation) -> Iterator[Closed]:
    """Runs of windows whose contents are few enough to read at once, or else a single window."""
    earliest, latest = spans_of(windows.partials)
    lookups = panes.numbers(latest) - panes.numbers(earliest)
    return map(windows.take, _pieces(aggregation.row_counts(windows.partials) + lookups))


def _pieces(weights: Array) -> Iterator[Array]:
    pieces = (np.cumsum(weights) - weights) // OUTPUT_ROWS
    bounds = [*np.flatnonzero(np.diff(pieces, prepend=-1)).tolist(), len(weights)]
    return (np.arange(start, stop) for start, stop in pairwise(bounds))
