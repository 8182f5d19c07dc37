"""Run a scanning kernel over a buffer, and turn what it stored into typed columns.

Invariant: a value that does not fit its column makes a fault of its row, never a null.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from tailrace_connectors.files.header import Header
from tailrace_connectors.files.layout import USUAL_NULLS, Column, TextOptions
from tailrace_connectors.files.lines import PADDING
from tailrace_connectors.files.text import cells, reasons
from tailrace_connectors.files.text.csv_scan import scan_csv
from tailrace_connectors.files.text.json_scan import scan_json, spread_arrays
from tailrace_connectors.files.values import parse_text

_CELL_BYTES = 32 << 20
_ANY_JSON = cells.INFERRED - 1
_BOUNDS: dict[object, np.iinfo[np.int64]] = {
    dtype: np.iinfo(str(dtype).lower())
    for dtype in (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32)
}


@dataclass(frozen=True)
class Scanned:
    rows: pl.DataFrame
    faults: dict[int, str]
    places: NDArray[np.int64]
    """For each row: where its text starts and ends, and the lines passed before it."""
    end: int
    lines: int


def _address(buffer: NDArray[np.generic]) -> int:
    return int(buffer.__array_interface__["data"][0])


def _allocate(rows: int, width: int) -> NDArray[np.int64]:
    """From Arrow's pool, which unlike NumPy's keeps its pages from one batch to the next."""
    return np.frombuffer(pa.allocate_buffer(8 * rows * width), np.int64).reshape(rows, width)


def _kind(column: Column | None) -> int:
    if column is None:
        return cells.SKIPPED
    if column.dtype.base_type() in _BOUNDS:
        return cells.INTEGER
    if isinstance(column.dtype, pl.String | pl.Categorical | pl.Enum):
        return cells.STRING
    return cells.NUMBER_TEXT if column.dtype.is_numeric() else cells.OTHER_TEXT


def _json_tokens(column: Column) -> int:
    if column.members:
        return cells.TAKES_OBJECT if column.dtype == pl.Struct else cells.TAKES_ARRAY
    if not column.inferred:
        return _ANY_JSON
    if column.dtype == pl.Boolean:
        return cells.TAKES_BOOLEAN
    return cells.TAKES_NUMBER if column.dtype.is_numeric() else cells.TAKES_STRING


class _Scanner:
    """Owns the records that describe a scan to the kernels, and the memory they point to."""

    def __init__(
        self, columns: Sequence[Column | None], words: Iterable[str], options: TextOptions
    ) -> None:
        self._columns = columns
        self._options = options
        self._kinds = [_kind(column) for column in columns]
        self._texts: list[NDArray[np.uint8]] = []
        self._plan = np.zeros((len(columns) + 1, cells.COLUMN_BYTES // 8), np.int64)
        for record, column, kind in zip(self._plan, columns, self._kinds, strict=False):
            record[cells.KIND // 8] = kind
            if column is not None:
                record[cells.FLAGS // 8] = self._flags(column) | cells.INFERRED * column.inferred
                bounds = _BOUNDS.get(column.dtype.base_type(), _BOUNDS[pl.Int64])
                record[cells.LOWEST // 8], record[cells.HIGHEST // 8] = bounds.min, bounds.max

        ordered = sorted(
            (len(word), word, index) for index, word in enumerate(map(str.encode, words))
        )
        self._words = np.array([(self._keep(w), length, i) for length, w, i in ordered], np.int64)
        self._initials = np.zeros(256, np.uint8)
        self._initials[[word[0] for _, word, _ in ordered if word]] = 1

    def _flags(self, column: Column) -> int:
        raise NotImplementedError

    def _keep(self, text: bytes) -> int:
        self._texts.append(np.frombuffer(text + bytes(PADDING), np.uint8))
        return _address(self._texts[-1])

    def _scan(
        self,
        data: bytearray,
        at: int,
        end: int,
        max_rows: int,
        run: Callable[[int, int, int, int], tuple[int, int, int]],
    ) -> Scanned:
        # Buffers are laid out anew each time, so no frame shares memory with a later one.
        stored = [index for index, column in enumerate(self._columns) if column is not None]
        room = max(1, min(max_rows, end - at, _CELL_BYTES // (16 * len(stored))))
        values = [_allocate(room, 1 + (self._kinds[i] != cells.INTEGER)) for i in stored]
        validity = np.full((len(stored), room // 8 + 1), 0xFF, np.uint8)
        heap = np.frombuffer(pa.allocate_buffer(end - at + PADDING), np.uint8)
        places, found = _allocate(room, 3), _allocate(room, 5)
        plan = self._plan
        plan[stored, cells.VALUES // 8] = [_address(buffer) for buffer in values]
        plan[stored, cells.VALIDITY // 8] = _address(validity) + validity.shape[1] * np.arange(
            len(stored)
        )
        plan[:, cells.NULLS // 8], plan[:, cells.LAST_ROW // 8] = 0, -1
        text = np.frombuffer(data, np.uint8)
        base = _address(text)
        fields = {
            cells.TEXT: base,
            cells.COLUMNS: _address(plan),
            cells.WIDTH: len(self._columns),
            cells.HEAP: _address(heap),
            cells.PLACES: _address(places),
            cells.FAULTS: _address(found),
            cells.WORDS: _address(self._words),
            cells.WORD_COUNT: len(self._words),
            cells.INITIALS: _address(self._initials),
        }
        scan = np.array([fields.get(field, 0) for field in range(0, cells.SCAN_BYTES, 8)], np.int64)

        height, stop, lines = run(_address(scan), base + at, base + end, room)
        stop -= base
        places = places[:height]
        faults = {
            row: reasons.explain(code, detail, data[start - base : last - base], self._columns)
            for row, code, detail, start, last in found[: scan[cells.FAULT_COUNT // 8]].tolist()
        }
        if text[at:stop].max(initial=0) >= 0x80 and (garbled := _not_utf8(data, at, stop, places)):
            for row, reason in garbled.items():
                faults[row] = reason
                validity[:, row >> 3] &= 0xFF ^ 1 << (row & 7)
            plan[:, cells.NULLS // 8] = 1
            for buffer in values:
                buffer[list(garbled)] = 0

        long_text = pa.py_buffer(_trimmed(heap, int(scan[cells.HEAP_USED // 8])))
        arrays = []
        for index, buffer, bits in zip(stored, values, validity, strict=True):
            nulls = pa.py_buffer(bits) if plan[index, cells.NULLS // 8] else None
            buffers = [nulls, pa.py_buffer(_trimmed(buffer, height))]
            if self._kinds[index] == cells.INTEGER:
                arrays.append(pa.Array.from_buffers(pa.int64(), height, buffers))
            else:
                arrays.append(
                    pa.Array.from_buffers(pa.string_view(), height, [*buffers, long_text])
                )
        columns = [column for column in self._columns if column is not None]
        frame = pl.DataFrame(pa.RecordBatch.from_arrays(arrays, [c.name for c in columns]))
        for index, (column, dtype) in enumerate(zip(columns, frame.dtypes, strict=True)):
            if column.dtype != dtype:
                typed = self._convert(frame.to_series(index).alias(""), column, faults)
                frame.replace_column(index, typed.alias(column.name))
        return Scanned(frame, faults, places, stop, lines)

    def _convert(self, raw: pl.Series, column: Column, faults: dict[int, str]) -> pl.Series:
        if raw.dtype == pl.Int64:
            return raw.cast(column.dtype)
        typed = parse_text(raw, column, self._options.date_format)
        if typed.null_count() > raw.null_count():
            rows = (typed.is_null() & raw.is_not_null()).arg_true()
            for row, value in zip(rows, raw.gather(rows), strict=True):
                faults.setdefault(row, reasons.misfit(column, value))
        return typed


def _trimmed(buffer: NDArray[np.generic], used: int) -> NDArray[np.generic]:
    """A frame keeps its buffers alive, so one that is mostly unused is not handed on."""
    return buffer[:used].copy() if 2 * used < len(buffer) else buffer[:used]


def _not_utf8(data: bytearray, at: int, end: int, places: NDArray[np.int64]) -> dict[int, str]:
    view, garbled = memoryview(data), {}
    try:
        str(view[at:end], "utf-8")
    except UnicodeDecodeError:
        for row, (start, stop, _) in enumerate(places.tolist()):
            try:
                str(view[start:stop], "utf-8")
            except UnicodeDecodeError as error:
                garbled[row] = reasons.garbled(error)
    return garbled


class CsvScanner(_Scanner):
    def __init__(
        self, columns: Sequence[Column | None], header: Header, options: TextOptions
    ) -> None:
        """`columns` are in the file's order, with None for one that is not read."""
        self._quoting = cells.ALWAYS_QUOTED * header.quotes_all
        self._dialect = ord(header.separator), header.spaced, options.keep_empty_rows
        nulls = USUAL_NULLS if options.null_values is None else options.null_values
        super().__init__(columns, set(nulls), options)

    def _flags(self, column: Column) -> int:
        is_text = _kind(column) == cells.STRING and self._options.null_values is None
        return self._quoting | (0 if is_text else cells.HAS_NULL_WORDS)

    def scan(self, data: bytearray, at: int, end: int, max_rows: int, is_last: bool) -> Scanned:
        def run(scan: int, start: int, stop: int, rows: int) -> tuple[int, int, int]:
            return scan_csv(scan, start, stop, is_last, rows, *self._dialect)

        return self._scan(data, at, end, max_rows, run)


class JsonScanner(_Scanner):
    def __init__(self, columns: Sequence[Column], inferred: bool, options: TextOptions) -> None:
        super().__init__(columns, [column.name for column in columns], options)
        self._object_flags = cells.INFERRED * inferred
        self._nested: dict[str, JsonScanner] = {}
        for record, column in zip(self._plan, columns, strict=False):
            key = json.dumps(column.name, ensure_ascii=False).encode()
            record[cells.NAME // 8], record[cells.NAME_LENGTH // 8] = self._keep(key), len(key)
            if column.members:
                self._nested[column.name] = JsonScanner(column.members, column.inferred, options)

    def _flags(self, column: Column) -> int:
        return _json_tokens(column)

    def scan(
        self, data: bytearray, at: int, end: int, max_rows: int, is_last: bool = True
    ) -> Scanned:
        def run(scan: int, start: int, stop: int, rows: int) -> tuple[int, int, int]:
            return scan_json(scan, start, stop, rows, self._object_flags)

        return self._scan(data, at, end, max_rows, run)

    def _scan_all(self, data: bytearray, end: int) -> tuple[pl.DataFrame, dict[int, str]]:
        frames: list[pl.DataFrame] = []
        faults: dict[int, str] = {}
        at = height = 0
        while at < end or not frames:
            scanned = self.scan(data, at, end, (end - at) // 3 + 1)
            frames.append(scanned.rows)
            faults |= {height + row: reason for row, reason in scanned.faults.items()}
            at, height = scanned.end, height + scanned.rows.height
        return pl.concat(frames, rechunk=True), faults

    def _convert(self, raw: pl.Series, column: Column, faults: dict[int, str]) -> pl.Series:
        """A nested value arrives as its JSON text, which is scanned as a file of its own."""
        if not column.members:
            return super()._convert(raw, column, faults)
        is_struct = column.dtype == pl.Struct
        lines = (raw.fill_null("{}" if is_struct else "[]") + "\n").str.join("").cast(pl.Binary)[0]
        data, end = bytearray(lines + bytes(PADDING)), len(lines)
        counts = np.ones(len(raw), np.int64)
        if not is_struct:
            arrays, data = data, bytearray(4 * end + PADDING)
            source, target = (_address(np.frombuffer(b, np.uint8)) for b in (arrays, data))
            end = spread_arrays(source, len(raw), _address(counts), target) - target
        inner, inner_faults = self._nested[column.name]._scan_all(data, end)
        offsets = np.concatenate([[0], np.cumsum(counts)])
        owners = np.searchsorted(offsets, list(inner_faults), side="right") - 1
        for row, reason in zip(owners.tolist(), inner_faults.values(), strict=True):
            faults.setdefault(row, reasons.within(column, reason))
        if is_struct:
            nested = inner.to_struct()
        else:
            elements = inner.to_series().to_arrow(compat_level=pl.CompatLevel.newest())
            nested = pl.Series(pa.LargeListArray.from_arrays(offsets, elements)).cast(column.dtype)
        return pl.select(pl.when(raw.is_not_null()).then(nested)).to_series()
