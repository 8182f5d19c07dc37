"""Random rows and changelogs for the join tests."""

import numpy as np
import polars as pl

from tests.support.scenario import BACKENDS

SCHEMA = {"k": pl.Int64, "s": pl.String, "v": pl.Int64, "ts": pl.Int64}
UNTIMED = {name: dtype for name, dtype in SCHEMA.items() if name != "ts"}
RUNS = list(enumerate(BACKENDS))
"""A seed for each backend."""


def random_rows(seed, rows, keys=12, values=6, span=400, disorder=40):
    """Skewed keys, nulls in all but the time, and times that are roughly in order."""
    rng = np.random.default_rng(seed)

    def with_nulls(column):
        return pl.Series(column).set(pl.Series(rng.random(rows) < 0.08), None)

    return pl.DataFrame(
        {
            "k": with_nulls((rng.random(rows) ** 3 * keys).astype(np.int64)),
            "s": with_nulls(rng.choice(["", "a", "a longer one, é"], rows)),
            "v": with_nulls(rng.integers(-values // 2, values // 2 + 1, rows)),
            "ts": np.arange(rows) * span // rows + rng.integers(0, disorder + 1, rows) - span // 4,
        }
    )


def random_changes(seed, rows, **settings):
    """A changelog in which retractions may overtake their insertions, and the table it leaves."""
    rng = np.random.default_rng(seed + 1000)
    table = random_rows(seed, rows, **settings).drop("ts").with_row_index("at")
    gone = pl.Series(rng.random(rows) < 0.55)
    count = gone.sum()
    changes = pl.concat(
        [
            table.with_columns(pl.col("at").cast(pl.Int64), _op=rng.choice(["+I", "+U"], rows)),
            table.filter(gone).with_columns(
                at=pl.col("at").cast(pl.Int64) + rng.integers(-rows // 6, rows // 2, count),
                _op=rng.choice(["-D", "-U"], count),
            ),
        ]
    )
    return changes.sort("at", maintain_order=True).drop("at"), table.filter(~gone).drop("at")


def never_negative(changes):
    """Whether no row is taken back before it was emitted."""
    weight = pl.when(pl.col("_op").str.starts_with("+")).then(1).otherwise(-1)
    row = [name for name in changes.columns if name != "_op"]
    return changes.select((weight.cum_sum().over(row) >= 0).all()).item()
