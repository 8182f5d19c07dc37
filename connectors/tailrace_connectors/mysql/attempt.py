"""Decide where one attempt of a job reads the log from, and what is left to copy.

Invariant: a table's log starts at transactions that all later queries see, and the table is checked
after that point. So no change to its rows or columns falls between the copy and the log.
"""

import time
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from tailrace_connectors.cdc.source import COPY_PHASE, LOG_PHASE
from tailrace_connectors.mysql import catalog
from tailrace_connectors.mysql.column_types import INTEGERS
from tailrace_connectors.mysql.connection import Session, identifier
from tailrace_connectors.mysql.gtids import Gtids
from tailrace_connectors.mysql.pages import Pages
from tailrace_connectors.mysql.tables import COPY_AGAIN, KeyRange, LogPosition, MySQLTable
from tailrace_core.errors import RestoreError, TailraceError
from tailrace_operators.source import Split

if TYPE_CHECKING:
    from tailrace_connectors.mysql.source import MySQLCDC

_SMALLEST_RANGE_ROWS = 10_000
_LONGEST_STRIDE_ROWS = 500_000
_WALK_S = 20


def plan_attempt(
    source: MySQLCDC, session: Session, known: Sequence[Split], parallelism: int
) -> list[Split]:
    tables = source.tables
    catalog.check_server(session, {table.database for table in tables.values()})
    stored = [msgspec.convert(s.position, LogPosition) for s in known if s.phase == LOG_PHASE]
    log = stored[0] if stored else LogPosition(str(Gtids.visible(session)), {})
    source.check_layouts(log.layouts)
    gtids = Gtids.parse(session, log.gtids)
    if not gtids.is_within(logged := Gtids.logged(session)):
        raise RestoreError(
            f"{source.dsn.location} lacks transactions that this job has read: the job is at "
            f"{gtids}, and the server at {logged}. If it is a replica, let it catch up. If it was "
            f"reset or restored from a backup, the job cannot go on. {COPY_AGAIN}"
        )
    catalog.check_log(session, gtids)

    copies = [
        (msgspec.convert(split.position, KeyRange), max(split.size - split.read, 1))
        for split in known
        if split.phase == COPY_PHASE and not split.finished
    ]
    new = [table for name, table in tables.items() if name not in log.layouts]
    if new and stored:
        joined = dict.fromkeys((table.name for table in new), str(Gtids.visible(session)))
        log = replace(log, replaying=True, joined=log.joined | joined, prepared=[])
    for table in new:
        _check_unchanged(source, session, table)
        if not source.context.run.check_only:
            copies += _cut_into_ranges(source, session, table, parallelism)
    splits = [
        Split(f"copy {number}", keys, size)
        for number, (keys, size) in enumerate(copies)
        if keys.table in tables
    ]
    return [*splits, Split("log", replace(log, layouts=source.layouts()), phase=LOG_PHASE)]


def _check_unchanged(source: MySQLCDC, session: Session, table: MySQLTable) -> None:
    request = source.table(table.name, table.schema.names())
    now = catalog.describe_table(session, request, source.ignore_cascades)
    if (now.columns, now.key) != (table.columns, table.key):
        raise TailraceError(f"{table.name} was altered while the job started. Run the job again.")


def _cut_into_ranges(
    source: MySQLCDC, session: Session, table: MySQLTable, parallelism: int
) -> list[tuple[KeyRange, int]]:
    """Ranges of keys, each with about its number of rows."""
    rows = catalog.estimate_rows(session, table)
    count = min(parallelism, rows // _SMALLEST_RANGE_ROWS)
    first = table.column(table.key[0])
    bounds: list[list[str]] = []
    if count > 1 and first.type in INTEGERS:
        name, quoted = identifier(first.name), identifier(table.database, table.table)
        ends = session.rows(f"SELECT MIN({name}), MAX({name}) FROM {quoted}")[0]
        low, high = (end or 0 for end in ends)
        cuts = {low + (high - low) * i // count for i in range(1, count)}
        bounds = [[str(cut)] for cut in sorted(cuts, reverse=first.descending)]
    elif count > 1:
        bounds = _walk_key(source, table, rows // count, count - 1)
    return [
        (KeyRange(table.name, after, upto), rows // (len(bounds) + 1) + 1)
        for after, upto in zip([[], *bounds], [*bounds, []], strict=True)
    ]


def _walk_key(source: MySQLCDC, table: MySQLTable, rows: int, count: int) -> list[list[str]]:
    """Up to `count` keys, `rows` apart. The server can only find them by counting."""
    strides = -(-rows // _LONGEST_STRIDE_ROWS)
    keys: list[list[str]] = [[]]
    deadline = time.monotonic() + _WALK_S
    with closing(Pages(source.connect)) as pages:
        while len(keys) <= strides * count and time.monotonic() < deadline:
            if not (key := pages.key_ahead(table, keys[-1], rows // strides)):
                break
            keys.append(key)
    return keys[1:][::-strides][::-1]
