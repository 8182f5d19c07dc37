"""Turn values, as a query prints them or as the binlog stores them, into typed columns.

Invariant: both forms are brought to one, and finished by the same code, so that a value is the
same from the first copy and from the log.
"""

import codecs
from collections.abc import Sequence

import numpy as np
import polars as pl

from tailrace_connectors.cdc.cells import Cells
from tailrace_connectors.cdc.unreadable import Unreadable, typed_frame
from tailrace_connectors.mysql import times
from tailrace_connectors.mysql.binary_json import print_json
from tailrace_connectors.mysql.column_types import CALENDAR, CODECS, INTEGERS, UTF8, natural_type
from tailrace_connectors.mysql.decimals import print_decimals
from tailrace_connectors.mysql.packets import big, little
from tailrace_connectors.mysql.table_map import LoggedColumn
from tailrace_connectors.mysql.tables import Column, MySQLTable
from tailrace_core.errors import DataError
from tailrace_state.jit import Array, kernel

_ASCII = "".join(map(chr, range(128)))


def copied_rows(table: MySQLTable, cells: Cells) -> pl.DataFrame:
    return typed_frame(
        table, cells, table.schema, lambda i: _copied(table, table.columns[i], cells, i)
    )


def logged_rows(table: MySQLTable, logged: Sequence[LoggedColumn], cells: Cells) -> pl.DataFrame:
    """`logged` describes the table's columns, in their order."""
    return typed_frame(
        table, cells, table.schema, lambda i: _logged(table, table.columns[i], logged[i], cells, i)
    )


def _copied(table: MySQLTable, column: Column, cells: Cells, index: int) -> pl.Series:
    spans = cells.data, cells.starts[index], cells.sizes[index]
    if column.type == "bit":
        return _present(_words(*spans, True).view(np.uint64), spans[2])
    if column.type == "time":
        return _present(times.parse_durations(*spans), spans[2])
    if column.type in (*CALENDAR, "timestamp"):
        return times.to_series(table, column, *times.parse_moments(*spans), spans[2])
    if column.type in (*INTEGERS, "year", "float", "double", "decimal"):
        # The double that was printed is exact; read as a float, it would be rounded twice.
        return cells.text(index).cast(pl.Float64 if column.type == "float" else str)
    return _from_bytes(table, column, cells.binary(index))


def _logged(
    table: MySQLTable, column: Column, logged: LoggedColumn, cells: Cells, index: int
) -> pl.Series:
    kind, sizes = column.type, cells.sizes[index]
    spans = cells.data, cells.starts[index], sizes
    if kind == "decimal":
        return print_decimals(*spans, *column.digits).text(0)
    if kind == "json":
        return _from_bytes(table, column, print_json(*spans).binary(0))
    if logged.prefix:
        if not column.charset and kind in ("binary", "uuid", "inet4", "inet6"):
            return _from_bytes(table, column, _padded(*spans, logged.size).binary(0))
        return _from_bytes(table, column, cells.binary(index))
    words = _words(*spans, kind in ("bit", "datetime", "timestamp", "time"))
    if kind in CALENDAR:
        return times.to_series(table, column, *times.unpack_moments(words, logged.size), sizes)
    if kind == "timestamp":
        micros = times.unpack_timestamps(words, logged.size)
        return _present(micros, np.where(micros == 0, -1, sizes))
    if kind in ("enum", "set"):
        return _labelled(table, column, logged.labels, _present(words.view(np.uint64), sizes))
    if kind == "time":
        words = times.unpack_durations(words, logged.size)
    elif kind == "year":
        words = np.where(words == 0, 0, words + 1900)
    elif kind in ("float", "double"):
        words = words.astype(f"i{logged.size}").view(f"f{logged.size}")
    elif natural_type(column).is_signed_integer():
        spare_bits = 64 - 8 * logged.size
        words = words << spare_bits >> spare_bits
    else:
        words = words.view(np.uint64)
    return _present(words, sizes)


def _present(values: Array, sizes: Array) -> pl.Series:
    return pl.Series(values).scatter(np.flatnonzero(sizes < 0), None)


def _labelled(
    table: MySQLTable, column: Column, labels: Sequence[bytes], numbers: pl.Series
) -> pl.Series:
    try:
        names = _from_bytes(table, column, pl.Series([b"", *labels], dtype=pl.Binary))
    except Unreadable as found:
        raise DataError(str(found)) from None  # The fault is the column's, and no row's.
    if column.type == "enum":
        return names.gather(numbers)
    members, masks = names.to_list()[1:], numbers.drop_nulls().unique()
    texts = [",".join(m for bit, m in enumerate(members) if mask >> bit & 1) for mask in masks]
    return numbers.replace_strict(masks, pl.Series(texts, dtype=pl.String), return_dtype=pl.String)


def _from_bytes(table: MySQLTable, column: Column, values: pl.Series) -> pl.Series:
    if natural_type(column) == pl.Binary:
        return values
    if column.type == "uuid":
        return values.bin.encode("hex").str.replace("(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-")
    try:
        return values.cast(str) if column.charset in UTF8 else _transcode(column, values)
    except UnicodeDecodeError, pl.exceptions.ComputeError:
        invalid = {
            row: "0x" + value.hex()
            for row, value in enumerate(values)
            if value and _decode(column, value, "ignore") != _decode(column, value, "replace")
        }
        message = (
            f"The column {column.name!r} of {table.name} has bytes that are not valid "
            f"{column.charset or 'UTF-8'}. Correct them or omit the column with columns=, and run "
            "with --fresh."
        )
        raise Unreadable(message, np.array([*invalid]), [*invalid.values()]) from None


def _decode(column: Column, value: bytes, errors: str = "strict") -> str:
    if column.alphabet:
        return codecs.charmap_decode(value, errors, column.alphabet)[0]
    return value.decode("utf-8" if column.charset in UTF8 else CODECS[column.charset], errors)


def _transcode(column: Column, values: pl.Series) -> pl.Series:
    foreign = values.is_not_null()
    if column.alphabet.startswith(_ASCII):
        foreign &= values.bin.encode("hex").str.contains("^(?:[0-7].)*[89a-f]")
    rows = foreign.arg_true()
    texts = [_decode(column, value) for value in values.gather(rows).to_list()]
    ascii_only = pl.select(pl.when(~foreign).then(values)).to_series().cast(str)
    return ascii_only.scatter(rows, pl.Series(texts, dtype=pl.String))


def _padded(data: Array, starts: Array, sizes: Array, width: int) -> Cells:
    """The log leaves out the zeros that end a value of fixed width."""
    places = np.arange(width)
    given = places < sizes[:, None]
    padded = np.zeros(given.shape, np.uint8)
    padded[given] = data[(starts[:, None] + places)[given]]
    offsets = np.arange(len(sizes), dtype=np.int32) * np.int32(width)
    return Cells(padded.ravel(), offsets[None], np.where(sizes < 0, sizes, np.int32(width))[None])


@kernel
def _words(data: Array, starts: Array, sizes: Array, big_endian: bool) -> Array:
    words = np.zeros(len(sizes), np.int64)
    for i in range(len(sizes)):
        size = min(sizes[i], 8)
        words[i] = big(data, starts[i], size) if big_endian else little(data, starts[i], size)
    return words
