"""Settle a source's layout as the job is built, from the start of its first files.

Invariant: only a bounded sample is read, and plain files load neither Numba, pyarrow nor DuckDB.
"""

import io
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import polars as pl

from tailrace_connectors.files import hive
from tailrace_connectors.files.formats import MAX_NESTING, Format, UnfinishedError, codec_of
from tailrace_connectors.files.header import Head, match_names, read_rows
from tailrace_connectors.files.inference import (
    explain_text,
    has_decimal_commas,
    infer_fields,
    infer_from_text,
    refuse_points_in_doubt,
)
from tailrace_connectors.files.layout import Column, Layout, TextOptions, declared_column
from tailrace_connectors.files.lines import ENCODING_CURE, Lines
from tailrace_connectors.files.listing import InputFile
from tailrace_connectors.files.tables import read_table_schema
from tailrace_connectors.files.values import is_readable_as_text
from tailrace_core.errors import DataError, JobBuildError
from tailrace_core.storage import Storage

SAMPLE_BYTES = 512 << 10
_SAMPLE_FILES = 16


def settle_layout(
    storage: Storage,
    files: Sequence[InputFile],
    format: Format,
    schema: pl.Schema | None,
    options: TextOptions,
    watched: bool,
) -> Layout:
    paths = [file.below if schema is None else file.info.url for file in files] or [""]
    folders = [hive.partition_values(path) for path in {p.rpartition("/")[0] + "/" for p in paths}]
    keys = [key for key in hive.partition_values(paths[0]) if all(key in f for f in folders)]
    declared = None if schema is None else [declared_column(*item) for item in schema.items()]
    stored = declared and [column for column in declared if column.name not in keys]
    if stored == []:
        raise JobBuildError("schema= must name at least one column that the files hold.")

    separator = options.separator or ","
    samples = _samples(storage, files, options, format == "csv", watched)
    if format == "csv":
        columns, separator = _csv_columns(samples, stored, options)
    elif format == "jsonl":
        columns = _json_columns(samples, stored, options)
    else:
        columns = _table_columns(storage, files, format, stored, watched)
    if not columns:
        raise JobBuildError(
            f"Cannot tell the columns of {files[0].info.url}: there is no data to tell them by. "
            "Give schema=."
        )

    if declared is None:
        names = {column.name for column in columns}
        texts = (pl.Series(key, [f[key] for f in folders], pl.String) for key in keys)
        partitions = [_partition_column(text) for text in texts if text.name not in names]
        schema = pl.Schema({column.name: column.dtype for column in (*columns, *partitions)})
    else:
        partitions = [column for column in declared if column.name in keys]
    assert schema is not None
    inferred = declared is None
    return Layout(
        format, tuple(columns), tuple(partitions), schema, inferred, options, separator, watched
    )


def _partition_column(text: pl.Series) -> Column:
    column = infer_from_text(text, TextOptions(null_values=(), decimal_comma=False))
    is_plain = (text == text.str.strip_chars(" ")).all() and (text != "").all()
    return column if is_plain else Column(text.name, pl.String(), inferred=True)


def _samples(
    storage: Storage, files: Sequence[InputFile], options: TextOptions, lone_cr: bool, watched: bool
) -> Iterator[Lines]:
    left = SAMPLE_BYTES
    for file in islice((file.info for file in files if file.info.size), _SAMPLE_FILES):
        try:
            with storage.open_read(file.url) as stream:
                lines = Lines(stream, file.url, file.size, options.encoding, lone_cr, watched)
                lines.start(max(left, SAMPLE_BYTES // 8))
        except UnfinishedError, FileNotFoundError:
            if watched:
                continue
            raise
        yield lines
        left -= lines.end
        if left < SAMPLE_BYTES // 8:
            return


def check_readable(columns: Sequence[Column], format: Format) -> None:
    for column in columns:
        if column.members and format == "jsonl":
            check_readable(column.members, format)
        elif not is_readable_as_text(column.dtype):
            raise JobBuildError(
                f"schema=: {column.name!r} has type {column.dtype}, which {format} files cannot "
                "hold. Read it as pl.String and convert it with an expression."
            )


def _csv_columns(
    samples: Iterator[Lines], declared: list[Column] | None, options: TextOptions
) -> tuple[Sequence[Column], str]:
    check_readable(declared or (), "csv")
    cells: dict[str, list[str]] = {column.name: [] for column in declared or ()}
    separator = None
    for lines in samples:
        head = Head(lines, options)
        if head.is_empty():
            continue
        try:
            wanted = list(cells)
            header = (
                head.header_with(wanted, separator or head.separator()) if cells else head.header()
            )
        except UnfinishedError:
            if lines.growing:
                continue
            raise
        cells = cells or {name: [] for name in header.names}
        separator = separator or header.separator
        if declared and not any(map(_is_fractional, declared)):
            break
        body = lines.data[lines.at + header.length : lines.end].decode(errors="replace")
        rows = read_rows(io.StringIO(body, newline=""), header.separator, header.spaced)
        table = [row for row in rows if len(row) == len(header.names)]
        for name, index in match_names(header.names, list(cells)).items():
            cells[name] += [row[index] for row in table]

    texts = [pl.Series(name, values, pl.String) for name, values in cells.items()]
    columns = declared or [infer_from_text(text, options) for text in texts]
    separator = separator or options.separator or ","
    for index, (column, text) in enumerate(zip(columns, texts, strict=True)):
        if _is_fractional(column):
            columns[index] = replace(column, decimal_comma=has_decimal_commas(text, options))
            if separator == ";":
                refuse_points_in_doubt(text, options)
        elif column.inferred and column.dtype == pl.String and (why := explain_text(text, options)):
            logging.getLogger(__name__).warning(why)
    return columns, separator


def _is_fractional(column: Column) -> bool:
    return column.dtype.is_float() or column.dtype.is_decimal()


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [v for v in level if isinstance(v, dict | list)]:
        depth += 1
        level = [inner for v in level for inner in (v.values() if isinstance(v, dict) else v)]
    return depth


def json_object(text: str) -> dict[str, Any] | None:
    """None for text that the scanner would not take either, which is left for it to report."""
    try:
        value = json.loads(text)
        if "\\u" in text:
            json.dumps(value, ensure_ascii=False).encode()  # Refuses half a surrogate pair.
    except ValueError, RecursionError:
        return None
    is_shallow = text.count("{") + text.count("[") <= MAX_NESTING or _depth(value) <= MAX_NESTING
    return value if isinstance(value, dict) and is_shallow else None


def _json_objects(lines: Lines) -> list[dict[str, Any]]:
    text = lines.data[lines.at : lines.end].decode(errors="replace")
    objects = [value for value in map(json_object, text.split("\n")) if value is not None]
    if "\0" in text[:2]:
        raise DataError(f"{lines.url} does not start with UTF-8 text. {ENCODING_CURE}")
    first = text.lstrip().partition("\n")[0].strip()
    if first in ("[", "{") or (first.startswith("[") and not objects):
        raise DataError(
            f"{lines.url} is one JSON document, not JSON Lines, which has one object on each "
            "line. Convert it, for example with jq -c '.[]' for an array or jq -c . for objects."
        )
    return objects


def _json_columns(
    samples: Iterator[Lines], declared: list[Column] | None, options: TextOptions
) -> Sequence[Column]:
    check_readable(declared or (), "jsonl")
    objects: list[dict[str, Any]] = []
    unread = None
    for lines in samples:
        objects += _json_objects(lines)
        unread = unread or (lines if lines.data[lines.at : lines.end].strip() else None)
    if declared is None:
        if unread and not objects:
            raise DataError(
                f"{unread.url}, line 1: no line near the start is a JSON object nested at most "
                f"{MAX_NESTING} deep and ended by LF or CRLF. Correct the file, or give format=."
            )
        return infer_fields(objects, options)
    check_spelling(objects, declared)
    return declared


def check_spelling(objects: Sequence[dict[str, Any]], declared: Sequence[Column]) -> None:
    names = list(set().union(*objects))
    for name, index in match_names(names, [column.name for column in declared]).items():
        if names[index] != name:
            raise JobBuildError(
                f"schema= names {name!r}, but the data spells it {names[index]!r}, so it would "
                "always be null. JSON fields match by their exact names."
            )


def _table_columns(
    storage: Storage,
    files: Sequence[InputFile],
    format: Format,
    declared: list[Column] | None,
    watched: bool,
) -> Sequence[Column]:
    if files and codec_of(first := files[0].info.url):
        raise JobBuildError(f"{first}: {format} files cannot be read compressed. Unpack it.")
    if declared:
        return declared
    types: dict[str, pl.DataType] = {}
    for file in files[:_SAMPLE_FILES]:
        try:
            schema = read_table_schema(storage, file.info, format)
        except UnfinishedError, FileNotFoundError:
            if watched:
                continue
            raise
        for name, dtype in schema.items():
            if types.get(name, pl.Null) == pl.Null:
                types[name] = dtype
        if pl.Null() not in types.values():
            break
    return [Column(name, dtype, inferred=True) for name, dtype in types.items()]
