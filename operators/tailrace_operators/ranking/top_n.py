"""Keep the best few rows of each key, and emit how they change.

Invariant: what has been emitted for a key adds up to the top of its rows whose count is above
zero. A full top has a bar, the standing of its last row, and rows behind it leave the top alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import polars as pl

from tailrace_operators.batch import Batch, Change
from tailrace_operators.multiset import Members
from tailrace_operators.operator import OUTPUT_ROWS, PAUSE, Operator, Output
from tailrace_operators.paged_lists import PagedLists
from tailrace_operators.ranking.comparing import at_most, contenders
from tailrace_operators.ranking.ordered_multiset import OrderedMultiset, nth_members, pick_first
from tailrace_operators.ranking.ranked_rows import rows_of, standings, standings_of, to_members
from tailrace_operators.ranking.top_n_spec import TopN
from tailrace_operators.runs import Ints, run_pieces, runs, totals
from tailrace_state.blobs import Blobs
from tailrace_state.jit import Array
from tailrace_state.keys import Keys, distinct, encode_keys
from tailrace_state.table import BYTES

_Top = tuple[Members, Ints]
"""Members with the copies that are in the top, and the rank of each."""
_KINDS = {-1: (Change.UPDATE_BEFORE, Change.DELETE), 1: (Change.UPDATE_AFTER, Change.INSERT)}


class _KeyedTopN(Operator, ABC):
    keyed_state = True

    def __init__(self, spec: TopN, key: tuple[str, ...], schema: pl.Schema) -> None:
        self._spec = spec
        self._key = key
        self._schema = schema
        self._tie_of = standings_of if spec.ties else None

    def process(self, batch: Batch, port: int) -> Output:
        return (PAUSE if output is None else output for output in self._process(batch))

    @abstractmethod
    def _bars_of(self, keys: Keys) -> tuple[Ints, Blobs]:
        """Which of these distinct keys may have a bar, and their bars. An empty one is none."""

    @abstractmethod
    def _sift(
        self, batch: Batch, keys: Keys, owners: Ints, standing: Blobs, near: Array
    ) -> tuple[Ints, Iterator[None]]:
        """Of the rows that are `near`, those to apply; and the work of keeping all others."""

    @abstractmethod
    def _apply(self, keys: Keys, changes: Members, frame: pl.DataFrame) -> Iterator[Batch | None]:
        """Take in changes to these distinct keys, which are also the rows of `frame`."""

    def _process(self, batch: Batch) -> Iterator[Batch | None]:
        keys = encode_keys(batch.frame, self._key, self.context.run.key_groups)
        owners, firsts = distinct(keys)
        keys, standing = keys.take(firsts), standings(self._spec, batch.frame)
        near = self._near(keys, owners, standing)
        rows, keeping = self._sift(batch, keys, owners, standing, near)
        yield from keeping
        touched = np.bincount(owners[rows], minlength=len(keys)) > 0
        keys, owners = keys.take(np.flatnonzero(touched)), (np.cumsum(touched) - 1)[owners[rows]]
        step = max(1, 4 * OUTPUT_ROWS // self._spec.n)
        for start in range(0, len(keys), step):
            some = np.flatnonzero((owners >= start) & (owners < start + step))
            part = batch.take(rows[some])
            members = to_members(standing.take(rows[some]), part.frame)
            changes = Members(owners[some] - start, members, part.signs().astype(np.int64))
            yield from self._apply(keys.take(np.s_[start : start + step]), changes, part.frame)

    def _near(self, keys: Keys, owners: Ints, standing: Blobs) -> Array:
        """Whether each row is not behind its key's bar."""
        known, bars = self._bars_of(keys)
        places = np.full(len(keys), -1)
        places[known] = np.where(np.diff(bars.offsets) > 0, np.arange(len(known)), -1)
        barred = np.flatnonzero(places[owners] >= 0)
        near = np.ones(len(owners), np.bool_)
        near[barred] = at_most(standing.take(barred), bars.take(places[owners[barred]]))
        return near

    def _changes(self, sign: int, frame: pl.DataFrame, ranks: Ints, same_size: Array) -> Batch:
        """They are updates where the top keeps its size."""
        kinds = np.where(same_size, *_KINDS[sign]).astype(np.int8)
        return Batch(self._spec.with_rank(frame, ranks), changes=kinds)


class AppendOnlyTopN(_KeyedTopN):
    """A row that has left the top can never return, so only the top is kept, in order."""

    def open(self) -> None:
        self._tops = PagedLists(self.context.state, "tops")

    def _bars_of(self, keys: Keys) -> tuple[Ints, Blobs]:
        return self._tops.notes(keys)

    def _sift(
        self, batch: Batch, keys: Keys, owners: Ints, standing: Blobs, near: Array
    ) -> tuple[Ints, Iterator[None]]:
        return contenders(owners, standing, self._spec.n, np.flatnonzero(near)), iter(())

    def _apply(self, keys: Keys, changes: Members, frame: pl.DataFrame) -> Iterator[Batch | None]:
        spec, held = self._spec, Members.concat(self._tops.read(keys))
        both = Members.concat([held, changes]) if len(held) else changes
        top = pick_first(both, spec.n, self._tie_of)
        owners = both.owners[top.rows]
        counts = np.bincount(owners)
        full, lasts = counts >= spec.n, top.rows[np.cumsum(counts) - 1]
        bars = standings_of(both.members, lasts).spans()
        bars.sizes *= full
        self._tops.replace(keys, counts, both.members.spans().take(top.rows), bars.pack())

        # A rank of zero: not in the top.
        before, after = np.zeros((2, len(both)), np.int64)
        before[: len(held)] = after[top.rows] = 1
        if spec.rank is not None:
            before[: len(held)] = pick_first(held, spec.n, self._tie_of).ranks
            after[top.rows] = top.ranks
        same_size = (counts == np.bincount(held.owners, minlength=len(keys)))[both.owners]
        moved = np.flatnonzero((before != after)[: len(held)])
        for start in range(0, len(moved), OUTPUT_ROWS):
            rows = moved[start : start + OUTPUT_ROWS]
            old = rows_of(held.members, self._schema, rows)
            yield self._changes(-1, old, before[rows], same_size[rows])
            yield self._changes(1, old, after[rows], same_size[rows]).filter(after[rows] > 0)
        rows = top.rows[top.rows >= len(held)]
        new = self._changes(1, frame[rows - len(held)], after[rows], same_size[rows])
        yield from new.pieces(OUTPUT_ROWS)


class UpdatingTopN(_KeyedTopN):
    """Any row may be needed once those ahead of it are taken back, so all are kept."""

    def open(self) -> None:
        self._bars = self.context.state.table("bars", {"bar": BYTES})
        self._rows = OrderedMultiset(self.context.state, "rows", self._spec.n)

    def _bars_of(self, keys: Keys) -> tuple[Ints, Blobs]:
        rows = self._bars.find(keys)
        return np.flatnonzero(rows >= 0), self._bars.get_bytes("bar", rows[rows >= 0])

    def _sift(
        self, batch: Batch, keys: Keys, owners: Ints, standing: Blobs, near: Array
    ) -> tuple[Ints, Iterator[None]]:
        keeping: Iterator[None] = iter(())
        if len(behind := np.flatnonzero(~near)):
            members = to_members(standing.take(behind), batch.frame[behind])
            keeping = self._rows.update(keys.take(owners[behind]), members, batch.signs()[behind])
        return np.flatnonzero(near), keeping

    def _apply(self, keys: Keys, changes: Members, frame: pl.DataFrame) -> Iterator[Batch | None]:
        before = yield from self._rows.first(keys, self._tie_of)
        yield from self._rows.update(keys.take(changes.owners), changes.members, changes.counts)
        after = yield from self._rows.first(keys, self._tie_of)
        self._set_bars(keys, after[0])
        yield from self._differences(keys, before, after)

    def _set_bars(self, keys: Keys, top: Members) -> None:
        full, lasts = nth_members(top, len(keys), self._spec.n)
        stale = self._bars.find(keys.take(np.delete(np.arange(len(keys)), full)))
        self._bars.delete(stale[stale >= 0])
        self._bars.set_bytes("bar", self._bars.upsert(keys.take(full))[0], standings_of(lasts))

    def _differences(self, keys: Keys, before: _Top, after: _Top) -> Iterator[Batch]:
        """Retractions, then insertions."""
        (old, old_ranks), (new, new_ranks) = self._as_shown(before), self._as_shown(after)
        both = Members.concat([Members(old.owners, old.members, -old.counts), new])
        ranks = np.concatenate([old_ranks, new_ranks])
        ids, firsts = distinct(keys.take(both.owners).extend(both.members).at(ranks))
        net = totals(ids, both.counts, len(firsts))
        same_size = totals(both.owners, both.counts, len(keys))[both.owners[firsts]] == 0
        for sign in (-1, 1):
            for picked, _ in run_pieces(np.maximum(sign * net, 0), OUTPUT_ROWS):
                frame = rows_of(both.members, self._schema, firsts[picked])
                yield self._changes(sign, frame, ranks[firsts[picked]], same_size[picked])

    def _as_shown(self, top: _Top) -> _Top:
        members, ranks = top
        if self._spec.rank is None:
            return members, np.zeros_like(ranks)
        if self._spec.ties or (members.counts == 1).all():
            return top
        rows, places = runs(members.counts)
        copies = Members(members.owners[rows], members.members.take(rows), np.ones_like(rows))
        return copies, ranks[rows] + places
