"""Remember how far each file of a watched path has been read, in about 24 bytes a file.

Invariant: files are told apart by name and never by date, so one that arrives late with an old
date is still new. Should two names share a hash, the second passes for a replacement of the
first, which is an error: it is not skipped.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from tailrace_core.storage import FileInfo

PARTLY_READ, WAITING = 0, 1
"""In place of a stamp: the file has more rows, or it ends in an unfinished one."""

_RECENT_AT_LEAST = 256
_RECENT_SHARE = 16
_BLOCK_BYTES = 8 << 10


class Entry(NamedTuple):
    """Part of the stored format, as `_ENTRY`."""

    name: int
    stamp: int
    """Of the file's size and date, when all of it had been read."""
    size: int
    fingerprint: int
    ahead: int
    """The reader's offset less `size`, which is mostly 0."""
    line: int
    head: int
    """A hash of its start, by which a copy is found. 0 until it has given a row."""
    gone_since: int = 0
    """In epoch minutes."""


_TYPES = ("<u8", "<u4", "<i8", "<u4", "<i8", "<i8", "<u4", "<u4")
_ENTRY = np.dtype(list(zip(Entry._fields, _TYPES, strict=True)))
Entries = NDArray[np.void]


def name_of(url: str) -> int:
    return xxhash.xxh3_64_intdigest(url.encode(errors="surrogateescape"))


def stamp_of(file: FileInfo) -> int:
    return max(xxhash.xxh32_intdigest(b"%d %r" % (file.size, file.modified)), WAITING + 1)


def places_in(ordered: NDArray[np.uint64], names: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Where each name is, or -1."""
    if not len(ordered):
        return np.full(len(names), -1)
    places = np.minimum(np.searchsorted(ordered, names), len(ordered) - 1)
    return np.where(ordered[places] == names, places, -1)


class Seen:
    """A sorted, packed table, and the changes since, so that `stored` costs next to nothing."""

    def __init__(self, entries: Entries, urls: Mapping[int, str], packed: bytes = b"") -> None:
        """`urls` has at least the unfinished files, which must be named should they go."""
        self._urls = dict(urls)
        self._reset(entries, packed)

    @staticmethod
    def restored(stored: Sequence[Any]) -> Seen:
        packed, changes, url_blocks = stored
        texts = b"".join(url_blocks).decode(errors="surrogateescape").split("\0")[:-1]
        urls = {name_of(url): url for url in texts}
        if not any(changes):
            return Seen(_unpack(packed), urls, packed)
        return Seen(_merged(_unpack(packed), np.frombuffer(b"".join(changes), _ENTRY)), urls)

    @staticmethod
    def regrouped(olds: Sequence[Seen], lanes: int) -> list[Seen]:
        entries = _merged(np.empty(0, _ENTRY), *(old.entries() for old in olds))
        urls = {name: url for old in olds for name, url in old._urls.items()}
        return [Seen(entries[entries["name"] % lanes == lane], urls) for lane in range(lanes)]

    def stored(self) -> tuple[bytes, tuple[bytes, ...], tuple[bytes, ...]]:
        return self._packed, tuple(self._changes), tuple(self._url_blocks)

    def url_of_unfinished(self, name: int) -> str:
        return self._urls[name]

    def get(self, name: int) -> Entry | None:
        if name in self._recent:
            return self._recent[name]
        place = int(self.names.searchsorted(np.uint64(name)))
        found = place < len(self.names) and self.names[place] == name
        return Entry(*self._entries[place].item()) if found else None

    def put(self, entry: Entry, url: str = "") -> None:
        """`url` is needed if the file has become unfinished."""
        self._recent[entry.name] = entry
        _append(self._changes, np.array(tuple(entry), _ENTRY).tobytes())
        if entry.stamp <= WAITING and entry.name not in self._urls:
            self._urls[entry.name] = url
            _append(self._url_blocks, _ended(url))
        self._change_count += 1
        if self._change_count > max(_RECENT_AT_LEAST, len(self.names) // _RECENT_SHARE):
            self._reset(self.entries())

    def entries(self) -> Entries:
        """All of them, in the order of `names`."""
        if self._recent:
            recent = np.array([tuple(entry) for entry in self._recent.values()], _ENTRY)
            self._hold(_merged(self._entries, recent))
        return self._entries

    def forget(self, unwanted: NDArray[np.bool_]) -> None:
        self._reset(self.entries()[~unwanted])

    def _hold(self, entries: Entries) -> None:
        self._entries = entries
        self.names: NDArray[np.uint64] = np.ascontiguousarray(entries["name"])
        self._recent: dict[int, Entry] = {}

    def _reset(self, entries: Entries, packed: bytes = b"") -> None:
        self._hold(entries)
        unfinished = self.names[entries["stamp"] <= WAITING].tolist()
        self._urls = {name: self._urls[name] for name in unfinished}
        self._url_blocks = [b"".join(map(_ended, self._urls.values()))]
        self._packed = packed or _pack(entries)
        self._changes = [b""]
        self._change_count = 0


def _append(blocks: list[bytes], more: bytes) -> None:
    if len(blocks[-1]) >= _BLOCK_BYTES:
        blocks.append(b"")
    blocks[-1] += more


def _ended(url: str) -> bytes:
    return url.encode(errors="surrogateescape") + b"\0"


def _merged(*parts: Entries) -> Entries:
    """Sorted by name. Of the entries of one name, the last."""
    entries = np.concatenate(parts)
    order = np.argsort(entries["name"], kind="stable")
    names = entries["name"][order]
    is_last = np.ones(len(names), bool)
    is_last[:-1] = names[1:] != names[:-1]
    return entries.take(order[is_last])


def _pack(entries: Entries) -> bytes:
    """The gaps between names, and like bytes side by side, are what compresses."""
    gaps = entries.copy()
    gaps["name"][1:] = np.diff(entries["name"])
    planes = gaps.view(np.uint8).reshape(-1, _ENTRY.itemsize).T.tobytes()
    content: bytes = pa.compress(planes, "zstd", asbytes=True)
    return len(entries).to_bytes(8, "little") + content


def _unpack(packed: bytes) -> Entries:
    count = int.from_bytes(packed[:8], "little")
    planes = pa.decompress(packed[8:], count * _ENTRY.itemsize, "zstd", asbytes=True)
    rows = np.frombuffer(planes, np.uint8).reshape(_ENTRY.itemsize, count).T.copy()
    entries: Entries = rows.reshape(-1).view(_ENTRY)
    entries["name"] = np.cumsum(entries["name"])
    return entries
