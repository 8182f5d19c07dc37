"""Run one real server as child processes.

Invariant: it keeps its ports and data across a restart, and listens on loopback only, unless it is
given a `host` in a private network namespace.
"""

import os
import signal
import subprocess
import time
import urllib.request
from abc import abstractmethod
from contextlib import contextmanager

from tests.support.servers.install import Installable

LOOPBACK = "127.0.0.1"
_START_TIMEOUT_S = 120


class Server(Installable):
    """As a context manager, it runs for the length of the block."""

    def __init__(self, folder, host=LOOPBACK):
        self.folder = folder
        self.host = host
        self.log = folder / "server.log"
        self._processes = []

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    @abstractmethod
    def launch(self):
        """Call `spawn` for each process."""

    @abstractmethod
    def is_ready(self):
        """Whether it serves requests. An OSError means not yet."""

    def spawn(self, *command, env=None):
        with self.log.open("ab") as log:
            self._processes.append(
                subprocess.Popen(
                    command,
                    cwd=self.folder,
                    env=os.environ | (env or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            )

    def start(self):
        """Start it, unless it is running, and wait until it is ready."""
        if not self._processes:
            self.launch()
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not self._answers():
            if time.monotonic() > deadline or any(p.poll() is not None for p in self._processes):
                self.stop()
                raise RuntimeError(f"{self.name} did not start:\n{self.log.read_text()[-4000:]}")
            time.sleep(0.05)

    def stop(self):
        """Kill it, as a crash would."""
        self._signal(signal.SIGKILL)
        while self._processes:
            self._processes.pop().wait()

    def restart(self):
        self.stop()
        self.start()

    @contextmanager
    def stopped(self):
        """An outage in which connections are refused."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """An outage in which connections are accepted and never answered."""
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _signal(self, number):
        for process in self._processes:
            process.send_signal(number)

    def _answers(self):
        try:
            return self.is_ready()
        except OSError:
            return False


def http(port, path, method="GET", host=LOOPBACK):
    """The body of a request to a test server, sent past any proxy."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(f"http://{host}:{port}{path}", method=method)
    with opener.open(request, timeout=10) as response:
        return response.read()
