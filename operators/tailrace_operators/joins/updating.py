"""Join two streams over all time, and keep the result up to date.

Invariant: what has been emitted adds up to the join of the rows whose count is above zero, so the
order in which changes come does not matter. Only a row's expiry goes unannounced.
"""

from collections.abc import Iterator

import numpy as np

from tailrace_operators.batch import Batch, Change
from tailrace_operators.joins.added_rows import AddedRows
from tailrace_operators.joins.layout import Layout
from tailrace_operators.multiset import Members, Multiset
from tailrace_operators.operator import OUTPUT_ROWS, PAUSE, Operator, Output
from tailrace_operators.runs import run_pieces, stable_order
from tailrace_state.blobs import Blobs
from tailrace_state.jit import Array
from tailrace_state.keys import Keys, distinct, encode_keys
from tailrace_state.row_codec import decode_rows, encode_rows

_SIDES = ("left", "right")
_SWEEP_DELAY_MS = 1000
"""Rows expire exactly, before any change is joined. With no input they can wait to be swept."""


class UpdatingJoin(Operator):
    keyed_state = True

    def __init__(self, layout: Layout, ttl_ms: int | None, changing: tuple[bool, bool]) -> None:
        """`changing`: whether each side's input takes rows back."""
        self._changing = changing
        self._layout = layout
        self._ttl_ms = ttl_ms

    def open(self) -> None:
        state = self.context.state
        self._rows = [
            Multiset(state, name) if changing or self._ttl_ms else AddedRows(state, name)
            for name, changing in zip(_SIDES, self._changing, strict=True)
        ]
        # Having no partner does not show that a row went out with nulls: one may have expired.
        self._padded = [Multiset(state, f"{name}.padded") for name in _SIDES]
        self._writes = [state.table(f"{name}.writes", {}, timed=True) for name in _SIDES]

    def process(self, batch: Batch, port: int) -> Output:
        now_ms = self.context.run.now_ms()
        yield from self._expire(now_ms)
        batch = Batch(batch.frame, changes=batch.kinds())
        can_match = self._layout.can_match(port, batch.frame)
        if not can_match.all():
            if self._layout.is_outer(port):
                keyless = batch.filter(~can_match)
                yield keyless.with_frame(self._layout.alone(port, keyless.frame))
            batch = batch.filter(can_match)

        keys = encode_keys(batch.frame, self._layout.keys[port], self.context.run.key_groups)
        members = encode_rows(batch.frame)
        updated = self._rows[port].update(keys, members, batch.signs(), now_ms)
        if self._ttl_ms is not None:
            held = updated.rows[updated.after != 0]
            written = keys.take(held).extend(members.take(held))
            self._writes[port].add(written.at(np.full(len(held), now_ms)))
        visible = updated.visible()
        for sign, step in ((-1, self._retract), (1, self._insert)):
            rows, copies = updated.rows[sign * visible > 0], sign * visible[sign * visible > 0]
            if len(rows) == len(batch) > 0:
                yield from step(port, batch, keys, members, copies)
            elif len(rows):
                changed = batch.take(rows)
                assert changed.changes is not None
                changed = Batch(changed.frame, changes=sign * np.abs(changed.changes))
                yield from step(port, changed, keys.take(rows), members.take(rows), copies)

    def wake_at(self) -> int | None:
        if self._ttl_ms is None:
            return None
        times = [at for table in self._writes if (at := table.next_time()) is not None]
        return min(times) + self._ttl_ms + _SWEEP_DELAY_MS if times else None

    def on_wake(self) -> Output:
        return self._expire(self.context.run.now_ms())

    def _insert(
        self, side: int, rows: Batch, keys: Keys, members: Blobs, copies: Array
    ) -> Iterator[Batch]:
        other = 1 - side
        owners, firsts = distinct(keys)
        if self._layout.is_outer(other):
            for padded in self._padded[other].drain(keys.take(firsts)):
                yield from self._with_nulls(other, padded, Change.DELETE)
        yield from self._pairs(side, rows, keys.take(firsts), owners, copies)
        if self._layout.is_outer(side):
            copies = np.where(self._rows[other].live(keys) == 0, copies, 0)
            yield from self._pad(side, rows, keys, members, copies)

    def _retract(
        self, side: int, rows: Batch, keys: Keys, members: Blobs, copies: Array
    ) -> Iterator[Batch]:
        other = 1 - side
        owners, firsts = distinct(keys)
        yield from self._pairs(side, rows, keys.take(firsts), owners, copies)
        if self._layout.is_outer(side):
            padded, _ = self._padded[side].lookup(keys, members)
            yield from self._pad(side, rows, keys, members, -np.minimum(copies, padded))
        if self._layout.is_outer(other):
            emptied = keys.take(firsts[self._rows[side].live(keys.take(firsts)) == 0])
            for piece in self._rows[other].read(emptied):
                live = piece.where(piece.counts > 0)
                self._padded[other].update(emptied.take(live.owners), live.members, live.counts)
                yield from self._with_nulls(other, live, Change.INSERT)

    def _pairs(
        self, side: int, rows: Batch, keys: Keys, owners: Array, copies: Array
    ) -> Iterator[Batch]:
        """Each of `rows` with each partner. `owners` gives its place in the distinct `keys`."""
        by_owner, lengths = stable_order(owners), np.bincount(owners)
        starts = np.cumsum(lengths) - lengths
        for piece in self._rows[1 - side].read(keys):
            partners = decode_rows(piece.members, self._layout.schemas[1 - side])
            for theirs, places in run_pieces(lengths[piece.owners], OUTPUT_ROWS):
                ours = by_owner[starts[piece.owners[theirs]] + places]
                weights = copies[ours] * np.maximum(piece.counts[theirs], 0)
                for pairs, _ in run_pieces(weights, OUTPUT_ROWS):
                    taken = rows.take(ours[pairs])
                    frame = self._layout.pair(side, taken.frame, partners[theirs[pairs]])
                    yield taken.with_frame(frame)

    def _pad(
        self, side: int, rows: Batch, keys: Keys, members: Blobs, deltas: Array
    ) -> Iterator[Batch]:
        changed = np.flatnonzero(deltas)
        self._padded[side].update(keys.take(changed), members.take(changed), deltas[changed])
        for picked, _ in run_pieces(np.abs(deltas), OUTPUT_ROWS):
            taken = rows.take(picked)
            yield taken.with_frame(self._layout.alone(side, taken.frame))

    def _with_nulls(self, side: int, held: Members, change: Change) -> Iterator[Batch]:
        frame = self._layout.alone(side, decode_rows(held.members, self._layout.schemas[side]))
        for picked, _ in run_pieces(held.counts, OUTPUT_ROWS):
            yield Batch(frame[picked], changes=np.full(len(picked), change, np.int8))

    def _expire(self, now_ms: int) -> Iterator[Batch]:
        if self._ttl_ms is None:
            return
        last_write_ms = now_ms - self._ttl_ms
        for side, (writes, rows) in enumerate(zip(self._writes, self._rows, strict=True)):
            assert isinstance(rows, Multiset)
            while len(due := writes.due(last_write_ms, OUTPUT_ROWS)):
                written = writes.keys(due)
                keys, members = written.take(distinct(written)[1]).split()
                writes.delete(due)
                counts, stamps = rows.lookup(keys, members)
                expired = stamps <= last_write_ms
                rows.update(keys, members, -counts * expired)
                if self._layout.is_outer(side):
                    padded, _ = self._padded[side].lookup(keys, members)
                    self._padded[side].update(keys, members, -padded * expired)
                yield PAUSE
