"""Move a snapshot's files between the local disk and checkpoint storage.

Invariant: no file is handed on unless its size and checksum are those in the manifest.
"""

import os
import secrets
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from tailrace_core.errors import RestoreError
from tailrace_core.storage import Storage, join_url
from tailrace_proto.checkpoint_pb2 import StoredFile
from tailrace_state.local_folder import LocalFolder

_THREADS = 4


class Transfers:
    def __init__(self, storage: Storage, local: LocalFolder | None = None) -> None:
        self._storage = storage
        self._local = local
        self._threads = ThreadPoolExecutor(_THREADS, "state-transfer")

    def each[Item, Result](
        self, work: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """In parallel. Even after a failure, it returns only when no work is still running."""
        futures = [self._threads.submit(work, item) for item in items]
        try:
            return [future.result() for future in futures]
        finally:
            wait([future for future in futures if not future.cancel()])

    def upload(self, path: Path, local_name: str, checkpoint_id: int, url: str) -> StoredFile:
        """With no `url`, the content goes into the result."""
        with path.open("rb") as file:
            checksum, size = _checksum(file)
        name = f"{checkpoint_id}-{secrets.token_hex(12)}{path.suffix or '.manifest'}"
        stored = StoredFile(name=name, size=size, checksum=checksum, local_name=local_name)
        if url:
            self._storage.share(path, join_url(url, name))
            self._keep_copy(path, stored)
        else:
            stored.content = path.read_bytes()
        return stored

    def download(self, stored: StoredFile, url: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not self._link_copy(stored, path):
            try:
                if stored.HasField("content"):
                    path.write_bytes(stored.content)
                else:
                    self._storage.download(join_url(url, stored.name), path)
            except FileNotFoundError:
                raise _unusable(stored, url, "is missing") from None
            with path.open("rb") as file:
                if fault := fault_of(stored, file):
                    raise _unusable(stored, url, fault)
        self._keep_copy(path, stored)

    def is_stored(self, stored: StoredFile, url: str) -> bool:
        try:
            return self._storage.info(join_url(url, stored.name)).size == stored.size
        except FileNotFoundError:
            return False

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _keep_copy(self, path: Path, stored: StoredFile) -> None:
        if self._local and not stored.HasField("content"):
            self._local.keep_copy(path, stored.name)

    def _link_copy(self, stored: StoredFile, path: Path) -> bool:
        for copy in self._local.copies_of(stored.name) if self._local else ():
            with suppress(OSError), copy.open("rb") as file:
                if not fault_of(stored, file):
                    os.link(copy, path)
                    return True
        return False


def fault_of(stored: StoredFile, file: BinaryIO) -> str | None:
    checksum, size = _checksum(file)
    if size != stored.size:
        return f"is damaged: it has {size} bytes, not {stored.size}"
    return None if checksum == stored.checksum else "is damaged: its checksum is wrong"


def _checksum(file: BinaryIO) -> tuple[str, int]:
    digest, size = xxhash.xxh3_128(), 0
    while block := file.read(1 << 20):
        digest.update(block)
        size += len(block)
    return digest.hexdigest(), size


def _unusable(stored: StoredFile, url: str, fault: str) -> RestoreError:
    return RestoreError(
        f"The state file {join_url(url, stored.name) if url else stored.name} {fault}. "
        "Put back a good copy, or restore another checkpoint or savepoint with -s."
    )
