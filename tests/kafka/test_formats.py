"""JSON, CSV, raw and Debezium messages: what is read, written and rejected."""

import json
from datetime import UTC, date, datetime

import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import tailrace as tr
from tailrace_connectors.files.layout import TextOptions, declared_column
from tailrace_connectors.kafka.debezium import DebeziumDecoder
from tailrace_connectors.kafka.formats import Layout, settle_columns
from tests.kafka.driving import Reading, filled, read, read_rejecting, send, settled, write

ROW = {"id": pl.Int64, "name": pl.String}
AWKWARD = pl.DataFrame(
    {
        "id": [1, -(2**63), None, 4, 5],
        "name": ["plain", 'a "quote", a comma', "two\nlines\r\n", "", None],
        "price": [1.5, None, 1e300, -0.25, 0.1],
        "day": [date(2024, 3, 4), None, None, date(1999, 12, 31), None],
        "at": [datetime(2024, 3, 4, 5, 6, 7, 890, UTC), None, None, None, None],
    }
)


@pytest.mark.parametrize("max_rows", [1, 1000])
def test_a_bad_json_message_costs_only_itself(kafka, max_rows):
    good = ['{\n  "id": 1,\n  "name": "pretty"\n}\n', '{"name":"é\\n","id":2,"more":[1]}', "{}"]
    bad = {
        "": "empty",
        " \n ": "empty",
        '{"id": 3, "name": "raw\nbreak"}': "not valid JSON",
        '{"id":4}\n{"id":5}': "not valid JSON",
        '{"id":6,"name":"open': "not valid JSON",
        '{"id":"seven"}': "column 'id' holds",
        "[8]": "not a JSON object",
        '{"more":' + "[" * 100 + "]" * 100 + "}": "nested deeper than the limit",
        b'{"name":"\xff"}': "not UTF-8",
    }
    values = [value for each in bad for value in (*good, None, each)]
    topic = filled(kafka, values)
    reading = read_rejecting(kafka, topic, schema=ROW, max_rows=max_rows)
    assert reading.rows.rows() == [(1, "pretty"), (2, "é\n"), (None, None)] * len(bad)
    rejects = reading.rejects
    assert rejects["line"].to_list() == list(range(4, len(values), 5))
    assert rejects["raw"].to_list() == [*list(bad)[:-1], '{"name":"\\xff"}']
    assert all(
        cause in reason for cause, reason in zip(bad.values(), rejects["reason"], strict=True)
    )
    assert set(rejects["source"]) == {f"kafka://{kafka.brokers}/{topic}-0"}
    with pytest.raises(tr.DataError, match=f"{topic}-0, offset 4: the message is empty"):
        read(kafka, topic, schema=ROW)


def test_a_bad_csv_message_costs_only_itself(kafka):
    values = ['1,"open', '2,close"', '3,"a\nb"\r\n', "4,x\n5,y", "6", "", "x,7", "8,\n", b"9,\xff"]
    reading = read_rejecting(kafka, filled(kafka, values), "csv", ROW)
    assert reading.rows.rows() == [(2, 'close"'), (3, "a\nb"), (8, None)]
    assert reading.rejects["line"].to_list() == [0, 3, 4, 5, 6, 8]
    assert read(kafka, filled(kafka, [" 1, a"]), "csv", ROW).rows() == [(1, " a")]
    single = filled(kafka, ["1\n", "", "NA", "4"])
    assert read(kafka, single, "csv", {"n": pl.Int8})["n"].to_list() == [1, None, None, 4]


def test_an_unreadable_time_or_key_or_an_oversized_message_is_rejected_at_its_offset(kafka):
    huge = {"id": 1, "name": "x" * (16 << 20)}
    topic = filled(kafka, [None, "?", huge, {"name": "timeless"}], max_message_bytes=32 << 20)
    send(kafka, topic, [{"id": 5}, None], key=b"\xff")
    send(kafka, topic, [{"id": 6}], key="k")
    reading = read_rejecting(kafka, topic, schema=ROW, time="id", metadata="key")
    assert reading.rows.rows() == [(6, None, "k")]
    reasons = dict(reading.rejects.select("line", "reason").rows())
    assert reasons.keys() == {1, 2, 3, 4}
    assert "16 MiB" in reasons[2] and "is null" in reasons[3] and "key is not UTF-8" in reasons[4]


@pytest.mark.parametrize(("format", "options"), [("json", {}), ("csv", {"separator": ";"})])
def test_text_is_read_back_as_it_was_written(kafka, format, options):
    topic = write(kafka, AWKWARD, format, **options)
    assert len(settled(kafka, topic)) == AWKWARD.height
    assert_frame_equal(read(kafka, topic, format, AWKWARD.schema, **options), AWKWARD)


def test_json_columns_are_inferred_and_a_later_field_is_not_dropped_in_silence(kafka):
    topic = filled(kafka, ["?", {"zip": "01234", "n": 1, "tags": ["a"], "at": {"x": 1.5}}])
    reading = Reading(kafka, topic, end="latest", rejects=tr.FileSink("unused"))
    send(kafka, topic, [{"n": 2, "late": True}])
    assert reading.to_the_end().rows.rows() == [("01234", 1, ["a"], {"x": 1.5})]
    assert "late" in reading.rejects["reason"][1]


def test_with_rejects_a_stray_in_the_sample_does_not_retype_its_column():
    source = tr.KafkaSource("127.0.0.1:1", "unread", rejects=tr.FileSink("unused"))
    sample = [b'{"n": 1}'] * 20 + [b'{"n": "oops"}']
    assert settle_columns(source._layout, None, "", lambda: sample).schema == {"n": pl.Int64}


def test_raw_values_keep_every_byte_and_tombstones(kafka):
    frame = pl.DataFrame({"key": ["a", "b", None], "value": [b"\x00\xff\n", None, b""]})
    topic = write(kafka, frame, "raw", "key")
    assert [(m.key(), m.value()) for m in settled(kafka, topic)] == [
        (b"a", b"\x00\xff\n"),
        (b"b", None),
        (None, b""),
    ]
    assert_frame_equal(read(kafka, topic, "raw", metadata="key"), frame[["value", "key"]])
    as_text = read_rejecting(kafka, topic, "raw", {"line": pl.String})
    assert (as_text.rows["line"].to_list(), as_text.rejects.height) == ([None, ""], 1)


def event(op, before=None, after=None, wrapped=False):
    images = [row and dict(zip(ROW, row, strict=True)) for row in (before, after)]
    change = {"before": images[0], "after": images[1], "source": {"lsn": 1}, "op": op}
    return {"schema": {"type": "struct"}, "payload": change} if wrapped else change


def test_debezium_events_become_changes(kafka):
    values = [
        event("r", None, (1, "a")),
        event("c", None, (2, "b\n"), wrapped=True),
        event("u", (1, "a"), (1, "c")),
        event("u", (1, "c"), ("one", "d"), wrapped=True),
        event("u", None, (1, "e")),
        event("t"),
        {"id": 3},
        event("m"),
        event("d", (2, "b\n"), wrapped=True),
        None,
    ]
    for max_rows in (1, 100):
        topic = filled(kafka, values)
        reading = read_rejecting(kafka, topic, "debezium-json", ROW, max_rows=max_rows)
        assert reading.changes.rows() == [
            (1, "a", "+I"),
            (2, "b\n", "+I"),
            (1, "a", "-U"),
            (1, "c", "+U"),
            (2, "b\n", "-D"),
        ]
        causes = ["'id' holds", "no row before", "truncated", "no Debezium event"]
        assert reading.rejects["line"].to_list() == [3, 4, 5, 6]
        assert all(c in r for c, r in zip(causes, reading.rejects["reason"], strict=True))


def test_debeziums_placeholder_is_never_taken_for_a_value():
    text = "__debezium_unavailable_value"
    encoded = "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ=="
    names = [text, [text], encoded, text.encode().hex(), list(text.encode()), "real"]
    values = [json.dumps(event("u", (1, "a"), (1, name))) for name in names]
    columns = tuple(declared_column(*item) for item in pl.Schema(ROW).items())
    decoder = DebeziumDecoder(Layout("debezium-json", TextOptions(), columns=columns))
    decoded = decoder.decode(pa.array(values, pa.large_binary())).sound()
    assert decoded.rows.rows() == [(1, "a"), (1, "real")]
    assert all("leaves out a value" in decoded.faults[index] for index in range(5))


def test_debezium_events_by_key_need_no_row_before_and_may_come_twice(kafka):
    values = [event("c", None, (n, "new")) for n in (1, 2, 3, 4, 4)]
    values += [event("u", None, (1, "changed")), event("u", (3, None), (30, "moved"))]
    values += [event("d", (2, None))] * 2
    source = tr.KafkaSource(
        kafka.brokers, filled(kafka, values), "debezium-json", key="id", end="latest"
    )
    table = tr.StreamExecutionEnvironment(2).from_source(source).collect()
    assert sorted(table.rows()) == [(1, "changed"), (4, "new"), (30, "moved")]


@pytest.mark.parametrize("key", ["id", None])
def test_an_updating_stream_is_written_as_its_net_changes(kafka, key):
    topic = kafka.new_topic()
    with tr.testing.Harness(parallelism=2) as harness:
        sink = tr.KafkaSink(kafka.brokers, topic, "debezium-json", key)
        harness.source(ROW, updating=True).sink_to(sink)
        harness.push([(1, "a", "+I"), (2, "b", "+I"), (None, "n", "+I"), (None, "n", "+I")])
        harness.checkpoint()
        harness.push([(1, "z", "+U"), (1, "y", "-U"), (3, "brief", "+I"), (None, "n", "-D")])
        harness.push([(1, "a", "-U"), (1, "y", "+U"), (3, "brief", "-D"), (2, "b", "-D")])
        harness.finish()
    written = settled(kafka, topic)[4:]
    events = [json.loads(message.value()) for message in written]
    assert sorted(each["op"] for each in events) == list("ddu" if key else "cddd")
    if key:
        assert written[0].key() == b'{"id":1}'
        assert (events[0]["before"]["name"], events[0]["after"]["name"]) == ("a", "z")
    changes = Reading(kafka, topic, "debezium-json", ROW, end="latest").to_the_end().changes
    weight = pl.col("_op").str.starts_with("+").cast(int) * 2 - 1
    table = changes.group_by("id", "name").agg(n=weight.sum()).filter(pl.col("n") != 0)
    assert set(table.rows()) == {(1, "z", 1), (None, "n", 1)}
