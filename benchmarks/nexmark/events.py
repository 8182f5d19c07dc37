"""Write the people, auctions and bids of a seeded online auction, in Nexmark's proportions.

Invariant: a table's folder exists only once it is complete, and its rows are in order of time.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.generate import Ints, write
from benchmarks.home import made_once
from benchmarks.job import PARALLELISM

Random = np.random.Generator

# Each table's columns. Those in TEXT are strings; the rest are integers, times in epoch ms.
COLUMNS = {
    "person": ("id", "name", "email", "credit_card", "city", "state", "ts", "extra"),
    "auction": (
        *("id", "item", "description", "initial_bid", "reserve", "ts", "expires", "seller"),
        *("category", "extra"),
    ),
    "bid": ("auction", "bidder", "price", "channel", "url", "ts", "extra"),
    "side": ("side_key", "side_value"),
}
TEXT = {
    *("name", "email", "credit_card", "city", "state", "extra", "item", "description"),
    *("channel", "url", "side_value"),
}
MAX_DELAY_S = 4
SIDE_KEYS = 10_000
HOT_CHANNELS = ("Apple", "Google", "Facebook", "Baidu")

START_MS = 1_700_074_680_000  # Two minutes before 19:00 UTC, where q14's time of day changes.
EVENTS_PER_MS = 10
ROUND = 50
"""Events come in rounds of one person, three auctions and 46 bids."""
AUCTIONS_A_ROUND = 3
FIRST_ID = 1000
OPEN_AUCTIONS = 100
ACTIVE_PEOPLE = 1000
LEAD = 10
"""A row may name one of the next few people or auctions, which do not exist yet."""
HOT_EVERY = 100
COLD_CHANNELS = 10_000
STATES = ("AZ", "CA", "ID", "OR", "WA", "WY")


def event_numbers(events: int, first: int, last: int) -> Ints:
    numbers = np.arange(events)
    return numbers[(numbers % ROUND >= first) & (numbers % ROUND <= last)]


def times(numbers: Ints) -> Ints:
    return START_MS + numbers // EVENTS_PER_MS


def prices(rng: Random, rows: int) -> Ints:
    """In cents, evenly spread over six orders of magnitude."""
    return np.rint(10 ** rng.uniform(2, 8, rows)).astype(np.int64)


def recent_ids(rng: Random, newest: Ints, span: int, hot_share: float, hot_place: int = 0) -> Ints:
    """One fixed id of the newest hundred, or else any of the last `span`."""
    hot = newest // HOT_EVERY * HOT_EVERY + hot_place
    cold = rng.integers(np.maximum(newest + 1 - span, 0), newest + 1 + LEAD)
    return FIRST_ID + np.where(rng.random(len(newest)) < hot_share, hot, cold)


def letters(rng: Random, lengths: Ints) -> pa.Array:
    offsets = np.append(0, np.cumsum(lengths))
    data = rng.integers(ord("a"), ord("z") + 1, offsets[-1], np.uint8)
    return pa.LargeStringArray.from_buffers(len(lengths), pa.py_buffer(offsets), pa.py_buffer(data))


def words(rng: Random, rows: int, below: int) -> pa.Array:
    return letters(rng, rng.integers(3, below, rows)).cast(pa.string())


def padding(rng: Random, missing_bytes: Ints) -> pa.Array:
    """What brings each row to its table's average size, give or take a fifth."""
    return letters(rng, (missing_bytes * rng.uniform(0.8, 1.2, len(missing_bytes))).astype(int))


def joined(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def as_text(numbers: Ints) -> pa.Array:
    return pa.array(numbers).cast(pa.string())


def text_bytes(*columns: pa.Array) -> Ints:
    return sum(pc.binary_length(column).to_numpy() for column in columns)


def people(rng: Random, events: int) -> list[pa.Array | Ints]:
    numbers = event_numbers(events, 0, 0)
    rows = len(numbers)

    def one_of(choices: int, below: int) -> pa.Array:
        return words(rng, choices, below).take(rng.integers(0, choices, rows))

    texts = [
        joined(one_of(11, 8), " ", one_of(9, 9)),
        joined(words(rng, rows, 7), "@", words(rng, rows, 5), ".example"),
        pc.binary_join_element_wise(*map(as_text, rng.integers(1000, 10_000, (4, rows))), " "),
        one_of(10, 14),
        pa.array(STATES).take(rng.integers(0, len(STATES), rows)),
    ]
    extra = padding(rng, 200 - 8 - text_bytes(*texts))
    return [FIRST_ID + np.arange(rows), *texts, times(numbers), extra]


def auctions(rng: Random, events: int) -> list[pa.Array | Ints]:
    numbers = event_numbers(events, 1, AUCTIONS_A_ROUND)
    rows, opened = len(numbers), times(numbers)
    texts, initial = [words(rng, rows, 20), words(rng, rows, 100)], prices(rng, rows)
    mean_length_ms = OPEN_AUCTIONS * ROUND // AUCTIONS_A_ROUND // EVENTS_PER_MS
    return [
        FIRST_ID + np.arange(rows),
        *texts,
        initial,
        initial + prices(rng, rows),
        opened,
        opened + 1 + rng.integers(0, 2 * mean_length_ms, rows),
        recent_ids(rng, numbers // ROUND, ACTIVE_PEOPLE, hot_share=0.75),
        rng.integers(10, 15, rows),
        padding(rng, 500 - 48 - text_bytes(*texts)),
    ]


def channels(rng: Random) -> tuple[pa.Array, pa.Array]:
    """Names and URLs, the hot ones first. Nine in ten of the others carry their id in the URL."""
    hot, count = len(HOT_CHANNELS), len(HOT_CHANNELS) + COLD_CHANNELS
    names = pa.array([*HOT_CHANNELS, *(f"channel-{number}" for number in range(COLD_CHANNELS))])
    folders = pc.binary_join_element_wise(*(words(rng, count, 5) for _ in range(3)), "/")
    pages = joined("https://auction.example/", folders, "/item.htm?query=1")
    tagged = joined(pages, "&channel_id=", as_text(rng.integers(0, 2**31, count)))
    return names, pc.if_else((rng.random(count) < 0.9) & (np.arange(count) >= hot), tagged, pages)


def bids(rng: Random, events: int) -> list[pa.Array | Ints]:
    numbers = event_numbers(events, AUCTIONS_A_ROUND + 1, ROUND - 1)
    rows, rounds, hot = len(numbers), numbers // ROUND, len(HOT_CHANNELS)
    channel = np.where(
        rng.random(rows) < 0.5,
        rng.integers(0, hot, rows),
        rng.integers(hot, hot + COLD_CHANNELS, rows),
    )
    return [
        recent_ids(rng, (rounds + 1) * AUCTIONS_A_ROUND - 1, OPEN_AUCTIONS + 1, hot_share=0.5),
        recent_ids(rng, rounds, ACTIVE_PEOPLE, hot_share=0.75, hot_place=1),
        prices(rng, rows),
        *(column.take(channel) for column in channels(rng)),
        times(numbers),
        padding(rng, np.full(rows, 100 - 32)),
    ]


def side_input(rng: Random, events: int) -> list[pa.Array | Ints]:
    return [np.arange(SIDE_KEYS), as_text(np.arange(SIDE_KEYS))]


MAKERS: dict[str, Callable[[Random, int], list[pa.Array | Ints]]] = {
    "person": people,
    "auction": auctions,
    "bid": bids,
    "side": side_input,
}


def generate(parent: Path, events: int, tables: tuple[str, ...]) -> Path:
    """The folder with these tables of that many events. Each is written at its first use."""
    folder = parent / f"nexmark-{events}-events"
    for name in tables:
        made_once(folder / name, partial(write_table, name, events))
    return folder


def write_table(name: str, events: int, folder: Path) -> None:
    columns = MAKERS[name](np.random.default_rng(list(MAKERS).index(name)), events)
    write(pa.table(columns, COLUMNS[name]), folder, "rows", PARALLELISM, ("csv", "bare"))


def files(data: Path, table: str, header: bool = True) -> Path:
    """Flink's CSV format cannot pass over a header, so the same rows are also kept without one."""
    return data / table / ("rows_csv" if header else "rows_bare")
