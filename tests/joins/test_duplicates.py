"""`drop_duplicates`: the first or last row of each key, for ever or for a TTL."""

import polars as pl
import pytest

import tailrace as tr
from tests.joins.data import RUNS, SCHEMA, random_rows
from tests.support.scenario import Scenario, assert_same_rows, sql


@pytest.mark.parametrize(("seed", "backend"), RUNS)
def test_first_and_last_by_arrival_equal_duckdb(seed, backend):
    rows = random_rows(seed, 300, keys=40)
    with Scenario(seed, backend) as run:
        source = run.harness.source(SCHEMA)
        first = run.harness.output(source.key_by("k", "s").drop_duplicates())
        last = run.harness.output(source.key_by("k", "s").drop_duplicates(keep="last"))
        run.feed({source: rows})
        for output, direction in ((first, "asc"), (last, "desc")):
            expected = sql(
                "select k, s, v, ts from t "
                f"qualify row_number() over (partition by k, s order by index {direction}) = 1",
                t=rows.with_row_index(),
            )
            assert_same_rows(output.rows(), expected)


def test_keeping_the_last_emits_only_what_changed():
    with tr.testing.Harness() as h:
        out = h.output(
            h.source({"k": pl.String, "v": pl.Int64}).key_by("k").drop_duplicates("last")
        )
        for v in (1, 1, 2):
            h.push({"k": "a", "v": v})
        assert out.changes().rows() == [("a", 1, "+I"), ("a", 1, "-U"), ("a", 2, "+U")]


def test_a_key_is_new_again_after_its_ttl():
    with tr.testing.Harness() as h:
        events = h.source({"k": pl.String, "v": pl.Int64})
        out = h.output(events.key_by("k").drop_duplicates(ttl="10s"))
        for v in range(4):
            h.push({"k": "a", "v": v})
            h.advance_time("6s")
            h.restart()
        assert out.rows()["v"].to_list() == [0, 2]
