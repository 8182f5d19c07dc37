"""Crashes in awkward places, with the readers driven by hand; and links that stall or die."""

import time

import polars as pl
import pytest

from tailrace_connectors.postgres import attempt
from tailrace_connectors.postgres.slot import export_snapshot
from tailrace_core.errors import OutageError, RestoreError
from tailrace_operators.source import Split
from tests.postgres.kinds import BIG


def test_a_crash_in_the_first_copy_keeps_finished_ranges_and_converges(db, by_hand):
    db.run(f"""CREATE TABLE t (id int PRIMARY KEY, n int, body text);
        INSERT INTO t SELECT i, 0, repeat('x', 100) FROM generate_series(1, 20000) i;
        UPDATE t SET body = {BIG} || id WHERE id IN (1, 2, 19998, 19999)""")
    job = by_hand()
    first, *rest = job.source.splits([], 2, None)
    assert len(rest) == 2
    for chunk in job.chunks(first):
        job.push(chunk.rows)
    # Neither half of the copy sees the first of these large values, nor its later changes.
    db.run(
        "UPDATE t SET n = 1 WHERE id IN (19998, 19999)",
        "UPDATE t SET id = -1 WHERE id = 19999",
        "INSERT INTO t VALUES (19999, 5, 'another row')",
        "UPDATE t SET id = -2 WHERE id = 19998; UPDATE t SET id = -3 WHERE id = -2",
        "UPDATE t SET id = 30000 WHERE id = 1; DELETE FROM t WHERE id % 1000 = 7",
    )

    copy, log = job.source.splits([Split(first.id, first.position, finished=True), *rest], 2, None)
    assert copy.position.after == first.position.upto
    db.run("UPDATE t SET id = -4 WHERE id = -3")  # Past the horizon, yet in the replay's batch.
    for chunk in job.chunks(copy):
        job.push(chunk.rows)
    for chunk in job.chunks(log):
        job.push(chunk.rows)
        if chunk.consistent:
            break
    assert job.out.rows().sort("id").rows() == db.rows("SELECT * FROM t ORDER BY id")


def test_a_job_rebuilt_with_an_added_column_is_told_how_to_resume(db, by_hand):
    db.run("CREATE TABLE t (id int PRIMARY KEY, n int)")
    job = by_hand()
    splits = job.source.splits([], 1, None)
    db.run("ALTER TABLE t ADD note text DEFAULT 'x'")
    job.source.tables["public.t"] = job.source.describe(job.source.table("t"))
    with pytest.raises(RestoreError, match=r"'note' was added.*columns=\['id', 'n'\]"):
        job.source.splits(splits, 1, None)
    job.source.tables["public.t"] = job.source.describe(job.source.table("t", ["id", "n"]))
    assert job.source.splits(splits, 1, None)[-1].position.lsn == splits[-1].position.lsn


def test_a_table_rewritten_under_the_copy_is_not_taken_for_empty(db, by_hand):
    db.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    job = by_hand()
    copy, _ = job.source.splits([], 1, None)
    db.run("ALTER TABLE t ADD noise float DEFAULT random()")
    with pytest.raises(OutageError, match="rewritten"):
        next(job.chunks(copy))


def test_a_long_transaction_comes_in_pieces_and_resumes_in_its_middle(db, by_hand):
    db.run("CREATE TABLE t (id int PRIMARY KEY)")
    job = by_hand()
    _, log = job.source.splits([], 1, None)
    db.run("INSERT INTO t SELECT generate_series(1, 60000)")
    chunks = [next(chunk for chunk in job.chunks(log) if chunk.rows.height)]
    (log,) = job.source.splits([Split(log.id, chunks[0].position, phase=log.phase)], 1, None)
    for chunk in job.chunks(log):
        chunks.append(chunk)
        if chunk.consistent:
            break
    assert not chunks[0].consistent and max(chunk.rows.height for chunk in chunks) < 20_000
    assert pl.concat(chunk.rows for chunk in chunks)["_sequence"].to_list() == [*range(1, 60001)]


def test_a_stalled_job_keeps_its_link_and_a_silent_server_is_noticed(db, by_hand):
    db.run("CREATE TABLE t (id int PRIMARY KEY)")
    job = by_hand(timeout="2s")
    chunks = job.chunks(job.source.splits([], 1, None)[-1])
    next(chunks)
    db.run("INSERT INTO t SELECT generate_series(1, 5)")
    time.sleep(3)  # The stall: longer than the session's wal_sender_timeout.
    db.run("INSERT INTO t VALUES (6)")
    rows = 0
    while rows < 6:
        rows += next(chunks).rows.height
    with db.server.frozen(), pytest.raises(OutageError):
        list(chunks)


def test_a_partition_made_just_before_the_slot_is_copied(db, by_hand, monkeypatch):
    db.run("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id)")
    job = by_hand()

    def export_late(*arguments):
        monkeypatch.setattr(attempt, "export_snapshot", export_snapshot)
        db.run("CREATE TABLE late PARTITION OF t DEFAULT", "INSERT INTO t VALUES (1)")
        return export_snapshot(*arguments)

    monkeypatch.setattr(attempt, "export_snapshot", export_late)
    with pytest.raises(OutageError, match="partition was added"):
        job.source.splits([], 1, None)
    copy, _ = job.source.splits([], 1, None)
    assert sum(chunk.rows.height for chunk in job.chunks(copy)) == 1
