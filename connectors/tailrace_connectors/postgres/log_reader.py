"""Read the log from a position, in chunks that end between transactions.

Invariant: a chunk is consistent only if it ends at a commit at or past the horizon, and the
catalog, read after it, shows no change that the rows lack. A transaction too long for one chunk is
cut, and a restart skips exactly the part that was emitted.
"""

import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import polars as pl
from msgspec.structs import replace

from tailrace_connectors.postgres import catalog, pgoutput
from tailrace_connectors.postgres.log_rows import LogRows, RowMessages, stamp_frame
from tailrace_connectors.postgres.log_stream import LogStream
from tailrace_connectors.postgres.partition_changes import PartitionChanges, part_event
from tailrace_connectors.postgres.partitions import CatalogVersion
from tailrace_connectors.postgres.pgoutput import (
    COMMIT_LSN,
    COMMIT_TIME,
    DONE_LSN,
    OPEN,
    SEQUENCE,
    XID,
)
from tailrace_connectors.postgres.slot import Slot
from tailrace_connectors.postgres.tables import LogPosition
from tailrace_operators.cdc.events import EVENTS, Event
from tailrace_operators.source import Chunk, SplitReader
from tailrace_state.jit import Array

if TYPE_CHECKING:
    from tailrace_connectors.postgres.source import PostgresCDC

_UNCUT_MESSAGES = 16_384
_CHECK_EVERY_S = 2.0
_NO_XIDS = np.empty(0, np.int64)


class LogReader(SplitReader):
    def __init__(self, source: PostgresCDC, position: LogPosition) -> None:
        self._source = source
        self._position = position
        self._reported: LogPosition | None = None
        self._said_caught_up = False
        self._state = np.zeros(6, np.int64)
        self._state[DONE_LSN] = position.lsn
        self._checked_at = 0.0
        self._publication_trimmed = False
        with ExitStack() as resources:
            self._session = session = resources.enter_context(source.connect())
            self._version = CatalogVersion(session, position.identities, position.slot)
            self._partitions = PartitionChanges(source, session)
            resources.callback(self._partitions.close)
            self._check_tables(_NO_XIDS)
            self._stream = LogStream(source, position.slot, position.lsn, resources)
            self._resources = resources.pop_all()
        self._rows = {name: LogRows(table, self._session) for name, table in source.tables.items()}

    def read(self, max_rows: int) -> Chunk | None:
        caught_up = self._reported is not None and self._reported.lsn >= self._stream.first_end
        if caught_up and not self._said_caught_up:
            self._said_caught_up = True
            return None
        if self._position.pauses_log:
            rows, self._position = self._partitions.go_on(self._position, max_rows)
            self._reported = None
            return Chunk(rows, self._position, consistent=False)
        tags = self._gather(max(max_rows, _UNCUT_MESSAGES))
        events = self._decode(tags) if len(tags) else []
        if not self._state[OPEN]:
            doubts, self._position = self._partitions.begin(self._position)
            events += doubts
        position = self._position
        if caught_up and not events and position == self._reported:
            return None
        self._reported = position
        whole = position.lsn >= position.horizon and position.lsn > position.begun[0]
        rows = pl.concat(events) if events else EVENTS.to_frame()
        return Chunk(rows, position, consistent=whole and self._partitions.settled(position))

    def checkpointed(self, latest: Any, oldest: Any) -> None:
        if oldest is not None:
            self._stream.acknowledge(msgspec.convert(oldest, LogPosition).lsn)
            # No retained checkpoint needs a table that this attempt lacks.
            if not self._publication_trimmed:
                slot, notify = (
                    Slot(self._session, self._position.slot),
                    self._source.context.run.notify,
                )
                self._publication_trimmed = slot.publish_only(self._source.tables.values(), notify)

    def close(self) -> None:
        self._resources.close()

    def _gather(self, most: int) -> Array:
        """The tags of the messages that make the next chunk."""
        self._stream.gather(most)
        messages = self._stream.messages
        tags = pgoutput.read_tags(messages.data, messages.offsets[: messages.count + 1])
        if not tags.all():
            raise pgoutput.malformed()
        marks = np.flatnonzero((tags == pgoutput.BEGIN) | (tags == pgoutput.COMMIT))
        if not len(marks):
            unfinished = 0 if self._state[OPEN] else len(tags)
        else:
            unfinished = len(tags) if tags[marks[-1]] == pgoutput.COMMIT else marks[-1]
        return tags if messages.full and not unfinished else tags[:unfinished]

    def _decode(self, tags: Array) -> list[pl.DataFrame]:
        messages, state = self._stream.messages, self._state
        offsets = messages.offsets[: len(tags) + 1]
        data = messages.data[: offsets[-1]]
        oids, stamps = pgoutput.follow_transactions(data, offsets, tags, state)
        begun_lsn, emitted = self._position.begun
        new = (stamps[COMMIT_LSN] != begun_lsn) | (stamps[SEQUENCE] > emitted)
        oids[~new] = 0

        xids = stamps[XID, stamps[SEQUENCE] > 0] if self._partitions.possible else _NO_XIDS
        self._check_tables(xids, closely=bool((tags == pgoutput.RELATION).any()))
        events, start = [], 0
        breaks = np.flatnonzero((tags == pgoutput.RELATION) | ((tags == pgoutput.TRUNCATE) & new))
        for end in (*breaks.tolist(), len(tags)):
            for name, picks in self._by_table(oids[start:end]).items():
                picks += start
                rows = RowMessages(data, offsets, picks, tags[picks], oids[picks], stamps[:, picks])
                packed, horizon = self._rows[name].events(rows, self._position.horizon)
                self._position = replace(self._position, horizon=horizon)
                events.append(packed)
            if end < len(tags):
                message = data[offsets[end] : offsets[end + 1]].tobytes()
                if tags[end] == pgoutput.RELATION:
                    self._learn(pgoutput.parse_relation(message))
                else:
                    stamp = stamp_frame(stamps[:, end : end + 1])
                    events += self._truncations(pgoutput.parse_truncate(message), stamp)
            start = end
        messages.consume(len(tags))

        begun = self._position.begun
        if state[OPEN]:
            begun = max(begun, (int(state[COMMIT_LSN]), int(state[SEQUENCE])))
        self._position = replace(self._position, lsn=int(state[DONE_LSN]), begun=begun)
        self._stream.reached(self._position.lsn, state[COMMIT_TIME] / 1e6 if events else None)
        return events

    def _by_table(self, oids: Array) -> dict[str, Array]:
        parts: dict[str, list[int]] = {}
        for oid in pl.Series(oids).unique():
            if (part := self._position.parts.get(oid)) and not part.moved:
                parts.setdefault(part.table, []).append(oid)
        return {name: np.flatnonzero(np.isin(oids, each)) for name, each in parts.items()}

    def _learn(self, relation: pgoutput.Relation) -> None:
        """The server describes a table before its first row, and again after any change to it."""
        name, self._position = self._partitions.meet(relation, self._position)
        if name is not None:
            self._rows[name].learn(relation)

    def _truncations(self, oids: tuple[int, ...], stamp: pl.DataFrame) -> list[pl.DataFrame]:
        """One event for a table that loses all its partitions, so that its rows are read once."""
        events, parts = [], self._position.parts
        for name, table in self._source.tables.items():
            own = {oid for oid, part in parts.items() if part.table == name}
            for oid in [0] if own and own <= set(oids) else own.intersection(oids):
                events.append(part_event(table, Event.TRUNCATE, oid, stamp))
        return events

    def _check_tables(self, xids: Array, closely: bool = False) -> None:
        """The log says nothing of a table that was dropped, or of partitions that come and go."""
        session, position = self._session, self._position
        due = closely or time.monotonic() > self._checked_at + _CHECK_EVERY_S
        if self._version.changed(xids) or due:
            catalog.check_unchanged(session, position.identities)
            Slot(session, position.slot).check_publishes(self._source.tables.values())
            self._position = self._partitions.notice(position)
            self._checked_at = time.monotonic()
