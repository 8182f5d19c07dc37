"""Time the reads of the log so that the server sends it in large packets.

The server writes each message to its socket by itself. While TCP's window is open each becomes a
packet, which doubles the server's work for a narrow row. Behind a closed window the writes only
join a queue. So the window is kept small, and is left to close whenever that queue runs empty.

Invariant: it pauses only once it has read what the server has just written, and then briefly. So a
link that is slow or long is read without a pause, and clocks affect nothing but speed.
"""

import math
import os
import socket
import time
from contextlib import AbstractContextManager

from tailrace_connectors.postgres.connection import Session
from tailrace_connectors.postgres.messages import Messages
from tailrace_connectors.postgres.pgoutput import written_s

# Linux doubles it. A window of under two segments stalls, and on loopback one has 64 kB.
_BUFFER_BYTES = 128 << 10
_NEAR_S = 0.001
# A pause is about as long as a server takes to write this much, which its queue has room for.
_QUEUE_BYTES = 1 << 20
_MESSAGE_S = 2.5e-6
_LONGEST_PAUSE_S = 0.03
_FRESH_S = 0.002
_CLOCK_DRIFT = 1e-3


def narrow_window(session: Session) -> None:
    """Unless the server is far: a round trip moves one window, which the system must then size."""
    if any(_round_trip_s(session) < _NEAR_S for _ in range(5)):
        with socket.socket(fileno=os.dup(session.connection.fileno())) as link:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)


def _round_trip_s(session: Session) -> float:
    with session.deadline(session.timeout_s):
        started = time.monotonic()
        session.connection.pgconn.exec_(b"")
        return time.monotonic() - started


class Pacing:
    """Times are in seconds on our monotonic clock, but for `written`, which is on the server's."""

    def __init__(self) -> None:
        self.due = 0.0
        """When to read next."""
        self._least_age = math.inf
        """That of a message which did not queue: the trip, and the difference of the clocks."""
        self._ended = 0.0

    def note_read(self, began: float, ended: float, written: float, mean_bytes: float) -> None:
        """A read emptied the socket. `written` is the time on its last message."""
        drift = (ended - self._ended) * _CLOCK_DRIFT
        self._least_age, self._ended = min(self._least_age + drift, ended - written), ended
        if began - written < self._least_age + _FRESH_S:
            self.due = ended + min(_QUEUE_BYTES / mean_bytes * _MESSAGE_S, _LONGEST_PAUSE_S)


def receive_paced(
    messages: Messages, most: int, pacing: Pacing, lock: AbstractContextManager[object]
) -> bool:
    """`messages.receive`, once it is due. The connection's `lock` is not held during the pause."""
    time.sleep(max(pacing.due - time.monotonic(), 0))
    began = time.monotonic()
    with lock:
        received = messages.receive(most)
    if received and not messages.full:
        start, end = messages.offsets[messages.count - 1 : messages.count + 1]
        written = written_s(messages.data[start:end])
        pacing.note_read(began, time.monotonic(), written, end / messages.count)
    return received
