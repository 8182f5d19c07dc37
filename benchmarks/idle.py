"""The CPU that a keyed job takes, in all its processes, with no rows and with a trickle of them.

python -m benchmarks.idle
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from itertools import product

from benchmarks.measure import core_shares
from benchmarks.report import table
from tests.support.cluster import Cluster, Shell

SETTLE_S = 12
SECONDS = 20
SOURCES = {
    "No rows": 'tr.FileSource("in/*.csv", watch="1s", schema={"k": pl.Int64, "ts": pl.Int64})',
    "100 rows/s": "tr.GeneratorSource(rows, rate=100)",
}
JOB = """
import polars as pl
import tailrace as tr

def rows(start, stop):
    return pl.select(k=pl.int_range(start, stop) % 1000, ts=pl.int_range(start, stop) * 10)

env = tr.StreamExecutionEnvironment(parallelism=2)
events = env.from_source({source}, event_time="ts", max_delay="1s")
events.key_by("k").window(tr.Tumbling("5s")).agg(n=tr.count()).sink_to(tr.FileSink("out"))
env.execute("quiet")
"""


def start(stack: ExitStack, source: str, place: str, backend: str, interval: str) -> Shell:
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    shell = stack.enter_context(Shell(folder) if place == "embedded" else Cluster(folder, slots=1))
    (shell.cwd / "in").mkdir()
    flags = (f"-Dexecution.checkpointing.interval={interval}", f"-Dstate.backend={backend}")
    script = shell.write("job.py", JOB.format(source=SOURCES[source]))
    shell.start("run", *(["-d"] if place == "cluster" else []), *flags, script)
    shell.wait_for("quiet", "RUNNING")
    return shell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="rocksdb")
    backend = parser.parse_args().backend
    rows = []
    for source, place in product(SOURCES, ("embedded", "cluster")):
        with ExitStack() as stack:
            # Together they leave the machine mostly idle, so they can share the wait.
            shells = [start(stack, source, place, backend, each) for each in ("10s", "1s")]
            time.sleep(SETTLE_S)
            shares = core_shares(shells, SECONDS)
            assert all(shell.status("quiet")["restarts"] == 0 for shell in shells)
        rows.append([source, place, *(f"{share:.1%}" for share in shares)])
    print(table(["Input", "Run", "Share of a core", "With a checkpoint each second"], rows))


if __name__ == "__main__":
    main()
