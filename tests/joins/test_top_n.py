"""The running top N: its order, its ties, and how little it keeps and reads."""

from datetime import date
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import tailrace as tr
from tailrace_operators.multiset_pages import Entries
from tests.joins.data import RUNS, SCHEMA, UNTIMED, never_negative, random_changes, random_rows
from tests.support.scenario import Scenario, assert_same_rows, sql


@pytest.mark.parametrize("updating", [False, True])
@pytest.mark.parametrize(("seed", "backend"), RUNS)
def test_top_n_equals_duckdb(seed, backend, updating):
    settings = {"keys": 5, "values": [8, 2000][seed % 2]}
    if updating:
        fed, table = random_changes(seed, 1500, **settings)
    else:
        fed = table = random_rows(seed, 600, **settings).drop("ts")
    with Scenario(seed, backend) as run:
        h = run.harness
        source = h.source(UNTIMED, updating=updating)
        numbered = h.output(source.key_by("k").top_n(3, ["v", "s"], [True, False], rank="r"))
        tied = h.output(source.key_by("k", "s").top_n(2, "v", False, ties=True, rank="r"))
        overall = h.output(source.key_by().top_n(7, [pl.col("v") * 2, "s", "k"]))
        long = h.output(source.key_by("s").top_n(40, ["v", "k"], rank="r"))
        long_ties = h.output(source.key_by().top_n(20, "v", ties=True))
        run.feed({source: fed})

        def ranked(function, window, n):
            return sql(f"select *, {function}() over ({window}) r from t qualify r <= {n}", t=table)

        assert_same_rows(
            numbered.rows(), ranked("row_number", "partition by k order by v desc, s", 3)
        )
        assert_same_rows(tied.rows(), ranked("rank", "partition by k, s order by v", 2))
        expected = ranked("row_number", "order by v desc, s desc, k desc", 7).drop("r")
        assert_same_rows(overall.rows(), expected)
        assert_same_rows(
            long.rows(), ranked("row_number", "partition by s order by v desc, k desc", 40)
        )
        assert_same_rows(long_ties.rows(), ranked("rank", "order by v desc", 20).drop("r"))
        assert never_negative(numbered.changes())


@pytest.mark.parametrize(
    "ascending",
    [
        pl.Series([float("-inf"), -1.5, 0.0, 1e-300, float("inf"), float("nan")]),
        pl.Series([-2.5, -1.0, 3.0], dtype=pl.Float32),
        pl.Series([-(2**63), -1, 0, 2**63 - 1]),
        pl.Series([0, 2**63, 2**64 - 1], dtype=pl.UInt64),
        pl.Series([-(2**100), -(2**64), -1, 0, 2**63, 2**64, 2**100], dtype=pl.Int128),
        pl.Series([Decimal("-1e25"), Decimal("-0.01"), Decimal("0.5")], dtype=pl.Decimal(38, 2)),
        pl.Series(["", "\0", "\0\0", "a", "a\0", "ab", "b", "é"]),
        pl.Series(["a", "b", "c"], dtype=pl.Categorical),
        pl.Series(["low", "high"], dtype=pl.Enum(["low", "high"])),
        pl.Series([b"", b"\x00", b"\x00\xff", b"\xff"]),
        pl.Series([False, True]),
        pl.Series([date(1969, 1, 1), date(2024, 1, 1)]),
    ],
    ids=lambda values: str(values.dtype),
)
def test_every_type_ranks_in_its_own_order_with_nulls_last(ascending):
    rows = ascending.clone().extend_constant(None, 1).to_frame("v").with_row_index()
    places = list(range(len(ascending)))
    with tr.testing.Harness(config={"state.backend": "memory"}) as h:
        keyed = h.source(rows.schema).key_by()
        up, down = (h.output(keyed.top_n(20, "v", flag, rank="r")) for flag in (False, True))
        h.push(rows.sample(fraction=1, shuffle=True, seed=1))
        assert up.rows().sort("r")["index"].to_list() == [*places, len(places)]
        assert down.rows().sort("r")["index"].to_list() == [*places[::-1], len(places)]


def test_a_long_tie_that_is_beaten_leaves_no_state_behind():
    with tr.testing.Harness(config={"state.backend": "filesystem"}) as h:
        out = h.output(h.source({"id": pl.Int64, "v": pl.Int64}).key_by().top_n(1, "v", ties=True))
        h.push(pl.DataFrame({"id": range(2000), "v": 1}))
        tied_bytes = h.state_bytes()
        h.push({"id": -1, "v": 2})
        assert out.rows().rows() == [(-1, 2)]
        h.restart()
        assert h.state_bytes() < tied_bytes / 10


def test_the_choice_among_equals_does_not_depend_on_arrival():
    rows = random_rows(1, 300, values=2)
    tops = []
    for seed in range(2):
        with Scenario(seed, "memory") as run:
            source = run.harness.source(SCHEMA)
            out = run.harness.output(source.key_by("s").top_n(2, "v"))
            run.feed({source: rows.sample(fraction=1, shuffle=True, seed=seed)})
            tops.append(out.rows())
    assert tops[0].height == 8
    assert_same_rows(*tops)


def test_append_only_input_leaves_only_the_top_in_state():
    with tr.testing.Harness(config={"state.backend": "filesystem"}) as h:
        out = h.output(h.source({"v": pl.Int64}).key_by().top_n(2, "v"))
        sizes = []
        for start in range(0, 40_000, 1000):
            h.push(pl.DataFrame({"v": np.arange(start, start + 1000)}))
            sizes.append(h.state_bytes())
        assert sorted(out.rows()["v"]) == [39_998, 39_999]
        assert max(sizes) < 20_000


def test_deleting_a_large_group_from_the_top_reads_each_row_only_a_few_times(monkeypatch):
    unpack, read = Entries.unpack, []

    def counting(pages):
        entries = unpack(pages)
        read.append(len(entries.pages))
        return entries

    monkeypatch.setattr(Entries, "unpack", counting)
    rows = 15_000
    with tr.testing.Harness(config={"state.backend": "memory"}) as h:
        out = h.output(h.source({"v": pl.Int64}, updating=True).key_by().top_n(1, "v"))
        h.push(pl.DataFrame({"v": np.arange(rows)}))
        read.clear()
        for left in range(rows - 100, 0, -100):
            h.push(pl.DataFrame({"v": np.arange(left, left + 100), "_op": "-D"}))
        leaders = out.changes().filter(_op="+U")["v"]
        assert set(range(99, rows - 100, 100)) <= set(leaders)
        assert out.rows().rows() == [(99,)]
    # A scan for each batch would read each row 75 times.
    assert sum(read) < 30 * rows
