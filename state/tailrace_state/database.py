"""One RocksDB database, written only by ingesting sorted files.

Invariant: no call holds the GIL for more than a few milliseconds, and every failure leaves as a
`TailraceError`.
"""

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, repeat
from operator import setitem
from pathlib import Path
from typing import Any

import polars as pl
import rocksdict

from tailrace_core.errors import OutageError, RestoreError, TailraceError
from tailrace_state.blobs import NULL, Blobs, Spans
from tailrace_state.jit import Array
from tailrace_state.pacing import let_others_run
from tailrace_state.records import Records, cut, group_prefix

_FILE_BYTES = 64 << 20
_SLICE_BYTES = 1 << 20
_RECORD_BYTES = 256
"""Handing over one record takes as long as copying this many bytes."""
_KEYS_PER_GET = 2048
_COMPACT_AT_DELETED_SHARE = 0.3
_LEAST_CACHE_BYTES = 1 << 20
_CACHE_PER_DISK_BYTE = 3


class DatabaseOptions:
    """All databases that are opened with it share one block cache, of at most `cache_bytes`."""

    def __init__(self, cache_bytes: int, threads: int) -> None:
        self.cache = rocksdict.Cache(cache_bytes)
        # A lookup asks every run, and a whole filter answers in half the time of one in parts.
        # Ingested files are few and bounded by the budget, so theirs fit the cache; merged ones
        # grow with the state.
        self.native = _native_options(self.cache, threads, in_parts=True)
        self.for_ingest = _native_options(self.cache, threads, in_parts=False)
        self._cache_bytes = cache_bytes
        self._disk_bytes: dict[Path, int] = {}

    def note_size(self, database: Path, disk_bytes: int) -> None:
        """Blocks of deleted files stay cached until pushed out, so spare room fills with them."""
        self._disk_bytes[database] = disk_bytes
        useful = _LEAST_CACHE_BYTES + _CACHE_PER_DISK_BYTE * sum(self._disk_bytes.copy().values())
        self.cache.set_capacity(min(useful, self._cache_bytes))


def _native_options(cache: rocksdict.Cache, threads: int, in_parts: bool) -> rocksdict.Options:
    blocks = rocksdict.BlockBasedOptions()
    blocks.set_block_cache(cache)
    blocks.set_bloom_filter(10, False)
    # Inside the cache, so that they count against the budget.
    blocks.set_cache_index_and_filter_blocks(True)
    if in_parts:
        blocks.set_index_type(rocksdict.BlockBasedIndexType.two_level_index_search())
        blocks.set_partition_filters(True)
        blocks.set_pin_top_level_index_and_filter(True)

    universal = rocksdict.UniversalCompactOptions()
    universal.max_size_amplification_percent = 100
    universal.min_merge_width = 4
    universal.size_ratio = 20

    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(blocks)
    # Even LZ4 makes each write half as slow again, and each read a third.
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_compaction_style(rocksdict.DBCompactionStyle.universal())
    options.set_universal_compaction_options(universal)
    # The files of one ingest count as one sorted run only if they find a level of their own.
    options.set_num_levels(40)
    # Fewer runs make reads faster, and incremental checkpoints larger.
    options.set_level_zero_file_num_compaction_trigger(10)
    # The oldest run would have most of the filters, and `KeyFilter` already stops most misses.
    options.set_optimize_filters_for_hits(True)
    # A stalled write would hold the GIL. The job is slowed by its reads instead.
    options.set_level_zero_slowdown_writes_trigger(1 << 20)
    options.set_level_zero_stop_writes_trigger(1 << 20)
    options.set_soft_pending_compaction_bytes_limit(0)
    options.set_hard_pending_compaction_bytes_limit(0)
    options.set_target_file_size_base(_FILE_BYTES)
    options.set_max_background_jobs(threads)
    options.set_max_file_opening_threads(1)
    options.set_bytes_per_sync(1 << 20)
    options.set_arena_block_size(64 << 10)
    # Every checkpoint uploads it whole, with the history of edits that it has gathered.
    options.set_max_manifest_file_size(16 << 10)
    options.set_manifest_preallocation_size(0)
    options.set_max_log_file_size(128 << 10)
    options.set_keep_log_file_num(2)
    options.set_stats_dump_period_sec(0)
    return options


class Database:
    def __init__(self, path: Path, options: DatabaseOptions) -> None:
        """Opens what `path` holds, or an empty database."""
        self._path = path
        self._options = options
        self._range_deleted = 0
        self._compaction: threading.Thread | None = None
        self.disk_bytes = self.entries = self._deletions = 0
        with self._explained():
            path.mkdir(parents=True, exist_ok=True)
            for manifest in path.glob("MANIFEST-*"):
                (path / "CURRENT").write_text(f"{manifest.name}\n")
            # Without the column family, a reopened database drops the cache and the filters.
            self._db = rocksdict.Rdict(str(path), options.native, {"default": options.native})
            self._count()

    def get(self, keys: Spans) -> Spans:
        """Null where a key is absent."""
        wanted: list[Any] = keys.pack().to_list()
        parts = []
        with self._explained():
            for start in range(0, len(wanted), _KEYS_PER_GET):
                values = self._db.get(wanted[start : start + _KEYS_PER_GET])
                parts.append(Spans.from_series(pl.Series(values=values, dtype=pl.Binary)))
        return Spans.concat(parts)

    def read(
        self, start: bytes, end: bytes, limit: int, limit_bytes: int
    ) -> tuple[Records, bytes | None]:
        """About `limit` records from `start` on, and the next key if one comes before `end`."""
        bounds = rocksdict.ReadOptions()
        bounds.set_iterate_upper_bound(end)
        keys: list[Any] = []
        values: list[Any] = []
        with self._explained():
            items = self._db.items(from_key=start, read_opt=bounds)
            step = 1
            while len(keys) < limit and limit_bytes > 0:
                if not (some := list(islice(items, min(step, limit - len(keys))))):
                    break
                some_keys, some_values = zip(*some, strict=True)
                keys += some_keys
                values += some_values
                limit_bytes -= sum(map(len, some_values))
                step = min(4 * step, 256)
            following: Any = next(items, (None,))[0]
            if following is None:
                following = self._first_key(keys[-1] + b"\0" if keys else start, bounds)
        return Records(Blobs.from_list(keys).spans(), Blobs.from_list(values).spans()), following

    def ingest(self, records: Records, order: Array) -> None:
        """Write `records.take(order)`, whose keys must rise."""
        sizes = (records.keys.sizes + records.values.sizes)[order]
        paths = []
        with self._explained():
            for number, part in enumerate(cut(sizes, _FILE_BYTES)):
                paths.append(str(self._path / f"incoming-{number}"))
                self._write_file(paths[-1], records, order[part], sizes[part])
            moving = rocksdict.IngestExternalFileOptions()
            moving.set_move_files(True)
            self._db.ingest_external_file(paths, moving)

    def delete_ranges(self, ranges: Sequence[tuple[bytes, bytes]], records: int) -> None:
        """`records` is about how many the ranges hold."""
        unlogged = rocksdict.WriteOptions()
        unlogged.disable_wal = True  # type: ignore[assignment,method-assign]
        with self._explained():
            for start, end in ranges:
                self._db.delete_range(start, end, unlogged)
            self._db.flush()
        self._range_deleted += records

    def clip(self, held: range, kept: range) -> None:
        """Delete the key groups of `held` that are not among `kept`."""
        outside = (held.start, kept.start), (kept.stop, held.stop)
        ranges = [(group_prefix(first), group_prefix(end)) for first, end in outside if first < end]
        if ranges:
            self.delete_ranges(ranges, self.entries * (len(held) - len(kept)) // len(held))

    def reclaim_space(self) -> None:
        """RocksDB compacts by the sizes of files, so small tombstones alone never prompt it."""
        self._count()
        if self._compaction and self._compaction.is_alive():
            return
        if self._deletions + self._range_deleted > self.entries * _COMPACT_AT_DELETED_SHARE:
            self._range_deleted = 0
            self._compaction = threading.Thread(target=self._compact, daemon=True)
            self._compaction.start()

    def checkpoint(self, folder: Path) -> list[Path]:
        """Link the present files into `folder`. Returns those that a restore needs."""
        with self._explained():
            rocksdict.Checkpoint(self._db).create_checkpoint(str(folder))
            return [*folder.glob("*.sst"), *folder.glob("MANIFEST-*")]

    def close(self) -> None:
        self._db.cancel_all_background(True)
        if self._compaction:
            self._compaction.join()
        # Closing flushes, which fails after the line above. The files are not used again.
        with suppress(Exception):
            self._db.close()

    def _count(self) -> None:
        files = self._db.live_files()
        self.disk_bytes = sum(file["size"] for file in files)
        self._options.note_size(self._path, self.disk_bytes)
        self.entries = sum(file["num_entries"] for file in files)
        self._deletions = sum(file["num_deletions"] for file in files)

    def _compact(self) -> None:
        self._db.compact_range(None, None)
        self._count()

    def _first_key(self, start: bytes, bounds: rocksdict.ReadOptions) -> Any:
        """Unlike `items`, this tells an error from the end of the range."""
        cursor = self._db.iter(bounds)
        cursor.seek(start)
        cursor.status()
        return cursor.key() if cursor.valid() else None

    def _write_file(self, path: str, records: Records, order: Array, sizes: Array) -> None:
        writer = rocksdict.SstFileWriter(self._options.for_ingest)
        writer.open(path)
        for part in cut(sizes + _RECORD_BYTES, _SLICE_BYTES):
            some = records.take(order[part])
            keys, values = some.keys.pack().to_list(), some.values.pack().to_list()
            deleted = some.values.sizes == NULL
            if deleted.any():
                for key, value, is_deleted in zip(keys, values, deleted.tolist(), strict=True):
                    if is_deleted:
                        del writer[key]
                    else:
                        writer[key] = value
            else:
                # A tenth faster than calling `writer.__setitem__`.
                writers: Iterator[Any] = repeat(writer, len(keys))
                deque(map(setitem, writers, keys, values, strict=True), maxlen=0)
            let_others_run()
        # `finish` syncs with the GIL held, so leave it little to do.
        with open(path, "rb") as file:
            os.fsync(file)
            writer.finish()
            # RocksDB has just pushed the file out of the page cache. Reading it back in order is
            # several times cheaper than the lookups that would each fetch one block.
            while file.read(_SLICE_BYTES):
                pass

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TailraceError:
            raise
        except Exception as error:
            # rocksdict raises nothing more specific than Exception.
            if type(error) is not Exception and not isinstance(error, OSError):
                raise
            if str(error).startswith(("Invalid argument", "Not implemented")):
                raise RestoreError(f"RocksDB cannot use {self._path}: {error}") from None
            raise local_disk_error(self._path, error) from None


def local_disk_error(path: Path, error: Exception) -> OutageError:
    return OutageError(
        f"Cannot keep working state in {path}: {error}. If the disk is full or failing, free "
        "space on it or point state.backend.rocksdb.localdir at another."
    )
