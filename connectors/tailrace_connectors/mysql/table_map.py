"""Read the event that says how a table's rows are laid out, and match it to the job's columns.

Invariant: columns are matched by name, so other columns may come, go and move.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from io import BytesIO

import numpy as np

from tailrace_connectors.mysql.column_types import Logged, logged_type
from tailrace_connectors.mysql.decimals import decimal_size
from tailrace_connectors.mysql.tables import COPY_AGAIN, MySQLTable
from tailrace_core.errors import DataError
from tailrace_state.jit import Array

SIZE, PREFIX, TARGET, IN_KEY = range(4)
_NAMES, _SET_LABELS, _ENUM_LABELS = 4, 5, 6
_FIXED = {
    **dict.fromkeys((Logged.TINY, Logged.YEAR), 1),
    Logged.SHORT: 2,
    **dict.fromkeys((Logged.INT24, Logged.DATE), 3),
    Logged.LONG: 4,
    Logged.LONGLONG: 8,
}
_WHOLE_SECONDS = {Logged.TIME: 3, Logged.TIMESTAMP: 4, Logged.DATETIME: 5}


@dataclass(frozen=True)
class LoggedColumn:
    type: int
    size: int
    """In bytes. If it has a prefix, the most, where the log says."""
    prefix: int = 0
    """The size of the length that comes before each value."""
    digits: tuple[int, ...] = ()
    labels: tuple[bytes, ...] = ()


@dataclass(frozen=True, eq=False)
class Layout:
    table: MySQLTable
    columns: list[LoggedColumn]
    """The job's, in its order."""
    plan: Array
    """For each column in the log: SIZE, PREFIX, TARGET (the job's column, or -1) and IN_KEY."""


def _malformed() -> DataError:
    return DataError(f"The binlog holds a malformed table map. {COPY_AGAIN}")


class _Fields(BytesIO):
    def take(self, size: int) -> bytes:
        if len(taken := self.read(min(size, 1 << 31))) != size:
            raise _malformed()
        return taken

    def one_of(self, allowed: Container[int]) -> int:
        if (byte := self.take(1)[0]) not in allowed:
            raise _malformed()
        return byte

    def number(self) -> int:
        first = self.take(1)[0]
        return (
            first
            if first < 251
            else int.from_bytes(self.take({252: 2, 253: 3}.get(first, 8)), "little")
        )

    def name(self) -> str:
        return self.take(self.take(1)[0] + 1)[:-1].decode(errors="replace")

    def string(self) -> bytes:
        return self.take(self.number())

    def while_more(self) -> Iterator[_Fields]:
        while self.tell() < len(self.getvalue()):
            yield self


def table_name(body: bytes) -> tuple[str, str]:
    """`body` starts after the table's id and flags."""
    fields = _Fields(body)
    return fields.name(), fields.name()


def read_layout(body: bytes, table: MySQLTable) -> Layout:
    fields = _Fields(body)
    fields.name()
    fields.name()
    types, details = fields.string(), _Fields(fields.string())
    fields.take((len(types) + 7) // 8)
    extras = {each.take(1)[0]: _Fields(each.string()) for each in fields.while_more()}
    if _NAMES not in extras:
        raise DataError(
            f"Rows of {table.name} were logged without their columns' names. "
            f"Set binlog_row_metadata = 'FULL'. {COPY_AGAIN}"
        )
    names = [extras[_NAMES].string().decode(errors="replace").lower() for _ in types]
    logged = [_column(table, n, t, details, extras) for n, t in zip(names, types, strict=True)]
    plan = np.array([(each.size, each.prefix, -1, 0) for each in logged], np.int64)
    columns = []
    for target, column in enumerate(table.columns):
        index = names.index(column.name.lower()) if column.name.lower() in names else None
        found = None if index is None else logged[index]
        if (
            not found
            or found.type != logged_type(column)
            or found.digits not in ((), column.digits)
        ):
            raise DataError(
                f"In the binlog, {table.name} has no column {column.name!r} of the type "
                f"{column.declared}: the table was altered. {COPY_AGAIN}"
            )
        plan[index, TARGET], plan[index, IN_KEY] = target, column.name in table.key
        columns.append(found)
    return Layout(table, columns, plan)


def _column(
    table: MySQLTable, name: str, kind: int, details: _Fields, extras: dict[int, _Fields]
) -> LoggedColumn:
    match kind:
        case _ if kind in _FIXED:
            return LoggedColumn(kind, _FIXED[Logged(kind)])
        case Logged.FLOAT | Logged.DOUBLE:
            return LoggedColumn(kind, details.one_of([4 if kind == Logged.FLOAT else 8]))
        case Logged.TIME | Logged.TIMESTAMP | Logged.DATETIME:
            fraction = (details.one_of(range(7)) + 1) // 2
            return LoggedColumn(kind, _WHOLE_SECONDS[Logged(kind)] + fraction)
        case Logged.DECIMAL:
            precision = details.one_of(range(1, 66))
            digits = precision, details.one_of(range(precision + 1))
            return LoggedColumn(kind, decimal_size(*digits), digits=digits)
        case Logged.BIT:
            bits, size = details.take(2)
            return LoggedColumn(kind, size + (bits > 0))
        case Logged.BLOB | Logged.COMPRESSED_BLOB | Logged.GEOMETRY | Logged.JSON | Logged.VECTOR:
            return LoggedColumn(kind, 0, details.one_of(range(1, 5)))
        case Logged.VARCHAR | Logged.COMPRESSED_VARCHAR:
            size = int.from_bytes(details.take(2), "little")
            return LoggedColumn(kind, size, 1 + (size > 255))
        case Logged.STRING:
            kind, size = details.take(2)
            if kind in (Logged.ENUM, Logged.SET):
                lists = extras.get(_ENUM_LABELS if kind == Logged.ENUM else _SET_LABELS, _Fields())
                labels = tuple(lists.string() for _ in range(lists.number()))
                return LoggedColumn(kind, size, labels=labels)
            # Two more bits of the size are kept, flipped, in the type.
            size |= (~kind & 0x30) << 4
            return LoggedColumn(Logged.STRING, size, 1 + (size > 255))
    raise DataError(
        f"The column {name!r} of {table.name} is stored in an old or unknown format (type {kind}). "
        f"Rebuild the table with ALTER TABLE {table.name} FORCE. {COPY_AGAIN}"
    )
