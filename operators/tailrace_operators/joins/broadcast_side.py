"""The current rows of a broadcast stream, and the main rows that wait for them to load.

Invariant: barriers are aligned, so at a checkpoint every subtask holds the same rows. Subtask 0
stores them, and every subtask of any later parallelism restores that one copy.
"""

import io
from collections.abc import Iterator

import numpy as np
import polars as pl

from tailrace_core.errors import DataError
from tailrace_core.units import format_size
from tailrace_operators.batch import Batch, Change
from tailrace_operators.joins.hash_index import GrowingIndex
from tailrace_operators.operator import MIN_TIME, Context
from tailrace_operators.runs import totals
from tailrace_state.jit import Array
from tailrace_state.keys import Keys, distinct
from tailrace_state.row_codec import encode_rows

MAX_BROADCAST_BYTES = 64 * 2**20
MAX_BROADCAST_ROWS = 2_000_000
_HALF_UPDATE_WAIT_MS = 5000
_COUNT = "\0count"
_MOST_CHUNKS = 32


class BroadcastRows:
    """Distinct rows, each with a count that may be negative while a retraction is ahead.

    `frame` only grows, and its rows keep their places, until `generation` changes.
    """

    def __init__(self, context: Context, schema: pl.Schema) -> None:
        self._context = context
        self._schema = schema
        self.version = 0
        """Rises with every change."""
        self.generation = 0
        self._stored = (0, b"")
        self._pending: list[Batch] = []
        self._unpaired = self._settle_at_ms = 0
        self._reset()
        if context.restored and context.restored[0]:
            frame = pl.read_ipc(io.BytesIO(context.restored[0]))
            counts = frame.drop_in_place(_COUNT).to_numpy()
            self._add(frame, counts)

    def current(self) -> pl.DataFrame:
        """Each row as often as it is present."""
        return self.frame[np.repeat(np.arange(self.frame.height), np.maximum(self.counts, 0))]

    def apply(self, batch: Batch) -> None:
        """Take in changes, up to the last point at which no update is half done.

        An update's halves may come in different batches. A main row that fell between them would
        find neither the old row nor the new.
        """
        changes = batch.kinds()
        halves = np.sign(changes) * (np.abs(changes) == Change.UPDATE_AFTER)
        unpaired = self._unpaired + np.cumsum(halves, dtype=np.int64)
        whole = int(np.flatnonzero(unpaired == 0).max(initial=-1)) + 1
        if whole:
            self._pending.append(batch.slice(0, whole))
            self.settle()
        if whole < len(batch):
            if not self._pending:
                self._settle_at_ms = self._context.run.now_ms() + _HALF_UPDATE_WAIT_MS
            self._pending.append(batch.slice(whole, len(batch) - whole))
            self._unpaired = int(unpaired[-1])
            self.refresh()

    def refresh(self) -> None:
        """Call before reading the rows. A filter may have dropped the half that is waited for."""
        if self._pending and self._context.run.now_ms() >= self._settle_at_ms:
            self.settle()

    def settle(self) -> None:
        """Take in all changes. Call it from `catch_up`, when no half is on its way."""
        if not self._pending:
            return
        batch, self._pending, self._unpaired = Batch.concat(self._pending), [], 0
        self._add(batch.frame, batch.signs())
        held = np.count_nonzero(self.counts)
        if held > MAX_BROADCAST_ROWS or self._size_bytes > MAX_BROADCAST_BYTES:
            raise DataError(
                f"The broadcast side of {self._context.step_name} has grown past "
                f"{MAX_BROADCAST_ROWS:,} rows or {format_size(MAX_BROADCAST_BYTES)}, and every "
                "subtask holds all of it in memory. Select fewer columns or rows from it, or use "
                "join() or join_asof(), which spread rows over the subtasks and spill to disk."
            )
        if 2 * held < len(self.counts):
            rows = np.flatnonzero(self.counts)
            frame, counts = self.frame[rows], self.counts[rows]
            self._reset()
            self._add(frame, counts)

    def snapshot(self) -> bytes:
        """What the operator's `snapshot` must return."""
        self.settle()
        if self._context.run.subtask != 0:
            return b""
        if self._stored[0] != self.version:
            counted = self.frame.with_columns(pl.Series(_COUNT, self.counts))
            file = counted[np.flatnonzero(self.counts)].write_ipc(None, compression="lz4")
            self._stored = (self.version, file.getvalue())
        return self._stored[1]

    def _reset(self) -> None:
        self.frame = self._schema.to_frame()
        self.counts: Array = np.empty(0, np.int64)
        self.generation += 1
        self._index = GrowingIndex()
        self._size_bytes = 0

    def _add(self, frame: pl.DataFrame, deltas: Array) -> None:
        self.version += 1
        encoded = encode_rows(frame)
        whole_rows = Keys.of(encoded.spans(), np.zeros(frame.height, np.int32))
        ids, firsts = distinct(whole_rows)
        net, hashes = totals(ids, deltas, len(firsts)), whole_rows.hashes[firsts]
        places = np.full(len(firsts), -1)
        for probes, rows in self._index.find(hashes).pairs():
            ours = encode_rows(self.frame[rows]).to_series()
            same = (ours == encoded.take(firsts[probes]).to_series()).to_numpy()
            places[probes[same]] = rows[same]
        known, new = places >= 0, (places < 0) & (net != 0)
        before = np.zeros_like(net)
        before[known] = self.counts[places[known]]
        self.counts[places[known]] += net[known]
        grown = (before + net != 0).astype(np.int64) - (before != 0)
        self._size_bytes += int(grown @ np.diff(encoded.offsets)[firsts])
        if new.any():
            self.counts = np.concatenate([self.counts, net[new]])
            self._index.add(hashes[new])
            self.frame = self.frame.vstack(frame[firsts[new]])
            if self.frame.n_chunks() > _MOST_CHUNKS:
                self.frame = self.frame.rechunk()


class WaitingRows:
    """Holds append-only main rows in state until the broadcast side has caught up.

    They wait in state rather than in their channel, where they would hold back barriers.
    """

    def __init__(self, context: Context, timed: bool) -> None:
        self._context = context
        self._timed = timed
        self._buffer = context.state.buffer("waiting")
        self.released = False

    def hold(self, batch: Batch, keys: Keys) -> None:
        """`keys` must lie in this subtask's key groups. They place the rows after a rescale."""
        times = np.zeros(len(batch), np.int64) if batch.times is None else batch.times
        self._buffer.append(batch.frame, times, keys)

    def release(self) -> Iterator[Batch]:
        """The rows held, in order of arrival. Call it from `catch_up`."""
        for info in self._buffer.chunks():
            chunk = self._buffer.read(info.id)
            self._buffer.remove(info.id)
            yield Batch(chunk.frame, chunk.times if self._timed else None)
        self.released = True

    def watermark(self) -> int:
        return self._context.watermark if self.released else MIN_TIME
