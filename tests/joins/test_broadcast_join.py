"""The broadcast join: rows wait for the small side, and then see it as it stands."""

import numpy as np
import polars as pl
import pytest

import tailrace as tr
from tailrace_core.errors import DataError
from tailrace_operators.joins import broadcast_side
from tests.joins.data import RUNS, SCHEMA, UNTIMED, random_changes, random_rows
from tests.support.scenario import Scenario, assert_same_rows, sql

PAIR = {"k": pl.Int64, "v": pl.String}


@pytest.mark.parametrize(("seed", "backend"), RUNS)
def test_rows_wait_for_the_small_side_and_equal_duckdb(seed, backend):
    rows = random_rows(seed, 300, keys=3000)
    changes, table = random_changes(seed + 50, 3000, keys=3000, values=2)
    with Scenario(seed, backend) as run:
        h = run.harness
        main, small = h.source(SCHEMA, event_time="ts"), h.source(UNTIMED, updating=True)
        joined = {how: main.join_broadcast(small, ["k", "s"], how) for how in ("inner", "left")}
        outputs = {how: h.output(stream) for how, stream in joined.items()}
        counts = h.output(joined["left"].window(tr.Tumbling(10)).agg(n=tr.count()))
        run.feed({main: rows[:150], small: changes}, finish=False)
        h.advance_watermark(rows[150:]["ts"].min() - 1, main)
        assert outputs["left"].rows().is_empty()
        h.catch_up(small)
        assert counts.rows().height > 5
        run.feed({main: rows[150:]}, time_ms=pl.col("ts"))
        for how, output in outputs.items():
            query = f"select a.*, b.v v_right from a {how} join b using (k, s)"
            assert_same_rows(output.rows(), sql(query, a=rows, b=table))
        assert counts.rows()["n"].sum() == outputs["left"].rows().height


def test_each_row_sees_the_small_side_as_it_then_is():
    with tr.testing.Harness(2) as h:
        main, small = h.source(PAIR), h.source(PAIR, updating=True)
        out = h.output(main.join_broadcast(small, "k", "left"))
        h.catch_up(small)
        h.push(main, {"k": 1, "v": "0"})
        for n in range(1, 6):
            h.push(small, {"k": 1, "v": f"rate {n}", "_op": "+U" if n > 1 else "+I"})
            if n > 1:
                h.push(small, {"k": 1, "v": f"rate {n - 1}", "_op": "-U"})
            h.push(main, {"k": 1, "v": str(n)})
        assert out.rows()["v_right"].to_list() == [None, *(f"rate {n}" for n in range(1, 6))]


def test_a_row_never_sees_half_of_an_update_unless_the_other_half_never_comes():
    with tr.testing.Harness() as h:
        main, small = h.source(PAIR), h.source(PAIR, updating=True)
        out = h.output(main.join_broadcast(small, "k", "left"))
        h.push(small, {"k": 1, "v": "old"})
        h.catch_up(small)
        for value, change in (("old", "-U"), ("new", "+U"), ("new", "-U")):
            h.push(small, {"k": 1, "v": value, "_op": change})
            h.push(main, {"k": 1, "v": "order"})
        h.advance_time("5s")
        h.push(main, {"k": 1, "v": "order"})
        assert out.rows()["v_right"].to_list() == ["old", "new", "new", None]


def test_main_rows_keep_their_order_through_a_large_fan_out():
    schema = {"k": pl.Int64, "id": pl.Int64}
    with tr.testing.Harness(config={"state.backend": "memory"}) as h:
        main, small = h.source(schema), h.source(schema)
        out = h.output(main.join_broadcast(small, "k", "left"))
        h.push(small, pl.DataFrame({"k": 1, "id": np.arange(50_000)}))
        h.finish(small)
        h.push(main, pl.DataFrame({"k": [0, 1, None, 1, 1, 2], "id": range(6)}))
        lengths = [1, 50_000, 1, 50_000, 50_000, 1]
        assert out.rows()["id"].rle().struct.unnest().rows() == list(
            zip(lengths, range(6), strict=True)
        )


def test_a_small_side_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(broadcast_side, "MAX_BROADCAST_BYTES", 1000)
    with tr.testing.Harness() as h:
        main, small = h.source(PAIR), h.source(PAIR, updating=True)
        h.output(main.join_broadcast(small, "k"))
        for change in ("+I", "-D", "+I"):
            h.push(small, {"k": 1, "v": "x" * 600, "_op": change})
        with pytest.raises(DataError, match=r"has grown past.*use join\(\)"):
            h.push(small, {"k": 2, "v": "x" * 600})
