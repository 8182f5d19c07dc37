"""Run one of the tests' real servers for the length of a benchmark."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tests.support.servers.install import ensure_installed, why_missing
from tests.support.servers.server import Server


@contextmanager
def running[S: Server](kind: type[S], folder: Path, *options: Any, **named: Any) -> Iterator[S]:
    """Install it first if need be. The options go to `kind`."""
    ensure_installed(kind)
    if reason := why_missing(kind):
        raise SystemExit(reason)
    folder.mkdir(parents=True, exist_ok=True)
    with kind(folder, *options, **named) as server:
        yield server
