"""What cannot be captured is refused with its cure, and a changed table gives no wrong value."""

import re

import pytest

import tailrace as tr
from tailrace_core.errors import DataError, JobBuildError, RestoreError, TailraceError
from tests.postgres.capture import drop_slots
from tests.support.servers.postgres import PASSWORD, Postgres

TABLE = "CREATE TABLE t (id int PRIMARY KEY, n int, v varchar(5)); INSERT INTO t VALUES (1, 1, 'a')"


def build(dsn, name="t", **options):
    return tr.StreamExecutionEnvironment().from_source(tr.PostgresCDC(dsn).table(name, **options))


def cure(error):
    return re.search(r"(?:ALTER|GRANT|CREATE|COMMENT) .*;", str(error.value))[0]


@pytest.mark.parametrize(
    "setup",
    [
        "CREATE TABLE t (n int)",
        "CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL",
        "CREATE TABLE t (n int PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY NOTHING",
        "CREATE UNLOGGED TABLE t (n int PRIMARY KEY)",
    ],
)
def test_an_unfit_table_is_refused_with_the_statement_that_cures_it(db, setup):
    db.run(setup)
    with pytest.raises(JobBuildError) as error:
        build(db.dsn)
    assert db.rows("SELECT pubname FROM pg_publication") == []
    db.run(cure(error))
    assert "n" in build(db.dsn).schema


def test_each_missing_right_is_named(db, capture):
    db.run(TABLE, f"CREATE ROLE {db.name} LOGIN PASSWORD '{PASSWORD}'")
    db.run("ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    dsn = db.server.dsn(db.name, user=db.name)
    for needed in ("REPLICATION", "GRANT SELECT", "BYPASSRLS", "CREATE PUBLICATION"):
        with pytest.raises(TailraceError, match=needed) as error:
            capture("t", dsn=dsn).harness.flush()
        db.run(cure(error))
    capture("t", dsn=dsn).wait_until_equal()


def test_a_server_without_logical_decoding(postgres, tmp_path):
    with (
        Postgres(tmp_path, wal_level="replica") as server,
        pytest.raises(JobBuildError, match="ALTER SYSTEM SET wal_level = logical"),
    ):
        build(server.dsn())


def test_mistakes_are_named_and_never_repeat_the_password(db):
    db.run(TABLE)
    for dsn, options, message in [
        (db.dsn, {"name": "t; DROP TABLE t"}, "has no table"),
        (db.dsn, {"columns": ["id", "m"]}, "no column 'm'"),
        (db.dsn, {"columns": ["n"]}, r"Add \['id'\]"),
        (db.dsn.replace(PASSWORD, "hush"), {}, "authentication failed"),
        (db.dsn.replace(PASSWORD, "a@hush"), {}, "%40"),
        (db.dsn.replace(PASSWORD, "hush/a"), {}, "%2F"),
        ("password hush", {}, "must look like"),
    ]:
        with pytest.raises(TailraceError, match=message) as error:
            build(dsn, **options)
        assert "hush" not in str(error.value) and PASSWORD not in str(error.value)


def test_changes_to_other_columns_are_ridden_out(db, capture, monkeypatch):
    db.run(TABLE, "ALTER TABLE t ADD spare int")
    monkeypatch.setenv("SHOP_DSN", db.dsn)
    job = capture("t", dsn=tr.Secret.env("SHOP_DSN"), table={"columns": ["id", "v"]})
    job.wait_until_equal()
    changes = ["ADD d int DEFAULT 5", "DROP n", "RENAME spare TO s", "ALTER s TYPE text"]
    for key, change in enumerate([*changes, "ALTER v TYPE text"], 2):
        db.run(f"ALTER TABLE t {change}; INSERT INTO t (id, v) VALUES ({key}, 'v{key}')")
    job.wait_until_equal()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("ALTER TABLE t DROP n; ALTER TABLE t ADD n int DEFAULT 9", "'n' was dropped"),
        ("ALTER TABLE t RENAME n TO m", "'n' was renamed to 'm'"),
        ("ALTER TABLE t ALTER n TYPE numeric", "'n' now has the type numeric"),
        ("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, n)", "its key was"),
        (f"DROP TABLE t; {TABLE}", "public.t was dropped"),
    ],
)
def test_a_change_to_a_captured_column_stops_the_job(db, capture, change, message):
    db.run(TABLE)
    job = capture("t")
    job.wait_until_equal()
    db.run(f"{change}; INSERT INTO t VALUES (2, '2', '2')")
    job.wait_for_failure(DataError, f"{message}.*--fresh")


@pytest.mark.parametrize("moved", [True, False])
def test_a_slot_that_is_gone_or_ahead_of_the_checkpoint_is_refused(db, capture, moved):
    db.run(TABLE)
    job = capture("t", slot=db.name)
    job.wait_until_equal()
    job.harness.checkpoint()
    job.recover()
    drop_slots(db)
    if moved:
        db.run(f"SELECT pg_create_logical_replication_slot('{db.name}', 'pgoutput')")
    job.wait_for_failure(RestoreError, "has moved on" if moved else "is gone")


def test_the_slot_of_another_reader_is_left_alone(db, capture):
    db.run(TABLE, f"SELECT pg_create_logical_replication_slot('{db.name}', 'pgoutput')")
    capture("t", slot=db.name).wait_for_failure(TailraceError, "not made by this job")


def test_the_slot_of_another_database_is_left_alone(db, postgres, capture):
    db.run(TABLE)
    job = capture("t", slot=db.name)
    job.wait_until_equal()
    job.recover()
    twin = postgres.new_database()
    mark = db.value("SELECT obj_description(oid, 'pg_publication') FROM pg_publication")
    twin.run(TABLE, f"CREATE PUBLICATION {db.name}; COMMENT ON PUBLICATION {db.name} IS '{mark}'")
    capture("t", dsn=twin.dsn, slot=db.name).wait_for_failure(TailraceError, "reads the database")


def test_the_publication_of_another_reader_is_left_alone(db, capture):
    db.run(TABLE, "CREATE TABLE u (id int)", f"CREATE PUBLICATION {db.name} FOR TABLE t, u")
    with pytest.raises(TailraceError, match="not made by a job") as error:
        capture("t", slot=db.name).harness.flush()
    db.run(cure(error))
    capture("t", slot=db.name).wait_until_equal()


def test_two_sources_cannot_share_a_slot(db):
    db.run(TABLE)
    env = tr.StreamExecutionEnvironment()
    for slot in (None, None, "one", "two"):
        env.from_source(tr.PostgresCDC(db.dsn, slot).table("t"))
    with pytest.raises(JobBuildError, match="from one source object"):
        env.from_source(tr.PostgresCDC(db.dsn, "one").table("t"))


@pytest.mark.parametrize("refuser", ["sink", "source"])
def test_a_start_that_another_step_refuses_leaves_the_slot_as_it_was(db, capture, refuser):
    db.run(TABLE, "CREATE TABLE target AS TABLE t; CREATE UNIQUE INDEX ON target (id)")
    job = capture("t", slot=db.name)
    job.wait_until_equal()
    job.harness.checkpoint()
    job.recover()
    db.run("INSERT INTO t VALUES (2)")

    fresh = capture("t", slot=db.name)
    if refuser == "sink":
        fresh.streams["t"].sink_to(tr.PostgresSink(db.dsn, "target", key="id"))
        fresh.wait_for_failure(TailraceError, "rows that Tailrace did not write")
    else:
        db.run(f"SELECT pg_create_logical_replication_slot('{db.name}_taken', 'pgoutput')")
        second = tr.PostgresCDC(db.dsn, slot=f"{db.name}_taken")
        fresh.harness.output(fresh.harness.env.from_source(second.table("t")))
        fresh.wait_for_failure(TailraceError, "not made by this job")
    job.wait_until_equal()
