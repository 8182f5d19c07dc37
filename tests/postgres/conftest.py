"""A new database, and two ways to capture its tables: as a job, or reader by reader."""

from types import SimpleNamespace

import pytest

import tailrace as tr
from tailrace.cdc import row_images
from tailrace_operators.cdc.events import EVENTS, STAMPS
from tailrace_operators.operator import Counters
from tests.postgres.capture import Capture, drop_slots
from tests.support.cluster import wait_until


@pytest.fixture
def db(postgres):
    database = postgres.new_database()
    yield database
    drop_slots(database)


@pytest.fixture
def capture(db):
    """Starts a job in this process: `capture("orders")`."""
    started = []

    def start(*tables, **options):
        started.append(Capture(db, tables, **options))
        return started[-1]

    yield start
    for each in started:
        each.harness.close()


@pytest.fixture
def by_hand(db):
    """A source of the table t, and the steps that follow it."""
    readers = []

    def make(**options):
        source = tr.PostgresCDC(db.dsn, **options)
        table = source.describe(source.table("t"))
        source.tables[table.name] = table
        run = SimpleNamespace(job_name="j", run_id="1", subtask=0, check_only=False, notify=print)
        source.context = SimpleNamespace(run=run, step_id="source", counters=Counters())
        out = harness.output(row_images(harness.source(EVENTS), table).drop(STAMPS.names()))

        def chunks(split):
            readers.append(reader := source.open(split, None))
            while not (chunk := wait_until(lambda: reader.read(10_000))).finished:
                yield chunk
            reader.close()
            yield chunk

        return SimpleNamespace(source=source, chunks=chunks, push=harness.push, out=out)

    with tr.testing.Harness() as harness:
        yield make
    for reader in readers:
        reader.close()
