"""Join columns of byte strings into one string a row, and split them again.

A field is its size plus one as a LEB128 number (0 for null), then its bytes. An integer's bytes
are its shortest little-endian two's complement, so its width in memory leaves no trace.

Invariant: splitting reads nothing outside a row, whatever bytes the row holds.
"""

from collections.abc import Sequence

import numpy as np

from tailrace_core.errors import RestoreError
from tailrace_state.blobs import (
    INLINE,
    NULL,
    SLACK,
    Blobs,
    Spans,
    offsets_of,
    span_word,
    write_span,
)
from tailrace_state.jit import Array, kernel, plain
from tailrace_state.pointers import address_of, leading_zeros, load_byte, shift_right, store_byte


def join_fields(columns: Sequence[Spans], rows: int) -> Blobs:
    if len(columns) == 1:
        words, sizes = columns[0].words[None], columns[0].sizes[None]
    else:
        words = np.array([column.words for column in columns], np.int64).reshape(len(columns), rows)
        sizes = np.array([column.sizes for column in columns], np.int32).reshape(words.shape)
    offsets = np.empty(rows + 1, np.int64)
    data = np.empty(_joined_size(sizes) + SLACK, np.uint8)
    _join(words, sizes, data, offsets)
    return Blobs(data[:-SLACK], offsets)


def append_field(rows: Spans, last: Spans) -> Blobs:
    """Each row with one more field."""
    offsets = np.empty(len(rows) + 1, np.int64)
    data = np.empty(int(rows.sizes.sum()) + _joined_size(last.sizes[None]) + SLACK, np.uint8)
    _append(rows.words, rows.sizes, last.words, last.sizes, data, offsets)
    return Blobs(data[:-SLACK], offsets)


def split_fields(rows: Spans, count: int) -> list[Spans]:
    """The first `count` fields of each row. Those that a row lacks are null."""
    words = np.empty((count, len(rows)), np.int64)
    sizes = np.empty((count, len(rows)), np.int32)
    require_intact(_split(rows.words, rows.sizes, words, sizes))
    return [Spans(words[i], sizes[i], rows.owner) for i in range(count)]


def split_last_field(rows: Spans) -> tuple[Spans, Spans]:
    """Each row without its last field, and that field."""
    heads, lasts = Spans.empty(len(rows), rows.owner), Spans.empty(len(rows), rows.owner)
    require_intact(
        _split_last(rows.words, rows.sizes, heads.words, heads.sizes, lasts.words, lasts.sizes)
    )
    return heads, lasts


def split_runs(rows: Spans) -> tuple[Spans, Array]:
    """All fields of all rows, and the offsets at which each row's fields begin among them."""
    counts = np.empty(len(rows), np.int64)
    fields = Spans.empty(0)
    require_intact(_split_runs(rows.words, rows.sizes, counts, fields.words, fields.sizes))
    offsets = offsets_of(counts)
    fields = Spans.empty(offsets[-1], rows.owner)
    _split_runs(rows.words, rows.sizes, counts, fields.words, fields.sizes)
    return fields, offsets


def from_integers(values: Array) -> Spans:
    spans = Spans.empty(len(values))
    _trim(plain(values, np.int64), spans.words, spans.sizes)
    return spans


def from_wide_integers(halves: Array) -> Spans:
    """From the low and high int64 of each: as any integer if the low half says all, else whole."""
    halves = plain(halves).reshape(-1)
    spans = from_integers(halves[::2])
    spans.owner = halves
    _widen(halves, spans.words, spans.sizes)
    return spans


def to_integers(spans: Spans) -> Array:
    """As int64. A null is 0."""
    values = np.empty(len(spans), np.int64)
    require_intact(_extend_sign(spans.words, spans.sizes, values))
    return values


def from_fixed(values: Array) -> Spans:
    """The bytes of each element along the first axis."""
    data = plain(values).reshape(-1).view(np.uint8)
    offsets = np.arange(len(values) + 1) * (len(data) // max(len(values), 1))
    return Blobs(data, offsets).spans()


def to_fixed(spans: Spans, dtype: np.dtype[np.generic]) -> Array:
    require_intact(bool((spans.sizes == dtype.itemsize).all()))
    return np.frombuffer(spans.pack().data.data, dtype)


def require_intact(intact: bool) -> None:
    if not intact:
        raise RestoreError(
            "Stored state is damaged, or was written for other column types. "
            "Restore an earlier checkpoint, or start the job without this state."
        )


@kernel
def _joined_size(sizes: Array) -> int:
    total = 0
    for column in range(sizes.shape[0]):
        for row in range(sizes.shape[1]):
            size = sizes[column, row]
            total += 1 + size * (size > 0)
            if size >= 127:
                total += (63 - leading_zeros(size + 1)) // 7
    return total


@kernel
def _write_field(target: int, word: int, size: int) -> int:
    """Returns where it ends."""
    header = size + 1
    while header >= 128:
        store_byte(target, header | 128)
        header >>= 7
        target += 1
    store_byte(target, header)
    write_span(target + 1, word, size)
    return target + 1 + size * (size > 0)


@kernel
def _append(
    words: Array, sizes: Array, lasts: Array, last_sizes: Array, data: Array, offsets: Array
) -> None:
    start = target = address_of(data)
    offsets[0] = 0
    for row in range(len(words)):
        write_span(target, words[row], sizes[row])
        target = _write_field(target + sizes[row], lasts[row], last_sizes[row])
        offsets[row + 1] = target - start


@kernel
def _join(words: Array, sizes: Array, data: Array, offsets: Array) -> None:
    start = target = address_of(data)
    offsets[0] = 0
    for row in range(words.shape[1]):
        for column in range(words.shape[0]):
            target = _write_field(target, words[column, row], sizes[column, row])
        offsets[row + 1] = target - start


@kernel
def start_of(words: Array, sizes: Array, row: int) -> int:
    return address_of(words) + 8 * row if sizes[row] <= INLINE else words[row]


@kernel
def _read_field(at: int, end: int) -> tuple[int, int, int]:
    """The word and size of the field at `at`, and where it ends: past `end` if it is damaged."""
    header = shift = 0
    while at < end and shift < 35:
        byte = load_byte(at)
        at += 1
        header |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            after = at + header - (header > 0)
            if after > end:
                break
            return span_word(at, header - 1), header - 1, after
    return 0, NULL, end + 1


@kernel
def _split(row_words: Array, row_sizes: Array, words: Array, sizes: Array) -> bool:
    for row in range(len(row_words)):
        at = start_of(row_words, row_sizes, row)
        end = at + row_sizes[row]
        for column in range(words.shape[0]):
            word, size = 0, NULL
            if at < end:
                word, size, at = _read_field(at, end)
                if at > end:
                    return False
            words[column, row] = word
            sizes[column, row] = size
    return True


@kernel
def _split_last(
    words: Array, sizes: Array, heads: Array, head_sizes: Array, lasts: Array, last_sizes: Array
) -> bool:
    for row in range(len(words)):
        start = at = start_of(words, sizes, row)
        end = start + sizes[row]
        while True:
            word, size, after = _read_field(at, end)
            if after > end:
                return False
            if after == end:
                break
            at = after
        heads[row] = span_word(start, at - start)
        head_sizes[row] = at - start
        lasts[row] = word
        last_sizes[row] = size
    return True


@kernel
def _split_runs(rows: Array, row_sizes: Array, counts: Array, words: Array, sizes: Array) -> bool:
    found = 0
    for row in range(len(rows)):
        at = start_of(rows, row_sizes, row)
        end = at + row_sizes[row]
        counts[row] = 0
        while at < end:
            word, size, at = _read_field(at, end)
            if at > end:
                return False
            if found < len(words):
                words[found] = word
                sizes[found] = size
            found += 1
            counts[row] += 1
    return True


@kernel
def _trim(values: Array, words: Array, sizes: Array) -> None:
    for i in range(len(values)):
        value = values[i]
        size = (72 - leading_zeros(value ^ (value >> 63))) >> 3
        words[i] = value & shift_right(-1, 64 - 8 * size)
        sizes[i] = size


@kernel
def _widen(halves: Array, words: Array, sizes: Array) -> None:
    for i in range(len(words)):
        fits = halves[2 * i + 1] == halves[2 * i] >> 63
        words[i] = words[i] if fits else address_of(halves) + 16 * i
        sizes[i] = sizes[i] if fits else 16


@kernel
def _extend_sign(words: Array, sizes: Array, values: Array) -> bool:
    for i in range(len(words)):
        if sizes[i] > INLINE:
            return False
        spare = 64 - 8 * sizes[i]
        values[i] = (words[i] << spare) >> spare if sizes[i] > 0 else 0
    return True
