"""A watched path gives each complete row once, however and whenever its files are written."""

import gzip
import io
import os
import random
import time
from dataclasses import replace
from itertools import count, pairwise
from types import SimpleNamespace

import duckdb
import msgspec
import numpy as np
import polars as pl
import psutil
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import tailrace as tr
from tailrace_connectors.files import looks, seen, waits
from tailrace_connectors.files.listing import SourcePath
from tailrace_core.config import Config
from tailrace_core.errors import DataError, JobBuildError, RestoreError
from tailrace_core.storage import Storage
from tests.files.driving import Reading, save
from tests.files.live import Live
from tests.files.watching import append, ids, in_lane, settle, watch
from tests.support.cluster import wait_until


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_written_in_random_pieces_across_restarts(tmp_path, line_end):
    notes = ["plain", '"a,b"', f'"two{line_end}lines"', '"é ""q"""', f'"{line_end}3,x{line_end}"']
    rows = [f"{number},{notes[number % 5]}" for number in range(40)]
    content = line_end.join(["\ufeffReport", "id,note", *rows, ""]).encode()
    cuts = sorted({0, 2, 12, 14, len(content), *random.Random(1).sample(range(len(content)), 14)})
    path = tmp_path / "growing.csv"
    with Live(watch(tmp_path), max_rows=3) as live:
        for index, (start, stop) in enumerate(pairwise(cuts)):
            append(path, content[start:stop])
            settle(live, tmp_path)
            if index % 4 == 0:
                live.restart()
        expected = duckdb.read_csv(str(path), skiprows=1, header=True, sep=",").pl()
        assert expected.height == 40
        assert_frame_equal(settle(live, tmp_path), expected)


def test_a_half_line_waits_and_lines_keep_their_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(waits, "_NOTICE_AFTER_S", 0)
    path = save(tmp_path / "a.csv", "id,note\n1,a\n23,hal")
    with Live(watch(tmp_path, rejects=tr.FileSink("unused"))) as live:
        assert ids(settle(live, tmp_path)) == [1]
        live.until(lambda: any("a.csv ends within a line" in n for n in live.notices))
        counters = live.operators[0].context.counters
        assert counters.gauges == {"unfinished_files": 1}
        live.restart()
        append(path, "f\nx,bad\n4,d\n")
        assert settle(live, tmp_path).rows() == [(1, "a"), (23, "half"), (4, "d")]
        assert live.rejects.select("line", "raw").rows() == [(4, "x,bad")]
        assert not live.operators[0].context.counters.gauges


def test_complete_after_reads_a_last_line_and_refuses_more_of_it(tmp_path):
    path = save(tmp_path / "a.csv", "id,note\n1,a")
    with Live(watch(tmp_path, complete_after="1ms")) as live:
        live.expect(1)
        append(path, "\r\n2,b")
        assert live.expect(2).rows.rows() == [(1, "a"), (2, "b")]
        append(path, "c\n")
        with pytest.raises(DataError, match=r"a\.csv grew from the middle of a line"):
            live.expect(3)


def test_a_json_object_needs_no_line_break(tmp_path):
    path = save(tmp_path / "a.jsonl", '{"id": 1}\n{"id": 2')
    with Live(watch(tmp_path, "jsonl")) as live:
        live.expect(1)
        append(path, "3}")
        live.expect(2)
        append(path, '\n{"id": 4}\n')
        assert ids(settle(live, tmp_path, '{{"id": {}}}', "jsonl")) == [1, 23, 4]


def encoded(ending, frame):
    out = io.BytesIO()
    {"parquet": frame.write_parquet, "arrow": frame.write_ipc}.get(ending, frame.write_csv)(out)
    compress = {"csv.gz": gzip.compress, "csv.zst": lambda b: pa.compress(b, "zstd", asbytes=True)}
    return compress.get(ending, bytes)(out.getvalue())


@pytest.mark.parametrize("ending", ["parquet", "arrow", "csv.gz", "csv.zst"])
def test_a_half_written_binary_file_is_waited_for(tmp_path, ending):
    def mark(number):
        return encoded(ending, pl.DataFrame({"id": [number], "note": ["mark"]}))

    frame = pl.select(id=pl.int_range(60_000)).with_columns(note=pl.col("id").hash().cast(str))
    content, path = encoded(ending, frame), tmp_path / f"a.{ending}"
    save(tmp_path / f"z.{ending}", mark(-(10**9)))
    save(path, content[:3])
    with Live(tr.FileSource(tmp_path, watch="1ms"), max_rows=5000) as live:
        for start, stop in pairwise([3, 100, len(content) // 2, len(content) - 1, len(content)]):
            append(path, content[start:stop])
            settle(live, tmp_path, mark, ending)
            live.restart()
        assert_frame_equal(settle(live, tmp_path, mark, ending), frame)
    save(path, content[:-9])
    source = watch(path, ending.partition(".")[0], complete_after="1ms")
    with Live(source) as live, pytest.raises(DataError, match="damaged"):
        live.expect(frame.height + 1)


@pytest.mark.parametrize("content", ["id,note\n1,b\n", "id,note\n9,z\n8,y\n", "id,note\n", ""])
@pytest.mark.parametrize("stopped", [False, True])
def test_a_replaced_file_is_an_error_that_names_it(tmp_path, content, stopped):
    path = save(tmp_path / "a.csv", "id,note\n1,a\n")
    os.utime(path, (1, 1))
    with Live(watch(tmp_path)) as live:
        live.expect(1)
        save(tmp_path / ".new", content).rename(path)
        if stopped:
            live.restart(2)
        with pytest.raises(DataError, match=r"a\.csv (was replaced|shrank)"):
            live.expect(2)


def test_dates_decide_nothing_and_drafts_are_passed_over(tmp_path):
    folder = tmp_path / "in"
    with Live(watch(folder)) as live:
        first = save(folder / "b.csv", "id,note\n1," + "x" * 50_000 + "\n")
        draft = save(folder / "c.csv.part", "id,note\n3,c\n")
        settle(live, folder)
        os.utime(first, (5, 5))
        os.utime(old := save(tmp_path / "a.csv", "id,note\n2,b\n"), (1, 1))
        old.rename(folder / "a.csv")
        settle(live, folder)
        draft.rename(folder / "c.csv")
        first.rename(tmp_path / "away")
        settle(live, folder)
        live.restart()
        (tmp_path / "away").rename(first)
        assert ids(settle(live, folder)) == [1, 2, 3]
        first.rename(folder / "b.csv.1")
        with pytest.raises(DataError, match=r"b\.csv\.1 is a file that this job has read under"):
            settle(live, folder)


def test_folders_that_come_later_give_their_columns(tmp_path):
    with Live(watch(tmp_path, "jsonl")) as live:
        save(tmp_path / "note=a%2Fb" / "1.jsonl", '{"id": 1}\n')
        assert live.expect(1).rows.rows() == [(1, "a/b")]


def test_a_name_is_forgotten_once_its_file_has_long_been_gone(tmp_path, monkeypatch):
    path = save(tmp_path / "a.csv", "id,note\n1,a\n")
    with Live(watch(tmp_path, forget_after="1h")) as live:
        live.expect(1)
        path.unlink()
        settle(live, tmp_path)
        later = time.time() + 7200
        monkeypatch.setattr(time, "time", lambda: later)
        settle(live, tmp_path)
        save(tmp_path / ".new", "id,note\n2,b\n").rename(path)
        assert ids(settle(live, tmp_path)) == [1, 2]


@pytest.mark.parametrize("parallelism", [1, 2])
def test_a_partly_read_file_must_not_go(tmp_path, parallelism):
    path = save(tmp_path / "a.csv", "id,note\n" + "1,a\n" * 1000)
    with Live(watch(tmp_path), max_rows=10) as live:
        live.expect(1).checkpoint()
        path.unlink()
        live.stop()
        with pytest.raises(DataError, match=r"a\.csv is gone, but this job has not read all"):
            live.resume(parallelism).expect(1001)


def test_a_file_whose_last_line_waits_must_not_go(tmp_path):
    path = save(tmp_path / "a.csv", "id,note\n1,a\n2,b")
    with Live(watch(tmp_path)) as live:
        assert ids(settle(live, tmp_path)) == [1]
        path.unlink()
        with pytest.raises(DataError, match=r"a\.csv is gone.*complete_after="):
            settle(live, tmp_path)


@pytest.mark.parametrize(
    ("more", "is_made_again", "parallelism"),
    [("", True, 1), ("2,b\n", True, 1), ("2,b\n", False, 1), ("", False, 7), ("2,b\n", False, 7)],
)
def test_a_rotated_file_is_an_error_before_a_row_repeats(
    tmp_path, more, is_made_again, parallelism
):
    path = save(tmp_path / "a.csv", "id,note\n1,a\n")
    with Live(watch(tmp_path)) as live:
        live.expect(1).stop()
        append(path, more)
        path.rename(tmp_path / "a.1.csv")
        if is_made_again:
            save(path, "id,note\n")
        with pytest.raises(DataError, match=r"a\.csv shrank|a\.1\.csv is a file that this job"):
            live.resume(parallelism).expect(2)
        assert ids(live.rows) == [1]


@pytest.mark.parametrize(("more", "is_made_again"), [("", False), ("2,b\n", False), ("", True)])
def test_a_file_rotated_into_another_lane_waits_for_the_first(tmp_path, more, is_made_again):
    path = save(in_lane(tmp_path, 0, "log"), "id,note\n1,a\n")
    with Live(watch(tmp_path), 2) as live:
        live.expect(1)
        live.stalled = {0}
        wait_until(lambda: live.operators[0].has_output(1))
        append(path, more)
        path.rename(in_lane(tmp_path, 1, "rotated"))
        if is_made_again:
            save(path, "id,note\n")
        for _ in range(5):
            live.step(abreast=True)
        live.stalled = set()
        with pytest.raises(DataError, match=r"log\d+\.csv shrank|rotated\d+\.csv is a file that"):
            live.expect(2)
        assert ids(live.rows) == [1]


@pytest.mark.parametrize("shown", [[], ["a.csv", "b.csv"]])
def test_a_rename_during_a_listing_repeats_no_row(tmp_path, monkeypatch, shown):
    path, visit = save(tmp_path / "a.csv", "id,note\n1,a\n"), SourcePath.visit

    def torn(source_path, storage, take):
        if not path.exists():
            return visit(source_path, storage, take)
        before = storage.info(str(path))
        path.rename(tmp_path / "b.csv")
        for name in shown:
            take(replace(before, url=str(tmp_path / name)), name)

    with Live(watch(tmp_path)) as live:
        live.expect(1)
        monkeypatch.setattr(SourcePath, "visit", torn)
        with pytest.raises(DataError, match=r"b\.csv is a file that this job has read under"):
            live.expect(2)
        assert ids(live.rows) == [1]


def test_a_quiet_folder_is_listed_less_often_until_a_file_comes(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, cpu=0.0)
    clock.monotonic, clock.thread_time = lambda: clock.now, lambda: clock.cpu
    monkeypatch.setattr(looks, "time", clock)
    pace = looks.Looks([SourcePath.of(str(tmp_path))], 1000, lanes=2)
    while clock.now < 20_000:
        if pace.is_due():
            with pace.listing():
                clock.now, clock.cpu = clock.now + 0.5, clock.cpu + 0.5
        clock.now += 1
    assert 2 * clock.cpu / clock.now < 0.012
    with pace.listing():
        clock.cpu += 0.5
    clock.now += 1
    assert not pace.is_due()
    os.utime(tmp_path, (1, 1))
    clock.now += 1
    assert pace.is_due()


def test_a_file_with_no_rows_is_not_taken_for_the_start_of_another(tmp_path):
    path = save(tmp_path / "a.csv", "id,note\n")
    with Live(watch(tmp_path)) as live:
        settle(live, tmp_path)
        live.stop()
        path.unlink()
        save(tmp_path / "b.csv", "id,note\n1,a\n")
        assert ids(settle(live.resume(), tmp_path)) == [1]


@pytest.mark.parametrize("store", ["local", "s3"], indirect=True)
def test_new_and_growing_files_across_rescales(store):
    storage, contents, numbers = Storage(Config(store.config)), {}, count()
    with Live(watch(f"{store.url}/*.csv"), 2, store.config, max_rows=7) as live:
        for round_number, parallelism in enumerate([3, 1, 2, 2]):
            for name in range(round_number + 3):
                more = "".join(f"{next(numbers)},f{name}\n" for _ in range(20))
                contents[name] = contents.get(name, "id,note\n") + more
                storage.write(f"{store.url}/{name}.csv", f"{contents[name]}".encode())
            live.expect(live.height + 30).restart(parallelism)
        total = next(numbers)
        assert sorted(ids(live.expect(total).rows)) == list(range(total))
        assert all(part["id"].is_sorted() for part in live.rows.partition_by("note"))


def timed(path, times):
    frame = pl.DataFrame({"ts": times})
    save(path.with_name(".draft"), frame.write_csv()).rename(path)


@pytest.mark.parametrize("parallelism", [1, 2])
def test_an_overlapping_backlog_makes_no_row_late_and_keeps_few_files_open(tmp_path, parallelism):
    files, rows = 90 * parallelism, 1500
    for index in range(files):
        timed(tmp_path / f"{index}.csv", range(index, files * rows, files))
    source = tr.FileSource(tmp_path, watch="1ms")
    with Live(source, parallelism, max_delay_ms=0, max_rows=2000) as live:
        live.until(lambda: live.watermark > 0)
        assert live.height < files * rows
        opened = [f for f in psutil.Process().open_files() if f.path.startswith(str(tmp_path))]
        assert len(opened) <= 65 * parallelism
        live.restart(parallelism)
        live.expect(files * rows)
        live.until(lambda: live.watermark > (files * rows - files) * 1000)
        assert sorted(live.rows["ts"]) == list(range(files * rows))
        assert not live.late


def test_time_moves_with_arriving_files_though_most_subtasks_get_none(tmp_path):
    source = tr.FileSource(tmp_path / "*.csv", schema={"ts": pl.Int64}, watch="1ms")
    with Live(source, 4, max_delay_ms=10) as live:
        for index in range(1, 5):
            timed(tmp_path / f"{index}.csv", range(index * 100 - 99, index * 100 + 1))

            def has_passed(time_ms=index * 100 - 10):
                live.now_ms += 100
                return live.watermark == time_ms * 1000 - 1

            live.until(has_passed)
        assert live.height == 400
        assert not live.late


def test_a_file_takes_few_bytes_of_a_checkpoint():
    generator, table = np.random.default_rng(1), seen.Seen.regrouped([], 1)[0]
    draws = generator.integers(2, [2**63, 2**32, 10**6, 2**32, 10**4, 2**32], (20_000, 6)).tolist()
    entries = [seen.Entry(2 * name, *rest, 0, line, head) for name, *rest, line, head in draws]
    for entry in entries:
        table.put(entry)
    assert len(msgspec.msgpack.encode(table.stored())) < 27 * len(entries)
    restored = seen.Seen.restored(table.stored())
    assert [restored.get(entry.name) for entry in entries] == entries
    assert restored.get(1) is None


def test_refusals(tmp_path):
    with pytest.raises(JobBuildError, match=r"no files .* Give schema= and format="):
        tr.FileSource(tmp_path, watch="1s").resolve(Config())
    with pytest.raises(JobBuildError, match="how often to look"):
        tr.FileSource(tmp_path, watch=True)
    save(tmp_path / "a.csv", "id,note\n1,a\n")
    with pytest.raises(RestoreError, match="watch= was added"):
        watch(tmp_path).splits(Reading(tmp_path).run().splits, 1, Config())
    save(tmp_path / "b.csv", "id,other\n1,a\n")
    with Live(watch(tmp_path)) as live, pytest.raises(DataError, match=r"b\.csv has no column"):
        live.expect(2)
