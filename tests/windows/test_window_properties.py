"""Every kind of window against DuckDB, whatever the batches, backends and restores."""

import random

import polars as pl
import pytest

import tailrace as tr
from tests.support.scenario import BACKENDS, Scenario, assert_same_rows, sql
from tests.windows import oracle

WINDOWS = [
    tr.Tumbling(37),
    tr.Sliding(40, 10),
    tr.Sliding(45, 7),
    tr.Sliding(15, 10),
    tr.Sliding(10, 25),
    tr.Sliding(130, 2),
    tr.Session(3),
    tr.Session(14),
]
CASES = [
    pytest.param(
        seed,
        WINDOWS[seed % len(WINDOWS)],
        list(BACKENDS)[(seed + seed // len(WINDOWS)) % len(BACKENDS)],
        oracle.KEYS[seed % len(oracle.KEYS)],
        id=f"seed{seed}",
    )
    for seed in range(2 * len(WINDOWS))
]
each_case = pytest.mark.parametrize(("seed", "window", "backend", "key"), CASES)
BOUNDS = ["window_start", "window_end"]


def check(seed, window, backend, key, rows, steps):
    with Scenario(seed, backend) as scenario:
        events = scenario.harness.source(oracle.SCHEMA, event_time="ts")
        outputs = [
            scenario.harness.output(events.key_by(*key).window(window).agg(**oracle.calls(each)))
            for each in steps
        ]
        scenario.feed({events: rows}, pl.col("ts"))
        for output, aggregates in zip(outputs, steps, strict=True):
            expected = oracle.windowed(rows, window, key, aggregates)
            oracle.assert_same_groups(output.rows(), expected, [*key, *BOUNDS])


@each_case
def test_aggregates(seed, window, backend, key):
    rows = oracle.random_rows(seed, 150)
    # Without count_distinct the combiner merges far more, so each gets a step of its own.
    steps = [oracle.AGGREGATES, oracle.DISTINCT]
    check(seed, window, backend, key, rows, steps)


class Ids(tr.AggregateFunction):
    """Its merge changes both arguments, as a user's may."""

    result_type = pl.List(pl.Int64)

    def create_accumulator(self):
        return []

    def add(self, value, accumulator):
        accumulator.append(value)
        return accumulator

    def merge(self, a, b):
        while b:
            a.append(b.pop())
        return a

    def get_result(self, accumulator):
        return sorted(accumulator)


@each_case
def test_first_last_and_a_function_of_ones_own(seed, window, backend, key):
    # Rows of equal time have no order across subtasks, so no two have one.
    rows = oracle.random_rows(seed, 200).unique("ts", maintain_order=True)
    own = {"ids": (Ids().of("id", where="b"), "coalesce(list(id order by id) filter (b), [])")}
    steps = [oracle.in_order("ts"), own]
    check(seed, window, backend, key, rows, steps)


def summary(rows):
    assert rows["ts"].is_sorted()
    if rows.height % 3 == 0:
        return None
    result = {"n": rows.height, "ids": rows["id"].sum()}
    return result if rows.height % 3 == 1 else pl.DataFrame(result)


@each_case
def test_top_n_and_apply(seed, window, backend, key):
    rows = oracle.random_rows(seed, 250).select("id", "ts", "k", "j", "i")
    ties = seed % 2 == 0
    by = ["i"] if ties else ["i", "id"]
    with Scenario(seed, backend) as scenario:
        events = scenario.harness.source(rows.schema, event_time="ts")
        windows = events.key_by(*key).window(window)
        top = scenario.harness.output(windows.top_n(3, by=by, ties=ties, rank="place"))
        applied = scenario.harness.output(windows.apply(summary, {"n": pl.Int64, "ids": pl.Int64}))
        scenario.feed({events: rows}, pl.col("ts"))

        labels, assigned = ", ".join([*key, *BOUNDS]), oracle.assigned(window, key)
        order = ", ".join(f"{column} desc nulls last" for column in by)
        ranked = f"""
            select window_start, window_end, id, ts, k, j, i,
                   rank() over (partition by {labels} order by {order}) as place
            from ({assigned}) qualify place <= 3"""
        assert_same_rows(top.rows(), sql(ranked, rows=rows))
        summed = f"""
            select {labels}, count(*) as n, sum(id) as ids from ({assigned})
            group by all having n % 3 > 0"""
        assert_same_rows(applied.rows(), sql(summed, rows=rows))


@each_case
def test_a_row_is_in_all_its_windows_or_late(seed, window, backend, key):
    rng = random.Random(seed)
    rows = oracle.random_rows(seed, 250)
    rows = rows.with_columns(ts=pl.col("id") * 2 - 250 + pl.Series(rng.choices(range(60), k=250)))
    aggregates = {"n": oracle.AGGREGATES["n"], "d": oracle.DISTINCT["distinct_i"]}
    with Scenario(seed, backend) as scenario:
        harness = scenario.harness
        events = harness.source(oracle.SCHEMA, event_time="ts")
        result = events.key_by(*key).window(window).agg(**oracle.calls(aggregates))
        output, late = harness.output(result), harness.output(result.late_rows())
        watermark = -1000
        for number, piece in enumerate(rows.iter_slices(10)):
            harness.push(piece)
            harness.flush()
            watermark = max(watermark, piece["ts"].max() - rng.randint(0, 30))
            harness.advance_watermark(watermark)
            fired = output.rows()
            on_time = rows.head(10 * number + 10).filter(
                ~pl.col("id").is_in(late.rows()["id"].implode())
            )
            if number % 8 == 7:
                due = oracle.windowed(on_time, window, key, aggregates).filter(
                    pl.col("window_end") - 1 <= watermark
                )
                oracle.assert_same_groups(fired, due, [*key, *BOUNDS])
                scenario.restart()
        harness.finish()

        assert 0 < late.rows().height < rows.height
        assert_same_rows(late.rows(), rows.join(on_time, on="id", how="anti"))
        expected = oracle.windowed(on_time, window, key, aggregates)
        oracle.assert_same_groups(output.rows(), expected, [*key, *BOUNDS])
