"""The path from a key to its subtask is frozen: stored state depends on every step of it."""

import random

import numpy as np
import polars as pl
import pytest

from tailrace_state.blobs import Blobs
from tailrace_state.key_types import key_type_error
from tailrace_state.keys import distinct, encode_keys, group_range, subtask_of
from tailrace_state.sorting import sort_order


def encode(*columns):
    frame = pl.DataFrame({str(number): column for number, column in enumerate(columns)})
    return encode_keys(frame, frame.columns, 128)


def documented_hash(data):
    """As docs/state-format.md gives it."""

    def mix(word):
        for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            word = (word ^ word >> 33) * factor % 2**64
        return word ^ word >> 33

    state = (len(data) + 1) * 0x9E3779B97F4A7C15 % 2**64
    for word in [*(data[at : at + 8] for at in range(0, len(data) - 8, 8)), data[-8:]]:
        state = mix(state ^ int.from_bytes(word, "little"))
    return state


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (None, b"\x00"),
        (0, b"\x02\x00"),
        (-1, b"\x02\xff"),
        (128, b"\x03\x80\x00"),
        (True, b"\x02\x01"),
        (1.5, b"\x09\x00\x00\x00\x00\x00\x00\xf8\x3f"),
        ("", b"\x01"),
        ("seven..", b"\x08seven.."),
        ("a longer key, é", b"\x11a longer key, \xc3\xa9"),
        ("x" * 127, b"\x80\x01" + b"x" * 127),
        ([1, None], b"\x04\x02\x01\x00"),
    ],
)
def test_bytes_hash_and_group_are_frozen(value, stored):
    keys = encode([value])
    assert keys.blobs.to_list() == [stored]
    assert keys.hashes.tolist() == [documented_hash(stored)]
    assert keys.groups.tolist() == [(documented_hash(stored) >> 32) * 128 >> 32]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (pl.Series([-5, None], dtype=pl.Int32), pl.Series([-5, None], dtype=pl.Int128)),
        (pl.Series([200], dtype=pl.UInt8), pl.Series([200], dtype=pl.UInt64)),
        (pl.Series([-0.0, -np.nan], dtype=pl.Float32), pl.Series([0.0, np.nan])),
        (pl.Series([[-0.0]]), pl.Series([[0.0]])),
        (pl.Series(["b"], dtype=pl.Enum(["a", "b"])), pl.Series(["b"])),
    ],
)
def test_equal_values_are_one_key(left, right):
    assert encode(left).blobs.to_list() == encode(right).blobs.to_list()


def test_different_values_stay_apart():
    assert len(distinct(encode(["a", "ab", None, ""], ["bc", "c", "", None]))[1]) == 4
    assert encode([-1]).hashes != encode(pl.Series([2**64 - 1], dtype=pl.UInt64)).hashes
    assert "no stable bytes" in key_type_error(pl.Object())


def test_distinct_numbers_by_first_appearance():
    keys = encode(["b", "a long key", "b", "a long key", "c"])
    assert [part.tolist() for part in distinct(keys)] == [[0, 1, 0, 1, 2], [0, 1, 4]]
    assert distinct(keys.at(np.array([1, 1, 1, 2, 1])))[0].tolist() == [0, 1, 0, 2, 3]


def test_extended_keys_keep_their_group_and_split_again():
    keys, suffixes = encode(["a", "a long key"]), [b"", b"y" * 200]
    longer = keys.extend(np.array([-7, 2**40])).extend(Blobs.from_list(suffixes))
    assert longer.groups.tolist() == keys.groups.tolist()
    shorter, last = longer.split()
    shortest, numbers = shorter.split_integers()
    assert (last.to_list(), numbers.tolist()) == (suffixes, [-7, 2**40])
    assert shortest.hashes.tolist() == keys.hashes.tolist()


@pytest.mark.parametrize("key_groups", [7, 128, 32_768])
def test_ranges_agree_with_routing(key_groups):
    for parallelism in (1, 2, 3, 7):
        ranges = [group_range(n, parallelism, key_groups) for n in range(parallelism)]
        owners = [n for n, groups in enumerate(ranges) for _ in groups]
        assert subtask_of(np.arange(key_groups), key_groups, parallelism).tolist() == owners


def test_consecutive_keys_spread_evenly():
    counts = np.bincount(encode(np.arange(128_000)).groups)
    assert 850 < counts.min() <= counts.max() < 1150


@pytest.mark.parametrize(
    "stems",
    [
        [b"", b"\0" * 9, b"\xff" * 17],
        *([bytes([first]) + b"same" * times for first in (0, 200)] for times in range(8)),
        [b"\0" * 30],
    ],
)
def test_strings_sort_as_bytes(stems):
    choose = random.Random(1)
    strings = [
        choose.choice(stems) + bytes(choose.choices(b"\0\1\x80\xff", k=choose.randrange(12)))
        for _ in range(5000)
    ]
    order = sort_order(Blobs.from_list(strings).spans())
    assert [strings[position] for position in order] == sorted(strings)
