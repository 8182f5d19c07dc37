"""What all joins share: which keys match, which columns come out, and what is refused."""

from datetime import datetime
from decimal import Decimal

import polars as pl
import pytest

import tailrace as tr
from tailrace_core.errors import JobBuildError
from tests.support.scenario import assert_same_rows

NAN = float("nan")
DAY = datetime(2024, 1, 1)
JOINS = [
    lambda left, right, on: left.join(right, on),
    lambda left, right, on: left.interval_join(right, on, (0, 0)),
    lambda left, right, on: left.window_join(right, on, tr.Tumbling("1s")),
    lambda left, right, on: left.join_asof(right, on, "inner"),
    lambda left, right, on: left.join_broadcast(right, on),
]


def keyed(*values, dtype=None):
    return pl.DataFrame({"k": pl.Series(values, dtype=dtype)})


@pytest.mark.parametrize(
    ("left", "right", "pairs"),
    [
        (keyed(-1, 7, None, dtype=pl.Int32), keyed(7, None, -1, 2**32 + 7), [(0, 2), (1, 0)]),
        (keyed(2**64 - 1, 1, dtype=pl.UInt64), keyed(-1, 1), [(1, 1)]),
        (keyed(-0.0, NAN, 0.5, dtype=pl.Float32), keyed(-NAN, 0.0, 0.25), [(0, 1), (1, 0)]),
        (keyed("a", "", None), keyed("", None, dtype=pl.Categorical), [(1, 0)]),
        (keyed(DAY, dtype=pl.Datetime("ms")), keyed(DAY.replace(microsecond=1), DAY), [(0, 1)]),
        (
            keyed(Decimal("1.5"), dtype=pl.Decimal(5, 1)),
            keyed(Decimal("0.15"), Decimal("1.5"), dtype=pl.Decimal(5, 2)),
            [(0, 1)],
        ),
        (keyed([1, None], [2]), keyed([1], [1, None]), [(0, 1)]),
        (
            pl.DataFrame({"k": ["a", "ab", "a"], "j": ["bc", "c", None]}),
            pl.DataFrame({"k": ["ab", "a"], "j": ["c", None]}),
            [(1, 0)],
        ),
    ],
    ids=["int", "unsigned", "float", "text", "datetime", "decimal", "list", "composite"],
)
def test_equal_keys_meet_in_every_join_and_others_stay_apart(left, right, pairs):
    frames = [frame.with_row_index().with_columns(ts=0) for frame in (left, right)]
    with tr.testing.Harness(3, {"state.backend": "memory"}) as h:
        sources = [h.source(frame.schema, event_time="ts") for frame in frames]
        outputs = [h.output(join(*sources, left.columns)) for join in JOINS]
        for source, frame in zip(sources, frames, strict=True):
            h.push(source, frame)
        h.finish()
        for output in outputs:
            assert sorted(output.rows().select("index", "index_right").rows()) == pairs


def test_a_stream_joins_itself_with_nested_values():
    rows = pl.DataFrame(
        {
            "k": [1, 2, None],
            "ts": [0, 0, 0],
            "items": [[{"name": "a long enough name", "n": 1}], None, []],
            "kind": pl.Series(["a", None, "b"], dtype=pl.Categorical),
        }
    )
    with tr.testing.Harness(2) as h:
        source = h.source(rows.schema, event_time="ts")
        joins = [
            source.join(source, "k", "left"),
            source.interval_join(source, "k", (0, 0), "left"),
            source.join_asof(source, "k"),
            source.join_broadcast(source, "k", "left"),
        ]
        outputs = [h.output(join) for join in joins]
        h.push(rows)
        h.restart(3)
        h.finish()
        first, second, keyless = rows.rows()
        expected = [first + first[1:], second + second[1:], (*keyless, None, None, None)]
        for output in outputs:
            assert sorted(output.rows().rows(), key=str) == expected


@pytest.mark.parametrize("how", ["inner", "left", "right", "full"])
@pytest.mark.parametrize("keys", [{"on": "k"}, {"left_on": "k", "right_on": "j"}])
def test_columns_are_those_of_polars(how, keys):
    left = pl.DataFrame({"x": [1, 2], "k": [1, 2], "v": ["a", "b"]})
    right = pl.DataFrame({"v": ["c", "d"], "k": [2, 3], "j": [4, 1]})
    with tr.testing.Harness(config={"state.backend": "memory"}) as h:
        ours, theirs = h.source(left.schema), h.source(right.schema)
        out = h.output(ours.join(theirs, how=how, suffix="_b", **keys))
        h.push(ours, left)
        h.push(theirs, right)
        coalesce = True if "on" in keys else None
        assert_same_rows(
            out.rows(), left.join(right, how=how, suffix="_b", coalesce=coalesce, **keys)
        )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda a, b, u: a.join(b, left_on="k", right_on="s"), r"Int64.*String.*cast\(pl.Int64\)"),
        (lambda a, b, u: a.join(b.with_columns(k=1.0), "k"), "no type holds both exactly"),
        (lambda a, b, u: a.join(b, "kk"), "no column 'kk'"),
        (lambda a, b, u: a.join(b), "needs either on="),
        (lambda a, b, u: a.join(b, "k", left_on="k"), "needs either on="),
        (lambda a, b, u: a.join(b, left_on=["k", "s"], right_on="k"), "as many on each side"),
        (lambda a, b, u: a.join(b, "k", "outer"), "inner, left, right, full"),
        (lambda a, b, u: a.join(b.key_by("k"), "k"), "with no key_by"),
        (lambda a, b, u: a.join(b, "k").join(b, "k"), "two columns named 's_right'"),
        (lambda a, b, u: a.join(b, "k", ttl=0), "would keep nothing"),
        (lambda a, b, u: a.interval_join(b, "k"), "as in between="),
        (lambda a, b, u: a.interval_join(b, "k", ("1s", "0s")), "smaller duration first"),
        (lambda a, b, u: a.interval_join(u, "k", (0, 1)), "right side.*cannot take back rows"),
        (lambda a, b, u: u.changelog().join_asof(b, "k"), "left side.*needs event time"),
        (lambda a, b, u: a.window_join(b, "k", tr.Session("1s")), "Tumbling.*Sliding"),
        (lambda a, b, u: a.window_join(b, "k", tr.Sliding(2, 1), "left"), "Tumbling"),
        (lambda a, b, u: u.join_broadcast(b, "k"), r"Use join\(\)"),
        (lambda a, b, u: u.key_by("k").drop_duplicates(), "cannot take back rows"),
        (lambda a, b, u: a.key_by("k").drop_duplicates("any"), '"first" or "last"'),
        (lambda a, b, u: a.key_by().top_n(0, "k"), "from 1 to"),
        (lambda a, b, u: a.key_by().top_n(1, "k", rank="s"), "Name a new column"),
        (lambda a, b, u: a.key_by().top_n(1, pl.col("k").mean()), "more than one row"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cure(build, message):
    schema = {"k": pl.Int64, "s": pl.String, "ts": pl.Int64}
    with tr.testing.Harness() as h:
        a, b = h.source(schema, event_time="ts"), h.source(schema, event_time="ts")
        with pytest.raises(JobBuildError, match=message):
            build(a, b, h.source(schema, updating=True))
