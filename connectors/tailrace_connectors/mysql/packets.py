"""Read a server's answer from the socket in bulk, and find its packets.

Invariant: a listed packet is whole and in one piece, however many the server sent it in.
"""

import select
import ssl
import time
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from tailrace_connectors.mysql.connection import Session
from tailrace_core.errors import OutageError
from tailrace_state.jit import Array, kernel

BATCH_BYTES = 4 << 20
_HEADER = 4
_CONTINUED = 0xFFFFFF
_ERROR = 0xFF

wide = cast(Callable[[Any], int], np.int64)
"""Makes any integer a signed word: Numba would take a mix of signed and unsigned as a float."""


class Packets:
    """Packet `i` is `data[starts[i]:ends[i]]`, and is not empty."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.data = np.empty(BATCH_BYTES, np.uint8)
        self.starts = self.ends = np.empty(0, np.int64)
        self._framed = self._filled = 0
        self._silent_s = 0.0

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def full(self) -> bool:
        return self._filled == len(self.data)

    def receive(self, wait_s: float) -> None:
        """Add what has arrived, waiting up to `wait_s` if nothing has."""
        if not self.full and not self._read():
            self._wait(wait_s)
            self._read()
        starts, ends, self._framed = _frame(self.data, self._framed, self._filled)
        if not (ends > starts).all():
            raise OutageError(f"{self.session.dsn.location} sent an empty packet.")
        for index in np.flatnonzero(self.data[starts] == _ERROR):
            self.session.raise_error(self.data[starts[index] : ends[index]].tobytes())
        self.starts, self.ends = np.append(self.starts, starts), np.append(self.ends, ends)
        if self.full and not len(self):
            self.grow()

    def grow(self) -> None:
        self.data = np.concatenate([self.data, np.empty_like(self.data)])

    def consume(self, count: int) -> None:
        """Forget the first `count`. Their bytes must no longer be in use."""
        start = int(self.starts[count]) if count < len(self) else self._framed
        rest = self.data[start : self._filled]
        if len(rest) < BATCH_BYTES < len(self.data):
            self.data = np.empty(BATCH_BYTES, np.uint8)
        self.data[: len(rest)] = rest
        self.starts, self.ends = self.starts[count:] - start, self.ends[count:] - start
        self._framed, self._filled = self._framed - start, len(rest)

    def _read(self) -> bool:
        link, before, room = self.session.socket, self._filled, self.data.data
        with self.session.translated():
            link.settimeout(0)
            try:
                while not self.full:
                    size = link.recv_into(room[self._filled :])
                    if not size and self._filled == before:
                        raise ConnectionResetError("it closed the connection")
                    if not size:
                        break  # What came last may say why.
                    self._filled += size
            except BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError:
                pass
            finally:
                link.settimeout(self.session.timeout_s)
        if self._filled > before:
            self._silent_s = 0.0
        return self._filled > before

    def _wait(self, longest_s: float) -> None:
        """Only time spent here counts as the server's silence."""
        if self._silent_s > self.session.timeout_s:
            raise OutageError(
                f"{self.session.dsn.location} has been silent for {self.session.timeout_s:g} s."
            )
        watcher, started = select.poll(), time.monotonic()
        watcher.register(self.session.socket, select.POLLIN)
        watcher.poll(longest_s * 1000)
        self._silent_s += min(time.monotonic() - started, 2 * longest_s)


@kernel
def little(data: Array, at: int, size: int) -> int:
    value = 0
    for i in range(size):
        value |= wide(data[at + i]) << (8 * i)
    return value


@kernel
def big(data: Array, at: int, size: int) -> int:
    value = 0
    for i in range(size):
        value = value << 8 | wide(data[at + i])
    return value


@kernel
def packed_integer(data: Array, at: int, end: int) -> tuple[int, int]:
    """The protocol's integer of 1, 3, 4 or 9 bytes, and where it ends. Negative if malformed."""
    if at >= end:
        return -1, end
    first = wide(data[at])
    if first < 251:
        return first, at + 1
    size = 2 if first == 252 else 3 if first == 253 else 8
    if first == 251 or at + 1 + size > end:
        return -1, end
    return little(data, at + 1, size), at + 1 + size


@kernel
def _frame(data: Array, at: int, filled: int) -> tuple[Array, Array, int]:
    starts = np.empty((filled - at) // _HEADER, np.int64)
    ends, count = np.empty_like(starts), 0
    while True:
        after, size = at, _CONTINUED
        while size == _CONTINUED and after + _HEADER <= filled:
            size = little(data, after, 3)
            after += _HEADER + size
        if size == _CONTINUED or after > filled:
            return starts[:count], ends[:count], at
        end = min(at + _HEADER + _CONTINUED, after)
        for piece in range(end, after, _HEADER + _CONTINUED):
            for i in range(piece + _HEADER, min(piece + _HEADER + _CONTINUED, after)):
                data[end] = data[i]
                end += 1
        starts[count], ends[count] = at + _HEADER, end
        count, at = count + 1, after
