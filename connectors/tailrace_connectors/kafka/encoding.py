"""Turn a sink's rows into the keys and values of messages.

Invariant: a type that the format would change or lose is refused as the job is built, and such a
value before it is checkpointed.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import polars as pl

from tailrace_connectors.files.encoding import check_types, check_values
from tailrace_connectors.files.formats import Format
from tailrace_connectors.kafka.avro_schemas import writer_schema
from tailrace_connectors.kafka.formats import RAW_TYPES
from tailrace_connectors.kafka.registry import Registry
from tailrace_connectors.sink_keys import check_key
from tailrace_connectors.sink_values import leaves, nanoseconds
from tailrace_core.errors import DataError, JobBuildError

if TYPE_CHECKING:
    from tailrace_connectors.kafka.avro import AvroEncoder
    from tailrace_operators.staged_rows import StagedRows

_AS_FILES: dict[str, Format] = {"json": "jsonl", "debezium-json": "jsonl", "csv": "csv"}


@dataclass(frozen=True)
class Messages:
    values: pl.Series
    keys: pl.Series | None


def _json(frame: pl.DataFrame) -> pl.Series:
    return pl.Series(frame.write_ndjson().split("\n")[:-1], dtype=pl.String)


def _csv(frame: pl.DataFrame, separator: str) -> pl.Series:
    text = frame.write_csv(include_header=False, separator=separator)
    lines = pl.Series("line", text.split("\n")[:-1], pl.String)
    if len(lines) == frame.height:
        return lines
    # A line that leaves a quote open goes on in the next.
    quotes = lines.str.count_matches('"', literal=True).cum_sum().shift(1, fill_value=0)
    rows = lines.to_frame().group_by((quotes % 2 == 0).cum_sum().alias("row"), maintain_order=True)
    return rows.agg(pl.col("line").str.join("\n"))["line"]


@dataclass
class Encoder:
    format: str
    key: Sequence[str]
    separator: str
    registry: Registry | None
    subject: str
    schema: pl.Schema

    def check_schema(self) -> None:
        check_key(self.key, self.schema)
        if self._has_json_key:
            check_types(pl.Schema({name: self.schema[name] for name in self.key}), "jsonl")
        if self.format == "avro":
            writer_schema(self.schema)
        elif self.format != "raw":
            check_types(self.schema, _AS_FILES[self.format])
        elif [self.schema[name] for name in self._raw_columns] not in RAW_TYPES:
            raise JobBuildError(
                'format="raw" writes one column of pl.Binary or pl.String, beside the key. The '
                f"stream has {dict(self.schema)}: select one, or choose another format."
            )

    def check_rows(self, frame: pl.DataFrame) -> None:
        if self.format in _AS_FILES:
            check_values(frame, _AS_FILES[self.format])
        elif self._has_json_key:
            check_values(frame[list(self.key)], "jsonl")
        for column in frame if self.format == "avro" else ():
            if any(leaf.dtype == pl.Time and nanoseconds(leaf) for leaf in leaves(column)):
                raise DataError(f"Avro cannot hold the nanoseconds in {column.name!r}. Round them.")

    def prepare(self) -> None:
        """Have the registry accept the schema before any row depends on it."""
        if self.format == "avro":
            _ = self._avro

    def encode(self, frame: pl.DataFrame) -> Messages:
        match self.format:
            case "debezium-json":
                return self._events("c", frame)
            case "json":
                values = _json(frame)
            case "csv":
                values = _csv(frame, self.separator)
            case "avro":
                values = self._avro.encode(frame)
            case _:
                values = frame[self._raw_columns[0]]
        return Messages(values, self._keys(frame))

    def encode_staged(self, rows: StagedRows) -> Iterator[Messages]:
        if not rows.removals:
            return map(self.encode, rows.frames())
        return self._netted(rows)

    def _netted(self, rows: StagedRows) -> Iterator[Messages]:
        """What the changes add up to, since an update's halves may arrive in either order."""
        for removed, added in rows.net(self.key or self.schema.names()):
            if self.key:
                before, after, removed, added = _pair(removed, added, self.key)
                yield self._events("u", after, before)
            yield self._events("d", removed)
            yield self._events("c", added)

    def _events(self, op: str, rows: pl.DataFrame, before: pl.DataFrame | None = None) -> Messages:
        none = pl.lit("null")
        image = pl.lit(_json(rows))
        old, new = (image, none) if op == "d" else (none, image)
        old = old if before is None else pl.lit(_json(before))
        tail = f',"op":"{op}","ts_ms":{time.time_ns() // 1_000_000}}}'
        values = pl.select(pl.lit('{"before":') + old + ',"after":' + new + tail).to_series()
        return Messages(values, self._keys(rows))

    def _keys(self, frame: pl.DataFrame) -> pl.Series | None:
        if not self.key:
            return None
        if self._has_json_key:
            return _json(frame[list(self.key)])
        column = frame[self.key[0]]
        return column if column.dtype == pl.Binary else column.cast(pl.String)

    @property
    def _has_json_key(self) -> bool:
        odd = (self.schema[name] == pl.Duration for name in self.key)
        return len(self.key) > 1 or any(odd) or (self.format == "debezium-json" and bool(self.key))

    @property
    def _raw_columns(self) -> list[str]:
        return [name for name in self.schema if name not in self.key] or self.schema.names()

    @cached_property
    def _avro(self) -> AvroEncoder:
        from tailrace_connectors.kafka.avro import AvroEncoder

        assert self.registry is not None
        return AvroEncoder(self.schema, self.registry, self.subject)


def _pair(
    removed: pl.DataFrame, added: pl.DataFrame, key: Sequence[str]
) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """The rows before and after of keys that have both, in step; then the rest of each."""

    def numbered(rows: pl.DataFrame) -> pl.DataFrame:
        keys = rows[list(key)].to_struct("key").to_frame().with_row_index("row")
        return keys.with_columns(copy=pl.int_range(pl.len()).over("key"))

    pairs = numbered(removed).join(numbered(added), on=["key", "copy"], nulls_equal=True)
    olds, news = pairs["row"], pairs["row_right"]
    position = pl.row_index()
    return (
        removed[olds],
        added[news],
        removed.filter(~position.is_in(olds.implode())),
        added.filter(~position.is_in(news.implode())),
    )
