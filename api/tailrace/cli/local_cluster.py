"""A cluster of background processes on this machine, recorded under the Tailrace home.

Invariant: only a process that was started here is ever signalled, and a start that fails leaves
none behind.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from tailrace.cli.finding import local_jobmanagers_folder
from tailrace.client import contacts
from tailrace.client.connection import Connection
from tailrace.client.contacts import Contact
from tailrace_core.config import Config
from tailrace_core.errors import ClusterError
from tailrace_core.home import cluster_token, tailrace_home

_START_TIMEOUT_S = 60.0
_STOP_TIMEOUT_S = 20.0
_POLL_S = 0.02


def folder() -> Path:
    return tailrace_home() / "cluster"


def start(config: Config, taskmanagers: int, slots: int) -> tuple[str, str]:
    """Returns the JobManager's address, and a link to its web UI."""
    if contacts.living(folder()):
        raise ClusterError("A local cluster is running already. End it: `tailrace cluster stop`.")
    token = cluster_token(create=True)
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ClusterError(
            f"Cannot make {folder()}: {error.strerror}. Set TAILRACE_HOME to a folder of yours."
        ) from None
    # Settings may hold secrets, so they go by an owner-only file and not by the command line.
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder()) as settings:
        json.dump(config.to_wire(), settings, ensure_ascii=False)
        settings.flush()
        servers = _Servers(settings.name)
        try:
            pid = servers.start("jobmanager", ["jobmanager"])
            address = servers.wait_for(lambda: _address_of(pid))
            for number in range(1, taskmanagers + 1):
                arguments = ["taskmanager", "-m", address, "--slots", str(slots)]
                servers.start(f"taskmanager-{number}", arguments)
            with Connection(address, token, config) as connection:
                servers.wait_for(lambda: len(connection.cluster().taskmanagers) >= taskmanagers)
                return address, connection.page_url("", signs_in=sys.stdout.isatty())
        except BaseException:
            _end(servers.contacts)
            raise


def stop() -> bool:
    """False if nothing was running."""
    running = contacts.living(folder())
    # The JobManager goes first, so that it does not take the end of the slots for a failure.
    for role in ("jobmanager", "taskmanager"):
        _end([contact for name, contact in running.items() if name.startswith(role)])
    contacts.living(folder())  # Drops the files of those that have ended.
    return bool(running)


def _address_of(pid: int) -> str | None:
    listening = contacts.living(local_jobmanagers_folder()).values()
    return next((contact.address for contact in listening if contact.pid == pid), None)


def _end(servers: Sequence[Contact]) -> None:
    for signal_to in (psutil.Process.terminate, psutil.Process.kill):
        for server in servers:
            if process := server.process():
                with suppress(psutil.NoSuchProcess):
                    signal_to(process)
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while any(server.process() for server in servers) and time.monotonic() < deadline:
            time.sleep(_POLL_S)


class _Servers:
    def __init__(self, config_file: str) -> None:
        self.contacts: list[Contact] = []
        self._config_file = config_file
        self._by_log: dict[Path, subprocess.Popen[bytes]] = {}

    def start(self, name: str, arguments: list[str]) -> int:
        log = folder() / f"{name}.log"
        with suppress(FileNotFoundError):
            log.replace(log.with_suffix(".previous.log"))
        with log.open("ab") as output:
            process = self._by_log[log] = subprocess.Popen(
                [sys.executable, "-P", "-m", "tailrace", *arguments, "--config", self._config_file],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.contacts.append(Contact.of(process.pid))
        self.contacts[-1].write(folder() / f"{name}-{process.pid}.json")
        return process.pid

    def wait_for[T](self, outcome: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not (result := outcome()):
            for log, process in self._by_log.items():
                if process.poll() is not None:
                    last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise ClusterError(
                        f"The cluster did not start. {last_words.removeprefix('Error: ')} ({log})"
                    )
            if time.monotonic() > deadline:
                raise ClusterError(f"The cluster did not become ready. See the logs in {folder()}.")
            time.sleep(_POLL_S)
        return result
