"""Avro messages, read and written through a schema registry."""

import io
import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import fastavro
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import tailrace as tr
from tailrace_core.errors import DataError, OutageError
from tests.kafka.driving import Reading, filled, read, read_rejecting, settled, write
from tests.kafka.registry import PASSWORD, Registry


@pytest.fixture
def registry():
    with Registry() as server:
        yield server
        server.shutdown()


def record(name="shop.Order", **fields):
    listed = [
        {"name": field, "type": kind[0], "default": kind[1]}
        if isinstance(kind, tuple)
        else {"name": field, "type": kind}
        for field, kind in fields.items()
    ]
    return {"type": "record", "name": name, "fields": listed}


def framed(schema_id, schema, row):
    stream = io.BytesIO()
    fastavro.schemaless_writer(stream, schema, row)
    return b"\0" + schema_id.to_bytes(4) + stream.getvalue()


def test_each_message_is_resolved_to_the_latest_schema(kafka, registry):
    odd = record(id="string")
    old, new = record(id="int", gone="string"), record(id="long", tier=("string", "basic"))
    ids = [registry.register("orders", schema) for schema in (odd, old, new)]
    good = framed(ids[2], new, {"id": 2, "tier": "gold"})
    values = [framed(ids[1], old, {"id": 1, "gone": "x"}), good, None]
    values += [b"{}", b"", b"\0\0\0\0\x63\x02", good[:-1], good + b"!"]
    values += [framed(ids[0], odd, {"id": "x"}), good]
    topic, options = filled(kafka, values), {"schema_registry": registry.url, "subject": "orders"}
    reading = read_rejecting(kafka, topic, "avro", **options)
    assert reading.rows.rows() == [(1, "basic"), (2, "gold"), (2, "gold")]
    assert reading.rejects["line"].to_list() == [3, 4, 5, 6, 7, 8]
    assert "no Avro schema 99" in reading.rejects["reason"][2]
    assert PASSWORD not in str(reading.rejects.rows())

    waiting = Reading(kafka, topic, "avro", end="latest", rejects=tr.FileSink("unused"), **options)
    registry.failing = True
    with pytest.raises(OutageError, match="with 500"):
        waiting.to_the_end()


def test_references_maps_enums_and_logical_types(kafka, registry):
    place = record("shop.Place", city="string")
    others = {
        "id": {"type": "string", "logicalType": "uuid"},
        "kind": {"type": "enum", "name": "Kind", "symbols": ["A", "B"]},
        "counts": {"type": "map", "values": "int"},
        "at": {"type": "long", "logicalType": "timestamp-millis"},
        "either": ["int", "string"],
        "small": "int",
    }
    registry.register("place", place)
    references = [{"name": "shop.Place", "subject": "place", "version": 1}]
    referring = record(home="shop.Place", work=["null", "Place"], **others)
    schema_id = registry.register("orders", referring, references)
    row = {"home": {"city": "Oslo"}, "work": {"city": "Rome"}, "kind": "B", "counts": {"a": 1}}
    row |= {"id": "9f1c2a34-0000-4000-8000-000000000001", "at": 1500, "either": 1, "small": 7}
    whole = record(home=place, work=["null", "Place"], **others)
    topic = filled(kafka, [framed(schema_id, whole, row)])
    options = {"schema_registry": registry.url, "subject": "orders"}
    with pytest.raises(tr.JobBuildError, match="'either' holds a union"):
        read(kafka, topic, "avro", **options)
    with pytest.raises(tr.JobBuildError, match="in Avro it is Int32"):
        read(kafka, topic, "avro", {"small": pl.String}, **options)
    schema = {"small": pl.Int64, "work": pl.Struct({"city": pl.String}), "id": pl.String}
    schema |= {"kind": pl.String, "at": pl.Datetime("ms", "UTC")}
    schema |= {"counts": pl.List(pl.Struct({"key": pl.String, "value": pl.Int32}))}
    at, counts = datetime.fromtimestamp(1.5, UTC), [{"key": "a", "value": 1}]
    found = read(kafka, topic, "avro", schema, **options)
    assert found.rows() == [(7, {"city": "Rome"}, row["id"], "B", at, counts)]


def test_rows_are_read_back_as_they_were_written(kafka, registry):
    moment = datetime(2024, 3, 4, 5, 6, 7, 890)
    frame = pl.DataFrame(
        {
            "id": [2**63 - 1, None],
            "text": ["é", None],
            "blob": [b"\xff", None],
            "ratio": [float("inf"), None],
            "price": pl.Series([Decimal("-12.34"), None], dtype=pl.Decimal(10, 2)),
            "day": [date(1969, 1, 2), None],
            "clock": [time(1, 2, 3, 4), None],
            "local": [moment, None],
            "exact": pl.Series([1_700_000_000_123_456_789, None]).cast(pl.Datetime("ns", "UTC")),
            "nested": [{"tags": ["a", None], "inner": {"at": moment.replace(tzinfo=UTC)}}, None],
        }
    )
    topic = write(kafka, frame, "avro", schema_registry=registry.url)
    first = settled(kafka, topic)[0].value()
    assert first[:5] == b"\0\0\0\0\1" and registry.subjects == {f"{topic}-value": [1]}
    written = json.loads(registry.schemas[0]["schema"])
    assert fastavro.schemaless_reader(io.BytesIO(first[5:]), written)["local"] == moment
    assert_frame_equal(read(kafka, topic, "avro", schema_registry=registry.url), frame)


@pytest.mark.parametrize("nest", [lambda clock: clock, pl.concat_list, pl.struct])
def test_a_time_with_nanoseconds_is_refused_at_any_depth(kafka, registry, nest):
    frame = pl.select(clock=nest(pl.lit(1001, pl.Int64).cast(pl.Time)))
    with pytest.raises(DataError, match="nanoseconds in 'clock'"):
        write(kafka, frame, "avro", schema_registry=registry.url)


def test_refusals_name_the_cure_and_never_the_password(kafka, registry):
    topic, frame = kafka.new_topic(), pl.DataFrame({"n": [1]})
    with pytest.raises(tr.JobBuildError, match=f"no Avro schema under the subject '{topic}-value'"):
        read(kafka, topic, "avro", schema_registry=registry.url)
    with pytest.raises(tr.JobBuildError, match=r"401.*credentials") as caught:
        read(kafka, topic, "avro", schema_registry=registry.url.replace(PASSWORD, "mistaken"))
    assert "mistaken" not in str(caught.value)
    with pytest.raises(tr.JobBuildError, match="cannot name a field 'a b'"):
        write(kafka, frame.rename({"n": "a b"}), "avro", schema_registry=registry.url)
    registry.frozen_subjects.add(f"{topic}-value")
    with pytest.raises(tr.TailraceError, match=r"incompatible.*subject="):
        write(kafka, frame, "avro", topic=topic, schema_registry=registry.url)
