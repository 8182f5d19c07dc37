"""Columns of byte strings: packed end to end (`Blobs`), or wherever they lie (`Spans`).

Invariant: neither is changed once made, and a `Spans` keeps alive all that it points into.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import polars as pl
import pyarrow as pa

from tailrace_state.jit import Array, kernel, plain
from tailrace_state.pointers import address_of, copy_bytes, load_half, load_short, store_word

INLINE = 8
"""A string of up to this many bytes is held in its span's word, padded with zeros."""
NULL = -1
"""The size of a span that holds no value."""
SLACK = 8
"""Spare bytes at the end of a buffer, so that a kernel can write a short string as one word."""


class Blobs:
    """String `i` is `data[offsets[i]:offsets[i + 1]]`."""

    __slots__ = ("data", "offsets")

    def __init__(self, data: Array, offsets: Array) -> None:
        self.data = plain(data, np.uint8)
        self.offsets = plain(offsets, np.int64)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return int(self.offsets[-1] - self.offsets[0])

    @staticmethod
    def from_list(values: Sequence[bytes]) -> Blobs:
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        return Blobs(np.frombuffer(b"".join(values), np.uint8), offsets_of(sizes))

    @staticmethod
    def from_series(series: pl.Series) -> Blobs:
        """From a Binary or String column. A null becomes an empty string."""
        return Spans.from_series(series).pack()

    @staticmethod
    def concat(parts: Sequence[Blobs]) -> Blobs:
        return Spans.concat([part.spans() for part in parts]).pack()

    def take(self, rows: Array) -> Blobs:
        starts, ends = self.offsets[:-1][rows], self.offsets[1:][rows]
        return Spans.within(self.data, starts, ends).pack()

    def spans(self) -> Spans:
        return Spans.within(self.data, self.offsets[:-1], self.offsets[1:])

    def to_arrow(self, validity: Any = None) -> Any:
        buffers = [validity, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)

    def to_list(self) -> list[bytes]:
        return cast(list[bytes], self.to_arrow().to_numpy(zero_copy_only=False).tolist())

    def to_series(self, name: str = "", validity: Any = None) -> pl.Series:
        # Shown an Arrow array as such, Polars imports pyarrow.compute, which takes each slot 0.1 s.
        array = SimpleNamespace(__arrow_c_array__=self.to_arrow(validity).__arrow_c_array__)
        return pl.Series(array).alias(name)


@dataclass(slots=True)
class Spans:
    """Each string as a size (int32) and a word (int64): its bytes if short, else their address."""

    words: Array
    sizes: Array
    owner: object = None

    def __len__(self) -> int:
        return len(self.words)

    @staticmethod
    def empty(count: int, owner: object = None) -> Spans:
        return Spans(np.empty(count, np.int64), np.empty(count, np.int32), owner)

    @staticmethod
    def within(data: Array, starts: Array, ends: Array) -> Spans:
        spans = Spans.empty(len(starts), data)
        if not _point_into(data, starts, ends, spans.words, spans.sizes):
            raise ValueError("a value lies outside its buffer, or is larger than 2 GB")
        return spans

    @staticmethod
    def from_series(series: pl.Series) -> Spans:
        array = series.to_arrow(compat_level=pl.CompatLevel.newest())
        spans = Spans.empty(len(array), array)
        spans.sizes.fill(0)
        if len(array):
            validity, views, *heaps = array.buffers()
            if array.null_count:
                bits = np.frombuffer(validity, np.uint8)[array.offset // 8 :]
                skipped = array.offset % 8
                valid = np.unpackbits(bits, count=skipped + len(array), bitorder="little")
                spans.sizes[valid[skipped:] == 0] = NULL
            addresses = np.array([heap.address if heap else 0 for heap in heaps], np.int64)
            _read_views(views.address + 16 * array.offset, addresses, spans.words, spans.sizes)
        return spans

    @staticmethod
    def concat(parts: Sequence[Spans]) -> Spans:
        words = np.concatenate([part.words for part in parts])
        sizes = np.concatenate([part.sizes for part in parts])
        return Spans(words, sizes, [part.owner for part in parts])

    def take(self, rows: Array | slice) -> Spans:
        return Spans(self.words[rows], self.sizes[rows], self.owner)

    def pack(self) -> Blobs:
        offsets = offsets_of(np.maximum(self.sizes, 0))
        data = np.empty(offsets[-1] + SLACK, np.uint8)
        _pack(self.words, self.sizes, data)
        return Blobs(data[:-SLACK], offsets)


def offsets_of(sizes: Array) -> Array:
    offsets = np.empty(len(sizes) + 1, np.int64)
    offsets[0] = 0
    offsets[1:] = sizes
    return offsets.cumsum(out=offsets)


@kernel
def span_word(address: int, size: int) -> int:
    return load_short(address, size) if size <= INLINE else address


@kernel
def write_span(target: int, word: int, size: int) -> None:
    """May overwrite up to `SLACK` bytes after the string."""
    if size <= INLINE:
        store_word(target, word)
    else:
        copy_bytes(target, word, size)


@kernel
def _point_into(data: Array, starts: Array, ends: Array, words: Array, sizes: Array) -> bool:
    for i in range(len(starts)):
        size = ends[i] - starts[i]
        if starts[i] < 0 or ends[i] < starts[i] or ends[i] > len(data) or size >> 31:
            return False
        words[i] = span_word(address_of(data) + starts[i], size)
        sizes[i] = size
    return True


@kernel
def _read_views(views: int, heaps: Array, words: Array, sizes: Array) -> None:
    """Arrow's view is a size, then up to 12 bytes, or else a prefix, a buffer and an offset."""
    for i in range(len(words)):
        if sizes[i] == NULL:
            words[i] = 0
            continue
        view = views + 16 * i
        size = load_half(view)
        address = view + 4 if size <= 12 else heaps[load_half(view + 8)] + load_half(view + 12)
        words[i] = span_word(address, size)
        sizes[i] = size


@kernel
def _pack(words: Array, sizes: Array, data: Array) -> None:
    target = address_of(data)
    for i in range(len(words)):
        if sizes[i] > 0:
            write_span(target, words[i], sizes[i])
            target += sizes[i]
