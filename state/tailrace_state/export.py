"""Write the keyed state of one step as Parquet, a piece at a time.

Invariant: no class or function that a stored pickle names is loaded, but for a few plain types.
"""

import io
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import numpy as np
import polars as pl
import pyarrow.parquet as pq

from tailrace_core.storage import Storage, join_url
from tailrace_proto.checkpoint_pb2 import KeyedSnapshot
from tailrace_state.blobs import Spans
from tailrace_state.columns import OBJECT, decode_numbers
from tailrace_state.database import DatabaseOptions
from tailrace_state.fields import split_fields
from tailrace_state.layout import TableLayout, load_schema, read_layout, table_id
from tailrace_state.records import Records
from tailrace_state.row_buffer import decode_chunk
from tailrace_state.snapshot_reader import SnapshotReader, groups_of, parts_of
from tailrace_state.transfers import Transfers

_BLOCK_CACHE_BYTES = 16 << 20
_PLAIN_TYPES = {
    "collections": ("OrderedDict", "Counter", "deque"),
    "datetime": ("date", "datetime", "time", "timedelta", "timezone"),
    "decimal": ("Decimal",),
}


@dataclass
class ExportedTable:
    step: str
    table: str
    rows: int
    url: str


def export_step(
    storage: Storage, step_id: str, snapshots: Sequence[KeyedSnapshot], data_url: str, out_url: str
) -> list[ExportedTable]:
    """To `<out_url>/<step>/<table>.parquet`. A table with no rows gets no file."""
    exported: dict[str, ExportedTable] = {}
    writers: dict[str, Any] = {}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tailrace-export-")))
        transfers = stack.enter_context(closing(Transfers(storage)))
        options = DatabaseOptions(_BLOCK_CACHE_BYTES, threads=1)
        reader = SnapshotReader(data_url, transfers, scratch / "tables", lambda: options)
        for snapshot in snapshots:
            for name, frame in _frames(snapshot, reader, scratch):
                rows = frame.to_arrow()
                if name not in writers:
                    url = join_url(out_url, _path_safe(step_id), f"{_path_safe(name)}.parquet")
                    file = stack.enter_context(storage.open_write(url))
                    writers[name] = stack.enter_context(pq.ParquetWriter(file, rows.schema))
                    exported[name] = ExportedTable(step_id, name, 0, url)
                writers[name].write_table(rows)
                exported[name].rows += frame.height
    return sorted(exported.values(), key=lambda table: table.table)


def _frames(
    snapshot: KeyedSnapshot, reader: SnapshotReader, scratch: Path
) -> Iterator[tuple[str, pl.DataFrame]]:
    layout = read_layout(snapshot)
    names = {table_id(name): name for name in layout.tables}
    for part in parts_of(snapshot, groups_of(snapshot)):
        for records in reader.records(part):
            for each, own in records.by_table():
                yield names[each], _table_frame(own, layout.tables[names[each]])
    packs = reader.packs(snapshot, lambda name: scratch / name)
    for name, chunks in layout.buffers.items():
        for stored in chunks:
            chunk = decode_chunk(packs[stored.file].place_of(stored).read())
            yield name, chunk.frame.with_columns(_time_us=pl.Series(chunk.times))


def _table_frame(records: Records, layout: TableLayout) -> pl.DataFrame:
    keys = records.table_keys(layout.timed)
    columns = keys.decode(load_schema(layout.key_schema)).get_columns()
    taken = {column.name for column in columns}
    *fields, stamps = split_fields(records.values, len(layout.columns) + 1)
    for (name, kind), field in zip(layout.columns.items(), fields, strict=True):
        columns += _value_columns(f"{name}_value" if name in taken else name, kind, field)
    if layout.timed:
        columns.append(pl.Series("_time", keys.times))
    if layout.ttl_ms is not None:
        written = pl.Series(decode_numbers(stamps, np.dtype(np.int64)))
        written = written.scatter(np.flatnonzero(stamps.sizes < 0), layout.ttl_since_ms)
        columns.append(written.cast(pl.Datetime("ms", "UTC")).alias("_written"))
    columns += [keys.blobs.to_series("_key_bytes"), pl.Series("_key_group", keys.groups)]
    return pl.DataFrame(columns)


def _value_columns(name: str, kind: str, field: Spans) -> list[pl.Series]:
    if kind == OBJECT:
        pickles = field.pack()
        texts = pl.Series(name, map(_as_json, pickles.to_list()), dtype=pl.String)
        return [texts, pickles.to_series(f"{name}_pickle")]
    if kind.startswith(("int", "uint", "float", "bool")):
        return [pl.Series(name, decode_numbers(field, np.dtype(kind)))]
    return [field.pack().to_series(name)]


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN_TYPES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return super().find_class(module, name)


def _as_json(pickled: bytes) -> str | None:
    """None for what needs the job's code, or has no JSON form. Its pickle is exported anyway."""
    try:
        return msgspec.json.encode(_PlainUnpickler(io.BytesIO(pickled)).load()).decode()
    except pickle.UnpicklingError, TypeError, ValueError, RecursionError:
        return None


def _path_safe(name: str) -> str:
    return quote(name, safe="").replace(".", "%2E")
