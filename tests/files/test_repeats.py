"""A watched file that comes again under another name is refused before any of its rows repeats."""

import gzip
import os
from types import SimpleNamespace

import pytest

from tailrace_connectors.files import repeats, seen, survey
from tailrace_connectors.files.layout import Watch
from tailrace_connectors.files.listing import SourcePath
from tailrace_core.config import Config
from tailrace_core.errors import DataError
from tailrace_core.storage import Storage
from tests.files.driving import save
from tests.files.live import Live
from tests.files.watching import append, ids, in_lane, settle, watch
from tests.support.cluster import wait_until

REPEATED = "is a file that this job has read under another name"


def table(*bounds):
    return ("id,note\n" + "".join(f"{n},{n * 7919 % 10007}\n" for n in range(*bounds))).encode()


def in_doubt(live):
    return any(each._source._watcher._survey.repeats.in_doubt() for each in live.operators)


@pytest.mark.parametrize("store", ["local", "s3"], indirect=True)
@pytest.mark.parametrize(
    ("name", "rows", "parallelism"), [("b.csv", 2, 1), ("b.csv", 9000, 3), ("a.csv.gz", 9000, 2)]
)
def test_a_copy_waits_and_is_refused_once_its_original_goes(
    store, monkeypatch, name, rows, parallelism
):
    monkeypatch.setattr(repeats, "_DOUBT_S", 3600)
    storage, content = Storage(Config(store.config)), table(rows)
    storage.write(f"{store.url}/a.csv", content)
    with Live(watch(store.url), parallelism, store.config) as live:
        live.expect(rows)
        storage.write(f"{store.url}/{name}", gzip.compress(content) if "gz" in name else content)
        live.until(lambda: in_doubt(live) or live.height > rows)
        for _ in range(5):
            live.step(abreast=True)
        storage.delete([f"{store.url}/a.csv"])
        with pytest.raises(DataError, match=f"{name} {REPEATED}"):
            live.expect(rows + 1)
        assert live.height == rows


@pytest.mark.parametrize("store", ["local", "s3"], indirect=True)
@pytest.mark.parametrize("name", ["z.csv", "z.csv.gz"])
def test_one_among_many_removed_files_grew_and_was_rotated(store, name):
    storage = Storage(Config(store.config))
    urls = [f"{store.url}/{n}.csv" for n in range(20)]
    for n, url in enumerate(urls):
        storage.write(url, table(n, n + 1))
    with Live(watch(store.url), 1, store.config) as live:
        live.expect(20).stop()
        # The last in the order of the table, which is that of the names' hashes.
        last = urls.index(max(urls, key=seen.name_of))
        content = table(last, last + 3)
        storage.write(f"{store.url}/{name}", gzip.compress(content) if "gz" in name else content)
        storage.delete(urls)
        with pytest.raises(DataError, match=f"{name} {REPEATED}"):
            live.resume().expect(21)
        assert live.height == 20


@pytest.mark.parametrize("name", ["b.csv", "b.csv.gz"])
def test_the_doubt_lasts_while_a_copy_is_being_made(tmp_path, monkeypatch, name):
    clock = SimpleNamespace(now=0, time=lambda: 60, monotonic=lambda: clock.now)
    monkeypatch.setattr(repeats, "time", clock)
    monkeypatch.setattr(survey, "time", clock)
    original = save(tmp_path / "a.csv", table(30_000))
    with Live(watch(tmp_path)) as live:
        live.expect(30_000)
        read = seen.Seen.restored(live.operators[0]._states["watch-0-of-1"].split.position)
    paths, lane = [SourcePath.of(str(tmp_path))], survey.Lane(0, 1)
    looking = survey.Survey(Storage(Config()), paths, lane, read, Watch(1, None, 10**9))
    content, written = (gzip.compress if "gz" in name else bytes)(original.read_bytes()), 0
    for length in [0, 5 * ("gz" in name), 40_000, 80_000, len(content)]:
        append(tmp_path / name, content[written:length])
        written, clock.now = length, clock.now + 60
        looking.take()
        assert looking.repeats.in_doubt() == (length > 5)
    original.unlink()
    with pytest.raises(DataError, match=REPEATED):
        looking.take()


def test_a_file_that_was_moved_away_comes_back_under_another_name(tmp_path):
    path = save(tmp_path / "a.csv", table(2))
    with Live(watch(tmp_path)) as live:
        live.expect(2)
        path.rename(tmp_path / ".away")
        settle(live, tmp_path)
        (tmp_path / ".away").rename(tmp_path / "b.csv")
        with pytest.raises(DataError, match=REPEATED):
            settle(live, tmp_path)


def test_files_that_only_look_alike_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(repeats, "_DOUBT_S", 0)
    with Live(watch(tmp_path)) as live:
        for number in range(2):
            os.utime(save(tmp_path / ".new", table(1)), (number, number))
            (tmp_path / ".new").rename(tmp_path / f"{number}.csv")
            live.expect(number + 1)
        save(tmp_path / ".new", table(10, 2000)).rename(tmp_path / "long.csv")
        live.expect(1992).stop()
        monkeypatch.setattr(repeats, "_DOUBT_S", 3600)
        for name in ("0.csv", "long.csv"):
            (tmp_path / name).unlink()
        save(tmp_path / "2.csv", table(1))
        save(tmp_path / "other.csv", table(10, 1000) + b"5,x\n" * 3000)
        assert ids(live.resume().expect(1993 + 3990).rows).count(0) == 3


def test_rows_in_one_lane_end_the_long_rest_of_another(tmp_path):
    busy, quiet = (save(in_lane(tmp_path / "sub", n, "log"), table(n, n + 1)) for n in range(2))
    with Live(watch(tmp_path), 2) as live:
        live.expect(2)
        for _ in range(3):
            live.step(abreast=True)
        for each in live.operators:
            wait_until(lambda each=each: each.has_output(1))
        pace = live.operators[1]._source._watcher._looks
        pace._next_if_quiet = float("inf")
        append(quiet, "2,q\n")
        append(busy, "3,b\n")
        assert sorted(ids(live.expect(4).rows)) == [0, 1, 2, 3]
