"""A job with every kind of state, for tests that kill it, and DuckDB's answer to it.

It trickles until `release` is called, and cannot end before, so that a test never races it.
"""

import duckdb
import numpy as np
import polars as pl

from tests.support.scenario import assert_same_rows

ROWS = 120_000


def trickle_code(rows):
    """Defines `trickle`, for a job that imports os and time, and whose ids count up to `rows`."""
    return f"""
released = os.path.abspath("released")

def trickle(frame):
    if not os.path.exists(released):
        time.sleep(frame.height / 4000)
    while frame["id"].max() >= {rows - 8} and not os.path.exists(released):
        time.sleep(0.05)
    return frame
"""


JOB = f"""
import os, sys, time
from dataclasses import dataclass
import polars as pl
import tailrace as tr

out = sys.argv[1] if len(sys.argv) > 1 else "out"

{trickle_code(ROWS)}

@dataclass
class Tally:
    rows: int = 0

class Milestones(tr.KeyedProcessFunction):
    def open(self, ctx):
        self.tally = ctx.value_state("tally", default=Tally())

    def process(self, row, ctx):
        tally = self.tally.value()
        tally.rows += 1
        if tally.rows % 10 == 0:
            yield {{"user": row.user, "n": tally.rows}}

env = tr.StreamExecutionEnvironment(parallelism=2)
env.enable_checkpointing("200ms")
events = env.from_source(tr.FileSource("in"), event_time="ts", max_delay="2s").map_batches(trickle)
by_user = events.key_by("user")
outputs = {{
    "copy": events.select("id", "amount"),
    "windows": by_user.window(tr.Tumbling("10s")).agg(n=tr.count(), total=tr.sum("amount")),
    "items": events.select("item").key_by("item").drop_duplicates(),
    "milestones": by_user.process(Milestones(), schema={{"user": pl.String, "n": pl.Int64}}),
}}
for name, stream in outputs.items():
    stream.sink_to(tr.FileSink(f"{{out}}/{{name}}", format="parquet"))
env.execute("shop")
"""
EXPECTED = {
    "copy": "SELECT id, amount FROM events",
    "windows": """SELECT "user", ts // 10000 * 10000 AS window_start, window_start + 10000 AS
        window_end, count(*) AS n, sum(amount) AS total FROM events GROUP BY 1, 2""",
    "items": "SELECT DISTINCT item FROM events",
    "milestones": """SELECT "user", unnest(range(10, rows + 1, 10)) AS n
        FROM (SELECT "user", count(*) AS rows FROM events GROUP BY 1)""",
}


def set_up(shell, files=8, rows_per_s=4000):
    """Writes job.py and its input. Each file spans the whole time, out of order by under 2 s."""
    random = np.random.default_rng(1)
    events = pl.DataFrame(
        {
            "id": np.arange(ROWS),
            "user": [f"u{user}" for user in random.integers(0, 500, ROWS)],
            "item": random.integers(0, ROWS // 2, ROWS),
            "amount": random.integers(1, 1000, ROWS),
            "ts": 1_700_000_000_000 + np.arange(ROWS) * 5 + random.integers(0, 2000, ROWS),
        }
    )
    (shell.cwd / "in").mkdir()
    for index in range(files):
        events.gather_every(files, index).write_csv(shell.cwd / f"in/part-{index}.csv")
    shell.write("job.py", JOB.replace("/ 4000", f"/ {rows_per_s}"))


def release(shell):
    shell.write("released", "")


def check_output(shell, names=tuple(EXPECTED), only_rows_copied=False):
    """`only_rows_copied`: the job ended early, having read just the rows that `copy` shows."""
    with duckdb.connect() as db:
        events = db.read_csv(str(shell.cwd / "in/*.csv")).pl()
        if only_rows_copied:
            events = events.join(pl.read_parquet(shell.cwd / "out/copy"), on="id", how="semi")
        db.register("events", events)
        for name in names:
            files = sorted((shell.cwd / "out" / name).iterdir())
            expected = db.sql(EXPECTED[name]).pl()
            actual = db.read_parquet(list(map(str, files))).pl() if files else expected.clear()
            assert_same_rows(actual, expected)
