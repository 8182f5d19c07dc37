"""Drive the real sink operator by hand, so that a test can stop between any two steps."""

import pickle
import uuid
from dataclasses import dataclass
from itertools import count

import numpy as np
import polars as pl

from tailrace_core.config import Config
from tailrace_operators.batch import Batch
from tailrace_operators.operator import Context, Run
from tailrace_operators.sink_operator import SinkOperator

PAIR = {"id": pl.Int64, "v": pl.String}


@dataclass(frozen=True)
class Saved:
    run_id: str
    checkpoint_id: int
    data_url: str
    state: bytes


class Driver:
    """One run of a step of sinks, each given as (sink, schema)."""

    def __init__(self, folder, *sinks, config=None, memory=False, restore=None, **run):
        self._config = Config(config)
        self._sinks = [(sink, pl.Schema(schema)) for sink, schema in sinks]
        for sink, schema in self._sinks:
            sink.resolve(schema, self._config)
        self._folder, self._attempts, self._ids = folder, count(1), count(1)
        self.run_id = uuid.uuid4().hex[:16]
        self.data_url = "" if memory else str(folder / self.run_id / "data")
        self.saved, self.attempts = restore, []
        self.restart(**run)

    def restart(self, **run):
        """Begin an attempt at the last checkpoint. Gives the old one, which lives on."""
        zombie, saved = self.attempts[-1] if self.attempts else None, self.saved
        if saved:
            run["restored_run_id"], run["restored_data_url"] = saved.run_id, saved.data_url
            run["restored_checkpoint_id"] = saved.checkpoint_id
        run = Run(
            *(self.run_id, next(self._attempts), 0, 1, 128, self._config, self._folder),
            now_ms=lambda: 0,
            wake=lambda: None,
            notify=print,
            request_checkpoint=lambda: None,
            data_url=self.data_url,
            **run,
        )
        operator = SinkOperator(pickle.loads(pickle.dumps(self._sinks)))
        context = Context(run, "sink", "sink", None, restored=[saved.state] if saved else [])
        operator.context = context
        operator.vet()
        context.prepared = operator.prepare()
        if not run.check_only:
            operator.open()
            self.attempts.append(operator)
        return zombie

    @property
    def operator(self):
        return self.attempts[-1]

    def write(self, rows, sign=1, port=0):
        frame = pl.DataFrame(rows, self._sinks[port][1], orient="row")
        signs = np.broadcast_to(np.int8(sign), frame.height).copy()
        self.operator.process(Batch(frame, None, signs), port)
        return self

    def barrier(self, consistent=True):
        """A checkpoint that is aborted after this step has staged."""
        checkpoint_id = next(self._ids)
        self.operator.context.consistent = consistent
        state = self.operator.snapshot(checkpoint_id).result()
        return Saved(self.run_id, checkpoint_id, self.data_url, state)

    def checkpoint(self, consistent=True):
        """A checkpoint that exists, though the step has not heard so."""
        self.saved = self.barrier(consistent)
        return self.saved

    def commit(self, consistent=True):
        self.operator.commit(self.checkpoint(consistent).checkpoint_id).result()
        return self.saved

    def spooled(self):
        return sorted((self._folder / self.run_id / "spool").rglob("*.arrow"))


def rows(db, table="t"):
    return db.rows(f"SELECT * FROM {table} ORDER BY 1")


def session_of(job):
    return job.operator._targets[0].context.shared["session"]
