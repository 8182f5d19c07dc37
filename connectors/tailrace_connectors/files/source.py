"""Read files as a stream: those that are there, or also all that is added.

Invariant: every row of every listed file is emitted or rejected once, at any parallelism and
across restarts. What cannot be read as it is written is an error, never a guess.
"""

import codecs
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import polars as pl

from tailrace_connectors.arguments import check_rejects, null_spellings, to_schema
from tailrace_connectors.files.clearance import Clearance, Standing
from tailrace_connectors.files.formats import Format, check_format, check_separator, format_of
from tailrace_connectors.files.layout import Layout, TextOptions, Watch
from tailrace_connectors.files.lines import is_seekable
from tailrace_connectors.files.listing import InputFile, SourcePath, each_once
from tailrace_connectors.files.sampling import settle_layout
from tailrace_connectors.files.splits import (
    SplitPlanner,
    check_same_file,
    position_of,
    url_of,
    whole_file,
)
from tailrace_connectors.files.tables import TableReader
from tailrace_core.config import Config
from tailrace_core.errors import DataError, JobBuildError, RestoreError
from tailrace_core.storage import Storage
from tailrace_core.units import Duration, parse_duration_ms, parse_size
from tailrace_operators.sink import Sink
from tailrace_operators.source import Source, Split, SplitReader

if TYPE_CHECKING:
    from tailrace_connectors.files.watching import WatchReader

PathLike = str | os.PathLike[str]
_LONGEST_REST_MS = 1000


class FileSource(Source):
    """The rows of CSV, JSON Lines, Parquet or Arrow files.

    Args:
        path: A file, a folder, a glob or a list of these; local paths or URLs.
        format: "csv", "jsonl", "parquet" or "arrow". By default the files' ending.
        schema: The columns to read and their types. By default all, with inferred types.
        watch: How often to look for new files and new lines. The stream then never ends.
        rejects: A sink for rows that cannot be read. Without it such a row ends the job.
        separator: Between the fields of a CSV file. By default detected.
        encoding: Of text files.
        null_values: CSV cells that stand for null, besides empty ones.
        header: False for CSV files that have none.
        skip_rows: How many lines come before a CSV file's header. By default, any titles.
        decimal_comma: Whether CSV numbers are written as 1,5. By default where that is certain.
        date_format: How dates that are not ISO 8601 are written, such as "%d/%m/%Y".
        keep_empty_rows: Read a CSV row of empty cells as nulls, rather than pass over it.
        split_size: The smallest piece that a file is cut into, to be read in parallel.
        complete_after: How long a watched file with an unfinished end must stay unchanged to be
            read as it is. By default for ever on a disk or HDFS, a minute on S3 and OSS.
        forget_after: How long a watched file must be gone before its name counts as new again.
    """

    def __init__(
        self,
        path: PathLike | Sequence[PathLike],
        format: str | None = None,
        schema: Mapping[str, Any] | None = None,
        *,
        watch: Duration | None = None,
        rejects: Sink | None = None,
        separator: str | None = None,
        encoding: str = "utf-8",
        null_values: str | Sequence[str] | None = None,
        header: bool | None = None,
        skip_rows: int | None = None,
        decimal_comma: bool | None = None,
        date_format: str | None = None,
        keep_empty_rows: bool = False,
        split_size: str | int = "16 MB",
        complete_after: Duration | None = None,
        forget_after: Duration = "7d",
    ) -> None:
        paths = [path] if isinstance(path, str | os.PathLike) else list(path)
        if not paths:
            raise JobBuildError("FileSource was given an empty list. Give it at least one path.")
        check_rejects(rejects, f"FileSink({str(rejects)!r})")
        check_separator(separator)
        if skip_rows is not None and not 0 <= skip_rows <= 1000:
            raise JobBuildError(f"skip_rows={skip_rows} must be between 0 and 1000.")
        self._paths = [SourcePath.of(os.fspath(path)) for path in paths]
        self._format = check_format(format) if format else None
        self._schema = None if schema is None else to_schema(schema)
        self.rejects = rejects
        self._options = TextOptions(
            separator or ("\t" if format == "tsv" else None),
            _codec_name(encoding),
            null_spellings(null_values),
            header,
            skip_rows,
            decimal_comma,
            date_format,
            keep_empty_rows,
            rejects is not None,
        )
        self._watch = _check_watch(watch, complete_after, forget_after)
        self.bounded = self._watch is None
        if self._watch:
            self.longest_rest_ms = _LONGEST_REST_MS
        self._split_size = parse_size(split_size)
        self._layout: Layout | None = None
        self._begun = False
        self._watcher: WatchReader | None = None
        self._heard: dict[int, Standing] = {}

    def location(self) -> str:
        return ", ".join(path.url for path in self._paths)

    def resolve(self, config: Config) -> pl.Schema:
        storage = Storage(config)
        watched = not self.bounded
        listings = [p.first_files(storage) if watched else p.files(storage) for p in self._paths]
        if self.bounded and [] in listings:
            raise JobBuildError(
                f"No files found at {self._paths[listings.index([])].url}. Check the path; names "
                "that start with . or _ are passed over."
            )
        files = each_once(listings)
        format = self._format or (_common_format(files) if files else format_of(self._paths[0].url))
        if format is None or not (files or self._schema):
            raise JobBuildError(
                f"There are no files at {self.location()} yet to tell their columns by. Give "
                f"schema={'' if format else ' and format='}, or put a first file there."
            )
        self._layout = settle_layout(storage, files, format, self._schema, self._options, watched)
        return self._layout.schema

    def splits(self, known: Sequence[Split], parallelism: int, config: Config) -> Sequence[Split]:
        if any(("#" in split.id) != self.bounded for split in known):
            raise RestoreError(
                f"watch= was added to the source of {self.location()} or taken from it since the "
                "checkpoint, so its positions no longer apply. Undo that, or start with --fresh."
            )
        storage = Storage(config)
        if self._watch:
            from tailrace_connectors.files.watching import plan_lanes

            return plan_lanes(storage, self._paths, known, self._watch, parallelism)
        files = [file.info for file in each_once(path.files(storage) for path in self._paths)]
        if not files and not known:
            raise DataError(
                f"This worker finds no files at {self.location()}. Keep them where every "
                "TaskManager can read them, such as on a shared disk or S3."
            )
        planner = SplitPlanner(storage, self._can_cut, self._is_plain_text, self._is_under_paths)
        return planner.plan(files, known, parallelism, self._split_size)

    def begin_phase(self, phase: int) -> None:
        self._begun = True

    def hear_note(self, note: bytes) -> None:
        standing = Standing.of(note)
        self._heard = self._heard | {standing.subtask: standing}
        if self._watcher:
            self._watcher.stir()

    def open(self, split: Split, config: Config) -> SplitReader:
        assert self._layout is not None, "opened before resolve"
        storage, url = Storage(config), url_of(split)
        if self._watch:
            from tailrace_connectors.files.watching import WatchReader

            clearance = Clearance(self.context, lambda: self._heard) if self._begun else None
            self._watcher = WatchReader(
                storage, self._paths, split, self._layout, self._watch, self.context, clearance
            )
            return self._watcher
        try:
            file = storage.open_read(url)
        except FileNotFoundError:
            raise DataError(
                f"{url} is gone, or this worker cannot see it. Put it back, or start again with "
                "--fresh."
            ) from None
        try:
            info = storage.info(url)
            position = position_of(split) or whole_file(file, info)
            check_same_file(storage, info, position, self._is_plain_text(url))
            if self._layout.format in ("parquet", "arrow"):
                return TableReader(storage, file, url, position, self._layout)
            # Not imported above, as the process that builds the job must not load Numba.
            from tailrace_connectors.files.text.reader import TextReader

            return TextReader(storage, file, url, position, self._layout)
        except BaseException:
            file.close()
            raise

    def rest(self, seconds: float, woken: threading.Event) -> bool:
        left_s = self._watcher.due_at() - time.monotonic() if self._watcher else seconds
        return woken.wait(min(seconds, max(left_s, 0))) or left_s < seconds

    def _is_plain_text(self, url: str) -> bool:
        assert self._layout is not None
        return self._layout.format in ("csv", "jsonl") and is_seekable(url, self._options.encoding)

    def _can_cut(self, url: str) -> bool:
        assert self._layout is not None
        return self._layout.format == "parquet" or self._is_plain_text(url)

    def _is_under_paths(self, url: str) -> bool:
        return any(f"{url}/".startswith(f"{path.root}/") for path in self._paths)


def _check_watch(
    every: Duration | None, complete_after: Duration | None, forget_after: Duration
) -> Watch | None:
    if every is None:
        if complete_after is not None:
            raise JobBuildError('complete_after= is for a watched path. Add watch="1s".')
        return None
    if isinstance(every, bool) or parse_duration_ms(every) <= 0:
        raise JobBuildError(f'watch= is how often to look, such as "1s", not {every!r}.')
    complete_after_ms = None if complete_after is None else parse_duration_ms(complete_after)
    return Watch(parse_duration_ms(every), complete_after_ms, parse_duration_ms(forget_after))


def _codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except LookupError:
        raise JobBuildError(
            f"Unknown encoding {encoding!r}. Use a name such as 'cp1252' or 'utf-16'."
        ) from None


def _common_format(files: Sequence[InputFile]) -> Format:
    examples = {format_of(file.info.url): file.info.url for file in files}
    if len(examples) > 1:
        first, second, *_ = examples.values()
        raise JobBuildError(
            f"{first} and {second} seem to have different formats. Pick files with a glob such as "
            "*.csv, or give format=."
        )
    format, url = examples.popitem()
    if format is None:
        raise JobBuildError(
            f"The name of {url} does not tell its format. Give format='csv', 'jsonl' or 'parquet'."
        )
    return format
