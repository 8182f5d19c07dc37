"""Read Parquet and Arrow files.

Invariant: a row group belongs to the split whose range holds its share of the file, and a value
changes type only if it can be changed back.
"""

import io
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import polars as pl
from msgspec.structs import replace

from tailrace_connectors.files.formats import Format, UnfinishedError
from tailrace_connectors.files.header import match_names
from tailrace_connectors.files.layout import Column, Layout
from tailrace_connectors.files.reader import CHUNK_BYTES, FileReader
from tailrace_connectors.files.splits import Position
from tailrace_connectors.files.values import is_readable_as_text, parse_text
from tailrace_core.errors import DataError, TailraceError
from tailrace_core.storage import FileInfo, Storage, local_path
from tailrace_operators.source import Chunk, Origin

_BATCH_ROWS = 65_536
_ARROW_GROUP_BYTES = 32 << 20
_PARQUET_TRAILER_BYTES = 8


@contextmanager
def _explained(url: str, format: Format) -> Iterator[None]:
    try:
        yield
    except TailraceError, MemoryError, FileNotFoundError:
        raise
    except Exception as error:
        raise UnfinishedError(
            f"{url} is damaged, unfinished or no {format} file: {str(error).strip().rstrip('.')}. "
            "Replace or remove it, or correct format=."
        ) from None


def read_table_schema(storage: Storage, file: FileInfo, format: Format) -> pl.Schema:
    with storage.open_read(file.url) as stream, _explained(file.url, format):
        if format == "arrow":
            with closing(_ArrowGroups(stream, file.url)) as groups:
                return groups.table.collect_schema()
        # Given the whole file, Polars would read all of it.
        stream.seek(max(0, file.size - _PARQUET_TRAILER_BYTES))
        length, magic = int.from_bytes(stream.read(4), "little"), stream.read()
        if magic != b"PAR1":
            raise ValueError("it does not end as one does")
        stream.seek(max(0, file.size - _PARQUET_TRAILER_BYTES - length))
        return pl.scan_parquet(io.BytesIO(magic + stream.read())).collect_schema()


class _ParquetGroups:
    def __init__(self, file: BinaryIO) -> None:
        import pyarrow.parquet as pq

        self._file = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        metadata = self._file.metadata
        self._groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        self.names: list[str] = self._file.schema_arrow.names
        self.heights: list[int] = [group.num_rows for group in self._groups]

    def frames(self, index: int, names: list[str]) -> Iterator[pl.DataFrame]:
        row_bytes = self._groups[index].total_byte_size // max(self.heights[index], 1) + 1
        rows = max(1, min(_BATCH_ROWS, CHUNK_BYTES // row_bytes))
        for batch in self._file.iter_batches(rows, [index], names, use_threads=False):
            yield pl.DataFrame(batch)

    def close(self) -> None:
        self._file.close()


class _ArrowGroups:
    """Runs of rows, read by Polars from a local file: pyarrow does not know all of its types."""

    def __init__(self, file: BinaryIO, url: str) -> None:
        self._folder = None
        if (path := local_path(url)) is None:
            self._folder = tempfile.TemporaryDirectory()
            with (path := Path(self._folder.name, "copy")).open("wb") as copy:
                file.seek(0)
                shutil.copyfileobj(file, copy)
        self.table = pl.scan_ipc(path, glob=False, hive_partitioning=False)
        self.names = self.table.collect_schema().names()
        height = self.table.select(pl.len()).collect().item()
        self._rows = max(1, _ARROW_GROUP_BYTES * height // path.stat().st_size)
        self.heights = [min(self._rows, height - first) for first in range(0, height, self._rows)]

    def frames(self, index: int, names: list[str]) -> Iterator[pl.DataFrame]:
        frame = self.table.slice(index * self._rows, self._rows).collect()[names]
        rows = CHUNK_BYTES * frame.height // (int(frame.estimated_size()) + 1)
        return frame.iter_slices(max(rows, 1))

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


class TableReader(FileReader):
    place = "row"

    def __init__(
        self, storage: Storage, file: BinaryIO, url: str, position: Position, layout: Layout
    ) -> None:
        super().__init__(storage, file, url, position, layout)
        with _explained(url, layout.format):
            is_arrow = layout.format == "arrow"
            self._groups = _ArrowGroups(file, url) if is_arrow else _ParquetGroups(file)
        self._names = self._match_columns(self._groups.names)
        self._first_rows = [0, *accumulate(self._groups.heights)]
        total = max(self._first_rows[-1], 1)
        self._shares = [position.size * first // total for first in self._first_rows]
        self._frames = self._remaining_frames()
        self._held = next(self._frames, None)

    def read(self, max_rows: int) -> Chunk:
        if self._held is None:
            return self._no_rows()
        group, passed, held = self._held
        frame = held.head(max_rows)
        first_row = self._first_rows[group] + passed + 1
        passed += frame.height
        if frame.height < held.height:
            self._held = group, passed, held.slice(frame.height)
        else:
            self._held = next(self._frames, None)
        # The rest of this group stays ours even if the split is cut again, so it counts as begun.
        read = self._shares[group] + 1 - self._position.begin
        self._position = replace(self._position, offset=group, line=passed, read=read)

        def locate(rows: Sequence[int]) -> list[Origin]:
            picked = zip(rows, frame[list(rows)].iter_rows(named=True), strict=True)
            return [Origin(self._url, first_row + row, str(values)) for row, values in picked]

        faults: dict[int, str] = {}
        columns = zip(self._layout.columns, self._names, strict=True)
        rows = pl.DataFrame(
            [self._convert(frame[name], column, faults) for column, name in columns]
        )
        return self._chunk(rows, faults, locate, finished=self._held is None)

    def close(self) -> None:
        self._groups.close()
        super().close()

    def _match_columns(self, names: list[str]) -> list[str]:
        wanted = [column.name for column in self._layout.columns]
        places = match_names(names, wanted)
        if missing := [name for name in wanted if name not in places]:
            raise DataError(
                f"{self._url} has no column {missing[0]!r}: it has {str(names)[:500]}. Give "
                "schema= with the columns that all files have."
            )
        used = [names[places[name]] for name in wanted]
        known = {*used, *self._layout.schema}
        self._refuse_unknown_columns([name for name in names if name not in known])
        return used

    def _remaining_frames(self) -> Iterator[tuple[int, int, pl.DataFrame]]:
        """Each with its row group, and the rows of that group before it."""
        start = self._position
        for group in range(start.offset or 0, len(self._groups.heights)):
            done = start.line if group == start.offset else 0
            if not start.begin <= self._shares[group] < start.stop:
                continue
            passed = 0
            with _explained(self._url, self._layout.format):
                for frame in self._groups.frames(group, self._names):
                    if passed + frame.height > done:
                        yield group, max(passed, done), frame.slice(max(done - passed, 0))
                    passed += frame.height

    def _convert(self, values: pl.Series, column: Column, faults: dict[int, str]) -> pl.Series:
        had, wanted = values.dtype, column.dtype
        if had == wanted:
            return values.alias(column.name)
        if values.null_count() == len(values):
            return pl.Series(column.name, dtype=wanted).extend_constant(None, len(values))
        cure = "Give schema= with a type that fits every file."
        mismatch = DataError(f"{self._url}: column {column.name!r} is {had}, not {wanted}. {cure}")
        if column.inferred and _family(had) != _family(wanted):
            raise mismatch
        try:
            if had == pl.String and is_readable_as_text(wanted):
                converted = parse_text(values, column, self._layout.options.date_format)
                changed = converted.is_null() & values.is_not_null()
            else:
                converted = values.cast(wanted, strict=False)
                changed = converted.cast(had, strict=False).ne_missing(values)
        except pl.exceptions.PolarsError:
            raise mismatch from None
        for row in changed.arg_true():
            reason = f"column {column.name!r} holds {values[row]!r}, which {wanted} cannot. {cure}"
            faults.setdefault(row, reason)
        return converted.alias(column.name)


def _family(dtype: pl.DataType) -> object:
    if isinstance(dtype, pl.Datetime):
        return pl.Datetime, dtype.time_zone is None
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return pl.String
    return "number" if dtype.is_numeric() else dtype.base_type()
