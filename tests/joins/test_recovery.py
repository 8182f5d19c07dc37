"""Every join in one job of real processes, killed and resumed at another parallelism."""

import numpy as np
import polars as pl

from tests.joins.data import random_rows
from tests.support import workload
from tests.support.scenario import assert_same_rows, sql

ROWS = 40_000
JOB = f"""
import os, time
import polars as pl
import tailrace as tr

{workload.trickle_code(ROWS)}

env = tr.StreamExecutionEnvironment()
env.enable_checkpointing("200ms")
a, b = (
    env.from_source(tr.FileSource(f"{{name}}.parquet"), event_time="ts", max_delay="50ms")
    for name in "ab"
)
a = a.map_batches(trickle)
names = env.from_source(tr.FileSource("names.parquet"))
outputs = {{
    "interval": a.interval_join(b, "k", (0, 500), "full"),
    "asof": a.join_asof(b, "k"),
    "broadcast": a.join_broadcast(names, "k", "left"),
    "top": a.join(b, "k", "left").key_by("s").top_n(3, ["id", "id_right"]).changelog(),
}}
for name, stream in outputs.items():
    stream.sink_to(tr.FileSink(f"out/{{name}}", format="parquet"))
env.execute("joins")
"""
IDS = "select a.id, b.id id_right from a"
EXPECTED = {
    "interval": f"{IDS} full join b on a.k = b.k and b.ts - a.ts between 0 and 500",
    "asof": f"{IDS} asof left join b on a.k = b.k and a.ts >= b.ts",
    "broadcast": f"{IDS} left join names b using (k)",
    "top": f"""{IDS} left join b using (k)
        qualify row_number() over (partition by a.s order by a.id desc, b.id desc) <= 3""",
}


def test_committed_output_equals_duckdb_after_kills(shell):
    a = random_rows(1, ROWS, keys=20_000, span=ROWS).with_row_index("id")
    b = a.with_columns(k=np.arange(ROWS) * 7919 % 20_000, ts=np.arange(ROWS) - ROWS // 4)
    names = pl.DataFrame({"k": np.arange(0, 3000, 2), "id": np.arange(1500)})
    for name, frame in {"a": a, "b": b, "names": names}.items():
        frame.write_parquet(shell.cwd / f"{name}.parquet", row_group_size=ROWS)
    shell.write("job.py", JOB)
    for parallelism in (2, 3):
        run = shell.start("run", "-p", parallelism, "job.py")
        shell.wait_for_checkpoints("joins", 3)
        run.kill()
        run.wait()
        shell.wait_until_no_process_is_left()
    workload.release(shell)
    assert "resum" in shell.run("run", "-p", 2, "job.py").stderr.lower()

    for name, query in EXPECTED.items():
        rows = pl.read_parquet(shell.cwd / "out" / name)
        if name == "top":
            weight = pl.when(pl.col("_op").str.starts_with("+")).then(1).otherwise(-1)
            rows = rows.group_by("id", "id_right").agg(n=weight.sum()).filter(pl.col("n") != 0)
            assert (rows["n"] == 1).all()
        assert_same_rows(rows.select("id", "id_right"), sql(query, a=a, b=b, names=names))
