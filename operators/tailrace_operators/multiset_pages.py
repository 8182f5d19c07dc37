"""The stored form of a multiset: pages of members, placed by linear hashing.

Invariant: `hash_members`, `page_of` and the entry layout are part of the checkpoint format. An
entry is a header (count, stamp, hash, length) followed by the member's bytes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailrace_operators.runs import Ints
from tailrace_state.blobs import Blobs
from tailrace_state.jit import kernel

Bytes = NDArray[np.uint8]

_COUNT, _STAMP, _HASH, _LENGTH, _HEADER = 0, 8, 16, 20, 24


@dataclass(frozen=True, slots=True)
class Entries:
    """The members of some pages. `pages` counts within the pages that were unpacked."""

    pages: Ints
    counts: Ints
    stamps: Ints
    hashes: Ints
    members: Blobs

    @staticmethod
    def unpack(pages: Blobs) -> Entries:
        fields, data, offsets = _unpack(pages.data, pages.offsets)
        return Entries(fields[0], fields[1], fields[2], fields[3], Blobs(data, offsets))

    def pack(self, pages: int) -> Blobs:
        """That many pages, without the entries whose count is zero."""
        fields = (self.pages, self.counts, self.stamps, self.hashes)
        return Blobs(*_pack(pages, *fields, self.members.data, self.members.offsets))

    def locate(self, pages: Ints, hashes: Ints, members: Blobs) -> Ints:
        """The entry that holds each member, or -1. For entries in the order `unpack` gave."""
        starts = np.cumsum(np.bincount(self.pages + 1, minlength=pages.max(initial=0) + 2))
        ours = (self.hashes, self.members.data, self.members.offsets)
        return _locate(starts, *ours, pages, hashes, members.data, members.offsets)

    def followed_by(self, other: Entries) -> Entries:
        return Entries(
            np.concatenate([self.pages, other.pages]),
            np.concatenate([self.counts, other.counts]),
            np.concatenate([self.stamps, other.stamps]),
            np.concatenate([self.hashes, other.hashes]),
            Blobs.concat([self.members, other.members]),
        )


def hash_members(members: Blobs) -> Ints:
    return _hash_members(members.data, members.offsets)


@kernel
def page_of(hashes: Ints, pages: Ints) -> Ints:
    """Where each hash lives among that many pages. One more page takes from only one other."""
    numbers = np.empty(len(hashes), np.int64)
    for i in range(len(hashes)):
        span = 1
        while span < pages[i]:
            span *= 2
        number = hashes[i] & (span - 1)
        numbers[i] = number if number < pages[i] else number - span // 2
    return numbers


@kernel
def _hash_members(data: Bytes, offsets: Ints) -> Ints:
    hashes = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(hashes)):
        value = np.uint64(0xCBF29CE484222325)
        for at in range(offsets[i], offsets[i + 1]):
            value = (value ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
        # FNV-1a alone leaves the low bits, which pick the page, poorly mixed.
        value = (value ^ (value >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        hashes[i] = np.int64(value >> np.uint64(32))
    return hashes


@kernel
def _get(data: Bytes, at: int, width: int) -> Any:
    value = np.int64(0)
    for byte in range(width):
        value |= np.int64(data[np.uint64(at + byte)]) << (8 * byte)
    return value


@kernel
def _put(data: Bytes, at: int, width: int, value: int) -> None:
    for byte in range(width):
        data[np.uint64(at + byte)] = (value >> (8 * byte)) & 0xFF


@kernel
def _copy(source: Bytes, start: int, target: Bytes, at: int, length: int) -> None:
    # Unsigned indices spare Numba the check for negative ones, so the loop is vectorised.
    for byte in range(length):
        target[np.uint64(at + byte)] = source[np.uint64(start + byte)]


@kernel
def _unpack(data: Bytes, offsets: Ints) -> tuple[Ints, Bytes, Ints]:
    entries, at = 0, offsets[0]
    while at < offsets[-1]:
        at += _HEADER + _get(data, at + _LENGTH, 4)
        entries += 1
    fields = np.empty((4, entries), np.int64)
    members = np.empty(offsets[-1] - offsets[0] - entries * _HEADER, np.uint8)
    ends = np.zeros(entries + 1, np.int64)
    entry = 0
    for page in range(len(offsets) - 1):
        at = offsets[page]
        while at < offsets[page + 1]:
            length = _get(data, at + _LENGTH, 4)
            fields[0, entry] = page
            fields[1, entry] = _get(data, at + _COUNT, 8)
            fields[2, entry] = _get(data, at + _STAMP, 8)
            fields[3, entry] = _get(data, at + _HASH, 4)
            _copy(data, at + _HEADER, members, ends[entry], length)
            ends[entry + 1] = ends[entry] + length
            at += _HEADER + length
            entry += 1
    return fields, members, ends


@kernel
def _pack(
    page_count: int, pages: Ints, counts: Ints, stamps: Ints, hashes: Ints, data: Bytes, ends: Ints
) -> tuple[Bytes, Ints]:
    offsets = np.zeros(page_count + 1, np.int64)
    for entry in range(len(pages)):
        if counts[entry] != 0:
            offsets[pages[entry] + 1] += _HEADER + ends[entry + 1] - ends[entry]
    for page in range(page_count):
        offsets[page + 1] += offsets[page]
    packed = np.empty(offsets[-1], np.uint8)
    cursors = offsets.copy()
    for entry in range(len(pages)):
        if counts[entry] != 0:
            at, length = cursors[pages[entry]], ends[entry + 1] - ends[entry]
            _put(packed, at + _COUNT, 8, counts[entry])
            _put(packed, at + _STAMP, 8, stamps[entry])
            _put(packed, at + _HASH, 4, hashes[entry])
            _put(packed, at + _LENGTH, 4, length)
            _copy(data, ends[entry], packed, at + _HEADER, length)
            cursors[pages[entry]] = at + _HEADER + length
    return packed, offsets


@kernel
def _locate(
    starts: Ints,
    held_hashes: Ints,
    held: Bytes,
    held_ends: Ints,
    pages: Ints,
    hashes: Ints,
    data: Bytes,
    ends: Ints,
) -> Ints:
    found = np.full(len(pages), -1, np.int64)
    for i in range(len(pages)):
        length = ends[i + 1] - ends[i]
        for entry in range(starts[pages[i]], starts[pages[i] + 1]):
            if held_hashes[entry] != hashes[i] or held_ends[entry + 1] - held_ends[entry] != length:
                continue
            same = 0
            while same < length and held[held_ends[entry] + same] == data[ends[i] + same]:
                same += 1
            if same == length:
                found[i] = entry
                break
    return found
