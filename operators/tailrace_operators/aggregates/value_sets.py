"""The values that a running aggregate must remember, beside its groups, to fill a cell.

Invariant: only a value whose count is above zero has any effect on a result, so it does not matter
whether a retraction comes before or after its insertion.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np
import polars as pl

from tailrace_operators.aggregates.aggregation import ROW_IDS, Aggregation, values_column
from tailrace_operators.aggregates.cells import Cell
from tailrace_operators.aggregates.custom import Custom
from tailrace_operators.aggregates.encoding import present, to_distinct, to_ranked
from tailrace_operators.aggregates.spec import Call
from tailrace_operators.multiset import Multiset
from tailrace_operators.ranking.ordered_multiset import OrderedMultiset
from tailrace_operators.runs import totals
from tailrace_state.blobs import Blobs, offsets_of
from tailrace_state.jit import Array, kernel
from tailrace_state.keyed_state import KeyedState
from tailrace_state.keys import Keys, distinct
from tailrace_state.row_codec import encode_rows
from tailrace_state.table import Table

_BITS = 63


class ValueSet(ABC):
    """Its generators yield wherever state may be evicted."""

    def __init__(self, cell: Cell, call: Call) -> None:
        (self._column,) = cell.columns
        self._call = call
        self.columns: dict[str, type] = {}
        """What it adds to each group. All are zero when it holds nothing for the group."""

    def update(
        self, groups: Table, keys: Keys, frame: pl.DataFrame, weights: Array
    ) -> Iterator[None]:
        """Take in lifted rows, and bring the cell up to date."""
        given = np.flatnonzero(present(self._values(frame)))
        if len(given) < len(keys):
            keys, frame, weights = keys.take(given), frame[given], weights[given]
        if len(given):
            yield from self._update(groups, keys, frame, weights.astype(np.int64))

    def _values(self, frame: pl.DataFrame) -> pl.Series:
        return frame[values_column(self._call)]

    @abstractmethod
    def _update(
        self, groups: Table, keys: Keys, frame: pl.DataFrame, weights: Array
    ) -> Iterator[None]: ...

    def clear(self, keys: Keys) -> Iterator[None]:
        """Forget these distinct keys."""
        return iter(())


class _Added(ValueSet):
    """A user's function over rows that are never taken back. It remembers for itself."""

    def __init__(self, cell: Custom, call: Call) -> None:
        super().__init__(cell, call)
        self._cell = cell

    def _update(
        self, groups: Table, keys: Keys, frame: pl.DataFrame, weights: Array
    ) -> Iterator[None]:
        self._cell.feed("add", groups, groups.upsert(keys)[0], self._values(frame))
        yield None


class _Seen(ValueSet):
    """Distinct counts of values that never leave. Those of one family share a set, a bit each."""

    def __init__(self, fed: Sequence[tuple[Cell, Call]], state: KeyedState) -> None:
        super().__init__(*fed[0])
        self._fed = fed
        self._seen = state.table(f"{fed[0][0].name}.seen", {"bits": np.int64})

    def _values(self, frame: pl.DataFrame) -> pl.Series:
        return frame.select(pl.coalesce(values_column(call) for _, call in self._fed)).to_series()

    def _update(
        self, groups: Table, keys: Keys, frame: pl.DataFrame, weights: Array
    ) -> Iterator[None]:
        bits = np.zeros(len(keys), np.int64)
        for bit, (_, call) in enumerate(self._fed):
            bits |= present(frame[values_column(call)]).astype(np.int64) << bit
        rows, _ = self._seen.add(keys.extend(to_distinct(self._values(frame))))
        new = np.flatnonzero(_set_bits(rows, self._seen.column("bits"), bits))
        self._seen.touch(rows[new])
        rows, _ = groups.upsert(keys.take(new))
        for bit, (cell, _) in enumerate(self._fed):
            (column,) = cell.columns
            np.add.at(groups.column(column), rows, bits[new] >> bit & 1)
        yield None


@kernel
def _set_bits(rows: Array, held: Array, bits: Array) -> Array:
    """Leaves in `bits` only those that were not set before."""
    for i in range(len(rows)):
        bits[i] &= ~held[rows[i]]
        held[rows[i]] |= bits[i]
    return bits


class _Counted(ValueSet):
    def __init__(self, cell: Cell, call: Call, state: KeyedState) -> None:
        super().__init__(cell, call)
        self._members = Multiset(state, f"{cell.name}.values")
        self._size = f"{cell.name}.size"
        self.columns = {self._size: np.int64}

    def clear(self, keys: Keys) -> Iterator[None]:
        return (None for _ in self._members.drain(keys))

    def _count(
        self, groups: Table, keys: Keys, members: Blobs, weights: Array, stamps: Array | int = 0
    ) -> tuple[Array, Array, Array, Array]:
        """Of each changed member: an input row, its group's row, and copies before and after."""
        updated = self._members.update(keys, members, weights, stamps)
        rows, _ = groups.upsert(keys.take(updated.rows))
        growth = (updated.after != 0).astype(np.int64) - (updated.before != 0)
        np.add.at(groups.column(self._size), rows, growth)
        return updated.rows, rows, np.maximum(updated.before, 0), np.maximum(updated.after, 0)


class _Distinct(_Counted):
    def _update(
        self, groups: Table, keys: Keys, frame: pl.DataFrame, weights: Array
    ) -> Iterator[None]:
        _, rows, before, after = self._count(
            groups, keys, to_distinct(self._values(frame)), weights
        )
        np.add.at(groups.column(self._column), rows, np.sign(after) - np.sign(before))
        yield None


class _Retracted(_Counted):
    """Stands before a user's function, so that it takes back only values that it was given."""

    def __init__(self, cell: Custom, call: Call, state: KeyedState) -> None:
        super().__init__(cell, call, state)
        self._cell = cell

    def _update(
        self, groups: Table, keys: Keys, frame: pl.DataFrame, weights: Array
    ) -> Iterator[None]:
        values = self._values(frame)
        changed, rows, before, after = self._count(
            groups, keys, encode_rows(values.to_frame()), weights
        )
        for method, copies in (("retract", before - after), ("add", after - before)):
            calls = np.repeat(np.arange(len(rows)), np.maximum(copies, 0))
            self._cell.feed(method, groups, rows[calls], values.gather(changed[calls]))
        yield None


class _Extreme(ValueSet):
    """min or max."""

    def __init__(self, cell: Cell, call: Call, state: KeyedState) -> None:
        super().__init__(cell, call)
        self._ranked = OrderedMultiset(state, f"{cell.name}.ranked", n=1)
        self._balance = f"{cell.name}.balance"
        self.columns = {self._balance: np.int64}

    def clear(self, keys: Keys) -> Iterator[None]:
        return self._ranked.clear(keys)

    def _update(
        self, groups: Table, keys: Keys, frame: pl.DataFrame, weights: Array
    ) -> Iterator[None]:
        values = self._values(frame)
        return self.rank(
            groups, keys, to_ranked(values, values, self._call.function == "max"), weights
        )

    def rank(self, groups: Table, keys: Keys, members: Blobs, weights: Array) -> Iterator[None]:
        """Only a member at or before a group's best can change it, so the rest cost no search."""
        yield from self._ranked.update(keys, members, weights)
        rows, _ = groups.upsert(keys)
        np.add.at(groups.column(self._balance), rows, weights)
        best = groups.get_bytes(self._column, rows)
        ahead = (members.to_series() <= best.to_series()).to_numpy() | (np.diff(best.offsets) == 0)
        keys = keys.take(np.flatnonzero(ahead))
        keys = keys.take(distinct(keys)[1])
        if not len(keys):
            return
        top, _ = yield from self._ranked.first(keys)
        sizes = totals(top.owners, np.diff(top.members.offsets), len(keys))
        best = Blobs(top.members.data, top.members.offsets[0] + offsets_of(sizes))
        groups.set_bytes(self._column, groups.upsert(keys)[0], best)


class _ByArrival(_Counted):
    """first or last. A row keeps one place for all its copies: its first, or its latest."""

    def __init__(self, cell: Cell, call: Call, state: KeyedState) -> None:
        super().__init__(cell, call, state)
        self._places = _Extreme(cell, call, state)
        self._latest = call.function == "last"
        self._arrivals = f"{cell.name}.arrivals"
        self.columns |= self._places.columns | {self._arrivals: np.int64}

    def clear(self, keys: Keys) -> Iterator[None]:
        yield from super().clear(keys)
        yield from self._places.clear(keys)

    def _update(
        self, groups: Table, keys: Keys, frame: pl.DataFrame, weights: Array
    ) -> Iterator[None]:
        members = encode_rows(frame[[ROW_IDS]])
        ids, firsts = distinct(keys.extend(members))
        added = np.flatnonzero(weights > 0)
        arrived = (
            np.zeros(len(firsts), np.int64) if self._latest else np.full(len(firsts), len(ids))
        )
        (np.maximum if self._latest else np.minimum).at(arrived, ids[added], added)
        weights = totals(ids, weights, len(firsts))
        keys, members = keys.take(firsts), members.take(firsts)

        rows, _ = groups.upsert(keys)
        arrivals = groups.column(self._arrivals)
        arrived += arrivals[rows]
        arrivals[rows] += len(ids)
        counts, old_places = self._members.lookup(keys, members)
        moves = (weights > 0) if self._latest else (counts <= 0)
        places = np.where(moves, arrived, old_places)
        changed, _, before, after = self._count(groups, keys, members, weights, places)
        groups.column(self._arrivals)[rows] *= groups.column(self._size)[rows] != 0

        gone, come = changed[before > 0], changed[after > 0]
        both = np.concatenate([gone, come])
        by = pl.Series(np.concatenate([old_places[gone], places[come]]))
        ranked = to_ranked(self._values(frame).gather(firsts[both]), by, self._latest)
        signs = np.repeat([-1, 1], [len(gone), len(come)])
        yield from self._places.rank(groups, keys.take(both), ranked, signs)


def value_sets(aggregation: Aggregation, state: KeyedState, expires: bool) -> list[ValueSet]:
    """With `expires`, they must be able to forget a key."""
    sets: list[ValueSet] = []
    families: defaultdict[int | None, list[tuple[Cell, Call]]] = defaultdict(list)
    for cell, call in aggregation.fed:
        if call.function == "count_distinct" and not (expires or aggregation.plan.retracts):
            families[call.family].append((cell, call))
        else:
            sets.append(_value_set(cell, call, aggregation, state))
    for fed in families.values():
        sets += (_Seen(some, state) for some in batched(fed, _BITS, strict=False))
    return sets


def _value_set(cell: Cell, call: Call, aggregation: Aggregation, state: KeyedState) -> ValueSet:
    if isinstance(cell, Custom):
        return _Retracted(cell, call, state) if aggregation.plan.retracts else _Added(cell, call)
    if call.function == "count_distinct":
        return _Distinct(cell, call, state)
    return (_Extreme if call.function in ("min", "max") else _ByArrival)(cell, call, state)
