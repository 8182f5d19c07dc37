"""The operations on stored files, the same for every scheme.

Invariant: a call ends in bounded time with its result, FileNotFoundError, StorageError or
OutageError, and no message holds a secret. Only `glob` gives meaning to characters in a path.
"""

import builtins
import errno
import io
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec
from typing import BinaryIO, cast

from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.errors import OutageError, StorageError, TailraceError
from tailrace_core.storage import local
from tailrace_core.storage.driver import CHUNK_BYTES, Driver, Fault, FileInfo
from tailrace_core.storage.streams import DurableWriter, RangeReader
from tailrace_core.storage.urls import Location, absolute_url, join_url, locate

_ATTEMPTS = 5
_RETRY_FOR_S = 4
_READ_AHEAD_BYTES = 2**20
_LOCAL = local.LocalDriver("")
_WILDCARD = re.compile(r"[*?[]")


class Storage:
    """Blocking and thread-safe. A store's library is imported when it is first used."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._drivers: dict[tuple[str, str], Driver] = {("", ""): _LOCAL}

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes:
        """The bytes from `start` up to `end`, or up to the end of the file if that comes first."""
        if end is not None and end <= start:
            return b""
        return self._run("read", url, lambda driver, path: driver.read(path, start, end))

    def open_read(self, url: str) -> BinaryIO:
        location = locate(url)
        if not location.scheme:
            with self._explained("read", url, _LOCAL):
                return open(location.path, "rb")
        reader = RangeReader(self.info(url).size, partial(self.read, url))
        return io.BufferedReader(reader, _READ_AHEAD_BYTES)

    def write(self, url: str, data: bytes) -> None:
        """Store `data` durably. A reader sees the old file or the new one, never a part."""
        self._run("write", url, lambda driver, path: driver.put_atomically(path, data))

    def version(self, url: str) -> str | None:
        """For `write_if`. None where there is no file, on a store that has versions."""
        return self._run("read", url, lambda driver, path: driver.version(path))

    def write_if(self, url: str, data: bytes, version: str | None) -> None:
        """As `write`. On S3, an OutageError unless the file still has this `version`.

        A request that has timed out may yet arrive, and must then not undo later ones.
        """
        self._run("write", url, lambda driver, path: driver.put_if(path, data, version))

    def open_write(self, url: str) -> BinaryIO:
        """A file that is durable once closed. Until then a part of it may be visible."""
        location = locate(url)
        explained = partial(self._explained, "write", url, _LOCAL)
        with explained():
            if location.scheme:
                # Spooled to disk, so that a failed upload can be repeated.
                file: BinaryIO = self._spool()
                publish = partial(self._put, url, file)
            else:
                file = local.create(location.path)
                publish = partial(local.sync, file, location.path)
        return cast(BinaryIO, DurableWriter(file, publish, explained))

    def upload(self, path: str | os.PathLike[str], url: str) -> None:
        self.copy(os.path.abspath(path), url)

    def share(self, path: str | os.PathLike[str], url: str) -> None:
        """Upload a file that will never change. On one file system its bytes are not copied."""
        linked = self._run("write", url, lambda store, to: store is _LOCAL and local.link(path, to))
        if not linked:
            self.upload(path, url)

    def download(self, url: str, path: str | os.PathLike[str]) -> None:
        """Fetch a working copy, which is not synced to disk."""
        target = os.path.abspath(path)
        with (
            self.open_read(url) as source,
            self._explained("write", target, _LOCAL),
            local.create(target) as file,
        ):
            shutil.copyfileobj(source, file, CHUNK_BYTES)

    def copy(self, src: str, dst: str) -> None:
        """Copy a file durably, within one store or between two."""
        with self.open_read(src) as source:
            if locate(src) != locate(dst):
                self._put(dst, source)

    def info(self, url: str) -> FileInfo:
        return self._run("read", url, lambda driver, path: driver.info(path))

    def exists(self, url: str) -> bool:
        try:
            self.info(url)
        except FileNotFoundError:
            return False
        return True

    def list(self, url: str, recursive: bool = False) -> builtins.list[FileInfo]:
        """The files and folders in a folder, or every file under it, sorted by URL."""

        def entries(driver: Driver, path: str) -> builtins.list[FileInfo]:
            found = driver.walk(path) if recursive else driver.children(path)
            return sorted(found, key=lambda entry: entry.url)

        try:
            return self._run("list", url, entries)
        except FileNotFoundError:
            return []

    def visit(self, url: str, take: Callable[[FileInfo], None], recursive: bool = False) -> None:
        """As `list`, one at a time and in any order. After a retry, some are given again."""

        def entries(driver: Driver, path: str) -> None:
            for entry in driver.walk(path) if recursive else driver.each_child(path):
                take(entry)

        with suppress(FileNotFoundError):
            self._run("list", url, entries)

    def glob(self, pattern: str) -> builtins.list[FileInfo]:
        """The files and folders that match, sorted by URL.

        `*`, `?` and `[...]` match within a name, a leading dot too. `**` matches any folders.
        """
        if locate(pattern).scheme or pattern.startswith(("/", "file:/", "~")):
            location = locate(pattern)
            base, names = location._replace(path="/").url, location.path
        else:
            # The name of the working folder is no part of the pattern.
            base, names = os.getcwd(), pattern
        found = self._matches(base, [name for name in names.split("/") if name])
        return sorted(set(found), key=lambda entry: entry.url)

    def make_folder(self, url: str) -> None:
        """Make a folder and its parents durably. On an object store this does nothing."""
        self._run("create", url, lambda driver, path: driver.make_folder(path))

    def rename(self, src: str, dst: str) -> None:
        """Move a file durably within one store, replacing `dst`.

        An object store copies and then deletes, so a crash can leave both.
        """
        source, target = locate(src), locate(dst)
        if source[:2] != target[:2]:
            raise StorageError(f"Cannot rename {src} to {dst}: they are in different stores.")
        if source == target:
            self.info(src)
            return
        attempts = 0

        def move(driver: Driver, path: str) -> None:
            nonlocal attempts
            attempts += 1
            try:
                driver.rename(path, target.path)
            except Exception as error:
                if attempts == 1 or driver.classify(error) is not Fault.MISSING:
                    raise
                # An earlier attempt may have moved the file and lost only the reply.
                driver.info(target.path)

        self._run("rename", src, move)

    def delete(self, urls: str | Iterable[str]) -> None:
        """Delete those of the files that exist."""
        by_store: dict[tuple[str, str], builtins.list[Location]] = defaultdict(builtins.list)
        for url in [urls] if isinstance(urls, str) else urls:
            location = locate(url)
            by_store[location.scheme, location.host].append(location)
        for locations in by_store.values():
            self._delete_from_one_store(locations)

    def delete_tree(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self._run("delete", url, lambda driver, path: driver.delete_tree(path))

    def _delete_from_one_store(self, locations: builtins.list[Location]) -> None:
        paths = [location.path for location in locations]
        self._run("delete", locations[0].url, lambda driver, _: driver.delete(paths))

    def _matches(self, base: str, names: builtins.list[str]) -> Iterator[FileInfo]:
        if not names:
            with suppress(FileNotFoundError):
                yield self.info(base)
            return
        name, *rest = names
        if not _WILDCARD.search(name):
            yield from self._matches(join_url(base, name), rest)
            return
        if name == "**":
            yield from self._matches(base, rest or ["*"])
        folder = absolute_url(base)
        for entry in self.list(folder):
            if entry.url == folder or not fnmatchcase(entry.name, name):
                continue
            if entry.is_dir and (rest or name == "**"):
                yield from self._matches(entry.url, names if name == "**" else rest)
            elif not rest:
                yield entry

    def _spool(self) -> BinaryIO:
        if folder := self._config[options.TMP_DIR]:
            os.makedirs(folder, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder)

    def _put(self, url: str, source: BinaryIO) -> None:
        def put(driver: Driver, path: str) -> None:
            source.seek(0)
            driver.put(path, source)

        self._run("write", url, put)

    def _run[T](self, verb: str, url: str, operation: Callable[[Driver, str], T]) -> T:
        location = locate(url)
        driver = self._driver(location)
        with self._explained(verb, url, driver):
            if driver is _LOCAL:
                return operation(driver, location.path)
            return _retry(driver, partial(operation, driver, location.path))

    def _driver(self, location: Location) -> Driver:
        store = location.scheme, location.host
        if store not in self._drivers:
            self._drivers[store] = _remote_driver(*store, self._config)
        return self._drivers[store]

    @contextmanager
    def _explained(self, verb: str, url: str, driver: Driver) -> Iterator[None]:
        try:
            yield
        except TailraceError:
            raise
        except Exception as error:
            # The library's error is not chained, because a traceback would show it unredacted.
            raise self._explain(error, verb, url, driver) from None

    def _explain(self, error: Exception, verb: str, url: str, driver: Driver) -> Exception:
        lines = self._config.redact(str(error)).strip().splitlines() or [type(error).__name__]
        failure = f"Cannot {verb} {url}: {lines[0].rstrip('.')}."
        match driver.classify(error):
            case Fault.MISSING:
                return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
            case Fault.FULL:
                return OutageError(
                    f"{failure} The disk is full or over its quota. Free some space."
                )
            case Fault.UNAVAILABLE:
                return OutageError(
                    f"{failure} The store is unavailable. Check its address and that it is running."
                )
            case Fault.REFUSED:
                return StorageError(f"{failure} {driver.advice}")


def _retry[T](driver: Driver, attempt: Callable[[], T]) -> T:
    import tenacity

    def may_pass(error: BaseException) -> bool:
        return (
            isinstance(error, Exception)
            and not isinstance(error, TailraceError)
            and driver.classify(error) is Fault.UNAVAILABLE
        )

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        stop=tenacity.stop_after_attempt(_ATTEMPTS) | tenacity.stop_after_delay(_RETRY_FOR_S),
        wait=tenacity.wait_exponential(multiplier=0.1) + tenacity.wait_random(0, 0.1),
        reraise=True,
    )(attempt)


def _remote_driver(scheme: str, host: str, config: Config) -> Driver:
    root = f"{scheme}://{host}"
    if scheme == "hdfs":
        from tailrace_core.storage.hdfs import HdfsDriver

        return HdfsDriver(root, host)
    if scheme == "webhdfs":
        from tailrace_core.storage.webhdfs import WebHdfsDriver

        return WebHdfsDriver(root, host)
    if scheme == "oss":
        if find_spec("oss2") is None:
            raise StorageError("oss:// needs a driver. In Tailrace's clone: pip install '.[oss]'")
        from tailrace_core.storage.oss import OssDriver

        return OssDriver(root, host, config)
    from tailrace_core.storage.s3 import S3Driver

    return S3Driver(root, host, config)
