"""PostgreSQL's log and COPY text, written from the protocol's description, through the readers."""

import struct
from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import polars as pl

from tailrace_connectors.postgres import pgoutput
from tailrace_connectors.postgres.column_types import polars_type
from tailrace_connectors.postgres.copy_reader import CopyReader
from tailrace_connectors.postgres.log_rows import LogRows, RowMessages
from tailrace_connectors.postgres.messages import Messages
from tailrace_connectors.postgres.tables import Column, Identity, KeyRange, PostgresTable
from tailrace_operators.cdc.events import EVENTS, Event
from tailrace_operators.cdc.packing import pack_events
from tailrace_state.blobs import Blobs
from tailrace_state.row_codec import decode_rows

_OID = 16384
_WORDS = [*(bytes([byte]) for byte in b"BCRIUDTNKOnutb\t\\-:."), b"\\N", b"infinity", b" BC"]
_COPY_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})


# By type and modifier: how to make a value, and how the server prints it.
_TYPES = {
    (23, -1): (lambda case: case.integer(32), str),
    (16, -1): (lambda case: case.chance(0.5), lambda value: "ft"[value]),
    (17, -1): (lambda case: case.text().encode(), lambda value: f"\\x{value.hex()}"),
    (25, -1): (lambda case: case.text(without="\0"), str),
    (701, -1): (lambda case: case.real(), repr),
    (1700, (12 << 16) + 6): (lambda case: Decimal(case.integer(32)).scaleb(-2), str),
    (1082, -1): (lambda case: case.moment().date(), str),
    (1083, -1): (lambda case: case.moment().time(), str),
    (1114, -1): (lambda case: case.moment(), str),
}


class _Arrived(Messages):
    """Its buffer has no spare byte, so a read past the last message is out of bounds."""

    def __init__(self, messages):
        self.data = np.frombuffer(bytearray(b"".join(messages)), np.uint8)
        self.offsets = np.cumsum([0, *map(len, messages)])
        self.count, self.full, self.ended = len(messages), True, False

    def receive(self, most):
        return False


def _table(case):
    types = [(23, -1), *case.choices(list(_TYPES), k=case.randint(1, 4))]
    columns = tuple(Column(f"c{n}", each, "", "", ()) for n, each in enumerate(types))
    schema = pl.Schema({column.name: polars_type(*column.type) for column in columns})
    identity = Identity(_OID, ["c0"], {})
    return PostgresTable(
        "public.t",
        schema,
        ("c0",),
        identity=identity,
        partitioned=False,
        rejecting=case.chance(0.5),
        columns=columns,
    )


def _row(case, table):
    """Its values, and their texts."""
    kinds = [_TYPES[column.type] for column in table.columns]
    values = [None if n and case.chance(0.2) else make(case) for n, (make, _) in enumerate(kinds)]
    texts = [None if v is None else show(v) for v, (_, show) in zip(values, kinds, strict=True)]
    return tuple(values), texts


def _tuple_data(texts):
    cells = (
        b"n" if text is None else b"t" + struct.pack("!I", len(text.encode())) + text.encode()
        for text in texts
    )
    return struct.pack("!H", len(texts)) + b"".join(cells)


def _relation(table):
    columns = (
        bytes([n == 0]) + column.name.encode() + b"\0" + struct.pack("!Ii", *column.type)
        for n, column in enumerate(table.columns)
    )
    return struct.pack("!cI10sH", b"R", _OID, b"public\0t\0d", len(table.columns)) + b"".join(
        columns
    )


def _change(case, table):
    """A message, and the event and row that it stands for."""
    values, texts = _row(case, table)
    row, old, oid = _tuple_data(texts), _tuple_data(_row(case, table)[1]), struct.pack("!I", _OID)
    return case.choice(
        [
            (b"I" + oid + b"N" + row, Event.INSERT, values),
            (b"U" + oid + b"N" + row, Event.UPDATE, values),
            (b"U" + oid + b"O" + old + b"N" + row, Event.UPDATE, values),
            (b"D" + oid + b"O" + row, Event.DELETE, values),
            (struct.pack("!cIB", b"T", 1, 0) + oid, Event.TRUNCATE, (None,) * len(values)),
        ]
    )


def _decoded(events, table):
    return decode_rows(Blobs.from_series(events["row"]), table.schema)


def _events(messages, table):
    """As `LogReader` does, but a message at a time, and with no catalog to ask."""
    data, offsets, rows = messages.data, messages.offsets, LogRows(table, None)
    if not (tags := pgoutput.read_tags(data, offsets)).all():
        raise pgoutput.malformed()
    oids, stamps = pgoutput.follow_transactions(data, offsets, tags, np.zeros(6, np.int64))
    for index, tag in enumerate(tags):
        message, picks = data[offsets[index] : offsets[index + 1]].tobytes(), np.array([index])
        if tag == pgoutput.RELATION:
            rows.learn(pgoutput.parse_relation(message))
        elif tag == pgoutput.TRUNCATE and _OID in pgoutput.parse_truncate(message):
            yield pack_events(table, table.schema.to_frame().clear(1), Event.TRUNCATE)
        elif oids[index]:
            own = RowMessages(data, offsets, picks, tags[picks], oids[picks], stamps[:, picks])
            yield rows.events(own, horizon=-(2**63))[0]


def log(case):
    table = _table(case)
    bodies, expected = [_relation(table)], []
    for lsn in range(100, 100 * case.randint(2, 3), 100):
        changes = case.some(lambda: _change(case, table), 4, 1)
        bodies.append(struct.pack("!cQQI", b"B", lsn, 0, lsn))
        bodies += [body for body, _, _ in changes]
        bodies.append(struct.pack("!cBQQQ", b"C", 0, lsn, lsn + 1, 0))
        expected += [change[1:] for change in changes]
    if case.chance(0.8):
        messages = [b"w" + bytes(24) + body for body in case.damage_one(bodies, _WORDS)]
    else:
        keepalive = struct.pack("!cQQB", b"k", 999, 0, 0)
        messages = case.damage_one([b"w" + bytes(24) + body for body in bodies] + [keepalive])
    events = pl.concat([EVENTS.to_frame(), *_events(_Arrived(messages), table)])
    rows = _decoded(events, table)
    assert case.hostile or list(zip(events["event"], rows.rows(), strict=True)) == expected


def copy(case):
    table = _table(case)
    rows = case.some(lambda: _row(case, table), 4, 1)
    lines = [
        "\t".join("\\N" if text is None else text.translate(_COPY_ESCAPES) for text in texts)
        for _, texts in rows
    ]
    messages = case.damage_one([f"{line}\n".encode() for line in lines], _WORDS)
    source = SimpleNamespace(tables={table.name: table})
    reader = CopyReader(source, KeyRange(table.name, _OID, None, None))
    with patch.object(CopyReader, "_start", lambda _: _Arrived(messages)):
        found = _decoded(reader.read(100).rows, table)
    assert case.hostile or found.rows() == [values for values, _ in rows]
