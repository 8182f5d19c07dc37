"""Sort byte strings as RocksDB does, without the GIL.

A radix sort from the front, on eight bytes of each string at a time.

Invariant: the order is that of `memcmp`, with a string before all that it is a prefix of.
"""

import numpy as np

from tailrace_state.blobs import Spans
from tailrace_state.fields import start_of
from tailrace_state.jit import Array, kernel
from tailrace_state.pointers import (
    address_of,
    leading_zeros,
    load_byte,
    load_short,
    prefetch,
    shift_right,
    swap_bytes,
)

_SIGN = -(2**63)
_SMALL = 32
_HEAD_BYTES = 24
_AHEAD = 16
_BY_SIZE = 2**40
"""The depth of a range whose strings differ only in how many zero bytes end them."""


def sort_order(spans: Spans) -> Array:
    count = len(spans)
    order = np.arange(count)
    digits, spare_order, spare_digits = (np.empty(count, np.int64) for _ in range(3))
    # The waiting ranges never overlap, and hold at least two strings each.
    stack = np.empty(3 * (count // 2 + 1), np.int64)
    ends = np.empty(256, np.int64)
    if count > 1:
        _sort(spans.words, spans.sizes, order, digits, spare_order, spare_digits, stack, ends)
    return order


@kernel
def _sort(
    words: Array,
    sizes: Array,
    order: Array,
    digits: Array,
    spare_order: Array,
    spare_digits: Array,
    stack: Array,
    ends: Array,
) -> None:
    stack[0], stack[1], stack[2] = 0, len(order), _first_digits(words, sizes, digits) - 8
    top = 3
    while top:
        top -= 3
        low, high, depth = stack[top], stack[top + 1], stack[top + 2]
        differing = 0
        for i in range(low, high):
            differing |= digits[i] ^ digits[low]

        if differing == 0:
            if depth != _BY_SIZE:
                stack[top + 2] = _next_digits(words, sizes, order, digits, low, high, depth + 8)
                top += 3
            continue

        shift = 0
        if high - low <= _SMALL:
            for i in range(low + 1, high):
                digit, row, at = digits[i], order[i], i
                while at > low and digits[at - 1] ^ _SIGN > digit ^ _SIGN:
                    digits[at], order[at] = digits[at - 1], order[at - 1]
                    at -= 1
                digits[at], order[at] = digit, row
        else:
            shift = 56 - leading_zeros(differing)
            shift *= shift > 0
            for bucket in range(256):
                ends[bucket] = 0
            for i in range(low, high):
                ends[shift_right(digits[i], shift) & 255] += 1
            at = low
            for bucket in range(256):
                at, ends[bucket] = at + ends[bucket], at
            for i in range(low, high):
                bucket = shift_right(digits[i], shift) & 255
                spare_digits[ends[bucket]], spare_order[ends[bucket]] = digits[i], order[i]
                ends[bucket] += 1
            for i in range(low, high):
                digits[i], order[i] = spare_digits[i], spare_order[i]

        start = low
        for i in range(low + 1, high + 1):
            if i == high or shift_right(digits[i] ^ digits[start], shift):
                if i - start > 1:
                    stack[top], stack[top + 1], stack[top + 2] = start, i, depth
                    top += 3
                start = i


@kernel
def _word_at(words: Array, sizes: Array, row: int, depth: int) -> int:
    left = sizes[row] - depth
    return load_short(start_of(words, sizes, row) + depth, left if left < 8 else 8)


@kernel
def _first_digits(words: Array, sizes: Array, digits: Array) -> int:
    """The first eight bytes in which any strings differ. Returns the depth that they reach.

    All share a table's id and most of a time, and each later digit costs a string cache misses.
    """
    places, found, depth = np.empty(8, np.int64), 0, 0
    differing = 0
    while found < 8 and depth < _HEAD_BYTES:
        if depth % 8 == 0:
            first, differing = _word_at(words, sizes, 0, depth), 0
            for row in range(len(words)):
                differing |= _word_at(words, sizes, row, depth) ^ first
        if shift_right(differing, depth % 8 * 8) & 255:
            places[found] = depth
            found += 1
        depth += 1
    for row in range(len(words)):
        address, digit = start_of(words, sizes, row), 0
        for i in range(found):
            digit = digit << 8 | (load_byte(address + places[i]) if places[i] < sizes[row] else 0)
        digits[row] = digit
    return depth


@kernel
def _next_digits(
    words: Array, sizes: Array, order: Array, digits: Array, low: int, high: int, depth: int
) -> int:
    exhausted = True
    for i in range(high - 1, low - 1, -1):
        # Ranges are taken from the last to the first, and most are short.
        if i >= 2 * _AHEAD:
            prefetch(address_of(words) + 8 * order[i - 2 * _AHEAD])
            prefetch(address_of(sizes) + 4 * order[i - 2 * _AHEAD])
            prefetch(words[order[i - _AHEAD]])
        digits[i] = swap_bytes(_word_at(words, sizes, order[i], depth))
        exhausted &= sizes[order[i]] <= depth
    if not exhausted:
        return depth
    for i in range(low, high):
        digits[i] = sizes[order[i]]
    return _BY_SIZE
