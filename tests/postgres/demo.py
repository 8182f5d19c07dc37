"""`make demo-cdc`: a throwaway PostgreSQL with traffic, and the revenue example following it."""

import math
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.postgres import shop
from tests.support.cluster import Shell
from tests.support.servers import Postgres
from tests.support.servers.install import ensure_installed, why_missing


def show(source, target, job, seconds):
    shown, end = None, math.inf
    while job.poll() is None and time.monotonic() < end:
        source.run(shop.TRAFFIC)
        time.sleep(0.1)
        if (rows := shop.rows_if_any(target, shop.REVENUE)) and rows != shown:
            cells = (f"{country} {revenue:>10,} ({orders})" for country, orders, revenue in rows)
            print(time.strftime("%X"), *cells, sep="   ", flush=True)
            shown, end = rows, min(end, time.monotonic() + seconds)
    if job.poll() is not None:
        sys.exit(job.output)


def main(seconds=20):
    ensure_installed(Postgres)
    if reason := why_missing(Postgres):
        sys.exit(reason)
    with (
        tempfile.TemporaryDirectory() as folder,
        Shell(Path(folder, "job")) as shell,
        Postgres(Path(folder)) as server,
    ):
        source, target = server.new_database(), server.new_database()
        source.run(shop.TABLES)
        print("examples/cdc_revenue.py keeps this table of revenue (and orders) up to date:")
        job = shell.start("run", shop.EXAMPLES / "cdc_revenue.py", source.dsn, target.dsn)
        show(source, target, job, seconds)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
