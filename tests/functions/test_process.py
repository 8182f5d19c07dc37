"""KeyedProcessFunction against DuckDB, through restores, on every backend."""

from dataclasses import dataclass, field

import duckdb
import polars as pl
import pytest

import tailrace as tr
from tests.functions.events import EVENTS, random_events
from tests.support.scenario import BACKENDS, Scenario, assert_same_rows

every_backend = pytest.mark.parametrize("backend", BACKENDS)
seeds = pytest.mark.parametrize("seed", range(3))


def check(function, schema, query, seed, backend, events=None, **how):
    events = random_events(seed) if events is None else events
    with Scenario(seed, backend) as scenario:
        source = scenario.harness.source(EVENTS, event_time="ts")
        out = scenario.harness.output(source.key_by("k").process(function, schema, **how))
        scenario.feed({source: events}, time_ms=pl.col("ts"))
        expected = duckdb.sql(query).pl()
        assert expected.height
        assert_same_rows(out.rows(), expected)


class RunningSum(tr.KeyedProcessFunction):
    def open(self, ctx):
        self.total = ctx.value_state("total", default=0)

    def process(self, row, ctx):
        self.total.update(self.total.value() + row.v)
        yield {"id": row["id"], "k": ctx.key, "total": self.total.value()}


TOTALS = {"id": pl.Int64, "k": pl.String, "total": pl.Int64}


@every_backend
@seeds
def test_value_state_sees_each_keys_rows_in_arrival_order(seed, backend):
    query = "SELECT id, k, sum(v) OVER (PARTITION BY k ORDER BY id) AS total FROM events"
    check(RunningSum(), TOTALS, query, seed, backend)


@every_backend
@seeds
def test_ordered_delivers_rows_by_event_time(seed, backend):
    query = "SELECT id, k, sum(v) OVER (PARTITION BY k ORDER BY ts, id) AS total FROM events"
    check(RunningSum(), TOTALS, query, seed, backend, ordered=True)


@every_backend
def test_changes_in_place_are_kept(backend):
    @dataclass
    class Seen:
        values: list = field(default_factory=list)

    class InPlace(tr.KeyedProcessFunction):
        def open(self, ctx):
            self.seen = ctx.value_state("seen", default=Seen())
            self.by_value = ctx.map_state("by value")
            self.history = ctx.list_state("history")

        def process(self, row, ctx):
            self.seen.value().values.append(row.v)
            self.by_value.setdefault(row.v, []).append(row.id)
            if not self.history:
                self.history.add({"n": 0})
            first = next(iter(self.history))
            first["n"] += 1
            self.history.add(row)
            total = sum(self.seen.value().values)
            yield row.id, total, len(self.by_value[row.v]), first["n"]

    query = """SELECT id, sum(v) OVER w AS total, count(*) OVER (PARTITION BY k, v ORDER BY id) AS
        same, count(*) OVER w AS n FROM events WINDOW w AS (PARTITION BY k ORDER BY id)"""
    check(InPlace(), dict.fromkeys(["id", "total", "same", "n"], pl.Int64), query, 1, backend)


@every_backend
def test_long_lists_and_large_maps(backend):
    class Hoard(tr.KeyedProcessFunction):
        def open(self, ctx):
            self.ids = ctx.list_state("ids")
            self.odd = ctx.map_state("seen an odd number of times")

        def process(self, row, ctx):
            self.ids.add(row.id)
            name = ("v", row.v)
            self.odd.remove(name) if name in self.odd else self.odd.put(name, row.v)
            ctx.set_timer(10**9)

        def on_timer(self, at, ctx):
            assert len(self.ids) == len(self.ids.get())
            assert len(self.odd) == len(dict(self.odd))
            yield {"k": ctx.key, "ids": self.ids.get(), "odd": sorted(self.odd.values())}

    schema = {"k": pl.String, "ids": pl.List(pl.Int64), "odd": pl.List(pl.Int64)}
    query = """SELECT k, list(id ORDER BY id) AS ids,
        coalesce(list(v ORDER BY v) FILTER (n % 2 = 1 AND place = 1), []) AS odd
        FROM (SELECT *, count(*) OVER w AS n, row_number() OVER w AS place FROM events
              WINDOW w AS (PARTITION BY k, v)) GROUP BY k"""
    check(Hoard(), schema, query, 2, backend, events=random_events(2, rows=12_000, values=5000))


class Silence(tr.KeyedProcessFunction):
    """Reports each time a key has been quiet for 100 ms."""

    def open(self, ctx):
        self.deadline = ctx.value_state("deadline")

    def process(self, row, ctx):
        if self.deadline.value() is not None:
            ctx.cancel_timer(self.deadline.value())
        self.deadline.update(ctx.timestamp + 100)
        ctx.set_timer(ctx.timestamp + 100)

    def on_timer(self, at, ctx):
        self.deadline.clear()
        yield {"k": ctx.key, "at": ctx.timestamp}


@every_backend
@seeds
def test_timers_fall_between_ordered_rows(seed, backend):
    query = """SELECT k, ts + 100 AS "at" FROM events
        QUALIFY coalesce(lead(ts) OVER (PARTITION BY k ORDER BY ts) > ts + 100, true)"""
    check(Silence(), {"k": pl.String, "at": pl.Int64}, query, seed, backend, ordered=True)


@every_backend
def test_timers_set_by_timers_fire_in_time_order(backend):
    class Chain(tr.KeyedProcessFunction):
        def open(self, ctx):
            self.fired = ctx.value_state("fired", default=0)

        def process(self, row, ctx):
            ctx.set_timer(row.ts * 4 + 1000)

        def on_timer(self, at, ctx):
            if at % 4 < 2:
                ctx.set_timer(at + 1)
            self.fired.update(self.fired.value() + 1)
            yield {"k": ctx.key, "at": at, "n": self.fired.value()}

    query = """SELECT k, "at", row_number() OVER (PARTITION BY k ORDER BY "at") AS n
        FROM (SELECT DISTINCT k, ts * 4 + 1000 + step AS "at" FROM events, range(3) t(step))"""
    check(Chain(), {"k": pl.String, "at": pl.Int64, "n": pl.Int64}, query, 4, backend)


def started(harness, function, schema, **how):
    source = harness.source({"k": pl.String, "ts": pl.Int64}, event_time="ts")
    result = source.key_by("k").process(function, schema, **how)
    return harness.output(result), result


def test_a_timer_fires_when_the_watermark_reaches_it():
    with tr.testing.Harness() as harness:
        out, _ = started(harness, Silence(), {"k": pl.String, "at": pl.Int64})
        harness.push({"k": "a", "ts": 5})
        harness.advance_watermark(104)
        assert out.rows().is_empty()
        harness.restart(parallelism=3)
        harness.advance_watermark(105)
        assert out.rows().rows() == [("a", 105)]


def test_ordered_sets_late_rows_aside():
    with tr.testing.Harness() as harness:
        out, result = started(harness, Silence(), {"k": pl.String, "at": pl.Int64}, ordered=True)
        late = harness.output(result.late_rows())
        harness.advance_watermark(10)
        harness.push([{"k": "late", "ts": 10}, {"k": "in time", "ts": 11}])
        harness.finish()
        assert (late.rows().rows(), out.rows().rows()) == ([("late", 10)], [("in time", 111)])


def test_processing_timers_follow_the_clock_and_fire_at_the_end():
    class Tick(tr.KeyedProcessFunction):
        def process(self, row, ctx):
            ctx.set_processing_timer(ctx.processing_time + 1000)

        def on_timer(self, at, ctx):
            assert ctx.is_processing_timer
            ctx.set_processing_timer(at + 1000)
            yield {"at": at}

    with tr.testing.Harness() as harness:
        out, _ = started(harness, Tick(), {"at": pl.Int64})
        start = harness.now_ms
        harness.push({"k": "a", "ts": 0})
        harness.advance_time(999)
        assert out.rows().is_empty()
        harness.restart(parallelism=2)
        harness.advance_time(1001)
        assert (out.rows()["at"] - start).to_list() == [1000, 2000]
        harness.finish()
        assert (out.rows()["at"] - start).to_list() == [1000, 2000, 3000]


def test_a_timer_that_never_stops_is_an_error_at_the_end_of_input():
    class Forever(tr.KeyedProcessFunction):
        def process(self, row, ctx):
            ctx.set_timer(1)

        def on_timer(self, at, ctx):
            ctx.set_timer(at + 1000)

    with tr.testing.Harness() as harness:
        started(harness, Forever(), {"at": pl.Int64})
        harness.push({"k": "a", "ts": 0})
        with pytest.raises(tr.TailraceError, match="input_ended"):
            harness.finish()


@every_backend
def test_ttl_runs_from_each_entrys_last_write(backend):
    class Remember(tr.KeyedProcessFunction):
        def open(self, ctx):
            self.value = ctx.value_state("value", ttl="10s")
            self.items = ctx.list_state("items", ttl="10s")
            self.entries = ctx.map_state("entries", ttl="10s")

        def process(self, row, ctx):
            if row.ts < 0:
                yield self.value.value(), len(self.items), len(self.entries)
                return
            self.items.add(row.ts)
            self.entries[row.ts] = True
            if row.ts == 0:
                self.value.update([7])

    def look(harness):
        harness.push({"k": "a", "ts": -1})
        return out.rows().row(-1)

    with tr.testing.Harness(config=BACKENDS[backend]) as harness:
        schema = {"value": pl.List(pl.Int64), "items": pl.Int64, "entries": pl.Int64}
        out, _ = started(harness, Remember(), schema)
        harness.push([{"k": "a", "ts": ts} for ts in range(1000)])
        harness.advance_time("6s")
        harness.push([{"k": "a", "ts": ts} for ts in range(900, 1200)])
        assert look(harness) == ([7], 1300, 1200)
        harness.restart(parallelism=2)
        harness.advance_time("5s")
        assert look(harness) == (None, 300, 300)
        harness.advance_time("6s")
        assert look(harness) == (None, 0, 0)


@every_backend
def test_rows_wait_for_the_broadcast_and_then_see_its_changes(backend):
    class Limits(tr.KeyedProcessFunction):
        def process(self, row, ctx):
            yield {"k": ctx.key, "limits": sorted(rule.limit for rule in ctx.broadcast)}

    with tr.testing.Harness(2, BACKENDS[backend]) as harness:
        rows = harness.source({"k": pl.String})
        rules = harness.source({"limit": pl.Int64}, updating=True)
        schema = {"k": pl.String, "limits": pl.List(pl.Int64)}
        out = harness.output(rows.key_by("k").process(Limits(), schema, broadcast=rules))
        harness.push(rows, {"k": "early"})
        harness.push(rules, [{"limit": 1}, {"limit": 2}])
        harness.restart(parallelism=3)
        assert out.rows().is_empty()
        harness.catch_up(rules)
        harness.push(rules, [{"limit": 1, "_op": "-D"}, {"limit": 5}])
        harness.restart(parallelism=1)
        harness.push(rows, {"k": "later"})
        assert out.rows().rows() == [("early", [1, 2]), ("later", [2, 5])]


def test_input_with_no_event_time_has_not_ended_when_it_goes_on_after_a_drain():
    class Ended(tr.KeyedProcessFunction):
        def process(self, row, ctx):
            yield ctx.input_ended

    with tr.testing.Harness() as harness:
        events = harness.source({"k": pl.Int64})
        out = harness.output(events.key_by("k").process(Ended(), {"ended": pl.Boolean}))
        # As `stop --drain` does: only this attempt's source ends.
        harness.operators(events)[0].drain()
        harness.restart()
        harness.push({"k": 1})
        assert out.rows().rows() == [(False,)]
