"""Hold the HTTP port, and load the web server when its first caller comes.

Invariant: until then nothing of it is imported, so a short job pays only for a socket.
"""

import asyncio
import errno
import socket
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from tailrace_core import options, rpc
from tailrace_core.config import Config
from tailrace_core.errors import ConfigError
from tailrace_core.tls import Tls
from tailrace_jobmanager.driver import in_thread
from tailrace_jobmanager.web.strangers import ListeningSocket

if TYPE_CHECKING:
    from aiohttp.web import AppRunner

    from tailrace_jobmanager.server import JobManager

_WILDCARDS = ("0.0.0.0", "::")


class Listener:
    """Unless `insists`, a port that is taken gives way to a free one even if it was asked for."""

    def __init__(self, owner: JobManager, config: Config, token: str, insists: bool) -> None:
        self._owner = owner
        self._config = config
        self._token = token
        tls = Tls.of(config)
        self._ssl = tls.server_context() if tls else None
        bound = config[options.REST_BIND_ADDRESS] or config[options.JOBMANAGER_BIND_HOST]
        asked = options.REST_PORT in config
        port = config[options.REST_PORT] if asked or config[options.JOBMANAGER_PORT] else 0
        self._socket = ListeningSocket(_listen(bound, port, insists and asked))
        host = config[options.JOBMANAGER_ADDRESS] if bound in _WILDCARDS else bound
        address = rpc.host_port(config[options.REST_ADDRESS] or host, self._socket.getsockname()[1])
        self.url = f"{'https' if tls else 'http'}://{address}"
        self._runner: asyncio.Task[AppRunner] | None = None
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._first_call)

    async def close(self) -> None:
        if self._runner is not None:
            await (await self._runner).cleanup()
        elif self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
        self._runner = None
        self._socket.close()

    def _first_call(self) -> None:
        self._loop.remove_reader(self._socket)
        self._runner = self._loop.create_task(self._serve())

    async def _serve(self) -> AppRunner:
        # On a thread, so that heartbeats and checkpoints go on meanwhile.
        await in_thread(partial(import_module, "tailrace_jobmanager.web.app"))
        from tailrace_jobmanager.web.app import serve

        return await serve(self._owner, self._config, self._token, self._socket, self._ssl)


def _listen(host: str, port: int, insists: bool) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and port and not insists:
            return _listen(host, 0, insists)
        raise ConfigError(
            f"Cannot serve the web UI on {rpc.host_port(host, port)}: {error.strerror}. Change "
            f"{options.REST_PORT.key} or {options.REST_BIND_ADDRESS.key}."
        ) from None
