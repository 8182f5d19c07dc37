"""From a commit in one PostgreSQL server to its being visible in another.

It runs examples/cdc_replicate.py, with its 1 s checkpoints, under 5,000 changes a second.
"""

import bisect
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np

from benchmarks.servers import running
from tests.postgres.shop import EXAMPLES, rows_if_any
from tests.support.cluster import Shell, wait_until
from tests.support.servers import Postgres

TRANSACTIONS_PER_S = 500
WARM_UP_S = 3
# Ten changes: five new rows, and an update of the five before them.
WRITE = """WITH old AS (UPDATE t SET n = n + 1 WHERE id BETWEEN %(id)s::int - 5 AND %(id)s::int - 1)
    INSERT INTO t SELECT %(id)s::int + i, 0, md5(i::text) FROM generate_series(0, 4) i"""


def measure(source, target, count):
    """When each transaction was sent, and how long it then took to be seen."""
    sent, seen, seen_at = [], [0], [0.0]

    def write():
        with source.connect() as connection:
            started = time.monotonic()
            for number in range(1, count + 1):
                time.sleep(max(started + number / TRANSACTIONS_PER_S - time.monotonic(), 0))
                sent.append(time.monotonic())
                connection.execute(WRITE, {"id": 5 * number})

    threading.Thread(target=write, daemon=True).start()
    with target.connect() as connection:

        def all_seen():
            seen.append(connection.execute("SELECT max(id) / 5 FROM t").fetchone()[0])
            seen_at.append(time.monotonic())
            return seen[-1] == count

        wait_until(all_seen, "the last transaction", count / TRANSACTIONS_PER_S + 60)
    return sent, [seen_at[bisect.bisect_left(seen, n)] - at for n, at in enumerate(sent, 1)]


@click.command(help=__doc__)
@click.option("--seconds", default=60)
def main(seconds):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [stack.enter_context(running(Postgres, folder, fsync="on")) for _ in range(2)]
        source, target = (server.new_database() for server in servers)
        source.run("""CREATE TABLE t (id int PRIMARY KEY, n int, note text);
            INSERT INTO t SELECT i, 0, '' FROM generate_series(0, 4) i""")
        shell = stack.enter_context(Shell(folder / "job"))
        shell.start("run", EXAMPLES / "cdc_replicate.py", source.dsn, target.dsn, "t")
        query = "SELECT * FROM t ORDER BY id"
        wait_until(lambda: rows_if_any(target, query), "the first copy")
        sent, delays = measure(source, target, (WARM_UP_S + seconds) * TRANSACTIONS_PER_S)
        if source.rows(query) != target.rows(query):
            raise click.ClickException("The target differs from the source.")
    figures = np.percentile(delays[WARM_UP_S * TRANSACTIONS_PER_S :], [50, 99, 100])
    rate = 10 * len(sent) / (sent[-1] - sent[0])
    print("| Changes/s | Median | p99 | Longest |\n| ---: | ---: | ---: | ---: |")
    print(f"| {rate:,.0f} | " + " | ".join(f"{each:.2f} s" for each in figures) + " |")


if __name__ == "__main__":
    main()
