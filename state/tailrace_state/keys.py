"""Map a key to its bytes, its hash, its key group and its subtask.

Invariant: the mapping is the same in every process and version, for stored state depends on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from tailrace_core.key_groups import owner_of
from tailrace_state.blobs import Blobs, Spans
from tailrace_state.fields import append_field, from_integers, split_last_field, to_integers
from tailrace_state.index import NO_TIMES, hash_spans, new_slots, probe
from tailrace_state.jit import Array, kernel, plain
from tailrace_state.pointers import shift_right
from tailrace_state.row_codec import Schema, decode_columns, encode_columns


@dataclass(slots=True)
class Keys:
    spans: Spans
    hashes: Array
    """uint64, of the key's bytes alone."""
    groups: Array
    """int32."""
    times: Array = field(default_factory=lambda: NO_TIMES)
    """int64 after `at`, else empty."""

    def __len__(self) -> int:
        return len(self.hashes)

    @staticmethod
    def of(spans: Spans, groups: Array, times: Array = NO_TIMES) -> Keys:
        """Keys from bytes that `encode_keys` once made."""
        return Keys(spans, hashes_of(spans), plain(groups, np.int32), times)

    @staticmethod
    def concat(parts: Sequence[Keys]) -> Keys:
        return Keys(
            Spans.concat([part.spans for part in parts]),
            np.concatenate([part.hashes for part in parts]),
            np.concatenate([part.groups for part in parts]),
            np.concatenate([part.times for part in parts]),
        )

    @property
    def blobs(self) -> Blobs:
        return self.spans.pack()

    def take(self, rows: Array | slice) -> Keys:
        """By positions, a mask, or a slice with no step."""
        times = self.times[rows] if len(self.times) else NO_TIMES
        return Keys(self.spans.take(rows), self.hashes[rows], self.groups[rows], times)

    def decode(self, schema: Schema) -> pl.DataFrame:
        """The leading columns. A suffix reads as one more column, Int64 or Binary."""
        return decode_columns(self.spans, schema)

    def at(self, times: Array) -> Keys:
        """The same keys, each at a time, for a timed table."""
        assert len(times) == len(self), "one time a key"
        return Keys(self.spans, self.hashes, self.groups, plain(times, np.int64))

    def extend(self, suffix: Blobs | Array) -> Keys:
        """Longer keys in the same key groups."""
        assert len(suffix) == len(self), "one suffix a key"
        last = suffix.spans() if isinstance(suffix, Blobs) else from_integers(suffix)
        return Keys.of(append_field(self.spans, last).spans(), self.groups, self.times)

    def split(self) -> tuple[Keys, Blobs]:
        """Undo `extend(blobs)`."""
        heads, suffixes = split_last_field(self.spans)
        return Keys.of(heads, self.groups, self.times), suffixes.pack()

    def split_integers(self) -> tuple[Keys, Array]:
        """Undo `extend(integers)`."""
        heads, suffixes = split_last_field(self.spans)
        return Keys.of(heads, self.groups, self.times), to_integers(suffixes)


def encode_keys(frame: pl.DataFrame, columns: Sequence[str], key_groups: int) -> Keys:
    """Integers of any width are one key, as are 0.0 and -0.0, and all NaNs. Null is a key."""
    series = [frame.get_column(name) for name in columns]
    spans = encode_columns(series, frame.height, canonical=True).spans()
    hashes = hashes_of(spans)
    groups = np.empty(len(spans), np.int32)
    _assign_groups(hashes.view(np.int64), key_groups, groups)
    return Keys(spans, hashes, groups)


def hashes_of(spans: Spans) -> Array:
    hashes = np.empty(len(spans), np.int64)
    hash_spans(spans.words, spans.sizes, hashes)
    return hashes.view(np.uint64)


def distinct(keys: Keys) -> tuple[Array, Array]:
    """Number the keys densely by first appearance, and give each number's first position.

    Equal keys at different times are different.
    """
    count = len(keys)
    seen, seen_times = Spans.empty(count), np.empty(len(keys.times), np.int64)
    ids, firsts = np.empty(count, np.int64), np.empty(count, np.int64)
    held = new_slots(count), seen.words, seen.sizes, seen_times
    wanted = keys.spans.words, keys.spans.sizes, keys.times
    found = probe(*held, 0, *wanted, keys.hashes.view(np.int64), True, ids, firsts)
    return ids, firsts[:found]


def subtask_of(groups: Array, key_groups: int, parallelism: int) -> Array:
    owners: Array = owner_of(groups.astype(np.int32, copy=False), key_groups, parallelism)
    return owners


def group_range(subtask: int, parallelism: int, key_groups: int) -> range:
    """The key groups for which `subtask_of` gives `subtask`."""
    first, end = (-(-index * key_groups // parallelism) for index in (subtask, subtask + 1))
    return range(first, end)


@kernel
def _assign_groups(hashes: Array, key_groups: int, groups: Array) -> None:
    for i in range(len(hashes)):
        groups[i] = shift_right(hashes[i], 32) * key_groups >> 32
