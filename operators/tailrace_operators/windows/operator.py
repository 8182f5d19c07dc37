"""The keyed step of a window: take lifted rows into panes, and emit the windows that close.

Invariant: a row is either in every result that it belongs to, or in none and set aside as late.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from tailrace_operators.aggregates.aggregation import (
    Aggregation,
    renamed,
    row_columns,
    values_column,
)
from tailrace_operators.aggregates.encoding import present, to_distinct
from tailrace_operators.aggregates.partials import Partials
from tailrace_operators.aggregates.spec import Plan, key_columns
from tailrace_operators.batch import Batch
from tailrace_operators.event_time import set_aside_late, show_times
from tailrace_operators.operator import (
    MAX_TIME,
    MIN_TIME,
    OUTPUT_ROWS,
    PAUSE,
    Aside,
    Operator,
    Output,
)
from tailrace_operators.ranking.top_n_spec import TopN
from tailrace_operators.windows.closer import Closed, Closer
from tailrace_operators.windows.sessions import SessionCloser
from tailrace_operators.windows.sliding import SlidingCloser
from tailrace_operators.windows.spec import (
    BOUNDS,
    Apply,
    Panes,
    SessionPanes,
    SlidingPanes,
    TumblingPanes,
)
from tailrace_operators.windows.tumbling import TumblingCloser
from tailrace_operators.windows.whole_rows import WholeRows
from tailrace_state.jit import Array, plain
from tailrace_state.keys import Keys, encode_keys

_CLOSERS: dict[type[Panes], Any] = {
    TumblingPanes: TumblingCloser,
    SlidingPanes: SlidingCloser,
    SessionPanes: SessionCloser,
}


class EventTimeWindows(Operator):
    keyed_state = True

    def __init__(
        self,
        panes: Panes,
        plan: Plan,
        rows_for: TopN | Apply | None,
        key_schema: pl.Schema,
        input_schema: pl.Schema,
        time_type: pl.DataType,
    ) -> None:
        self._panes = panes
        self._aggregation = Aggregation(plan)
        self._rows_for = rows_for
        self._key_schema = key_schema
        self._input_schema = input_schema
        self._time_type = time_type

    def open(self) -> None:
        state, panes, aggregation = self.context.state, self._panes, self._aggregation
        spans = self._rows_for is not None or isinstance(panes, SessionPanes)
        self._closer: Closer[Panes] = _CLOSERS[type(panes)](
            panes, aggregation, state, self._key_schema, spans
        )
        self._whole_rows = self._rows_for and WholeRows(
            self._rows_for, self._input_schema, state, panes, aggregation
        )

    def process(self, batch: Batch, port: int) -> Output:
        batch = self._in_some_window(batch)
        assert batch.times is not None
        keys = self._keys(batch)
        behind = np.flatnonzero(batch.times <= self.context.watermark)
        if len(behind):
            is_late = self._closer.late(
                keys.take(behind), batch.times[behind], self.context.watermark
            )
            if len(late := behind[is_late]):
                yield self._set_aside(batch.take(late))
                on_time = np.delete(np.arange(len(batch)), late)
                batch, keys = batch.take(on_time), keys.take(on_time)
        if len(batch):
            self._absorb(batch, keys, self._aggregation.unpack(batch.frame))

    def advance(self, watermark: int) -> Output:
        return self._close(watermark)

    def _in_some_window(self, batch: Batch) -> Batch:
        """Windows that slide by more than their size leave gaps."""
        panes = self._panes
        if not (isinstance(panes, SlidingPanes) and panes.slide > panes.size):
            return batch
        assert batch.times is not None
        return batch.filter(batch.times % panes.slide < panes.size)

    def _keys(self, batch: Batch) -> Keys:
        columns = key_columns(len(self._key_schema))
        return encode_keys(batch.frame, columns, self.context.run.key_groups)

    def _original_rows(self, batch: Batch) -> pl.DataFrame:
        names = self._input_schema.names()
        return pl.DataFrame(renamed(batch.frame, row_columns(len(names)), names))

    def _set_aside(self, late: Batch) -> Aside:
        rows = int(self._aggregation.row_counts(self._aggregation.unpack(late.frame)).sum())
        if self.aside_wanted:
            late = late.with_frame(self._original_rows(late))
        return set_aside_late(self.context, late, rows)

    def _absorb(self, batch: Batch, keys: Keys, lifted: Partials) -> None:
        assert batch.times is not None
        closer, times = self._closer, plain(batch.times)
        rows = closer.absorb(keys, times, lifted)
        for custom in self._aggregation.customs:
            custom.feed("add", closer.table, rows, batch.frame[values_column(custom.call)])
        for column, call in closer.distinct_counts.items():
            values = batch.frame[values_column(call)]
            if len(given := np.flatnonzero(present(values))):
                members = to_distinct(values.drop_nulls())
                closer.count_distinct(column, keys.take(given), times[given], members)
        if self._whole_rows:
            self._whole_rows.add(keys, times, self._original_rows(batch))

    def _close(self, watermark: int) -> Iterator[Batch]:
        for closed in self._closer.close(watermark):
            if not closed:
                yield PAUSE
            elif self._whole_rows:
                for windows, owners, frame in self._whole_rows.results(closed):
                    result = self._labelled(windows, frame.get_columns(), owners)
                    yield from result.pieces(OUTPUT_ROWS)
            else:
                yield self._labelled(closed, self._aggregation.results(closed.partials), np.s_[:])

    def _labelled(self, windows: Closed, columns: list[pl.Series], owners: Array | slice) -> Batch:
        """Put first the key and bounds of each row's window, but for those that it has already."""
        starts, ends = windows.starts[owners], windows.ends[owners]
        labels = [
            *(windows.keys.take(owners).decode(self._key_schema) if self._key_schema else ()),
            *map(show_times, (starts, ends), [self._time_type] * 2, BOUNDS, strict=True),
        ]
        taken = {column.name for column in columns}
        wanted = {label.name: label for label in reversed(labels) if label.name not in taken}
        first = [label for label in labels if wanted.get(label.name) is label]
        return Batch(pl.DataFrame([*first, *columns]), ends - 1)


class ProcessingTimeWindows(EventTimeWindows):
    """A row's time is when it gets here, so none is late."""

    def open(self) -> None:
        super().open()
        # A clock that is behind the last run's must not reopen a window that has left.
        self._now = max((int(saved) for saved in self.context.restored if saved), default=MIN_TIME)

    def process(self, batch: Batch, port: int) -> Output:
        now = self._tick()
        batch = self._in_some_window(Batch(batch.frame, np.full(len(batch), now)))
        if len(batch):
            lifted = self._aggregation.unpack(batch.frame)
            self._aggregation.restamp(lifted, now)
            self._absorb(batch, self._keys(batch), lifted)
        return ()

    def advance(self, watermark: int) -> Output:
        return ()

    def wake_at(self) -> int | None:
        time = self._closer.next_time()
        return None if time is None else time // 1000 + 1

    def on_wake(self) -> Output:
        return (Batch(batch.frame) for batch in self._close(self._tick() - 1))

    def finish(self) -> Output:
        return (Batch(batch.frame) for batch in self._close(MAX_TIME))

    def snapshot(self, checkpoint_id: int) -> bytes:
        return b"%d" % self._now

    def _tick(self) -> int:
        self._now = max(self._now, self.context.run.now_ms() * 1000)
        return self._now
