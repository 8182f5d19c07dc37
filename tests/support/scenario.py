"""Feed a job random batches, with checkpoints and restores between them, as a seed decides.

`sql` gives what DuckDB makes of the same rows, and `assert_same_rows` compares the two.
"""

import random

import duckdb
import polars as pl
from polars.testing import assert_frame_equal

import tailrace as tr

BACKENDS = {
    "memory": {"state.backend": "memory"},
    "filesystem": {"state.backend": "filesystem"},
    "rocksdb": {"state.backend": "rocksdb"},
    "rocksdb-evicting": {
        "state.backend": "rocksdb",
        "state.backend.rocksdb.memory.fixed-per-slot": "8kb",
    },
}
_ROOMY = {"state.backend.rocksdb.memory.fixed-per-slot": "256mb"}
_RESTARTS = 2


class Scenario:
    """Starts on `backend`, and mostly comes back to it after a restore."""

    def __init__(self, seed, backend):
        self.random = random.Random(seed)
        self._backend = backend
        self.harness = tr.testing.Harness(self.random.randint(1, 3), _ROOMY | BACKENDS[backend])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.harness.close()

    def feed(self, frames, time_ms=None, finish=True):
        """Push each stream's frame in order, in interleaved pieces of one row and up.

        `time_ms` is an expression that gives event time in milliseconds. With it, watermarks move
        as far as they can without making any row late.
        """
        pieces = {stream: self._cut(frame) for stream, frame in frames.items()}
        turns = [stream for stream, cut in pieces.items() for _ in cut]
        self.random.shuffle(turns)
        restart_at = set(self.random.sample(range(len(turns)), min(_RESTARTS, len(turns))))
        for turn, stream in enumerate(turns):
            self.harness.push(stream, pieces[stream].pop(0))
            timed = time_ms is not None and stream.shape.time is not None
            if timed and pieces[stream] and self.random.random() < 0.7:
                earliest = pl.concat(pieces[stream]).select(time_ms.min()).item()
                self.harness.advance_watermark(earliest - 1, stream)
            if turn in restart_at:
                self.restart()
            elif self.random.random() < 0.1:
                self.harness.checkpoint()
        if finish:
            self.harness.finish()

    def restart(self):
        backend = self.random.choice([self._backend] * 2 * len(BACKENDS) + list(BACKENDS))
        self.harness.restart(self.random.randint(1, 3), _ROOMY | BACKENDS[backend])

    def _cut(self, frame):
        pieces, start = [], 0
        while start < frame.height:
            longest = self.random.choice([1, 3, frame.height // 10 + 1, frame.height // 3 + 1])
            pieces.append(frame.slice(start, self.random.randint(1, longest)))
            start += pieces[-1].height
        return pieces


def assert_same_rows(actual, expected):
    """Equal as multisets of rows, floats nearly so. The oracle's integer widths do not matter."""
    assert actual.columns == expected.columns
    assert_frame_equal(actual, expected.cast(actual.schema), check_row_order=False)


def sql(query, **frames):
    with duckdb.connect(config={"threads": 1}) as connection:
        for name, frame in frames.items():
            connection.register(name, frame.to_arrow())
        return connection.sql(query).pl()
