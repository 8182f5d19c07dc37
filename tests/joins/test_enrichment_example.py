"""The enrichment example, run as a user runs it."""

import runpy
from pathlib import Path

import polars as pl

from tests.support.scenario import assert_same_rows, sql

EXAMPLE = Path(__file__).parents[2] / "examples" / "enrichment.py"


def test_the_example_equals_duckdb_each_time_it_is_run(shell):
    data = runpy.run_path(str(EXAMPLE))["make_data"]()
    expected = sql(
        """
        with customers as (select customer, arg_max(country, index) country from moves group by 1),
        revenue as (
            select country, category, count(*) orders, sum(price * rate // 100) cents
            from orders o join products using (product)
            asof join rates r on o.currency = r.currency and o.ts >= r.ts
            join payments p on p."order" = o."order" and p.ts - o.ts between 0 and 300000
            left join customers using (customer)
            group by all
        )
        select *, row_number() over (partition by country order by cents desc) place
        from revenue qualify place <= 2
        """,
        **{name: pl.DataFrame(columns).with_row_index() for name, columns in data.items()},
    )
    for _ in range(2):
        assert_same_rows(pl.read_csv(shell.python(EXAMPLE).stdout.encode()), expected)
