"""What is particular to DeltaSink. Its output is read without deltalake."""

import datetime as dt
import sys
from decimal import Decimal

import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake

import tailrace as tr
from tailrace_connectors.delta import table as delta_table
from tailrace_connectors.delta import writing
from tailrace_core.errors import JobBuildError, OutageError, TailraceError
from tests.sinks.delta_reader import read_delta
from tests.sinks.driving import PAIR


@pytest.mark.parametrize("hash_join_bytes", [0, writing.HASH_JOIN_BYTES])
def test_types_survive_append_and_merge(tmp_path, drive, monkeypatch, hash_join_bytes):
    monkeypatch.setattr(writing, "HASH_JOIN_BYTES", hash_join_bytes)
    moment = dt.datetime(2024, 3, 31, 1, 2, 3, 456789)
    cases = {
        "u8": (pl.UInt8, 255),
        "u32": (pl.UInt32, 2**32 - 1),
        "u64": (pl.UInt64, 2**64 - 1),
        "Odd `name`.x": (pl.Float64, 0.1),
        "dec": (pl.Decimal(38, 10), Decimal("-1234567890123456789012345678.0000000001")),
        "enum": (pl.Enum(["a"]), "a"),
        "bytes": (pl.Binary, b"\x00\xff"),
        "date": (pl.Date, moment.date()),
        "naive": (pl.Datetime("us"), moment),
        "zoned": (pl.Datetime("ns", "Asia/Kolkata"), moment.replace(tzinfo=dt.UTC)),
        "pair": (pl.Array(pl.UInt8, 2), [255, None]),
        "record": (pl.Struct({"s": pl.List(pl.String)}), {"s": ["é", None]}),
    }
    schema = {"My Id": pl.Int64} | {name: dtype for name, (dtype, _) in cases.items()}
    full, blank = (1, *(value for _, value in cases.values())), (2, *[None] * len(cases))
    job = drive((tr.DeltaSink(tmp_path / "t", key="My Id"), schema))
    job.write([full, blank]).commit()
    assert read_delta(tmp_path / "t") == [full, blank]
    swapped = [(1, *blank[1:]), (2, *full[1:])]
    job.write([*swapped, full, blank], [1, 1, -1, -1]).commit()
    assert read_delta(tmp_path / "t") == swapped


@pytest.mark.parametrize("store", ["local", "s3"], indirect=True)
def test_a_path_stays_text(store, drive):
    url = f"{store.url}/a b#c"
    job = drive((tr.DeltaSink(url, key="id"), PAIR), config=store.config)
    job.write([(1, "a"), (2, "b")]).commit()
    job.write([(1, "a")], -1).checkpoint()
    job.restart()
    assert read_delta(url, store.config) == [(2, "b")]


@pytest.mark.parametrize("store", ["local", "s3"], indirect=True)
@pytest.mark.parametrize("key", [None, "id"])
def test_a_rival_that_commits_after_the_check_wins_alone(store, drive, monkeypatch, key):
    job = drive((tr.DeltaSink(store.url, key=key), PAIR), config=store.config)
    job.write([(1, "a")]).commit()
    write_commit = delta_table.write_commit

    def overtaken(*arguments):
        monkeypatch.undo()
        job.restart()
        write_commit(*arguments)

    monkeypatch.setattr(delta_table, "write_commit", overtaken)
    job.write([(2, "b")]).commit()
    assert read_delta(store.url, store.config) == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_restart_of_s3_is_an_outage(store, drive):
    job = drive((tr.DeltaSink(store.url), PAIR), config=store.config)
    with store.server.stopped(), pytest.raises(OutageError):
        job.write([(1, "a")]).commit()
    job.restart()
    assert read_delta(store.url, store.config) == [(1, "a")]


def test_compaction_by_others_changes_nothing(tmp_path, drive):
    job = drive((tr.DeltaSink(tmp_path / "t"), PAIR))
    job.write([(1, "a")]).commit()
    job.write([(2, "b")]).commit()
    DeltaTable(tmp_path / "t").optimize.compact()
    job.restart()
    job.write([(3, "c")]).commit()
    assert read_delta(tmp_path / "t") == [(1, "a"), (2, "b"), (3, "c")]

    other_columns = {"x": pl.Float64, "y": pl.Int8}
    drive((tr.DeltaSink(tmp_path / "t", mode="overwrite"), other_columns)).write([(1, 2)]).commit()
    assert read_delta(tmp_path / "t") == [(1.0, 2)]


@pytest.mark.parametrize("key", [None, "id"])
def test_an_existing_table_keeps_its_partitions_and_columns(tmp_path, drive, key):
    theirs = pl.DataFrame({"id": [1], "v": ["a b"], "note": ["n"]})
    write_deltalake(tmp_path / "t", theirs, partition_by="v")
    job = drive((tr.DeltaSink(tmp_path / "t", key=key, mode="append"), PAIR))
    job.write([(2, "c/d")]).commit()
    assert read_delta(tmp_path / "t") == [(1, "n"), (2, None)]
    assert sorted(pl.DataFrame(DeltaTable(tmp_path / "t").scan().read_all())["v"]) == ["a b", "c/d"]
    with pytest.raises(TailraceError, match=r"'v' is Int64, but .* has it as String"):
        drive((tr.DeltaSink(tmp_path / "t", mode="append"), {"v": pl.Int64}))


def test_overwrite_keeps_the_partitions(tmp_path, drive):
    DeltaTable.create(
        tmp_path / "t", pl.Schema(PAIR).to_frame().to_arrow().schema, partition_by="v"
    )
    for row in [(1, "a"), (2, "b")]:
        drive((tr.DeltaSink(tmp_path / "t", mode="overwrite"), PAIR)).write([row]).commit()
    table = DeltaTable(tmp_path / "t")
    assert table.metadata().partition_columns == ["v"]
    assert pl.DataFrame(table.scan().read_all()).rows() == [(2, "b")]


def test_a_row_that_breaks_a_constraint_is_not_lost(tmp_path, drive):
    job = drive((tr.DeltaSink(tmp_path / "t"), PAIR))
    DeltaTable(tmp_path / "t").alter.add_constraint({"small": "id < 5"})
    with pytest.raises(TailraceError, match=r"refused.*77") as refusal:
        job.write([(1, "a"), (77, "b")]).commit()
    assert not isinstance(refusal.value, OutageError)
    DeltaTable(tmp_path / "t").alter.drop_constraint("small")
    job.restart()
    assert read_delta(tmp_path / "t") == [(1, "a"), (77, "b")]


@pytest.mark.parametrize(
    ("path", "schema", "message"),
    [
        ("t", {"at": pl.List(pl.Time)}, "no type for Time, which 'at'"),
        ("t", {"a": pl.Int8, "A": pl.Int8}, "cannot tell"),
        ("hdfs://127.0.0.1:1/t", PAIR, "local path or S3"),
    ],
)
def test_bad_arguments_are_refused_as_the_job_is_built(path, schema, message):
    with pytest.raises(JobBuildError, match=message):
        tr.StreamExecutionEnvironment().from_frame([], schema).sink_to(tr.DeltaSink(path))


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(JobBuildError, match=r"install .*\[delta\]"):
        tr.DeltaSink("t")
