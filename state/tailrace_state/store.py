"""The records of one step of one subtask in RocksDB.

A store is one database, opened at the first write, unless a rescale handed it several: each then
keeps serving a range of key groups, which spares rewriting them.

Invariant: writes are applied in order on one helper thread, and none is applied after one failed.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tailrace_state.blobs import Spans
from tailrace_state.budget import Budget
from tailrace_state.database import Database, DatabaseOptions
from tailrace_state.jit import Array
from tailrace_state.layout import DatabaseLayout
from tailrace_state.records import FrozenRows, Records, coalesce, group_prefix, record_keys
from tailrace_state.sorting import sort_order

READ_ROWS = 16_384
_READ_BYTES = 4 << 20


@dataclass
class Changes:
    """No key comes twice. The ranges, each within one key group, are deleted first."""

    rows: list[FrozenRows] = field(default_factory=list)
    ranges: list[tuple[bytes, bytes]] = field(default_factory=list)
    rows_in_ranges: int = 0

    def __bool__(self) -> bool:
        return bool(self.rows or self.ranges)

    def extend(self, more: Changes) -> None:
        self.rows += more.rows
        self.ranges += more.ranges
        self.rows_in_ranges += more.rows_in_ranges

    def drain(self, piece_bytes: int) -> Iterator[Records]:
        """The rows as records. Each copy is let go of as soon as it has been turned."""
        while self.rows:
            yield from self.rows.pop(0).records(piece_bytes)


class Store:
    def __init__(
        self,
        folder: Path,
        groups: range,
        options: Callable[[], DatabaseOptions],
        writer: Executor,
        budget: Budget,
    ) -> None:
        self.groups = groups
        self.in_use = False
        """Whether it has been given anything."""
        self.piece_bytes = budget.piece_bytes
        self.filter_allowance = budget.filter_allowance
        self._folder = folder
        self._options = options
        self._writer = writer
        self._databases: list[Database] = []
        self._first_groups = [groups.start]
        self._failure: BaseException | None = None

    @property
    def disk_bytes(self) -> int:
        return sum(database.disk_bytes for database in self._databases)

    @property
    def entries(self) -> int:
        """Of all tables, with overwritten and deleted records."""
        return sum(database.entries for database in self._databases)

    def next_folder(self) -> Path:
        """Where the files of the next database to `adopt` belong."""
        return self._folder / f"db{len(self._databases)}"

    def adopt(self, held: range, kept: range) -> None:
        """Take over the `kept` key groups of a restored database, in rising order."""
        database = Database(self.next_folder(), self._options())
        if self._databases:
            self._first_groups.append(kept.start)
        self._databases.append(database)
        self.in_use = True
        database.clip(held, kept)
        database.reclaim_space()

    def get(self, table_id: int, keys: Spans, groups: Array, times: Array) -> tuple[Array, Spans]:
        """The positions of the keys that are stored, and their values."""
        wanted = record_keys(table_id, keys, groups, times)
        order = sort_order(wanted)
        values = Spans.concat(
            [database.get(wanted.take(part)) for database, part in self._share(order, groups)]
        )
        found = values.sizes >= 0
        return order[found], values.take(found)

    def read(self, start: bytes, end: bytes, limit: int) -> tuple[Records, bytes | None]:
        """See `Database.read`. The range lies within one key group."""
        return self._database_of(start).read(start, end, limit, _READ_BYTES)

    def write(self, changes: Changes) -> Future[None]:
        return self.write_records(changes.drain(self.piece_bytes), changes)

    def write_records(
        self, pieces: Iterable[Records], changes: Changes | None = None
    ) -> Future[None]:
        """`pieces` is consumed on the helper thread."""
        self.in_use = True
        return self._writer.submit(self._apply, pieces, changes or Changes())

    def checkpoint(self, folder: Path) -> tuple[list[DatabaseLayout], list[Path]]:
        """On the helper thread: link into `folder` the files that hold all writes so far."""
        self.check()
        ends = [*self._first_groups[1:], self.groups.stop]
        layouts, files = [], []
        for number, database in enumerate(self._databases):
            layouts.append(DatabaseLayout(f"db{number}", self._first_groups[number], ends[number]))
            files += database.checkpoint(folder / layouts[-1].folder)
            database.reclaim_space()
        return layouts, files

    def wait(self) -> None:
        """Until all writes so far can be read."""
        self._writer.submit(self.check).result()

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        for database in self._databases:
            database.close()

    def _apply(self, pieces: Iterable[Records], changes: Changes) -> None:
        self.check()
        try:
            if not self._databases:
                self._databases.append(Database(self.next_folder(), self._options()))
            for database in self._databases:
                if ranges := [r for r in changes.ranges if self._database_of(r[0]) is database]:
                    rows = changes.rows_in_ranges * len(ranges) // len(changes.ranges)
                    database.delete_ranges(ranges, rows)
            for records in coalesce(pieces, self.piece_bytes // 2):
                for database, part in self._share(sort_order(records.keys), records.prefixes()[0]):
                    database.ingest(records, part)
            for database in self._databases:
                database.reclaim_space()
        except BaseException as error:
            self._failure = error
            raise

    def _database_of(self, record_key: bytes) -> Database:
        group = int.from_bytes(record_key[:2], "big")
        return self._databases[bisect_right(self._first_groups, group) - 1]

    def _share(self, order: Array, groups: Array) -> Sequence[tuple[Database, Array]]:
        """Cut `order`, in which key groups rise, into each database's part."""
        parts = np.split(order, [np.count_nonzero(groups < g) for g in self._first_groups[1:]])
        return [pair for pair in zip(self._databases, parts, strict=True) if len(pair[1])]


def read_database(path: Path, options: DatabaseOptions, groups: range) -> Iterator[Records]:
    """The records of these key groups in a restored database."""
    database = Database(path, options)
    try:
        start: bytes | None = group_prefix(groups.start)
        while start is not None:
            records, start = database.read(start, group_prefix(groups.stop), READ_ROWS, _READ_BYTES)
            yield records
    finally:
        database.close()
