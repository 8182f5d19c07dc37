"""A Delta table and its markers, each of which is an application transaction.

Invariant: a commit is made on the very version whose marker was checked, or not at all. Since
application transactions cannot be listed, each of our versions also names all the writers.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import quote, unquote

import polars as pl
import tenacity
from deltalake import CommitProperties, DeltaTable, Schema, Transaction, write_deltalake
from deltalake.exceptions import CommitFailedError, TableNotFoundError

from tailrace_connectors.delta.writing import write_commit
from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.errors import OutageError, TailraceError
from tailrace_core.storage import Storage, local_path
from tailrace_core.storage.local import sync_path
from tailrace_operators.sink import Commit, Contents

_WRITERS, _ONLY_OURS = "tailrace.writers", "tailrace.onlyOutput"
_KEEP_ROWS = ("OPTIMIZE", "VACUUM", "SET TBLPROPERTIES", "ADD CONSTRAINT", "DROP CONSTRAINT")
_PASSING_TROUBLE = ("Generic S3 error", "No space left", "quota exceeded")
_TRIES_AGAINST_RIVALS = 10


class Table:
    def __init__(self, url: str, schema: pl.Schema, key: Sequence[str], config: Config) -> None:
        self._url = url
        self._folder = local_path(url)
        scheme, _, path = url.partition("://")
        self._uri = self._folder.as_uri() if self._folder else f"{scheme}://{quote(path)}"
        self._schema = schema
        self._delta_schema = Schema.from_arrow(schema.to_frame().to_arrow().schema)
        self._key = key
        self._config = config
        self._options = {} if self._folder else _s3_options(config)
        self._loaded: DeltaTable | None = None

    def create_if_missing(self) -> None:
        # Storage fails sooner than deltalake does, and says which setting is wrong.
        storage = Storage(self._config)
        storage.list(self._url)
        with self._translated():
            if self._latest() is None:
                storage.make_folder(self._url)
                self._loaded = DeltaTable.create(
                    self._uri, self._delta_schema, "ignore", storage_options=self._options
                )
                self._make_durable(self._loaded, -1)

    def check_columns(self) -> None:
        with self._translated():
            if table := self._latest():
                self._check_columns(table)

    def marker(self, writer: str) -> int:
        with self._translated():
            table = self._latest()
            return (table and table.transaction_version(_app_id(writer))) or 0

    def markers(self) -> dict[str, int]:
        with self._translated():
            table = self._latest()
            return {writer: self.marker(writer) for writer in (_writers(table) if table else ())}

    def contents(self) -> Contents:
        with self._translated():
            table = self._latest()
            return _contents(table) if table else Contents.NOTHING

    def empty(self, replace_columns: bool) -> None:
        with self._translated():
            table = self._existing()
            if _contents(table) is Contents.FOREIGN:
                raise TailraceError(f"Something else is writing to {self._url}. Stop it first.")
            version = table.version()
            write_deltalake(
                table,
                (self._schema if replace_columns else pl.Schema(table.schema().to_arrow()))
                .to_frame()
                .to_arrow(),
                mode="overwrite",
                schema_mode="overwrite" if replace_columns else None,
                commit_properties=_properties([], dict.fromkeys(_writers(table), 0), True),
            )
            self._make_durable(table, version)

    def apply(self, commit: Commit) -> None:
        with self._translated():
            self._apply(commit)

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(CommitFailedError),
        stop=tenacity.stop_after_attempt(_TRIES_AGAINST_RIVALS),
        reraise=True,
    )
    def _apply(self, commit: Commit) -> None:
        table = self._existing()
        if (table.transaction_version(_app_id(commit.writer)) or 0) != commit.previous:
            return
        self._check_columns(table)
        version = table.version()
        properties = _properties(
            sorted({*_writers(table), commit.writer}),
            {commit.writer: commit.checkpoint_id},
            _contents(table) is not Contents.FOREIGN,
        )
        write_commit(table, commit, self._schema, self._key, properties, self._url)
        self._make_durable(table, version)

    def _latest(self) -> DeltaTable | None:
        if self._loaded is not None:
            self._loaded.update_incremental()
            return self._loaded
        try:
            self._loaded = DeltaTable(self._uri, storage_options=self._options)
        except TableNotFoundError:
            return None
        return self._loaded

    def _existing(self) -> DeltaTable:
        table = self._latest()
        assert table is not None, "prepare has created it"
        return table

    def _check_columns(self, table: DeltaTable) -> None:
        theirs = pl.Schema(table.schema().to_arrow())
        for name, dtype in pl.Schema(self._delta_schema.to_arrow()).items():
            if theirs.get(name) != dtype:
                has = f"has it as {theirs[name]}" if name in theirs else "has no such column"
                raise TailraceError(
                    f"The stream's column {name!r} is {dtype}, but {self._url} {has}. Cast or drop "
                    "it in the stream, change the table, or write elsewhere."
                )

    def _make_durable(self, table: DeltaTable, after_version: int) -> None:
        """deltalake does not sync local files, and the staged rows are about to be removed."""
        if self._folder is None:
            return
        table.update_incremental()
        for version in range(after_version + 1, table.version() + 1):
            entry = self._folder / "_delta_log" / f"{version:020}.json"
            actions = map(json.loads, entry.read_text().splitlines())
            added = [self._folder / unquote(a["add"]["path"]) for a in actions if "add" in a]
            for path in (*added, *{path.parent for path in added}, entry, *entry.parents[:2]):
                sync_path(path)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except TailraceError:
            raise
        except Exception as error:  # deltalake raises plain Exceptions too.
            reason = self._config.redact(" ".join(str(error).split()))
            passing = any(words in reason for words in _PASSING_TROUBLE)
            if passing or isinstance(error, CommitFailedError):
                raise OutageError(f"{self._url} cannot be written for now: {reason}") from error
            raise TailraceError(
                f"{self._url} refused: {reason}. Nothing is lost: put that right, and run the "
                "job again."
            ) from error


def _app_id(writer: str) -> str:
    return f"tailrace/{writer}"


def _properties(writers: list[str], markers: dict[str, int], only_ours: bool) -> CommitProperties:
    return CommitProperties(
        custom_metadata={_WRITERS: writers, _ONLY_OURS: only_ours},
        max_commit_retries=0,
        app_transactions=[Transaction(_app_id(writer), markers[writer]) for writer in markers],
    )


def _writers(table: DeltaTable) -> list[str]:
    return next((list(entry[_WRITERS]) for entry in table.history() if _WRITERS in entry), [])


def _contents(table: DeltaTable) -> Contents:
    if not table.file_uris():
        return Contents.NOTHING
    changes = (e for e in table.history() if not e.get("operation", "").startswith(_KEEP_ROWS))
    return Contents.OUTPUT if next(changes, {}).get(_ONLY_OURS) else Contents.FOREIGN


def _s3_options(config: Config) -> dict[str, str]:
    endpoint = config[options.S3_ENDPOINT]
    settings = {
        "aws_endpoint_url": f"https://{endpoint}"
        if endpoint and "://" not in endpoint
        else endpoint,
        "aws_allow_http": "true" if endpoint and endpoint.startswith("http://") else None,
        "aws_region": config[options.S3_REGION] or (endpoint and "us-east-1"),
        "aws_access_key_id": config[options.S3_ACCESS_KEY],
        "aws_secret_access_key": config[options.S3_SECRET_KEY],
        "aws_conditional_put": "etag",
        # The job's restart strategy does the waiting, and tells the user.
        "max_retries": "3",
    }
    return {name: value for name, value in settings.items() if value}
