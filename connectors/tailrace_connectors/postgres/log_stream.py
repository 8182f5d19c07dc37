"""Keep the replication connection alive, acknowledge positions, and report how far behind it is.

Invariant: this goes on while the job is stalled, and acknowledges only what it was told to.
"""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from tailrace_connectors.postgres.connection import identifier, literal
from tailrace_connectors.postgres.messages import Messages
from tailrace_connectors.postgres.pacing import Pacing, narrow_window, receive_paced
from tailrace_connectors.postgres.pgoutput import status_update
from tailrace_connectors.postgres.slot import Slot
from tailrace_connectors.postgres.tables import show_lsn
from tailrace_core.errors import OutageError

if TYPE_CHECKING:
    from tailrace_connectors.postgres.source import PostgresCDC

# A chunk costs about a millisecond however small it is, so a trickle is let gather.
_GATHER_S = 0.04
_WAIT_S = 0.02
_STATUS_EVERY_S = 0.25
_MEASURE_EVERY_S = 1.0


class LogStream:
    def __init__(self, source: PostgresCDC, slot: str, lsn: int, resources: ExitStack) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._failure: Exception | None = None
        self._lsn = self._earlier_end = lsn
        self._current_at = time.time()
        self._slot = Slot(resources.enter_context(source.connect()), slot)
        session = resources.enter_context(source.connect_to_slot(slot))
        # The server then speaks often enough while it decodes a long transaction of other tables.
        session.run(f"SET wal_sender_timeout = {int(source.timeout_s * 1000)}")
        narrow_window(session)
        self._pacing = Pacing()
        options = f"proto_version '1', publication_names {literal(identifier(slot))}"
        start = f"START_REPLICATION SLOT {identifier(slot)} LOGICAL {show_lsn(lsn)} ({options})"
        self._slot.check_reaches(lsn)
        self.messages = Messages(session, start)
        # Only now is the slot ours, so that nothing else can move it.
        self._slot.check_reaches(lsn)
        self.first_end = self._slot.backlog()[0]
        """Where the log ended when reading began."""
        resources.callback(self._stop)
        self._threads = [
            threading.Thread(target=self._repeat, args=each, name="postgres", daemon=True)
            for each in ((self._send_status, _STATUS_EVERY_S), (self._measure, _MEASURE_EVERY_S))
        ]
        for thread in self._threads:
            thread.start()

    def gather(self, most: int) -> None:
        """Add to `messages` for a moment, up to `most` in all."""
        deadline = time.monotonic() + _GATHER_S
        self._receive(most)
        while not self.messages.full and time.monotonic() < deadline:
            self.messages.wait(_WAIT_S)
            self._receive(most)

    def reached(self, lsn: int, commit_time_s: float | None) -> None:
        self._lsn = lsn
        self._current_at = commit_time_s or self._current_at

    def acknowledge(self, lsn: int) -> None:
        self._send_status(lsn)

    def _receive(self, most: int) -> None:
        if self._failure is not None:
            raise self._failure
        receive_paced(self.messages, most, self._pacing, self._lock)
        if self.messages.ended:
            raise OutageError(f"{self._source.dsn.location} ended its log: it is shutting down.")

    def _send_status(self, flushed: int = 0) -> None:
        # A server that is shutting down waits until all that it sent is flushed, or, if a status
        # names no flushed position, received. So the regular status names none.
        with self._lock:
            self.messages.send(status_update(self._lsn, flushed))

    def _measure(self) -> None:
        end, retained = self._slot.backlog()
        behind = self._lsn < max(self._earlier_end, self.first_end)
        if not behind:
            self._current_at = max(self._current_at, time.time() - _MEASURE_EVERY_S)
        self._earlier_end = end
        self._source.context.counters.gauges = {
            "lag_bytes": max(end - self._lsn, 0),
            "lag_seconds": max(time.time() - self._current_at, 0) if behind else 0,
            "retained_wal_bytes": retained,
        }

    def _repeat(self, action: Callable[[], None], every_s: float) -> None:
        try:
            action()
            while not self._closed.wait(every_s):
                action()
        except Exception as error:
            self._failure = error

    def _stop(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()
