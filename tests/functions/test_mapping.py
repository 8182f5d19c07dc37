"""map, flat_map, map_batches and map_async."""

import asyncio
import pickle
from datetime import datetime
from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pytest

import tailrace as tr
from tailrace_core.errors import UserCodeError
from tailrace_operators.functions.rows import to_rows
from tailrace_operators.functions.stable_hash import stable_hash
from tailrace_operators.progress import Progress
from tests.functions.events import EVENTS, random_events
from tests.support.scenario import Scenario, assert_same_rows

PER_SECOND = "SELECT k, ts // 1000 * 1000 AS window_start, sum(v) AS v FROM ({}) GROUP BY ALL"


def run(step, rows, schema=None):
    with tr.testing.Harness() as harness:
        out = harness.output(step(harness.source(schema or {"a": pl.Int64})))
        harness.push(rows)
        return out.rows()


async def doubled_slowly(row):
    await asyncio.sleep(row.v / 20_000)
    return {**row, "v": row.v * 2}


STEPS = {
    "map": (lambda s: s.map(lambda r: {**r, "v": r.v + 1}), "SELECT k, ts, v + 1 AS v FROM events"),
    "flat_map": (
        lambda s: s.flat_map(lambda r: [(r.k, 1)] * (r.v % 3), {"k": pl.String, "v": pl.Int64}),
        "SELECT k, ts, 1 AS v FROM events, range(2) t(i) WHERE i < v % 3",
    ),
    "map_batches that drops and reorders": (
        lambda s: s.map_batches(lambda frame: frame.filter(pl.col("v") > 9).sort("v")),
        "FROM events WHERE v > 9",
    ),
    "map_async": (
        lambda s: s.map_async(doubled_slowly, concurrency=50),
        "SELECT k, ts, v * 2 AS v FROM events",
    ),
    "expressions": (
        lambda s: (
            s.filter(pl.col("v") > 3)
            .select(pair=pl.struct("k", each=pl.concat_list("v", pl.lit(1))))
            .unnest("pair")
            .explode("each")
            .rename({"each": "v"})
        ),
        "SELECT k, ts, unnest([v, 1]) AS v FROM events WHERE v > 3",
    ),
    "union of branches": (
        lambda s: s.union(s.filter(v=1), s.select("ts", "v", "k", "id")),
        "FROM events UNION ALL FROM events UNION ALL FROM events WHERE v = 1",
    ),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("seed", range(2))
def test_rows_keep_their_event_time_through_restores(name, seed):
    step, query = STEPS[name]
    events = random_events(seed).with_columns(pl.col("ts") + 200)
    with Scenario(seed, "rocksdb") as scenario:
        source = scenario.harness.source(EVENTS, event_time="ts")
        windows = step(source).key_by("k").window(tr.Tumbling("1s")).agg(v=tr.sum("v"))
        out = scenario.harness.output(windows.drop("window_end"))
        scenario.feed({source: events}, time_ms=pl.col("ts"))
        assert_same_rows(out.rows(), duckdb.sql(PER_SECOND.format(query)).pl())


def test_a_row_reads_like_a_dict_and_pickles():
    (row,) = to_rows(pl.DataFrame({"unit price": [2], "class": ["x"], "n": [None]}))
    assert (row["unit price"], row["class"], row.n, row.get("other", 5)) == (2, "x", None, 5)
    assert dict(row) == {"unit price": 2, "class": "x", "n": None}
    assert pickle.loads(pickle.dumps(row)) == row


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"b": 1}, "its schema has"),
        ({"a": 1, "extra": 2}, "its schema has"),
        ({"a": 1.5}, "not Int64"),
        ({"a": "1"}, "not Int64"),
        ({"a": 2**70}, "not Int64"),
    ],
)
def test_a_result_that_does_not_fit_is_never_bent_to(result, message):
    with pytest.raises(tr.DataError, match=message):
        run(lambda s: s.map(lambda row: result), {"a": 1})


POINT = pl.Struct({"x": pl.Int64})
NOON = datetime(2024, 1, 2, 12, 0, 0, 500)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (POINT, {"x": 1.5}),
        (POINT, {"y": 1}),
        (POINT, 7),
        (pl.List(POINT), [{"x": 1, "y": 2}]),
        (pl.List(pl.String), "abc"),
        (pl.List(pl.Int64), np.array([1.5])),
        (pl.Decimal(10, 2), Decimal("1.255")),
        (pl.Decimal(10, 2), 1e300),
        (pl.Date, NOON),
        (pl.Date, 5),
        (pl.Datetime("ms"), NOON),
        (pl.Datetime("us"), 1_704_067_200_000_000),
        (pl.Time, NOON),
        (pl.Null, 1),
    ],
)
def test_nor_is_a_nested_value_a_decimal_or_a_time(dtype, value):
    with pytest.raises(tr.DataError, match="Change the value or the schema"):
        run(lambda s: s.map(lambda row: {"b": value}, {"b": dtype}), {"a": 1})


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        (pl.Datetime("us"), [NOON, 1_704_067_200_000], [NOON, datetime(2024, 1, 1)]),
        (pl.Decimal(10, 2), [Decimal("1.250"), 3, None], [Decimal("1.25"), Decimal(3), None]),
        (pl.List(POINT), [None, [], [None, {"x": 1}], [{"x": None}]], None),
        (pl.Array(pl.List(pl.Float64), 2), [[[1, 2.5], None], None], None),
    ],
)
def test_what_fits_is_kept_whatever_shares_its_batch(dtype, given, expected):
    rows = run(lambda s: s.flat_map(lambda row: [{"b": v} for v in given], {"b": dtype}), {"a": 1})
    assert (rows["b"].dtype, rows["b"].to_list()) == (dtype, expected or given)


@pytest.mark.parametrize(("dtype", "value"), [(pl.String, "abc"), (pl.Int64, 0)])
def test_a_bare_value_is_one_row(dtype, value):
    assert run(lambda s: s.flat_map(lambda row: value, {"b": dtype}), {"a": 1}).item() == value


def test_map_batches_does_not_guess_the_unit_of_a_time():
    with pytest.raises(tr.DataError, match="Make the two agree"):
        run(lambda s: s.map_batches(lambda frame: frame, {"a": pl.Datetime}), {"a": 1})


def sums_per_second(fn, schema):
    with tr.testing.Harness() as harness:
        events = harness.source({"ts": pl.Int64, "v": pl.Int64}, event_time="ts")
        windows = events.map_batches(fn, schema).window(tr.Tumbling("1s"))
        out = harness.output(windows.agg(v=tr.sum("v")))
        harness.push([(0, -1), (1500, 1)])
        harness.finish()
        return dict(out.rows()["window_start", "v"].rows())


def test_map_batches_tells_rows_that_moved_from_values_that_changed():
    only_v = {"v": pl.Int64}
    assert sums_per_second(lambda f: f.select(-pl.col("v")), only_v) == {0: 1, 1000: -1}
    rounded = pl.col("ts") // 2000 * 2000
    assert sums_per_second(lambda f: f.with_columns(rounded), None) == {0: -1, 1000: 1}
    with pytest.raises(tr.DataError, match="Keep the time column"):
        sums_per_second(lambda f: f.select("v").reverse(), only_v)


@pytest.mark.parametrize("rows", [2, 3, 500])
@pytest.mark.parametrize("kept", [[], ["same"]])
def test_map_batches_sees_rows_move_though_no_column_that_it_keeps_shows_it(rows, kept):
    def windowed(fn):
        with tr.testing.Harness() as harness:
            schema = dict.fromkeys(["ts", "v", "same"], pl.Int64)
            events = harness.source(schema, event_time="ts")
            columns = dict.fromkeys([*kept, "w"], pl.Int64)
            mapped = events.map_batches(lambda f: fn(f.select(*kept, w=-pl.col("v"))), columns)
            out = harness.output(mapped.window(tr.Tumbling("1s")).agg(w=tr.sum("w")))
            harness.push([(1000 * v, v, 7) for v in range(rows)])
            harness.finish()
            return out.rows().sort("window_start")["w"].to_list()

    assert windowed(lambda f: f) == [-v for v in range(rows)]
    assert len(windowed(lambda f: f.with_columns(w=np.random.randint(0, 2, len(f))))) == rows
    for moving in (lambda f: f.sort("w"), lambda f: f.reverse()):
        with pytest.raises(tr.DataError, match="Keep the time column"):
            windowed(moving)


def test_a_union_takes_streams_of_which_only_some_have_kept_their_times():
    with tr.testing.Harness() as harness:
        events = harness.source({"ts": pl.Int64}, event_time="ts")
        thrice = events.map_batches(lambda frame: frame).union(events).union(events)
        out = harness.output(thrice.filter(pl.col("ts") % 10 > 0))
        for start in range(0, 100, 10):
            harness.push(pl.DataFrame({"ts": range(start, start + 10)}))
        assert out.rows().height == 270


@pytest.mark.parametrize("name", ["*", "^k$", "_op"])
def test_any_name_of_a_column_passes_through_functions(name):
    with tr.testing.Harness() as harness:
        events = harness.source({name: pl.String, "ts": pl.Int64}, event_time="ts")
        mapped = events.union(events).map(lambda row: row).map_batches(lambda frame: frame)
        out = harness.output(mapped.key_by(name).agg(n=tr.count()))
        harness.push([("a", 1)])
        assert out.rows().to_dicts() == [{name: "a", "n": 2}]


def test_calls_under_way_finish_before_their_stream_counts_as_idle():
    async def slow(row):
        await asyncio.sleep(0.2)
        return row

    with tr.testing.Harness() as harness:
        quiet, busy = (harness.source({"ts": pl.Int64}, event_time="ts") for _ in range(2))
        both = quiet.map_async(slow).union(busy)
        out = harness.output(both.window(tr.Tumbling("1s")).agg(n=tr.count()))
        harness.push(quiet, {"ts": 10})
        harness.operators(quiet)[0].reached = Progress(idle=True)
        harness.advance_watermark(5000, busy)
        assert out.rows().rows() == [(0, 1000, 1)]


def test_an_async_function_that_exits_fails_the_job():
    async def leave(row):
        raise SystemExit(3)

    with pytest.raises(UserCodeError) as failure:
        run(lambda s: s.map_async(leave), {"a": 1})
    assert "sys.exit(3)" in str(failure.value.__cause__)


def test_map_batches_never_truncates_to_fit():
    with pytest.raises(tr.DataError, match="Make the two agree"):
        run(lambda s: s.map_batches(lambda frame: frame / 2), {"a": 1})


def test_a_result_is_taken_as_it_was_when_yielded():
    def growing(row):
        result = {"a": []}
        for number in range(3):
            result["a"].append(number)
            yield result

    rows = run(lambda s: s.flat_map(growing, {"a": pl.List(pl.Int64)}), {"a": 1})
    assert rows["a"].to_list() == [[0], [0, 1], [0, 1, 2]]


def test_map_async_keeps_order_within_its_concurrency():
    running = []

    async def call(row):
        running.append(row.a)
        at_once = len(running)
        await asyncio.sleep(0.001 * (row.a % 3))
        running.remove(row.a)
        return row.a, at_once

    schema = {"a": pl.Int64, "at_once": pl.Int64}
    rows = run(lambda s: s.map_async(call, schema, concurrency=7), pl.DataFrame({"a": range(200)}))
    assert rows["a"].to_list() == list(range(200))
    assert rows["at_once"].max() == 7


def test_map_async_retries_calls_that_fail_or_time_out():
    calls = []

    async def third_time(row):
        calls.append(row.a)
        if len(calls) == 1:
            await asyncio.Event().wait()
        if len(calls) == 2:
            raise ConnectionError("refused")
        return len(calls)

    assert run(lambda s: s.map_async(third_time, timeout="50ms", retries=2), {"a": 1}).item() == 3
    with pytest.raises(UserCodeError) as caught:
        run(lambda s: s.map_async(third_time, timeout="50ms"), {"a": 1})
    assert "longer than 0.05 s" in str(caught.value.__cause__)


def test_the_hash_of_map_keys_is_frozen():
    assert stable_hash(1) == stable_hash(1.0) == stable_hash(True)
    assert [stable_hash(value) for value in ("a", 7, ("a", 7))] == [
        16629034431890738719,
        9324454920402081455,
        7348352278343754988,
    ]
