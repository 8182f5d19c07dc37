"""Table rows in their stored form, which RocksDB and row files share.

A record's key is its key group (2 bytes), its table's id (4), its time if the table is timed (8),
all big-endian, then the key's bytes. Its value is the row's columns as fields.

Invariant: sorting keys as bytes sorts by key group, then table, then time.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tailrace_state.blobs import NULL, SLACK, Blobs, Spans, offsets_of, span_word, write_span
from tailrace_state.columns import encode_numbers
from tailrace_state.fields import join_fields, require_intact, split_runs, start_of
from tailrace_state.index import NO_TIMES
from tailrace_state.jit import Array, kernel
from tailrace_state.keys import Keys
from tailrace_state.pointers import (
    address_of,
    load_short,
    load_word,
    shift_right,
    store_word,
    swap_bytes,
)

MIN_TIME, MAX_TIME = -(2**63), 2**63 - 1
_PREFIX = 6
_BLOCK_SIZE = struct.Struct("<Q")


@dataclass(slots=True)
class Records:
    keys: Spans
    values: Spans
    """Null where the key was deleted."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        """With what it takes to sort them."""
        return int(self.keys.sizes.sum()) + int(self.values.sizes.sum()) + 56 * len(self)

    @staticmethod
    def concat(parts: Sequence[Records]) -> Records:
        keys, values = [part.keys for part in parts], [part.values for part in parts]
        return parts[0] if len(parts) == 1 else Records(Spans.concat(keys), Spans.concat(values))

    def take(self, rows: Array | slice) -> Records:
        return Records(self.keys.take(rows), self.values.take(rows))

    def copy(self) -> Records:
        """The same records, holding on to no bytes but their own."""
        return Records(self.keys.pack().spans(), self.values.pack().spans())

    def prefixes(self) -> tuple[Array, Array]:
        """Each record's key group and table id."""
        _, groups, tables, _ = self._parse(timed=False)
        return groups, tables

    def by_table(self) -> Iterator[tuple[int, Records]]:
        tables = self.prefixes()[1]
        if len(tables) and (tables == tables[0]).all():
            yield int(tables[0]), self
        else:
            yield from ((each, self.take(tables == each)) for each in np.unique(tables).tolist())

    def table_keys(self, timed: bool) -> Keys:
        spans, groups, _, times = self._parse(timed)
        return Keys.of(spans, groups, times)

    def _parse(self, timed: bool) -> tuple[Spans, Array, Array, Array]:
        count = len(self)
        spans = Spans.empty(count, self.keys.owner)
        groups, tables = np.empty(count, np.int32), np.empty(count, np.int64)
        times = np.empty(count, np.int64) if timed else NO_TIMES
        stored = self.keys.words, self.keys.sizes
        require_intact(_parse_keys(*stored, spans.words, spans.sizes, groups, tables, times))
        return spans, groups, tables, times


@dataclass(slots=True)
class FrozenRows:
    """A copy of some rows of a table, which any thread may turn into records."""

    table_id: int
    keys: Spans
    groups: Array
    times: Array
    columns: list[Array | Spans] | None
    """None if the rows were deleted."""

    def records(self, piece_bytes: int) -> Iterator[Records]:
        sizes = self.keys.sizes.astype(np.int64) + 64
        for column in self.columns or ():
            sizes += column.sizes if isinstance(column, Spans) else column[:1].nbytes
        for rows in cut(sizes, piece_bytes):
            keys = record_keys(
                self.table_id, self.keys.take(rows), self.groups[rows], self.times[rows]
            )
            yield Records(keys, self._values(rows, len(keys)))

    def _values(self, rows: slice, count: int) -> Spans:
        if self.columns is None:
            return Spans(np.zeros(count, np.int64), np.full(count, NULL, np.int32))
        fields = [
            column.take(rows) if isinstance(column, Spans) else encode_numbers(column[rows])
            for column in self.columns
        ]
        return join_fields(fields, count).spans()


def cut(sizes: Array, piece_bytes: int) -> Iterator[slice]:
    """Consecutive pieces whose sizes add up to about `piece_bytes`."""
    ends, start = sizes.cumsum(), 0
    while start < len(ends):
        end = int(ends.searchsorted(ends[start] + piece_bytes, "right"))
        yield slice(start, end)
        start = end


def coalesce(pieces: Iterable[Records], piece_bytes: int) -> Iterator[Records]:
    """The same records in pieces of `piece_bytes` or more, but for the last."""
    held: list[Records] = []
    size = 0
    for piece in filter(len, pieces):
        held.append(piece)
        size += piece.nbytes
        if size >= piece_bytes:
            whole, held, size = Records.concat(held), [], 0
            yield whole
    if held:
        yield Records.concat(held)


def record_keys(table_id: int, keys: Spans, groups: Array, times: Array) -> Spans:
    offsets = offsets_of(keys.sizes + (_PREFIX + 8 * bool(len(times))))
    data = np.empty(offsets[-1] + SLACK, np.uint8)
    _write_keys(table_id, keys.words, keys.sizes, groups.astype(np.int32, copy=False), times, data)
    return Blobs(data, offsets).spans()


def group_prefix(group: int) -> bytes:
    return group.to_bytes(2, "big")


def table_range(group: int, table_id: int) -> tuple[bytes, bytes]:
    first = group << 32 | table_id
    return first.to_bytes(_PREFIX, "big"), (first + 1).to_bytes(_PREFIX, "big")


def time_prefix(group: int, table_id: int, time: int) -> bytes:
    return table_range(group, table_id)[0] + (time - MIN_TIME).to_bytes(8, "big")


def time_of(record_key: bytes) -> int:
    return int.from_bytes(record_key[_PREFIX : _PREFIX + 8], "big") + MIN_TIME


def write_row_file(path: Path, blocks: Iterable[Records]) -> None:
    """Each block is its size in bytes, then keys and values in turn, as fields."""
    with path.open("wb") as file:
        for block in blocks:
            data = join_fields([block.keys, block.values], len(block)).data
            file.write(_BLOCK_SIZE.pack(len(data)))
            file.write(data.data)


def read_row_file(path: Path) -> Iterator[Records]:
    left = path.stat().st_size
    with path.open("rb") as file:
        while left:
            size = int.from_bytes(file.read(_BLOCK_SIZE.size), "little")
            left -= _BLOCK_SIZE.size + size
            require_intact(left >= 0)
            block = Blobs(np.frombuffer(file.read(size), np.uint8), np.array([0, size]))
            fields, _ = split_runs(block.spans())
            require_intact(len(fields) % 2 == 0)
            positions = np.arange(0, len(fields), 2)
            yield Records(fields.take(positions), fields.take(positions + 1))


@kernel
def _write_keys(
    table_id: int, words: Array, sizes: Array, groups: Array, times: Array, data: Array
) -> None:
    at = address_of(data)
    for i in range(len(words)):
        store_word(at, swap_bytes((groups[i] << 32 | table_id) << 16))
        at += _PREFIX
        if len(times):
            store_word(at, swap_bytes(times[i] ^ MIN_TIME))
            at += 8
        write_span(at, words[i], sizes[i])
        at += sizes[i]


@kernel
def _parse_keys(
    stored: Array,
    stored_sizes: Array,
    words: Array,
    sizes: Array,
    groups: Array,
    tables: Array,
    times: Array,
) -> bool:
    header = _PREFIX + 8 if len(times) else _PREFIX
    for i in range(len(stored)):
        at, size = start_of(stored, stored_sizes, i), stored_sizes[i] - header
        if size < 0:
            return False
        prefix = shift_right(swap_bytes(load_short(at, _PREFIX)), 16)
        groups[i] = prefix >> 32
        tables[i] = prefix & 0xFFFFFFFF
        if len(times):
            times[i] = swap_bytes(load_word(at + _PREFIX)) ^ MIN_TIME
        words[i] = span_word(at + header, size)
        sizes[i] = size
    return True
