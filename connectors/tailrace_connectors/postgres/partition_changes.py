"""Bring stored rows into line with partitions that were attached, rewritten, detached or dropped.

Invariant: that happens only once the log has been read past the change, for an earlier event, such
as the DELETE that moved a row out of the default partition, would undo it. The log then pauses.
Rows of partitions that changed are put in doubt, those now attached are copied, and what is still
in doubt is retracted. So a row that the log had already brought is not emitted again.
"""

from typing import TYPE_CHECKING

import polars as pl
from msgspec.structs import replace

from tailrace_connectors.postgres import partitions, pgoutput
from tailrace_connectors.postgres.attempt import cut_into_ranges
from tailrace_connectors.postgres.connection import Session
from tailrace_connectors.postgres.copy_reader import CopyReader
from tailrace_connectors.postgres.log_rows import mark_log
from tailrace_connectors.postgres.tables import LogPosition, Part, PostgresTable
from tailrace_operators.cdc.events import DOUBTED, Event
from tailrace_operators.cdc.packing import pack_events

if TYPE_CHECKING:
    from tailrace_connectors.postgres.source import PostgresCDC


def part_event(
    table: PostgresTable, event: Event, part: int, stamp: pl.DataFrame | None = None
) -> pl.DataFrame:
    return pack_events(table, table.schema.to_frame().clear(1), event, stamp, parts=part)


class PartitionChanges:
    def __init__(self, source: PostgresCDC, session: Session) -> None:
        self._source = source
        self._session = session
        self._now: dict[int, Part] = {}
        self._copy: CopyReader | None = None
        self.possible = any(table.partitioned for table in source.tables.values())
        self._known_from = mark_log(session) if self.possible else 0
        """From this position on, the partitions are known to be those of `_now`."""

    def settled(self, position: LogPosition) -> bool:
        in_line = position.parts == self._now and not position.pauses_log
        return in_line and position.lsn >= self._known_from

    def notice(self, position: LogPosition) -> LogPosition:
        session, parts = self._session, dict(position.parts)
        before, now = self._now, partitions.current_parts(session, position.identities)
        if new := list(now.keys() - parts.keys()):
            created = partitions.created_in_place(session, position.identities, new)
            parts |= {oid: now[oid] for oid in created}
        for oid in parts.keys() & now.keys():
            if parts[oid].table != now[oid].table:
                parts[oid] = replace(parts[oid], moved=True)
        self._now = now
        # One that goes uncopied leaves `parts` right, but not for the time that it was there.
        if parts != now != before or not before.items() <= now.items():
            self._known_from = mark_log(session)
        copies = [keys for keys in position.copies if parts[keys.part] == now.get(keys.part)]
        return replace(position, parts=parts, copies=copies)

    def meet(
        self, relation: pgoutput.Relation, position: LogPosition
    ) -> tuple[str | None, LogPosition]:
        """The log is about to bring rows of `relation`. Gives its table, if that is captured."""
        if part := self._now.get(relation.oid):
            parts = {relation.oid: Part(part.table, attachment=None)} | position.parts
            return part.table, replace(position, parts=parts)
        if part := position.parts.get(relation.oid):
            return part.table, position
        if self.possible:
            self._known_from = mark_log(self._session)
            self._source.context.run.notify(
                f"Skipping the changes of {relation.name}: it is no part of a captured table now."
            )
        return None, position

    def begin(self, position: LogPosition) -> tuple[list[pl.DataFrame], LogPosition]:
        """Between transactions: pause the log, if a change is due."""
        if position.parts == self._now or position.lsn < self._known_from:
            return [], position
        tables, old = self._source.tables, position.parts
        doubts = {oid: part.table for oid, part in old.items() if part != self._now.get(oid)}
        copies = [
            replace(keys, slot=position.slot)
            for oid, part in self._now.items()
            if part != old.get(oid)
            for keys, _ in cut_into_ranges(self._session, tables[part.table], oid, 1)
        ]
        events = [part_event(tables[name], Event.DOUBT, oid) for oid, name in doubts.items()]
        sweeps = sorted(set(doubts.values()))
        return events, replace(position, parts=self._now, copies=copies, sweeps=sweeps)

    def go_on(self, position: LogPosition, max_rows: int) -> tuple[pl.DataFrame, LogPosition]:
        """While the log is paused."""
        if not position.copies:
            table = self._source.tables[position.sweeps[0]]
            sweep = part_event(table, Event.TRUNCATE, DOUBTED)
            return sweep, replace(position, sweeps=position.sweeps[1:])
        self._copy = self._copy or CopyReader(self._source, position.copies[0])
        chunk = self._copy.read(max_rows)
        if chunk.finished:
            self.close()
            horizon = mark_log(self._session)
            position = replace(position, copies=position.copies[1:], horizon=horizon)
        return chunk.rows, position

    def close(self) -> None:
        if self._copy is not None:
            self._copy.close()
            self._copy = None
