"""The clickstream example, run as a user runs it."""

from pathlib import Path

import polars as pl

import tailrace as tr
from tests.support.scenario import assert_same_rows, sql
from tests.windows import oracle

EXAMPLE = Path(__file__).parents[2] / "examples" / "sessions.py"
VISITS = f"""
    select "user", window_start, window_end, count(*) clicks, count(distinct page) pages,
           arg_min(page, ts) landed_on, arg_max(page, ts) left_from,
           count(*) filter (page = '/checkout') orders
    from ({oracle.assigned(tr.Session(1_800_000), ['"user"'])}) group by all"""
BUSIEST = """
    select page, (ts // 900000 - back) * 900000 window_start, window_start + 3600000 window_end,
           count(distinct "user") users
    from rows, range(4) r(back) group by all"""
RANKED = f"""
    select *, rank() over (partition by window_start order by users desc) place
    from ({BUSIEST}) qualify place <= 3"""


def test_the_example_equals_duckdb_each_time_it_is_run(shell):
    folder, in_ms = shell.cwd / "out" / "sessions", pl.col(pl.Datetime).dt.epoch("ms")
    for _ in range(2):
        shell.python(EXAMPLE)
        rows = pl.read_csv(folder / "clicks.csv", try_parse_dates=True).with_columns(in_ms)
        for name, query in [("visits", VISITS), ("busiest", RANKED)]:
            result = pl.read_parquet(folder / name / "*.parquet").with_columns(in_ms)
            assert_same_rows(result, sql(query, rows=rows))
