"""A rolling FileSink writes fewer files, and still each row once."""

from contextlib import contextmanager
from pathlib import Path

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import tailrace as tr
from tailrace_core.config import Config
from tailrace_core.errors import RestoreError
from tailrace_core.storage import Storage
from tailrace_operators.batch import Batch
from tailrace_operators.operator import Context, Run
from tailrace_operators.sink_operator import SinkOperator
from tests.files.driving import read

ROWS = pl.select(id=pl.int_range(600)).with_columns(
    pl.format('a "{}"\nb', "id").alias('odd\n"name"'), kind=pl.format("k{}", pl.col("id") % 2)
)


@contextmanager
def attempt(sink, number=1, restored=(), config=None, run_id="ab12", **restore):
    operator = SinkOperator([(sink, ROWS.schema)])
    place = (run_id, number, 0, 1, 128, Config(config), Path("unused"))
    run = Run(*place, int, int, print, int, "ab12" if restored else "", **restore)
    operator.context = Context(run, "sink", "sink", None, restored=restored)
    operator.vet()
    operator.context.prepared = operator.prepare()
    operator.open()
    yield operator
    operator.close()


def checkpoint(operator, number, commit=True):
    operator.process(Batch(ROWS.slice(100 * (number - 1), 100)), 0)
    stored = operator.snapshot(number).result()
    if commit:
        operator.commit(number).result()
    return stored


def names(url, config=None):
    return [file.name for file in Storage(Config(config)).list(str(url), recursive=True)]


def shown(url):
    return [name for name in names(url) if not name.startswith(".")]


def check_rolled(store, format):
    sink = tr.FileSink(store.url, format, partition_by="kind", roll_interval="1h")
    with attempt(sink, config=store.config) as first:
        stored = [checkpoint(first, number) for number in (1, 2, 3)]
        checkpoint(first, 4, commit=False)
    assert all(name.startswith(".") for name in names(store.url, store.config))
    for number in (2, 3):
        with attempt(sink, number, stored[-1:], store.config, restored_output_committed=True):
            assert len(names(store.url, store.config)) == 2
    with attempt(sink, 4, stored[-1:], store.config) as last:
        checkpoint(last, 4)
        checkpoint(last, 5, commit=False)
        last.finish()
        checkpoint(last, 6)
    assert len(names(store.url, store.config)) == 4
    assert_frame_equal(read(store.url, config=Config(store.config)).sort("id"), ROWS)


@pytest.mark.parametrize("store", ["local"], indirect=True)
@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet", "arrow"])
def test_held_rows_survive_crashes_in_every_format(store, format):
    check_rolled(store, format)


@pytest.mark.parametrize("store", ["s3", "hdfs", "webhdfs"], indirect=True)
def test_held_rows_survive_crashes_on_every_store(store):
    check_rolled(store, "csv" if store.kind == "hdfs" else "parquet")


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_lost_piece_is_an_error(tmp_path, format):
    sink = tr.FileSink(tmp_path, format, roll_interval="1h")
    with attempt(sink) as operator:
        stored = [checkpoint(operator, number) for number in (1, 2)]
    max(tmp_path.iterdir()).unlink()
    with pytest.raises(RestoreError, match="is gone"), attempt(sink, 2, stored[-1:]):
        pass
    assert not shown(tmp_path)


@pytest.mark.parametrize("order", [(1, 3), (2, 3), (1, 2, 3), (3, 1), (2, 1, 3)])
@pytest.mark.parametrize("pieces_deleted", [True, False])
def test_held_rows_come_once_whichever_checkpoints_are_restored(tmp_path, order, pieces_deleted):
    sink = tr.FileSink(tmp_path, "csv", roll_interval="1h")
    with attempt(sink) as first:
        stored = {number: checkpoint(first, number) for number in (1, 2, 3)}
    pieces = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for restored in order:
        if not pieces_deleted:
            for path, content in pieces.items():
                path.write_bytes(content)
        with attempt(sink, 1, [stored[restored]], run_id="cd34", allow_replay=True):
            pass
    assert_frame_equal(read(tmp_path).sort("id"), ROWS.head(300))


def test_going_back_leaves_a_file_that_was_published_whole(tmp_path):
    sink = tr.FileSink(tmp_path, "csv", roll_interval="1h")
    with attempt(sink) as first:
        stored = [checkpoint(first, number) for number in (1, 2)]
        first.finish()
        stored.append(checkpoint(first, 3, commit=False))
        pieces = {path: path.read_bytes() for path in tmp_path.iterdir()}
        first.commit(3).result()
    (whole,) = names(tmp_path)
    for path, content in pieces.items():  # As after a crash before they were deleted.
        path.write_bytes(content)
    for restored in stored[1:]:
        with attempt(sink, 1, [restored], run_id="cd34", allow_replay=True):
            assert shown(tmp_path) == [whole]
    assert_frame_equal(read(tmp_path).sort("id"), ROWS.head(300))


def test_files_roll_at_their_size(tmp_path):
    with attempt(tr.FileSink(tmp_path, "jsonl", roll_size="10 KB")) as operator:
        stored = [checkpoint(operator, number) for number in range(1, 7)]
    assert [file.stat().st_size >= 10_240 for file in tmp_path.glob("part-*")] == [True] * 3
    with attempt(operator.sinks[0][0], 2, stored[:1]):
        found = duckdb.sql("SELECT id FROM read_json(?) ORDER BY id", params=[f"{tmp_path}/part*"])
        assert found.pl()["id"].to_list() == list(range(600))


def test_one_large_write_is_cut_and_old_rows_are_released(tmp_path):
    with attempt(tr.FileSink(tmp_path / "a", "csv", roll_size=500)) as operator:
        checkpoint(operator, 1)
    assert len(shown(tmp_path / "a")) > 1
    with attempt(tr.FileSink(tmp_path / "b", roll_interval=0)) as operator:
        checkpoint(operator, 1)
    assert len(shown(tmp_path / "b")) == 1


def test_a_checkpoint_does_not_grow_with_the_pieces_that_are_held(tmp_path):
    with attempt(tr.FileSink(tmp_path, "csv", partition_by="kind", roll_interval="1h")) as operator:
        stored = []
        for number in range(1, 41):
            operator.process(Batch(ROWS.slice(15 * (number - 1), 15)), 0)
            stored.append(operator.snapshot(number).result())
            operator.commit(number).result()
    assert len(stored[-1]) == len(stored[0])
    with attempt(operator.sinks[0][0], 2, stored[-1:]):
        assert_frame_equal(read(tmp_path).sort("id"), ROWS)
