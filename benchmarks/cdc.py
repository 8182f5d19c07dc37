"""Change data capture into a JSON Lines file, beside Debezium's embedded engine.

Each engine is started three times on one table: for the first copy, for a backlog of changes, and
for a single change. The last is its start-up, which the rates leave out. Every output must add up
to the table. A database's case is the class `Case` of `benchmarks.cdc_DATABASE`.
"""

import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import click
import duckdb

from benchmarks.home import HOME
from benchmarks.servers import running
from tests.support.cluster import Shell
from tests.support.servers.install import from_maven

DEBEZIUM = "3.8.0.Final"
HERE = Path(__file__).parent
TRANSACTION_ROWS = 100
TUNING = {
    "max.batch.size": 8192,
    "max.queue.size": 65536,
    "poll.interval.ms": 5,
    "snapshot.max.threads": 2,
    "record.processing.threads": 1,
    "tombstones.on.delete": "false",
    "extended.headers.enabled": "false",
    "offset.flush.interval.ms": 500,
}


class Engine:
    def __init__(self, folder):
        self.shell = Shell(folder)
        self.out = self.shell.cwd / "out"
        self._counted = {}
        self._lines = 0

    def seconds_until(self, lines):
        started, process = time.monotonic(), self.start()
        while self._count() < lines:
            if process.poll() is not None:
                raise click.ClickException(f"{self.title} ended early:\n{process.output[-3000:]}")
            time.sleep(0.05)
        seconds = time.monotonic() - started
        self.stop(process)
        process.wait()
        return seconds

    def totals(self, files):
        """The number of rows that were not deleted, and the sum of their newest amounts."""
        query = """SELECT count(*), sum(amount) FROM (
            SELECT max(amount) AS amount FROM read_json(?) GROUP BY id HAVING max(_op) <> '-D')"""
        return duckdb.execute(query, [files]).fetchone()

    def check(self, lines, expected):
        found = self._count(), self.totals([str(path) for path in self._counted])
        if found != (lines, expected):
            raise click.ClickException(f"{self.title} wrote {found}, not {lines, expected}.")

    def _count(self):
        for path in self.out.glob("[!._]*.jsonl"):
            if path.stat().st_size > self._counted.setdefault(path, 0):
                with path.open("rb") as file:
                    file.seek(self._counted[path])
                    self._lines += file.read().count(b"\n")
                    self._counted[path] = file.tell()
        return self._lines


class Tailrace(Engine):
    title = "Tailrace"

    def __init__(self, folder, case):
        super().__init__(folder)
        self._arguments = HERE / "cdc_job.py", case.source, case.db.dsn, case.table

    def start(self):
        return self.shell.start(*self._arguments, program=[sys.executable])

    def stop(self, process):
        self.shell.run("cancel", "cdc")


class Debezium(Engine):
    title = f"Debezium {DEBEZIUM}"

    def __init__(self, folder, case):
        super().__init__(folder)
        self.out.mkdir()
        self._classes = install_debezium(case.connector)
        settings = {
            "name": "bench",
            "topic.prefix": "bench",
            "table.include.list": case.table,
            "offset.storage.file.filename": "offsets",
        }
        settings |= TUNING | case.debezium_settings()
        self.shell.write("properties", "".join(f"{k}={v}\n" for k, v in settings.items()))

    def start(self):
        java = ["java", "-Xms2g", "-Xmx2g", "-XX:+UseParallelGC", "-cp", self._classes]
        arguments = "DebeziumToFile", "properties", "out/all.jsonl"
        return self.shell.start(*arguments, program=java, stdin=subprocess.PIPE)

    def stop(self, process):
        process.stdin.close()


def install_debezium(connector):
    """Returns the class path."""
    home = HOME / f"{connector}-{DEBEZIUM}"
    classes = f"{home}{os.pathsep}{home}/jars/*"
    if not (home / "DebeziumToFile.class").exists():
        home.mkdir(parents=True, exist_ok=True)
        artifacts = [f"io.debezium:{name}:{DEBEZIUM}" for name in ("debezium-embedded", connector)]
        from_maven(home, artifacts, without=["confluent"])
    source = HERE / "rivals/DebeziumToFile.java"
    subprocess.run(["javac", "-proc:none", "-cp", classes, "-d", home, source], check=True)
    return classes


def backlog(case, rows, changes):
    """Transactions of which 50% update, 40% insert and 10% delete."""
    for number, first in enumerate(range(1, changes, TRANSACTION_ROWS)):
        last = first + TRANSACTION_ROWS - 1
        if number % 10 < 5:
            yield f"UPDATE orders SET amount = amount + 1 WHERE id BETWEEN {first} AND {last}"
        elif number % 10 < 9:
            yield case.insert(rows + first, rows + last)
        else:
            yield f"DELETE FROM orders WHERE id BETWEEN {first} AND {last}"


def compare(case, engines, rows, changes):
    case.fill(rows)
    copy_s = [engine.seconds_until(rows) for engine in engines]
    case.before_backlog()
    case.db.run(*backlog(case, rows, changes))
    log_s = [engine.seconds_until(rows + changes) for engine in engines]
    drain_s = case.drain_seconds()
    case.db.run("UPDATE orders SET amount = amount + 1 WHERE id = 1")
    start_s = [engine.seconds_until(rows + changes + 1) for engine in engines]
    expected = tuple(map(int, case.db.rows("SELECT count(*), sum(amount) FROM orders")[0]))

    print("| Engine | Start-up | First copy | rows/s | Backlog | changes/s |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for engine, start, copy, log in zip(engines, start_s, copy_s, log_s, strict=True):
        engine.check(rows + changes + 1, expected)
        rates = f"{rows / (copy - start):,.0f} | {log:.1f} s | {changes / (log - start):,.0f}"
        print(f"| {engine.title} | {start:.1f} s | {copy:.1f} s | {rates} |")
    print(f"| Undecoded drain | | | | {drain_s:.1f} s | {changes / drain_s:,.0f} |")


@click.command(help=__doc__)
@click.argument("database", default="postgres")
@click.option("--rows", default=4_000_000, help="In the first copy.")
@click.option("--changes", default=2_000_000, help="A multiple of 100, and at most --rows.")
@click.option("-D", "overrides", multiple=True, help="A setting of Debezium's, as key=value.")
def main(database, rows, changes, overrides):
    TUNING.update(pair.split("=", 1) for pair in overrides)
    kind = import_module(f"benchmarks.cdc_{database}").Case
    with tempfile.TemporaryDirectory() as name, running(kind.server, Path(name)) as server:
        case = kind(server.new_database())
        ours, rival = Tailrace(Path(name, "tailrace"), case), Debezium(Path(name, "debezium"), case)
        with ours.shell, rival.shell:
            compare(case, [ours, rival], rows, changes)


if __name__ == "__main__":
    main()
