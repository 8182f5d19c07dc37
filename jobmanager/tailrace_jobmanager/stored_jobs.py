"""Keep the jobs that are to be running, so that the next JobManager can go on with them.

Invariant: a job's code and settings reach storage only encrypted, under a key that comes from the
cluster token. Its entry is written after them, and is authenticated with them.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from tailrace_core.errors import ConfigError, RestoreError, TailraceError
from tailrace_core.ha.election import Deposed, Entries
from tailrace_core.storage import Storage, join_url
from tailrace_proto.client_pb2 import SubmitRequest

_PREFIX = "job-"
_GRAPH = ".graph"
_SALT_BYTES = 16
_NONCE_BYTES = 12


@dataclass(frozen=True)
class StoredJob:
    """Part of the stored format. It holds no secret."""

    id: str
    name: str
    submitted_ms: int
    job_url: str
    replaces: str
    """The writer of the name's record when this job was admitted; empty if there was none."""
    origin_run: str = ""
    origin_checkpoint: int = 0
    """What it was started from, which its owner must spare until the job has been taken up."""

    def text(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)


class FolderEntries:
    """Entries as files, for a JobManager that has no successor but itself."""

    def __init__(self, storage: Storage, url: str) -> None:
        self._storage = storage
        self._url = url

    def names(self) -> list[str]:
        files = (file.name for file in self._storage.list(self._url))
        return [name.removesuffix(".json") for name in files if name.endswith(".json")]

    def read(self, name: str) -> str | None:
        try:
            return self._storage.read(self._file(name)).decode(errors="replace")
        except FileNotFoundError:
            return None

    def write(self, name: str, text: str | None) -> None:
        if text is None:
            self._storage.delete([self._file(name)])
        else:
            self._storage.write(self._file(name), text.encode())

    def _file(self, name: str) -> str:
        return join_url(self._url, f"{name}.json")


class StoredJobs:
    """Its calls block."""

    def __init__(self, entries: Entries, storage: Storage, url: str, token: str) -> None:
        self._entries = entries
        self._storage = storage
        self._url = url
        self._token = token
        self._adding: set[str] = set()
        # One key for all that it adds. Each derivation takes 16 MB, which malloc keeps per thread.
        self._salt = os.urandom(_SALT_BYTES)
        self._cipher = lru_cache(maxsize=4)(self._derive_cipher)

    def add(self, job: StoredJob, request: bytes) -> None:
        self._adding.add(job.id)
        try:
            self._add(job, request)
        finally:
            self._adding.discard(job.id)

    def sweep(self, confirm_term: Callable[[], None]) -> None:
        """Delete the graphs that have no entry, as a crash in `add` or `remove` leaves them."""
        # In this order: a listed graph that is no longer being added has its entry by now, and
        # while the term lasts, no successor can have added one.
        files = [file.name for file in self._storage.list(self._url)]
        graphs = {name.removesuffix(_GRAPH) for name in files if name.endswith(_GRAPH)}
        graphs -= self._adding.copy()
        graphs -= {name.removeprefix(_PREFIX) for name in self._entries.names()}
        if graphs:
            confirm_term()
            self._storage.delete([self._graph_url(job_id) for job_id in sorted(graphs)])

    def _add(self, job: StoredJob, request: bytes) -> None:
        salt, nonce = self._salt, os.urandom(_NONCE_BYTES)
        sealed = self._cipher(salt).encrypt(nonce, request, job.text().encode())
        self._storage.write(self._graph_url(job.id), b"".join((salt, nonce, sealed)))
        try:
            self._entries.write(_PREFIX + job.id, job.text())
        except Deposed:
            self._delete_graph(job.id)
            raise
        except TailraceError:
            self._take_back(job.id)
            raise

    def all(self) -> tuple[list[StoredJob], list[str]]:
        """The jobs, oldest first, and the names of entries that cannot be understood."""
        jobs, damaged = [], []
        for name in self._entries.names():
            if name.startswith(_PREFIX) and (text := self._entries.read(name)) is not None:
                try:
                    jobs.append(StoredJob(**json.loads(text)))
                except ValueError, TypeError:
                    damaged.append(name)
        return sorted(jobs, key=lambda job: job.submitted_ms), damaged

    def request(self, job: StoredJob) -> SubmitRequest:
        url = self._graph_url(job.id)
        try:
            content = memoryview(self._storage.read(url))
        except FileNotFoundError:
            raise RestoreError(f"The job's code, {url}, is missing. Run the job again.") from None
        salt, rest = bytes(content[:_SALT_BYTES]), content[_SALT_BYTES:]
        try:
            plain = self._cipher(salt).decrypt(
                rest[:_NONCE_BYTES], rest[_NONCE_BYTES:], job.text().encode()
            )
        except InvalidTag, ValueError:
            raise ConfigError(
                f"{url} was stored under another cluster token, or is damaged. Restart the "
                "JobManager with that token, or cancel the job and run it again to resume it."
            ) from None
        return SubmitRequest.FromString(plain)

    def remove(self, job_id: str) -> None:
        self._entries.write(_PREFIX + job_id, None)
        self._delete_graph(job_id)

    def _take_back(self, job_id: str) -> None:
        """For a refused job, whose entry may exist all the same."""
        try:
            self.remove(job_id)
        except Deposed:
            return  # The next leader may be running it.
        except TailraceError:
            self._delete_graph(job_id)  # Without that, it cannot start.

    def _delete_graph(self, job_id: str) -> None:
        with suppress(TailraceError):
            self._storage.delete([self._graph_url(job_id)])

    def _graph_url(self, job_id: str) -> str:
        return join_url(self._url, job_id + _GRAPH)

    def _derive_cipher(self, salt: bytes) -> AESGCM:
        # A slow derivation, because a token may have been chosen by a person.
        return AESGCM(Scrypt(salt, length=32, n=2**14, r=8, p=1).derive(self._token.encode()))
