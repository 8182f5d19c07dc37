"""A value is the same from the first copy as from the log."""

import json
import random
import struct

import numpy as np
import pytest

import tailrace as tr
from tailrace_connectors.cdc.cells import Cells
from tailrace_connectors.postgres import pgoutput
from tailrace_core.errors import DataError
from tests.postgres import kinds
from tests.postgres.kinds import BIG


def test_every_kind_of_value_from_copy_and_log(db, capture):
    kinds.create_table(db, "t")
    kinds.use_odd_settings(db)
    kinds.insert_rows(db, "t", 0)
    job = capture("t")
    job.wait_for_changes(kinds.ROWS)
    kinds.insert_rows(db, "t", 100)
    job.wait_for_changes(2 * kinds.ROWS)

    table = job.table().sort("id").drop("id")
    assert table[: kinds.ROWS].equals(table[kinds.ROWS :])
    for column, (kind, pairs) in zip(table, kinds.KINDS.items(), strict=True):
        assert column[len(pairs) : kinds.ROWS].is_null().all(), kind
        for row, (_, expected) in enumerate(pairs):
            value = (column.to_physical() if type(expected) is int else column)[row]
            assert value == expected or (value != value and expected != expected), kind


@pytest.mark.parametrize(
    ("kind", "text"), [("numeric(5,2)", "NaN"), ("time", "24:00:00"), ("date", "300000-01-01")]
)
def test_a_value_that_its_type_cannot_hold_stops_the_job_and_is_readable_as_text(
    db, capture, kind, text
):
    db.run(f"CREATE TABLE t (id int PRIMARY KEY, v {kind}); INSERT INTO t VALUES (1, '{text}')")
    job = capture("t")
    job.wait_for_failure(DataError, rf"'v' of public.t has the value '{text}'.*as_text=\['v'\]")
    job.harness.close()
    assert capture("t", table={"as_text": ["v"]}).wait_for_changes(1)["v"].to_list() == [text]


def test_with_rejects_such_a_value_costs_just_its_row(db, capture):
    db.run(f"""CREATE TABLE t (id int PRIMARY KEY, v numeric(5,2), body text);
        INSERT INTO t VALUES (1, 1, 'a'), (2, 'NaN', {BIG}), (3, 'NaN', 'c'), (4, 4, {BIG});
        CREATE TABLE u (day date PRIMARY KEY, n int);
        INSERT INTO u VALUES ('2024-01-01', 1), ('300000-01-01', 2), ('300000-01-02', 3)""")
    job = capture("t", "u", parallelism=2, rejects=tr.PostgresSink(db.dsn, "rejects"))

    def shows_the_readable_rows():
        job.wait_until_equal("t", where="v <> 'NaN'")
        job.wait_until_equal("u", where="day < '9999-01-01'")

    shows_the_readable_rows()
    job.harness.restart(parallelism=3)
    db.run(
        "UPDATE t SET v = 2 WHERE id = 2; DELETE FROM t WHERE id = 3",
        "UPDATE t SET v = 'NaN' WHERE id = 4; UPDATE t SET id = 5 WHERE id = 4",
        "UPDATE u SET day = '300000-01-03' WHERE n = 1",
        "UPDATE u SET day = '2024-01-02' WHERE n = 2",
    )
    shows_the_readable_rows()
    job.harness.restart(parallelism=1)
    db.run("UPDATE t SET v = 5 WHERE id = 5; TRUNCATE u")
    shows_the_readable_rows()
    job.harness.checkpoint()

    found = db.rows("SELECT source, raw, reason FROM rejects")
    assert sorted((at, *list(json.loads(raw).values())[:2]) for at, raw, _ in found) == [
        *[("public.t", key, "NaN") for key in (2, 3, 4, 5)],
        *[("public.u", f"300000-01-0{day}", n) for day, n in ((1, 2), (2, 3), (3, 1))],
    ]
    assert "the column 'v' has the value 'NaN'" in min(found)[2]
    assert sorted(job.changes("u")["_op"]) == ["+I", "+I", "-D", "-D"]


def test_a_row_larger_than_a_batch(db, capture):
    db.run("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (0, 'small')")
    db.run("INSERT INTO t VALUES (1, repeat('ab', 5000000))")
    job = capture("t")
    job.wait_until_equal()
    db.run("INSERT INTO t VALUES (2, 'x'), (3, repeat('cd', 6000000)), (4, 'y')")
    job.wait_until_equal()


def test_a_damaged_message_never_points_outside_itself():
    row = struct.pack("!H", 3) + b"t\0\0\0\x0212" + b"n" + b"t\0\0\0\x03abc"
    whole = b"w" + bytes(24) + b"U\0\0\0\1" + b"O" + row + b"N" + row
    chance, accepted = random.Random(0), 0
    damaged = [bytearray(whole[:size]) for size in range(30, len(whole))]
    for _ in range(2000):
        damaged.append(bytearray(whole))
        damaged[-1][chance.randrange(30, len(whole))] = chance.randrange(256)
    for message in damaged:
        data, first = np.frombuffer(message, np.uint8), np.zeros(1, np.int64)
        new, old = Cells.nulls(data, 3, 1), Cells.nulls(data, 3, 1)
        found = (new.starts, new.sizes), (old.starts, old.sizes), np.zeros(1, np.bool_)
        if pgoutput.split_rows(data, np.array([0, len(data)]), first, first, np.arange(3), *found):
            accepted += 1
            assert len(message) == len(whole)
        for cells in (new, old):
            assert ((cells.starts + cells.sizes)[cells.sizes >= 0] <= len(data)).all()
    assert 0 < accepted < 1000
