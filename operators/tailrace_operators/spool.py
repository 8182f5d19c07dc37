"""Keep rows between a barrier and their commit, as Arrow files beside the checkpoints.

Invariant: a piece is durable before it is described, and is read back byte for byte or not at all.
With the memory backend, which has no shared folder, a piece travels inside its description.
"""

import io
import uuid
from collections import defaultdict
from collections.abc import Iterable

import msgspec
import polars as pl
import xxhash

from tailrace_core.config import Config
from tailrace_core.errors import RestoreError
from tailrace_core.storage import Storage, join_url, parent_url
from tailrace_operators.batch import Batch

WEIGHT = "__tailrace_weight"
"""The last column of a piece: how often the row is added, or taken back if negative."""

BUFFER_BYTES = 16 << 20
_STRING_VIEW_BYTES = 16
_MERGE_AFTER_FRAMES = 256


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """Part of the stored format."""

    name: str
    checksum: str
    rows: int
    removals: int
    memory_bytes: int
    content: bytes | None = None


def memory_bytes(frame: pl.DataFrame) -> int:
    views = _STRING_VIEW_BYTES * frame.dtypes.count(pl.String()) * frame.height
    return int(frame.estimated_size()) + views


class Spool:
    """One step's pieces. One thread adds; any may read and remove."""

    def __init__(self, config: Config, data_url: str, step_id: str, attempt: int) -> None:
        label = xxhash.xxh3_64_hexdigest(step_id.encode())
        # The JobManager sweeps the data folder, and removes this one only with the whole run.
        self.url = data_url and join_url(parent_url(data_url), "spool", label)
        self._storage = Storage(config)
        self._attempt = attempt
        self._merged: defaultdict[str, list[pl.DataFrame]] = defaultdict(list)
        self._recent: defaultdict[str, list[pl.DataFrame]] = defaultdict(list)
        self._held_bytes: defaultdict[str, int] = defaultdict(int)
        self._stored: defaultdict[str, list[Piece]] = defaultdict(list)

    def add(self, target: str, batch: Batch) -> None:
        frame = batch.frame.hstack([pl.Series(WEIGHT, batch.signs())])
        self._recent[target].append(frame)
        if len(self._recent[target]) >= _MERGE_AFTER_FRAMES:
            # A frame of one row takes far more memory than its values do.
            self._merged[target].append(pl.concat(self._recent.pop(target), rechunk=True))
        self._held_bytes[target] += memory_bytes(frame)
        if sum(self._held_bytes.values()) >= BUFFER_BYTES:
            self._store(max(self._held_bytes, key=self._held_bytes.__getitem__))

    def cut(self, target: str) -> list[Piece]:
        """All that was added for `target` since the last cut."""
        if target in self._held_bytes:
            self._store(target)
        return self._stored.pop(target, [])

    def read(self, piece: Piece) -> pl.DataFrame:
        return pl.read_ipc(self._content(piece))

    def adopt(self, piece: Piece, owner: Spool) -> Piece:
        """A copy that outlives the run it came from."""
        content = owner._content(piece)
        return self._put(content, piece.rows, piece.removals, piece.memory_bytes)

    def remove(self, pieces: Iterable[Piece]) -> None:
        self._storage.delete([join_url(self.url, p.name) for p in pieces if p.content is None])

    def remove_strays(self, keep: Iterable[Piece]) -> None:
        """Only those of earlier attempts: this one may be a zombie, with a successor at work."""
        kept = {piece.name for piece in keep}
        self._storage.delete(
            [
                file.url
                for file in (self._storage.list(self.url) if self.url else ())
                if (attempt := file.name.partition("-")[0]).isdecimal()
                and int(attempt) < self._attempt
                and file.name not in kept
            ]
        )

    def _store(self, target: str) -> None:
        frames = self._merged.pop(target, []) + self._recent.pop(target, [])
        frame, content = pl.concat(frames, rechunk=True), io.BytesIO()
        frame.write_ipc(content, compression="lz4")
        removals, size = int((frame[WEIGHT] < 0).sum()), self._held_bytes.pop(target)
        self._stored[target].append(self._put(content.getvalue(), frame.height, removals, size))

    def _put(self, content: bytes, rows: int, removals: int, size: int) -> Piece:
        name = f"{self._attempt}-{uuid.uuid4().hex}.arrow"
        if self.url:
            with self._storage.open_write(join_url(self.url, name)) as file:
                file.write(content)
        checksum = xxhash.xxh3_128_hexdigest(content)
        return Piece(name, checksum, rows, removals, size, None if self.url else content)

    def _content(self, piece: Piece) -> bytes:
        if piece.content is not None:
            return piece.content
        url = join_url(self.url, piece.name)
        cure = "It holds output that is not yet committed. Put it back, or start with --fresh."
        try:
            content = self._storage.read(url)
        except FileNotFoundError:
            raise RestoreError(f"{url} is missing. {cure}") from None
        if xxhash.xxh3_128_hexdigest(content) != piece.checksum:
            raise RestoreError(f"{url} is damaged: it does not match its checksum. {cure}")
        return content
