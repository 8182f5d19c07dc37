"""Owner-only files that say which process serves where, so that later commands can find it.

Invariant: a process is known by its pid and its start time, so a file left by a dead one never
leads to another process, nor its token to whoever has the port now.
"""

import json
import os
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import psutil

EMBEDDED_FOLDER = Path(".tailrace")
"""Under the working directory: all that embedded runs keep."""

EMBEDDED_CONTACTS = EMBEDDED_FOLDER / "running"


def _started(process: psutil.Process) -> float:
    # Counted from boot on Linux, where the absolute time moves whenever the clock is set.
    return round(process.create_time() - (psutil.boot_time() if psutil.LINUX else 0), 2)


@dataclass(frozen=True)
class Contact:
    pid: int
    started: float
    address: str = ""
    token: str = field(default="", repr=False)
    cluster: str = ""
    """Shared by JobManagers that stand by for each other."""

    @classmethod
    def of(cls, pid: int, address: str = "", token: str = "", cluster: str = "") -> Self:
        return cls(pid, _started(psutil.Process(pid)), address, token, cluster)

    def process(self) -> psutil.Process | None:
        """None once it has ended."""
        try:
            process = psutil.Process(self.pid)
            if _started(process) == self.started and process.status() != psutil.STATUS_ZOMBIE:
                return process
        except psutil.Error:
            pass
        return None

    def write(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, unnamed = tempfile.mkstemp(dir=path.parent)
        with os.fdopen(descriptor, "w") as file:
            json.dump(asdict(self), file)
        os.replace(unnamed, path)


def living(folder: Path) -> dict[str, Contact]:
    """This user's contacts in a folder, by file stem. Those of ended processes are removed."""
    contacts = {}
    for path in sorted(folder.glob("*.json")):
        try:
            if path.stat().st_uid != os.getuid():
                continue
            contact = Contact(**json.loads(path.read_bytes()))
        except OSError, ValueError, TypeError:
            continue  # Just removed by its owner, or cut short by a power failure.
        if contact.process():
            contacts[path.stem] = contact
        else:
            path.unlink(missing_ok=True)
    return contacts
