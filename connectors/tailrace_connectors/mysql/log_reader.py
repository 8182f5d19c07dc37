"""Read the binlog from a position, in chunks that end between transactions, and report the lag.

Invariant: a chunk is consistent only if it cuts no transaction, and no copied row is newer than it.
The log is opened after the whole copy, so the place where it then ends is past every copied row.
"""

import threading
import time
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from tailrace_connectors.mysql.catalog import log_file_ends
from tailrace_connectors.mysql.changes import Changes
from tailrace_connectors.mysql.events import TIME, EventScanner
from tailrace_connectors.mysql.gtids import Gtids
from tailrace_connectors.mysql.packets import Packets
from tailrace_connectors.mysql.tables import FILE_SHIFT, LogPosition
from tailrace_operators.cdc.events import EVENTS
from tailrace_operators.source import Chunk, SplitReader

if TYPE_CHECKING:
    from tailrace_connectors.mysql.source import MySQLCDC

_WAIT_S = 0.02
# A chunk costs about a millisecond however small it is, so a trickle is let gather.
_GATHER_S = 0.03
_NAP_S = 0.003
_MEASURE_EVERY_S = 1.0


class LogReader(SplitReader):
    def __init__(self, source: MySQLCDC, position: LogPosition) -> None:
        self._source = source
        self._scanner = EventScanner()
        self._reported: LogPosition | None = None
        self._newest_s = time.time()
        self._closed = threading.Event()
        self._failure: Exception | None = None
        with ExitStack() as resources:
            self._gauge_session = resources.enter_context(source.connect())
            self._first_end = log_file_ends(self._gauge_session)[-1]
            session = resources.enter_context(source.connect())
            parse = partial(Gtids.parse, session)
            self._changes = Changes(source.tables, position, parse, source.ignore_cascades)
            parse(position.gtids).request_rest(session)
            self._packets = Packets(session)
            self._resources = resources.pop_all()
        self._gauge = threading.Thread(target=self._measure_lag, name="mysql", daemon=True)
        self._gauge.start()

    def read(self, max_rows: int) -> Chunk | None:
        if self._failure is not None:
            raise self._failure
        self._gather()
        events, changes = self._scanner.scan(self._packets), self._changes
        frames = []
        if len(events.fields):
            frames = changes.decode(events)
            self._newest_s = events.transactions[-1, TIME] / 1e6 or self._newest_s
            self._packets.consume(len(events.fields))
        if changes.position.replaying and self.caught_up():
            changes.end_replay()
        position = changes.position
        if position == self._reported and not frames:
            return None
        self._reported = position
        rows = pl.concat(frames) if frames else EVENTS.to_frame()
        return Chunk(rows, position, consistent=not (position.replaying or position.begun))

    def caught_up(self) -> bool:
        return self._scanner.reached >= self._first_end

    def close(self) -> None:
        self._closed.set()
        self._gauge.join()
        self._resources.close()

    def _gather(self) -> None:
        packets, deadline = self._packets, time.monotonic() + _GATHER_S
        packets.receive(_WAIT_S)
        while len(packets) and not packets.full and time.monotonic() < deadline:
            time.sleep(_NAP_S)
            packets.receive(_NAP_S)

    def _measure_lag(self) -> None:
        """On a thread, so that it goes on while the job is stalled."""
        earlier_end = self._first_end
        try:
            while not self._closed.wait(_MEASURE_EVERY_S):
                ends, reached = log_file_ends(self._gauge_session), self._scanner.reached
                starts = (max(end >> FILE_SHIFT << FILE_SHIFT, reached) for end in ends)
                # Reading what was logged a moment ago is no lag.
                behind, earlier_end = reached < earlier_end, ends[-1]
                self._source.context.counters.gauges = {
                    "lag_bytes": sum(max(b - a, 0) for a, b in zip(starts, ends, strict=True)),
                    "lag_seconds": max(time.time() - self._newest_s, 0) if behind else 0,
                }
        except Exception as error:
            self._failure = error
