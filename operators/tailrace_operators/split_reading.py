"""Read one subtask's splits, taking next from the one furthest behind in event time.

Invariant: the watermark waits for every split that is unfinished and not idle, opened or not, so
the order in which splits are read never makes a row late. Only a reader that says it has nothing
can make a split idle; backpressure cannot.
"""

import heapq
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import msgspec
import polars as pl

from tailrace_core.errors import DataError
from tailrace_operators.batch import Batch
from tailrace_operators.event_time import EventTime
from tailrace_operators.gathering import Gathering
from tailrace_operators.lookahead import Lookahead
from tailrace_operators.operator import MAX_TIME, MIN_TIME, Run
from tailrace_operators.producer import Laggard
from tailrace_operators.progress import ENDED, Progress, merge_progress
from tailrace_operators.source import Chunk, Source, Split, SplitReader

OPEN_READERS = 64
STAY_FACTOR = 3
_READING_BYTES = 4 << 20
_READING_SECONDS = 0.05
# Enough to learn where a split starts in time, without reading far into one that is not due.
FIRST_READ_ROWS = 1024
_TRICKLE_ROWS = 1024
_SHORTEST_REST_S = 0.006


class SplitState(msgspec.Struct, frozen=True):
    """Part of the stored format."""

    split: Split
    latest_time: int = MIN_TIME


@dataclass
class Reading:
    """Rows, and where the splits stand once those have been emitted."""

    batches: list[Batch] = field(default_factory=list)
    rejects: list[pl.DataFrame] = field(default_factory=list)
    states: dict[str, SplitState] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    consistent: bool = True
    laggard: Laggard | None = None
    seconds: float = 0.0
    phase: int = 0


class SplitReading:
    """Used by one thread, which runs ahead of what the slot has emitted."""

    def __init__(
        self,
        source: Source,
        schema: pl.Schema,
        event_time: EventTime | None,
        states: Sequence[SplitState],
        run: Run,
    ) -> None:
        self._source = source
        self._schema = schema
        self._event_time = event_time
        self._max_delay_ms = event_time.max_delay_ms if event_time else None
        self._run = run
        self._states: dict[str, SplitState] = {}
        self._later: list[str] = []
        self._lookahead = Lookahead(self._open, self._to_batch)
        self._phase = -1
        self._readers: dict[str, SplitReader] = {}
        self._closed_early: set[str] = set()
        self._stay = "", 0.0
        self._turns = count()
        self._due: list[tuple[int, int, str]] = []
        self._resting: list[str] = []
        self._quiet_since_ms: dict[str, int] = {}
        self._idle: set[str] = set()
        self._behind: set[str] = set()
        self._inconsistent: set[str] = set()
        self._rest_s = _SHORTEST_REST_S
        self._longest_rest_s = source.longest_rest_ms / 1000
        self._rest_ends = 0.0
        self._gathering = Gathering()
        self._woken = threading.Event()
        self.add(states)

    def add(self, states: Sequence[SplitState]) -> None:
        for state in states:
            if not state.split.finished:
                self._states[state.split.id] = state
                self._behind.add(state.split.id)
                if not self._source.part_of(state.split).starts_consistent:
                    self._inconsistent.add(state.split.id)
                self._place(state.split)

    def checkpointed(
        self, latest: Mapping[str, Any], oldest: Mapping[str, Any]
    ) -> Future[None] | None:
        for split_id, reader in self._readers.items():
            if split_id in latest:
                reader.checkpointed(latest[split_id], oldest.get(split_id))
        return self._source.checkpointed(latest)

    def wake(self) -> None:
        """From any thread: end the rest, or skip the next one."""
        self._woken.set()

    def read(self, max_rows: int, phase: int = 0) -> Reading:
        """Small chunks are merged. With nothing to read it rests briefly, and may give no rows."""
        reading = Reading(phase=phase)
        if phase > self._phase:
            self._source.begin_phase(phase)
            self._admit(phase)
        self._lookahead.look()
        if not self._due:
            self._woken.wait(self._gathering.wait_s(time.monotonic()))
            rest_s = self._rest_ends - time.monotonic() if self._resting else self._longest_rest_s
            if self._source.rest(max(0.0, rest_s), self._woken):
                self._rest_ends = 0.0
            self._woken.clear()
        if time.monotonic() >= self._rest_ends:
            while self._resting:
                self._enqueue(self._resting.pop(), next(self._turns))
        rows = size = 0
        # The reader of an endless source may wait for rows to exist, which is no work.
        clock = time.monotonic if self._source.bounded else time.thread_time
        deadline = time.monotonic() + _READING_SECONDS
        while self._due and rows * 2 < max_rows and size < _READING_BYTES:
            _, turn, split_id = self._next_due()
            started = clock()
            batch = self._read_split(split_id, turn, max_rows - rows, reading)
            if batch:
                # A trickle comes from a source that has time to spare, however long it took.
                if len(batch) >= min((max_rows - rows) / 2, _TRICKLE_ROWS):
                    reading.seconds += clock() - started
                reading.batches.append(batch)
                rows += len(batch)
                size += int(batch.frame.estimated_size())
            if time.monotonic() > deadline:
                break
        self._gathering.note(time.monotonic(), rows)
        self._rest_s = _SHORTEST_REST_S if rows else min(2 * self._rest_s, self._longest_rest_s)
        reading.progress, reading.consistent = self.progress(), self.consistent()
        reading.laggard = self.laggard()
        return reading

    def consistent(self) -> bool:
        return not self._inconsistent

    def progress(self) -> Progress:
        if not self._states:
            # An unbounded source may be given splits again by a later attempt.
            return ENDED if self._source.bounded else Progress(idle=True, caught_up=True)
        caught_up = not self._behind
        if self._max_delay_ms is None:
            return Progress(caught_up=caught_up)
        lag = self._max_delay_ms * 1000 + 1
        times = [(self._states[i].latest_time, i in self._idle) for i in self._maybe_lowest()]
        if self._later:
            earliest = self._lookahead.earliest()
            times.append((MIN_TIME, True) if earliest == MAX_TIME else (earliest, False))
        return merge_progress(
            [Progress(max(latest - lag, MIN_TIME), idle, caught_up) for latest, idle in times]
        )

    def laggard(self) -> Laggard | None:
        if self._max_delay_ms is None:
            return None
        awaited = (i for i in self._maybe_lowest() if i not in self._idle)
        lowest = min(awaited, key=lambda i: self._states[i].latest_time, default=None)
        return None if lowest is None else Laggard(lowest, self._states[lowest].latest_time)

    def close(self) -> None:
        self._lookahead.close()
        while self._readers:
            self._readers.popitem()[1].close()
        self._source.close()

    def _maybe_lowest(self) -> Iterable[str]:
        """Of the due splits only the first can be the lowest, unless idle ones are among them."""
        first = [split_id for *_, split_id in self._due[:1]]
        return self._states if self._idle else [*first, *self._resting]

    def _next_due(self) -> tuple[int, int, str]:
        split_id, until = self._stay
        if time.monotonic() < until:
            for index, entry in enumerate(self._due):
                if entry[2] == split_id:
                    del self._due[index]
                    heapq.heapify(self._due)
                    return entry
        return heapq.heappop(self._due)

    def _admit(self, phase: int) -> None:
        self._phase, waiting, self._later = phase, self._later, []
        self._lookahead.close()
        self._lookahead = Lookahead(self._open, self._to_batch)
        for split_id in waiting:
            self._place(self._states[split_id].split)

    def _place(self, split: Split) -> None:
        if split.phase <= self._phase:
            self._enqueue(split.id, next(self._turns))
            return
        self._later.append(split.id)
        if self._max_delay_ms is not None:
            self._lookahead.add(split)

    def _enqueue(self, split_id: str, turn: int) -> None:
        rank = 0 if self._max_delay_ms is None else self._states[split_id].latest_time
        heapq.heappush(self._due, (rank, turn, split_id))

    def _read_split(
        self, split_id: str, turn: int, max_rows: int, reading: Reading
    ) -> Batch | None:
        state = self._states[split_id]
        if self._max_delay_ms is not None and state.latest_time == MIN_TIME and self._due:
            max_rows = min(max_rows, FIRST_READ_ROWS)
        started, reopened = time.monotonic(), split_id in self._closed_early
        reader = self._reader(state.split)
        chunk = reader.read(max_rows)
        if reopened:
            # A compressed file is read from its start again. Stay long enough to pay for that.
            self._closed_early.remove(split_id)
            self._stay = split_id, started + STAY_FACTOR * (time.monotonic() - started)
        if chunk is None:
            self._rest(split_id)
            return None
        self._quiet_since_ms.pop(split_id, None)
        self._idle.discard(split_id)

        chunk, batch = self._to_batch(state.split, chunk)
        if chunk.rejects is not None and chunk.rejects.height:
            reading.rejects.append(chunk.rejects)
        latest = int(batch.times.max()) if batch.times is not None and len(batch) else MIN_TIME
        if self._max_delay_ms is not None:
            latest = reader.reached(latest)
        latest = max(latest, state.latest_time)
        split = replace(
            state.split, position=chunk.position, read=chunk.read, finished=chunk.finished
        )
        self._states[split_id] = reading.states[split_id] = SplitState(split, latest)
        if chunk.consistent or chunk.finished:
            self._inconsistent.discard(split_id)
        else:
            self._inconsistent.add(split_id)
        if chunk.finished:
            del self._states[split_id]
            self._behind.discard(split_id)
            self._readers.pop(split_id).close()
        else:
            # Bounded splits are read one after another; unbounded ones must take turns.
            self._enqueue(split_id, turn if self._is_bounded(split) else next(self._turns))
        return batch

    def _to_batch(self, split: Split, chunk: Chunk) -> tuple[Chunk, Batch]:
        if not chunk.rows.height:
            return chunk, Batch(chunk.rows)
        if chunk.rows.schema != self._schema:
            if dict(chunk.rows.schema) != dict(self._schema):
                raise DataError(
                    f"The source gave rows with the columns {dict(chunk.rows.schema)}, but its "
                    f"schema is {dict(self._schema)}. Make every chunk match the schema."
                )
            chunk = replace(chunk, rows=chunk.rows[self._schema.names()])
        if self._event_time is None:
            return chunk, Batch(chunk.rows, None, chunk.changes)
        rejecting = self._source.part_of(split).rejects is not None
        chunk, times = self._event_time.stamp(chunk, self._run.now_ms(), rejecting)
        return chunk, Batch(chunk.rows, times)

    def _rest(self, split_id: str) -> None:
        if not self._resting:
            self._rest_ends = time.monotonic() + self._rest_s
        self._resting.append(split_id)
        if self._is_bounded(self._states[split_id].split):
            return
        if not self._readers[split_id].caught_up():
            self._quiet_since_ms.pop(split_id, None)
            return
        self._behind.discard(split_id)
        now_ms = self._run.now_ms()
        quiet_ms = now_ms - self._quiet_since_ms.setdefault(split_id, now_ms)
        if self._event_time and quiet_ms >= self._event_time.idle_timeout_ms:
            self._idle.add(split_id)

    def _reader(self, split: Split) -> SplitReader:
        reader = self._readers.pop(split.id, None)
        if reader is None:
            if self._is_bounded(split) and len(self._readers) >= OPEN_READERS:
                longest_unread = next(iter(self._readers))
                self._readers.pop(longest_unread).close()
                self._closed_early.add(longest_unread)
            reader = self._open(split)
        self._readers[split.id] = reader
        return reader

    def _open(self, split: Split) -> SplitReader:
        return self._source.open(split, self._run.config)

    def _is_bounded(self, split: Split) -> bool:
        return self._source.part_of(split).bounded
