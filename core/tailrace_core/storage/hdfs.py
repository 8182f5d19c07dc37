"""HDFS over its native protocol, through hdfs-native.

Invariant: every wait has a deadline. The library has none for the NameNode, so each call runs on a
thread that can be left behind. Its asynchronous client is no way out: it panics when it reconnects.
"""

import posixpath
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import islice
from typing import Any, BinaryIO

from hdfs_native import Client, FileStatus, WriteOptions

from tailrace_core.errors import StorageError
from tailrace_core.storage import hadoop
from tailrace_core.storage.driver import CHUNK_BYTES, SILENCE_TIMEOUT_S, Driver, Fault, FileInfo

# Enough to try each NameNode of a name service. `Storage` does the waiting.
_FAILOVER = {
    "dfs.client.failover.max.attempts": "5",
    "dfs.client.failover.sleep.base.millis": "10",
    "dfs.client.failover.sleep.max.millis": "20",
}


class HdfsDriver(Driver):
    advice = hadoop.ADVICE

    def __init__(self, root: str, host: str) -> None:
        super().__init__(root)
        self._address = root if host else None
        self._client = self._connect()

    def classify(self, error: Exception) -> Fault:
        if isinstance(error, FileNotFoundError) and hadoop.NOT_A_FILE not in str(error):
            return Fault.MISSING
        if isinstance(error, FileExistsError | IsADirectoryError | NotImplementedError):
            return Fault.REFUSED
        return hadoop.fault_of_exception(str(error))

    def info(self, path: str) -> FileInfo:
        return self._info(self._wait(self._client.get_file_info, path))

    def children(self, path: str) -> list[FileInfo]:
        statuses = self._wait(self._client.list_status, path)
        found: list[FileInfo] = []
        while page := self._wait(lambda: list(islice(statuses, 1000))):
            found.extend(map(self._info, page))
        return found

    def read(self, path: str, start: int, end: int | None) -> bytes:
        file = self._wait(self._client.read, path)
        end = len(file) if end is None else min(end, len(file))
        return b"".join(
            self._wait(file.read_range, offset, min(CHUNK_BYTES, end - offset))
            for offset in range(start, end, CHUNK_BYTES)
        )

    def put(self, path: str, source: BinaryIO) -> None:
        file = self._wait(self._create, path)
        while chunk := source.read(CHUNK_BYTES):
            self._wait(file.write, chunk)
        self._wait(file.hsync)
        self._wait(file.close)

    def make_folder(self, path: str) -> None:
        self._wait(self._client.mkdirs, path, 0o755, True)

    def rename(self, source: str, target: str) -> None:
        self.make_folder(posixpath.dirname(target))
        self._wait(self._client.rename, source, target, True)

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            self._wait(self._client.delete, path, False)

    def delete_tree(self, path: str) -> None:
        self._wait(self._client.delete, path, True)

    def _connect(self) -> Client:
        try:
            return Client(self._address, _FAILOVER)
        except (RuntimeError, ValueError) as error:
            raise StorageError(
                f"Cannot use {self.root}: {error}. Write hdfs://host:port/path, or set "
                "HADOOP_CONF_DIR to the folder of your core-site.xml and hdfs-site.xml."
            ) from None

    def _create(self, path: str) -> Any:
        wrapper: Any = self._client.create(path, WriteOptions(overwrite=True, create_parent=True))
        # Its finaliser would close the file with no deadline, on whichever thread collects it.
        wrapper.close = lambda: None
        return wrapper.inner

    def _info(self, status: FileStatus) -> FileInfo:
        modified = status.modification_time / 1000
        return FileInfo(self.root + status.path, status.length, modified, status.isdir)

    def _wait[T](self, call: Callable[..., T], *arguments: object) -> T:
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(call(*arguments))
            except Exception as error:  # Not a panic: that times out, and gets a new client.
                outcome.set_exception(error)

        threading.Thread(target=run, name="hdfs", daemon=True).start()
        try:
            return outcome.result(SILENCE_TIMEOUT_S)
        except TimeoutError:
            # The client would go on using a connection that has died silently.
            self._client = self._connect()
            raise TimeoutError(f"No answer in {SILENCE_TIMEOUT_S} s") from None
