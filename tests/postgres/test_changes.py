"""What each kind of write becomes."""

from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from tests.postgres.kinds import BIG
from tests.support.cluster import wait_until


def test_each_change_has_its_image_position_and_transaction(db, capture):
    db.run("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 10), (2, 20)")
    job = capture("public.t")
    job.wait_for_changes(2)
    xid = db.value("""WITH u AS (UPDATE t SET n = 11 WHERE id = 1) SELECT txid_current()""")
    db.run("INSERT INTO t VALUES (3, NULL); DELETE FROM t WHERE id = 2; UPDATE t SET id = -id")
    db.run("TRUNCATE t")
    changes = job.wait_for_changes(12)

    assert changes.select("_op", "id", "n").rows()[:10] == [
        *[("+I", 1, 10), ("+I", 2, 20), ("-U", 1, 10), ("+U", 1, 11)],
        *[("+I", 3, None), ("-D", 2, 20)],
        *[("-D", 1, 11), ("+I", -1, 11), ("-D", 3, None), ("+I", -3, None)],
    ]
    assert set(changes[10:].select("_op", "id").rows()) == {("-D", -1), ("-D", -3)}
    assert changes["_position"][:2].to_list() == [None, None]
    assert changes["_position"][2:].is_sorted() and changes["_position"].n_unique() == 4
    assert changes["_transaction"][2] == xid
    assert changes["_sequence"][4:10].to_list() == [1, 2, 3, 3, 4, 4]
    assert abs(changes["_commit_time"][2] - datetime.now(UTC)) < timedelta(minutes=5)


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_a_large_value_that_an_update_leaves_alone_survives(db, capture, identity):
    db.run(f"""CREATE TABLE t (id int PRIMARY KEY, n int, a text, b text);
        ALTER TABLE t REPLICA IDENTITY {identity}; INSERT INTO t VALUES (1, 0, {BIG}, {BIG})""")
    job = capture("t", parallelism=3)
    job.wait_until_equal()
    db.run(f"""INSERT INTO t SELECT i, 0, {BIG} || i, {BIG} FROM generate_series(2, 9) i;
        UPDATE t SET n = 1; UPDATE t SET a = {BIG} WHERE id < 5; UPDATE t SET id = id + 100""")
    job.wait_until_equal()
    job.harness.restart(parallelism=2)
    db.run("UPDATE t SET id = id + 100; DELETE FROM t WHERE id = 203")
    job.wait_until_equal()
    assert job.changes().select(pl.col("a", "b").str.len_bytes().min() >= 12800).row(0) == (1, 1)


def test_a_key_that_is_itself_stored_apart(db, capture):
    db.run("""CREATE TABLE t (id text PRIMARY KEY, n int);
        ALTER TABLE t ALTER id SET STORAGE EXTERNAL;
        INSERT INTO t SELECT string_agg(md5(i::text), ''), 1 FROM generate_series(1, 75) i""")
    job = capture("t")
    job.wait_until_equal()
    db.run("UPDATE t SET n = 2")
    job.wait_until_equal()


def test_truncate_and_key_changes_reach_every_subtask(db, capture):
    db.run("""CREATE TABLE t (a int, b text, n int, PRIMARY KEY (b, a));
        CREATE TABLE u (id int NOT NULL, n int); CREATE UNIQUE INDEX i ON u (id) INCLUDE (n);
        ALTER TABLE u REPLICA IDENTITY USING INDEX i;
        INSERT INTO t SELECT i, i % 3, i FROM generate_series(1, 500) i""")
    job = capture("t", "u", parallelism=3)
    job.wait_until_equal()
    db.run("UPDATE t SET a = -a WHERE n % 2 = 0; INSERT INTO u SELECT a, n FROM t")
    job.wait_until_equal()
    db.run("TRUNCATE t, u; INSERT INTO t VALUES (1, '1', 5); INSERT INTO u VALUES (7, 7)")
    job.wait_until_equal()


def test_interleaved_transactions_come_whole_and_in_commit_order(db, capture):
    db.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (0)")
    job = capture("t")
    job.wait_until_equal()
    with db.connect(autocommit=False) as early, db.connect(autocommit=False) as undone:
        early.execute("INSERT INTO t VALUES (1)")
        undone.execute("INSERT INTO t VALUES (2)")
        # COPY gives many rows one position in the log.
        with db.connect() as late, late.cursor().copy("COPY t FROM STDIN") as copy:
            copy.write("".join(f"{i}\n" for i in range(100, 600)))
        job.wait_for_changes(501)
        job.harness.restart()
        undone.rollback()
        early.execute("INSERT INTO t VALUES (3)")
    assert job.wait_for_changes(503)["id"].to_list() == [0, *range(100, 600), 1, 3]


def test_generated_columns_and_quoted_names(db, capture):
    name = '"Odd ""Schema"."My %s.Table"'
    db.run(f"""CREATE SCHEMA "Odd ""Schema"; CREATE TABLE {name} (
        "Id" int PRIMARY KEY, "unit price; %s" int, body text, note text,
        twice int GENERATED ALWAYS AS ("unit price; %s" * 2) STORED,
        size int GENERATED ALWAYS AS (length(body)) STORED,
        mixed int GENERATED ALWAYS AS (length(body) + "unit price; %s") STORED)""")
    if int(db.value("SHOW server_version_num")) >= 180000:
        db.run(f"""ALTER TABLE {name}
            ADD v_size int GENERATED ALWAYS AS (length(body) + 1) VIRTUAL,
            ADD v_mixed text GENERATED ALWAYS AS (length(body) || note) VIRTUAL""")
    db.run(f"INSERT INTO {name} VALUES (1, 1, {BIG}, 'a')")
    job = capture(name)
    job.wait_until_equal()
    db.run(f"INSERT INTO {name} VALUES (2, 5, {BIG} || 'x', 'b'), (3, NULL, NULL, NULL)")
    db.run(f"""UPDATE {name} SET "unit price; %s" = 7, note = 'c' WHERE "Id" < 3""")
    db.run(f"""UPDATE {name} SET "Id" = 4 WHERE "Id" = 1; DELETE FROM {name} WHERE "Id" = 2""")
    job.wait_until_equal()


def test_a_generated_column_whose_input_is_not_captured(db, capture):
    kind = "VIRTUAL" if int(db.value("SHOW server_version_num")) >= 180000 else "STORED"
    db.run(f"""CREATE TABLE t (id int PRIMARY KEY, secret text,
        size int GENERATED ALWAYS AS (length(secret)) {kind}); INSERT INTO t VALUES (1, 'abc')""")
    job = capture("t", table={"columns": ["size", "id"]})
    job.wait_until_equal()
    db.run("INSERT INTO t VALUES (2, 'four')")
    job.wait_until_equal()
    assert job.table().sort("id").rows() == [(3, 1), (4, 2)]


def test_partitions_are_one_table_as_they_come_and_go(db, capture):
    db.run("""CREATE TABLE t (id int PRIMARY KEY, note text) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
        CREATE TABLE high (note text, id int NOT NULL);
        ALTER TABLE t ATTACH PARTITION high FOR VALUES FROM (10) TO (20);
        INSERT INTO t SELECT i, 'n' || i FROM generate_series(0, 19, 2) i""")
    job = capture("t", parallelism=2)
    job.wait_until_equal()
    db.run("CREATE TABLE later PARTITION OF t FOR VALUES FROM (20) TO (30)")
    db.run("UPDATE t SET id = id + 11 WHERE id IN (4, 14); INSERT INTO t VALUES (1, 'x')")
    job.wait_until_equal()
    db.run("TRUNCATE high")
    job.wait_until_equal()
    db.run("DROP TABLE low")
    job.wait_until_equal()
    assert job.table().rows() == [(25, "n14")]


def test_quiet_tables_let_the_slot_advance_but_never_past_a_retained_checkpoint(db, capture):
    db.run("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE busy (n int)")
    job = capture("t", slot=db.name)
    confirmed = "SELECT confirmed_flush_lsn >= %s FROM pg_replication_slots WHERE slot_name = %s"
    for key in (1, 2):
        job.harness.checkpoint()
        db.run(f"INSERT INTO t VALUES ({key})")
        written = db.value("SELECT pg_current_wal_lsn()")
        job.wait_until_equal()
        job.harness.checkpoint()
        assert not db.value(confirmed, (written, db.name))

        db.run("INSERT INTO busy SELECT generate_series(1, 1000)")
        end = db.value("SELECT pg_current_wal_lsn()")
        wait_until(lambda: job.harness.checkpoint() or db.value(confirmed, (end, db.name)))  # noqa: B023
        job.harness.restart()


def test_a_table_leaves_the_publication_once_no_checkpoint_needs_it(db, capture):
    db.run("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY)")
    published = "SELECT array_agg(tablename::text ORDER BY tablename) FROM pg_publication_tables"
    both = capture("t", "u", slot=db.name)
    both.harness.checkpoint()
    both.recover()

    job = capture("t", slot=db.name)
    job.harness._restore_from = both.harness._restore_from
    job.harness._folder = both.harness._folder
    job.harness._serials = both.harness._serials
    db.run("INSERT INTO t VALUES (1); INSERT INTO u VALUES (1)")
    job.wait_until_equal()
    assert db.value(published) == ["t", "u"]
    with db.connect(autocommit=False) as busy:
        busy.execute("LOCK TABLE u")
        for _ in range(4):
            job.harness.checkpoint()
    wait_until(lambda: job.harness.checkpoint() or db.value(published) == ["t"])
    db.run("INSERT INTO t VALUES (2)")
    job.wait_until_equal()
