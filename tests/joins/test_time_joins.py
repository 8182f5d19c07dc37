"""Interval, window and as-of joins: their results, their late rows and their state's size."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

import tailrace as tr
from tailrace_operators.joins import chunks, ranged, time_join
from tests.joins.data import RUNS, SCHEMA, random_rows
from tests.support.scenario import Scenario, assert_same_rows, sql

EVENT = {"k": pl.Int64, "ts": pl.Int64}
TIME = pl.col("ts")
BOTH = "coalesce(a.k, b.k) k, a.s, a.v, a.ts, b.s s_right, b.v v_right, b.ts ts_right"


@pytest.fixture(params=["eager", "tiny sizes"])
def sizes(request, monkeypatch):
    """Tiny sizes bring put-off passes, many chunks and the external sort within reach."""
    monkeypatch.setattr(time_join, "_REST_MS", 0)
    if request.param == "tiny sizes":
        monkeypatch.setattr(chunks, "CHUNK_ROWS", 16)
        monkeypatch.setattr(chunks, "BLOCK_ROWS", 40)
        monkeypatch.setattr(ranged, "_MOST_ROWS_READ_UNSORTED", 40)
        monkeypatch.setattr(time_join, "_FIXED_COST_ROWS", 0)
        monkeypatch.setattr(time_join, "_HELD_ROWS_PER_MS_OF_WAIT", 1)


def timed_sources(harness, schema=SCHEMA):
    return harness.source(schema, event_time="ts"), harness.source(schema, event_time="ts")


def assert_joined(output, expected):
    actual = output.rows()
    assert expected.height > 20
    assert_same_rows(actual, expected.select(actual.columns))


@pytest.mark.parametrize(("seed", "backend"), RUNS)
def test_interval_joins_equal_duckdb(seed, backend, sizes):
    lower, upper = [(0, 30), (-25, -5), (-10, 10), (7, 60)][seed]
    settings = {"keys": 30, "disorder": 400 if seed == 2 else 40}
    a, b = random_rows(seed, 250, **settings), random_rows(seed + 50, 200, **settings)
    with Scenario(seed, backend) as run:
        left, right = timed_sources(run.harness)
        outputs = {
            how: run.harness.output(left.interval_join(right, "k", (lower, upper), how))
            for how in ("inner", "left", "right", "full")
        }
        run.feed({left: a, right: b}, time_ms=None if seed == 2 else TIME)
        for how, output in outputs.items():
            on = f"a.k = b.k and b.ts - a.ts between {lower} and {upper}"
            expected = sql(f"select {BOTH} from a {how} join b on {on}", a=a, b=b)
            assert_joined(output, expected)


@pytest.mark.parametrize(("seed", "backend"), RUNS)
def test_a_window_behind_a_full_interval_join_sees_no_late_rows(seed, backend, sizes):
    a, b = random_rows(seed, 200, disorder=5), random_rows(seed + 50, 200, disorder=5)
    with Scenario(seed, backend) as run:
        left, right = timed_sources(run.harness)
        joined = left.interval_join(right, ["k", "s"], ("-20ms", "35ms"), "full")
        out = run.harness.output(joined.key_by("s").window(tr.Tumbling(10)).agg(n=tr.count()))
        run.feed({left: a, right: b}, time_ms=TIME)
        expected = sql(
            """
            select coalesce(a.s, b.s) s, floor(greatest(a.ts, b.ts) / 10) * 10 window_start,
                window_start + 10 window_end, count(*) n
            from a full join b on a.k = b.k and a.s = b.s and b.ts - a.ts between -20 and 35
            group by all
            """,
            a=a,
            b=b,
        )
        assert_joined(out, expected)


@pytest.mark.parametrize(("seed", "backend"), RUNS)
def test_window_joins_equal_duckdb(seed, backend, sizes):
    size, slide = [(30, 30), (40, 10), (25, 10), (50, 50)][seed]
    window = tr.Tumbling(size) if size == slide else tr.Sliding(size, slide)
    a, b = random_rows(seed, 200, keys=30), random_rows(seed + 50, 200, keys=30)
    with Scenario(seed, backend) as run:
        left, right = timed_sources(run.harness)
        joined = left.window_join(right, "k", window)
        out = run.harness.output(joined)
        counts = run.harness.output(joined.window(tr.Tumbling(5)).agg(n=tr.count()))
        run.feed({left: a, right: b}, time_ms=TIME)
        expected = sql(
            f"""
            select {BOTH}, w window_start, w + {size} window_end
            from a join b on a.k = b.k join range({-100 * slide}, 1000, {slide}) windows(w)
                on least(a.ts, b.ts) >= w and greatest(a.ts, b.ts) < w + {size}
            """,
            a=a,
            b=b,
        )
        assert_joined(out, expected)
        per_end = expected.group_by("window_end").agg(n=pl.len())
        assert_same_rows(counts.rows().drop("window_start"), per_end)


def test_a_window_join_follows_local_days_across_daylight_saving():
    schema = {"k": pl.Int64, "ts": pl.Datetime("us", "UTC")}
    start, end = datetime(2024, 3, 30, 23, tzinfo=UTC), datetime(2024, 3, 31, 22, tzinfo=UTC)
    inside = datetime(2024, 3, 31, 21, 59, tzinfo=UTC)
    with tr.testing.Harness() as h:
        left, right = timed_sources(h, schema)
        out = h.output(left.window_join(right, "k", tr.Tumbling("1d", time_zone="Europe/Berlin")))
        h.push(left, {"k": 1, "ts": start})
        h.push(right, [{"k": 1, "ts": inside}, {"k": 1, "ts": end}])
        h.finish()
        assert out.rows().rows() == [(1, start, inside, start, end)]


@pytest.mark.parametrize(("seed", "backend"), RUNS)
def test_asof_joins_equal_duckdb(seed, backend, sizes):
    settings = {"keys": 25, "span": [400, 400, 3, 400][seed], "disorder": [40, 400, 1, 5][seed]}
    a, b = random_rows(seed, 300, **settings), random_rows(seed + 50, 250, **settings)
    with Scenario(seed, backend) as run:
        left, right = timed_sources(run.harness)
        outputs = {
            how: run.harness.output(left.join_asof(right, "k", how)) for how in ("inner", "left")
        }
        run.feed({left: a, right: b}, time_ms=TIME if seed % 3 == 0 else None)
        last_to_arrive = b.unique(["k", "ts"], keep="last")
        for how, output in outputs.items():
            query = f"select {BOTH} from a asof {how} join b on a.k = b.k and a.ts >= b.ts"
            assert_joined(output, sql(query, a=a, b=last_to_arrive))


def test_an_asof_join_waits_for_both_watermarks_and_takes_in_a_late_version():
    with tr.testing.Harness() as h:
        left, right = timed_sources(h, EVENT)
        joined = left.join_asof(right, "k")
        out, late = h.output(joined), h.output(joined.late_rows())
        h.push(left, {"k": 1, "ts": 10})
        h.advance_watermark(50, left)
        assert out.rows().is_empty()
        h.push(right, [{"k": 1, "ts": 5}, {"k": 1, "ts": 11}])
        h.advance_watermark(50, right)
        assert out.rows().rows() == [(1, 10, 5)]
        h.push(right, [{"k": 1, "ts": 20}, {"k": 1, "ts": 7}])
        h.push(left, [{"k": 1, "ts": 50}, {"k": 1, "ts": 51}])
        h.finish()
        assert out.rows().rows() == [(1, 10, 5), (1, 51, 20)]
        assert late.rows().rows() == [(1, None, 20), (1, None, 7), (1, 50, None)]


def test_an_unmatched_row_leaves_when_its_interval_ends_and_late_rows_are_set_aside():
    with tr.testing.Harness() as h:
        left, right = timed_sources(h, EVENT)
        joined = left.interval_join(right, "k", ("0s", "10ms"), "left")
        out, late = h.output(joined), h.output(joined.late_rows())
        h.push(left, [{"k": 1, "ts": 100}, {"k": 2, "ts": 100}])
        h.advance_watermark(109)
        assert out.rows().is_empty()
        h.push(right, {"k": 1, "ts": 110})
        h.advance_watermark(110)
        h.restart(parallelism=2)
        h.push(right, {"k": 2, "ts": 110})
        h.finish()
        assert out.rows().rows() == [(1, 100, 110), (2, 100, None)]
        assert late.rows().rows() == [(2, None, 110)]


def test_a_row_behind_the_watermark_joins_while_its_window_is_open():
    with tr.testing.Harness() as h:
        left, right = timed_sources(h, EVENT)
        joined = left.window_join(right, "k", tr.Tumbling(100), how="full")
        out, late = h.output(joined), h.output(joined.late_rows())
        h.push(left, [{"k": 1, "ts": 110}, {"k": 2, "ts": 110}])
        h.advance_watermark(198)
        h.push(right, [{"k": 1, "ts": 100}, {"k": 1, "ts": 99}])
        h.advance_watermark(199)
        assert out.rows().rows() == [(1, 110, 100, 100, 200), (2, 110, None, 100, 200)]
        assert late.rows().rows() == [(1, None, 99)]


@pytest.mark.parametrize(
    "join",
    [
        lambda left, right: left.interval_join(right, "k", ("-1s", "2s"), "full"),
        lambda left, right: left.interval_join(right, "k", ("-1s", "2s")),
        lambda left, right: left.window_join(right, "k", tr.Sliding("2s", "1s")),
        lambda left, right: left.join_asof(right, "k"),
    ],
    ids=["outer interval", "inner interval", "window", "asof"],
)
def test_state_stays_flat(join):
    rng = np.random.default_rng(0)
    with tr.testing.Harness(config={"state.backend": "filesystem"}) as h:
        sources = timed_sources(h, EVENT)
        out = h.output(join(*sources))
        sizes = []
        for start in range(0, 60_000, 1000):
            for source in sources:
                times = np.arange(start, start + 1000)
                h.push(source, pl.DataFrame({"k": rng.integers(0, 1000, 1000), "ts": times}))
            h.advance_watermark(start)
            h.flush()
            sizes.append(h.state_bytes())
        assert out.rows().height > 50_000
        assert max(sizes[40:]) <= 1.5 * max(sizes[:20])
