"""Running aggregates: each key's current results, as an updating stream.

Counts carry signs, because a retraction may overtake its insertion. A group shows while its count
of rows is above zero.

Invariant: what has been emitted for a key adds up to the row stored as `shown`, or to nothing.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from tailrace_operators.aggregates.aggregation import Aggregation, renamed
from tailrace_operators.aggregates.functions import ResultOverflowError
from tailrace_operators.aggregates.partials import Partials, distinct_rows, sizes_of
from tailrace_operators.aggregates.spec import Plan, key_columns
from tailrace_operators.aggregates.value_sets import value_sets
from tailrace_operators.batch import Batch, Change
from tailrace_operators.operator import OUTPUT_ROWS, PAUSE, Operator, Output
from tailrace_state.blobs import Blobs, offsets_of
from tailrace_state.jit import Array
from tailrace_state.keys import Keys, encode_keys
from tailrace_state.row_codec import decode_rows, encode_rows
from tailrace_state.table import BYTES, OBJECT

_SHOWN, _EXPIRES = "shown", "expires_ms"


class RunningAggregates(Operator):
    keyed_state = True

    def __init__(self, plan: Plan, key_schema: pl.Schema, ttl_ms: int | None) -> None:
        self._aggregation = Aggregation(plan)
        self._key_schema = key_schema
        self._ttl_ms = ttl_ms
        self._retracts = plan.retracts
        # In the plan's order, so that what is stored survives a reordering of the outputs.
        self._stored_schema = pl.Schema({call.name: call.result_type for call in plan.calls})

    def open(self) -> None:
        state, aggregation = self.context.state, self._aggregation
        self._unpublished: list[Keys] = []
        self._sets = value_sets(aggregation, state, expires=self._ttl_ms is not None)
        self._layout = dict(aggregation.layout)
        for values in self._sets:
            self._layout |= values.columns
        columns = self._layout | {_SHOWN: BYTES}
        if self._ttl_ms is not None:
            columns[_EXPIRES] = np.int64
            self._timers = state.table("timers", {}, timed=True)
        self._groups = state.table("groups", columns, key_schema=self._key_schema)

    def process(self, batch: Batch, port: int) -> Output:
        # A group that is overdue must start afresh, however long its timer has had to wait.
        yield from self.on_wake()
        columns = key_columns(len(self._key_schema))
        keys = encode_keys(batch.frame, columns, self.context.run.key_groups)
        lifted = self._aggregation.unpack(batch.frame)
        weights = self._aggregation.row_counts(lifted)
        for values in self._sets:
            yield from (PAUSE for _ in values.update(self._groups, keys, batch.frame, weights))
        rows, _ = self._groups.upsert(keys)
        self._aggregation.absorb(self._groups, rows, lifted)
        _, firsts = distinct_rows(rows)
        keys = keys.take(firsts)
        try:
            yield from self._emit(keys, rows[firsts])
        except ResultOverflowError:
            if not self._retracts:
                raise
            # A +U may be ahead of its -U. Both have come by the next barrier.
            self._unpublished.append(keys)

    def flush(self) -> Output:
        while self._unpublished:
            keys = self._unpublished.pop()
            rows = self._groups.find(keys)
            if len(known := np.flatnonzero(rows >= 0)):
                self._groups.touch(rows[known])
                yield from self._emit(keys.take(known), rows[known])

    def _emit(self, keys: Keys, rows: Array) -> Iterator[Batch]:
        changes, owners = self._publish(keys, rows)
        if self._key_schema:
            # Not the batch's own columns: a key that came as 0.0 and now as -0.0 must match itself.
            labels = keys.decode(self._key_schema)
            changes = changes.with_frame(labels[owners].hstack(changes.frame))
        yield from changes.pieces(OUTPUT_ROWS)

    def wake_at(self) -> int | None:
        return None if self._ttl_ms is None else self._timers.next_time()

    def on_wake(self) -> Iterator[Batch]:
        """Forget the groups whose time is up. What they have emitted stands."""
        if self._ttl_ms is None:
            return
        now = self.context.run.now_ms()
        while len(timers := self._timers.due(now, OUTPUT_ROWS)):
            keys = self._timers.keys(timers)
            self._timers.delete(timers)
            rows = self._groups.find(keys)
            known = np.flatnonzero(rows >= 0)
            known = known[distinct_rows(rows[known])[1]]
            keys, rows = keys.take(known), rows[known]
            expires = self._groups.column(_EXPIRES)[rows]
            over = expires <= now
            self._timers.add(keys.take(~over).at(expires[~over]))
            self._groups.delete(rows[over])
            for values in self._sets:
                yield from (PAUSE for _ in values.clear(keys.take(over)))
            yield PAUSE

    def _publish(self, keys: Keys, rows: Array) -> tuple[Batch, Array]:
        """The changes to the results of these distinct groups, and whose each is."""
        partials = Partials.read(self._layout, self._groups, rows)
        visible = self._aggregation.row_counts(partials) > 0
        showing = np.flatnonzero(visible)
        results = pl.DataFrame(self._aggregation.results(partials.take(showing)))
        encoded = encode_rows(_in_order(results, self._stored_schema.names()))
        sizes = np.zeros(len(rows), np.int64)
        sizes[showing] = sizes_of(encoded)
        after = Blobs(encoded.data, encoded.offsets[0] + offsets_of(sizes))
        before = self._groups.get_bytes(_SHOWN, rows)
        self._groups.set_bytes(_SHOWN, rows, after)
        self._keep_or_forget(keys, rows, partials, visible)

        changed = (before.to_series() != after.to_series()).to_numpy()
        was_visible = sizes_of(before) > 0
        old, new = np.flatnonzero(changed & was_visible), np.flatnonzero(changed & visible)
        retracted = decode_rows(before.take(old), self._stored_schema)
        frame = results.vstack(_in_order(retracted, results.columns)).rechunk()
        places = np.append(len(showing) + np.arange(len(old)), np.flatnonzero(changed[showing]))
        changes = np.concatenate(
            [
                np.where(visible[old], Change.UPDATE_BEFORE, Change.DELETE),
                np.where(was_visible[new], Change.UPDATE_AFTER, Change.INSERT),
            ]
        ).astype(np.int8)
        owners = np.concatenate([old, new])
        # Two sorted runs, so this is one merge. It puts each -U straight before its +U.
        order = np.argsort(owners, kind="stable")
        return Batch(frame[places[order]], None, changes[order]), owners[order]

    def _keep_or_forget(self, keys: Keys, rows: Array, partials: Partials, visible: Array) -> None:
        if self._ttl_ms is not None:
            expires, due = self._groups.column(_EXPIRES), self.context.run.now_ms() + self._ttl_ms
            created = keys.take(expires[rows] == 0)
            expires[rows] = due
            self._timers.add(created.at(np.full(len(created), due)))
        if visible.all():
            return
        # With no rows, a group may still hold a retraction that waits for its insertion.
        needed = visible.copy()
        for name, kind in self._layout.items():
            if kind is not OBJECT:
                needed |= (sizes_of(partials[name]) if kind is BYTES else partials[name]) != 0
        self._groups.delete(rows[~needed])


def _in_order(frame: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    return pl.DataFrame(renamed(frame, names, names))
