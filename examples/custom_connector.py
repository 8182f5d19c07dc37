"""A source and a sink of your own, exactly once: follow a SQLite table, and copy it to another.

    python examples/custom_connector.py sensors.db alerts.db

sensors.db has a table readings(id INTEGER PRIMARY KEY, celsius REAL) that only grows. Kill the job
at any moment and run it again: alerts.db gets each hot reading once.
"""

import os
import sqlite3
import sys
from contextlib import closing

import polars as pl

import tailrace as tr

SCHEMA = pl.Schema({"id": pl.Int64, "celsius": pl.Float64})


class Readings(tr.Source):
    bounded = False

    def __init__(self, path):
        self.path = os.path.abspath(path)

    def location(self):
        return self.path

    def resolve(self, config):
        return SCHEMA

    def open(self, split, config):
        return ReadingsAfter(self.path, split.position or 0)


class ReadingsAfter(tr.SplitReader):
    def __init__(self, path, last_id):
        self.path, self.last_id = path, last_id

    def read(self, max_rows):
        query = "SELECT id, celsius FROM readings WHERE id > ? ORDER BY id LIMIT ?"
        with closing(sqlite3.connect(self.path, timeout=60)) as db:
            rows = db.execute(query, (self.last_id, max_rows)).fetchall()
        if not rows:
            return None
        self.last_id = rows[-1][0]
        return tr.Chunk(pl.DataFrame(rows, SCHEMA, orient="row"), position=self.last_id)


class Alerts(tr.AtomicSink):
    def __init__(self, path):
        self.path = os.path.abspath(path)

    def location(self):
        return self.path

    def connect(self):
        db = sqlite3.connect(self.path, timeout=60)
        db.execute("CREATE TABLE IF NOT EXISTS alerts (id INTEGER, celsius REAL)")
        db.execute("CREATE TABLE IF NOT EXISTS markers (writer TEXT PRIMARY KEY, checkpoint)")
        return closing(db)

    def markers(self, context):
        with self.connect() as db:
            return dict(db.execute("SELECT * FROM markers"))

    def apply(self, commit):
        with self.connect() as db, db:
            db.execute("INSERT OR IGNORE INTO markers VALUES (?, 0)", (commit.writer,))
            move = "UPDATE markers SET checkpoint = ? WHERE writer = ? AND checkpoint = ?"
            if db.execute(move, (commit.checkpoint_id, commit.writer, commit.previous)).rowcount:
                for frame in commit.rows.frames():
                    db.executemany("INSERT INTO alerts VALUES (?, ?)", frame.iter_rows())


if len(sys.argv) != 3:
    sys.exit(__doc__)

env = tr.StreamExecutionEnvironment()
env.enable_checkpointing("1s")
env.from_source(Readings(sys.argv[1])).filter(pl.col("celsius") > 30).sink_to(Alerts(sys.argv[2]))
env.execute("hot-readings")
