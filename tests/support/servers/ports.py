"""Hand out loopback ports that stay free while a server restarts.

Invariant: no two test processes get the same port, because each holds a lock on its own until it
exits. The range is below the one that the kernel gives to outgoing connections.
"""

import os
import random
import socket
import tempfile
from pathlib import Path

from filelock import FileLock, Timeout

_PORTS = range(20_000, 32_000)
_LOCKS = Path(tempfile.gettempdir()) / f"tailrace-test-ports-{os.getuid()}"
_held = []


def free_port():
    _LOCKS.mkdir(exist_ok=True)
    for port in random.SystemRandom().sample(_PORTS, 200):
        lock = FileLock(_LOCKS / str(port), thread_local=False)
        try:
            lock.acquire(blocking=False)
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except Timeout, OSError:
            continue
        _held.append(lock)
        return port
    raise RuntimeError(f"No free port in {_PORTS}.")
