"""Turn the rows of a frame into byte strings and back, a column at a time.

Invariant: equal rows give equal bytes, in every process and version; decoding gives back exactly
what was encoded. The bytes are part of the stored format.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from tailrace_core.errors import DataError
from tailrace_state.blobs import INLINE, NULL, Blobs, Spans, offsets_of
from tailrace_state.fields import (
    from_integers,
    from_wide_integers,
    join_fields,
    require_intact,
    split_fields,
    split_runs,
    to_fixed,
    to_integers,
)
from tailrace_state.jit import Array

Schema = Mapping[str, Any]
_WIDE = (pl.UInt64, pl.Int128, pl.UInt128, pl.Decimal)
_TEXT = (pl.Categorical, pl.Enum)


def encode_rows(frame: pl.DataFrame) -> Blobs:
    return encode_columns(frame.get_columns(), frame.height, canonical=False)


def decode_rows(blobs: Blobs, schema: Schema) -> pl.DataFrame:
    return decode_columns(blobs.spans(), schema)


def encode_columns(columns: Sequence[pl.Series], rows: int, *, canonical: bool) -> Blobs:
    """With `canonical`, -0.0 is written as 0.0. All NaNs are always written as one."""
    return join_fields([_encode(column, canonical) for column in columns], rows)


def decode_columns(rows: Spans, schema: Schema) -> pl.DataFrame:
    fields = split_fields(rows, len(schema))
    try:
        columns = [
            _decode(field, dtype() if isinstance(dtype, type) else dtype).alias(name)
            for field, (name, dtype) in zip(fields, schema.items(), strict=True)
        ]
    except pl.exceptions.ComputeError, pl.exceptions.InvalidOperationError:
        require_intact(False)
    return pl.DataFrame(columns) if columns else pl.DataFrame(height=len(rows))


def _encode(column: pl.Series, canonical: bool) -> Spans:
    # Many methods of a Series select it by name, and would take "^k$" or "*" for a pattern.
    series, dtype = column.alias(""), column.dtype
    if isinstance(dtype, pl.String | pl.Binary):
        return Spans.from_series(series)
    if isinstance(dtype, _TEXT):
        return Spans.from_series(series.cast(pl.String))
    if isinstance(dtype, _WIDE):
        spans = _encode_wide(series)
    elif dtype.is_integer() or dtype.is_temporal() or isinstance(dtype, pl.Boolean | pl.Null):
        spans = from_integers(_without_nulls(series.to_physical()).to_numpy())
    elif dtype.is_float():
        values = series.to_numpy().astype(np.float64, copy=False)
        values = np.where(np.isnan(values), np.nan, values)
        words = (values + 0.0 if canonical else values).view(np.int64)
        spans = Spans(words, np.full(len(words), 8, np.int32))
    elif isinstance(dtype, pl.Struct):
        fields = series.struct.unnest().get_columns()
        spans = encode_columns(fields, len(series), canonical=canonical).spans()
    elif isinstance(dtype, pl.List | pl.Array):
        lists = series.arr.to_list() if isinstance(dtype, pl.Array) else series
        lengths = lists.list.len().fill_null(0).to_numpy()
        items = lists.explode(empty_as_null=False, keep_nulls=False)
        packed = encode_columns([items], len(items), canonical=canonical)
        spans = Blobs(packed.data, packed.offsets[offsets_of(lengths)]).spans()
    else:
        raise DataError(
            f"Column {column.name!r} has type {dtype}, which cannot be kept in state. "
            "Convert it to a number, a string, bytes, a list or a struct."
        )
    if series.has_nulls():
        spans.sizes[series.is_null().to_numpy()] = NULL
    return spans


def _encode_wide(series: pl.Series) -> Spans:
    halves = np.zeros((len(series), 2), np.int64)
    if isinstance(series.dtype, pl.UInt64):
        halves[:, 0] = _without_nulls(series).to_numpy().view(np.int64)
    elif isinstance(series.dtype, pl.Decimal) and len(series):
        array = series.to_arrow()
        values = np.frombuffer(array.buffers()[1], np.int64, halves.size, 16 * array.offset)
        halves = values.reshape(-1, 2)
    else:
        # Arrow has no 128-bit integers.
        low = _without_nulls(series.to_physical())
        for half, numbers in enumerate((low, low // pl.Series([2**64], dtype=low.dtype))):
            halves[:, half] = numbers.cast(pl.Int64, wrap_numerical=True).to_numpy()
    return from_wide_integers(halves)


def _without_nulls(numbers: pl.Series) -> pl.Series:
    if not numbers.has_nulls():
        return numbers
    return (numbers if numbers.dtype.is_integer() else numbers.cast(pl.Int8)).fill_null(0)


def _decode(spans: Spans, dtype: pl.DataType) -> pl.Series:
    present = spans.sizes != NULL
    if isinstance(dtype, pl.Null):
        return pl.Series(dtype=pl.Null).extend_constant(None, len(spans))
    if isinstance(dtype, pl.Binary):
        return spans.pack().to_series(validity=_validity(present))
    if isinstance(dtype, (pl.String, *_TEXT)):
        return _decode(spans, pl.Binary()).cast(pl.String).cast(dtype)
    if isinstance(dtype, _WIDE):
        series = _decode_wide(spans, dtype)
    elif dtype.is_float():
        require_intact(bool((spans.sizes[present] == 8).all()))
        series = pl.Series(spans.words.view(np.float64).copy()).cast(dtype)
    elif isinstance(dtype, pl.Struct):
        series = decode_columns(spans, dtype.to_schema()).to_struct()
    elif isinstance(dtype, pl.List | pl.Array):
        fields, offsets = split_runs(spans)
        inner: Any = dtype.inner
        items = _decode(fields, inner() if isinstance(inner, type) else inner)
        series = _cut_into_lists(items, offsets)
    else:
        series = pl.Series(to_integers(spans)).cast(dtype)
    if not present.all():
        series = series.gather(pl.Series(np.arange(len(spans))).set(pl.Series(~present), None))
    return series.cast(dtype) if isinstance(dtype, pl.Array) else series


def _decode_wide(spans: Spans, dtype: pl.DataType) -> pl.Series:
    wide = spans.sizes > INLINE
    halves = np.empty((len(spans), 2), np.int64)
    halves[:, 0] = to_integers(Spans(spans.words, np.where(wide, np.int32(0), spans.sizes)))
    halves[:, 1] = halves[:, 0] >> 63
    halves[wide] = to_fixed(spans.take(wide), np.dtype((np.int64, 2)))
    if isinstance(dtype, pl.Decimal):
        kind = pa.decimal128(dtype.precision or 38, dtype.scale)
        return pl.Series(pa.Array.from_buffers(kind, len(spans), [None, pa.py_buffer(halves)]))
    low = pl.Series(halves[:, 0].astype(np.uint64))
    if isinstance(dtype, pl.UInt64):
        return low
    high = pl.Series(halves[:, 1].astype(np.int64 if dtype.is_signed_integer() else np.uint64))
    return high.cast(dtype) * pl.Series([2**64], dtype=dtype) + low.cast(dtype)


def _cut_into_lists(items: pl.Series, offsets: Array) -> pl.Series:
    # Only positions pass through Arrow, which lacks some of Polars' types.
    positions = pl.Series(pa.LargeListArray.from_arrays(offsets, np.arange(len(items))))
    return positions.list.eval(pl.lit(items).gather(pl.element()))


def _validity(present: Array) -> Any:
    return None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
