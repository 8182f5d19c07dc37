"""The supervisor's side of the template: keep one alive, and ask it for slots.

Invariant: nothing here blocks the event loop on the template or on a slot.
"""

import asyncio
import socket
import struct
from collections.abc import AsyncIterator
from dataclasses import dataclass

from tailrace_core.errors import OutageError, TailraceError
from tailrace_taskmanager.template import Template

# The framing of multiprocessing.connection, which the slot's end of the link speaks.
_LENGTH = struct.Struct("!i")
_Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class Fork:
    """A slot's process."""

    pid: int
    _link: _Stream
    _status: _Stream

    def send(self, message: bytes) -> None:
        writer = self._link[1]
        if not writer.is_closing():
            writer.write(_LENGTH.pack(len(message)))
            writer.write(message)

    async def messages(self) -> AsyncIterator[bytes]:
        reader = self._link[0]
        try:
            while True:
                (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                yield await reader.readexactly(length)
        except asyncio.IncompleteReadError, ConnectionError:
            return

    def kill(self) -> None:
        # The template sends the signal: as the parent, it alone knows that the pid is still ours.
        self._status[1].write_eof()

    async def exit_code(self) -> int | None:
        """Negative for a signal. None if the template died, which takes its slots with it."""
        return await _read_number(self._status[0])

    def close(self) -> None:
        self._link[1].transport.abort()
        self._status[1].transport.abort()


async def _read_number(reader: asyncio.StreamReader) -> int | None:
    try:
        line = await reader.readline()
    except ConnectionError:
        return None
    return int(line) if line else None


class Forks:
    def __init__(self, template: Template) -> None:
        self._watch(template)

    def _watch(self, template: Template) -> None:
        self._template = template
        self._settled = asyncio.Event()
        self._watcher = asyncio.create_task(self._replace_when_dead(template, self._settled))

    async def _replace_when_dead(self, template: Template, settled: asyncio.Event) -> int:
        loop = asyncio.get_running_loop()
        template.control.setblocking(False)
        warm = False
        try:
            while await loop.sock_recv(template.control, 1):
                warm = True
                settled.set()
        except ConnectionError:
            pass
        code = template.close()
        settled.set()
        # One that cannot even load is tried again only when a slot is wanted, not in a loop.
        if warm:
            self._watch(Template(*self._template.modules))
        return code

    async def warm(self) -> None:
        """Wait until a slot can be had at once."""
        if self._watcher.done():
            self._watch(Template(*self._template.modules))
        watcher = self._watcher
        await self._settled.wait()
        if not watcher.done():
            return
        if watcher.result() < 0:
            raise OutageError("The process that starts slots was killed.")
        raise TailraceError(
            "Slots cannot start, because Tailrace's libraries did not load. The TaskManager's "
            "error output has the reason. Check its Python environment."
        )

    async def fork(self) -> Fork:
        """Call once `warm` has returned."""
        (link, their_link), (status, their_status) = socket.socketpair(), socket.socketpair()
        fork = Fork(
            0,
            await asyncio.open_unix_connection(sock=link, limit=1 << 20),
            await asyncio.open_unix_connection(sock=status),
        )
        try:
            with their_link, their_status:
                sockets = [their_link.fileno(), their_status.fileno()]
                socket.send_fds(self._template.control, [b"f"], sockets)
            pid = await _read_number(fork._status[0])
        except OSError:
            pid = None
        if pid is None:
            fork.close()
            raise OutageError("The process that starts slots died, or could not start another.")
        fork.pid = pid
        return fork

    async def close(self) -> None:
        self._watcher.cancel()
        await asyncio.wait([self._watcher])
        self._template.close()
