"""The sink that users build, and the types that it stores. It loads deltalake only once it runs."""

import os
from collections.abc import Collection, Hashable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import polars as pl

from tailrace_connectors.sink_keys import check_key, check_key_values, key_columns
from tailrace_connectors.sink_values import nanoseconds, refuse_flaws
from tailrace_core.config import Config
from tailrace_core.errors import JobBuildError
from tailrace_core.storage import absolute_url, local_path
from tailrace_operators.batch import Batch
from tailrace_operators.sink import AtomicSink, Commit, Contents, SinkContext, SinkMode

if TYPE_CHECKING:
    from tailrace_connectors.delta.table import Table

_KEPT = (pl.Boolean, pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.Float32, pl.Float64, pl.Decimal)
_STORED_AS: dict[Any, pl.DataType] = {
    pl.UInt8: pl.Int16(),
    pl.UInt16: pl.Int32(),
    pl.UInt32: pl.Int64(),
    pl.UInt64: pl.Decimal(20, 0),
    pl.Binary: pl.Binary(),
    pl.Date: pl.Date(),
    **dict.fromkeys((pl.String, pl.Categorical, pl.Enum, pl.Null), pl.String()),
}


class DeltaSink(AtomicSink):
    """A Delta Lake table, on a local disk or S3. It is created if missing.

    Args:
        path: The table's folder: a local path or an s3:// URL.
        key: The columns that tell rows apart. With them rows are merged, deletes included;
            without, appended.
        mode: What to do if the table has rows already: "error", "append" or "overwrite".
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        key: str | Sequence[str] | None = None,
        mode: SinkMode = "error",
    ) -> None:
        if find_spec("deltalake") is None:
            raise JobBuildError(
                "DeltaSink needs deltalake. In Tailrace's clone: pip install '.[delta]'"
            )
        self.url = absolute_url(os.fspath(path)).rstrip("/")
        if local_path(self.url) is None and not self.url.startswith(("s3://", "s3a://")):
            raise JobBuildError(f"DeltaSink cannot write to {self.url}. Use a local path or S3.")
        self.key = key_columns(key)
        self.mode = mode
        self.retracts = bool(self.key)

    def location(self) -> str:
        return self.url

    def transaction_scope(self) -> Hashable:
        """So that a second sink for the same table is refused."""
        return self.url

    def resolve(self, schema: pl.Schema, config: Config) -> None:
        check_key(self.key, schema)
        _stored_schema(schema)
        lowered = [name.lower() for name in schema]
        if alike := [name for name in schema if lowered.count(name.lower()) > 1]:
            raise JobBuildError(f"Delta Lake cannot tell the columns {alike} apart. Rename one.")

    def prepare(self, context: SinkContext) -> None:
        table = self._table(context)
        if not context.check_only:
            table.create_if_missing()
        if self.mode != "overwrite":
            table.check_columns()

    def check(self, batch: Batch) -> None:
        check_key_values(self.key, batch, self.location())
        refuse_flaws(batch.frame, self.key, self.location(), nanoseconds)

    def markers(self, context: SinkContext) -> Mapping[str, int]:
        return self._table(context).markers()

    def marker(self, writer: str, context: SinkContext) -> int:
        return self._table(context).marker(writer)

    def contents(self, context: SinkContext) -> Contents:
        return self._table(context).contents()

    def remove_runs(self, run_ids: Collection[str], context: SinkContext) -> None:
        if run_ids:
            self._table(context).empty(replace_columns=self.mode == "overwrite")

    def apply(self, commit: Commit) -> None:
        self._table(commit.context).apply(commit)

    def _table(self, context: SinkContext) -> Table:
        from tailrace_connectors.delta.table import Table

        if "table" not in context.shared:
            schema = _stored_schema(context.schema)
            context.shared["table"] = Table(self.url, schema, self.key, context.config)
        table: Table = context.shared["table"]
        return table


def _stored_schema(schema: pl.Schema) -> pl.Schema:
    return pl.Schema({name: _stored_type(name, dtype) for name, dtype in schema.items()})


def _stored_type(name: str, dtype: Any) -> Any:
    if isinstance(dtype, _KEPT):
        return dtype
    if isinstance(dtype, pl.Datetime):
        return pl.Datetime("us", dtype.time_zone and "UTC")
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(_stored_type(name, dtype.inner))
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: _stored_type(name, field.dtype) for field in dtype.fields})
    if dtype.base_type() not in _STORED_AS:
        raise JobBuildError(
            f"Delta Lake has no type for {dtype}, which {name!r} holds. Cast it to a number or "
            "to text first."
        )
    return _STORED_AS[dtype.base_type()]
