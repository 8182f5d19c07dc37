"""Read one range of a table's keys, under the attempt's snapshot.

It takes only the lock that any SELECT takes. A range that a crash cut short starts over.
"""

from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from tailrace_connectors.cdc.cells import NULL, Cells
from tailrace_connectors.postgres.catalog import part_name
from tailrace_connectors.postgres.connection import identifier, literal
from tailrace_connectors.postgres.messages import Messages
from tailrace_connectors.postgres.slot import Slot
from tailrace_connectors.postgres.tables import KeyRange
from tailrace_connectors.postgres.values import typed_rows
from tailrace_core.errors import DataError, OutageError, TailraceError
from tailrace_operators.cdc.events import EVENTS
from tailrace_operators.cdc.packing import pack_events
from tailrace_operators.source import Chunk, SplitReader
from tailrace_state.jit import Array, kernel

if TYPE_CHECKING:
    from tailrace_connectors.postgres.source import PostgresCDC

_TAB, _BACKSLASH, _LETTER_N = b"\t\\N"
_UNESCAPED = np.frombuffer(bytes.maketrans(b"bfnrtv", b"\b\f\n\r\t\v"), np.uint8)
_WAIT_S = 0.05


class CopyReader(SplitReader):
    def __init__(self, source: PostgresCDC, keys: KeyRange) -> None:
        self._source = source
        self._keys = keys
        self._table = source.tables[keys.table]
        self._messages: Messages | None = None
        self._resources = ExitStack()

    def read(self, max_rows: int) -> Chunk:
        messages = self._messages = self._messages or self._start()
        messages.receive(max_rows)
        while not (messages.full or messages.ended):
            messages.wait(_WAIT_S)
            if not messages.receive(max_rows):
                break
        events = EVENTS.to_frame()
        if messages.count:
            table, offsets = self._table, messages.offsets[: messages.count + 1]
            cells = Cells.nulls(messages.data, len(table.schema), messages.count)
            if not _split_lines(cells.data, offsets, cells.starts, cells.sizes):
                raise DataError(f"The server sent a malformed row of {table.name}.")
            rows = typed_rows(table, cells, table.schema)
            events = pack_events(table, rows, parts=self._keys.part)
            messages.consume(messages.count)
        return Chunk(events, self._keys, finished=messages.ended, consistent=False)

    def close(self) -> None:
        self._resources.close()

    def _start(self) -> Messages:
        keys, table = self._keys, self._table
        session = self._resources.enter_context(self._source.connect())
        context = self._source.context
        if context.run.subtask == 0:
            context.counters.gauges = {"retained_wal_bytes": Slot(session, keys.slot).backlog()[1]}
        session.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        try:
            if keys.snapshot:
                session.run(f"SET TRANSACTION SNAPSHOT {literal(keys.snapshot)}")
            name = part_name(session, keys.part)
            session.run(f"SELECT FROM ONLY {name} LIMIT 0")
        except TailraceError as error:
            # The next attempt takes a new snapshot, or says what became of the table.
            raise OutageError(f"The copy of {table.name} lost its snapshot. {error}") from None
        # TRUNCATE and some ALTERs leave a table that looks empty to an older snapshot.
        query = """SELECT oid = $2::regclass AND relfilenode = pg_relation_filenode(oid)
            FROM pg_class WHERE oid = $1"""
        if not session.value(query, keys.part, name):
            raise OutageError(f"{name} was rewritten while it was being copied.")
        key = ", ".join(map(identifier, table.key))
        conditions = [
            f"({key}) {operator} ({', '.join(map(literal, bound))})"
            for operator, bound in ((">", keys.after), ("<=", keys.upto))
            if bound is not None
        ]
        columns, where = ", ".join(map(identifier, table.schema)), " AND ".join(conditions)
        select = f"SELECT {columns} FROM ONLY {name} WHERE {where or 'true'}"
        return Messages(session, f"COPY ({select}) TO STDOUT")


@kernel
def _split_lines(data: Array, offsets: Array, starts: Array, sizes: Array) -> bool:
    """Each message is a line of COPY's text format. Escapes are undone in place."""
    for row in range(len(offsets) - 1):
        at, end = offsets[row], offsets[row + 1] - 1
        for column in range(len(starts)):
            if at > end:
                return False
            start = at
            while at < end and data[at] != _TAB and data[at] != _BACKSLASH:
                at += 1
            size = at - start
            while at < end and data[at] != _TAB:
                byte = data[at]
                if byte == _BACKSLASH:
                    at += 1
                    if data[at] == _LETTER_N:
                        size, at = NULL, at + 1
                        break
                    byte = _UNESCAPED[data[at]]
                data[start + size] = byte
                size, at = size + 1, at + 1
            starts[column, row], sizes[column, row] = start, size
            at += 1
        if at != end + 1:
            return False
    return True
