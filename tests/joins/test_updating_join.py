"""The join of two changing tables, under retractions, TTLs and hot keys."""

import numpy as np
import polars as pl
import pytest

import tailrace as tr
from tailrace_operators.operator import OUTPUT_ROWS
from tests.joins.data import RUNS, UNTIMED, random_changes, random_rows
from tests.support.scenario import Scenario, assert_same_rows, sql

PAIR = {"k": pl.Int64, "v": pl.String}


@pytest.mark.parametrize(("seed", "backend"), RUNS)
def test_every_kind_equals_duckdb_under_retractions(seed, backend):
    key = ["k", "s"] if seed % 2 else ["k"]
    left_changes, left_table = random_changes(seed, 200, keys=60, values=40)
    right_changes, right_table = random_changes(seed + 50, 150, keys=70)
    if seed == 2:
        right_changes = right_table = random_rows(seed, 150).drop("ts")
    with Scenario(seed, backend) as run:
        left = run.harness.source(UNTIMED, updating=True)
        right = run.harness.source(UNTIMED, updating=seed != 2)
        hows = ("inner", "left", "right", "full")
        outputs = {how: run.harness.output(left.join(right, on=key, how=how)) for how in hows}
        run.feed({left: left_changes, right: right_changes})
        for how, output in outputs.items():
            ours, theirs = ("", "") if seed % 2 else ("a.s,", "b.s,")
            keys = ",".join(key)
            columns = f"{keys}, {ours} a.v, {theirs} b.v"
            if how == "right":
                columns = f"{ours} a.v, {keys}, {theirs} b.v"
            query = f"select {columns} from a {how} join b using ({keys})"
            expected, actual = sql(query, a=left_table, b=right_table), output.rows()
            expected.columns = actual.columns
            assert_same_rows(actual, expected)


@pytest.mark.parametrize(("seed", "backend"), RUNS)
def test_join_aggregate_aggregate_top_n_equals_duckdb(seed, backend):
    order_changes, orders = random_changes(seed, 300, keys=40, values=100)
    user_changes, users = random_changes(seed + 50, 120, keys=40, values=12)
    with Scenario(seed, backend) as run:
        left, right = (run.harness.source(UNTIMED, updating=True) for _ in range(2))
        out = run.harness.output(
            left.join(right, on="k", how="left")
            .key_by("k", "v_right", "s_right")
            .agg(total=tr.sum("v"), n=tr.count())
            .key_by("v_right", "s_right")
            .agg(best=tr.max("total"), n=tr.sum("n"))
            .key_by("s_right")
            .top_n(2, ["best", "v_right"], rank="r")
        )
        run.feed({left: order_changes, right: user_changes})
        expected = sql(
            """
            with per_user as (
                select b.v v_right, b.s s_right, sum(a.v) total, count(*) n
                from a left join b using (k) group by k, b.v, b.s
            ), per_group as (
                select v_right, s_right, max(total) best, sum(n) n from per_user group by all
            )
            select *, row_number() over (partition by s_right order by best desc, v_right desc) r
            from per_group qualify r <= 2
            """,
            a=orders,
            b=users,
        )
        assert_same_rows(out.rows(), expected)


@pytest.mark.parametrize(("seed", "backend"), RUNS)
def test_append_only_sides_with_long_keys_and_equal_rows_equal_duckdb(seed, backend):
    a = random_rows(seed, 200).select(pl.col("k") % 3, "s", pl.col("v") % 4)
    b = random_rows(seed + 50, 60).select(pl.col("k") % 4, "s", pl.col("v") % 4)
    with Scenario(seed, backend) as run:
        left, right = (run.harness.source(UNTIMED) for _ in range(2))
        inner, full = (left.join(right, on="k", how=how) for how in ("inner", "full"))
        outputs = {"inner": run.harness.output(inner), "full": run.harness.output(full)}
        run.feed({left: a, right: b})
        for how, output in outputs.items():
            query = f"select k, a.s, a.v, b.s s_right, b.v v_right from a {how} join b using (k)"
            assert_same_rows(output.rows(), sql(query, a=a, b=b))
        assert set(outputs["inner"].changes()["_op"]) == {"+I"}


def test_an_unmatched_row_is_replaced_and_comes_back():
    with tr.testing.Harness() as h:
        left, right = h.source(PAIR), h.source(PAIR, updating=True)
        out = h.output(left.join(right, on="k", how="left"))
        h.push(left, {"k": 1, "v": "order"})
        h.push(right, {"k": 1, "v": "user", "_op": "+I"})
        h.push(right, {"k": 1, "v": "user", "_op": "-D"})
        assert out.changes().select("v_right", "_op").rows() == [
            *[(None, "+I"), (None, "-D"), ("user", "+I"), ("user", "-D"), (None, "+I")]
        ]


def test_each_row_expires_by_itself_and_its_results_stay():
    with tr.testing.Harness() as h:
        left, right = h.source(PAIR), h.source(PAIR, updating=True)
        out = h.output(left.join(right, on="k", how="left", ttl="10s"))
        h.push(right, {"k": 1, "v": "old"})
        h.advance_time("6s")
        h.push(left, {"k": 1, "v": "a"})
        h.restart(parallelism=2)
        h.advance_time("4s")
        h.push(left, {"k": 1, "v": "b"})
        h.push(right, [{"k": 1, "v": "old", "_op": "-U"}, {"k": 1, "v": "new", "_op": "+U"}])
        h.advance_time("7s")
        h.push(right, {"k": 1, "v": "newest"})
        assert sorted(out.rows().drop("k").rows()) == [
            *[("a", "new"), ("a", "old"), ("b", "new"), ("b", "newest")]
        ]


def test_state_stays_flat_with_a_ttl_though_a_key_stays_busy():
    with tr.testing.Harness(config={"state.backend": "filesystem"}) as h:
        left, right = h.source({"k": pl.Int64, "id": pl.Int64}), h.source(PAIR)
        h.output(left.join(right, on="k", how="left", ttl="3s"))
        sizes = []
        for second in range(60):
            h.push(left, pl.DataFrame({"k": 1, "id": np.arange(500) + 500 * second}))
            h.advance_time("1s")
            sizes.append(h.state_bytes())
        assert max(sizes[40:]) <= 1.5 * max(sizes[:20])


def test_a_hot_key_fans_out_in_bounded_pieces():
    schema = {"k": pl.Int64, "id": pl.Int64}
    with tr.testing.Harness(config={"state.backend": "memory"}) as h:
        left, right = h.source(schema), h.source(schema)
        out = h.output(left.join(right, on="k"))
        h.push(left, pl.DataFrame({"k": 1, "id": np.arange(100_000)}))
        h.push(right, pl.DataFrame({"k": 1, "id": np.arange(3)}))
        changes = out.changes()
        assert changes.height == changes.n_unique() == 300_000
        assert max(map(len, out.batches)) <= OUTPUT_ROWS
