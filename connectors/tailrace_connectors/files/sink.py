"""Write a stream to a folder of files, exactly once.

Invariant: rows go to hidden files, whose final names are fixed at the barrier. A commit
ends in a rename, so it can be redone, and nothing that another program wrote is ever touched.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, get_args

import polars as pl

from tailrace_connectors.files import encoding, hive, sink_names
from tailrace_connectors.files.formats import check_format, check_separator, codec_of, format_of
from tailrace_connectors.files.publishing import publish
from tailrace_connectors.files.rolling import Gathering, Pieces, Rolling, encoded
from tailrace_core.config import Config
from tailrace_core.errors import DataError, JobBuildError
from tailrace_core.storage import Storage, absolute_url, join_url
from tailrace_core.units import Duration, parse_duration_ms, parse_size
from tailrace_operators.batch import Batch
from tailrace_operators.sink import Sink, SinkContext, SinkMode, SinkWriter

BUFFER_BYTES = 32 << 20
_STRING_VIEW_BYTES = 16
_MERGE_AFTER_FRAMES = 256
_MAX_NAME_BYTES = 255


class FileSink(Sink):
    """Files in the folder `path`, which appear as each checkpoint completes.

    Args:
        path: A folder: a local path or a URL.
        format: "csv", "jsonl", "parquet" or "arrow". By default the path's ending, else Parquet.
        mode: What to do about another run's output: "error", "append" or "overwrite".
        partition_by: Columns that become `column=value` folders.
        separator: Between the fields of a CSV file.
        roll_size: Keep rows back until they make a file of this size. By default 1 GB, if
            `roll_interval` is given.
        roll_interval: Keep rows back no longer than this. By default 1 h, with `roll_size`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        mode: SinkMode = "error",
        partition_by: str | Sequence[str] | None = None,
        separator: str | None = None,
        *,
        roll_size: str | int | None = None,
        roll_interval: Duration | None = None,
    ) -> None:
        self.url = absolute_url(os.fspath(path))
        self.format = check_format(format) if format else format_of(self.url) or "parquet"
        self.mode = mode
        self.partition_by = (
            [partition_by] if isinstance(partition_by, str) else [*(partition_by or ())]
        )
        self.separator = separator or ("\t" if self.url.lower().endswith(".tsv") else ",")
        if mode not in get_args(SinkMode):
            raise JobBuildError(f"Unknown mode {mode!r}. Use 'error', 'append' or 'overwrite'.")
        check_separator(separator)
        self.rolling = None
        if roll_size is not None or roll_interval is not None:
            self.rolling = Rolling(
                max(1, parse_size("1 GB" if roll_size is None else roll_size)),
                parse_duration_ms("1h" if roll_interval is None else roll_interval),
            )
        if codec_of(self.url):
            raise JobBuildError(
                f"{self.url} would be a folder of files that are not compressed. "
                "Drop the last ending; for small files use format='parquet'."
            )

    def location(self) -> str:
        return self.url

    def resolve(self, schema: pl.Schema, config: Config) -> None:
        for name in self.partition_by:
            _check_partition_column(name, schema)
        if len(set(self.partition_by)) != len(self.partition_by):
            raise JobBuildError(f"partition_by={self.partition_by} names a column twice.")
        stored = pl.Schema({name: schema[name] for name in schema if name not in self.partition_by})
        if not stored:
            raise JobBuildError(
                "No column is left to write into the files. Keep one out of partition_by."
            )
        encoding.check_types(stored, self.format)
        try:
            is_file = not Storage(config).info(self.url).is_dir
        except FileNotFoundError:
            is_file = False
        if is_file:
            raise JobBuildError(
                f"{self.url} is a file, but FileSink writes a folder. Give another path."
            )

    def open(self, context: SinkContext) -> SinkWriter:
        return _FileWriter(self, context)

    def commit(self, staged: Any, context: SinkContext) -> None:
        storage = Storage(context.config)
        for stem, count, final in staged:
            publish(storage, _piece_urls(stem, count), final, context)

    def markers(self, context: SinkContext) -> Mapping[str, int]:
        last: dict[str, int] = {}
        for file in self._written(context):
            if file.checkpoint_id is not None:
                last[file.run_id] = max(file.checkpoint_id, last.get(file.run_id, 0))
        return last

    def remove_runs(self, run_ids: Collection[str], context: SinkContext) -> None:
        doomed = [file.url for file in self._written(context) if file.run_id in run_ids]
        Storage(context.config).delete(doomed)

    def discard_staged(self, keep: Sequence[Any], context: SinkContext) -> None:
        files = (file for staged in keep for file in staged or ())
        kept = {url for stem, count, _ in files for url in _piece_urls(stem, count)}
        ours = (context.run_id, sink_names.step_label(context.step_id), None)
        Storage(context.config).delete(
            [
                file.url
                for file in self._written(context)
                if (file.run_id, file.step, file.checkpoint_id) == ours
                and file.attempt < context.attempt
                and file.url not in kept
            ]
        )

    def _written(self, context: SinkContext) -> list[sink_names.Written]:
        """Other folders within the target may be other sinks' targets, so only partitions count."""
        return [
            written
            for file in Storage(context.config).list(self.url, recursive=True)
            if all("=" in folder for folder in file.url[len(self.url) :].strip("/").split("/")[:-1])
            and (written := sink_names.parse_name(file.url))
        ]


def _piece_urls(stem: str, count: int) -> list[str]:
    return [sink_names.piece_url(stem, index) for index in range(count)]


def _check_partition_column(name: str, schema: pl.Schema) -> None:
    if name not in schema:
        raise JobBuildError(f"partition_by: no column {name!r}. There are {schema.names()}.")
    if name.startswith((".", "_")):
        raise JobBuildError(
            f"partition_by: readers skip folders whose names start as {name!r} does. Rename it."
        )
    if schema[name].is_nested() or schema[name] in (pl.Binary, pl.Duration, pl.Object):
        raise JobBuildError(
            f"partition_by: {name!r} has type {schema[name]}, which cannot name a folder. "
            "Use text, a number or a date."
        )


class _FileWriter(SinkWriter):
    """Holds rows until a barrier or a full buffer, then writes whole files: none stays open."""

    def __init__(self, sink: FileSink, context: SinkContext) -> None:
        self._sink = sink
        self._context = context
        self._storage = Storage(context.config)
        self._merged: list[pl.DataFrame] = []
        self._recent: list[pl.DataFrame] = []
        self._held_bytes = 0
        self._view_bytes = _STRING_VIEW_BYTES * context.schema.dtypes().count(pl.String())
        self._gathering = Gathering(sink.rolling)
        self._storage.make_folder(sink.url)

    def write(self, batch: Batch) -> None:
        if not len(batch):
            return
        self._recent.append(batch.frame)
        self._held_bytes += int(batch.frame.estimated_size()) + self._view_bytes * len(batch)
        if self._held_bytes >= BUFFER_BYTES:
            self._flush()
        elif len(self._recent) >= _MERGE_AFTER_FRAMES:
            # A frame of one row takes far more memory than its values do.
            self._merged.append(pl.concat(self._recent, rechunk=True))
            self._recent = []

    def stage(self, checkpoint_id: int) -> Any:
        self._flush()
        return self._described(self._gathering.take_due(), checkpoint_id, held=False)

    def held(self, checkpoint_id: int) -> Any:
        return self._described(self._gathering.held(), checkpoint_id, held=True)

    def release(self) -> None:
        self._flush()
        self._gathering.release()

    def _described(self, files: Sequence[Pieces], checkpoint_id: int, held: bool) -> Any:
        """For each file, the stem of its pieces' URLs, how many there are, and its own URL."""
        described = []
        for file in files:
            name = sink_names.final_name(
                self._context, file.number, checkpoint_id, file.count * held, self._sink.format
            )
            described.append([self._stem(file), file.count, join_url(file.folder, name)])
        return described or None

    def _stem(self, file: Pieces) -> str:
        return join_url(self._sink.url, sink_names.staged_stem(self._context, file.number))

    def _flush(self) -> None:
        frames = self._merged + self._recent
        self._merged, self._recent, self._held_bytes = [], [], 0
        if not frames:
            return
        sink = self._sink
        for folder, rows in self._partitions(pl.concat(frames)).items():
            encoding.check_values(rows, sink.format)
            for content in encoded(rows, sink.format, sink.separator, sink.rolling):
                pieces = self._gathering.add(folder, len(content))
                url = sink_names.piece_url(self._stem(pieces), pieces.count - 1)
                with self._storage.open_write(url) as file:
                    file.write(content)

    def _partitions(self, frame: pl.DataFrame) -> dict[str, pl.DataFrame]:
        columns = self._sink.partition_by
        if not columns:
            return {self._sink.url: frame}
        parts = frame.with_columns(frame[name].cast(pl.String) for name in columns).partition_by(
            columns, include_key=False, as_dict=True
        )
        return {
            join_url(self._sink.url, *map(_folder_name, columns, values, strict=True)): rows
            for values, rows in parts.items()
        }


def _folder_name(column: str, value: Any) -> str:
    name = hive.folder_name(column, value)
    if len(name) > _MAX_NAME_BYTES:
        raise DataError(
            f"partition_by: the value {value[:60]!r}... of {column!r} makes a folder name longer "
            f"than {_MAX_NAME_BYTES} bytes. Partition by a shorter value."
        )
    return name
