"""PostgresSink against a real server."""

import datetime as dt
import math
import sys
from decimal import Decimal

import polars as pl
import pytest

import tailrace as tr
from tailrace_connectors.postgres.column_types import INFINITE_DAYS
from tailrace_core.errors import DataError, JobBuildError, OutageError, TailraceError
from tests.sinks.driving import PAIR, rows, session_of
from tests.support.servers.postgres import PASSWORD


def sink(db, table="t", schema=PAIR, key="id", **options):
    return tr.PostgresSink(db.dsn, table, key=key, **options), schema


def test_polars_types_arrive_unchanged(db, drive):
    moment = dt.datetime(2024, 3, 31, 1, 2, 3, 456789)
    text = 'a\tb\nc\r\\N \\. "é" {,}'
    cases = {
        "bool": (pl.Boolean, True),
        "i8": (pl.Int8, -128),
        "u32": (pl.UInt32, 2**32 - 1),
        "u64": (pl.UInt64, 2**64 - 1),
        "i128": (pl.Int128, -(2**127)),
        "f32": (pl.Float32, 0.5),
        "f64": (pl.Float64, 5e-324),
        "inf": (pl.Float64, -math.inf),
        "dec": (pl.Decimal(38, 10), Decimal("-1234567890123456789012345678.0000000001")),
        "text": (pl.String, text),
        "empty": (pl.String, ""),
        "enum": (pl.Enum(["a\tb"]), "a\tb"),
        "bytes": (pl.Binary, b"\x00\\\xff"),
        "date": (pl.Date, moment.date()),
        "time": (pl.Time, moment.time()),
        "naive": (pl.Datetime("us"), moment),
        "zoned": (pl.Datetime("ns", "Asia/Kolkata"), moment.replace(tzinfo=dt.UTC)),
        "span": (pl.Duration("us"), dt.timedelta(days=-400, microseconds=7)),
        "texts": (pl.List(pl.String), [text, "NULL", None, ""]),
        "none": (pl.List(pl.Int64), []),
        "times": (pl.List(pl.Time), [moment.time(), None]),
        "moments": (pl.List(pl.Datetime("us")), [moment]),
        "blobs": (pl.List(pl.Binary), [b'"\\']),
        "pair": (pl.Array(pl.Float64, 2), [1.5, math.inf]),
        "ragged": (pl.List(pl.List(pl.Int64)), [[1], [2, 3]]),
        "record": (pl.Struct({"s": pl.String, "n": pl.Int64}), {"s": text, "n": None}),
    }
    schema = {"id": pl.Int64} | {name: dtype for name, (dtype, _) in cases.items()}
    full, blank = (1, *(value for _, value in cases.values())), (2, *[None] * len(cases))
    job = drive(sink(db, schema=schema))
    job.write([full, blank]).commit()
    assert rows(db) == [full, blank]

    swapped = [(1, *blank[1:]), (2, *full[1:])]
    job.write([*swapped, full, blank], [1, 1, -1, -1]).commit()
    assert rows(db) == swapped


def test_postgresql_values_arrive_unchanged(db, drive):
    db.run(f"ALTER DATABASE {db.name} SET TimeZone = 'Asia/Tokyo'")
    texts = {
        "numeric": "NaN",
        "text[]": '{{"a,b","\\"q\\""},{"NULL",NULL}}',
        "jsonb": '{"a": "x\\ny"}',
        "interval": "1 year -2 days +00:00:03",
        "uuid": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
    }
    days = {
        INFINITE_DAYS: "infinity",
        -INFINITE_DAYS: "-infinity",
        -719_163: "0001-12-31 BC",
        -800_000: "0222-09-04 BC",
        3_000_000: "10183-09-21",
        0: "1970-01-01",
    }
    frame = pl.DataFrame({"id": list(days)}).with_columns(
        *(pl.lit(text).alias(name) for name, text in texts.items()),
        day=pl.col("id").cast(pl.Date),
        at=(pl.col("id") * 86_400_000_000).cast(pl.Datetime("us", "UTC")),
    )
    target, schema = sink(db, schema=frame.schema)
    target.declared_types = {"postgresql": {name: name for name in texts}}
    drive((target, schema)).write(frame).commit()

    columns = ", ".join(f'pg_typeof("{name}")::text, "{name}"::text' for name in texts)
    assert db.rows(f"SELECT DISTINCT {columns} FROM t") == [sum(texts.items(), ())]
    found = db.rows("SELECT id, day::text FROM t WHERE at = day::timestamp AT TIME ZONE 'UTC'")
    assert dict(found) == days


def test_names_stay_text(db, drive):
    name, column = 'My "T"; $1 %s', '^a.*$ "%s" $1'
    quoted = name.replace('"', '""')
    job = drive(sink(db, f'"a.b"."{quoted}"', {column: pl.Int64, "*": pl.Float64}, key=column))
    job.write([(1, 1), (2, 2)]).commit()
    job.write([(1, 1), (2, 2), (2, 3)], [-1, -1, 1]).commit()
    assert rows(db, f'"a.b"."{quoted}"') == [(2, 3)]


def test_tables_with_foreign_keys_change_in_one_transaction(db, drive):
    db.run(
        "CREATE TABLE parent (id bigint PRIMARY KEY, other bigint)",
        """CREATE TABLE child (
            id bigint PRIMARY KEY, other bigint REFERENCES parent ON DELETE CASCADE);
        ALTER TABLE parent ADD FOREIGN KEY (other) REFERENCES child ON DELETE RESTRICT""",
    )
    schema = {"id": pl.Int64, "other": pl.Int64}
    sinks = [sink(db, name, schema, mode="overwrite") for name in ("child", "parent")]
    job = drive(*sinks)
    job.write([(10, 1), (11, 1)]).write([(1, 10)], port=1).commit()
    job.write([(10, 1), (11, 1), (11, 2)], [-1, -1, 1])
    job.write([(1, 10), (2, 11)], [-1, 1], port=1).commit()
    assert (rows(db, "child"), rows(db, "parent")) == ([(11, 2)], [(2, 11)])
    assert len(db.rows("SELECT xmin::text FROM child UNION SELECT xmin::text FROM parent")) == 1

    drive(*sinks)
    assert (rows(db, "child"), rows(db, "parent")) == ([], [])


def test_a_jobs_sinks_in_one_database_are_one_step(db):
    with tr.testing.Harness(parallelism=2) as harness:
        stream = harness.source(PAIR)
        stream.sink_to(tr.PostgresSink(db.dsn, "log"))
        counts = stream.key_by("v").agg(n=tr.count())
        counts.sink_to(tr.PostgresSink(db.dsn, "counts", key="v")).name("tables")
        harness.push([(1, "a"), (2, "b")])
        harness.restart(parallelism=3)
        harness.push([(3, "a")])
        harness.finish()
    assert rows(db, "log") == [(1, "a"), (2, "b"), (3, "a")]
    assert rows(db, "counts") == [("a", 2), ("b", 1)]
    markers = db.rows(
        "SELECT DISTINCT split_part(writer, '/', 2), committed_at FROM tailrace_commits"
    )
    assert [step for step, _ in markers] == ["tables"]


def test_an_existing_table_keeps_its_own_columns(db, drive):
    db.run(
        """CREATE TABLE t (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, v jsonb,
            twice bigint GENERATED ALWAYS AS (id * 2) STORED, note text DEFAULT 'new')
        PARTITION BY HASH (id);
        CREATE TABLE part PARTITION OF t FOR VALUES WITH (MODULUS 1, REMAINDER 0)"""
    )
    job = drive(sink(db, schema={"v": pl.List(pl.Int64), "id": pl.Int64, "twice": pl.Int64}))
    job.write([([1], 5, 10)]).commit()
    db.run("UPDATE t SET note = 'kept'")
    job.write([([1], 5, 10), ([2], 5, 10), ([], 6, 12)], [-1, 1, 1]).commit()
    assert rows(db) == [(5, [2], 10, "kept"), (6, [], 12, "new")]


def test_a_unique_value_can_pass_from_one_row_to_another(db, drive):
    db.run("CREATE TABLE t (id bigint PRIMARY KEY, v text UNIQUE)")
    job = drive(sink(db))
    job.write([(1, "a"), (2, "b")]).commit()
    job.write([(3, "b"), (2, "a"), (2, "b"), (1, "a")], [1, 1, -1, -1]).commit()
    assert rows(db) == [(2, "a"), (3, "b")]


TRIGGER = """text); CREATE FUNCTION veto() RETURNS trigger LANGUAGE plpgsql AS
    $$BEGIN IF NEW.v = 'too long' THEN RAISE 'not today'; END IF; RETURN NEW; END$$;
    CREATE TRIGGER veto AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION veto("""


@pytest.mark.parametrize("mode", ["error", "append"])
@pytest.mark.parametrize(
    ("column", "reason", "cure"),
    [
        ("varchar(3)", "too long for type", "ALTER TABLE t ALTER v TYPE text"),
        ("text CONSTRAINT c CHECK (length(v) < 4)", "check", "ALTER TABLE t DROP CONSTRAINT c"),
        ("text REFERENCES known", "foreign key", "INSERT INTO known VALUES ('too long')"),
        (TRIGGER, "not today", "DROP TRIGGER veto ON t"),
    ],
    ids=["type", "check", "foreign key", "trigger"],
)
def test_a_refused_row_is_named_and_nothing_is_lost(db, drive, column, reason, cure, mode):
    db.run("CREATE TABLE known (v text PRIMARY KEY); INSERT INTO known VALUES (E'a\\nb')")
    db.run(f"CREATE TABLE t (id bigint PRIMARY KEY, v {column})")
    wanted = [(n, "too long" if n == 77 else "a\nb") for n in range(100)]
    job = drive(sink(db, "other", mode=mode), sink(db, mode=mode))
    with pytest.raises(DataError, match=f"/t refused the row with id=77: .*{reason}"):
        job.write(wanted).write(wanted, port=1).commit()
    assert rows(db) == rows(db, "other") == []
    db.run(cure)
    job.restart()
    assert rows(db) == rows(db, "other") == wanted


@pytest.mark.parametrize(
    ("definition", "fix"),
    [("id bigint PRIMARY KEY", "ALTER TABLE"), ("id bigint, v text, UNIQUE (id, v)", "CREATE")],
)
def test_a_table_that_does_not_fit_gets_the_exact_fix(db, drive, definition, fix):
    db.run(f"CREATE TABLE t ({definition})")
    with pytest.raises(TailraceError, match=fix) as refusal:
        drive(sink(db))
    db.run(str(refusal.value).splitlines()[-1])
    drive(sink(db)).write([(1, "a")]).commit()
    assert rows(db) == [(1, "a")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((2, "a\0", None), "id=2: its 'v' holds a zero character"),
        ((2, "b", {"x": [math.nan]}), "id=2: its 'record' holds NaN"),
        ((None, "b", None), "key is null"),
    ],
)
def test_a_row_that_no_table_could_take_is_never_checkpointed(db, row, message):
    with tr.testing.Harness() as harness:
        stream = harness.source(PAIR | {"record": pl.Struct({"x": pl.List(pl.Float64)})})
        stream.sink_to(tr.PostgresSink(db.dsn, "t", key="id"))
        with pytest.raises(DataError, match=rf"{message}.* run the job again"):
            harness.push([(1, "a", {"x": [1.0]}), row, (3, "c", None)])
            harness.checkpoint()


def test_overwrite_does_not_reach_into_other_tables(db, drive):
    drive(sink(db)).write([(1, "a")]).commit()
    db.run("CREATE TABLE notes AS SELECT 1 id; ALTER TABLE notes ADD FOREIGN KEY (id) REFERENCES t")
    with pytest.raises(TailraceError, match="notes"):
        drive(sink(db, mode="overwrite"))
    assert rows(db) == [(1, "a")]


@pytest.mark.parametrize("clearing", ["TRUNCATE t", "DROP TABLE t"])
def test_a_table_that_its_owner_cleared_is_free(db, drive, clearing):
    drive(sink(db)).write([(1, "a"), (2, "b")]).commit()
    db.run(clearing)
    drive(sink(db)).write([(1, "c")]).commit()
    drive(sink(db, mode="overwrite")).write([(3, "d")]).commit()
    assert rows(db) == [(3, "d")]


def test_a_restart_of_the_server_is_an_outage(postgres, db, drive):
    job = drive(sink(db))
    job.write([(1, "a")]).commit()
    with postgres.stopped():
        with pytest.raises(OutageError) as lost:
            job.write([(2, "b")]).commit()
        with pytest.raises(OutageError) as refused:
            job.restart()
    job.restart()
    assert rows(db) == [(1, "a"), (2, "b")]
    assert PASSWORD not in f"{lost.value} {refused.value} {job.saved.state}"


def test_a_frozen_attempt_does_not_hold_up_the_next(db, drive):
    job = drive(sink(db))
    job.write([(1, "a")]).commit()
    job.write([(2, "b")]).checkpoint()
    frozen = session_of(job)
    frozen.run("BEGIN; UPDATE tailrace_commits SET checkpoint = 2")
    job.restart()
    assert rows(db) == [(1, "a"), (2, "b")]


@pytest.mark.parametrize(
    ("arguments", "schema", "message"),
    [
        ({"table": "a.b.c"}, PAIR, "no table's name"),
        ({"table": "t" * 64}, PAIR, "63 bytes"),
        ({"table": "t", "key": "nope"}, PAIR, "no column 'nope'"),
        ({"table": "t", "key": []}, PAIR, "key= takes"),
        ({"table": "t", "mode": "upsert"}, PAIR, "mode must be"),
        ({"table": "t"}, {"s": pl.Struct({"b": pl.Binary})}, "no type for 's'"),
    ],
)
def test_bad_arguments_are_refused_as_the_job_is_built(db, arguments, schema, message):
    stream = tr.StreamExecutionEnvironment().from_frame([], schema)
    with pytest.raises(JobBuildError, match=message):
        stream.sink_to(tr.PostgresSink(db.dsn, **arguments))


@pytest.mark.parametrize(
    "dsn", ["postgresql://user{}@localhost", "service=db{}", "hostaddr=127.0.0.{} dbname=shop"]
)
def test_sinks_in_two_databases_never_share_a_connection(dsn):
    first, second = (tr.PostgresSink(dsn.format(number), "t") for number in (1, 2))
    assert first.transaction_scope() != second.transaction_scope()


def test_two_sinks_for_one_table_are_refused(db):
    with tr.testing.Harness() as harness:
        stream = harness.source(PAIR)
        stream.sink_to(tr.PostgresSink(db.dsn, "t"))
        stream.sink_to(tr.PostgresSink(db.dsn, "t"))
        with pytest.raises(JobBuildError, match="union"):
            harness.checkpoint()


def test_a_missing_driver_gives_the_install_command(db, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(JobBuildError, match=r"install .*\[postgres\]"):
        tr.PostgresSink(db.dsn, "t")
