"""Keep the record of a job, and let one run at a time hold its name.

Invariant: the record changes only by compare-and-set, so a run that has lost its name can complete
no further checkpoint.
"""

import fcntl
import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import msgspec
import xxhash

from tailrace_core.errors import ClusterError, RestoreError, StorageError
from tailrace_core.home import tailrace_home
from tailrace_core.storage import Storage, local_path
from tailrace_jobmanager.layout import record_url
from tailrace_jobmanager.record import JobRecord

KEPT_BY = "kept_by_cluster"
_NO_RECORD = b"null"


class JobStore(Protocol):
    """One job name's entry. Its calls block."""

    def acquire(self) -> bool:
        """Take the name until `release` or the death of this process, unless it is taken."""

    def read(self) -> JobRecord | None: ...

    def compare_and_set(self, expected: JobRecord | None, new: JobRecord | None) -> None:
        """Durably replace or delete the record; ClusterError if it is neither of the two.

        It succeeds if the record is `new` already, so repeating it settles an unknown outcome.
        """

    def release(self) -> None: ...


class FolderLock:
    """Held until `release` or the death of this process. `cure` is the folder's setting."""

    def __init__(self, url: str, name: str, cure: str) -> None:
        self._folder = local_path(url)
        digest = hashlib.sha256(url.encode()).hexdigest()
        # Remote stores have no locks, so theirs is kept by this machine.
        self._lock_path = (
            self._folder / name if self._folder else tailrace_home() / "locks" / digest
        )
        self._cure = cure if self._folder else "TAILRACE_HOME"
        self._lock: int | None = None

    def is_in_use_or_abandoned(self) -> bool:
        """Whether it was taken and never released."""
        return self._lock_path.exists()

    def acquire(self) -> bool:
        try:
            while self._lock is None:
                self._lock = _try_lock(self._lock_path)
        except BlockingIOError:
            return False
        except OSError as error:
            raise StorageError(
                f"The JobManager (process {os.getpid()}) cannot write {self._lock_path}: "
                f"{error.strerror}. Set {self._cure} to a folder that it can write."
            ) from None
        return True

    def release(self) -> None:
        if self._lock is None:
            return
        with suppress(OSError):
            self._lock_path.unlink()
            if self._folder:
                self._folder.rmdir()
        os.close(self._lock)
        self._lock = None


class FileJobStore(FolderLock):
    """The record is a file beside the job's checkpoints, changed under a file lock."""

    def __init__(self, storage: Storage, job_url: str) -> None:
        super().__init__(job_url, "_job.lock", cure="state.checkpoints.dir")
        self._storage = storage
        self._url = record_url(job_url)

    def read(self) -> JobRecord | None:
        try:
            content = self._storage.read(self._url)
        except FileNotFoundError:
            return None
        return None if content == _NO_RECORD else decode_record(content, self._url)

    def compare_and_set(self, expected: JobRecord | None, new: JobRecord | None) -> None:
        assert self._lock is not None
        version = self._storage.version(self._url)
        if version is None and expected is None and new is not None:
            # The write that creates the file could arrive again once the job has deleted it.
            self._storage.write_if(self._url, _NO_RECORD, None)
            version = self._storage.version(self._url)
        if self.read() not in (expected, new):
            raise ClusterError(
                f"{self._url} was changed or deleted while the job ran. If a JobManager on another "
                "machine runs a job of this name, give each its own name or checkpoint directory."
            )
        if new is None:
            self._storage.delete([self._url])
        else:
            self._storage.write_if(self._url, encode_record(new), version)


def _try_lock(path: Path) -> int | None:
    """None if the last holder removed the file meanwhile: that lock would exclude nobody."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        if path.is_symlink():
            raise
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return os.dup(descriptor)
        return None
    finally:
        os.close(descriptor)


def encode_record(record: JobRecord) -> bytes:
    fields = asdict(record)
    return json.dumps(fields | {"checksum": _checksum(fields)}, indent=2).encode()


def decode_record(content: bytes, place: str) -> JobRecord:
    try:
        fields = json.loads(content)
        if KEPT_BY not in fields:
            return _record_of(fields)
        reason = (
            f"says that the highly available cluster {fields[KEPT_BY]!r} knows the job's last "
            "checkpoint, and this JobManager finds no such entry. Run the job there. If that "
            "cluster or its entries are gone for good, delete the file,"
        )
    except ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError:
        place += ", which names the job's last checkpoint,"
        reason = "is damaged or from a newer Tailrace. Delete it,"
    raise RestoreError(f"{place} {reason} then start anew or from a checkpoint beside it with -s.")


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


def _record_of(stored: object) -> JobRecord:
    fields = msgspec.convert(stored, dict[str, Any])
    if fields.pop("checksum") != _checksum(fields):
        raise ValueError
    record = msgspec.convert(fields, JobRecord)
    if fields.keys() != vars(record).keys():
        raise KeyError
    # These name folders that get deleted.
    if not all(run.isalnum() for run in (record.run_id, *record.discarded_runs)):
        raise ValueError
    return record
