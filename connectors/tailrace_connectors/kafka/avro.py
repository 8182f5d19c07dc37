"""Read and write Avro messages as a schema registry frames them: a zero, a schema id, the record.

Invariant: each message is read by the schema that wrote it, and resolved to the job's by Avro's
own rules. One that does not resolve, or has bytes left over, is a fault.
"""

import io
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from fastavro import parse_schema, schemaless_reader, schemaless_writer

from tailrace_connectors.kafka.avro_schemas import joined, writer_schema
from tailrace_connectors.kafka.decoded import Decoded
from tailrace_connectors.kafka.formats import Layout
from tailrace_connectors.kafka.registry import Registry

_FRAME_BYTES = 5
_REMEMBERED_IDS = 10_000


class _Unreadable(Exception):
    pass


def _arrow_type(dtype: Any, node: Any, named: dict[str, Any]) -> pa.DataType:
    """What holds fastavro's values. Only the Avro schema tells a map from a list of pairs."""
    if isinstance(node, list):
        node = next((branch for branch in node if branch != "null"), "null")
    node = named.get(node, node) if isinstance(node, str) else node
    if isinstance(dtype, pl.Struct):
        pairs = zip(dtype.fields, node["fields"], strict=True)
        return pa.struct([(f.name, _arrow_type(f.dtype, n["type"], named)) for f, n in pairs])
    if isinstance(dtype, pl.List) and node["type"] == "array":
        return pa.large_list(_arrow_type(dtype.inner, node["items"], named))
    if isinstance(dtype, pl.List) and isinstance(dtype.inner, pl.Struct):
        value = _arrow_type(dtype.inner.fields[1].dtype, node["values"], named)
        return pa.map_(pa.large_string(), value)
    return pl.Series(dtype=dtype).to_arrow(compat_level=pl.CompatLevel.oldest()).type


class AvroDecoder:
    def __init__(self, layout: Layout) -> None:
        assert layout.registry is not None
        self._registry = layout.registry
        self._schema = pl.Schema({column.name: column.dtype for column in layout.columns})
        self._wanted = layout.avro_schema
        named: dict[str, Any] = {}
        reader = parse_schema(self._wanted, named)
        self._type = _arrow_type(pl.Struct(self._schema), reader, named)
        self._plans: dict[bytes, tuple[Any, Any] | None] = {}

    def decode(self, values: pa.LargeBinaryArray) -> Decoded:
        records, faults = list[Any](), {}
        for index, value in enumerate(values.to_pylist()):
            try:
                records.append(self._read(value))
            except _Unreadable as reason:
                records.append({})
                faults[index] = str(reason)
        try:
            array = pa.array(records, self._type)
        except pa.ArrowException, OverflowError:
            for index, record in enumerate(records):
                try:
                    pa.array([record], self._type)
                except (pa.ArrowException, OverflowError) as error:
                    records[index], faults[index] = {}, f"a value does not fit its type: {error}."
            array = pa.array(records, self._type)
        rows = pl.DataFrame(pa.RecordBatch.from_struct_array(array)).cast(self._schema)
        return Decoded(rows, np.arange(len(records)), faults)

    def _read(self, value: bytes) -> Any:
        frame = value[:_FRAME_BYTES]
        plan = self._plans.get(frame) or self._plan(frame)
        stream = io.BytesIO(value)
        stream.seek(_FRAME_BYTES)
        try:
            record = schemaless_reader(stream, *plan)
        except Exception as error:  # Damaged bytes can set off any error in the library.
            raise _Unreadable(
                f"it cannot be read as the job's Avro schema: {type(error).__name__} {error}. If "
                "the schema has changed, run the job again, which takes the latest."
            ) from None
        if stream.tell() != len(value):
            raise _Unreadable("bytes follow the Avro record. Correct the producer.")
        return record

    def _plan(self, frame: bytes) -> tuple[Any, Any]:
        """The schema that wrote messages with this frame, and the job's if that is another."""
        if len(frame) < _FRAME_BYTES or frame[0]:
            raise _Unreadable(
                "it does not start with a zero byte and a schema id. Correct format=."
            )
        schema_id = int.from_bytes(frame[1:], signed=True)
        if frame not in self._plans:
            if len(self._plans) >= _REMEMBERED_IDS:
                self._plans.clear()
            schemas = self._registry.by_id(schema_id)
            self._plans[frame] = self._resolution(joined(schemas)) if schemas else None
        if (plan := self._plans[frame]) is None:
            raise _Unreadable(
                f"{self._registry} has no Avro schema {schema_id}. Check that the producer uses it."
            )
        return plan

    def _resolution(self, writer: Any) -> tuple[Any, Any]:
        return parse_schema(writer), None if writer == self._wanted else parse_schema(self._wanted)


class AvroEncoder:
    def __init__(self, schema: pl.Schema, registry: Registry, subject: str) -> None:
        written = writer_schema(schema)
        self._frame = b"\0" + registry.register(subject, written).to_bytes(_FRAME_BYTES - 1)
        self._schema = parse_schema(written)

    def encode(self, frame: pl.DataFrame) -> pl.Series:
        values = []
        for row in _as_stored(frame).iter_rows(named=True):
            stream = io.BytesIO()
            stream.write(self._frame)
            schemaless_writer(stream, self._schema, row)
            values.append(stream.getvalue())
        return pl.Series(values, dtype=pl.Binary)


def _as_stored(frame: pl.DataFrame) -> pl.DataFrame:
    """Dates and moments as the integers that Avro stores, which Python's types would cut short."""
    return frame.cast({name: _stored_type(dtype) for name, dtype in frame.schema.items()})


def _stored_type(dtype: Any) -> Any:
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: _stored_type(field.dtype) for field in dtype.fields})
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(_stored_type(dtype.inner))
    return pl.Int64 if dtype in (pl.Date, pl.Datetime) else dtype
