"""Random events with skewed keys, whose times are a little out of order."""

import numpy as np
import polars as pl

EVENTS = {"id": pl.Int64, "k": pl.String, "v": pl.Int64, "ts": pl.Int64}


def random_events(seed, rows=1500, values=40):
    random = np.random.default_rng(seed)
    keys = pl.Series([None, "", *(f"k{i}" for i in range(60))])
    return pl.DataFrame(
        {
            "id": np.arange(rows),
            "k": keys[np.minimum(random.zipf(1.4, rows) - 1, len(keys) - 1)],
            "v": random.integers(0, values, rows),
            "ts": np.arange(rows) * 3 + random.integers(-200, 200, rows),
        }
    )
