"""PostgreSQL's case for `benchmarks.cdc`."""

import time
from contextlib import nullcontext

from tailrace_connectors.postgres.messages import Messages
from tailrace_connectors.postgres.pacing import Pacing, narrow_window, receive_paced
from tailrace_connectors.postgres.source import PostgresCDC
from tailrace_connectors.postgres.tables import parse_lsn
from tests.support.servers.postgres import PASSWORD, Postgres

_INSERT = """INSERT INTO orders SELECT i, i % 10007, i % 1000, 'note number ' || i,
    timestamp '2024-01-01' + i * interval '1 s' FROM generate_series({}, {}) i"""


class Case:
    server = Postgres
    source = "PostgresCDC"
    table = "public.orders"
    connector = "debezium-connector-postgres"

    def __init__(self, db):
        self.db = db

    def fill(self, rows):
        columns = "id bigint PRIMARY KEY, customer int, amount int, note text, placed timestamp"
        self.db.run(f"CREATE TABLE orders ({columns})", _INSERT.format(1, rows), "VACUUM ANALYZE")
        self.db.run("CHECKPOINT")

    def insert(self, first, last):
        return _INSERT.format(first, last)

    def debezium_settings(self):
        return {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "plugin.name": "pgoutput",
            "database.hostname": "127.0.0.1",
            "database.port": self.db.server.port,
            "database.user": "postgres",
            "database.password": PASSWORD,
            "database.dbname": self.db.name,
            "database.sslmode": "disable",
            "snapshot.fetch.size": 20000,
        }

    def before_backlog(self):
        self.db.run(
            "CREATE PUBLICATION drain FOR TABLE orders",
            "SELECT pg_create_logical_replication_slot('drain', 'pgoutput')",
        )

    def drain_seconds(self):
        """How long it takes to receive the backlog, paced as the source does, and throw it away."""
        end = parse_lsn(self.db.value("SELECT pg_current_wal_lsn()::text"))
        options = "proto_version '1', publication_names 'drain'"
        with PostgresCDC(self.db.dsn).connect(replication="database") as session:
            narrow_window(session)
            started, pacing, reached = time.monotonic(), Pacing(), 0
            messages = Messages(session, f"START_REPLICATION SLOT drain LOGICAL 0/0 ({options})")
            while reached < end:
                messages.wait(1)
                if receive_paced(messages, 1 << 17, pacing, nullcontext()):
                    last = messages.data[messages.offsets[messages.count - 1] :]
                    reached = int.from_bytes(last[1:9].tobytes(), "big")
                    messages.consume(messages.count)
            return time.monotonic() - started
