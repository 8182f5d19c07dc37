"""Rows computed from their numbers, so that any range can be made again after a failure."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import polars as pl

from tailrace_connectors.arguments import check_rejects, to_schema
from tailrace_core.config import Config
from tailrace_core.errors import DataError, JobBuildError, UserCodeError
from tailrace_operators.sink import Sink
from tailrace_operators.source import Chunk, Source, Split, SplitReader

_LONGEST_STRIPE_ROWS = 65_536
_STRIPES_PER_SECOND = 20


class GeneratorSource(Source):
    """`fn(start, stop)` gives the rows numbered start to stop - 1, the same at every call.

    It runs for ever unless `rows` is set, and as fast as it can unless `rate` sets the rows per
    second of all subtasks together. With no `schema`, row 0 shows it.
    """

    def __init__(
        self,
        fn: Callable[[int, int], pl.DataFrame],
        rows: int | None = None,
        rate: float | None = None,
        schema: Mapping[str, Any] | None = None,
        rejects: Sink | None = None,
    ) -> None:
        if rows is not None and not (isinstance(rows, int) and rows >= 0):
            raise JobBuildError(f"rows must be a whole number, 0 or more, not {rows!r}.")
        if rate is not None and rate <= 0:
            raise JobBuildError(f"rate must be above 0 rows a second, not {rate!r}.")
        check_rejects(rejects, 'tr.FileSink("rejects")')
        self._fn = fn
        self.rows = rows
        self.rate = rate
        self.rejects = rejects
        self.bounded = rows is not None
        self._schema = to_schema(schema or {})
        self._overdue: dict[int, int] = {}

    def resolve(self, config: Config) -> pl.Schema:
        self._schema = self._schema or pl.DataFrame(self._fn(0, 1)).schema
        return self._schema

    def splits(self, known: Sequence[Split], parallelism: int, config: Config) -> Sequence[Split]:
        # Splits take stripes of rows in turn, so that all move through event time together.
        stripe = _LONGEST_STRIPE_ROWS
        if self.rate is not None:
            stripe = min(stripe, int(self.rate / _STRIPES_PER_SECOND))
        if self.rows is not None:
            stripe = min(stripe, -(-self.rows // parallelism))
        stripe = max(stripe, 1)
        positions = [split.position for split in known if split.id.startswith("stripe-")] or [
            (index * stripe, stripe, parallelism) for index in range(parallelism)
        ]
        # Worked out afresh, since `rows` may have changed since the savepoint.
        return [
            Split(
                f"stripe-{row // stripe % splits}",
                (row, stripe, splits),
                size=(self.rows or 0) // splits,
                read=self.share_read(row, splits),
            )
            for row, stripe, splits in positions
        ]

    def open(self, split: Split, config: Config) -> SplitReader:
        return _StripeReader(self, *split.position)

    def note_overdue(self, split: int, rows: int) -> None:
        """Rows that `rate` has made due, and that the job has yet to take, are its lag."""
        self._overdue[split] = rows
        self.context.counters.gauges = {"lag_rows": sum(self._overdue.values())}

    def share_read(self, row: int, splits: int) -> int:
        return min(row, self.rows or 0) // splits

    def generate(self, start: int, stop: int) -> pl.DataFrame:
        try:
            frame = pl.DataFrame(self._fn(start, stop))
        except Exception as error:
            raise UserCodeError(f"The generator raised for rows {start} to {stop}") from error
        if frame.schema == self._schema:
            return frame
        # A small range may show a narrower type, as when all its values are null.
        widened = pl.concat([self._schema.to_frame(), frame], how="diagonal_relaxed")
        if widened.schema != self._schema or frame.width not in (0, len(self._schema)):
            raise DataError(
                f"The generator gave {dict(frame.schema)} for rows {start} to {stop}, which does "
                f"not fit its schema, {dict(self._schema)}. Pass schema=, or fix the types."
            )
        return widened


class _StripeReader(SplitReader):
    def __init__(self, source: GeneratorSource, row: int, stripe: int, splits: int) -> None:
        self._source = source
        self._row = row
        self._stripe = stripe
        self._splits = splits
        self._opened = time.monotonic()
        self._rows_read = 0

    def read(self, max_rows: int) -> Chunk | None:
        source, start = self._source, self._row
        if source.rate is not None:
            due = int((time.monotonic() - self._opened) * source.rate / self._splits) + 1
            max_rows = min(max_rows, due - self._rows_read)
            if not source.bounded:
                split = start // self._stripe % self._splits
                source.note_overdue(split, due - self._rows_read - max_rows)
            if max_rows <= 0:
                return None
        stop = min(start + max_rows, start - start % self._stripe + self._stripe)
        if source.rows is not None:
            stop = max(start, min(stop, source.rows))
        rows = source.generate(start, stop) if stop > start else pl.DataFrame()
        self._rows_read += stop - start
        stripe_ended = stop > start and stop % self._stripe == 0
        self._row = stop + (self._splits - 1) * self._stripe * stripe_ended
        return Chunk(
            rows,
            (self._row, self._stripe, self._splits),
            finished=source.rows is not None and self._row >= source.rows,
            read=source.share_read(self._row, self._splits),
        )
