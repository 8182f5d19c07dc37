"""Rows kept whole, in columnar chunks, for joins and the contents of windows.

Chunks are written once, side by side, into immutable pack files. A pack serves both as the spilled
copy and as a file of a checkpoint.

Invariant: chunks keep their order of arrival, and each is in memory, in a pack, or both.
"""

import io
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from tailrace_state.database import local_disk_error
from tailrace_state.jit import Array, plain
from tailrace_state.keys import Keys
from tailrace_state.layout import ChunkLayout
from tailrace_state.records import MAX_TIME, MIN_TIME

_CHUNK_OVERHEAD_BYTES = 2048
_PACK_BYTES = 64 << 20
_SMALL_PACK_BYTES = 1 << 20
_MOST_SMALL_PACKS = 32
_OWN_COLUMNS = ["__tailrace_time", "__tailrace_hash", "__tailrace_group"]


class ChunkInfo(NamedTuple):
    id: int
    rows: int
    min_time: int
    max_time: int


@dataclass(frozen=True, slots=True)
class Chunk:
    frame: pl.DataFrame
    times: Array
    hashes: Array
    groups: Array

    def take(self, rows: Array) -> Chunk:
        """By positions or a mask."""
        rows = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows
        frame = self.frame[rows] if self.frame.width else pl.DataFrame(height=len(rows))
        return Chunk(frame, self.times[rows], self.hashes[rows], self.groups[rows])


class Pack:
    """A local file, which is removed when nothing refers to it any more."""

    def __init__(self, path: Path, size: int = 0) -> None:
        self.path = path
        self.size = size
        weakref.finalize(self, path.unlink, missing_ok=True).atexit = False

    def place_of(self, stored: ChunkLayout) -> Place:
        return Place(self, stored.offset, stored.size)


class Place(NamedTuple):
    pack: Pack
    offset: int
    size: int

    def read(self) -> bytes:
        try:
            with self.pack.path.open("rb") as file:
                file.seek(self.offset)
                return file.read(self.size)
        except OSError as error:
            raise local_disk_error(self.pack.path, error) from None


@dataclass(slots=True)
class Entry:
    """The helper thread sets `place`. The task drops `chunk`, and only after that."""

    info: ChunkInfo
    chunk: Chunk | None
    nbytes: int
    place: Place | None = None

    def layout(self) -> ChunkLayout:
        assert self.place
        pack, offset, size = self.place
        return ChunkLayout(*self.info[1:], pack.path.name, offset, size)


class RowBuffer:
    def __init__(self, new_path: Callable[[], Path], writer: Executor) -> None:
        self.nbytes = 0
        """What the chunks in memory take."""
        self.total_bytes = 0
        self._spill: Future[None] | None = None
        self._new_path = new_path
        self._writer = writer
        self._entries: dict[int, Entry] = {}
        self._ids = itertools.count()
        self._leaving: list[Entry] = []

    def append(self, frame: pl.DataFrame, times: Array, keys: Keys) -> int:
        return self.add(Chunk(frame, times, keys.hashes, keys.groups))

    def add(self, chunk: Chunk) -> int:
        chunk_id = next(self._ids)
        self._put(chunk_id, chunk)
        return chunk_id

    def append_stored(self, stored: ChunkLayout, pack: Pack) -> None:
        info = ChunkInfo(next(self._ids), stored.rows, stored.min_time, stored.max_time)
        self._entries[info.id] = Entry(info, None, stored.size, pack.place_of(stored))
        self.total_bytes += stored.size

    def chunks(
        self, first_time: int | None = None, last_time: int | None = None
    ) -> list[ChunkInfo]:
        """Those that overlap the two times, ends included. Ids change at a restore."""
        first = MIN_TIME if first_time is None else int(first_time)
        last = MAX_TIME if last_time is None else int(last_time)
        infos = (entry.info for entry in self._entries.values())
        return [info for info in infos if info.max_time >= first and info.min_time <= last]

    def read(self, chunk_id: int) -> Chunk:
        entry = self._entries[chunk_id]
        if entry.chunk:
            return entry.chunk
        assert entry.place
        return decode_chunk(entry.place.read())

    def replace(self, chunk_id: int, chunk: Chunk) -> None:
        self._forget(self._entries[chunk_id])
        self._put(chunk_id, chunk)

    def remove(self, chunk_id: int) -> None:
        self._forget(self._entries.pop(chunk_id))

    def maintain(self) -> None:
        if self._spill and self._spill.done():
            self._spill.result()
            self._spill = None
            for entry in self._leaving:
                if self._entries.get(entry.info.id) is entry:
                    entry.chunk = None
                    self.nbytes -= entry.nbytes
            self._leaving = []

    def shrink(self, keep: float, seconds: float | None) -> None:
        """Spill the oldest chunks, down to a share of the bytes. Wait this long, or until done."""
        if not self._spill:
            excess = self.nbytes * (1 - keep)
            for entry in self._entries.values():
                if entry.chunk and excess > 0:
                    self._leaving.append(entry)
                    excess -= entry.nbytes
            self._spill = self._writer.submit(self._pack_new, self._leaving)
        wait([self._spill], seconds)
        self.maintain()

    def freeze(self) -> list[Entry]:
        return list(self._entries.values())

    def pack(self, frozen: Sequence[Entry]) -> None:
        """On the helper thread: give each chunk a place, leaving sparse and small packs behind."""
        live: Counter[Pack] = Counter()
        for place in filter(None, (entry.place for entry in frozen)):
            live[place.pack] += place.size
        left = {pack for pack, size in live.items() if 2 * size < pack.size}
        small = {pack for pack in live if pack.size < _SMALL_PACK_BYTES}
        if len(small) > _MOST_SMALL_PACKS:
            left |= small
        self._write(entry for entry in frozen if not entry.place or entry.place.pack in left)

    def _pack_new(self, entries: Sequence[Entry]) -> None:
        self._write(entry for entry in entries if not entry.place)

    def _write(self, entries: Iterable[Entry]) -> None:
        waiting = list(entries)[::-1]
        while waiting:
            pack, placed = Pack(self._new_path()), []
            try:
                with pack.path.open("wb") as file:
                    while waiting and pack.size < _PACK_BYTES:
                        entry = waiting.pop()
                        size = file.write(entry.place.read() if entry.place else _encode(entry))
                        placed.append((entry, Place(pack, pack.size, size)))
                        pack.size += size
            except OSError as error:
                raise local_disk_error(pack.path, error) from None
            for entry, place in placed:
                entry.place = place

    def _put(self, chunk_id: int, chunk: Chunk) -> None:
        times = plain(chunk.times, np.int64)
        chunk = Chunk(chunk.frame, times, plain(chunk.hashes), plain(chunk.groups))
        first, last = int(times.min(initial=MAX_TIME)), int(times.max(initial=MIN_TIME))
        size = int(chunk.frame.estimated_size()) + _CHUNK_OVERHEAD_BYTES
        # Polars' estimate leaves out the 16 bytes of each string's view.
        texts = sum(dtype in (pl.String, pl.Binary) for dtype in chunk.frame.dtypes)
        size += (20 + 16 * texts) * len(times)
        self._entries[chunk_id] = Entry(ChunkInfo(chunk_id, len(times), first, last), chunk, size)
        self.nbytes += size
        self.total_bytes += size

    def _forget(self, entry: Entry) -> None:
        self.total_bytes -= entry.nbytes
        if entry.chunk:
            self.nbytes -= entry.nbytes


def _encode(entry: Entry) -> memoryview:
    chunk = entry.chunk
    assert chunk
    own = map(pl.Series, _OWN_COLUMNS, (chunk.times, chunk.hashes, chunk.groups), strict=True)
    return pl.DataFrame([*chunk.frame.get_columns(), *own]).write_ipc_stream(None).getbuffer()


def decode_chunk(stored: bytes) -> Chunk:
    *columns, times, hashes, groups = pl.read_ipc_stream(io.BytesIO(stored)).get_columns()
    frame = pl.DataFrame(columns) if columns else pl.DataFrame(height=len(times))
    return Chunk(frame, *(plain(column.to_numpy()) for column in (times, hashes, groups)))
