"""Folders and renames on top of a store that has only keys.

Invariant: a missing bucket is never taken for a missing file.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import batched

from tailrace_core.storage.driver import Driver, Fault, FileInfo

_KEYS_PER_DELETE = 1000


def fault_of_reply(status: int, code: str) -> Fault:
    """The meaning of an error reply. S3 and OSS use the same codes."""
    if status == 404 and code in ("NoSuchKey", "404", ""):
        return Fault.MISSING
    if status == 507 or "Quota" in code:
        return Fault.FULL
    passing = ("RequestTimeout", "InternalError", "SlowDown", "NoSuchUpload", "OperationAborted")
    # 412 is a conditional write that lost a race, perhaps against its own first try.
    if code in ("ConditionalRequestConflict", "BadDigest") or status == 412:
        return Fault.UNAVAILABLE
    # A bucket's encryption keys have a rate limit of their own, which is reported with a 400.
    if status in (408, 429, 500, 502, 503, 504) or code in passing or "Throttl" in code:
        return Fault.UNAVAILABLE
    return Fault.REFUSED


class ObjectDriver(Driver):
    @abstractmethod
    def head(self, key: str) -> FileInfo: ...

    @abstractmethod
    def scan(self, prefix: str, delimiter: str, page_size: int = 1000) -> Iterator[FileInfo]:
        """Keys and common prefixes, with any closing slash left on their URLs."""

    @abstractmethod
    def copy_key(self, source: str, target: str) -> None: ...

    @abstractmethod
    def delete_keys(self, keys: list[str]) -> None: ...

    def info(self, path: str) -> FileInfo:
        if file := self._file(path):
            return file
        # A reply to HEAD has no body, so it is this listing that reports a missing bucket.
        if any(self.scan(_prefix(path), "/", page_size=1)) or path == "/":
            return FileInfo(self.root + path, 0, 0, is_dir=True)
        raise FileNotFoundError(path)

    def children(self, path: str) -> list[FileInfo]:
        return list(self.each_child(path))

    def each_child(self, path: str) -> Iterator[FileInfo]:
        return self._entries(path, "/")

    def walk(self, path: str) -> Iterator[FileInfo]:
        return (entry for entry in self._entries(path, "") if not entry.is_dir)

    def put_atomically(self, path: str, data: bytes) -> None:
        self.put(path, BytesIO(data))

    def make_folder(self, path: str) -> None:
        """A folder exists here only while it holds a file."""

    def rename(self, source: str, target: str) -> None:
        self.copy_key(source[1:], target[1:])
        self.delete([source])

    def delete(self, paths: Sequence[str]) -> None:
        for some in batched(paths, _KEYS_PER_DELETE, strict=False):
            self.delete_keys([path[1:] for path in some])

    def delete_tree(self, path: str) -> None:
        self.delete([entry.url.removeprefix(self.root) for entry in self.scan(_prefix(path), "")])
        if self._file(path):
            self.delete([path])

    def _file(self, path: str) -> FileInfo | None:
        try:
            return None if path == "/" else self.head(path[1:])
        except Exception as error:
            if self.classify(error) is Fault.MISSING:
                return None
            raise

    def _entries(self, path: str, delimiter: str) -> Iterator[FileInfo]:
        prefix, is_empty = _prefix(path), True
        for entry in self.scan(prefix, delimiter):
            # Some tools mark a folder with an empty object whose key ends in a slash.
            if entry.url != f"{self.root}/{prefix}":
                is_empty, is_folder = False, entry.url.endswith("/")
                yield FileInfo(entry.url[:-1], 0, 0, is_dir=True) if is_folder else entry
        if is_empty and (file := self._file(path)):
            yield file


def _prefix(path: str) -> str:
    return f"{path}/".lstrip("/")
