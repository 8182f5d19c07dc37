"""Replicate a bank's tables while it is busy and everything around the job is killed.

Every transaction adds one amount to an account, a teller and a branch, so in any state that the
source really had, the three tables' balances have one sum.
"""

import random
import threading
import time
from contextlib import suppress

import psutil
import psycopg
import pytest

from tests.support.cluster import wait_until

# While the file `hold` exists, each attempt gets only a little way into the accounts' last range.
# So a fault lands in the first copy however fast the machine is.
JOB = """
    import os, sys
    from pathlib import Path
    import tailrace as tr

    kind, folder, source_dsn, target_dsn, *tables = sys.argv[1:]

    class Held:
        def __init__(self, reader):
            self.reader, self.chunks = reader, 0

        def __getattr__(self, name):
            return getattr(self.reader, name)

        def read(self, max_rows):
            if not Path(folder, "hold").exists():
                return self.reader.read(max_rows)
            if self.chunks == 3:
                return None
            self.chunks += 1
            Path(folder, f"copying-{os.getpid()}").touch()
            return self.reader.read(1024)

    class Source(getattr(tr, kind)):
        def open(self, split, config):
            reader, keys = super().open(split, config), split.position
            if split.id == "log":
                Path(folder, "copied").touch()
            elif keys["table"].endswith("accounts") and not keys["upto"]:
                return Held(reader)
            return reader

    env = tr.StreamExecutionEnvironment(parallelism=2)
    env.enable_checkpointing("200ms")
    source = Source(source_dsn)
    for table, key in (each.split(":") for each in tables):
        env.from_source(source.table(table)).sink_to(tr.PostgresSink(target_dsn, table, key=key))
    env.execute("bank")
"""
FORMS = pytest.mark.parametrize(
    "rounds", [0, pytest.param(2, marks=[pytest.mark.soak, pytest.mark.timeout(1800)])]
)
"""A round is every fault in the first copy, and again after it. With 0, each comes in only one."""
TABLES = {
    "pgbench_accounts": ("aid", "abalance"),
    "pgbench_tellers": ("tid", "tbalance"),
    "pgbench_branches": ("bid", "bbalance"),
}
_READ = "SELECT " + ", ".join(
    f"(SELECT ARRAY[count(*), coalesce(sum({balance}), 0)] FROM {table})"
    for table, (_, balance) in TABLES.items()
)


def run_chaos(cluster, kind, source, target, traffic, rounds, seed):
    """`source` has `TABLES`. `traffic()` writes to it for about a second, and may fail."""
    chance, stopping, reads = random.Random(seed), threading.Event(), []
    counts = [source.value(f"SELECT count(*) FROM {table}") for table in TABLES]

    def read():
        with suppress(psycopg.OperationalError, psycopg.errors.UndefinedTable):
            reads.append(target.rows(_READ)[0])

    def repeat(action):
        while not stopping.wait(0.1):
            action()

    def kill_slot():
        with suppress(psutil.NoSuchProcess):
            psutil.Process(chance.choice(cluster.slot_pids("bank"))).kill()

    def kill_taskmanager():
        cluster.kill_taskmanager(chance.randrange(len(cluster.taskmanagers)))
        cluster.start_taskmanagers()

    def rescale():
        now = cluster.wait_for("bank", "RUNNING")["parallelism"]
        cluster.run("rescale", "bank", "-p", chance.choice([p for p in (1, 2, 3) if p != now]))

    def copies():
        def held(status):
            started = (
                (cluster.cwd / f"copying-{slot['pid']}").exists() for slot in status["slots"]
            )
            return status["state"] == "RUNNING" and any(started)

        cluster.wait_for("bank", held)
        cluster.wait_for_checkpoints("bank")

    def strike(faults, once):
        for fault in faults:
            once()
            time.sleep(chance.random() * 0.2)  # To land anywhere between two checkpoints.
            fault()

    def moves_on():
        shown = reads[-1:]
        cluster.wait_for("bank", lambda _: reads[-1:] != shown and reads[-1][0][0])

    faults = [kill_slot, kill_taskmanager, source.server.restart, target.server.restart, rescale]
    early, late = (chance.sample(faults * rounds, len(faults) * rounds) for _ in range(2))
    if not rounds:
        chance.shuffle(faults)
        early, late = faults[:2], faults[2:]
    threads = [threading.Thread(target=repeat, args=[each]) for each in (traffic, read)]
    for thread in threads:
        thread.start()
    try:
        tables = [f"{table}:{key}" for table, (key, _) in TABLES.items()]
        hold, script = cluster.write("hold", ""), cluster.write("bank.py", JOB)
        cluster.submit(script, kind, cluster.cwd, source.dsn, target.dsn, *tables)
        strike([kill_slot, *early], once=copies)
        assert not (cluster.cwd / "copied").exists(), "a fault missed the first copy"
        assert not any(count for tables in reads for count, _ in tables)
        hold.unlink()
        strike(late, once=moves_on)
        moves_on()
    finally:
        stopping.set()
        for thread in threads:
            thread.join()

    for table, (key, balance) in TABLES.items():
        query = f"SELECT {key}, {balance} FROM {table} ORDER BY 1"
        expected = list(source.rows(query))
        wait_until(lambda: target.rows(query) == expected, f"{table} to be equal")  # noqa: B023
    for tables in reads:
        assert [count for count, _ in tables] in (counts, [0, 0, 0])
        assert len({total for _, total in tables}) == 1, tables
