"""Drive a job's real operators, state backend and checkpoints by hand."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, cast

import numpy as np
import polars as pl

from tailrace import checks
from tailrace.compile import assign_ids, make_plan
from tailrace.environment import StreamExecutionEnvironment
from tailrace.given_rows import to_frame
from tailrace.graph import Node, Shape
from tailrace.sources import check_event_time
from tailrace.stream import Stream
from tailrace.testing.ends import HandFed, Keeper
from tailrace.testing.subtasks import Subtasks
from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.errors import JobBuildError
from tailrace_core.units import Duration, parse_duration_ms
from tailrace_operators.batch import CHANGE_LABELS, Batch
from tailrace_operators.event_time import EventTime, epoch_ms
from tailrace_operators.expressions import CHANGE_COLUMN, label_changes, net_changes
from tailrace_operators.operator import Operator
from tailrace_operators.progress import ENDED, Progress
from tailrace_operators.source import Chunk
from tailrace_proto.checkpoint_pb2 import Manifest

_START_MS = 1_704_067_200_000  # 2024-01-01 00:00 UTC


@dataclass
class _Feed:
    shape: Shape
    event_time: EventTime | None
    reached: Progress = field(default_factory=Progress)


@dataclass
class Output:
    """What one stream has emitted so far."""

    harness: Harness
    shape: Shape
    batches: list[Batch] = field(default_factory=list)

    def changes(self) -> pl.DataFrame:
        """Every row, with `_op`."""
        return label_changes(self._emitted())

    def rows(self) -> pl.DataFrame:
        """Every row; of an updating stream, its current table."""
        return net_changes(self.changes()) if self.shape.updating else self._emitted().frame

    def _emitted(self) -> Batch:
        self.harness.flush()
        return Batch.concat(self.batches or [Batch(self.shape.schema.to_frame())])


class Harness:
    """Build streams on `source`, name their ends with `output`, then feed rows and move time."""

    def __init__(self, parallelism: int = 1, config: Mapping[str, Any] | None = None) -> None:
        self.env = StreamExecutionEnvironment(parallelism, config)
        self.now_ms = _START_MS
        self._config = self.env.config
        self._folder = TemporaryDirectory(prefix="tailrace-harness-")
        self._feeds: dict[Node, _Feed] = {}
        self._outputs: dict[Node, Output] = {}
        self._ids: dict[Node, str] = {}
        self._running: Subtasks | None = None
        self._restore_from = Manifest()
        self._serials = count(1)
        self._pushes = count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def source(
        self,
        schema: Mapping[str, Any],
        event_time: str | pl.Expr | None = None,
        updating: bool = False,
        bounded: bool = False,
    ) -> Stream:
        """A stream that `push` feeds. Only `advance_watermark` moves its watermark."""
        columns = checks.to_schema(schema)
        timing = shown = None
        if event_time is not None:
            expression, shown = check_event_time(event_time, columns)
            timing = EventTime(expression, None, 0, None)
        node, shape = Node("source", HandFed(), ()), Shape(columns, bounded, shown, updating)
        self._feeds[node] = _Feed(shape, timing)
        return Stream(self.env, node, shape)

    def output(self, stream: Stream) -> Output:
        """Keep a stream's rows, to be read with `rows()` or `changes()`."""
        if self._ids:
            raise JobBuildError("The job is running. Add all outputs before the first push.")
        node = stream.end_in(Node("output", Keeper(), (stream.edge(),))).node
        self._outputs[node] = Output(self, stream.shape)
        return self._outputs[node]

    def push(self, stream: Any, rows: Any = None) -> None:
        """`push(stream, rows)`, or `push(rows)` with one source. Rows are a frame or dicts."""
        if rows is None:
            if len(self._feeds) != 1:
                raise JobBuildError("Say which source gets the rows: push(stream, rows).")
            node, rows = next(iter(self._feeds)), stream
        else:
            node = stream.node
        batch = self._to_batch(self._feeds[node], rows)
        # Subtasks take turns, as if each read a split of its own.
        if sources := self._sources(node):
            sources[next(self._pushes) % len(sources)].waiting.append(batch)
        self._work()

    def advance_watermark(self, to: int | datetime, stream: Stream | None = None) -> None:
        """Promise that no more rows at or before `to` will come, from `stream` or from any."""
        for node in [stream.node] if stream else self._feeds:
            feed = self._feeds[node]
            watermark = max(feed.reached.watermark, epoch_ms(to) * 1000 + 999)
            self._reach(node, feed.reached._replace(watermark=watermark))

    def advance_time(self, by: Duration) -> None:
        """Move the wall clock, for processing-time timers, windows and `ttl`."""
        self.flush()
        self.now_ms += parse_duration_ms(by)
        self._work()

    def catch_up(self, stream: Stream | None = None) -> None:
        """Say that a source, or all, has reached its present end, as a broadcast must first."""
        for node in [stream.node] if stream else self._feeds:
            self._reach(node, self._feeds[node].reached._replace(caught_up=True))

    def finish(self, stream: Stream | None = None) -> None:
        """End one source, or all. The end of all fires what is left, and commits sinks."""
        for node in [stream.node] if stream else self._feeds:
            self._reach(node, ENDED)
        if stream is None:
            self.checkpoint()

    def flush(self) -> None:
        """Have operators emit what they were putting off. Reading an output does this."""
        self._subtasks().flush(next(self._serials))
        self._work()

    def checkpoint(self) -> None:
        """Take a checkpoint, and commit any sink."""
        self._restore_from = self._subtasks().checkpoint(next(self._serials))
        self._work()

    def restart(
        self, parallelism: int | None = None, config: Mapping[str, Any] | None = None
    ) -> None:
        """Take a checkpoint, drop all that is in memory, and restore, with other settings."""
        self.checkpoint()
        self._stop()
        self._config = self._config.merged(Config(config))
        if parallelism is not None:
            self._config = self._config.merged(Config({options.PARALLELISM.key: parallelism}))
        for node, feed in self._feeds.items():
            self._reach(node, feed.reached)

    def state_bytes(self) -> int:
        """An estimate of the size of all keyed state."""
        return self._subtasks().state_bytes()

    def operators(self, stream: Stream) -> list[Operator]:
        """Those of the step that gives `stream`, by subtask. A `context` has counts and state."""
        return self._subtasks().operators(self._ids[stream.node])

    def close(self) -> None:
        """Close the steps and remove their files, as leaving a `with` block does."""
        self._stop()
        self._folder.cleanup()

    def _to_batch(self, feed: _Feed, rows: Any) -> Batch:
        schema = dict(feed.shape.schema)
        if feed.shape.updating:
            schema[CHANGE_COLUMN] = pl.String()
        if not isinstance(rows, pl.DataFrame):
            rows = to_frame([rows] if isinstance(rows, Mapping) else rows, schema)
        frame = pl.DataFrame(
            {name: rows.get_column(name).cast(dtype) for name, dtype in feed.shape.schema.items()}
        )
        if feed.shape.updating:
            labels = rows.get_column(CHANGE_COLUMN, default=pl.Series([None] * len(rows)))
            change_of = {None: 1} | {label: change for change, label in CHANGE_LABELS.items()}
            return Batch(frame, None, np.array([change_of[each] for each in labels], np.int8))
        if feed.event_time is None:
            return Batch(frame)
        return Batch(frame, feed.event_time.stamp(Chunk(frame, None), self.now_ms, False)[1])

    def _reach(self, node: Node, progress: Progress) -> None:
        self._feeds[node].reached = progress
        for source in self._sources(node):
            source.reached = progress
        self._work()

    def _sources(self, node: Node) -> list[HandFed]:
        subtasks = self._subtasks()
        return cast(list[HandFed], subtasks.operators(self._ids[node]) if node in self._ids else [])

    def _subtasks(self) -> Subtasks:
        if self._running is None:
            if not self.env.sinks:
                raise JobBuildError("The job has no output. Call harness.output(stream) first.")
            self._ids = assign_ids(self.env.sinks)
            self._running = Subtasks(
                make_plan(self._ids),
                self._config,
                Path(self._folder.name),
                lambda: self.now_ms,
                next(self._serials),
                self._restore_from,
            )
        return self._running

    def _work(self) -> None:
        subtasks = self._subtasks()
        subtasks.run()
        for node, output in self._outputs.items():
            for keeper in cast(list[Keeper], subtasks.operators(self._ids[node])):
                output.batches += keeper.kept
                keeper.kept.clear()

    def _stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.close()
