"""Join rows of one key whose times lie within reach of each other: interval and window joins.

Both sides are held as chunks, with no table entry for a row. A pass indexes one side's new rows,
probes that index with the other side's chunks that overlap them in time, and then stores them.

Invariant: a pair is emitted once, when the later of its rows to arrive is joined. A row is held
until the watermark has passed the last time that a partner could have.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from tailrace_operators.batch import Batch
from tailrace_operators.joins import chunks
from tailrace_operators.joins.hash_index import HashIndex
from tailrace_operators.joins.layout import LEFT, RIGHT, Layout
from tailrace_operators.joins.reach import Reach
from tailrace_operators.joins.time_join import TimeJoin
from tailrace_operators.operator import MAX_TIME, MIN_TIME, OUTPUT_ROWS, PAUSE
from tailrace_state.jit import Array
from tailrace_state.row_buffer import Chunk

_SIDES = ("left", "right")
_OWED = "\0owed"
"""A column of an outer side's chunks: the row has been in no output yet."""
_MOST_ROWS_READ_UNSORTED = 1_000_000


class RangedJoin(TimeJoin):
    def __init__(self, layout: Layout, reach: Reach) -> None:
        super().__init__(layout)
        self._reach = reach

    def open(self) -> None:
        super().open()
        state = self.context.state
        self._held = [state.buffer(name) for name in _SIDES]
        self._backlog = chunks.TimeOrder([state.buffer(f"{name}.backlog") for name in _SIDES])
        self._rows_read = [0, 0]
        """Of each side's held rows, how many the last probe read."""

    def is_late(self, times: Array) -> Array:
        return self._reach.first_result(times) <= self.context.watermark

    def output_watermark(self) -> int:
        if self.settled in (MIN_TIME, MAX_TIME):
            return self.settled
        outer = [side for side in (LEFT, RIGHT) if self.layout.is_outer(side)]
        return self.settled - max([0, *map(self._reach.longest_wait, outer)])

    def pass_rows(self) -> int:
        return sum(self._rows_read)

    def make_pass(self, new: list[Batch | None], watermark: int) -> Iterator[Batch]:
        blocks = [
            None if batch is None else chunks.chunk_of(batch, self.keys(side, batch))
            for side, batch in enumerate(new)
        ]
        for side, block in enumerate(blocks):
            if block is not None and watermark == MIN_TIME and self._should_sort(side, block):
                chunks.store(self._backlog.buffers[side], block)
                blocks[side] = None
        if watermark > MIN_TIME:
            for earlier in self._backlog.take(MAX_TIME):
                yield from _merged(self._join(earlier))
                yield PAUSE
        yield from _merged(self._join(blocks))
        yield from _merged(
            batch for side in (LEFT, RIGHT) for batch in self._expire(side, watermark)
        )

    def _should_sort(self, side: int, block: Chunk) -> bool:
        """With no watermark nothing leaves, so each block of unsorted input would read all others.

        Put off until there is a watermark, and sorted by time, each reads only its neighbours.
        """
        earliest, latest = int(block.times.min()), int(block.times.max())
        firsts, lasts = self._reach.partners(side, np.array([earliest]))
        scattered = latest - earliest > 2 * int(lasts[0] - firsts[0])
        return scattered and self.pass_rows() > _MOST_ROWS_READ_UNSORTED

    def _join(self, blocks: list[Chunk | None]) -> Iterator[Batch]:
        for side, block in enumerate(blocks):
            if block is None:
                continue
            outer = self.layout.is_outer(side)
            if outer and not (whole := self.layout.can_match(side, block.frame)).all():
                keyless = block.take(~whole)
                yield from self._alone(side, keyless.frame, keyless.times)
                block = block.take(whole)
            if len(block.times):
                owed = np.ones(len(block.times), np.bool_)
                yield from self._probe(side, block, owed)
                chunks.store(self._held[side], _with_owed(block, owed) if outer else block)

    def _probe(self, side: int, block: Chunk, owed: Array) -> Iterator[Batch]:
        other, buffer = 1 - side, self._held[1 - side]
        firsts, lasts = self._reach.partners(side, np.array([block.times.min(), block.times.max()]))
        overlapping = buffer.chunks(int(firsts[0]), int(lasts[1]))
        self._rows_read[other] = sum(info.rows for info in overlapping)
        if not overlapping:
            return
        index = HashIndex(block.hashes, block.times)
        for info in overlapping:
            held = buffer.read(info.id)
            hits = index.find(held.hashes, partial(self._spans, other, held.times))
            paired = np.zeros(info.rows, np.bool_)
            for theirs, ours in hits.pairs():
                our_rows, their_rows = block.frame[ours], held.frame[theirs]
                if not (equal := self.layout.keys_equal(side, our_rows, their_rows)).all():
                    ours, theirs = ours[equal], theirs[equal]
                    our_rows, their_rows = block.frame[ours], held.frame[theirs]
                owed[ours], paired[theirs] = False, True
                frame = self.layout.pair(side, our_rows, their_rows)
                yield from self._reach.results(frame, block.times[ours], held.times[theirs])
            if self.layout.is_outer(other) and (paired & _owed(held)).any():
                buffer.replace(info.id, _with_owed(held, _owed(held) & ~paired))
            yield PAUSE

    def _spans(self, side: int, times: Array, rows: Array) -> tuple[Array, Array]:
        return self._reach.partners(side, times[rows])

    def _expire(self, side: int, watermark: int) -> Iterator[Batch]:
        buffer, outer = self._held[side], self.layout.is_outer(side)
        infos = buffer.chunks() if watermark > self.settled else []
        spans = np.array([(info.min_time, info.max_time) for info in infos], np.int64)
        over = (self._reach.partners(side, spans.ravel())[1] <= watermark).reshape(-1, 2)
        for number in np.flatnonzero(over[:, 0]):
            chunk_id = infos[number].id
            if over[number, 1] and not outer:
                buffer.remove(chunk_id)
                continue
            held = buffer.read(chunk_id)
            alive = self._reach.partners(side, held.times)[1] > watermark
            due = np.flatnonzero(_owed(held) & ~alive) if outer else np.empty(0, np.int64)
            # No row that is on time can reach an expired one, so they are dropped only in bulk.
            if len(due) or 2 * np.count_nonzero(alive) < len(alive):
                chunks.keep_only(buffer, chunk_id, held, alive)
            if len(due):
                yield from self._alone(side, held.frame[due], held.times[due])
            yield PAUSE

    def _alone(self, side: int, frame: pl.DataFrame, times: Array) -> Iterator[Batch]:
        for piece in Batch(self.layout.alone(side, frame), times).pieces(OUTPUT_ROWS):
            assert piece.times is not None
            yield from self._reach.results(piece.frame, piece.times, piece.times)


def _owed(chunk: Chunk) -> Array:
    return chunk.frame.get_column(_OWED).to_numpy()


def _with_owed(chunk: Chunk, owed: Array) -> Chunk:
    return replace(chunk, frame=chunk.frame.with_columns(pl.Series(_OWED, owed)))


def _merged(batches: Iterator[Batch]) -> Iterator[Batch]:
    """The same rows in fewer batches. Pauses pass through."""
    held: list[Batch] = []
    rows = 0
    for batch in batches:
        if held and rows + len(batch) > OUTPUT_ROWS:
            yield Batch.concat(held)
            held, rows = [], 0
        if len(batch):
            held.append(batch)
            rows += len(batch)
        else:
            yield batch
    if held:
        yield Batch.concat(held)
