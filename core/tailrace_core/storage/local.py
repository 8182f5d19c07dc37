"""Files on local disk, or on a mounted file system.

Invariant: when a write or a rename returns, the file and every folder entry that leads to it
have been synced, so they survive a power cut.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

from tailrace_core.storage.driver import CHUNK_BYTES, Driver, Fault, FileInfo

_FAULTS: dict[int | None, Fault] = {
    errno.ENOENT: Fault.MISSING,
    errno.ENOSPC: Fault.FULL,
    errno.EDQUOT: Fault.FULL,
    **dict.fromkeys(
        (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EMFILE, errno.ENFILE),
        Fault.UNAVAILABLE,
    ),
}


class LocalDriver(Driver):
    advice = "Check the path and its permissions."

    def classify(self, error: Exception) -> Fault:
        return _FAULTS.get(getattr(error, "errno", None), Fault.REFUSED)

    def info(self, path: str) -> FileInfo:
        try:
            status = os.stat(path)
        except NotADirectoryError:
            raise FileNotFoundError(errno.ENOENT, path) from None
        is_dir = stat.S_ISDIR(status.st_mode)
        return FileInfo(path, 0 if is_dir else status.st_size, status.st_mtime, is_dir)

    def children(self, path: str) -> list[FileInfo]:
        return list(self.each_child(path))

    def each_child(self, path: str) -> Iterator[FileInfo]:
        if not (own := self.info(path)).is_dir:
            yield own
            return
        with os.scandir(path) as entries:
            for entry in entries:
                try:
                    child = self.info(entry.path)
                except FileNotFoundError:
                    continue
                yield child

    def read(self, path: str, start: int, end: int | None) -> bytes:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(start)
            return file.read(max(0, (size if end is None else min(end, size)) - start))

    def put(self, path: str, source: BinaryIO) -> None:
        with create(path) as file:
            shutil.copyfileobj(source, file, CHUNK_BYTES)
            sync(file, path)

    def make_folder(self, path: str) -> None:
        _make_folder(path)

    def rename(self, source: str, target: str) -> None:
        _make_folder(os.path.dirname(target))
        os.replace(source, target)
        for folder in dict.fromkeys(map(os.path.dirname, (target, source))):
            sync_path(folder)

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                os.unlink(path)

    def delete_tree(self, path: str) -> None:
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
        # Another process may be deleting the same tree.
        while os.path.lexists(path):
            with suppress(FileNotFoundError):
                shutil.rmtree(path)


def create(path: str) -> BinaryIO:
    _make_folder(os.path.dirname(path))
    return open(path, "wb")


def link(source: str | os.PathLike[str], path: str) -> bool:
    """Make `path` a durable hard link to `source`. False where the file systems do not allow it."""
    _make_folder(os.path.dirname(path))
    try:
        os.link(source, path)
    except OSError:
        return False
    with open(path, "rb") as file:
        sync(file, path)
    return True


def sync(file: BinaryIO, path: str) -> None:
    file.flush()
    os.fsync(file.fileno())
    sync_path(os.path.dirname(path))


def _make_folder(folder: str) -> None:
    if os.path.isdir(folder):
        return
    parent = os.path.dirname(folder)
    _make_folder(parent)
    os.makedirs(folder, exist_ok=True)
    sync_path(parent)


def sync_path(path: str | os.PathLike[str]) -> None:
    """Sync a file's contents, or a folder's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
