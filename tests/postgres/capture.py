"""Run a capture in this process, and compare what it emits with the database."""

from collections import Counter

import polars as pl
import pytest

import tailrace as tr
from tailrace_operators.expressions import net_changes
from tests.support.cluster import wait_until


def drop_slots(db):
    ours = "FROM pg_replication_slots WHERE database = current_database()"
    ended = f"SELECT count(pg_terminate_backend(active_pid)) {ours}"
    wait_until(lambda: not db.value(ended), "free slots")
    db.run(f"SELECT pg_drop_replication_slot(slot_name) {ours}")


class Capture:
    def __init__(self, db, tables, parallelism=1, dsn=None, table=None, **options):
        self.db = db
        self.harness = tr.testing.Harness(parallelism)
        source = tr.PostgresCDC(dsn or db.dsn, **options)
        self.streams = {
            name: self.harness.env.from_source(source.table(name, **(table or {})))
            for name in tables
        }
        self._outputs = {n: self.harness.output(s.changelog()) for n, s in self.streams.items()}

    def changes(self, name=None):
        return self._outputs[name or next(iter(self.streams))].rows()

    def table(self, name=None):
        stream = self.streams[name or next(iter(self.streams))]
        return net_changes(self.changes(name)[[*stream.schema.names(), "_op"]])

    def wait_for_changes(self, count, name=None):
        wait_until(lambda: len(self.changes(name)) >= count, lambda: str(self.changes(name)), 60)
        return self.changes(name)

    def wait_until_equal(self, *names, where="true"):
        """For tables whose values the driver reads as Polars does."""
        for name in names or self.streams:
            columns = ", ".join(f'"{column}"' for column in self.streams[name].schema)
            expected = Counter(self.db.rows(f"SELECT {columns} FROM {name} WHERE {where}"))
            wait_until(
                lambda: Counter(self.table(name).rows()) == expected,  # noqa: B023
                lambda: f"{name}: {self.table(name).sort(pl.first())}",  # noqa: B023
                60,
            )

    def wait_for_failure(self, kind, match):
        with pytest.raises(kind, match=match):
            wait_until(self.harness.flush, "a failure", 30)

    def recover(self):
        """As after a crash: from the last checkpoint. Only the tables' final rows then compare."""
        self.harness._stop()
