"""Make a watched source, write to its files, and wait until it has looked at them."""

from itertools import count

import polars as pl

import tailrace as tr
from tailrace_connectors.files import seen
from tests.files.driving import save

SCHEMA = {"id": pl.Int64, "note": pl.String}
_MARKS = count()


def watch(path, format="csv", **options):
    return tr.FileSource(path, format, SCHEMA, watch="1ms", **options)


def append(path, content):
    with path.open("ab") as file:
        file.write(content if isinstance(content, bytes) else content.encode())


def settle(live, folder, row="id,note\n{},mark\n", ending="csv"):
    """The rows once all that is there now has been looked at: two more files have been read."""
    for _ in range(2):
        mark = -1 - next(_MARKS)
        content = row(mark) if callable(row) else row.format(mark)
        save(folder / ".mark", content).rename(folder / f"mark{mark}.{ending}")
        live.until(lambda mark=mark: mark in live.rows["id"])
    return live.rows.filter(pl.col("id") >= 0)


def ids(frame):
    return frame["id"].to_list()


def in_lane(folder, lane, stem):
    paths = (folder / f"{stem}{number}.csv" for number in count())
    return next(path for path in paths if seen.name_of(str(path)) % 2 == lane)
