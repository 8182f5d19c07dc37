"""Find transactions, rows and values in the messages of pgoutput's protocol, version 1.

Invariant: the bytes come from outside, so no length in them is trusted past its message's end.
"""

import struct
from dataclasses import dataclass

import numpy as np

from tailrace_connectors.cdc.cells import NULL
from tailrace_connectors.postgres.column_types import value_type
from tailrace_connectors.postgres.values import OMITTED
from tailrace_core.errors import DataError
from tailrace_state.jit import Array, kernel

BEGIN, COMMIT, RELATION, INSERT, UPDATE, DELETE, TRUNCATE, KEEPALIVE = b"BCRIUDTk"
_DATA, _NEW, _OLD_KEY, _OLD_ROW, _IS_NULL, _IS_UNCHANGED, _IS_TEXT = b"wNKOnut"
_HEADER = 25
EPOCH_US = 946_684_800_000_000
"""PostgreSQL counts from the year 2000."""

# The reader's state. The first four are also each event's stamps, in the order of STAMPS.
COMMIT_LSN, XID, SEQUENCE, COMMIT_TIME, DONE_LSN, OPEN = range(6)


def malformed() -> DataError:
    return DataError("The server sent a malformed message in its log.")


@dataclass(frozen=True)
class Relation:
    oid: int
    name: str
    key: frozenset[str] | None
    """None if the log has whole old rows."""
    types: dict[str, tuple[int, int]]


def parse_relation(message: bytes) -> Relation:
    try:
        (oid,) = struct.unpack_from("!I", message, _HEADER + 1)
        schema, name, rest = message[_HEADER + 5 :].split(b"\0", 2)
        identity, count = struct.unpack_from("!cH", rest)
        at, key, types = 3, set(), {}
        for _ in range(count):
            end = rest.index(b"\0", at + 1)
            column = rest[at + 1 : end].decode()
            types[column] = value_type(*struct.unpack_from("!Ii", rest, end + 1))
            key |= {column} if rest[at] & 1 else set()
            at = end + 9
        whole_name = f"{schema.decode()}.{name.decode()}"
    except ValueError, struct.error:
        raise malformed() from None
    return Relation(oid, whole_name, None if identity == b"f" else frozenset(key), types)


def parse_truncate(message: bytes) -> tuple[int, ...]:
    try:
        (count,) = struct.unpack_from("!I", message, _HEADER + 1)
        return struct.unpack_from(f"!{count}I", message, _HEADER + 6)
    except struct.error:
        raise malformed() from None


def written_s(message: Array) -> float:
    """When the server wrote a message to its socket, by its own clock."""
    at = 9 if message[0] == KEEPALIVE else 17
    return int.from_bytes(message[at : at + 8].tobytes()) / 1e6


def status_update(received: int, flushed: int) -> bytes:
    """It asks for an answer, so that a quiet server is heard from, and says how far it has read."""
    return struct.pack("!cQQQQ?", b"r", received, flushed, 0, 0, True)


@kernel
def read_tags(data: Array, offsets: Array) -> Array:
    """What each message is; 0 if it is too short for that."""
    tags = np.zeros(len(offsets) - 1, np.uint8)
    for i in range(len(tags)):
        at, size = offsets[i], offsets[i + 1] - offsets[i]
        if size >= 18 and data[at] == KEEPALIVE:
            tags[i] = KEEPALIVE
        elif size >= _HEADER + 5 and data[at] == _DATA:
            tag = data[at + _HEADER]
            if size >= _HEADER + (21 if tag == BEGIN else 26 if tag == COMMIT else 0):
                tags[i] = 0 if tag == KEEPALIVE else tag
    return tags


@kernel
def follow_transactions(
    data: Array, offsets: Array, tags: Array, state: Array
) -> tuple[Array, Array]:
    """Advance `state`. Gives the oid of each message that is a row, else 0, and events' stamps."""
    oids, stamps = np.zeros(len(tags), np.uint32), np.zeros((4, len(tags)), np.int64)
    for i, tag in enumerate(tags):
        at = offsets[i] + _HEADER + 1
        if tag == BEGIN:
            state[COMMIT_LSN], state[XID] = _integer(data, at, 8), _integer(data, at + 16, 4)
            state[COMMIT_TIME] = _integer(data, at + 8, 8) + EPOCH_US
            state[SEQUENCE], state[OPEN] = 0, 1
        elif tag == COMMIT:
            state[DONE_LSN], state[OPEN] = _integer(data, at + 9, 8), 0
        elif tag == KEEPALIVE and not state[OPEN]:
            state[DONE_LSN] = max(state[DONE_LSN], _integer(data, offsets[i] + 1, 8))
        elif tag in (INSERT, UPDATE, DELETE, TRUNCATE):
            state[SEQUENCE] += 1
            oids[i] = 0 if tag == TRUNCATE else _integer(data, at, 4)
            for stamp in range(4):
                stamps[stamp, i] = state[stamp]
    return oids, stamps


@kernel
def split_rows(
    data: Array,
    offsets: Array,
    messages: Array,
    rows: Array,
    places: Array,
    cells: tuple[Array, Array],
    old_cells: tuple[Array, Array],
    has_old: Array,
) -> bool:
    """Put message `messages[row]` into each of `rows`. `places` is our column for each of theirs.

    A DELETE's only row goes into `cells`.
    """
    starts, sizes = cells
    old_starts, old_sizes = old_cells
    for row in rows:
        at, end = offsets[messages[row]] + _HEADER, offsets[messages[row] + 1]
        tag = data[at]
        at += 5
        if tag == UPDATE and at < end and (data[at] == _OLD_KEY or data[at] == _OLD_ROW):
            has_old[row] = True
            at = _split_row(data, at + 1, end, places, old_starts, old_sizes, row)
        if at >= end or (data[at] == _NEW) == (tag == DELETE):
            return False
        if _split_row(data, at + 1, end, places, starts, sizes, row) != end:
            return False
        if has_old[row]:
            for column in range(len(sizes)):
                if sizes[column, row] == OMITTED and old_sizes[column, row] >= 0:
                    starts[column, row] = old_starts[column, row]
                    sizes[column, row] = old_sizes[column, row]
    return True


@kernel
def _split_row(
    data: Array, at: int, end: int, places: Array, starts: Array, sizes: Array, row: int
) -> int:
    """Where the row ends; past `end` if it is malformed."""
    if at + 2 > end or _integer(data, at, 2) != len(places):
        return end + 1
    at += 2
    for place in places:
        if at >= end:
            return end + 1
        kind, start = data[at], at + 5
        if kind == _IS_TEXT and start <= end:
            size = _integer(data, at + 1, 4)
            at = start + size
        elif kind in (_IS_NULL, _IS_UNCHANGED):
            size, at = NULL if kind == _IS_NULL else OMITTED, at + 1
        else:
            return end + 1
        if place >= 0 and at <= end:
            starts[place, row], sizes[place, row] = start, size
    return at


@kernel
def _integer(data: Array, at: int, size: int) -> int:
    value = 0
    for i in range(size):
        value = value << 8 | data[at + i]
    return value
